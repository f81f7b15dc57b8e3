"""The interface of a coefficient sampler, and the update shared by the conditional ones."""

import abc
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxsel_kernels.likelihoods import LogDensityTerms
from jaxsel_kernels.lmm.covariance import UnconstrainedParameters
from jaxsel_kernels.lmm.model import Coefficients, Model
from jaxsel_kernels.lmm.state import LMMInfo, LMMState
from jaxsel_kernels.metropolis import StudentTProposal, run_metropolis_steps
from jaxsel_kernels.priors.base import AbstractShrinkagePrior


class AbstractCoefficientSampler(eqx.Module):
    """An update of the coefficients, the variance ratios and the noise variance."""

    name: eqx.AbstractClassVar[str]
    # Whether the chains of a fit gain from sharing each pass over the design.
    prefers_vmap: ClassVar[bool] = False
    # Whether this sampler integrates out the coefficients, as it must when markers are many.
    is_collapsed: ClassVar[bool] = False

    def get_position(self, prior: AbstractShrinkagePrior, state: LMMState) -> Array:
        """Return the parameters that this sampler updates by Metropolis-Hastings."""
        return state.position

    def tune(
        self,
        model: Model,
        position: UnconstrainedParameters,
        coef: Coefficients,
        is_final: Bool[Array, ""],
    ) -> Any:
        """Precompute what ``update`` needs from warm-up means; exact only once ``is_final``."""
        return None

    def compute_effect_statistics(
        self, model: Model, tuning: Any, state: LMMState
    ) -> tuple[Array, Array]:
        """Return the Gram matrix and the score of the coefficients that precede the markers."""
        rows = jnp.vstack([model.columns[: model.first_marker], state.residual])
        gram = model.covariance.factorize_at(state.position).compute_gram(rows)
        return gram[:-1, :-1], gram[-1, :-1]

    @abc.abstractmethod
    def update(
        self,
        key: PRNGKeyArray,
        model: Model,
        prior: AbstractShrinkagePrior,
        reference: StudentTProposal,
        tuning: Any,
        state: LMMState,
    ) -> tuple[LMMState, LMMInfo]:
        """Return the updated state, and which proposals were accepted."""


class AbstractConditionalSampler(AbstractCoefficientSampler):
    """Draws the coefficients, then the ratios given them with τ² integrated out, then τ²."""

    @abc.abstractmethod
    def draw_coefficients(
        self, key: PRNGKeyArray, model: Model, tuning: Any, state: LMMState
    ) -> tuple[LMMState, Array]:
        """Update ``coef`` and ``residual`` given the rest; also return the acceptance, 0 or 1."""

    def update(
        self,
        key: PRNGKeyArray,
        model: Model,
        prior: AbstractShrinkagePrior,
        reference: StudentTProposal,
        tuning: Any,
        state: LMMState,
    ) -> tuple[LMMState, LMMInfo]:
        coef_key, position_key, noise_key = jax.random.split(key, 3)
        state, coef_acceptance = self.draw_coefficients(coef_key, model, tuning, state)
        precision = model.compute_prior_precision(state.scales.variance, state.effect_position)
        penalty = state.coef**2 @ precision
        degrees_of_freedom = model.n_visits + (state.coef.size - model.n_fixed)

        def evaluate(position: UnconstrainedParameters) -> LogDensityTerms:
            whitening = model.covariance.factorize_at(position)
            squares = *whitening.compute_squares(state.residual), penalty[None]
            return LogDensityTerms(
                model.covariance.compute_log_prior(position), whitening.log_dets, squares
            )

        compare = partial(
            model.likelihood.compute_marginal_log_ratio, degrees_of_freedom=degrees_of_freedom
        )
        # XLA shares most of this evaluation with the draw above.
        start = evaluate(state.position)
        result = run_metropolis_steps(
            position_key, evaluate, compare, state.position, reference, state.log_step, start
        )
        noise_var = model.likelihood.sample_noise_variance(
            noise_key, result.aux, degrees_of_freedom
        )
        info = LMMInfo(position_acceptance=result.acceptance, coef_acceptance=coef_acceptance)
        return state._replace(position=result.position, noise_var=noise_var), info
