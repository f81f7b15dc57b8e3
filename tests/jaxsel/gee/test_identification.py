"""Coefficients and working correlations that are infinite, not identified or at a bound."""

import numpy as np
import pytest

import jaxsel
from jaxsel.results.separation import find_separating_directions
from jaxsel_kernels.gee.correlations import CORRELATIONS
from jaxsel_kernels.likelihoods import Binomial
from tests.support.repeated import ROLES, gappy_visits


@pytest.mark.parametrize(
    ("family", "correlation", "penalty"),
    [
        ("binomial", "exchangeable", "scad"),
        pytest.param("poisson", "ar1", "mcp", marks=pytest.mark.validation),
    ],
)
@pytest.mark.parametrize("strength", [0, 0.05])
def test_quasi_separation_is_not_converged(family, correlation, penalty, strength):
    table, rng = gappy_visits(), np.random.default_rng(2)
    counts = rng.binomial(1, 0.5, 128) if family == "binomial" else rng.poisson(3, 128)
    options = {"family": family, "correlation": correlation, "penalty": penalty}
    table = table.assign(m1=1.0 * (table["id"] < 6), y=counts)
    assert jaxsel.fit_pgee(table, **ROLES, **options, strength=strength).converged
    table["y"] *= 1 - table["m1"]
    with pytest.warns(jaxsel.ConvergenceWarning, match="coefficients of 'm1' are infinite"):
        fit = jaxsel.fit_pgee(table, **ROLES, **options, strength=strength)
    summary = fit.summary().query("estimate != 0")
    assert list(summary.index[summary["std_error"].isna()]) == ["m1"]


def test_complete_separation_is_not_converged():
    table = gappy_visits().eval("y = m0 > 3")
    with pytest.warns(jaxsel.ConvergenceWarning, match="separate"):
        jaxsel.fit_pgee(table, **ROLES, strength=0.05, family="binomial")


def test_separation_matches_the_overlap_of_the_classes_on_one_predictor():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(60):
        values, response = rng.integers(0, 4, 6), np.array([0, 0, 0, 1, 1, 1.0])
        controls, cases = np.split(values, 2)
        if np.ptp(values):
            expected = controls.max() <= cases.min() or cases.max() <= controls.min()
            columns, fitted = np.column_stack([np.ones(6), values]), rng.uniform(0.4, 0.6, 6)
            directions = find_separating_directions(
                columns, response, response - fitted, Binomial()
            )
            assert bool(len(directions)) == expected
            outcomes.add(expected)
    assert outcomes == {False, True}


def test_collinear_markers_without_a_penalty_are_refused():
    with pytest.raises(jaxsel.InputError, match=r"^'dose', 'm0', 'm5' are collinear"):
        jaxsel.fit_pgee(gappy_visits().eval("m5 = m0 - 3 * dose"), **ROLES, strength=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_clipped_working_correlation_is_not_converged(sign):
    table = gappy_visits()
    means = table.groupby("id")["y"].transform("mean")
    has_every_visit = table.groupby("id")["y"].transform("size") == 4
    table["y"] = (means - 10) * has_every_visit if sign > 0 else table["y"] - means
    with pytest.warns(jaxsel.ConvergenceWarning, match="clipped"):
        fit = jaxsel.fit_pgee(table, **ROLES, strength=1e4)
    assert fit.working_correlation == pytest.approx(0.999 if sign > 0 else -0.95 / 3)


@pytest.mark.parametrize("name", ["exchangeable", "ar1", "unstructured"])
def test_each_correlation_reports_its_bounds_and_unidentified_parameters(name):
    subjects, times = np.indices((4, 2)).reshape(2, -1)
    correlation = CORRELATIONS[name].from_visits(subjects, 1.0 * times)
    shape = 1 - np.eye(2) if name == "unstructured" else 1
    low, high = (-0.98, 0.98) if name == "unstructured" else (-0.95, 0.999)
    flags = [correlation.is_clipped(np.array(alpha * shape)) for alpha in (low, -0.9, 0.97, high)]
    assert flags == [True, False, False, True]
    assert correlation.count_unidentified() == 0
    assert CORRELATIONS[name].from_visits(np.arange(8), 1.0 * times).count_unidentified() == 1


@pytest.mark.validation
def test_single_row_subjects_give_the_independence_fit_and_say_so():
    table = gappy_visits().assign(id=np.arange(128))
    fit, expected = (
        jaxsel.fit_pgee(table, **ROLES, strength=0.1, correlation=name)
        for name in ("exchangeable", "independence")
    )
    np.testing.assert_allclose(fit.summary()["estimate"], expected.summary()["estimate"], atol=1e-6)
    assert "not identified" in repr(fit)
