"""The Markov transitions from which a prior composes its part of an iteration."""

from dataclasses import dataclass
from functools import cached_property

import jax
from jaxtyping import PRNGKeyArray

from jaxsel_kernels.lmm import pair_moves, scale_moves
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import Surrogate
from jaxsel_kernels.lmm.covariance import UnconstrainedParameters, Whitening
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.priors.base import AbstractShrinkagePrior, AbstractSparsePrior
from jaxsel_kernels.priors.horseshoe import Horseshoe


@dataclass
class Moves:
    """Transitions of a chain whose covariance parameters are at ``position``.

    ``is_collapsed`` tells that markers outnumber the directions that they span. Moves that switch
    markers are then cheap beside the coefficients' update, and run in every round.
    """

    model: Model
    position: UnconstrainedParameters
    candidates: pair_moves.Candidates | None
    surrogate: Surrogate | None
    is_collapsed: bool

    @cached_property
    def whitening(self) -> Whitening:
        """The factorization at ``position``, which the moves share."""
        return self.model.covariance.factorize_at(self.position)

    def update_scales(
        self, key: PRNGKeyArray, prior: AbstractShrinkagePrior, state: LMMState
    ) -> LMMState:
        """Run ``prior.update``, given the markers' coefficients."""
        coef = state.coef[self.model.first_marker :] * jax.lax.rsqrt(state.noise_var)
        return state._replace(scales=prior.update(key, state.scales, coef))

    def update_pairs(
        self, key: PRNGKeyArray, prior: AbstractSparsePrior, state: LMMState
    ) -> LMMState:
        """Redraw some of the highest-ranked markers, each with a correlated marker."""
        assert self.candidates is not None
        return pair_moves.update_pairs(
            key, self.model, prior, self.candidates, self.whitening, state, self.surrogate
        )

    def update_strata(
        self, key: PRNGKeyArray, prior: AbstractSparsePrior, state: LMMState
    ) -> LMMState:
        """Redraw a stratified sample of all markers."""
        assert self.candidates is not None
        return pair_moves.update_strata(
            key, self.model, prior, self.candidates, self.whitening, state
        )

    def update_global_scale(self, key: PRNGKeyArray, prior: Horseshoe, state: LMMState) -> LMMState:
        """Rescale the global scale together with the coefficients that the prior dominates."""
        assert self.candidates is not None
        return scale_moves.update_global_scale(
            key, self.model, prior, self.candidates.information, self.whitening, state
        )

    def update_intercept_ratio(self, key: PRNGKeyArray, state: LMMState) -> LMMState:
        """Update φ₁ if markers compete with it. This changes the position, so it ends a round."""
        if self.model.subspace is None or not self.model.covariance.spec.random_intercept:
            return state
        return scale_moves.update_intercept_ratio(key, self.model, self.whitening, state)
