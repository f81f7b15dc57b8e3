"""``fit_lmm`` for a binary or count response."""

import dataclasses
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxsel
from jaxsel.errors import InputError
from jaxsel.lmm.draws import select_draws
from jaxsel.lmm.glmm_prediction import GLMMForecaster
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.prediction_inputs import TermEncoder
from jaxsel.lmm.preprocessing import preprocess_table
from tests.support import cohorts
from tests.support.outcomes import NODE_WEIGHTS, NODES, ROLES, compute_log_pmf, simulate_visits

SAMPLE = Path(__file__).parents[2] / "samples" / "glmm-format-5.nc"
OPTIONS = ROLES | {"markers": "m*", "family": "binomial", "process": "none", "trend": "linear"}


@pytest.fixture(scope="module")
def table():
    table = simulate_visits("binomial")
    return table.assign(y=np.where(table["y"], "sick", "well"))


@pytest.fixture(scope="module")
def fit(table):
    return jaxsel.fit_lmm(table, **OPTIONS, case="sick", draws=2000)


def preprocess(table, family, **keywords):
    model = {x: keywords.pop(x) for x in ("process", "random_slopes") if x in keywords}
    options = ModelOptions.resolve(family=family, **model)
    return preprocess_table(table, options, **ROLES | {"markers": "m*"} | keywords)


def test_posterior_agrees_with_importance_sampling(table, fit):
    """The scales come from their prior, and the rest from a normal fitted to the likelihood."""
    rng, count = np.random.default_rng(0), 12_000
    columns = table[["t", "m0", "m1", "m2"]]
    design = np.column_stack([np.ones(len(table)), (columns - columns.mean()) / columns.std()])
    global_scales = np.abs(rng.standard_cauchy(count)) * 1.5 / 3 / 40**0.5
    precisions = np.tile([10.0**-2, *[2.5**-2] * 4], (count, 1))
    local_precisions = (global_scales[:, None] * rng.standard_cauchy((count, 3))) ** -2
    precisions[:, 2:] += local_precisions
    information = 0.06 * design.T @ design
    response = (table["y"] == "sick").to_numpy(float)
    centre = 6 * np.linalg.lstsq(design, response - 0.5)[0]
    factors = np.linalg.cholesky(information + precisions[:, None] * np.eye(5))
    normals = rng.normal(size=(count, 5, 1))
    whitened = np.linalg.solve(factors, (information @ centre)[:, None]) + normals
    coef = np.linalg.solve(factors.mT, whitened)[..., 0]
    log_omega2 = rng.logistic(size=count)

    nodes, node_weights = np.polynomial.hermite_e.hermegauss(12)
    predictors = (coef @ design.T)[..., None] + np.exp(log_omega2 / 2)[:, None, None] * nodes
    pmfs = special.expit((2 * response[:, None] - 1) * predictors).reshape(count, 40, 4, -1)
    log_weights = np.log(pmfs.prod(axis=2) @ node_weights).sum(axis=1)
    log_weights += np.log(local_precisions).sum(axis=1) / 2 - np.sum(precisions * coef**2, 1) / 2
    log_weights += np.sum(normals**2, axis=(1, 2)) / 2 - np.log(np.linalg.diagonal(factors)).sum(1)
    weights = special.softmax(log_weights)
    assert 1 / (weights @ weights) > 200

    expected = dict(zip(columns, (coef[:, 1:] / columns.std().to_numpy()).T, strict=True))
    expected["Intercept"] = coef[:, 0] - sum(expected[x] * columns[x].mean() for x in columns)
    expected |= {"omega2": np.exp(log_omega2), "global_scale": global_scales}
    for name, draws in fit.posterior.get_draws_by_name().items():
        for probability in (0.2, 0.5, 0.8):
            cut = np.quantile(draws, probability)
            deviations = (expected[name] < cut) - probability
            ess = az.ess((draws < cut).astype(float), method="mean")
            variance = weights**2 @ deviations**2 + probability * (1 - probability) / ess
            assert abs(weights @ deviations) < 4 * variance**0.5, (name, probability)


def compute_subject_weights(fit, family, rows, response):
    """Return each draw's fixed predictor, its intercepts at the nodes, and their joint weights."""
    (subset,) = select_draws(fit.posterior, fit.visits, 1000)
    fixed = np.column_stack([np.ones(len(rows)), rows[fit.schema.terms[1:]]]) @ subset.coef
    intercepts = subset.others["omega2"][:, None] ** 0.5 * NODES
    log_pmfs = compute_log_pmf(family, response[:, None, None], fixed[..., None] + intercepts)
    return fixed, intercepts, NODE_WEIGHTS * np.exp(log_pmfs.sum(axis=0))


def test_predictions_and_log_probabilities_agree_with_quadrature(table, fit):
    densities = fit.log_likelihood().to_numpy().reshape(1000, -1)
    for subject in range(6):
        rows = table[table["id"] == subject]
        response = (rows["y"] == "sick").to_numpy(float)
        fixed, intercepts, weights = compute_subject_weights(fit, "binomial", rows, response)
        column = fit.visits.subject_labels.index(str(subject))
        np.testing.assert_allclose(densities[:, column], np.log(weights.sum(axis=1)), atol=0.02)

        cases = {"known": (rows, None, weights), "new": (rows.assign(id=99), None, NODE_WEIGHTS)}
        cases["history"] = rows.assign(id=99), rows.assign(id=99), weights
        for name, (data, history, prior) in cases.items():
            predicted = fit.predict(data.iloc[:1], history=history).iloc[0]
            posterior = prior / prior.sum(axis=-1, keepdims=True)
            probabilities = special.expit(fixed[0, :, None] + intercepts)
            mean = np.sum(posterior * probabilities) / 1000
            tail = np.sum(posterior * (probabilities < predicted["lower"])) / 1000
            # The Monte Carlo errors of 1,000 draws are about 0.005 in both.
            assert abs(predicted["estimate"] - mean) < 0.02 and abs(tail - 0.025) < 0.015
            assert predicted["new_subject"] == (name == "new")


def test_a_history_repeats_fitted_rows_only_as_a_complete_group():
    fit = jaxsel.load(SAMPLE)
    (subset,) = select_draws(fit.posterior, fit.visits, 4)
    terms = TermEncoder(fit.schema, fit.settings)
    # The first subject's four visits are moved to one time.
    covariates = subset.visits.covariates * (subset.visits.subjects > 0)[:, None]
    subset = subset._replace(visits=dataclasses.replace(subset.visits, covariates=covariates))
    rows = simulate_visits("negative_binomial", 16).head(4).assign(t=0)
    for history, expected_count in ((rows, 4), (rows.head(2), 6), (pd.concat([rows, rows]), 8)):
        forecaster = GLMMForecaster(terms, subset, terms.read(history, observed=True))
        assert forecaster.past["0"].size == expected_count


def test_result_reports_odds_ratios_and_survives_saving(table, fit, tmp_path):
    assert isinstance(fit, jaxsel.GLMMFit) and fit.selected == ["m0"]
    assert fit.credible_sets()["markers"].iloc[0] == ["m0"]
    assert list(fit.variance_components().index) == ["omega2"]
    ratios, summary = fit.ratios(), fit.summary()
    np.testing.assert_allclose(ratios["odds_ratio"], np.exp(summary["estimate"][1:]))
    np.testing.assert_allclose(ratios["upper"], np.exp(summary["upper"][1:]))
    assert "log odds ratios of 'sick'" in repr(fit) and not summary["rests_on_prior"].any()
    calibration = fit.calibration(4)
    assert calibration["visits"].tolist() == [40] * 4
    assert calibration["observed"].mean() == pytest.approx((table["y"] == "sick").mean())
    errors = (calibration["observed"] - calibration["predicted"]) / calibration["std_error"]
    assert errors.abs().max() < 3 and calibration["predicted"].is_monotonic_increasing

    fit.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict(table.head(3)), fit.predict(table.head(3)))
    loaded.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Odds ratios", "Calibration", "logistic mixed model"))
    with pytest.raises(InputError, match="one of 'well', 'sick'"):
        fit.predict(table.head(1), history=table.head(2).assign(y="ill"))
    with pytest.raises(InputError, match="needs a Gaussian response"):
        fit.variogram()


def test_separation_gives_finite_estimates_that_name_the_prior(table):
    separated = table.assign(y=table["m0"] > 0)
    with pytest.warns(UserWarning, match="Separation: .*'m0'.* rest on the prior"):
        fit = jaxsel.fit_lmm(separated, **OPTIONS)
    row = fit.summary().loc["m0"]
    assert row["rests_on_prior"] and 3 < row["lower"] < row["upper"] < 15
    assert any(note.startswith("Separation") for note in fit.notes())


def test_classifier_predicts_the_fits_probabilities(table, fit):
    options = {name: x for name, x in OPTIONS.items() if name not in ("response", "family")}
    features, labels = table.drop(columns="y"), np.where(table["y"] == "sick", "b", "a")
    model = jaxsel.LMMClassifier(**options, draws=2000).fit(features, labels)
    expected = fit.predict(table.head(4))["estimate"]
    np.testing.assert_allclose(model.predict_proba(features.head(4))[:, 1], expected)
    assert list(model.predict(features.head(4))) == list(np.where(expected > 0.5, "b", "a"))


def test_saved_count_fit_scales_predictions_with_the_exposure():
    fit, rows = jaxsel.load(SAMPLE), simulate_visits("poisson").head(2)
    expected = pd.read_csv(SAMPLE.with_suffix(".csv"), index_col=0)
    pd.testing.assert_frame_equal(fit.summary()[expected.columns], expected)
    single, double = (fit.predict(rows.assign(days=x)).iloc[:, :3] for x in (1, 2))
    np.testing.assert_allclose(double, 2 * single, rtol=1e-5)
    with pytest.raises(InputError, match="days"):
        fit.predict(rows.drop(columns="days"))
    with pytest.raises(InputError, match="is not a count"):
        fit.predict(rows, history=rows.assign(y=0.5))


@pytest.mark.validation
def test_gaussian_offset_is_subtracted_and_added_back(cohort):
    offset = np.cos(np.arange(len(cohort)))
    shifted = cohort.assign(y=cohort["y"] + offset, base=offset)
    options = cohorts.FIT_OPTIONS | {"draws": 50}
    with pytest.warns(jaxsel.ConvergenceWarning):
        actual = jaxsel.fit_lmm(shifted, **options, offset="base")
        expected = jaxsel.fit_lmm(cohort, **options)
    np.testing.assert_allclose(actual.summary()["estimate"], expected.summary()["estimate"], 1e-4)
    difference = (
        actual.predict(shifted.head(3)).iloc[:, :3] - expected.predict(cohort.head(3)).iloc[:, :3]
    )
    np.testing.assert_allclose(difference, np.tile(offset[:3, None], 3), atol=1e-3)
    with pytest.raises(InputError, match="is Gaussian and the other is not"):
        jaxsel.compare({"a": expected, "b": jaxsel.load(SAMPLE)})


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (None, "y = y", "only the two values .* family='binomial'"),
        ("binomial", "y = 0 * y", "exactly two classes"),
        ("poisson", "y = y - 1", "negative"),
        ("negative_binomial", "y = y / 2", "fractional"),
        ("logit", "y = y", "family"),
    ],
)
def test_a_response_that_does_not_suit_the_family_is_refused(family, change, message):
    with pytest.raises(InputError, match=message):
        jaxsel.fit_lmm(simulate_visits("binomial").eval(change), **ROLES, family=family)


def test_an_explicit_gaussian_family_is_obeyed():
    assert preprocess(simulate_visits("binomial"), "gaussian").options.is_gaussian


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
@pytest.mark.parametrize("slope_sd", [0, 1])
def test_auto_has_evidence_against_a_lone_intercept_only_if_slopes_vary(family, slope_sd):
    table = simulate_visits(family, 80, 6, slope_sd=slope_sd)
    data = preprocess(table, family, offset=None if family == "binomial" else "log(days)")
    criteria = pd.DataFrame(data.settings["covariance_selection"])
    (deficit,) = criteria.query("not random_slope and process == 'none'")["criterion"]
    # By chance, one null data set in about 30 narrowly prefers another structure.
    assert (deficit > 5) == (slope_sd > 0) and not data.options.is_overdispersed


@pytest.mark.parametrize("time", ["t", None])
def test_overdispersed_poisson_counts_get_a_dispersion_unless_the_process_is_given(time):
    table, keywords = (
        simulate_visits("negative_binomial", 80),
        {"offset": "log(days)", "time": time},
    )
    assert preprocess(table, "poisson", **keywords).options.likelihood.has_dispersion
    assert not preprocess(table, "poisson", **keywords, process="none").options.is_overdispersed


def test_a_response_of_the_subject_is_fitted_to_the_subjects_means():
    table = simulate_visits("binomial").eval("y = id % 2")
    data = preprocess(table, "binomial")
    means = table.groupby(table["id"].astype(str))[["m0", "m1", "m2"]].mean()
    actual = data.visits.markers.get_column_block(data.visits.subjects, slice(None))
    np.testing.assert_allclose(actual, means.loc[data.visits.subject_labels])
    assert data.schema.time is None and not data.options.covariance.random_intercept
    assert preprocess(table.eval("t = t + id"), "binomial").schema.terms[1] == "t"
    with pytest.raises(InputError, match=r"never changes within a subject.*`random_slopes`"):
        preprocess(table, "binomial", random_slopes="t")
    with pytest.raises(InputError, match="more than one matched set"):
        preprocess(table.eval("set = (id + t) // 2"), "binomial", matched="set")
    with pytest.warns(UserWarning, match=r"changes only within subject\(s\) '0'"):
        preprocess(table.assign(y=table["y"].mask(table.index == 0, 1)), "binomial")


def test_a_few_repeated_rows_get_no_random_intercept():
    table = simulate_visits("binomial", 60, 2).query("t == 0 or id < 3")
    table.loc[:1, "y"] = 0, 1
    assert not preprocess(table, "binomial").options.covariance.random_intercept


@pytest.mark.parametrize(
    ("family", "mean", "variance"),
    [("binomial", 0.05, 0.0475), ("poisson", 4, 4), ("negative_binomial", 4, 12)],
)
def test_simulated_outcomes_have_the_requested_moments(family, mean, variance):
    design = {"n_subjects": 2000, "n_markers": 1, "n_effects": 0, "omega2": 0}
    response = jaxsel.simulate_outcomes(**design, family=family, mean_response=mean)[0]["y"]
    squares = (response - mean) ** 2
    assert abs(response.mean() - mean) < 4 * stats.sem(response)
    assert abs(squares.mean() - variance) < 4 * stats.sem(squares)
