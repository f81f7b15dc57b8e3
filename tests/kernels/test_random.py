import jax
import jax.numpy as jnp
import pytest
from scipy import stats

from jaxsel_kernels.random import sample_gamma, sample_inverse_gaussian, sample_noise

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 100_000
ALPHA = 1e-4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_is_normal_and_strictly_inside_the_unit_interval(dtype):
    normal, uniform = sample_noise(jax.random.key(0), dtype, normal=(SIZE,), uniform=(SIZE,))
    assert normal.dtype == uniform.dtype == dtype
    assert uniform.min() > 0 and uniform.max() < 1
    assert stats.kstest(normal, "norm").pvalue > ALPHA
    assert stats.kstest(uniform, "uniform").pvalue > ALPHA


@pytest.mark.parametrize("shape", [0.6, 1.0, 2.0, 37.5, 1e6])
def test_gamma(shape):
    draws = jax.jit(sample_gamma)(jax.random.key(1), shape, jnp.full(SIZE, 3.0))
    assert stats.kstest(draws, stats.gamma(shape, scale=1 / 3).cdf).pvalue > ALPHA


@pytest.mark.parametrize("mean", [1e-3, 1.0, 1e3, 1e8, 1e15])
def test_inverse_gaussian_is_positive_when_the_mean_far_exceeds_the_shape(mean):
    draws = jax.jit(sample_inverse_gaussian)(jax.random.key(2), jnp.full(SIZE, mean), 1.0)
    assert draws.min() > 0
    assert stats.kstest(draws, stats.invgauss(mean).cdf).pvalue > ALPHA
