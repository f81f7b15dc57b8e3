"""The least-squares problem in the markers after whitening, with the fixed columns eliminated."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.linalg import factor_gram, solve_lower


class NormalPrior(NamedTuple):
    """Independent priors with mean 0, and the coefficients at which the residual was computed."""

    precisions: Float[Array, " fixed+k"]
    coef: Float[Array, " fixed+k"]


class Quadratic(NamedTuple):
    """The markers' Gram matrix and score, and the fixed coefficients as a function of theirs."""

    gram: Float[Array, "k k"]
    score: Float[Array, " k"]
    fixed_solutions: Float[Array, "fixed k+1"]

    @classmethod
    def from_whitened(
        cls,
        columns: Float[Array, "rows fixed+k+1"],
        fixed_count: int,
        subject_count: Array,
        prior: NormalPrior | None = None,
    ) -> "Quadratic":
        """Take whitened fixed columns, markers and residual, and average over subjects."""
        products = columns.T @ columns / subject_count
        if prior is not None:
            precisions = jnp.append(prior.precisions, 0) / subject_count
            is_residual = jnp.arange(precisions.size) == precisions.size - 1
            cross = jnp.outer(precisions * jnp.append(prior.coef, 0), is_residual)
            products += jnp.diag(precisions) - cross - cross.T
        factor = factor_gram(products[:fixed_count, :fixed_count])
        explained = solve_lower(factor, products[:fixed_count, fixed_count:])
        complement = products[fixed_count:, fixed_count:] - explained.T @ explained
        fixed_solutions = solve_lower(factor, explained, transpose=True)
        return cls(complement[:-1, :-1], complement[-1, :-1], fixed_solutions)

    def compute_fixed_change(
        self, change: Float[Array, "*batch k"]
    ) -> Float[Array, "*batch fixed"]:
        """Return the optimal change of the fixed coefficients, given that of the markers'."""
        return self.fixed_solutions[:, -1] - change @ self.fixed_solutions[:, :-1].T
