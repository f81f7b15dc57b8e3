"""The Gibbs draw, from a new Cholesky factor of the coefficients' precision."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.lmm.coefficient_samplers.base import AbstractConditionalSampler
from jaxsel_kernels.lmm.covariance import Whitening
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.random import sample_noise


class CholeskySampler(AbstractConditionalSampler):
    """For few columns, or subject-level markers fewer than the subjects.

    Subject-level markers enter through one weighted mean per subject, not through the rows.
    """

    name: ClassVar[str] = "direct"

    def compute_effect_statistics(
        self, model: Model, tuning: None, state: LMMState
    ) -> tuple[Array, Array]:
        # XLA shares these equations with the draw that follows.
        gram, score = _build_normal_equations(model, model.covariance.factorize_at(state.position))
        size = model.first_marker
        return gram[:size, :size], score[:size] - gram[:size] @ state.coef

    def draw_coefficients(
        self, key: PRNGKeyArray, model: Model, tuning: None, state: LMMState
    ) -> tuple[LMMState, Array]:
        gram, score = _build_normal_equations(model, model.covariance.factorize_at(state.position))
        precision = model.compute_prior_precision(state.scales.variance, state.effect_position)
        factor = cholesky(gram + jnp.diag(precision))
        noise = jnp.sqrt(state.noise_var) * sample_noise(key, score.dtype, normal=score.shape)[0]
        whitened = solve_lower(factor, score) + noise
        coef = solve_lower(factor, whitened, transpose=True)
        residual = model.response - model.compute_predictor(coef)
        return state._replace(coef=coef, residual=residual), jnp.ones((), coef.dtype)


def _build_normal_equations(model: Model, whitening: Whitening) -> tuple[Array, Array]:
    """Return ZᵀV⁻¹Z and ZᵀV⁻¹y."""
    columns = model.stack_columns_and_response()
    if model.subspace is None:
        gram = whitening.compute_gram(columns)
        return gram[:-1, :-1], gram[-1, :-1]
    transform, projected, gram = model.subspace.reduce(model.covariance.layout, whitening, columns)
    markers = transform(model.subspace.loadings)
    cross = projected @ markers.T
    return (
        jnp.block([[gram[:-1, :-1], cross[:-1]], [cross[:-1].T, markers @ markers.T]]),
        jnp.concatenate([gram[-1, :-1], cross[-1]]),
    )
