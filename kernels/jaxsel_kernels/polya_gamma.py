"""Exact draws from the Pólya-Gamma distribution PG(1, z), for a whole vector at once.

4 PG(1, z) is the time at which Brownian motion with drift z/2 leaves [-1, 1]. Its density has
one alternating series for short times and one for long (Polson, Scott and Windle, 2013), and
on either side of 2/π three terms reach double precision. The proposals here need no inner
loop and no normal distribution function, and are accepted at least 89% of the time.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsel_kernels.random import sample_noise

SPLIT = 2 / math.pi
# The probability that a standard normal's square exceeds 1 / SPLIT.
TAIL = math.erfc((2 * SPLIT) ** -0.5)
# The drift at which the two proposals are accepted equally often.
STRONG_DRIFT = 1.05
MAX_ROUNDS = 24
# All of this many proposals are rejected with a probability under 4e-12.
STATIC_ROUNDS = 12

Vector = Float[Array, " n"]


def sample_polya_gamma(key: PRNGKeyArray, z: Vector, *, is_static: bool = False) -> Vector:
    """Draw from PG(1, z). The result is NaN where z is.

    ``is_static`` makes all proposals at once, where a loop would synchronize with the host.
    """
    drift = jnp.abs(z) / 2
    if is_static:
        proposed, accepted = _propose(key, jnp.broadcast_to(drift, (STATIC_ROUNDS, drift.size)))
        times = proposed[0]
        for index in range(1, STATIC_ROUNDS):
            times = jnp.where(accepted[index], proposed[index], times)
        return jnp.where(jnp.isnan(z), z, times / 4)

    def run_round(carry: tuple) -> tuple:
        count, times, is_done = carry
        proposed, accepted = _propose(jax.random.fold_in(key, count), drift)
        return count + 1, jnp.where(is_done, times, proposed), is_done | accepted

    def is_unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < MAX_ROUNDS) & ~jnp.all(carry[2])

    return jax.lax.while_loop(is_unfinished, run_round, (0, drift, jnp.isnan(z)))[1] / 4


def _propose(
    key: PRNGKeyArray, drift: Float[Array, "*n"]
) -> tuple[Float[Array, "*n"], Bool[Array, "*n"]]:
    _, (quantile, choice, acceptance_uniform) = sample_noise(
        key, drift.dtype, uniform=(3, *drift.shape)
    )
    has_strong_drift = drift > STRONG_DRIFT
    below_one = 1 - jnp.finfo(drift.dtype).epsneg
    probability = jnp.minimum(1 - quantile * jnp.where(has_strong_drift, 1, TAIL), below_one)
    square = 2 * jax.lax.erf_inv(probability) ** 2

    # Under a strong drift the far barrier is negligible, so the time is inverse Gaussian.
    root = drift + square / 2 + jnp.sqrt(square * (drift + square / 4))
    one_barrier = jnp.where(choice * (root + drift) <= root, 1 / root, root / drift**2)

    # Under a weak one, short times are drawn as if there were none, and long ones are exponential.
    rate = math.pi**2 / 8 + drift**2 / 2
    long_mass = math.pi / 2 * jnp.exp(-rate * SPLIT) / rate
    is_long = choice * (long_mass + 2 * TAIL) < long_mass
    two_pieces = jnp.where(is_long, SPLIT - jnp.log(quantile) / rate, 1 / square)

    time = jnp.where(has_strong_drift, one_barrier, two_pieces)
    # What follows is the density over the envelope: the leading terms' ratio, times the series.
    far_tail = has_strong_drift & (time > SPLIT)
    exponent = jnp.where(far_tail, 0.5 / time - math.pi**2 / 8 * time, 0)
    exponent = jnp.where(has_strong_drift | is_long, exponent, -(drift**2) * time / 2)
    leading = jnp.exp(exponent) * jnp.where(far_tail, time / SPLIT * jnp.sqrt(time / SPLIT), 1)
    q = jnp.exp(-jnp.maximum(4 / time, math.pi**2 * time))
    return time, acceptance_uniform < leading * (1 - 3 * q + 5 * q**3)
