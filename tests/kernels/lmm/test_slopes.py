"""The coordinates of the correlations between random effects, and their Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel_kernels.lmm import slopes

pytestmark = pytest.mark.usefixtures("x64")

POINTS = np.random.default_rng(0).normal(size=(3, 9))


def test_the_prior_is_uniform_on_correlation_matrices():
    def get_correlations(coordinates):
        factor = slopes.build_covariance_factor(jnp.zeros(4), coordinates)
        return (factor @ factor.T)[np.tril_indices(4, -1)]

    jacobians = jax.jit(jax.vmap(jax.jacfwd(get_correlations)))(POINTS[:, :6])
    priors = jax.jit(jax.vmap(lambda x: slopes.compute_correlation_log_prior(x, 4)))(POINTS[:, :6])
    assert np.ptp(np.asarray(priors) - np.linalg.slogdet(jacobians)[1]) < 1e-10


def test_scaling_the_last_pivot_changes_nothing_else_and_reports_its_jacobian():
    def scale(position):
        change, last_row, log_jacobian = slopes.scale_last_pivot(position[4:], 0.7)
        return jnp.concatenate([position[:4].at[2].add(change), last_row]), log_jacobian

    @jax.jit
    def evaluate(old):
        jacobian, log_jacobian = jax.jacfwd(scale, has_aux=True)(old)
        factors = [slopes.build_covariance_factor(x[:3], x[3:]) for x in (old, scale(old)[0])]
        return *factors, jacobian, log_jacobian

    old, new, jacobian, log_jacobian = map(np.array, evaluate(POINTS[0, :6]))
    old[-1, -1] *= np.exp(0.35)
    np.testing.assert_allclose(new, old)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1])
