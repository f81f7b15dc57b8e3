"""The moment estimate of an exchangeable working correlation, as in geepack."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.loops import iterate_while
from jaxsel_kernels.screening.tests import Scalar

MAX_STEPS = 240
MAX_ALPHA = 0.9999


class CorrelationEstimate(NamedTuple):
    """``ratio`` is α / (1 - α). It is ``at_bound`` if α was clipped to stay positive definite."""

    ratio: Scalar
    converged: Bool[Array, ""]
    at_bound: Bool[Array, ""]


def estimate_correlation(
    compute_moments: Callable[[Array], tuple[Scalar, Scalar]],
    visits: Float[Array, " subjects"],
    start: Scalar,
    exchangeable: bool,
    block_steps: int = 1,
) -> CorrelationEstimate:
    """Solve for the α that the residuals at α reproduce, from the ratio ``start``.

    ``compute_moments`` returns, at a ratio, the residuals' sum of squares and their sum of products
    over ordered pairs within subject. Without such pairs, or unless ``exchangeable``, α is 0.
    ``block_steps`` is that of ``iterate_while``.
    """
    if not exchangeable:
        return CorrelationEstimate(0 * start, jnp.array(True), jnp.array(False))
    pair_count, min_alpha = visits @ (visits - 1), -0.95 / jnp.maximum(jnp.max(visits) - 1, 1)

    def compute_alpha(alpha: Scalar) -> Scalar:
        squares, products = compute_moments(alpha / (1 - alpha))
        moment = jnp.nan_to_num(products / pair_count / (squares / jnp.sum(visits)))
        return jnp.where(pair_count > 0, jnp.clip(moment, min_alpha, MAX_ALPHA), 0)

    def step_secant(carry: tuple) -> tuple:
        count, last, last_gap, alpha = carry
        gap = compute_alpha(alpha) - alpha
        # Fixed-point iteration can be slow, or cycle, when subjects are few.
        slope = jnp.where(count > 0, jnp.clip((last_gap - gap) / (alpha - last), 0.1, 10), 1)
        return count + 1, alpha, gap, jnp.clip(alpha + gap / slope, min_alpha, MAX_ALPHA)

    tolerance = jnp.finfo(start.dtype).eps ** 0.7
    _, alpha, gap, _ = iterate_while(
        lambda carry: (carry[0] < MAX_STEPS) & (jnp.abs(carry[2]) > tolerance),
        step_secant,
        (0, start, jnp.ones_like(start), start / (1 + start)),
        block_steps,
    )
    at_bound = (alpha < min_alpha + 2 * tolerance) | (alpha > MAX_ALPHA - 2 * tolerance)
    return CorrelationEstimate(alpha / (1 - alpha), jnp.abs(gap) <= tolerance, at_bound)
