"""Fits with random slopes, random groups and a spline, against dense formulas."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxsel
from jaxsel.lmm import comparison, random_terms
from jaxsel.lmm.credible_sets import AdjustedMarkers
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel_kernels.lmm.no_markers import EmptyPrior
from tests.support.cohorts import ROLES
from tests.support.mixed_effects import (
    MIXED_ROLES,
    build_design,
    build_subject_covariance,
    create_grouped_cohort,
    match_labels,
)

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")

SAMPLES = Path(__file__).parents[2] / "samples"
TABLE = create_grouped_cohort()
LEVELS = {"site": [10, 11, 12], "plate": ["P0", "P1", "P2", "P3"]}


@pytest.fixture(scope="module")
def mixed():
    """A fit with 4 × 100 draws, all of which prediction uses."""
    options = {"process": "brownian", "origin": "first_visit", "prior": "ridge", "draws": 100}
    return jaxsel.fit_lmm(TABLE, **MIXED_ROLES, **options)


def build_shared_design(fit, table):
    """Return the columns of the spline, then of the fit's sites and plates."""
    indicators = [table[[name]].to_numpy() == levels for name, levels in LEVELS.items()]
    return np.hstack([fit.visits.evaluate_trend(table["t"].to_numpy()), *indicators])


def get_elapsed_times(table):
    return (table["t"] - table.groupby("id")["t"].transform("min")).to_numpy()


def iterate_draws(fit, table):
    """Yield each draw's values by name, mean of the rows, and covariance within subjects."""
    posterior, shared = fit.posterior, build_shared_design(fit, table)
    design, times = build_design(table, posterior.terms), get_elapsed_times(table)
    draws, effects = (x.reshape(len(x), -1).T for x in (posterior.draws, posterior.effects))
    for values, effect in zip(draws, effects, strict=True):
        draw = dict(zip(posterior.terms + posterior.others, values, strict=True))
        mean = design @ values[: design.shape[1]] + shared @ effect
        yield draw, mean, build_subject_covariance(table, draw, times=times)


def compute_dense_moments(fit, past, new, weights, has_noise):
    """Return the mean and SD by draw of ``weights @ new``, given the ``past``."""
    table, n, moments = pd.concat([past, new], ignore_index=True), len(past), []
    new_levels = {
        name: match_labels(table[name]) * ~table[name].isin(levels).to_numpy()
        for name, levels in LEVELS.items()
    }
    for draw, mean, joint in iterate_draws(fit, table):
        joint += sum(draw[f"omega2_group[{name}]"] * x for name, x in new_levels.items())
        gains = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
        covariance = joint[n:, n:] - gains @ joint[:n, n:]
        covariance -= (not has_noise) * draw["tau2"] * np.eye(len(new))
        conditional = mean[n:] + gains @ (past["y"].to_numpy() - mean[:n])
        moments.append([weights @ conditional, np.diag(weights @ covariance @ weights.T) ** 0.5])
    return np.swapaxes(moments, 0, 1)


def assert_matches_mixture(prediction, means, sds, tolerance):
    errors = (prediction["estimate"] - means.mean(axis=0)) / sds.mean(axis=0)
    np.testing.assert_allclose(errors, 0, atol=tolerance)
    probabilities = stats.norm.cdf(prediction["upper"], means, sds).mean(axis=0)
    np.testing.assert_allclose(probabilities, 0.975, atol=tolerance)


def test_predictions_and_rates_match_the_dense_conditional_normal(mixed):
    new = TABLE.iloc[[40, 5, 20, 9]].assign(t=[3.5, 2.9, 2.0, 1.0], id=["p12", "p02", "a", "b"])
    new = new.assign(site=[10, 12, 11, 99], plate=["P1", "unseen", "P0", "P3"])
    moments = compute_dense_moments(mixed, TABLE, new, np.eye(4), has_noise=True)
    assert_matches_mixture(mixed.predict(new), *moments, 1e-6)
    both, differences = (
        pd.concat([new, new.assign(t=new["t"] + 0.8)]),
        np.eye(4, 8, 4) - np.eye(4, 8),
    )
    moments = compute_dense_moments(mixed, TABLE, both, differences / 0.8, has_noise=False)
    assert_matches_mixture(mixed.rates(new, window=0.8), *moments, 1e-6)

    # A known subject keeps their site, and anything else that is absent is a new level.
    expected = mixed.predict(new.assign(site=[10, 12, 98, 99], plate="unseen"))
    pd.testing.assert_frame_equal(mixed.predict(new.drop(columns=["site", "plate"])), expected)


@pytest.mark.validation
def test_a_history_informs_the_new_levels_that_it_shares(mixed):
    history = TABLE.iloc[[20, 21, 24, 25]].assign(id=["a", "a", "b", "b"], t=[0.5, 1, 0.2, 2])
    history = history.assign(site=99, plate=["P0", "Q", "Q", "R"], y=history["y"] + 3)
    new = history.iloc[[0, 2]].assign(id=["a", "c"], t=2.5, plate=["R", "Q"])
    moments = compute_dense_moments(mixed, pd.concat([TABLE, history]), new, np.eye(2), True)
    # The new levels are drawn, which gives an error of about sqrt(0.025 / 400) in probability.
    assert_matches_mixture(mixed.predict(new, history=history), *moments, 0.01)


@pytest.mark.validation
def test_the_instant_rate_is_the_limit_of_the_mean_rate(mixed):
    smooth = dataclasses.replace(mixed, settings=mixed.settings | {"process": "none"})
    pd.testing.assert_frame_equal(smooth.rates(), smooth.rates(window=1e-6), atol=1e-4)


def test_a_chosen_process_without_a_rate_uses_the_median_gap_and_allows_early_times(mixed):
    chosen = dataclasses.replace(mixed, settings=mixed.settings | {"covariance_selection": []})
    gaps = TABLE.sort_values("t").groupby("id")["t"].diff()
    pd.testing.assert_frame_equal(chosen.rates(), mixed.rates(window=gaps[gaps > 0].median()))
    early = TABLE.tail(1).assign(t=-1.0)
    assert np.isfinite(chosen.predict(early)["upper"]).all()
    with pytest.raises(jaxsel.InputError, match="where the fitted process starts"):
        mixed.predict(early)


def test_pointwise_densities_match_dense_formulas(mixed):
    _, mean, covariance = next(iterate_draws(mixed, TABLE))
    residuals, ids = TABLE["y"].to_numpy() - mean, pd.factorize(TABLE["id"])[0]

    def compute_density(residuals, covariance, rows):
        return stats.multivariate_normal.logpdf(residuals[rows], cov=covariance[np.ix_(rows, rows)])

    expected = [compute_density(residuals, covariance, ids == i) for i in range(14)]
    np.testing.assert_allclose(mixed.log_likelihood(integrate=False)[0, 0], expected, atol=1e-8)


def get_effect_variances(fit, draw):
    return np.repeat([draw[x] for x in fit.visits.term_variance_names], fit.visits.term_sizes)


@pytest.mark.validation
def test_markers_are_adjusted_for_all_random_effects(mixed):
    medians = {x: np.median(mixed.posterior.get_other_draws(x)) for x in mixed.posterior.others}
    shared, design = build_shared_design(mixed, TABLE), build_design(TABLE, mixed.posterior.terms)
    covariance = build_subject_covariance(TABLE, medians, times=get_elapsed_times(TABLE))
    covariance += shared * get_effect_variances(mixed, medians) @ shared.T
    gram = medians["tau2"] * design.T @ np.linalg.solve(covariance, design)
    expected = np.diag(np.linalg.inv(np.linalg.inv(gram)[4:, 4:]))
    markers = AdjustedMarkers(mixed.posterior, mixed.visits, mixed.options)
    np.testing.assert_allclose(markers.compute_norms() ** 2, expected, rtol=1e-6)


def test_residual_tables_match_sums_over_rows(mixed):
    residuals = TABLE["y"] - np.mean([mean for _, mean, _ in iterate_draws(mixed, TABLE)], axis=0)
    medians = {x: np.median(mixed.posterior.get_other_draws(x)) for x in mixed.posterior.others}
    covariance = build_subject_covariance(TABLE, medians, times=get_elapsed_times(TABLE))
    semivariances = [
        (covariance[i, i] + covariance[j, j]) / 2 - covariance[i, j]
        for i, j in itertools.combinations(range(len(TABLE)), 2)
        if TABLE["id"][i] == TABLE["id"][j]
    ]
    assert mixed.variogram(1)["fitted"][0] == pytest.approx(np.mean(semivariances))
    assert mixed.variance_by_time(1)["fitted"][0] == pytest.approx(np.diag(covariance).mean())
    sums = (residuals - residuals.mean()).groupby(TABLE["id"]).sum()
    expected = [TABLE["t"].mean(), residuals.mean(), sums.std() * 14**0.5 / len(TABLE), len(TABLE)]
    np.testing.assert_allclose(mixed.residuals_by_time(1).iloc[0], expected)
    # Moving every row to one time gives the trend's value there.
    last = TABLE.assign(t=TABLE["t"].max())
    design, posterior = build_design(last, mixed.posterior.terms), mixed.posterior
    spline = build_shared_design(mixed, last)[0, :-7] @ posterior.effects[:-7].mean(axis=(1, 2))
    expected = design.mean(axis=0) @ posterior.coefficients.mean(axis=(1, 2)) + spline
    assert mixed.trend()["estimate"].iloc[-1] == pytest.approx(expected)


def test_the_fit_is_described_and_saved(mixed, tmp_path):
    assert "slope on t since the first visit, a random slope on mg/dL" in repr(mixed)
    definitions = mixed.variance_definitions()
    assert list(definitions.index) == list(mixed.variance_components().index)
    assert definitions["omega2_group[site]"] == "Variance between the levels of site"
    assert definitions.is_unique and len(mixed.plot_trend().axes) == 2
    mixed.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path)
    xr.testing.assert_identical(loaded.to_tree(), mixed.to_tree())
    pd.testing.assert_frame_equal(loaded.predict(TABLE), mixed.predict(TABLE))


def test_format_4_still_opens():
    fit = jaxsel.load(SAMPLES / "lmm-format-4.nc")
    expected = pd.read_csv(SAMPLES / "lmm-format-4.csv")
    np.testing.assert_allclose(fit.predict(TABLE)[expected.columns], expected)
    assert len(fit.covariance_selection()) > 1


@pytest.mark.validation
def test_clusters_without_times_or_markers_match_the_dense_model(tmp_path):
    fit = jaxsel.fit_lmm(TABLE, response="y", subject="id", markers=[], random_groups="plate")
    assert fit.converged and not fit.selected and "no markers" in repr(fit)
    assert list(fit.variance_components().index) == ["omega2", "omega2_group[plate]", "tau2"]
    assert isinstance(fit.options.prior, EmptyPrior) and fit.hyperparameters().empty
    ids, plates = match_labels(TABLE["id"]), match_labels(TABLE["plate"])
    # Given one draw's variances, the intercept and the plates' effects integrate out exactly.
    omega2, shared, tau2 = fit.posterior.draws[1:, 0, 0]
    covariance = omega2 * ids + shared * plates + tau2 * np.eye(len(TABLE)) + 1e6
    residuals, others = TABLE["y"].to_numpy() - 10, (TABLE["id"] != "p04").to_numpy()
    density = stats.multivariate_normal.logpdf
    expected = density(residuals, cov=covariance)
    expected -= density(residuals[others], cov=covariance[np.ix_(others, others)])
    assert fit.log_likelihood()[0, 0, 4] == pytest.approx(expected, abs=1e-4)
    fit.write_report(tmp_path / "report.html")
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(jaxsel.load(tmp_path).predict(TABLE), fit.predict(TABLE))
    with pytest.raises(jaxsel.InputError, match="no time column"):
        fit.rates()


def test_a_nested_group_with_many_levels_is_integrated_out(monkeypatch):
    monkeypatch.setattr(random_terms, "MAX_NESTED_COLUMNS", 2)
    data = preprocess_table(TABLE, ModelOptions.resolve(process="none"), **MIXED_ROLES)
    assert data.visits.shared_variance_names == [
        *("omega2_group[site]", "omega2_trend", "omega2_group[plate]")
    ]
    assert data.visits.sets.tolist() == [i % 3 for i in range(14)]


@pytest.mark.validation
def test_screening_imputation_and_refits_keep_the_random_effects(monkeypatch, tmp_path):
    monkeypatch.setattr(random_terms, "MAX_NESTED_COLUMNS", 10)
    design = {"n_subjects": 60, "min_visits": 4, "max_visits": 4, "sigma2": 0, "effects": [8]}
    design |= {"n_sites": 20, "omega2_site": 400, "n_plates": 5, "omega2_plate": 50}
    table = jaxsel.simulate_cohort(**design, omega2_slope=4)
    table["marker2"] = table["marker2"].mask(table.index % 17 == 0)
    model = jaxsel.LMMRegressor(subject="id", time="age", random_groups=["site", "plate"])
    model.set_params(process="none", random_slopes="age", prior="ridge", imputations=2, top=3)
    fit = model.fit(table.drop(columns="y"), table["y"]).result_
    assert fit.converged and "marker1" in fit.selected and fit.visits.set_group == "site"
    fit.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path)
    # A subject who was only screened is new, and so is their site.
    new = table[table["id"] == fit.settings["screened_subjects"][0]].head(1)
    pd.testing.assert_frame_equal(loaded.predict(new), loaded.predict(new.drop(columns="site")))
    importance_sampled = jaxsel.compare({"a": loaded}, folds=None).loc["a"]
    monkeypatch.setattr(comparison, "compute_max_pareto_k", lambda draw_count: -np.inf)
    refitted = jaxsel.compare({"a": loaded}, folds=5).loc["a"]
    assert abs(refitted["elpd_loo"] - importance_sampled["elpd_loo"]) < refitted["loo_se"]


def test_imputation_uses_the_groups():
    rng, plates = np.random.default_rng(0), np.arange(400) % 21
    values = 3 * rng.normal(size=21)[plates] + rng.normal(size=400)
    table = pd.DataFrame({"id": np.arange(400) // 4, "plate": plates, "y": rng.normal(size=400)})
    table = table.assign(m=np.where(rng.random(400) < 0.1, np.nan, values), true_value=values)
    roles = {"response": "y", "subject": "id", "markers": "m"}
    errors = []
    for groups in ([], ["plate"]):
        options = ModelOptions.resolve(random_groups=groups)
        visits = preprocess_table(table, options, MarkerOptions(imputations=1), **roles).visits
        truth = table.set_index("y")["true_value"][visits.response]
        errors.append(np.sum((visits.markers.varying[:, 0] - truth) ** 2))
    # The error's variance is about 2 with the plates, and 20 without.
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_slopes": "level_a"}, "'level_a' is constant within every subject"),
        ({"random_slopes": ["t", "plate", "twin"]}, "5 columns.*limit of 4"),
        ({"random_slopes": "twin", "markers": "twin"}, "a term with a random slope"),
        ({"random_groups": "centre"}, "no column 'centre'"),
        ({"random_groups": "id:site"}, "exactly as the subjects do"),
        ({"time": None, "time_interactions": True}, "`time_interactions` needs a time"),
    ],
)
def test_invalid_terms_are_refused(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_lmm(TABLE, **ROLES | options)
