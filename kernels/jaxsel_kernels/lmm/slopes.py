"""The covariance of a subject's random slopes and intercept, and the prior of its correlations.

Row ``i`` of the correlations' Cholesky factor is ``(sinh(w), 1)`` scaled to unit length, for ``i``
unconstrained coordinates ``w``. With two effects, ``w`` is the correlation's Fisher transform.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Coordinates = Float[Array, " pairs"]


def count_pairs(effect_count: int) -> int:
    """Return the number of correlations among ``effect_count`` effects."""
    return effect_count * (effect_count - 1) // 2


def build_covariance_factor(
    log_variances: Float[Array, " q"], coordinates: Coordinates
) -> Float[Array, "q q"]:
    """Return the lower Cholesky factor of the effects' covariance."""
    rows = _build_rows(coordinates, log_variances.size)
    return rows * jnp.sqrt(jnp.exp(log_variances) / jnp.sum(rows**2, axis=1))[:, None]


def compute_correlation_log_prior(coordinates: Coordinates, effect_count: int) -> Float[Array, ""]:
    """Return the log density, up to a constant, under which correlation matrices are uniform."""
    squared_norms = jnp.sum(_build_rows(coordinates, effect_count) ** 2, axis=1)
    return _sum_log_cosh(coordinates) - (effect_count + 1) / 2 * jnp.sum(jnp.log(squared_norms))


def scale_last_pivot(
    last_row: Coordinates, shift: Float[Array, ""]
) -> tuple[Float[Array, ""], Coordinates, Float[Array, ""]]:
    """Multiply the last effect's variance given the others by ``exp(shift)``.

    Return the change in its log variance, the new coordinates of its row, and the log Jacobian.
    """
    old = jnp.sinh(last_row)
    new = old * jnp.exp(-shift / 2)
    new_row = jnp.arcsinh(new)
    log_jacobian = _sum_log_cosh(last_row) - _sum_log_cosh(new_row) - last_row.size * shift / 2
    return shift + jnp.log1p(new @ new) - jnp.log1p(old @ old), new_row, log_jacobian


def _build_rows(coordinates: Coordinates, effect_count: int) -> Float[Array, "q q"]:
    # A product with constant masks fuses, which a scatter would not.
    masks = np.zeros((coordinates.size, effect_count, effect_count), coordinates.dtype)
    masks[np.arange(coordinates.size), *np.tril_indices(effect_count, -1)] = 1
    identity = np.eye(effect_count, dtype=coordinates.dtype)
    return identity + jnp.sum(jnp.sinh(coordinates)[:, None, None] * masks, axis=0)


def _sum_log_cosh(values: Array) -> Float[Array, ""]:
    return jnp.sum(jnp.logaddexp(values, -values))
