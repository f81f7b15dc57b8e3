"""The tail of a score whose residuals or marker are skewed, as with rare events.

The reference distribution keeps the residuals, and reassigns the marker's values among the subjects
and among the rows. Its cumulants are products of the marker's and the residuals'.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from jaxsel_kernels.screening.tests import Scalar

# Cumulants are of the orders 2 to 5.
ORDERS = (2, 3, 4, 5)
BISECTION_STEPS = 22
# The bracket of the saddlepoint, as logarithms of its ratio to the normal distribution's.
LOG_TILT_BOUNDS = (-8.0, 4.0)
# The bound on the skewness of the jumps, which is noisy when they hardly differ.
MAX_JUMP_SKEWNESS = 2.0

Cumulants = Float[Array, " 4"]


def compute_cumulants(values: Float[Array, " n"], weights: Float[Array, " n"]) -> Cumulants:
    """Return the cumulants of a value that is drawn with probability proportional to its weight."""
    weights /= jnp.sum(weights)
    centred = values - values @ weights
    return _convert_moments(jnp.stack([centred**order @ weights for order in ORDERS]), 1.0)


def sum_cumulants(values: Float[Array, " n"], weights: Float[Array, " n"]) -> Cumulants:
    """Return the total cumulants of centred values whose variances are proportional to weights."""
    sums = jnp.stack([jnp.sum(values**order) for order in ORDERS])
    return _convert_moments(sums, jnp.sum(weights) ** 2 / (weights @ weights))


def _convert_moments(sums: Cumulants, count: Scalar | float) -> Cumulants:
    second, third, fourth, fifth = sums
    return jnp.stack(
        [second, third, fourth - 3 * second**2 / count, fifth - 10 * second * third / count]
    )


def compute_deviate(statistic: Scalar, cumulants: Cumulants) -> Scalar:
    """Return the normal deviate with the two-sided tail probability of a positive ``statistic``.

    The statistic has variance 1, and otherwise the shape of ``cumulants``. It is taken as a centred
    compound Poisson variable with two sizes of jump, whose tails are the approximation r*.
    """
    _, third, fourth, fifth = cumulants / cumulants[0] ** (jnp.array(ORDERS) / 2)
    # The standardized cumulants are the moments of the jumps, weighted by their share of variance.
    spread = jnp.sqrt(jnp.maximum(fourth - third**2, 1e-8))
    skewness = (fifth - 3 * third * spread**2 - third**3) / spread**3
    skewness = jnp.clip(skewness, -MAX_JUMP_SKEWNESS, MAX_JUMP_SKEWNESS)
    signs = jnp.array([1.0, -1.0])
    nodes = skewness / 2 + signs * jnp.sqrt(1 + skewness**2 / 4)
    shares, jumps = 1 / (1 + nodes**2), third + spread * nodes
    # The first axis is the upper and the lower tail.
    jumps = signs[:, None] * jnp.where(jnp.abs(jumps) < 1e-4, 1e-4, jumps)

    def bisect(index: Array, log_tilts: Float[Array, " 2"]) -> Float[Array, " 2"]:
        growth = jnp.exp(statistic * jnp.exp(log_tilts)[:, None] * jumps) - 1
        is_below = jnp.sum(shares * growth / jumps, axis=1) < statistic
        return log_tilts + jnp.where(is_below, 1, -1) * (high - low) / (4 << index)

    low, high = LOG_TILT_BOUNDS
    log_tilts = jax.lax.fori_loop(0, BISECTION_STEPS, bisect, jnp.full(2, (low + high) / 2))
    tilts = statistic * jnp.exp(log_tilts)
    exponents = tilts[:, None] * jumps
    generating = jnp.sum(shares * (jnp.expm1(exponents) - exponents) / jumps**2, axis=1)
    roots = jnp.sqrt(2 * (tilts * statistic - generating))
    variances = jnp.sum(shares * jnp.exp(exponents), axis=1)
    adjusted = roots + jnp.log(tilts * jnp.sqrt(variances) / roots) / roots
    # r* diverges at the end of a bounded tail, where Chernoff's bound is exact.
    probability = jnp.sum(jnp.fmin(ndtr(-adjusted), jnp.exp(-(roots**2) / 2)))
    return jnp.where(probability > 1e-300, -ndtri(jnp.minimum(probability, 1) / 2), jnp.min(roots))
