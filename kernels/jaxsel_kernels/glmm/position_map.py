"""Coordinates in which the log variances are nearly standard normal."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.glmm.model import Position
from jaxsel_kernels.linalg import cholesky, solve_lower

# For a standard normal u, `u - a * (sqrt(1 + u**2) - 1)` has about these multiples of a as its mean
# and its skewness.
MEAN_PER_ASYMMETRY, SKEWNESS_PER_ASYMMETRY = -0.35, -1.7
MAX_ASYMMETRY = 0.7


class PositionMoments(NamedTuple):
    """The position's first three powers, and its products with itself and with other variables."""

    powers: Float[Array, "3 dimension"]
    products: Float[Array, "dimension dimension+others"]
    others: Float[Array, " others"]

    @classmethod
    def compute(cls, position: Position, others: Float[Array, " others"]) -> Self:
        """Return the terms of one state, which warm-up averages."""
        powers = jnp.stack([position, position**2, position**3])
        return cls(powers, jnp.outer(position, jnp.append(position, others)), others)


class PositionMap(NamedTuple):
    """The position is ``centre + sds * (u - asymmetry * (sqrt(1 + u**2) - 1))``.

    A weakly determined log variance has a long left tail, which that removes from u. ``root`` is a
    root of u's covariance, and ``regression`` has the other variables' slopes on the same factors.
    """

    centre: Position
    sds: Position
    asymmetry: Position
    root: Float[Array, "dimension dimension"]
    regression: Float[Array, "others dimension"]

    @classmethod
    def fit(cls, moments: PositionMoments, weight: Array, default_variance: float) -> Self:
        """Match the moments. ``weight`` shrinks skewness and correlations; 0 ignores variances."""
        (mean, square, cube), size = moments.powers, moments.powers.shape[1]
        variances = jnp.maximum(square - mean**2, 0)
        third_moments = cube - 3 * mean * variances - mean**3
        sds = jnp.sqrt(jnp.where(weight > 0, variances, default_variance) + default_variance / 100)
        asymmetry = weight * third_moments / sds**3 / SKEWNESS_PER_ASYMMETRY
        asymmetry = jnp.clip(asymmetry, -MAX_ASYMMETRY, MAX_ASYMMETRY)
        covariance = moments.products - jnp.outer(mean, jnp.append(mean, moments.others))
        own, cross = jnp.split(weight * covariance / sds[:, None], [size], axis=1)
        root = jnp.where(jnp.eye(size, dtype=bool), 1, own / sds)
        if size:
            root = cholesky(root)
            cross = solve_lower(root, cross)
        return cls(mean - MEAN_PER_ASYMMETRY * asymmetry * sds, sds, asymmetry, root, cross.T)

    def to_coordinates(self, position: Position) -> Position:
        """Return u."""
        asymmetry = self.asymmetry
        shifted = (position - self.centre) / self.sds - asymmetry
        return (shifted + asymmetry * jnp.sqrt(shifted**2 + 1 - asymmetry**2)) / (1 - asymmetry**2)

    def to_position(self, coordinates: Position) -> tuple[Position, Float[Array, ""]]:
        """Return the position at u, and the log Jacobian up to a constant."""
        radii = jnp.sqrt(1 + coordinates**2)
        position = self.centre + self.sds * (coordinates - self.asymmetry * (radii - 1))
        return position, jnp.sum(jnp.log1p(-self.asymmetry * coordinates / radii))
