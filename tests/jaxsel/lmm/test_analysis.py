"""Pointwise densities, predictions, rates and the variogram, against dense formulas."""

import dataclasses
import itertools
import weakref

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import jaxsel
from jaxsel.lmm import comparison, refits
from jaxsel.lmm.likelihood import compute_log_densities
from jaxsel.lmm.refits import RefitVariant, refit_variants
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.stopping import StoppingRule
from tests.support.cohorts import FIT_OPTIONS, dense_covariance, design_matrix

pytestmark = pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")


@pytest.fixture(scope="module")
def matched(cohort):
    """A fit with sets, one subject in none, and products with time. It has 4 × 25 draws."""
    pairs = cohort["id"].str[1:].astype(int) // 3
    table = cohort.assign(pair=pairs.mask(cohort["id"] == "p06"))
    options = {"matched": "pair", "time_interactions": True, "prior": "ridge", "draws": 25}
    return table, jaxsel.fit_lmm(table, **FIT_OPTIONS, **options)


def iterate_dense_draws(fit, table):
    """Yield each draw's design, coefficients, covariance and prior variances."""
    design, times = design_matrix(table.drop(columns="pair")), table["t"].to_numpy()
    design = np.hstack([design, (design[:, 3:] - fit.settings["centres"]) * times[:, None]])
    ids, sets = pd.factorize(table["id"])[0], table["pair"].fillna(-1).to_numpy()
    for draw in fit.posterior.draws.reshape(-1, 100).T:
        coef, (omega2, shared, sigma2, tau2, precision) = np.split(draw, [design.shape[1]])
        covariance = dense_covariance("integrated_brownian", ids, times, omega2, sigma2, tau2)
        yield design, coef, covariance + shared * (sets[:, None] == sets), tau2 / precision


def compute_conditional_density(residuals, covariance, subject_rows, conditioning_rows):
    def compute_joint_density(rows):
        return stats.multivariate_normal.logpdf(residuals[rows], cov=covariance[np.ix_(rows, rows)])

    return compute_joint_density(subject_rows | conditioning_rows) - compute_joint_density(
        conditioning_rows & ~subject_rows
    )


@pytest.mark.parametrize("integrate", [False, True])
def test_pointwise_densities_match_dense_formulas(matched, integrate):
    (table, fit), training_mask = matched, np.arange(14) % 4 > 0
    actual = [fit.log_likelihood(integrate=integrate).to_numpy()[0, 0]]
    actual.append(
        compute_log_densities(
            fit.posterior,
            fit.visits,
            fit.options,
            Backend.choose(),
            integrate=integrate,
            training_mask=training_mask,
        )[0, 0]
    )
    design, coef, covariance, variance = next(iterate_dense_draws(fit, table))
    residuals, ids = table["y"].to_numpy() - design @ coef, pd.factorize(table["id"])[0]
    if integrate:
        # The ridge's λ is redrawn given the coefficients, so find the one that was.
        markers = design[:, 3:] / design[:, 3:].std(axis=0, ddof=1)
        residuals, flat = table["y"].to_numpy() - 10, 1e6 * design[:, :3] @ design[:, :3].T

        def build_covariance(log_variance):
            return covariance + flat + np.exp(log_variance) * markers @ markers.T

        def compute_squared_error(log_variance):
            values = [
                compute_conditional_density(
                    residuals, build_covariance(log_variance), ids == i, ids >= 0
                )
                for i in range(3)
            ]
            return np.sum((values - actual[0][:3]) ** 2)

        covariance = build_covariance(
            minimize_scalar(
                compute_squared_error,
                bounds=np.log(variance) + np.array([-3, 3]),
                options={"xatol": 1e-8},
            ).x
        )
    for values, conditioning_rows in zip(actual, (ids >= 0, training_mask[ids]), strict=True):
        expected = [
            compute_conditional_density(residuals, covariance, ids == i, conditioning_rows)
            for i in range(14)
        ]
        np.testing.assert_allclose(values, expected, atol=1e-4 if integrate else 1e-9)


@pytest.mark.validation
def test_loo_is_arvizs_and_agrees_with_refits(cohort, fit, monkeypatch):
    monkeypatch.setattr(comparison, "compute_max_pareto_k", lambda draw_count: np.inf)
    table, data = jaxsel.compare({"a": fit}), fit.to_arviz(log_likelihood=True)
    arviz_result = az.loo(data, reff=1, pointwise=True)
    assert table.loc["a", "elpd_loo"] == pytest.approx(
        getattr(arviz_result, "elpd_loo", None) or arviz_result.elpd
    )
    # ArviZ's own error divides by n in older releases, and by n - 1 in newer ones.
    pointwise = arviz_result.elpd_i if hasattr(arviz_result, "elpd_i") else arviz_result.loo_i
    assert table.loc["a", "loo_se"] == pytest.approx(np.sqrt(14 * np.var(pointwise.values, ddof=1)))
    values = data["log_likelihood"]["response"].to_numpy().reshape(-1, 14)
    lppd = np.sum(logsumexp(values, axis=0) - np.log(len(values)))
    assert table.loc["a", "waic"] == pytest.approx(-2 * (lppd - values.var(axis=0).sum()))

    monkeypatch.setattr(comparison, "compute_max_pareto_k", lambda draw_count: -np.inf)
    exact = jaxsel.compare({"a": fit}, folds=14)
    assert exact.loc["a", "refitted"] == 14
    differences = pd.Series(exact.attrs["pointwise"]["a"]) - pd.Series(
        table.attrs["pointwise"]["a"]
    )
    # The weights' own scatter gives importance sampling's error, for about 400 effective draws.
    errors = stats.variation(np.exp(-values), axis=0) / 400**0.5
    assert np.median(np.abs(differences / errors)) < 2
    with pytest.warns(jaxsel.ConvergenceWarning, match="unreliable for 'a'"):
        jaxsel.compare({"a": fit}, folds=None)


def test_compare_frees_each_refits_draws_before_the_next(fit, monkeypatch):
    references, live_counts, label_solution = [], [], refits.label_solution

    def record_draws(solution, item, **options):
        output = label_solution(solution, item, **options)
        live_counts.append(sum(reference() is not None for reference in references))
        references.extend(map(weakref.ref, (solution.value.draws, output.posterior.draws)))
        return output

    # With no more threads than chains, the refits run in sequence.
    backend = Backend.choose(threads=2)
    monkeypatch.setattr(Backend, "choose", lambda *arguments: backend)
    monkeypatch.setattr(comparison, "compute_max_pareto_k", lambda draw_count: -np.inf)
    monkeypatch.setattr(refits, "label_solution", record_draws)
    jaxsel.compare({"a": fit}, folds=3)
    assert live_counts == [0, 0, 0]


def test_compare_refuses_other_data(cohort, fit):
    other = dataclasses.replace(fit, visits=fit.visits.select_subjects(np.arange(14) > 0))
    with pytest.raises(jaxsel.InputError, match="'a' and 'b' were not fitted to the same"):
        jaxsel.compare({"a": fit, "b": other})


def test_predictions_and_rates_match_the_dense_conditional_normal(matched):
    table, fit = matched
    history = table.iloc[[20, 21]].assign(id="late", pair=1.0)
    new = table.iloc[[40, 5, 20, 9, 9]].assign(
        t=[3.5, 0.7, 2.0, 1.0, 1.0], id=["p12", "p02", "late", "new", "mate"], pair=[4, 0, 1, 77, 2]
    )
    window, step, past = 0.8, 1e-4, pd.concat([table, history])
    later = [new.assign(t=new["t"] + shift) for shift in (window, -step, step)]
    n, one, zero = len(past), np.eye(5), np.zeros((5, 5))
    targets = {
        "value": np.hstack([one, zero, zero, zero]),
        "mean rate": np.hstack([-one, one, zero, zero]) / window,
        "rate": np.hstack([zero, zero, -one, one]) / (2 * step),
    }
    moments = {name: [] for name in targets}
    noises = fit.posterior.get_other_draws("tau2").ravel()
    for (design, coef, joint, _), noise in zip(
        iterate_dense_draws(fit, pd.concat([past, new, *later])), noises, strict=True
    ):
        weights = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
        mean = design[n:] @ coef + weights @ (past["y"] - design[:n] @ coef)
        covariance = joint[n:, n:] - weights @ joint[:n, n:]
        for name, target in targets.items():
            target_covariance = covariance - noise * np.eye(20) * (name != "value")
            moments[name].append(
                [target @ mean, np.sqrt(np.diag(target @ target_covariance @ target.T))]
            )

    # Visits that the fit already has count once.
    history_option = {"history": pd.concat([history, table.tail(3)])}
    actual = {
        "value": fit.predict(new, **history_option),
        "mean rate": fit.rates(new, window=window, threshold=-0.2, **history_option),
        "rate": fit.rates(new, threshold=-0.2, **history_option),
    }
    for name, prediction in actual.items():
        means, sds = np.swapaxes(moments[name], 0, 1)
        np.testing.assert_allclose(prediction["estimate"], means.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(
            stats.norm.cdf(prediction["upper"], means, sds).mean(0), 0.975, atol=1e-4
        )
        if name != "value":
            below = stats.norm.cdf(-0.2, means, sds).mean(axis=0)
            np.testing.assert_allclose(prediction["probability"], below, atol=1e-4)


def test_rates_default_to_the_last_visits_and_are_plotted(matched):
    table, fit = matched
    last = table.sort_values(["id", "t", "y"]).groupby("id").tail(1)
    np.testing.assert_allclose(fit.rates(), fit.rates(last).assign(time=last["t"]), atol=1e-8)
    later = last.head(2).assign(t=9.0, id=["p00", "new"])
    actual = fit.rates(history=later).loc[["p00", "new"]]
    # Limits are solved to 1e-7 in probability, where the density is about 0.05.
    np.testing.assert_allclose(actual, fit.rates(later, history=later).assign(time=9), atol=1e-5)
    figure = fit.plot_trajectory("p12", threshold=0, ahead=0)
    assert figure.axes[2].lines[0].get_ydata()[-1] == pytest.approx(
        fit.rates(threshold=0).loc["p12", "probability"]
    )
    brownian_fit = dataclasses.replace(fit, settings=fit.settings | {"process": "brownian"})
    with pytest.raises(jaxsel.InputError, match="Give a `window`"):
        brownian_fit.rates()


def test_variogram_matches_a_sum_over_pairs(cohort, fit):
    residuals = cohort["y"] - design_matrix(cohort) @ fit.summary()["estimate"]
    ids, times = pd.factorize(cohort["id"])[0], cohort["t"].to_numpy()
    medians = np.median(fit.posterior.draws[-4:-1], axis=(1, 2))
    covariance = dense_covariance("integrated_brownian", ids, times, *medians)
    pairs = [
        (
            abs(times[i] - times[j]),
            (residuals[i] - residuals[j]) ** 2 / 2,
            (covariance[i, i] + covariance[j, j]) / 2 - covariance[i, j],
        )
        for i, j in itertools.combinations(range(ids.size), 2)
        if ids[i] == ids[j]
    ]
    groups = (pairs := pd.DataFrame(pairs)).groupby(pd.cut(pairs[0], 3, right=False), observed=True)
    np.testing.assert_allclose(fit.variogram(3), groups.mean().assign(n=groups.size()))
    expected = [times.mean(), np.mean(residuals**2), np.diag(covariance).mean(), ids.size]
    np.testing.assert_allclose(fit.variance_by_time(1).iloc[0], expected)


def test_imputations_are_diagnosed_separately_pooled_and_saved(cohort, tmp_path):
    incomplete = cohort.assign(level_a=cohort["level_a"].mask(cohort["id"].isin(["p12", "p03"])))
    options = {"imputations": 3, "checkpoint": tmp_path / "chains.npz"}
    fit = jaxsel.fit_lmm(incomplete, **FIT_OPTIONS, **options)
    assert fit.converged and list(fit.imputations()["converged"]) == [True] * 3
    assert fit.posterior.draws.shape[1] == 12 and "3 of 3 imputations" in repr(fit)
    fit.save(tmp_path / "fit.nc")
    loaded = jaxsel.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(
        loaded.to_tree(), jaxsel.fit_lmm(incomplete, **FIT_OPTIONS, **options).to_tree()
    )

    # A known subject's missing value is imputed, and a new subject's widens the interval.
    rows = incomplete[incomplete["id"] == "p12"]
    assert np.abs(loaded.predict(rows)["estimate"] - rows["y"]).mean() < 1
    complete_rows = cohort[cohort["id"] == "p04"].assign(id="new")
    at_baseline = complete_rows.assign(level_a=complete_rows["level_a"].head(1))
    pd.testing.assert_frame_equal(
        *(loaded.predict(x.tail(1), history=x) for x in (complete_rows, at_baseline))
    )
    new_subject = cohort.iloc[[0, 0]].assign(id=["new", "other"], level_a=[0, np.nan])
    known, unknown = np.diff(loaded.predict(new_subject)[["lower", "upper"]]).ravel() / (2 * 1.96)
    effect = (
        fit.summary().loc["level_a", "estimate"] * incomplete.groupby("id")["level_a"].first().std()
    )
    assert (unknown**2 - known**2) ** 0.5 == pytest.approx(effect, rel=0.25)


def test_sensitivity_refits_under_each_setting(matched):
    result = jaxsel.sensitivity(matched[1], r=[1, 50], delta=[1, 2])
    summary = result.summary()
    # With r = 50 the prior outweighs 12 coefficients, so λ is near r / δ.
    np.testing.assert_allclose(summary.loc[50, "lambda"], [50, 25], rtol=0.3)
    assert summary["converged"].all() and result.fits[3].settings["prior_settings"]["delta"] == 2
    assert result.estimates().index.names == ["r", "delta", "term"] and result.plot().axes
    with pytest.raises(jaxsel.InputError, match="no setting 'shape'"):
        jaxsel.sensitivity(matched[1], shape=[1])


@pytest.mark.validation
def test_batched_refits_equal_single_ones(matched, emulate_accelerator, monkeypatch):
    """An accelerator's path, taken on the CPU. The two would stop at different iterations."""
    monkeypatch.setattr(
        "jaxsel.lmm.refits.StoppingRule", lambda chains, *_: StoppingRule(chains, 100)
    )
    fit = matched[1]
    variants = [RefitVariant(jaxsel.Ridge(r, 1.0), np.arange(14) != r) for r in (1.0, 9.0)]
    expected = refit_variants(fit, variants, 0, Backend.choose(), progress=False)
    emulate_accelerator()
    actual = refit_variants(fit, variants, 0, Backend.choose(), progress=False)
    for [(single, _)], [(batched, _)] in zip(expected, actual, strict=True):
        np.testing.assert_allclose(batched.draws, single.draws, rtol=1e-5, atol=1e-7)
