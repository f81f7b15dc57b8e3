"""Values below a detection limit, as a working response with precision weights.

A Tobit regression on the fixed effects (Tobin, 1958) gives each row's probability of censoring. The
working response of Fisher scoring at that fit has the uncensored mean as its expectation, to first
order, so the mixed model estimates effects on the uncensored scale. This is marginal
quasi-likelihood (Breslow and Clayton, 1993).
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.differential.algebra import (
    embed_diagonal,
    invert,
    multiply_vector,
    sum_products,
)
from jaxsel_kernels.differential.reduction import sum_rows

NEWTON_STEPS = 6
# The effects are shrunk as by this many rows without effects, so that they exist even if a whole
# group is censored.
PRIOR_ROWS = 4.0
# The response is linearized at a mean at most this many SDs below the limit. Further below, a rare
# detected value would become an outlier.
MAX_DEPTH = 1.0
# The normal density underflows a little beyond this many SDs.
MAX_HEIGHT = 25.0


def _compute_hazard(z: Array) -> tuple[Array, Array]:
    """Return the normal density over the distribution function, and the latter."""
    probability = jax.lax.erfc(-z / math.sqrt(2)) / 2
    return jnp.exp(-(z**2) / 2) / (math.sqrt(2 * math.pi) * probability), probability


def linearize_censored(
    fixed: Float[Array, "rows p"],
    dispersion: Float[Array, "rows k"],
    values: Float[Array, "rows markers"],
    mask: Float[Array, "rows markers"],
    limits: Float[Array, " markers"],
) -> tuple[Array, Array]:
    """Return the working response and its weights. A value at its marker's limit is censored.

    The logarithm of the SD is linear in ``dispersion``. ``values`` and ``limits`` are centred on
    the mean of ``values``, which is 0 outside ``mask``.
    """
    is_censored, (p, k) = (values <= limits) & (mask > 0), (fixed.shape[1], dispersion.shape[1])
    is_detected = mask * ~is_censored
    detected_count = sum_rows(is_detected)
    scale = jnp.sqrt(sum_rows(values**2) / detected_count)
    penalties = jnp.array([0, *[PRIOR_ROWS] * (p - 1), *[2 * PRIOR_ROWS] * k, 0])[:, None]

    def get_moments(parameters: Array) -> tuple[Array, Array]:
        """Return each row's mean and the reciprocal of its SD."""
        precision = parameters[-1] / scale
        return fixed @ parameters[:p] / precision, precision * jnp.exp(
            dispersion @ parameters[p:-1]
        )

    # The parameters are the coefficients over the SD, those of the dispersion, and scale / SD. At a
    # given dispersion the log likelihood is concave in them (Olsen, 1978).
    def take_step(_: int, parameters: Array) -> Array:
        means, precisions = get_moments(parameters)
        z = jnp.maximum(precisions * (values - means), -MAX_HEIGHT)
        hazard, _probability = _compute_hazard(z)
        slopes = mask * jnp.where(is_censored, hazard, -z)
        weights = mask * jnp.where(is_censored, hazard * (hazard + z), 1)
        factors = (precisions / parameters[-1])[:, None]
        columns = [
            -fixed[..., None] * factors * scale,
            dispersion[..., None] * z[:, None],
            factors * values[:, None],
        ]
        jacobian = jnp.concatenate(columns, 1)
        products = sum_products(
            jacobian, jnp.concatenate([jacobian * weights[:, None], slopes[:, None]], 1)
        )
        # A detected value's density also has its precision as a factor.
        first = [
            jnp.zeros((p, len(limits))),
            dispersion.T @ is_detected,
            (detected_count / parameters[-1])[None],
        ]
        second = [first[0], dispersion.T**2 @ is_detected, first[2] / parameters[-1]]
        hessian = products[:, :-1] + embed_diagonal(penalties + jnp.concatenate(second))
        gradient = products[:, -1] + jnp.concatenate(first) - penalties * parameters
        step = multiply_vector(invert(hessian).matrix, gradient)
        # The step is shortened so that no SD changes by much more than a factor of 2.
        change = jnp.abs(step[p:-1]).sum(0) + jnp.abs(step[-1] / parameters[-1])
        return parameters + step * jnp.minimum(1, 0.7 / change)

    start = jnp.zeros((p + k + 1, len(limits))).at[-1].set(1)
    means, precisions = get_moments(jax.lax.fori_loop(0, NEWTON_STEPS, take_step, start))
    means = jnp.maximum(means, limits - MAX_DEPTH / precisions)
    depths = jnp.maximum(precisions * (limits - means), -MAX_HEIGHT)
    hazard, probability = _compute_hazard(depths)
    information = 1 - probability * (1 - hazard * (hazard + depths))
    working = means + jnp.where(is_censored, -hazard / precisions, values - means) / information
    has_censoring = detected_count < sum_rows(mask)
    return (
        jnp.where(has_censoring, working, values),
        jnp.where(has_censoring, information, 1) * mask,
    )
