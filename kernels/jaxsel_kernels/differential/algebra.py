"""Algebra of many small matrices, stored as ``(..., rows, columns, markers)``.

A library call per matrix would cost more than its arithmetic. With the markers last, each operation
is one vectorized loop. A matrix that all markers share has a last axis of length 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

# Beyond these sizes a batched matrix product is faster than a fused sum.
MAX_FUSED_TERMS = 32
MAX_FUSED_ENTRIES = 256
MAX_UNROLLED_PIVOTS = 2
# A pivot below this fraction of its diagonal entry is rounding error.
FACTOR_TOLERANCE = 1e-12


class Inverse(NamedTuple):
    """A generalized inverse, and the sum of the logarithms of its pivots."""

    matrix: Float[Array, "*batch n n markers"]
    log_determinant: Float[Array, "*batch markers"]


def transpose(matrix: Array) -> Array:
    """Swap the rows and columns."""
    return jnp.swapaxes(matrix, -3, -2)


def multiply(left: Array, right: Array) -> Array:
    """Return the matrix product."""
    entry_count = left.shape[-3] * right.shape[-2]
    if left.shape[-2] <= MAX_FUSED_TERMS and entry_count <= MAX_FUSED_ENTRIES:
        return (left[..., None, :] * right[..., None, :, :, :]).sum(-3)
    return jnp.einsum("...ikm,...kjm->...ijm", left, right)


def multiply_vector(matrix: Array, vector: Array) -> Array:
    """Return the product with vectors ``(..., columns, markers)``."""
    return (matrix * vector[..., None, :, :]).sum(-2)


def sum_products(left: Array, right: Array) -> Array:
    """Return the sum of outer products over the first axis, with the inner axes flattened."""
    left, right = (x.reshape(len(x), -1, x.shape[-1]) for x in (left, right))
    return multiply(transpose(left), right)


def get_identity(size: int) -> Float[Array, "size size 1"]:
    """Return the identity matrix that all markers share."""
    return jnp.eye(size)[..., None]


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal ``(..., n, markers)``."""
    return (matrix * get_identity(matrix.shape[-2])).sum(-2)


def embed_diagonal(vector: Array) -> Array:
    """Return the matrix with the given diagonal."""
    return vector[..., None, :] * get_identity(vector.shape[-2])


def invert(matrix: Array, min_pivot: ArrayLike = 0.0) -> Inverse:
    """Invert a symmetric matrix by the sweep operator (Goodnight, 1979).

    A row whose pivot is at most ``min_pivot`` in size becomes zero. A negative pivot is replaced by
    its absolute value, so the result is positive semidefinite even for an indefinite Hessian.
    """
    size = matrix.shape[-2]

    def sweep(index: ArrayLike, state: Inverse) -> Inverse:
        row = jax.lax.dynamic_index_in_dim(state.matrix, index, -3, keepdims=False)
        pivot = jnp.abs(jax.lax.dynamic_index_in_dim(row, index, -2, keepdims=False))
        is_dropped, is_pivot = pivot <= min_pivot, (jnp.arange(size) == index)[:, None]
        row = jnp.where(is_pivot, -1, row)
        scaled = row * jnp.where(is_dropped, 0, 1 / pivot)[..., None, :]
        rest = jnp.where(is_pivot | is_pivot[:, None], 0, state.matrix)
        return Inverse(
            rest - row[..., None, :] * scaled[..., None, :, :],
            state.log_determinant + jnp.log(jnp.where(is_dropped, 1, pivot)),
        )

    state = Inverse(matrix, jnp.zeros_like(matrix[..., 0, 0, :]))
    if size > MAX_UNROLLED_PIVOTS:
        state = jax.lax.fori_loop(0, size, sweep, state)
    else:
        for index in range(size):
            state = sweep(index, state)
    return state._replace(matrix=-state.matrix)


def factor_rows(matrix: Array) -> Array:
    """Return ``inv(L) @ [A, B]`` for ``matrix = [A, B]`` and the Cholesky factor ``L`` of ``A``.

    The first columns are then the transpose of ``L``. A redundant row of ``A`` gives a zero row.
    """
    size = matrix.shape[-3]
    min_pivots = FACTOR_TOLERANCE * get_diagonal(matrix[..., :size, :])

    def eliminate(rest: Array, index: Array) -> tuple[Array, Array]:
        row = jax.lax.dynamic_index_in_dim(rest, index, -3, keepdims=False)
        pivot, min_pivot = (jax.lax.dynamic_index_in_dim(x, index, -2) for x in (row, min_pivots))
        row *= jnp.where(pivot > min_pivot, 1 / jnp.sqrt(pivot), 0)
        return rest - row[..., :size, None, :] * row[..., None, :, :], row

    _, rows = jax.lax.scan(eliminate, matrix, jnp.arange(size), unroll=size <= MAX_UNROLLED_PIVOTS)
    return jnp.moveaxis(rows, 0, -3)
