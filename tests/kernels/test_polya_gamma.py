import jax
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import log_ndtr

from jaxsel_kernels.polya_gamma import sample_polya_gamma

SIZE = 200_000
draw = jax.jit(sample_polya_gamma, static_argnames="is_static")


def compute_cdf(x, z):
    """Integrate the short-time series term by term: each is an inverse Gaussian."""
    time, drift, odd = 4 * x[:, None], abs(z) / 2, 2 * np.arange(40) + 1
    below = log_ndtr((drift * time - odd) / time**0.5) + drift * (1 - odd)
    above = log_ndtr(-(drift * time + odd) / time**0.5) + drift * (1 + odd)
    return (1 + np.exp(-2 * drift)) * (np.exp(below) + np.exp(above)) @ (-1.0) ** np.arange(40)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("z", [0, 1e-8, 0.5, -2.09, 2.11, 4, -12, 100, 1e4, 1e6])
def test_draws_have_the_exact_distribution(x64, z, dtype):
    draws = np.asarray(draw(jax.random.key(int(abs(z) * 100)), np.full(SIZE, z, dtype)), float)
    assert draws.min() > 0
    mean = np.tanh(z / 2) / (2 * z) if z else 0.25
    assert abs(draws.mean() - mean) < 4.5 * draws.std() / SIZE**0.5
    assert stats.kstest(draws[:20_000], lambda x: compute_cdf(x, z)).pvalue > 1e-4


@pytest.mark.parametrize("z", [0, 2.09, -2.11, 30])
def test_static_draws_have_the_exact_distribution(x64, z):
    draws = np.asarray(draw(jax.random.key(1), np.full(20_000, float(z)), is_static=True))
    assert stats.kstest(draws, lambda x: compute_cdf(x, z)).pvalue > 1e-4


@pytest.mark.parametrize("z", [0.5, 4])
def test_the_reference_has_the_known_laplace_transform(z):
    transform = integrate.quad(
        lambda x: 3 * np.exp(-3 * x) * compute_cdf(np.array([x]), z)[0], 0, 12
    )[0]
    assert transform == pytest.approx(np.cosh(z / 2) / np.cosh((z**2 / 4 + 1.5) ** 0.5))


def test_a_nan_does_not_propagate_to_other_draws():
    draws = sample_polya_gamma(jax.random.key(0), np.array([1, np.nan, 2], "float32"))
    assert list(np.isnan(draws)) == [False, True, False]
