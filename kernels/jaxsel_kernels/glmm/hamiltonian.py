"""Hamiltonian Monte Carlo for a target that is nearly standard normal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.random import sample_noise

# A standard normal's draws are independent after the time π/2. Skewed variances need longer.
MIN_DURATION, MAX_DURATION = 1.6, 2.8
MAX_STEP_COUNT = 32

Vector = Float[Array, " n"]


def run_trajectory(
    key: PRNGKeyArray,
    compute_log_density: Callable[[Vector], tuple[Array, Any]],
    size: int,
    step_size: Float[Array, ""],
    step_count: int | None,
) -> tuple[Any, Float[Array, ""]]:
    """Make one transition from the origin. Return its auxiliary value and acceptance probability.

    ``compute_log_density`` returns a point's log density, and any auxiliary value.

    A step of size h has kicks of tan(h/2) and a drift of sin(h). Like the leapfrog it is reversible
    and preserves volume, but it is exact for a normal of unit covariance, whatever its mean. So the
    error grows with the departure from that normal, and not with ``size``.

    With a ``step_count`` the loop is static. Otherwise it covers the whole duration.
    """
    dtype = step_size.dtype
    velocity, uniforms = sample_noise(key, dtype, normal=(size,), uniform=(3,))
    duration = MIN_DURATION + (MAX_DURATION - MIN_DURATION) * uniforms[0]
    # A few much smaller steps let a chain leave a region of high curvature.
    step_size *= 1.25 * uniforms[1] ** 0.25
    count = step_count or jnp.minimum(jnp.ceil(duration / step_size), MAX_STEP_COUNT).astype(int)
    step_size = jnp.minimum(step_size, duration / count)
    kick, drift = jnp.tan(step_size / 2), jnp.sin(step_size)
    evaluate = jax.jit(jax.value_and_grad(compute_log_density, has_aux=True), inline=True)

    # Pass 0 evaluates the origin, so that the density is compiled once.
    def advance(index: Array, carry: tuple) -> tuple:
        point, velocity, first, _ = carry
        (log_density, auxiliary), gradient = evaluate(point)
        velocity += jnp.where(index == 0, 0, kick * gradient)
        last = log_density - velocity @ velocity / 2, auxiliary
        first = jax.tree.map(lambda new, old: jnp.where(index == 0, new, old), last, first)
        velocity += kick * gradient
        return point + drift * velocity, velocity, first, last

    origin = jnp.zeros(size, dtype)
    zeros = jax.tree.map(jnp.zeros_like, evaluate.eval_shape(origin)[0])
    *_, first, last = jax.lax.fori_loop(0, count + 1, advance, (origin, velocity, zeros, zeros))
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(last[0] - first[0], 0)))
    chosen = jax.tree.map(
        lambda new, old: jnp.where(uniforms[2] < acceptance, new, old), last, first
    )
    return chosen[1], acceptance
