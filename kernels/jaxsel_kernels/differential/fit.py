"""Fitting a block of markers, with what their tests need."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.differential.algebra import (
    get_diagonal,
    get_identity,
    invert,
    multiply,
    multiply_vector,
)
from jaxsel_kernels.differential.censoring import linearize_censored
from jaxsel_kernels.differential.likelihood import (
    Problem,
    VarianceModel,
    compute_kenward_roger_bias,
)
from jaxsel_kernels.differential.optimizer import get_regular_information, minimize_criterion
from jaxsel_kernels.differential.reduction import (
    Layout,
    compute_cross_products,
    join_blocks,
    reduce_units,
    sum_rows,
)

# A fixed column is aliased if less than this fraction of one row's square is its own.
MIN_PIVOT = 1e-8


class Markers(NamedTuple):
    """Markers in the rows of a ``Layout``.

    ``weights`` is None if no value is missing, a mask of the observed values, or precision weights
    of mean 1. ``limits`` are the detection limits, at which censored values are stored.
    """

    values: Float[Array, "rows markers"]
    weights: Array | None = None
    limits: Float[Array, " markers"] | None = None


class Estimates(NamedTuple):
    """Each marker's fit. Variances and covariances are relative to ``scale``.

    Attributes
    ----------
    total_squares
        The weighted sum of squares about the mean.
    unscaled, aliasing
        A generalized inverse of ``X' W X``, and ``I - unscaled @ X' W X``, which maps the weights
        of an estimable contrast to 0.
    covariance, bias
        ``inv(X' inv(V) X)``, and what Kenward and Roger add to it.
    derivatives
        Those of ``covariance`` by each variance, net of the scale's covariance with it.
    variance_covariance
        The sampling covariance of ``variances``.
    scoring_step
        The step of Fisher scoring without bounds, which is 0 unless the fit is on the boundary.
    decrement
        Newton's decrement at the fit.
    """

    coefficients: Float[Array, "p markers"]
    scale: Float[Array, " markers"]
    residual_df: Float[Array, " markers"]
    total_squares: Float[Array, " markers"]
    unscaled: Float[Array, "p p markers"]
    aliasing: Float[Array, "p p markers"]
    covariance: Float[Array, "p p markers"]
    bias: Float[Array, "p p markers"]
    variances: Float[Array, "r markers"]
    derivatives: Float[Array, "r p p markers"]
    variance_covariance: Float[Array, "r r markers"]
    scoring_step: Float[Array, "r markers"]
    decrement: Float[Array, " markers"]


def fit_markers(
    layout: Layout,
    model: VarianceModel | None,
    markers: Markers,
    *,
    uses_kenward_roger: bool,
    block_steps: int,
) -> Estimates:
    """Fit each marker by REML or, without a ``model``, by weighted least squares."""
    p, weights = layout.fixed.shape[-1], markers.weights
    is_masked = weights is not None and weights.dtype == bool and markers.limits is None
    weights = (layout.row_mask.reshape(-1, 1) if weights is None else weights).astype(float)
    row_count = sum_rows((weights > 0).astype(float))
    values = jnp.where(weights > 0, markers.values, 0)
    means = sum_rows(values) / jnp.maximum(row_count, 1)
    values = jnp.where(weights > 0, values - means, 0)
    columns = jnp.concatenate([layout.fixed, layout.crossed], -1).reshape(len(values), -1)
    if markers.limits is not None:
        dispersion = layout.dispersion.reshape(len(values), layout.dispersion.shape[-1])
        values, weights = linearize_censored(
            columns[:, :p], dispersion, values, weights, markers.limits - means
        )

    blocks = compute_cross_products(columns, values, weights)
    gram, cross, total_squares = blocks[0][:p, :p], blocks[1][:p, 0], blocks[2][0, 0]
    unscaled = invert(gram, MIN_PIVOT).matrix
    is_fixed = get_diagonal(unscaled) > 0
    residual_df = row_count - is_fixed.sum(0)
    coefficients = multiply(unscaled, cross[:, None])[:, 0]
    mean_coefficients = get_identity(p)[0] * means
    estimates = Estimates(
        coefficients=coefficients + mean_coefficients,
        scale=(total_squares - (coefficients * cross).sum(0)) / residual_df,
        residual_df=residual_df,
        total_squares=total_squares,
        unscaled=unscaled,
        aliasing=get_identity(p) - multiply(unscaled, gram),
        covariance=unscaled,
        bias=jnp.zeros((p, p, 1)),
        variances=jnp.zeros((0, 1)),
        derivatives=jnp.zeros((0, p, p, 1)),
        variance_covariance=jnp.zeros((0, 0, 1)),
        scoring_step=jnp.zeros((0, 1)),
        decrement=jnp.zeros(1),
    )
    if model is None:
        return estimates

    totals = join_blocks(*blocks)
    sums = reduce_units(layout, values, weights, totals, is_masked=is_masked)
    is_fixed = jnp.pad(is_fixed, [(0, len(totals) - p), (0, 0)])
    optimum = minimize_criterion(Problem(model, sums, is_fixed, residual_df), block_steps)
    point = optimum.point
    covariance, rows = point.inverse[:p, :p], point.inverse[:p]
    derivatives = multiply(rows, multiply(point.derivatives, point.inverse[:, :p]))
    slopes = (point.traces if uses_kenward_roger else point.quadratics) / residual_df
    estimates = estimates._replace(
        coefficients=mean_coefficients - point.residual_weights[:p],
        scale=point.scale,
        covariance=covariance,
        variances=optimum.variances,
        derivatives=derivatives - covariance * slopes[:, None, None],
        variance_covariance=optimum.covariance,
        scoring_step=jnp.zeros((len(derivatives), 1)),
        decrement=optimum.decrement,
    )
    if not uses_kenward_roger:
        return estimates
    inverse = invert(get_regular_information(point)).matrix
    return estimates._replace(
        bias=compute_kenward_roger_bias(model, point, 2 * inverse)[:p, :p],
        variance_covariance=2 * inverse,
        scoring_step=multiply_vector(inverse, point.quadratics - point.traces),
    )
