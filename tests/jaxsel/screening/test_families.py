"""The screen of a binary or count response."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import jaxsel
from jaxsel.data.design import build_design
from jaxsel.data.roles import assign_roles
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.method_protocol import Dataset
from jaxsel.screening.ranking import rank_markers
from jaxsel.screening.trend import append_spline, choose_spline
from tests.support.discrete_outcomes import ROLES, read_outcome, simulate_outcome
from tests.support.null_markers import draw_null_markers, screen_null_markers
from tests.support.repeated import COLUMNS, gappy_visits

SAMPLE = Path(__file__).parents[2] / "samples" / "screen-format-5-binomial.nc"
BINARY = {"family": "binomial", "covariates": "c"}
COUNTS = {"family": "poisson", "covariates": "c", "offset": "log(days)"}
RESULTS = ["estimate", "std_error", "df", "p_value"]
# The quick tests have this many markers, and so share one compilation.
MARKER_COUNT = 2000


def add_null_markers(table):
    return table.join(draw_null_markers(table, "slope", MARKER_COUNT - 1))


@pytest.fixture(scope="module")
def binary():
    return add_null_markers(simulate_outcome("binomial", slope=1.5))


@pytest.fixture(scope="module")
def result(binary):
    return jaxsel.screen(binary, **ROLES, **BINARY)


@pytest.mark.parametrize("kind", ["constant", "slope", "serial", "skewed"])
def test_size_is_kept_with_few_events_and_random_slopes(kind):
    table, rng = simulate_outcome("binomial"), np.random.default_rng(1)
    slopes = 1.5 * rng.normal(size=60)[table["id"]]
    table["y"] = rng.binomial(1, special.expit(slopes * (table["t"] - 1.5) - 3))
    p_values = screen_null_markers(table, kind, MARKER_COUNT, **BINARY)
    # Each bound is 4 Monte Carlo errors from the nominal rate.
    assert 0.03 <= (p_values < 0.05).mean() <= 0.07
    assert (p_values < 0.002).sum() <= stats.binom.isf(1e-4, MARKER_COUNT, 0.002)


def check_against_dense_gee(row, table, terms):
    """Compare with the last term's slope and model-based error under exchangeable correlation."""
    columns = np.column_stack([pd.get_dummies(table["t"]), table["c"], *terms])
    is_pair = np.equal.outer(*[table["id"].to_numpy()] * 2) & ~np.eye(len(table), dtype=bool)
    coefficients = np.zeros(columns.shape[1])
    for _ in range(30):
        means = special.expit(columns @ coefficients)
        scales = np.sqrt(means * (1 - means))
        residuals = (table["y"].to_numpy() - means) / scales
        alpha = np.outer(residuals, residuals)[is_pair].mean() / np.mean(residuals**2)
        design = columns * scales[:, None]
        weighted = np.linalg.solve(np.eye(len(table)) + alpha * is_pair, design).T
        coefficients += np.linalg.solve(weighted @ design, weighted @ residuals)
    error = np.linalg.inv(weighted @ design)[-1, -1] ** 0.5
    # The prior and the bound on the Pearson residuals differ.
    assert row["estimate"] == pytest.approx(coefficients[-1], abs=0.1 * error)
    assert row["std_error"] == pytest.approx(error, rel=0.1)


def test_slope_of_a_strong_marker_solves_the_dense_estimating_equations(binary, result):
    check_against_dense_gee(result.summary().loc["x"], binary, [binary["x"]])


@pytest.mark.parametrize("converter_count", [0, 1, 5])
def test_persistent_state_is_compared_between_subjects(binary, converter_count):
    is_case, is_early = binary["id"] < 25, (binary["id"] < converter_count) & (binary["t"] == 0)
    table = binary.assign(y=1 * (is_case & ~is_early))
    shifted = [f"m{index}" for index in range(200)]
    table[shifted] = table[shifted].add(0.8 * is_case, axis=0)
    p_values = jaxsel.screen(table, **ROLES, **BINARY).summary()["p_value"]
    means = table.groupby("id")[shifted].mean()
    expected = np.mean(stats.ttest_ind(means[:25], means[25:]).pvalue < 0.05)
    assert np.mean(p_values[shifted] < 0.05) > 0.8 * expected > 0.5
    assert 0.03 <= np.mean(p_values.drop(shifted) < 0.05) <= 0.07


@pytest.mark.validation
@pytest.mark.parametrize("kind", ["independent", "constant", "skewed"])
def test_size_is_kept_if_cases_have_fewer_rows(kind):
    # 20 cases with one row, and 40 controls with 5 or 6.
    ids = np.repeat(np.arange(60), [1] * 20 + [5, 6] * 20)
    table = pd.DataFrame(
        {"id": ids, "t": np.arange(240) % 4, "c": np.sin(ids), "y": 1 * (ids < 20)}
    )
    assert 0.03 <= np.mean(screen_null_markers(table, kind, **BINARY) < 0.05) <= 0.07


@pytest.mark.validation
def test_matched_sets_keep_the_size_for_markers_that_vary_mainly_between_them(binary):
    table = binary[["id", "t", "c"]].eval("y = 1 * (t == id % 4)")
    markers = 3 * draw_null_markers(table, "constant", MARKER_COUNT)
    markers += draw_null_markers(table, "independent", MARKER_COUNT)
    result = jaxsel.screen(table.join(markers), **ROLES, **BINARY)
    assert 0.03 <= np.mean(result.summary()["p_value"] < 0.05) <= 0.07
    assert "the odds ratios are marginal" in repr(result)


def test_result_is_invariant_to_row_order_labels_units_and_the_case(binary, result):
    changed = binary.sample(frac=1, random_state=0).eval("id = 100 - id\nt = 2000 + t / 12")
    changed = changed.assign(x=1e5 + 1e-2 * changed["x"], y=changed["y"].map({0: "a", 1: "b"}))
    summary = jaxsel.screen(changed, **ROLES, **BINARY, case="a").summary()
    summary["estimate"] *= -1
    summary.loc["x", ["estimate", "std_error"]] *= 1e-2
    np.testing.assert_allclose(summary[RESULTS], result.summary()[RESULTS], rtol=1e-5, atol=1e-8)


def test_separation_gives_finite_estimates_that_are_flagged(binary):
    table = binary.assign(x=binary["y"] + 0.01 * binary["x"])
    result = jaxsel.screen(table, **ROLES, **BINARY)
    row = result.summary().loc["x"]
    assert result.converged and row["selected"] and row["at_bound"] and row["estimate"] < 30
    assert "its estimate rests on the prior" in result.describe_convergence()

    result = jaxsel.screen(binary.eval("y = y * (t > 0)"), **ROLES, **BINARY)
    assert result.converged and result.selected == ["x"]
    assert "their coefficients rest on the prior" in repr(result)


def test_prediction_is_logistic_regression_on_the_selection(binary, result):
    assert result.selected == ["x"] and "prior" not in repr(result)
    columns = pd.get_dummies(binary[["c", "x", "t"]], columns=["t"], drop_first=True)
    expected = LogisticRegression(C=1e9, tol=1e-10).fit(columns, binary["y"]).predict_proba(columns)
    # The prior's precision of 1 / 25 is under 0.5% of the data's.
    np.testing.assert_allclose(result.predict(binary)["estimate"], expected[:, 1], atol=0.005)


def test_saved_fit_keeps_the_odds_ratios(binary):
    fit = jaxsel.load(SAMPLE)
    summary, shown = fit.summary(), fit.get_selected_summary()
    np.testing.assert_allclose(summary["odds_ratio_upper"], np.exp(summary["upper"]))
    np.testing.assert_allclose(shown["upper"], summary.loc[shown.index, "odds_ratio_upper"])
    assert "against y = 1 in 240 rows, using a score test" in fit.describe_method()
    assert fit.plot().axes[0].get_xlabel() == "Log odds ratio"
    np.testing.assert_allclose(fit.predict(binary[:2])["estimate"], [0.260334898, 0.05470306])


def test_gaussian_offset_is_subtracted_from_the_response():
    table = gappy_visits().eval("base = 3 * sin(id + month)")
    result = jaxsel.screen(table.eval("y = y + base"), **COLUMNS, offset="base")
    expected = jaxsel.screen(table, **COLUMNS, markers="m*")
    pd.testing.assert_frame_equal(result.summary(), expected.summary())
    difference = result.predict(table) - expected.predict(table)
    np.testing.assert_allclose(difference["estimate"], table["base"], atol=1e-10)


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("y", {}, "only the two values .* Set family='binomial'"),
        ("0 * y", {"family": "binomial"}, "must have exactly two classes"),
        ("y - 1", {"family": "poisson"}, "is negative"),
        ("y / 2", {"family": "negative_binomial"}, "is fractional"),
        ("c", {"case": 1}, "Use it with family='binomial'"),
        ("y", {"family": "logistic"}, "Unknown family"),
        ("y", {"family": "binomial", "method": "gee"}, "has one test"),
        ("y", {"family": "poisson", "process": "brownian"}, "has one test"),
    ],
)
def test_invalid_response_or_options_raise_input_error(response, options, message):
    table = simulate_outcome("binomial").eval(f"y = {response}")
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.screen(table, **ROLES, **options)


@pytest.mark.validation
@pytest.mark.parametrize(
    ("name", "family"),
    [("ohio", "binomial"), ("respiratory", "binomial"), ("seizure", "negative_binomial")],
)
def test_size_is_kept_on_real_outcomes(name, family):
    table, covariates = read_outcome(name)
    # The spline gives each of the four visits its own mean, so "shared" stands for every trend.
    kinds = ["constant", "independent", "slope", "serial", "shared", "skewed", "genotype"]
    kinds += ["missing", "product"] * (name == "seizure")
    rates = {
        kind: np.mean(screen_null_markers(table, kind, family=family, covariates=covariates) < 0.05)
        for kind in kinds
    }
    print(name, {kind: float(rate) for kind, rate in rates.items()})
    assert min(rates.values()) >= 0.03 and max(rates.values()) <= 0.07


@pytest.mark.validation
@pytest.mark.parametrize("kind", ["slope", "skewed", "genotype"])
def test_tail_is_within_a_factor_of_two_with_three_percent_events(kind):
    tables = [simulate_outcome("binomial", seed, (200, 6), -4) for seed in range(10)]
    assert np.mean([table["y"] for table in tables]) == pytest.approx(0.03, abs=0.005)
    p_values = [screen_null_markers(x, kind, 4000, seed, **BINARY) for seed, x in enumerate(tables)]
    print(f"{kind}: rejection_rate={np.mean(np.less(p_values, 0.001)):.5f}")
    # 40 are expected, so the lower bound is 3 Monte Carlo errors away.
    assert 0.0005 <= np.mean(np.less(p_values, 0.001)) <= 0.002


@pytest.mark.validation
@pytest.mark.parametrize(("family", "slope"), [("poisson", 0.1), ("negative_binomial", 1.0)])
def test_intervals_cover_a_rate_ratio(family, slope):
    tables = (simulate_outcome(family, seed, slope=slope) for seed in range(200))
    rows = pd.concat([jaxsel.screen(x, **ROLES, **COUNTS).summary() for x in tables])
    coverage = (rows["rate_ratio_lower"] < np.exp(slope)) & (
        np.exp(slope) < rows["rate_ratio_upper"]
    )
    print(f"mean={rows['estimate'].mean():.4f}, coverage={coverage.mean():.3f}")
    assert (rows["status"] == "ok").all() and coverage.sum() >= stats.binom.ppf(1e-3, 200, 0.95)
    # Penalized quasi-likelihood has a bias of a few percent.
    assert abs(rows["estimate"].mean() - slope) < 3 * rows["estimate"].sem() + 0.03 * slope
    # A Poisson regression with an intercept reproduces the total count.
    table = simulate_outcome(family, slope=slope)
    counts = jaxsel.screen(table, **ROLES, **COUNTS).predict(table)["estimate"]
    assert counts.sum() == pytest.approx(table["y"].sum())


@pytest.mark.validation
def test_independent_rows_get_logistic_regression_and_fishers_tail():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": 1 * (np.arange(1000) < 30), "x": rng.normal(size=1000)})
    table["x"] += table["y"]
    # Of 50 carriers, 7 are among the 30 cases.
    table["carrier"] = 1 * table.index.isin([*range(7), *range(957, 1000)])
    summary = jaxsel.screen(table, response="y", family="binomial", method="ols").summary()
    for name in ("x", "carrier"):
        expected = LogisticRegression(C=1e9, tol=1e-10).fit(table[[name]], table["y"]).coef_.item()
        assert summary.loc[name, "estimate"] == pytest.approx(expected, rel=0.01)
    # A continuous approximation falls between the exact tails with and without the observed count.
    lower, upper = stats.hypergeom.sf([7, 6], 1000, 30, 50)
    assert lower < summary.loc["carrier", "p_value"] < upper


@pytest.mark.validation
def test_size_is_kept_if_the_observed_rows_depend_on_the_response():
    table, rng = simulate_outcome("binomial", 0, (100, 4), -3), np.random.default_rng(0)
    is_case = table["id"] < 20
    designs = {
        "case-cohort": (table["y"], (table["y"] == 1) | (rng.random(len(table)) < 0.2)),
        "cases seen once": (1 * is_case, ~is_case | (table["t"] == table["id"] % 4)),
    }
    for name, (response, is_observed) in designs.items():
        kinds = [draw_null_markers(table, x, 1000) for x in ("independent", "slope", "skewed")]
        markers = pd.concat(kinds, axis=1, ignore_index=True).add_prefix("m")[is_observed]
        rows = table.assign(y=response, x=table["x"].where(response == 0)).join(markers)
        summary = jaxsel.screen(rows, **ROLES, **BINARY).summary()
        rates = np.mean(summary["p_value"][1:].to_numpy().reshape(3, -1) < 0.05, axis=1)
        print(name, rates)
        assert summary.loc["x", "status"] == "missing values"
        # This is 3 Monte Carlo errors.
        np.testing.assert_allclose(rates, 0.05, atol=0.021)


@pytest.mark.validation
def test_markers_that_vary_by_site_keep_the_size_with_random_groups():
    rates = []
    for seed in range(5):
        rng, sites = np.random.default_rng(seed), np.arange(480) // 4 % 12
        table = simulate_outcome("binomial", seed, (120, 4), rng.normal(size=12)[sites] - 1)
        values = rng.normal(size=(12, 1000))[sites]
        values[:, 500:] += rng.normal(size=(480, 500))
        table = table.assign(site=sites).join(pd.DataFrame(values).add_prefix("m"))
        options = BINARY | {"random_groups": "site"}
        p_values = jaxsel.screen(table, **ROLES, **options, markers="m*").summary()["p_value"]
        rates.append(np.mean(p_values.to_numpy().reshape(2, -1) < 0.05, axis=1))
    print(np.round(rates, 3))
    np.testing.assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.02)


@pytest.mark.validation
def test_ranking_follows_the_screen_and_ignores_held_out_subjects(binary, result):
    roles = assign_roles(binary, **ROLES, markers=None, covariates="c")
    design, rankings = build_design(binary, roles, family="binomial"), []
    design = append_spline(design, choose_spline(design, "spline"))
    is_training = design.subjects % 5 > 0
    for response in (design.response, np.where(is_training, design.response, 1)):
        changed, masks = (
            dataclasses.replace(design, response=response),
            np.array([is_training | True, is_training]),
        )
        coroutine = rank_markers(changed, design.markers.T, masks, "lmm", 20, "binomial")
        rankings.append(Executor(Backend.choose()).run_fit(coroutine))
    p_values = result.summary()["p_value"]
    np.testing.assert_array_equal(p_values.iloc[rankings[0][0]], p_values.nsmallest(20))
    np.testing.assert_array_equal(rankings[0][1], rankings[1][1])
    assert (rankings[0][0] != rankings[1][0]).any()


@pytest.mark.validation
def test_incomplete_product_solves_the_equations_of_its_observed_rows(binary):
    table = binary.assign(x=(binary["x"] / (1 + binary["t"])).mask(binary.index % 9 == 0))
    summary, rows = jaxsel.screen(table, **ROLES, **BINARY, markers="x:t").summary(), table.dropna()
    assert summary.loc["x:t", "n_rows"] == len(rows)
    check_against_dense_gee(summary.loc["x:t"], rows, [rows["x"], rows["x"] * rows["t"]])


@pytest.mark.validation
def test_sweep_on_an_accelerator_equals_single_screens(
    binary, result, emulate_accelerator, tmp_path
):
    emulate_accelerator()
    expected = result.summary()["estimate"][:20]
    dataset = Dataset(binary, 0 * expected, ROLES | {"covariates": "c"})
    study = jaxsel.Study(
        generator=lambda rng: dataset,
        methods={"screen": jaxsel.Screen(family="binomial")},
        metrics=["mean_squared_error"],
        replicates=3,
    )
    rows = jaxsel.sweep(study, out=tmp_path).replicates()
    np.testing.assert_allclose(rows["mean_squared_error"], np.mean(expected**2))
