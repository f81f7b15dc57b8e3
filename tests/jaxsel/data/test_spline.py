"""The spline basis of the mean trend."""

import numpy as np
import pytest
from scipy.interpolate import make_smoothing_spline

from jaxsel.data.spline import build_spline_basis

RNG = np.random.default_rng(0)
SCHEDULES = {
    "irregular": RNG.uniform(-3, 5, 500),
    "three_times": np.repeat([0.0, 1, 6], [9, 5, 2]),
    "geometric": np.tile(2.0 ** np.arange(10), 4),
    "two_clusters": np.repeat([0.0, 365], 100) + RNG.normal(size=200),
}


@pytest.mark.parametrize("times", SCHEDULES.values(), ids=SCHEDULES)
def test_columns_are_orthonormal_and_invariant_to_zero_and_unit(times):
    basis = build_spline_basis(times, 12)
    columns = basis.evaluate(times)
    assert columns.shape[1] == min(12, np.unique(times).size - 2)
    design = np.column_stack([np.ones(times.size), (times - times.mean()) / times.std(), columns])
    np.testing.assert_allclose(design.T @ design / times.size, np.eye(design.shape[1]), atol=1e-6)
    seconds = 1.6e9 + 86400 * times[::-1]
    rescaled = build_spline_basis(seconds, 12)
    np.testing.assert_allclose(rescaled.evaluate(seconds)[::-1], columns, atol=1e-5)
    np.testing.assert_allclose(rescaled.variances, basis.variances, rtol=1e-5)


def test_ridge_regression_on_the_basis_is_the_smoothing_spline():
    times = np.sort(RNG.uniform(0, 10, 15))
    response = np.sin(times) + RNG.normal(size=15)
    basis = build_spline_basis(times, 13)
    columns = basis.evaluate(times)
    expected = make_smoothing_spline(times, response, lam=0.5)(times)
    shrinkage = (columns.T @ expected) / (columns.T @ response)
    penalties = (1 / shrinkage - 1) * basis.variances
    np.testing.assert_allclose(penalties, penalties[0], rtol=1e-6)
    assert np.all(np.diff(basis.variances) < 0)


def test_extrapolation_is_linear_with_the_slope_at_the_last_knot():
    basis = build_spline_basis(np.arange(8.0), 4)
    values = basis.evaluate(np.array([7 - 1e-6, 7, 9]))
    slopes = basis.evaluate(np.array([9.0]), derivative=True)[0]
    np.testing.assert_allclose((values[1] - values[0]) / 1e-6, slopes, rtol=1e-5)
    np.testing.assert_allclose(values[2], values[1] + 2 * slopes)


@pytest.mark.parametrize("times", [[3.0, 3.0], [0.0, 1.0, 1.0], [0.0, 0.1 + 0.2, 0.3]])
def test_fewer_than_three_distinct_times_give_no_columns(times):
    assert build_spline_basis(np.array(times), 12).evaluate(np.zeros(4)).shape == (4, 0)
