"""Metropolis-Hastings jumps under the logistic likelihood itself, with no Pólya-Gamma weights.

Where the classes are nearly separable, the weights fix the predictor far more tightly than the
data do, so a cluster with a large coefficient rarely enters or leaves given them. Here one Newton
step from the model without the removed cluster proposes the addition and its coefficients.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.paired.submodel import (
    Submodel,
    SubmodelState,
    compute_log_bayes_factors,
    draw_addition,
    eliminate_primary,
)


def run_newton_jumps(
    normals: Float[Array, "jumps width"],
    uniforms: Float[Array, "jumps 3"],
    submodel: Submodel,
    state: SubmodelState,
) -> SubmodelState:
    """Run one jump per row of random numbers. All other coefficients stay as they are."""
    data, width, dtype = submodel.data, submodel.markers_per_cluster, state.coef.dtype
    slots = jnp.arange(state.levels.size)
    index_pairs = list(itertools.combinations_with_replacement(range(width), 2))
    # Any quadratic gives a valid proposal, so float32 loses no accuracy.
    blocks = [x.astype(jnp.float32) for x in submodel.split_columns(submodel.columns)[:-1]]
    products = [blocks[i] * blocks[j] for i, j in index_pairs]

    def expand_log_likelihood(predictor: Array) -> tuple[list[Array], list[Array]]:
        residual, weights = data.compute_derivatives(predictor.astype(jnp.float32))
        scores = [(x @ residual).astype(dtype) for x in blocks]
        return scores, [(x @ weights).astype(dtype) for x in products]

    def compute_contribution(slot: Array, coef: Array) -> Array:
        return jnp.asarray(sum(coef[i] * submodel.columns[slot * width + i] for i in range(width)))

    def run_jump(carry: tuple, noise: tuple[Array, Array]) -> tuple[tuple, None]:
        (levels, coef, predictor, log_densities), (normal, uniform) = carry, noise
        removal = submodel.draw_removal(uniform[0], levels)
        is_removed = slots[:, None] == removal.slot
        removed_coef = jnp.sum(jnp.where(is_removed, coef, 0), axis=0)
        predictor -= compute_contribution(removal.slot, removed_coef)

        scores, curvatures = expand_log_likelihood(predictor)
        precisions = [x + (i == j) for x, (i, j) in zip(curvatures, index_pairs, strict=True)]
        log_evidence = compute_log_bayes_factors(scores, precisions)
        slot, level, _ = draw_addition(uniform[1], removal, log_evidence)
        is_added = slots[:, None] == slot
        drawn_coef = jnp.where(is_added, _draw_coefficients(normal, level, scores, precisions), 0)
        predictor += compute_contribution(slot, jnp.sum(drawn_coef, axis=0))
        proposal = (
            jnp.where(slots == slot, level, removal.levels),
            jnp.where(is_removed, 0, coef) + drawn_coef,
            predictor,
            data.compute_log_densities(predictor),
        )

        def evaluate_quadratic(values: Array) -> Array:
            linear = sum(x * values[:, i] for i, x in enumerate(scores))
            quadratic = sum(
                x * values[:, i] * values[:, j] / (1 + (i == j))
                for x, (i, j) in zip(curvatures, index_pairs, strict=True)
            )
            return jnp.asarray(linear - quadratic)

        # The jump is a Gibbs draw under the quadratic, so only the quadratic's errors remain.
        expected = evaluate_quadratic(drawn_coef) - evaluate_quadratic(coef * is_removed)
        log_ratio = jnp.sum(proposal[-1] - log_densities) - jnp.sum(expected)
        is_accepted = jnp.log(uniform[2]) < log_ratio
        return jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), proposal, carry), None

    marker_coef, fixed_coef = jnp.split(state.coef, [slots.size * width])
    start = (
        state.levels,
        marker_coef.reshape(-1, width),
        state.predictor,
        data.compute_log_densities(state.predictor),
    )
    (levels, marker_coef, predictor, _), _ = jax.lax.scan(run_jump, start, (normals, uniforms))
    return SubmodelState(levels, jnp.append(marker_coef, fixed_coef), predictor)


def _draw_coefficients(
    normals: Array, level: Array, scores: Sequence[Array], precisions: Sequence[Array]
) -> Float[Array, "slots width"]:
    """Draw each slot's coefficients from their Gaussian. Those above ``level`` are 0."""

    def draw(position: int, score: Array, precision: Array) -> Array:
        value = score / precision + normals[position] * jax.lax.rsqrt(precision)
        return jnp.where(level > position, value, 0)

    if len(scores) == 1:
        return draw(0, scores[0], precisions[0])[:, None]
    secondary = draw(1, *eliminate_primary(scores, precisions))
    return jnp.stack(
        [draw(0, scores[0] - precisions[1] * secondary, precisions[0]), secondary], axis=1
    )
