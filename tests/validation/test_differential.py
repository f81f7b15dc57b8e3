"""The differential analysis under its defaults, and on each layout of its kernel."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.differential.counts import fit_lowess
from tests.support.differential import ROLES, fit_dense_reml, read_sample

pytestmark = pytest.mark.validation

MODEL = {"terms": "arm * time", "subject": "id"}
SCENARIOS = {
    "complete": {},
    "no_subject_variance": {"subject_sd": 0},
    "missing": {"missing": 0.3},
    "censored": {"censored": 0.3},
    "stated_limits": {"censored": 0.3, "has_limits": True},
    "slopes": {"slope_sd": 2},
}
# By number of subjects: the numbers of markers, and an effect that is usually found.
SIZES = {6: (4096, 9.0), 20: (4096, 4.0), 200: (2048, 1.3)}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("subject_count", SIZES)
def test_the_level_and_the_fdr_hold(subject_count, scenario):
    marker_count, effect = SIZES[subject_count]
    effect_count = marker_count // 8
    table = jaxsel.simulate_expression(
        n_subjects=subject_count,
        n_markers=marker_count,
        n_effects=effect_count,
        effect=effect,
        **SCENARIOS[scenario],
    )
    fit = jaxsel.fit_differential(table, **MODEL)
    p_values = fit.tests()["p_value"].unstack().loc[fit.markers[effect_count:]]
    assert ((p_values < 0.05).sum() / p_values.count()).between(0.03, 0.07).all()
    is_selected = fit.markers.isin(fit.get_selected("arm:time"))
    count = is_selected.sum()
    assert count > effect_count / 4
    assert is_selected[effect_count:].sum() <= 0.05 * count + 3 * np.sqrt(0.05 * count)


def test_censoring_neither_shrinks_effects_nor_makes_an_interaction():
    table = jaxsel.simulate_expression(n_subjects=200, n_markers=2048, n_effects=0, slope_sd=1)
    values = table.iloc[:, 3:].add(1.5 * table["time"] + (table["arm"] == "treated"), axis=0)
    table.iloc[:, 3:] = values.where(values >= values.quantile(0.3))
    fit = jaxsel.fit_differential(table, **MODEL)
    estimates = fit.summary()["estimate"].unstack().mean()
    assert estimates[["arm[treated]", "time"]].tolist() == pytest.approx([1, 1.5], rel=0.05)
    assert 0.03 < (fit.tests()["p_value"].xs("arm:time", level=1) < 0.05).mean() < 0.07


def test_joint_tests_of_visits_hold_their_level_when_subjects_differ_in_slope():
    table = jaxsel.simulate_expression(n_subjects=6, n_markers=4096, n_effects=0, slope_sd=3)
    fit = jaxsel.fit_differential(table.assign(time=np.tile(list("cadb"), 6)), **MODEL)
    assert (fit.tests()["p_value"].unstack() < 0.05).mean().between(0.03, 0.07).all()


@pytest.mark.parametrize("case", ["skewed", "merged_missing", "nested", "weighted"])
def test_each_layout_agrees_with_dense_reml(case):
    rng = np.random.default_rng(0)
    sizes = np.array([30] + [2] * 30) if case == "skewed" else np.full(48, 2)
    subjects = np.repeat(np.arange(sizes.size), sizes)
    table = pd.DataFrame({"id": subjects, "x": rng.normal(size=subjects.size)})
    groups = {"family": subjects // 2} if case == "nested" else {}
    designs = [np.eye(codes.max() + 1)[codes] for codes in (subjects, *groups.values())]
    values = rng.normal(size=(subjects.size, 8))
    values += sum(z @ rng.normal(size=(z.shape[1], 8)) for z in designs)
    if case == "merged_missing":
        values[rng.random(values.shape) < 0.15] = np.nan
    if case == "weighted":
        values = rng.poisson(np.exp(values / 3 + np.arange(8)))
    markers = pd.DataFrame(values).add_prefix("m")
    fit = jaxsel.fit_differential(
        table.assign(**groups).join(markers),
        terms="x",
        subject="id",
        random_groups=list(groups),
        counts=case == "weighted",
        moderate=False,
    )
    y, weights = values[:, 2], np.ones(subjects.size)
    fixed = np.column_stack([weights, table["x"]])
    if case == "weighted":
        y, weights = compute_voom_weights(values, fixed, 2)
    rows = np.isfinite(y)
    coefficients, covariance = fit_dense_reml(
        y[rows], fixed[rows], [z[rows] for z in designs], weights[rows]
    )
    summary = fit.summary().loc["m2"]
    np.testing.assert_allclose(summary["estimate"], coefficients, rtol=1e-4)
    np.testing.assert_allclose(summary["std_error"], np.diag(covariance) ** 0.5, rtol=1e-4)


def compute_voom_weights(counts, fixed, index):
    log_sizes = np.log2((counts.sum(axis=1, keepdims=True) + 1) / 1e6)
    values = np.log2(counts + 0.5) - log_sizes
    coefficients, squares, *_ = np.linalg.lstsq(fixed, values)
    trend = fit_lowess((values + log_sizes).mean(axis=0), (squares / (len(fixed) - 2)) ** 0.25)
    return values[:, index], np.interp(fixed @ coefficients + log_sizes, *trend)[:, index] ** -4


def test_an_accelerator_gives_the_same_results(emulate_accelerator):
    options = ROLES | {"random_slopes": "time", "random_groups": "plate"}
    expected = jaxsel.fit_differential(read_sample("visits"), **options).summary()
    emulate_accelerator()
    actual = jaxsel.fit_differential(read_sample("visits"), **options).summary()
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)


def test_a_sweep_scores_the_last_coefficient(tmp_path):
    study = jaxsel.Study(
        generator="expression",
        parameters={"n_subjects": 20, "n_markers": 256, "effect": 4.0},
        grid={"missing": [0, 0.2]},
        methods={"differential": jaxsel.Differential(auto_slopes=False)},
        metrics=["true_positive_rate", "false_discovery_proportion", "signal_coverage"],
        replicates=8,
    )
    summary = jaxsel.sweep(study, out=tmp_path / "sweep").summary()
    assert (summary["true_positive_rate"] > 0.9).all() and not summary["failed"].any()
    for metric, target in {"false_discovery_proportion": 0.04, "signal_coverage": 0.95}.items():
        assert ((summary[metric] - target).abs() < 4 * summary[f"{metric}_mcse"]).all()
