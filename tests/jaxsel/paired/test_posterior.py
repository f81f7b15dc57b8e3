import json

import numpy as np
import pytest
from scipy import stats

import jaxsel
from jaxsel.paired import options
from jaxsel.paired.pairs import read_pairs
from jaxsel.paired.sampling import PairedAlgorithm, PairedSamplingInput
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel_kernels.paired import trajectories
from jaxsel_kernels.paired.sampler import MoveSchedule
from tests.support.cohorts import shared_file
from tests.support.pairs import ROLES, enumerate_posterior

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.errors.ShrinkageWarning")
SCALES = {"primary_scale": 0.8, "secondary_scale": 1.5}


@pytest.fixture(scope="module")
def exact(study):
    return enumerate_posterior(study, (1, 2), SCALES.values())


def test_the_reference_posterior(dtype):
    reference = json.loads(shared_file("reference/paired_small_posterior.json").read_text())
    roles = ROLES | {"covariates": (), "secondary_scale": 0.7, "standardize": False}
    with pytest.warns(jaxsel.ShrinkageWarning, match="max_size=3 clusters with probability 0.2"):
        fit = jaxsel.fit_paired(shared_file("reference/paired_small.csv"), **roles, dtype=dtype)
    table = fit.inclusion()
    np.testing.assert_allclose(table["primary_only"], reference["prob_intensity_only"], atol=0.01)
    np.testing.assert_allclose(table["both"], reference["prob_both"], atol=0.01)
    np.testing.assert_allclose(fit.sizes()["any"], reference["posterior_k"], atol=0.01)
    means, summary = (
        [reference["mean_intercept"], *reference["mean_a"], *reference["mean_b"]],
        fit.summary(),
    )
    # Means come from the stored draws, of which an accelerator keeps 2,000.
    draw_count = min(10_000, fit.posterior.draws[0].size)
    assert (abs(summary["estimate"] - means) < 4 * summary["std_error"] / draw_count**0.5).all()


def set_schedule(monkeypatch, schedule):
    monkeypatch.setattr(options.PairedOptions, "choose_schedule", lambda *arguments: schedule)


def mark_validation(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.validation)


# With one collapsed jump on one slot, the other moves determine the result.
@pytest.mark.parametrize(
    ("schedule", "is_accelerator"),
    [
        mark_validation(MoveSchedule(4, 4, 4), False, id="all_clusters_at_once"),
        pytest.param(MoveSchedule(2, 1, 1, 2, 1, 6), False, id="all_moves_on_part_of_the_model"),
        mark_validation(MoveSchedule(2, 2, 4), False, id="collapsed_jumps_on_part_of_the_model"),
        mark_validation(MoveSchedule(4, 1, 1, 8), False, id="newton_jumps"),
        mark_validation(MoveSchedule(4, 1, 1, 0, 3, 8), False, id="trajectories"),
        mark_validation(MoveSchedule(3, 2, 1, 2, 1, 6), True, id="all_moves_as_gpu"),
    ],
)
def test_against_enumeration(
    study, exact, monkeypatch, emulate_accelerator, schedule, is_accelerator
):
    set_schedule(monkeypatch, schedule)
    if is_accelerator:
        emulate_accelerator()
    fit = jaxsel.fit_paired(study, **ROLES, **SCALES, secondary_prior=(1, 2), draws=20_000)
    levels, probabilities, means = exact
    table, sizes = fit.inclusion(), (levels > 0).sum(axis=1)
    expected = {"any": levels > 0, "primary_only": levels == 1, "both": levels == 2}
    for name, flags in expected.items():
        assert (abs(table[name] - probabilities @ flags) < 4 * table[f"{name}_mcse"] + 5e-4).all()
        assert table[f"{name}_mcse"].max() < 0.01
    np.testing.assert_allclose(fit.sizes()["any"], np.bincount(sizes, probabilities), atol=0.015)
    odds = (probabilities @ expected["both"]) / (probabilities @ expected["primary_only"])
    np.testing.assert_allclose(table["bayes_factor"], 2 * odds, rtol=0.12)
    summary = fit.summary().iloc[1:]
    assert (
        abs(summary["estimate"] - probabilities @ means) < 4 * summary["std_error"] / 3000**0.5
    ).all()


class PriorOnly(PairedAlgorithm):
    def prepare_problems(self, batch):
        sampler, problems = super().prepare_problems(batch)
        signs = np.zeros(problems.data.signs.shape)
        return sampler, problems._replace(data=problems.data._replace(signs=signs))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.validation
def test_the_sampler_recovers_the_prior_without_a_likelihood(monkeypatch, width):
    set_schedule(monkeypatch, MoveSchedule(8, 4, 2, 2, 1, 6))
    # Most slots then have their gap bounded, which the acceptance ratio must correct.
    monkeypatch.setattr(trajectories, "MIN_LOG_ODDS", -0.5)
    table = jaxsel.simulate_pairs(n_subjects=10, n_pairs=21, effects=[])
    *_, pairs = read_pairs(table, response="y", primary="u*", secondary=[None, "v*"][width - 1])
    paired_options = options.PairedOptions(
        max_size=12, primary_scale=2, secondary_prior=(3, 1), draws=20_000
    )
    item = PairedSamplingInput(pairs.sample, np.ones(10, bool), derive_chain_keys(0, 4))
    request = Request(
        PriorOnly(paired_options.create_stopping_rule(pairs.sample.markers.shape), paired_options),
        [item],
    )
    result = Executor(Backend.choose()).run_batch([request])[0][0].value

    fractions = [1, 1] if width == 1 else [1, 0.25, 0.75]
    expected = np.concatenate([np.full(13, 1 / 13), np.repeat(fractions, 21) * 6 / 21])
    mean, error, _ = result.averages
    assert (abs(mean - expected) < 4.5 * error).all()
    assert error.max() < 0.01
    precisions = (2 / result.draws[1, :, ::10].ravel()) ** 2
    assert stats.kstest(precisions, "expon").pvalue > 1e-3


def test_monte_carlo_errors_match_the_variance_between_runs(study):
    with pytest.warns(jaxsel.ConvergenceWarning):
        tables = [
            jaxsel.fit_paired(study, **ROLES, draws=400, max_error=1e-4, seed=seed).inclusion()
            for seed in range(12)
        ]
    variance = np.var([table["any"] for table in tables], axis=0, ddof=1)
    stated = np.mean([table["any_mcse"] ** 2 for table in tables], axis=0)
    assert 0.35 < (variance / stated).mean() < 2.2


@pytest.mark.validation
def test_perfect_separation_gives_a_finite_answer(study):
    separated = study.assign(y=study["u3"] > study["u3"].median())
    fit = jaxsel.fit_paired(separated, **ROLES)
    summary = fit.summary()
    assert fit.selected[0] == "u3"
    assert summary.loc["u3", "lower"] > 0
    assert np.isfinite(summary[["estimate", "std_error", "lower", "upper"]]).all(axis=None)

    with pytest.warns(jaxsel.ConvergenceWarning, match="'sex.*separate cases from controls"):
        by_covariate = jaxsel.fit_paired(study.assign(y=study["sex"] == "m"), **ROLES)
    assert 5 < by_covariate.summary().loc["sex[m]", "estimate"] < 50


def test_posterior_is_invariant_to_row_order_and_units(study, paired):
    changed = study.sample(frac=1, random_state=0).assign(u1=lambda x: 1e6 + 1e3 * x["u1"])
    fit = jaxsel.fit_paired(changed, **ROLES, draws=3000)
    np.testing.assert_allclose(fit.inclusion()["any"], paired.inclusion()["any"], atol=0.03)
    ratio = paired.summary().loc["u1", "estimate"] / fit.summary().loc["u1", "estimate"]
    assert ratio == pytest.approx(1e3, rel=0.1)
    np.testing.assert_allclose(fit.predict(changed).sort_index(), paired.predict(study), atol=0.03)


def test_constant_secondaries_and_primaries_are_excluded(study):
    table = study.assign(v1=1.0, u5=2.0, v5=study["v1"])
    fit = jaxsel.fit_paired(table, **ROLES, draws=3000)
    assert fit.constant_markers == ["u5", "v1"]
    assert list(fit.summary().index[2:]) == ["u1", "u2", "u3", "u4", "v2", "v3", "v4"]
    assert fit.inclusion().loc["u1", "both"] == 0
    assert fit.inclusion().loc["u1", "any"] > 0.3
    assert fit.predict(table.drop(columns=["v1", "u5", "v5"])).shape == (60, 3)


@pytest.mark.validation
def test_many_rows_and_a_large_limit():
    table = jaxsel.simulate_pairs(n_subjects=4200, n_pairs=300, effects=[[7, 0.2, -0.2]])
    with pytest.warns(jaxsel.ConvergenceWarning):
        fit = jaxsel.fit_paired(table, response="y", primary="u*", max_size=300, chains=1, draws=50)
    assert fit.selected == ["u7"]


def test_stored_draws_are_bounded(study):
    assert jaxsel.fit_paired(study, **ROLES, draws=9000).models.members.shape[:2] == (4, 3000)
