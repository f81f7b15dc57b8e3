"""Moves of the markers' prior variances together with their coefficients.

They keep the position and the noise, so the other effects follow the markers as if they were
integrated out.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsel_kernels.cpu import compute_log1p, fuse_on_cpu
from jaxsel_kernels.glmm.markers import MarkerApproximation, Vector
from jaxsel_kernels.glmm.model import GLMM, Position, Rows
from jaxsel_kernels.glmm.transport import Evaluation, Noise, Transport
from jaxsel_kernels.lmm.pair_moves import PROMINENT_SHARE, sample_pairs
from jaxsel_kernels.metropolis import StudentTProposal, run_metropolis_steps
from jaxsel_kernels.priors.base import AbstractShrinkagePrior, AbstractSparsePrior, Scales
from jaxsel_kernels.random import sample_noise

# A round has one pass of pair moves for this many markers, up to the limit.
MARKERS_PER_PASS, MAX_PASS_COUNT = 250, 4
ROUND_COUNT = 2
# Below this squared correlation, a marker is no better a partner than any other.
MIN_PARTNER_OVERLAP = 0.1


class MarkerState(NamedTuple):
    """The markers' coefficients and scales, and the model's evaluation at them."""

    coef: Vector
    scales: Scales
    evaluation: Evaluation


class MarkerMoves(NamedTuple):
    """The moves of a chain at one ``position`` and ``noise``."""

    model: GLMM
    prior: AbstractShrinkagePrior
    transport: Transport
    approximation: MarkerApproximation
    global_reference: StudentTProposal
    position: Position
    noise: Noise

    def run(self, key: PRNGKeyArray, state: MarkerState) -> MarkerState:
        """Switch markers, update their scales and rescale them, as far as the prior can."""
        model, approximation = self.model, self.approximation
        has_strata = approximation.strata is not None
        pass_count = min(math.ceil(model.marker_count / MARKERS_PER_PASS), MAX_PASS_COUNT)
        if has_strata:
            gain = model.call_fused(
                lambda: approximation.compute_gain(model, self.transport, self.position)
            )

        def run_pass(state: MarkerState, key: PRNGKeyArray) -> tuple[MarkerState, None]:
            return self._switch_markers(key, gain, state), None

        def run_round(state: MarkerState, keys: PRNGKeyArray) -> tuple[MarkerState, None]:
            if has_strata:
                state, _ = jax.lax.scan(run_pass, state, keys[2:])
            state = state._replace(scales=self.prior.update(keys[0], state.scales, state.coef))
            return self._rescale(keys[1], state), None

        keys = jax.random.split(key, (ROUND_COUNT, 2 + pass_count))
        return jax.lax.scan(run_round, state, keys)[0]

    def _evaluate(self, marker_predictor: Rows) -> Evaluation:
        return self.transport.evaluate(self.model, self.position, marker_predictor, self.noise)

    def _rescale(self, key: PRNGKeyArray, state: MarkerState) -> MarkerState:
        """Update any global scale, with the coefficients nearly integrated out.

        Each keeps its quantile in the posterior that it would have with the others at the centre.
        """
        model, prior, start = self.model, self.prior, self.prior.get_global_position(state.scales)
        if not start.size:
            return state
        information, scores = self.approximation.information, self.approximation.scores
        is_strong = scores**2 > 2 * math.log(1 + scores.size) * information
        # Under a dense prior, the other markers absorb most of each one's score.
        scores *= prior.is_sparse

        def compute_moments(variance: Vector) -> tuple[Vector, Vector]:
            posterior_variance = variance / (1 + variance * information)
            return posterior_variance * scores, jnp.sqrt(posterior_variance)

        def attach_density(state: MarkerState, density: Array) -> tuple[MarkerState, Array]:
            variance = state.scales.variance
            deviances = state.coef**2 * (1 / variance + model.slab_precisions)
            deviances += compute_log1p(variance * information)
            return state, density + state.evaluation.log_density - jnp.sum(deviances) / 2

        def run_steps() -> MarkerState:
            means, sds = compute_moments(state.scales.variance)
            normals = (state.coef - means) / sds

            def evaluate(position: Array) -> tuple[MarkerState, Array]:
                scales, density = prior.shift_global_position(state.scales, position, is_strong)
                means, sds = compute_moments(scales.variance)
                coef = means + sds * normals
                change = model.compute_marker_predictor(coef - state.coef, rounds=True)
                evaluation = self._evaluate(state.evaluation.marker_predictor + change)
                return attach_density(MarkerState(coef, scales, evaluation), density)

            density = prior.shift_global_position(state.scales, start, is_strong)[1]
            return run_metropolis_steps(
                key,
                evaluate,
                lambda new, old: new[1] - old[1],
                start,
                self.global_reference,
                log_step=jnp.zeros_like(density),
                start=attach_density(state, density),
            ).aux[0]

        return model.call_fused(run_steps)

    def _switch_markers(self, key: PRNGKeyArray, gain: Array, state: MarkerState) -> MarkerState:
        """Select a marker of each stratum, as ``update_strata`` does, and redraw them in pairs.

        The pass is reversible under a quadratic log likelihood, and is then corrected. The
        quadratic's score is exact with the selected markers at the centre. So it does not depend on
        their coefficients, and the correction needs no normalizing constant.
        """
        model, prior, approximation = self.model, self.prior, self.approximation
        strata, priorities = approximation.strata, approximation.priorities
        assert strata is not None and priorities is not None
        assert isinstance(prior, AbstractSparsePrior)
        size, dtype = strata.shape[1], state.coef.dtype
        selection_key, draw_key = jax.random.split(key)
        _, uniforms = sample_noise(selection_key, dtype, uniform=(3 + size // 2, size))

        def compute_weight(priority: Array, variance: Array, markers: Array) -> Array:
            inclusion = prior.compute_inclusion_weight(variance, approximation.information[markers])
            return priority + (priority > 0) * PROMINENT_SHARE * model.marker_count * inclusion

        weights = compute_weight(priorities, state.scales.variance[strata], strata)
        cumulative = jnp.tri(len(weights), dtype=dtype) @ weights
        cells = jnp.sum(cumulative < uniforms[0] * cumulative[-1], axis=0), jnp.arange(size)
        selected, competing = strata[cells], jnp.maximum(cumulative[-1] - weights[cells], 0)
        roots, coef = approximation.root[selected], state.coef[selected]
        gram, multiply = gain**2 * (roots @ roots.T).astype(dtype), model.bind_markers(selected)
        slab, offsets = model.slab_precisions[selected], coef - approximation.centre[selected]

        def evaluate_change(change: Array) -> Evaluation:
            return self._evaluate(state.evaluation.marker_predictor + multiply(change))

        differentiate = jax.grad(lambda change: evaluate_change(change).log_density)
        scores = model.call_fused(lambda: differentiate(-offsets) - gram @ offsets)
        slots = fuse_on_cpu(
            _pair_slots, gram + jnp.diag(slab), uniforms[1, :2], uniforms[3:]
        ).ravel()
        markers = selected[slots]

        def compute_log_probability(pair: Array, variance: Array) -> Array:
            cell = slots[pair, None]
            own_weights = compute_weight(priorities[cells][cell], variance, selected[cell])
            return -jnp.log1p(competing[cell] / own_weights)

        scales, pair_coef, _ = sample_pairs(
            draw_key,
            prior,
            state.scales,
            coef[slots],
            approximation.information,
            ((gram + jnp.diag(slab))[slots][:, slots], (scores - slab * coef)[slots]),
            markers.reshape(-1, 2),
            compute_log_probability,
        )
        new_coef = state.coef.at[markers].set(pair_coef)

        def test_proposal() -> MarkerState:
            change = new_coef[selected] - coef
            proposal = MarkerState(new_coef, scales, evaluate_change(change))
            log_ratio = proposal.evaluation.log_density - state.evaluation.log_density
            log_ratio -= change @ (scores - gram @ change / 2)
            is_accepted = jnp.log(uniforms[2, 0]) < log_ratio
            return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, state)

        return model.call_fused(test_proposal)


def _pair_slots(
    gram: Float[Array, "k k"], uniforms: Float[Array, "2"], jitter: Float[Array, "k/2 k"]
) -> Int[Array, "k/2 2"]:
    """Pair half of the slots, each with a correlated slot or else with one of the other half.

    The sequence of pairs is as probable as its reverse, which makes the pass reversible.
    """
    size, indices = len(gram), jnp.arange(len(gram))
    direction = jnp.where(uniforms[0] < 0.5, 1, -1)
    leaders = ((uniforms[1] * size).astype(int) + direction * indices[: size // 2]) % size
    overlaps = gram[leaders] ** 2 / (jnp.diag(gram)[leaders, None] * jnp.diag(gram))
    is_opposite = indices == (leaders[:, None] + size // 2) % size
    preferences = jnp.where(is_opposite, jnp.maximum(overlaps, MIN_PARTNER_OVERLAP), overlaps)
    preferences = jnp.where(indices == leaders[:, None], -1, preferences * (0.5 + jitter))
    return jnp.stack([leaders, jnp.argmax(preferences, axis=1)], axis=1)
