"""Factorizations of one matrix, which are safe to ``vmap`` on any device.

On a CPU, jaxlib hands a batch of matrices to XLA's thread pool and blocks one of the pool's
own threads until they are done. As many such calls at once as there are cores, as two
buckets on two cores make, deadlock. So there a batch runs one matrix at a time.
Kernels use these functions, never ``jax.numpy.linalg`` or ``jax.scipy.linalg``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

Matrix = Float[Array, "n n"]


def _call_unbatched_on_cpu(function: Callable[..., Any], *arrays: Array) -> Any:
    return jax.lax.platform_dependent(*arrays, cpu=sequential_vmap(function), default=function)


@jax.custom_jvp
def cholesky(matrix: Matrix) -> Matrix:
    """Return the lower Cholesky factor, or NaN if there is none."""
    return _call_unbatched_on_cpu(
        lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False), matrix
    )


def eigh(matrix: Matrix) -> tuple[Float[Array, " n"], Matrix]:
    """Return a symmetric matrix's eigenvalues, ascending, and its eigenvectors as columns."""
    return _call_unbatched_on_cpu(lambda a: tuple(jnp.linalg.eigh(a)), matrix)


def solve_lower(factor: Matrix, rhs: Array, *, transpose: bool = False) -> Array:
    """Solve ``factor @ x = rhs``, or the same with the lower triangular factor transposed."""
    return _solve_lower(transpose, factor, rhs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_lower(transpose: bool, factor: Matrix, rhs: Array) -> Array:
    def solve(factor: Matrix, rhs: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(factor, rhs, lower=True, trans=int(transpose))

    return _call_unbatched_on_cpu(solve, factor, rhs)


# JAX's own rules would vmap a derivative through `sequential_vmap`, which fails.
@_solve_lower.defjvp
def _solve_lower_jvp(transpose: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    solution, factor_tangent = _solve_lower(transpose, *primals), jnp.tril(tangents[0])
    rhs = tangents[1] - (factor_tangent.T if transpose else factor_tangent) @ solution
    return solution, _solve_lower(transpose, primals[0], rhs)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    factor = cholesky(*primals)
    whitened = solve_lower(factor, solve_lower(factor, tangents[0]).T)
    return factor, factor @ (jnp.tril(whitened) - jnp.diag(jnp.diag(whitened)) / 2)


def factor_gram(gram: Matrix) -> Matrix:
    """Return a Cholesky factor of cross-products, even of columns that are zero or collinear."""
    diagonal = jnp.diag(gram)
    jitter = jnp.where(diagonal > 0, diagonal * jnp.finfo(gram.dtype).eps ** 0.75, 1)
    return cholesky(gram + jnp.diag(jitter))


def orthonormalize(columns: Float[Array, "rows k"]) -> Float[Array, "rows k"]:
    """Return an orthonormal basis of the columns, with zeros for a redundant column."""
    return solve_lower(factor_gram(columns.T @ columns), columns.T).T


def invert(matrix: Matrix, depth: int = 2) -> tuple[Matrix, Float[Array, ""]]:
    """Return a positive definite matrix's inverse and log determinant, or NaN for another's.

    Halving it ``depth`` times takes under half the operations of solving for the identity, and
    leaves nearly all of them in matrix products.
    """
    size = len(matrix)
    if depth == 0 or size <= 64:
        factor = cholesky(matrix)
        root = solve_lower(factor, jnp.eye(size, dtype=matrix.dtype))
        return root.T @ root, 2 * jnp.sum(jnp.log(jnp.diag(factor)))
    half = size // 2
    first, first_log_det = invert(matrix[:half, :half], depth - 1)
    slopes = matrix[half:, :half] @ first
    second, second_log_det = invert(matrix[half:, half:] - slopes @ matrix[:half, half:], depth - 1)
    cross = -(second @ slopes)
    inverse = jnp.block([[first - slopes.T @ cross, cross.T], [cross, second]])
    return inverse, first_log_det + second_log_det
