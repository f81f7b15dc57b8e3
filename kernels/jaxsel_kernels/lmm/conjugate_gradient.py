"""An approximate solver for the fixed-Gram sampler's linear system, in single precision."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.cpu import fuse_on_cpu

# The residual, in posterior SDs. It sets the sampler's acceptance rate, not its target.
TOLERANCE = 0.04

Vector = Float[Array, " n"]


class _State(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    squared_norm: Float[Array, ""]
    step_index: int


def solve_ridge_system(
    gram: Float[Array, "n n"],
    information: Vector,
    precision: Vector,
    rhs: Vector,
    step_count: int | None,
) -> Vector:
    """Solve ``(gram + diag(precision)) x = rhs`` by conjugate gradients.

    ``information + precision`` approximates the posterior precisions, and scales the system. With
    a ``step_count`` the loop has that static length, and steps after convergence change nothing.
    """
    scale = jax.lax.rsqrt(information + precision)
    low_scale, ridge, low_rhs = (
        x.astype(gram.dtype) for x in (scale, precision * scale**2, rhs * scale)
    )
    solve = partial(_run_steps, gram, low_scale, ridge, low_rhs, step_count)
    return scale * (fuse_on_cpu(solve, has_products=True) if step_count is None else solve())


def _run_steps(
    gram: Float[Array, "n n"],
    scale: Vector,
    ridge: Vector,
    rhs: Vector,
    step_count: int | None,
) -> Vector:
    def step(state: _State) -> _State:
        direction, is_active = state.direction, state.squared_norm > TOLERANCE**2
        product = gram @ (direction * scale) * scale + ridge * direction
        length = jnp.where(is_active, state.squared_norm / jnp.sum(direction * product), 0)
        residual = state.residual - length * product
        squared_norm = jnp.sum(residual**2)
        return _State(
            solution=state.solution + length * direction,
            residual=residual,
            direction=residual
            + jnp.where(is_active, squared_norm / state.squared_norm, 0) * direction,
            squared_norm=squared_norm,
            step_index=state.step_index + 1,
        )

    state = _State(jnp.zeros_like(rhs), rhs, rhs, jnp.sum(rhs**2), 0)
    if step_count is not None:
        return jax.lax.fori_loop(0, step_count, lambda _, x: step(x), state).solution
    return jax.lax.while_loop(
        lambda x: (x.squared_norm > TOLERANCE**2) & (x.step_index < rhs.size + 20), step, state
    ).solution
