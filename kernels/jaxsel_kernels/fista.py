"""Accelerated proximal gradient steps (FISTA), with restarts and an adaptive step length."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

MAX_STEPS = 5000
# A CPU's steps between checks of the KKT conditions, which can cost as much as a step.
STEPS_PER_CHECK = 8

# A NamedTuple of ``coef`` and of affine functions of it.
State = TypeVar("State", bound=Any)
Scalar = Float[Array, ""]


class Momentum(NamedTuple):
    """The current and the extrapolated ``State``, the steps since a restart, and their length."""

    current: Any
    extrapolated: Any
    step_count: Scalar
    step_length: Scalar

    @classmethod
    def start(cls, point: Any, step_length: Scalar) -> "Momentum":
        """Start at ``point`` with no momentum."""
        return cls(point, point, jnp.zeros_like(step_length), step_length)


def run_fista_steps(
    try_step: Callable[[State, Scalar], tuple[State, Array]], start: Momentum, step_count: int
) -> Momentum:
    """Take ``step_count`` steps.

    ``try_step`` takes a step of a given length, and tells whether the curvature requires a shorter
    one. So the length follows the local curvature, which is far below its bound.
    """

    def step(_: int, momentum: Momentum) -> Momentum:
        current, extrapolated, count, step_length = momentum
        new, needs_backtracking = try_step(extrapolated, step_length)
        is_reversed = (new.coef - extrapolated.coef) @ (new.coef - current.coef) < 0
        count = jnp.where(is_reversed, 0, count + 1)
        next_point = jax.tree.map(lambda a, b: a + count / (count + 3) * (a - b), new, current)
        accepted = Momentum(new, next_point, count, 1.05 * step_length)
        rejected = momentum._replace(step_length=step_length / 2)
        return jax.tree.map(lambda a, b: jnp.where(needs_backtracking, a, b), rejected, accepted)

    return jax.lax.fori_loop(0, step_count, step, start)


def run_fista(
    try_step: Callable[[State, Scalar], tuple[State, Array]],
    compute_residual: Callable[[State], Scalar],
    start: State,
    tolerance: Scalar,
    max_steps: int = MAX_STEPS,
    steps_per_check: int = STEPS_PER_CHECK,
) -> tuple[State, Scalar]:
    """Call ``run_fista_steps`` until the KKT residual is within ``tolerance``; also return it.

    An accelerator synchronizes with its host at each check, so its ``steps_per_check`` should be
    ``loops.STEPS_PER_SYNCHRONIZATION``.
    """

    def run_block(carry: tuple) -> tuple:
        momentum = run_fista_steps(try_step, carry[2], steps_per_check)
        return carry[0] + steps_per_check, compute_residual(momentum.current), momentum

    _, residual, momentum = jax.lax.while_loop(
        lambda carry: (carry[0] < max_steps) & (carry[1] > tolerance),
        run_block,
        (0, compute_residual(start), Momentum.start(start, jnp.ones_like(tolerance))),
    )
    return momentum.current, residual
