"""The robust screen: one set of working weights from the covariates alone, and subjects' scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.screening.columns import SharedColumns, eliminate_columns
from jaxsel_kernels.screening.sandwich import (
    SubjectSums,
    compute_sandwich_test,
    compute_sign_flip_statistic,
)
from jaxsel_kernels.screening.tests import MarkerTest, Scalar, map_in_batches

# The ratio only weights the rows, and a larger one would cost precision but gain no power.
MAX_WORKING_RATIO = 1e3


def compute_working_ratio(
    squares: Scalar, within_squares: Scalar, visits: Float[Array, " subjects"]
) -> Scalar:
    """Return the ratio of subject to noise variance in least-squares residuals, or 0.

    Unlike the moment estimate of GEE, it gives a valid correlation however unequal the visits are.
    Runs in the library that ``visits`` belongs to, NumPy or JAX.
    """
    xp, row_count = visits.__array_namespace__(), visits.sum()
    within_df = row_count - xp.sum(visits > 0)
    ratio = squares / row_count * within_df / within_squares - 1
    return xp.where(within_df > 0, xp.clip(ratio, 0, MAX_WORKING_RATIO), 0)


def compute_robust_test(
    sums: SubjectSums, null_squares: Scalar, residual_df: Scalar, unique: Array
) -> MarkerTest:
    """Return the sandwich test together with the sign-flip statistic."""
    explained = jnp.sum(sums.scores) ** 2 / jnp.sum(sums.information)
    test = compute_sandwich_test(
        sums, jnp.maximum(null_squares - explained, 0) / residual_df, unique
    )
    return test._replace(sign_flip_statistic=compute_sign_flip_statistic(sums))


def screen_robust(
    data: SharedColumns, markers: Float[Array, "markers rows"], batch_size: int
) -> MarkerTest:
    """Test complete markers, centred and of norm 1 on the rows used, ``batch_size`` at a time."""
    visits, row_count = data.sum_by_subject(data.used), jnp.sum(data.used)
    counts = jnp.maximum(visits, 1)
    means = data.sum_by_subject(data.response) / counts
    deviations = data.response - means[data.subjects] * data.used
    ratio = compute_working_ratio(row_count, deviations @ deviations, visits)
    shrinkage = (1 - jax.lax.rsqrt(1 + ratio * visits)) / counts

    def whiten(column: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return column - (shrinkage * data.sum_by_subject(column))[data.subjects] * data.used

    covariates = jax.vmap(whiten, 1, 1)(data.covariates)
    elimination = eliminate_columns(covariates.T @ covariates, jnp.zeros_like(covariates[0]))
    basis = covariates @ elimination.get_orthonormalizer()
    residual_df = row_count - jnp.sum(elimination.is_independent) - 1

    def residualize(column: Float[Array, " rows"]) -> Float[Array, " rows"]:
        whitened = whiten(column)
        return whitened - basis @ (whitened @ basis)

    response = residualize(data.response)
    sum_products = data.create_summer(jnp.column_stack([response, basis]))

    def test_marker(marker: Float[Array, " rows"]) -> MarkerTest:
        residual = marker - data.covariates @ (marker @ data.covariates) / row_count
        adjusted = residualize(residual)
        products = sum_products(adjusted)
        sums = SubjectSums(products[0], data.sum_by_subject(adjusted**2), products[1:])
        return compute_robust_test(sums, response @ response, residual_df, jnp.sum(residual**2))

    return map_in_batches(test_marker, markers, batch_size)
