"""Minimizing a deviance over variance ratios."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.loops import iterate_while
from jaxsel_kernels.screening.tests import Scalar

MAX_STEPS = 200
# A ratio is RATIO_OFFSET * (exp(position) - 1): linear near 0, which a logarithm cannot reach.
RATIO_OFFSET = 0.01
# The gain in deviance that a further step is expected to bring, and its bound if steps fail.
TOLERANCE = 1e-9
MAX_REMAINING_GAIN = 1e-4

Position = Float[Array, " d"]


class Optimum(NamedTuple):
    """A position, the objective there, and the BFGS approximation of its Hessian."""

    position: Position
    value: Scalar
    gradient: Position
    curvature: Float[Array, "d d"]


def minimize_deviance(
    objective: Callable[[Position], tuple[Scalar, Position]],
    position: Position,
    curvature: Array,
    bounds: tuple[Position, Position],
    block_steps: int,
) -> tuple[Optimum, Bool[Array, ""]]:
    """Run BFGS within ``bounds``, with one evaluation per step: a step that fails is shortened.

    ``objective`` returns a value and its gradient. Also tell whether the minimum was reached.
    """
    low, high = bounds

    def compute_direction(current: Optimum) -> Position:
        free = jnp.where(current.gradient > 0, current.position > low, current.position < high)
        factor = cholesky(jnp.where(free & free[:, None], current.curvature, jnp.eye(free.size)))
        return -solve_lower(factor, solve_lower(factor, free * current.gradient), transpose=True)

    def step(carry: tuple) -> tuple:
        count, current, move, length = carry
        step_length = length * jnp.minimum(1, 2 / jnp.max(jnp.abs(move)))
        new = jnp.where(
            count == 0, current.position, jnp.clip(current.position + step_length * move, low, high)
        )
        value, gradient = objective(new)
        change, gradient_change = new - current.position, gradient - current.gradient
        hessian_step_product = current.curvature @ change
        # Powell's damping keeps the curvature positive, and lets it fall where the surface is flat.
        weight = jnp.minimum(
            1,
            0.8 / jnp.maximum(1 - change @ gradient_change / (change @ hessian_step_product), 0.8),
        )
        gradient_change = weight * gradient_change + (1 - weight) * hessian_step_product
        update = jnp.outer(gradient_change, gradient_change) / (
            change @ gradient_change
        ) - jnp.outer(hessian_step_product, hessian_step_product) / (change @ hessian_step_product)
        candidate = Optimum(
            new,
            value,
            gradient,
            current.curvature + jnp.where(change @ hessian_step_product > 0, update, 0),
        )
        is_better = (count == 0) | (value < current.value)
        current = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), candidate, current)
        return count + 1, current, compute_direction(current), jnp.where(is_better, 1, length / 3)

    def compute_expected_gain(carry: tuple) -> Scalar:
        return -carry[1].gradient @ carry[2] / 2

    def is_unfinished(carry: tuple) -> Bool[Array, ""]:
        return (
            (carry[0] < MAX_STEPS) & (compute_expected_gain(carry) > TOLERANCE) & (carry[3] > 1e-5)
        )

    ones = jnp.ones_like(position)
    start = 0, Optimum(position, ones[0], -ones, curvature), ones, ones[0]
    end = iterate_while(is_unfinished, step, start, block_steps)
    # A deviance that still falls at the upper bound of a ratio is unbounded, and has no minimum.
    is_unbounded = jnp.any((end[1].position >= high) & (end[1].gradient < -0.5))
    return end[1], (compute_expected_gain(end) < MAX_REMAINING_GAIN) & ~is_unbounded
