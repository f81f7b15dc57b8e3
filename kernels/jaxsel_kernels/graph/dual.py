"""The graphical lasso's dual: the largest log determinant within the strength of the sample.

Projected Barzilai-Borwein steps are all matrix products, and few if the graph is dense.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxsel_kernels.graph.neighbours import Matrix, Scalar

MAX_STEPS = 500
# A step must improve on the worst of this many earlier points.
LINE_SEARCH_HISTORY = 6


class DualIterate(NamedTuple):
    """``gap`` is the covariance minus the sample, and ``gradient`` the covariance's inverse.

    ``history`` has the last log determinants, and ``residual`` the largest projected gradient.
    """

    step_count: Int[Array, ""]
    gap: Matrix
    gradient: Matrix
    history: Array
    step_size: Scalar
    residual: Scalar

    @classmethod
    def create(cls, gap: Matrix, precision: Matrix) -> "DualIterate":
        """Start from ``gap``. The first step has length zero, so that it only evaluates that."""
        zero = jnp.zeros((), gap.dtype)
        history = jnp.full(LINE_SEARCH_HISTORY, -jnp.inf, gap.dtype)
        return cls(jnp.int32(0), gap, precision, history, step_size=zero, residual=zero + jnp.inf)

    def is_unfinished(self, tolerance: Scalar) -> Bool[Array, ""]:
        """Tell whether to take another step."""
        return (self.step_count < MAX_STEPS) & (self.residual > tolerance)

    def compute_precision(self, strength: Scalar) -> Matrix:
        """Return the gradient, with zeros where the gap's bound is not active."""
        is_active = jnp.abs(self.gap) >= build_bounds(self.gap, strength)
        return jnp.where(is_active & (self.gap * self.gradient >= 0), self.gradient, 0)

    def propose_gap(self, strength: Scalar) -> Matrix:
        """Return the gap after a projected step."""
        bounds = build_bounds(self.gap, strength)
        return jnp.clip(self.gap + self.step_size * self.gradient / self._scale, -bounds, bounds)

    def update(
        self, gap: Matrix, inverse: Matrix, log_det: Scalar, strength: Scalar
    ) -> "DualIterate":
        """Accept or reject the proposed ``gap``, given the inverse of its covariance."""
        inverse = (inverse + inverse.T) / 2
        # Near the optimum the gain is below the rounding error of a log determinant.
        rounding_error = 64 * jnp.finfo(gap.dtype).eps * len(gap)
        is_accepted = log_det >= jnp.min(self.history) - rounding_error
        step, gradient_change = gap - self.gap, self.gradient - inverse
        secant = jnp.sum(step * gradient_change) / jnp.sum(
            jnp.where(step == 0, 0, gradient_change**2 / self._scale)
        )
        accepted = self._replace(
            gap=gap,
            gradient=inverse,
            history=jnp.append(self.history[1:], log_det),
            step_size=jnp.where(secant > 0, secant, 1),
        )
        rejected = self._replace(step_size=self.step_size / 4)
        new = jax.tree.map(lambda x, y: jnp.where(is_accepted, x, y), accepted, rejected)
        residual = jnp.max(jnp.abs(new.gradient - new.compute_precision(strength)))
        return new._replace(
            step_count=self.step_count + 1,
            residual=jnp.where(self.step_count > 0, residual, jnp.inf),
        )

    @property
    def _scale(self) -> Matrix:
        return jnp.outer(jnp.diag(self.gradient), jnp.diag(self.gradient))


def build_bounds(matrix: Matrix, strength: Scalar) -> Matrix:
    """Return each entry's penalty, in the shape of ``matrix``: zero on the diagonal."""
    return strength * (1 - jnp.eye(len(matrix), dtype=matrix.dtype))
