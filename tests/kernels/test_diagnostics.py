import arviz as az
import jax
import numpy as np
import pytest
from scipy.signal import lfilter

from jaxsel.results.posterior import build_summary_columns
from jaxsel.runtime.stopping import is_converged
from jaxsel_kernels.diagnostics import Diagnostics, compute_diagnostics, summarize_draws


@pytest.fixture(scope="module")
def draws():
    noise = np.random.default_rng(0).normal(size=(8, 4, 1001))
    return np.stack(
        [
            noise[0],
            lfilter([1], [1, -0.8], noise[1]),
            lfilter([1], [1, 0.3], noise[2]),
            np.exp(3 * noise[3]),
            noise[4] + np.array([0, 0, 0, 0.5])[:, None],
            noise[5] * np.array([1, 1, 1, 3])[:, None],
            # Ties: a point mass, and repeats as after rejected proposals.
            noise[6] * (noise[7] > 0.5),
            np.repeat(noise[7], 3, axis=-1)[:, :1001],
        ]
    )


@pytest.mark.parametrize("on_device", [False, True])
def test_diagnostics_match_arviz(draws, on_device, x64):
    diagnostics = (jax.jit(compute_diagnostics) if on_device else compute_diagnostics)(draws)
    np.testing.assert_allclose(diagnostics.r_hat, [az.rhat(x) for x in draws], atol=1e-4)
    # The libraries differ in the last lags of a chain whose autocorrelation never reaches zero.
    np.testing.assert_allclose(diagnostics.ess, [az.ess(x) for x in draws], rtol=0.02)
    # Splitting drops the middle draw, which ArviZ still uses for the quantiles.
    expected = [az.ess(np.delete(x, 500, axis=-1), method="tail") for x in draws]
    np.testing.assert_allclose(diagnostics.ess_tail, expected, rtol=0.02)


def test_a_tail_at_a_point_mass_has_the_same_ess_on_a_device(draws, x64):
    clipped = np.clip(draws, -0.2, np.array([np.inf, 1] * 4)[:, None, None])
    clipped[0] = np.maximum(draws[0], 1.9)
    expected = compute_diagnostics(clipped).ess_tail
    np.testing.assert_allclose(jax.jit(compute_diagnostics)(clipped).ess_tail, expected, rtol=0.02)
    assert expected[0] > 400


def test_constant_or_non_finite_chains_never_converge(draws):
    invalid = draws[:2].copy()
    invalid[0, 2], invalid[1, 0, 7] = 0.0, np.nan
    with np.errstate(invalid="ignore"):
        assert np.isnan(compute_diagnostics(invalid)).all()


def test_a_slowly_mixing_tail_has_not_converged():
    draws = np.random.default_rng(0).normal(size=(4, 1000))
    # Every chain visits the lower tail in the same few long runs.
    draws[:, np.arange(1000) % 250 < 13] -= 10
    diagnostics = compute_diagnostics(draws)
    assert diagnostics.r_hat < 1.01 and diagnostics.ess > 400 > diagnostics.ess_tail
    assert not is_converged(diagnostics)


def test_intervals_are_quantiles(draws):
    summary = summarize_draws(draws, 0.8)
    expected = np.quantile(draws, [0.1, 0.9], axis=(1, 2))
    np.testing.assert_allclose([summary.lower, summary.upper], expected)


def test_borderline_flags_the_selections_that_flip():
    rng = np.random.default_rng(1)
    means = np.linspace(0, 4, 2000)[:, None, None]
    summaries = [summarize_draws(means + rng.normal(size=(2000, 4, 250)), 0.95) for _ in range(2)]
    first, second = (
        build_summary_columns(x, Diagnostics(1, 1000, 1000), 0.95, 0) for x in summaries
    )
    is_flipped = first["selected"] != second["selected"]
    assert is_flipped.sum() > 20
    assert first["borderline"][is_flipped].mean() > 0.85
    assert first["borderline"].mean() < 0.15
