"""The covariates and response of a screen, and elimination among columns that may be collinear."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.screening.clusters import ProductSummer, create_product_summer


class SharedColumns(eqx.Module):
    """What all markers share. On the rows that are ``used``, the columns are orthogonal and have
    mean square 1; elsewhere they are 0, as a redundant covariate is everywhere."""

    used: Float[Array, " rows"]
    subjects: Int[Array, " rows"]
    covariates: Float[Array, "rows covariates"]
    response: Float[Array, " rows"]
    subject_count: int = eqx.field(static=True)
    max_visits: int = eqx.field(static=True)

    def create_summer(self, columns: Float[Array, "rows k"]) -> ProductSummer:
        """Return the function that sums ``columns`` times its argument by subject."""
        return create_product_summer(columns, self.subjects, (self.max_visits, self.subject_count))

    def sum_by_subject(self, values: Float[Array, "rows *k"]) -> Float[Array, "subjects *k"]:
        """Sum each subject's rows."""
        return jax.ops.segment_sum(
            values, self.subjects, self.subject_count, indices_are_sorted=True
        )


class Elimination(NamedTuple):
    """Row j of ``coefficients`` gives column j's residual on the earlier independent columns, and
    ``pivots[j]`` is that residual's sum of squares."""

    coefficients: Float[Array, "k k"]
    pivots: Float[Array, " k"]
    is_independent: Bool[Array, " k"]

    def get_orthonormalizer(self) -> Float[Array, "k k"]:
        """Return the matrix that takes the columns to an orthonormal basis, padded with zeros."""
        return self.coefficients.T * jnp.where(self.is_independent, jax.lax.rsqrt(self.pivots), 0)


def eliminate_columns(gram: Float[Array, "k k"], min_pivots: Float[Array, " k"]) -> Elimination:
    """Run Gaussian elimination, skipping each column whose pivot is at most ``min_pivots``."""
    indices = jnp.arange(len(gram))

    # The coefficients take the place of the eliminated entries, below the diagonal.
    def eliminate_column(index: Array, matrix: Array) -> Array:
        row, is_later, is_pivot = matrix[index], indices > index, indices == index
        is_independent = row[index] > min_pivots[index]
        factors = jnp.where(is_independent & is_later, row, 0) / jnp.where(
            is_independent, row[index], 1
        )
        cleared = jnp.where(is_later[:, None] & is_pivot, 0, matrix)
        return cleared - jnp.outer(factors, jnp.where(is_pivot, 1, row))

    matrix = jax.lax.fori_loop(0, len(gram) - 1, eliminate_column, gram)
    pivots = jnp.maximum(jnp.diag(matrix), 0)
    coefficients = jnp.tril(matrix, -1) + jnp.eye(len(gram), dtype=gram.dtype)
    return Elimination(coefficients, pivots, pivots > min_pivots)
