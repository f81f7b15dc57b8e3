"""Screens in which each marker has its own design: its observed rows, and a product's main effects.

The covariance ``I + ratio * J`` only reweights the subjects' means, so each marker is reduced once
to those means and the cross-products within subject. No shape depends on the missing cells.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsel_kernels.screening.columns import Elimination, SharedColumns, eliminate_columns
from jaxsel_kernels.screening.moments import estimate_correlation
from jaxsel_kernels.screening.profile_likelihood import fit_mixed_model
from jaxsel_kernels.screening.robust import compute_robust_test, compute_working_ratio
from jaxsel_kernels.screening.sandwich import SubjectSums, compute_sandwich_test, project_by_subject
from jaxsel_kernels.screening.tests import MarkerTest, Regression, Scalar, map_in_batches

# A column of mean square 1 with a smaller residual mean square is collinear with earlier ones.
RANK_TOLERANCE = {"float64": 1e-11, "float32": 3e-5}
# Up to this many covariates, the products of all their pairs are stored once for all markers.
MAX_PAIRED_COVARIATES = 20


class _Design(NamedTuple):
    """The covariates, main effects, marker and response, in that order, on the observed rows."""

    data: SharedColumns
    observed: Float[Array, " rows"]
    visits: Float[Array, " subjects"]
    means: Float[Array, "subjects k"]
    deviations: Float[Array, "rows k"]
    within: Float[Array, "k k"]
    min_pivots: Float[Array, " k"]
    block_steps: int

    def eliminate(self, ratio: Array) -> Elimination:
        """Eliminate the columns under the covariance of a ratio."""
        weights = self.visits / (1 + ratio * self.visits)
        gram = self.within + (self.means.T * weights) @ self.means
        return eliminate_columns(gram, self.min_pivots)

    def regress(self, ratio: Array) -> Regression:
        """Fit the marker by generalized least squares."""
        return _to_regression(self.eliminate(ratio), jnp.sum(jnp.log1p(ratio * self.visits)))

    def whiten(self, ratio: Array, coefficients: Float[Array, "k c"]) -> Float[Array, "rows c"]:
        """Return whitened combinations of the columns."""
        means = self.means * jax.lax.rsqrt(1 + ratio * self.visits)[:, None]
        return (self.deviations + means[self.data.subjects] * self.observed[:, None]) @ coefficients

    def compute_moments(self, coefficients: Float[Array, " k"]) -> tuple[Scalar, Scalar, Scalar]:
        """Return a combination's sum of squares, its part within subject, and its pair products."""
        within = jnp.maximum(coefficients @ self.within @ coefficients, 0)
        between = self.visits * (self.means @ coefficients) ** 2
        return within + jnp.sum(between), within, between @ (self.visits - 1) - within


def screen_per_marker(
    data: SharedColumns,
    terms: Float[Array, "markers terms rows"],
    model: str,
    batch_size: int,
    block_steps: int = 1,
) -> MarkerTest:
    """Test each marker's last term beside its other terms, on the rows where it is not NaN.

    The terms are centred and have mean square 1 on those rows. ``model`` is a key of ``_MODELS``,
    ``"robust"``, ``"ols"``, or ``"between"`` for least squares on the subjects' means.
    ``block_steps`` is that of ``iterate_while``.
    """
    if model == "robust":
        return _screen_robust(data, terms, batch_size)
    tolerance = RANK_TOLERANCE[terms.dtype.name]

    def test_marker(marker_terms: Float[Array, "terms rows"]) -> MarkerTest:
        observed = jnp.where(jnp.isnan(marker_terms[-1]), 0, data.used)
        columns = jnp.column_stack([data.covariates, marker_terms.T, data.response])
        columns = jnp.where(observed[:, None] > 0, columns, 0)
        visits = data.sum_by_subject(observed)
        means = data.sum_by_subject(columns) / jnp.maximum(visits, 1)[:, None]
        deviations = columns - means[data.subjects] * observed[:, None]
        count = jnp.sum(visits > 0, dtype=visits.dtype) if model == "between" else jnp.sum(visits)
        min_pivots = jnp.full(columns.shape[1], tolerance * count)
        within = deviations.T @ deviations
        design = _Design(data, observed, visits, means, deviations, within, min_pivots, block_steps)
        if model == "between":
            ols = eliminate_columns(means.T @ means, min_pivots)
        else:
            ols = design.eliminate(jnp.zeros_like(count))

        residual_df, unique, min_pivots = _determine_rank(ols, count, min_pivots)
        if model in ("ols", "between"):
            return MarkerTest.from_least_squares(_to_regression(ols, 0), residual_df, unique)
        return _MODELS[model](design._replace(min_pivots=min_pivots), residual_df, unique)

    return map_in_batches(test_marker, terms, batch_size)


def screen_between_subjects(
    data: SharedColumns, markers: Float[Array, "markers rows"], batch_size: int
) -> MarkerTest:
    """Test complete markers, centred and of norm 1 on the rows used, on the subjects' means."""
    scale = jnp.sqrt(jnp.sum(data.used))
    return screen_per_marker(data, scale * markers[:, None], "between", batch_size).rescale(scale)


def _to_regression(elimination: Elimination, full_log_det: Array | int) -> Regression:
    coefficients, pivots, is_independent = elimination
    information, estimate, squares = pivots[-2], -coefficients[-1, -2], pivots[-1]
    log_det = full_log_det + jnp.sum(jnp.log(jnp.where(is_independent, pivots, 1)[:-2]))
    return Regression(information, estimate, squares, squares + estimate**2 * information, log_det)


def _get_null_residual(elimination: Elimination) -> Float[Array, " k"]:
    """Return the coefficients of the response's residual without the marker."""
    marker, response = elimination.coefficients[-2:]
    return response - response[-2] * marker


def _determine_rank(
    ols: Elimination, count: Scalar, min_pivots: Float[Array, " k"]
) -> tuple[Scalar, Scalar, Float[Array, " k"]]:
    """Return the residual degrees of freedom, ``MarkerTest.unique``, and later ``min_pivots``.

    The rank is decided once, so that the likelihood is continuous in the ratio.
    """
    residual_df, fit = count - jnp.sum(ols.is_independent[:-2]) - 1, _to_regression(ols, 0)
    has_residual = (residual_df > 0) & (fit.null_squares > min_pivots[-1])
    unique = jnp.where(ols.is_independent[-2] & has_residual, fit.information / count, 0)
    return residual_df, unique, jnp.where(ols.is_independent, 0 * count, jnp.inf)


def _create_gram_function(covariates: Float[Array, "rows k"]) -> Callable[[Array], Array]:
    """Return the function from row weights to the covariates' cross-products."""
    count = covariates.shape[1]
    if count > MAX_PAIRED_COVARIATES:
        return lambda weights: (covariates.T * weights) @ covariates
    first, second = np.tril_indices(count)
    pairs, indices = covariates[:, first] * covariates[:, second], np.zeros((count, count), int)
    indices[first, second] = indices[second, first] = np.arange(first.size)
    return lambda weights: (weights @ pairs)[indices]


def _screen_robust(
    data: SharedColumns, terms: Float[Array, "markers terms rows"], batch_size: int
) -> MarkerTest:
    """Its ratio is bounded, so it can weight the raw columns, and never copies the covariates."""
    covariates, split = data.covariates, data.covariates.shape[1]
    sum_covariates, compute_gram = data.create_summer(covariates), _create_gram_function(covariates)

    def test_marker(marker_terms: Float[Array, "terms rows"]) -> MarkerTest:
        observed = jnp.where(jnp.isnan(marker_terms[-1]), 0, data.used)
        own = jnp.where(observed > 0, jnp.vstack([marker_terms, data.response]), 0)

        def sum_products(weights: Float[Array, " rows"]) -> Float[Array, "k subjects"]:
            return jnp.vstack([sum_covariates(weights), *map(data.sum_by_subject, own * weights)])

        cross, own_gram = own @ covariates, jnp.sum(own[:, None] * own, axis=-1)
        gram = jnp.block([[compute_gram(observed), cross.T], [cross, own_gram]])
        # The first covariate is the intercept.
        count, totals = gram[0, 0], sum_products(observed)
        min_pivots = jnp.full(len(gram), RANK_TOLERANCE[terms.dtype.name] * count)
        ols, visits = eliminate_columns(gram, min_pivots), totals[0]
        df, unique, min_pivots = _determine_rank(ols, count, min_pivots)

        squares = _to_regression(ols, 0).null_squares
        between = jnp.sum((_get_null_residual(ols) @ totals) ** 2 / jnp.maximum(visits, 1))
        ratio = compute_working_ratio(squares, jnp.maximum(squares - between, 0), visits)
        shrunk = totals * (ratio / (1 + ratio * visits))
        gls = eliminate_columns(gram - shrunk @ totals.T, min_pivots)
        coefficients = gls.coefficients[-2]
        marker = covariates @ coefficients[:split] + coefficients[split:] @ own
        # The inverse covariance times the marker.
        weighted = observed * (marker - (coefficients @ shrunk)[data.subjects])
        combinations = [_get_null_residual(gls), coefficients, gls.get_orthonormalizer().T[:-2]]
        products = jnp.vstack(combinations) @ sum_products(weighted)
        sums = SubjectSums(products[0], jnp.maximum(products[1], 0), products[2:])
        return compute_robust_test(sums, _to_regression(gls, 0).null_squares, df, unique)

    return map_in_batches(test_marker, terms, batch_size)


def _test_mixed(design: _Design, df: Scalar, unique: Scalar, wald: bool) -> MarkerTest:
    return fit_mixed_model(
        design.regress,
        sizes=design.visits,
        subject_counts=jnp.ones_like(design.visits),
        residual_df=df,
        unique=unique,
        wald=wald,
        block_steps=design.block_steps,
    )


def _test_gee(design: _Design, df: Scalar, unique: Scalar, exchangeable: bool) -> MarkerTest:
    def compute_moments(has_marker: bool, ratio: Array) -> tuple[Scalar, Scalar]:
        gls = design.eliminate(ratio)
        residual = gls.coefficients[-1] if has_marker else _get_null_residual(gls)
        squares, _, products = design.compute_moments(residual)
        return squares, products

    null_ratio = estimate_correlation(
        partial(compute_moments, False),
        design.visits,
        jnp.zeros_like(df),
        exchangeable,
        design.block_steps,
    ).ratio
    ratio, converged, at_bound = estimate_correlation(
        partial(compute_moments, True), design.visits, null_ratio, exchangeable, design.block_steps
    )
    gls = design.eliminate(ratio)
    basis = design.whiten(null_ratio, design.eliminate(null_ratio).get_orthonormalizer()[:, :-2])
    whitened = design.whiten(
        ratio, jnp.column_stack([gls.coefficients[-2], _get_null_residual(gls)])
    )
    sums = project_by_subject(design.data.sum_by_subject, basis, *whitened.T)
    test = compute_sandwich_test(sums, gls.pivots[-1] / df, unique)
    return test._replace(converged=converged, at_bound=at_bound)


_MODELS: dict[str, Callable[..., MarkerTest]] = {
    "reml": partial(_test_mixed, wald=True),
    "ml": partial(_test_mixed, wald=False),
    "exchangeable": partial(_test_gee, exchangeable=True),
    "independence": partial(_test_gee, exchangeable=False),
}
