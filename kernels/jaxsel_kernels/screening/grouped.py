"""The robust screen with random intercepts for groups, such as sites, plates and families.

The coarsest factor that is nested with the subjects gives the clusters of the sandwich. The effect
of each level of another factor is one more cluster, so a marker that varies by site gets the sites'
degrees of freedom.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.screening.bfgs import RATIO_OFFSET, minimize_deviance
from jaxsel_kernels.screening.clusters import create_product_summer, create_square_summer
from jaxsel_kernels.screening.projection import (
    FactorContrasts,
    GroupedColumns,
    Projection,
    Residual,
    Rows,
    adjust_terms,
    build_precision,
    build_projection,
    remove_terms,
    standardize_terms,
)
from jaxsel_kernels.screening.robust import compute_robust_test
from jaxsel_kernels.screening.sandwich import MIN_SIGN_FLIP_SUBJECTS, SubjectSums
from jaxsel_kernels.screening.tests import MarkerTest, Scalar, map_in_batches

# Ratios go up to about 1e6. They only weight the rows, and a larger one would cost precision.
MAX_POSITION = 18.0
START_POSITION = 4.0
# A crossed factor's prior precision is the inverse of its ratio, which therefore must be positive.
MIN_RATIO = 1e-8
# Among more clusters, the correlations of their scores hardly change the degrees of freedom.
MAX_PAIRED_CLUSTERS = 200
# The fraction of a marker's information between the levels of a small factor that pools them.
MIN_POOLED_SHARE = 0.7


class GroupVariances(NamedTuple):
    """The ratios of the nested and then the crossed factors' variances to the noise variance."""

    ratios: Float[Array, " nested+crossed"]
    noise_variance: Scalar
    converged: Bool[Array, ""]


def _project(data: GroupedColumns, ratios: Array, observed: Rows) -> tuple[Projection, Residual]:
    """Return the regression on the ``observed`` rows, and the response's residual."""
    precision = build_precision(data, observed, ratios, jnp.ones_like(observed))
    projection = build_projection(precision, ratios, data.columns)
    return projection, projection.residualize(data.response)


def _compute_ratios(position: Array) -> Array:
    return RATIO_OFFSET * jnp.expm1(position) + MIN_RATIO


def fit_variances(data: GroupedColumns, block_steps: int) -> GroupVariances:
    """Fit the model without markers by REML. ``block_steps`` is that of ``iterate_while``."""
    residual_df = jnp.sum(data.used) - data.covariate_count

    def compute_deviance(position: Array) -> tuple[Scalar, Array]:
        ratios = _compute_ratios(position)
        projection, residual = _project(data, ratios, data.used)
        squares = residual.multiply(residual)
        log_det = projection.precision.log_det + jnp.sum(jnp.log(projection.level_variances))
        log_det -= 2 * jnp.sum(jnp.log(jnp.diag(projection.root)))
        observed, expected = projection.compare_variances(residual, ratios, data.used)
        gradient = (expected - residual_df * observed / squares) * (ratios + RATIO_OFFSET)
        return residual_df * jnp.log(squares) + log_det, gradient

    level_counts = jnp.array(data.nested_counts + data.crossed_counts, float)
    ones = jnp.ones_like(level_counts)
    optimum, converged = minimize_deviance(
        compute_deviance,
        START_POSITION * ones,
        jnp.diag(level_counts / 2),
        (0 * ones, MAX_POSITION * ones),
        block_steps,
    )
    # Without noise the likelihood has no maximum, but the weights at the bound are valid.
    is_noiseless = jnp.any(optimum.position >= MAX_POSITION) & jnp.isfinite(optimum.value)
    ratios = _compute_ratios(optimum.position)
    _, residual = _project(data, ratios, data.used)
    noise_variance = residual.multiply(residual) / residual_df
    return GroupVariances(ratios, noise_variance, converged | is_noiseless)


def screen_grouped(
    data: GroupedColumns,
    variances: GroupVariances,
    terms: Float[Array, "markers terms rows"],
    is_complete: bool,
    batch_size: int,
) -> MarkerTest:
    """Test each marker's last term beside its other terms, on the rows where it is not NaN.

    If ``is_complete`` there is no NaN, and all markers share one projection.
    """
    shared = _project(data, variances.ratios, data.used) if is_complete else None
    cluster_count, level_count = data.nested_counts[-1], sum(data.crossed_counts)
    summed_columns = data.columns if shared is None else data.columns @ shared[0].root
    layout = data.nested[-1], (data.max_cluster_size, cluster_count)
    sum_products = create_product_summer(summed_columns, *layout)
    sum_squares = create_square_summer(summed_columns, *layout)

    def test_marker(marker_terms: Float[Array, "terms rows"]) -> MarkerTest:
        observed = data.used if is_complete else data.used * ~jnp.isnan(marker_terms).any(axis=0)
        projection, response = shared or _project(data, variances.ratios, observed)
        standardized, units = standardize_terms(marker_terms, observed)
        marker, lower, unique = adjust_terms(projection, standardized)
        response = remove_terms(response, lower)

        def multiply_by_cluster(other: Residual) -> Float[Array, " clusters"]:
            sums = data.sum_by_level(-1, marker.weighted * other.values)
            return jnp.append(sums, marker.effects * other.effects)

        row_projections = sum_products(marker.weighted)
        if shared is None:
            row_projections = projection.root.T @ row_projections
        level_projections = -marker.effects * projection.compute_level_basis().T
        lower_projections = jnp.array([multiply_by_cluster(term) for term in lower])
        lower_projections = lower_projections.reshape(len(lower), cluster_count + level_count)
        projections = jnp.vstack(
            [jnp.hstack([row_projections, level_projections]), lower_projections]
        )
        leading_squares = None
        if cluster_count > MAX_PAIRED_CLUSTERS:
            leading_squares = jnp.sum(lower_projections[:, :cluster_count] ** 2, axis=0) + (
                sum_squares(marker.weighted) if is_complete else jnp.sum(row_projections**2, axis=0)
            )
            projections = jnp.vstack([level_projections, lower_projections[:, cluster_count:]])
        information = jnp.maximum(multiply_by_cluster(marker), 0)
        sums = SubjectSums(multiply_by_cluster(response), information, projections, leading_squares)
        residual_df = jnp.sum(observed) - data.covariate_count - len(marker_terms)
        test = compute_robust_test(
            sums, response.multiply(response), residual_df, jnp.where(residual_df > 0, unique, 0)
        )
        for factor, count in enumerate(data.crossed_counts):
            if count <= MIN_SIGN_FLIP_SUBJECTS:
                contrasts = projection.compute_contrasts(factor, marker)
                test = _pool_levels(test, contrasts, marker, response, residual_df)
        return test.rescale(units)._replace(converged=variances.converged)

    return map_in_batches(test_marker, terms, batch_size)


def _pool_levels(
    test: MarkerTest, contrasts: FactorContrasts, marker: Residual, response: Residual, df: Scalar
) -> MarkerTest:
    """Give a marker that varies mainly between a few levels Welch's t test on their effects.

    A sandwich over so few is conservative. Their variance is pooled from the effects that the
    marker leaves, so the test holds even if the variance without markers was estimated as 0.
    """
    levels, share = contrasts[:2]
    information, residual = marker.multiply(marker), response.subtract(test.estimate, marker)
    expected = contrasts.expected_squares - jnp.sum(marker.effects[levels] ** 2) / information
    between = share * jnp.sum(residual.effects[levels] ** 2) / expected
    variance = between + (1 - share) * residual.multiply(residual) / df
    error, pooled_df = (
        jnp.sqrt(variance / information),
        (contrasts.df - 1) * (variance / between) ** 2,
    )
    pooled = test._replace(
        corrected_error=error,
        corrected_statistic=test.estimate / error,
        # With more degrees of freedom the p-value would come from sign flips.
        df=jnp.minimum(pooled_df, MIN_SIGN_FLIP_SUBJECTS - 2),
    )
    # One free contrast leaves no degree of freedom, and keeps the sandwich.
    is_pooled = (share > MIN_POOLED_SHARE) & (contrasts.df > 1.5)
    return jax.tree.map(lambda new, old: jnp.where(is_pooled, new, old), pooled, test)
