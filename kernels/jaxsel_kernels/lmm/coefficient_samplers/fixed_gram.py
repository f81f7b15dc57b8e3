"""A draw that needs one pass over the design and no factorization.

The Gram matrix is frozen at the warm-up's variance ratios, which gives a Gaussian surrogate
for the coefficients' conditional. A draw from it is the solution of a randomly perturbed
linear system, solved approximately by single-precision conjugate gradients. Cast as a reflection
(Gilavert, Moussaoui and Idier, 2015), it has a Metropolis-Hastings ratio free of
determinants that corrects both approximations, so the chain is exact.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.lmm.coefficient_samplers.base import AbstractConditionalSampler
from jaxsel_kernels.lmm.conjugate_gradient import solve_ridge_system
from jaxsel_kernels.lmm.covariance import UnconstrainedParameters
from jaxsel_kernels.lmm.model import Coefficients, Model, Residual
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.log_sum import sum_term_differences
from jaxsel_kernels.random import sample_noise


class Surrogate(NamedTuple):
    """The likelihood's curvature and score at ``coef``; the score is linear in the position."""

    position: UnconstrainedParameters
    coef: Coefficients
    residual: Residual
    gram: Float[Array, "coefficients coefficients"]
    upper_factor: Float[Array, "coefficients coefficients"]
    gram_float32: Float[Array, "coefficients coefficients"]
    information: Coefficients
    score: Coefficients
    score_slopes: Float[Array, "coefficients dimension"]
    is_corrected: Bool[Array, ""]
    # The columns that precede the markers. XLA would copy that slice in every iteration.
    effect_columns: Float[Array, "k rows"] | None

    def compute_score(self, position: UnconstrainedParameters) -> Coefficients:
        """Return the score at ``coef``."""
        return self.score + self.score_slopes @ (position - self.position)

    def compute_statistics(self, index: Int[Array, " k"], state: LMMState) -> tuple[Array, Array]:
        """Return some coefficients' Gram matrix, and their score at the state."""
        rows = self.gram[index]
        score = self.compute_score(state.position)[index] - rows @ (state.coef - self.coef)
        return rows[:, index], score

    def is_accepted(self, log_ratio: Array, uniform: Array) -> Bool[Array, ""]:
        """Accept or reject. Early in warm-up, correcting a surrogate would stall the chain."""
        return (jnp.log(uniform) < log_ratio) | (~self.is_corrected & jnp.isfinite(log_ratio))


class FixedGramSampler(AbstractConditionalSampler):
    """For markers that vary by visit, with several times more rows than markers.

    ``step_count`` fixes the number of conjugate-gradient steps, as an accelerator needs.
    """

    name: ClassVar[str] = "frozen"
    prefers_vmap: ClassVar[bool] = True
    step_count: int | None = eqx.field(static=True, default=None)

    def tune(
        self,
        model: Model,
        position: UnconstrainedParameters,
        coef: Coefficients,
        is_final: Bool[Array, ""],
    ) -> Surrogate:
        residual = model.response - model.compute_predictor(coef)
        columns = model.columns
        gram = model.covariance.factorize_at(position).compute_gram(columns)
        diagonal = jnp.diag(gram)
        # Duplicated markers make the matrix singular.
        gram += jnp.diag(diagonal) * jnp.finfo(gram.dtype).eps ** (2 / 3)

        def compute_score(position: UnconstrainedParameters) -> tuple[Coefficients, Coefficients]:
            value = columns @ model.covariance.factorize_at(position).solve(residual)
            return value, value

        slopes, value = jax.jacfwd(compute_score, has_aux=True)(position)
        # The linearization is inaccurate while `coef` is far from the posterior mean.
        slopes *= is_final
        factor = cholesky(gram)
        # With correlated markers, each one's marginal precision is the better scale to
        # compare with its prior. The lower bound is for duplicates.
        identity, regularized_factor = jnp.eye(coef.size, dtype=coef.dtype), factor
        if model.term_sizes:
            # Without their prior, the indicators of a group's levels are collinear.
            is_effect = np.isin(np.arange(coef.size), range(model.n_fixed, model.first_marker))
            regularized_factor = cholesky(gram + identity * is_effect.astype(coef.dtype))
        inverse = solve_lower(regularized_factor, identity)
        information = jnp.maximum(1 / jnp.sum(inverse**2, axis=0), diagonal / 100)
        return Surrogate(
            position=position,
            coef=coef,
            residual=residual,
            gram=gram,
            upper_factor=factor.T,
            gram_float32=gram.astype(jnp.float32),
            information=information,
            score=value,
            score_slopes=slopes,
            is_corrected=is_final,
            effect_columns=columns[: model.first_marker] if model.term_sizes else None,
        )

    def compute_effect_statistics(
        self, model: Model, tuning: Surrogate, state: LMMState
    ) -> tuple[Array, Array]:
        size = model.first_marker
        score = tuning.compute_score(state.position) - (state.coef - tuning.coef) @ tuning.gram
        return tuning.gram[:size, :size], score[:size]

    def draw_coefficients(
        self, key: PRNGKeyArray, model: Model, tuning: Surrogate, state: LMMState
    ) -> tuple[LMMState, Array]:
        coef, noise_sd = state.coef, jnp.sqrt(state.noise_var)
        precision = model.compute_prior_precision(state.scales.variance, state.effect_position)
        normals, uniform = sample_noise(key, coef.dtype, normal=(2, coef.size), uniform=())
        noise = noise_sd * (normals[0] @ tuning.upper_factor + jnp.sqrt(precision) * normals[1])

        # The system's solution is coef + proposal. Solving for its distance from a guess keeps
        # the right-hand side of order 1, which single precision needs.
        initial_guess = 2 * tuning.coef * tuning.information / (tuning.information + precision)
        score = tuning.compute_score(state.position)
        rhs = (
            (coef + tuning.coef - initial_guess) @ tuning.gram
            + precision * (coef - initial_guess)
            + score
            + noise
        )
        solution = solve_ridge_system(
            tuning.gram_float32, tuning.information, precision, rhs / noise_sd, self.step_count
        )
        proposal = initial_guess + noise_sd * solution - coef
        residual = tuning.residual - model.compute_predictor_change(proposal - tuning.coef)

        change = proposal - coef
        old, new = map(
            model.covariance.factorize_at(state.position).compute_squares,
            (state.residual, residual),
        )
        reflection = change @ (noise - change @ tuning.gram / 2 - precision * proposal)
        log_ratio = (sum_term_differences(old, new) / 2 + reflection) / state.noise_var
        is_accepted = tuning.is_accepted(log_ratio, uniform)
        return state._replace(
            coef=jnp.where(is_accepted, proposal, coef),
            residual=jnp.where(is_accepted, residual, state.residual),
        ), (jnp.log(uniform) < log_ratio).astype(coef.dtype)
