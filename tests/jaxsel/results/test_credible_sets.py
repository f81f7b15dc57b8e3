"""Credible sets of fits: their inputs, and how they are printed, reported and written."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel.cli import app
from jaxsel.cli.outputs import write_results
from jaxsel.lmm.credible_sets import AdjustedMarkers, choose_threshold
from tests.support.cohorts import FIT_OPTIONS, dense_covariance, design_matrix

SAMPLES = Path(__file__).parents[2] / "samples"
SPECIAL_NAME = "=1+1, <script>"


@pytest.fixture(scope="module")
def twin_fit(cohort):
    """A strong effect of one of two markers that the data cannot tell apart."""
    first = cohort["hsa-miR-21-5p"]
    table = cohort.assign(y=cohort["y"] + 3 * first, twin=0.002 * cohort["twin"] - first)
    return jaxsel.fit_lmm(table.rename(columns={"twin": SPECIAL_NAME}), **FIT_OPTIONS)


def test_markers_are_whitened_and_adjusted(cohort, fit):
    variances = [np.median(fit.posterior.get_other_draws(x)) for x in ("omega2", "sigma2", "tau2")]
    covariance = dense_covariance(
        fit.settings["process"], cohort["id"].to_numpy(), cohort["t"].to_numpy(), *variances
    )
    design = design_matrix(cohort)
    gram = variances[-1] * design.T @ np.linalg.solve(covariance, design)
    expected = np.linalg.inv(np.linalg.inv(gram)[3:, 3:])
    markers = AdjustedMarkers(fit.posterior, fit.visits, fit.options)
    np.testing.assert_allclose(markers.compute_norms() ** 2, np.diag(expected), rtol=1e-6)
    order = np.array([4, 0, 5, 2, 1, 3])
    columns = markers.compute_columns(order)
    scales = np.sqrt(np.diag(expected)[order] / np.sum(columns**2, axis=1))[:, None]
    np.testing.assert_allclose(
        (scales * columns) @ (scales * columns).T, expected[np.ix_(order, order)], atol=1e-6
    )


def test_the_threshold_follows_the_shrinkage_within_bounds():
    sizes = np.tile(np.linspace(0, 1, 1001), (3, 1)) * [[1], [1], [100]]
    assert choose_threshold(0.5 * sizes) == pytest.approx(0.45)
    assert choose_threshold(0.1 * sizes) == 0.25
    assert choose_threshold(10 * sizes) == 1


def test_markers_that_split_an_effect_form_one_set(twin_fit):
    sets = twin_fit.credible_sets()
    assert list(sets) == ["markers", "probability", "min_correlation"]
    assert twin_fit.selected == ["level_a"]
    assert sorted(map(sorted, sets["markers"])) == [[SPECIAL_NAME, "hsa-miR-21-5p"], ["level_a"]]
    assert sets["probability"].min() > 0.95 and sets["min_correlation"].min() > 0.99
    text = repr(twin_fit)
    assert text.splitlines()[1].startswith("Found 2 credible set(s)")
    assert text.index(SPECIAL_NAME, text.index("min_correlation")) < text.index("Intercept  ")


def test_a_commands_files_have_the_sets_as_text(twin_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(jaxsel.LMMFit, "figures", lambda fit: {})
    write_results(twin_fit, tmp_path, overwrite=False)
    table = pd.read_csv(tmp_path / "credible_sets.csv")
    assert list(table) == ["set", "marker", "probability", "min_correlation"]
    assert sorted(table["marker"]) == [f"'{SPECIAL_NAME}", "hsa-miR-21-5p", "level_a"]
    report = (tmp_path / "report.html").read_text()
    assert report.index("<h2>") == report.index("<h2>Credible sets")
    for page in (report, twin_fit._repr_html_()):
        assert "=1+1, &lt;script&gt;" in page and "<script" not in page

    arguments = ["credible-sets", str(tmp_path), "--out", str(tmp_path / "again")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "again" / "credible_sets.csv"), table)

    monkeypatch.setattr("jaxsel.results.base.Result.write_report", jaxsel.LMMFit.save)
    write_results(jaxsel.load(SAMPLES / "screen-format-1.nc"), tmp_path, overwrite=True)
    assert not (tmp_path / "credible_sets.csv").exists()


def test_other_priors_and_bad_options_are_refused(fit):
    ridge = dataclasses.replace(
        fit, settings=fit.settings | {"prior": "ridge", "prior_settings": {}}
    )
    with pytest.raises(jaxsel.InputError, match=r"ridge prior .* prior='horseshoe'"):
        ridge.credible_sets()
    assert ridge.notes()[0].startswith("Selected")
    with pytest.raises(jaxsel.InputError, match="fdr must be a number between 0 and 1, not 5"):
        fit.credible_sets(5)
    with pytest.raises(jaxsel.InputError, match="min_correlation"):
        fit.credible_sets(min_correlation=-0.5)


def test_a_fit_without_markers_has_no_sets(fit):
    baseline = dataclasses.replace(fit, schema=dataclasses.replace(fit.schema, markers=()))
    assert baseline.credible_sets().shape == (0, 3) and not baseline.get_leading_tables()


def test_a_paired_fits_sets_agree_with_its_inclusion_probabilities():
    fit = jaxsel.load(SAMPLES / "paired-format-1.nc")
    sets, inclusion = fit.credible_sets(0.3), fit.summary()["inclusion"]
    assert len(sets) and set(fit.select(0.05)) <= set(sets["markers"].sum())
    for markers, probability in zip(sets["markers"], sets["probability"], strict=True):
        tolerance = 4 * fit.summary().loc[markers, "inclusion_mcse"].max() + 0.01
        assert -tolerance < probability - inclusion[markers].max()
        assert probability < inclusion[markers].sum() + tolerance


def test_no_selection_never_stands_alone_if_the_empty_model_is_improbable():
    fit = jaxsel.load(SAMPLES / "paired-format-1.nc")
    # Each draw has one primary, in turn, and these are uncorrelated.
    members = np.arange(400).reshape(4, 100, 1) % len(fit.pairs.names)
    models = dataclasses.replace(
        fit.models, members=members, coef=np.tile([1.0, 0.0], (4, 100, 1, 1))
    )
    diffuse = dataclasses.replace(fit, models=models)
    assert diffuse.credible_sets().empty
    note = diffuse.notes()[0]
    assert "at least one marker has an effect is above 0.99" in note
    assert f"likeliest are {fit.schema.marker_names[0]!r}" in note
    assert len(diffuse.credible_sets(min_correlation=0)) == 1
