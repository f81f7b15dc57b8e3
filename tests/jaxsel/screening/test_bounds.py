"""Covariance parameters that are at a bound, not identified, or have several optima."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import jaxsel
from jaxsel_kernels.screening.moments import estimate_correlation
from tests.support.repeated import ROLES, fixed_columns, gappy_visits

PROCESS = {"process": "integrated_brownian"}


@pytest.mark.parametrize("options", [{}, {"method": "lmm"}, {"method": "gee"}, PROCESS], ids=str)
@pytest.mark.parametrize(("slope", "noise"), [(0, 0), (0.3, 0), (0, 1e-6)])
def test_response_constant_within_subject_gives_the_between_subject_test(options, slope, noise):
    table = gappy_visits()
    table["y"] = table.groupby("id")["y"].transform("mean") + noise * table["y"]
    table["y"] += slope * table["month"]
    table["m1"] = table["m1"].mask(table.index % 7 == 0)
    result = jaxsel.screen(table, **ROLES | options)
    assert "compares the subjects' means" in repr(result)
    assert "subjects' means" in result.describe_method()
    for name in ("m0", "m1", "m2"):
        observed = table.dropna(subset=name)
        rows = np.column_stack([fixed_columns(observed), observed[[name, "y"]]])
        triangle = np.linalg.qr(pd.DataFrame(rows).groupby(observed["id"].values).mean()).R
        statistic = abs(triangle[-2, -1] / triangle[-1, -1]) * 35**0.5
        expected = 2 * stats.t.sf(statistic, 35)
        assert result.summary().loc[name, "p_value"] == pytest.approx(expected, rel=1e-8)


def test_working_correlation_is_zero_without_pairs_of_rows():
    # The sum of products is then rounding error.
    estimate = estimate_correlation(lambda ratio: (5.0, 1e-7), jnp.ones(5), jnp.zeros(()), True)
    assert estimate.ratio == 0 and estimate.converged and not estimate.at_bound


@pytest.mark.validation
@pytest.mark.parametrize("method", ["robust", "gee"])
def test_single_row_subjects_give_least_squares_with_hc2_errors(method):
    table = gappy_visits().assign(id=np.arange(128))
    summary = jaxsel.screen(table, **ROLES, method=method).summary()
    columns = np.column_stack([fixed_columns(table), table["m0"]])
    inverse = np.linalg.pinv(columns)
    residuals, leverages = table["y"] - columns @ inverse @ table["y"], np.diag(columns @ inverse)
    expected = (
        inverse[-1] @ table["y"],
        np.linalg.norm(inverse[-1] * residuals / np.sqrt(1 - leverages)),
    )
    np.testing.assert_allclose(summary.loc["m0", ["estimate", "std_error"]].astype(float), expected)
    assert not summary["at_bound"].any()


def simulate_opposite_slopes():
    """Markers whose slopes within and between subjects have opposite signs."""
    table, rng = gappy_visits(), np.random.default_rng(0)
    between, within, noise = rng.normal(size=40)[table["id"]], *rng.normal(size=(2, len(table)))
    for index, scale in enumerate(np.linspace(0.06, 0.14, 12)):
        table[f"m{index}"] = between - 0.15 * within + scale * noise
    return table.assign(y=between + 0.3 * within)


def compute_dense_profile(table, name, restricted):
    """Return the deviance and the marker's slope on a fine grid of variance ratios."""
    ids = table["id"].to_numpy()
    eigenvalues, eigenvectors = np.linalg.eigh(1.0 * (ids[:, None] == ids))
    variances = 1 + np.outer(np.expm1(np.linspace(0, 9, 900)), eigenvalues)
    columns = eigenvectors.T @ np.column_stack([fixed_columns(table), table[[name, "y"]]])
    triangles = np.linalg.qr(columns / np.sqrt(variances)[..., None], mode="r")
    logs = 2 * np.log(np.abs(np.diagonal(triangles, axis1=1, axis2=2)))
    deviances = (len(table) - 5 * restricted) * logs[:, -1] + restricted * logs[:, :-1].sum(axis=1)
    return deviances + np.log(variances).sum(axis=1), triangles[:, -2, -1] / triangles[:, -2, -2]


@pytest.mark.parametrize(
    "options",
    [{"test": "wald"}, {"test": "lrt"}, pytest.param(PROCESS, marks=pytest.mark.validation)],
    ids=str,
)
def test_mixed_model_returns_the_global_optimum(options):
    table = simulate_opposite_slopes()
    estimates = jaxsel.screen(table, **ROLES | options).summary()["estimate"]
    bimodal_signs = set()
    for name, estimate in estimates.items():
        deviances, slopes = compute_dense_profile(table, name, options.get("test") == "wald")
        minima = np.sort(deviances[signal.argrelmin(np.append(deviances, np.inf), mode="wrap")])
        # The data have no process, so fitting one changes the slope and the deviance only a little.
        if options is PROCESS and minima.size > 1 and minima[1] - minima[0] < 4:
            continue
        expected = slopes[deviances.argmin()]
        assert estimate == pytest.approx(expected, abs=0.2 if options is PROCESS else 0.01)
        if minima.size > 1:
            bimodal_signs.add(np.sign(expected))
    assert bimodal_signs == {-1, 1}


@pytest.mark.parametrize(
    ("method", "message"), [("lmm", "lower bound of 0"), ("gee", "clipped to its bound")]
)
def test_covariance_parameter_at_its_bound_is_flagged(method, message):
    table = gappy_visits()
    assert not jaxsel.screen(table, **ROLES, method=method).summary()["at_bound"].any()
    table["y"] -= table.groupby("id")["y"].transform("mean")
    result = jaxsel.screen(table, **ROLES, method=method)
    assert result.summary()["at_bound"].iloc[3:].all() and message in repr(result)


@pytest.mark.parametrize(
    "options", [{"method": "lmm"}, pytest.param(PROCESS, marks=pytest.mark.validation)], ids=str
)
def test_marker_with_an_unbounded_likelihood_is_not_converged(options):
    table = gappy_visits()
    table["m3"] = table["y"] + table["m2"]
    with pytest.warns(jaxsel.ConvergenceWarning, match=r"Not tested \(not converged\): 'm3'\."):
        jaxsel.screen(table, **ROLES | options)
