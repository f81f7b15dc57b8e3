"""The profiled REML criterion and its first two derivatives.

The covariance of a marker is ``scale * V``, with ``V = inv(weights) + sum_k variances[k] * V_k``.
``P`` is REML's projection, ``inv(V) - inv(V) X inv(X' inv(V) X) X' inv(V)``. ``V_u`` is ``V``
without the crossed groups, which are solved for beside the fixed effects. ``A`` is the columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.differential.algebra import (
    embed_diagonal,
    get_diagonal,
    get_identity,
    invert,
    multiply,
    multiply_vector,
    sum_products,
    transpose,
)
from jaxsel_kernels.differential.reduction import UnitSums


class VarianceModel(NamedTuple):
    """How ``r`` variances and covariances, relative to the residual variance, enter ``V``.

    Attributes
    ----------
    unit_basis
        Each one's coefficient in the covariance matrix of a unit's random effects.
    crossed_masks
        The columns of each one's crossed group, or None if there is no such group.
    matrix_basis
        Each one's entries in the block-diagonal matrix that must be positive semidefinite.
    """

    unit_basis: Float[Array, "r q q"]
    crossed_masks: Float[Array, "r columns"] | None
    matrix_basis: Float[Array, "r d d"]


class Problem(NamedTuple):
    """One step's markers. ``is_fixed`` flags the fixed columns that are not aliased."""

    model: VarianceModel
    sums: UnitSums
    is_fixed: Bool[Array, "columns markers"]
    residual_df: Float[Array, " markers"]


class Evaluation(NamedTuple):
    """The criterion, -2 times the log likelihood, and what inference needs at the same point.

    Attributes
    ----------
    information, hessian
        The expected and the observed second derivatives.
    magnitudes
        The diagonal of ``information`` if the fixed effects and the scale were known.
    traces, quadratics
        ``tr(P V_k)`` and ``y' P V_k P y / scale``, whose difference is the gradient.
    gram, derivatives
        ``A' inv(V_u) A`` and ``A' inv(V_u) V_k inv(V_u) A``.
    inverse
        The inverse of the mixed model equations, whose first block is ``inv(X' inv(V) X)``.
    residual_weights
        The combination of the columns that is the residual.
    unit_precisions, unit_scores
        ``Z' inv(V_u) Z`` and ``Z' inv(V_u) A`` of each unit.
    """

    criterion: Array
    scale: Array
    information: Array
    hessian: Array
    magnitudes: Array
    traces: Array
    quadratics: Array
    gram: Array
    derivatives: Array
    inverse: Array
    residual_weights: Array
    unit_precisions: Array
    unit_scores: Array


def evaluate_criterion(problem: Problem, variances: Float[Array, "r markers"]) -> Evaluation:
    """Evaluate the criterion of each marker at its own ``variances``."""
    model, sums, is_fixed, residual_df = problem
    (unit_count, q, column_count, marker_count), loadings = sums.values.shape, sums.loadings
    covariance = (model.unit_basis[..., None] * variances[:, None, None]).sum(0)
    unit_inverse = invert(
        get_identity(q) + multiply(multiply(loadings, covariance), transpose(loadings))
    )
    weighted = multiply(unit_inverse.matrix, sums.values)
    flat_shape = unit_count * q, column_count, marker_count
    gram = sums.within + sum_products(sums.values.reshape(flat_shape), weighted.reshape(flat_shape))
    scores = multiply(transpose(loadings), weighted)
    precisions = multiply(transpose(loadings), multiply(unit_inverse.matrix, loadings))
    outer = sum_products(scores, scores).reshape(q, column_count, q, column_count, marker_count)
    derivatives = jnp.einsum("kab,aibjm->kijm", model.unit_basis, outer)

    # Scaling a group's columns by its SD keeps the equations regular at a variance of 0.
    scaling = is_fixed.astype(float)
    if (masks := model.crossed_masks) is not None:
        scaling += jnp.sqrt(masks.T @ variances)
        derivatives += multiply(gram * masks[:, None, :, None], gram)
    scaling = scaling[:, None] * scaling
    equations = invert(gram * scaling + embed_diagonal(~is_fixed))
    inverse = equations.matrix * scaling
    residual_weights = get_identity(column_count)[-1] - multiply_vector(inverse, gram[-1])
    scale = (gram[-1] * residual_weights).sum(0) / residual_df

    effects = multiply_vector(scores, residual_weights)
    leverages = multiply(multiply(scores, inverse), transpose(scores))
    counted = precisions * sums.multiplicity[:, None, None]
    factors = jnp.stack([counted, leverages, effects[:, :, None] * effects[:, None]], 1)
    moments = sum_products(precisions, factors).reshape(q, q, 3, q, q, marker_count)
    # tr(V_k inv(V_u) V_l B) for B = inv(V_u), inv(V_u) - P and P y y' P.
    pairs = jnp.einsum("kda,lbc,abxcdm->xklm", model.unit_basis, model.unit_basis, moments)
    unit_totals = sum_products(sums.multiplicity, precisions).reshape(q, q, marker_count)
    traces = (model.unit_basis[..., None] * unit_totals).sum((1, 2))
    slopes, solved = multiply_vector(derivatives, residual_weights), multiply(inverse, derivatives)
    if masks is not None:
        traces += masks @ get_diagonal(gram)
        diagonals = [
            get_diagonal(derivatives),
            (transpose(solved) * gram).sum(-2),
            slopes * multiply_vector(gram, residual_weights),
        ]
        rows = jnp.einsum("kc,xlcm->xklm", masks, jnp.stack(diagonals))
        pairs += rows + transpose(rows) * (1 - masks.max(1))[:, None, None]
    traces -= get_diagonal(solved).sum(1)
    quadratics = multiply_vector(slopes, residual_weights) / scale
    expected = pairs[0] - 2 * pairs[1] + (solved[:, None] * transpose(solved)).sum((2, 3))
    observed = pairs[2] - multiply(slopes, transpose(multiply_vector(inverse, slopes)))
    log_determinant = sum_products(sums.multiplicity, unit_inverse.log_determinant)[0, 0]
    return Evaluation(
        criterion=log_determinant + equations.log_determinant + residual_df * jnp.log(scale),
        scale=scale,
        information=expected - traces[:, None] * traces / residual_df,
        hessian=2 * observed / scale - expected - quadratics[:, None] * quadratics / residual_df,
        magnitudes=get_diagonal(pairs[0]),
        traces=traces,
        quadratics=quadratics,
        gram=gram,
        derivatives=derivatives,
        inverse=inverse,
        residual_weights=residual_weights,
        unit_precisions=precisions,
        unit_scores=scores,
    )


def compute_kenward_roger_bias(
    model: VarianceModel, point: Evaluation, covariance: Float[Array, "r r markers"]
) -> Float[Array, "columns columns markers"]:
    """Return what Kenward and Roger (1997) add to ``point.inverse``.

    ``covariance`` is that of the estimated variances. The scale's terms cancel.
    """
    scores, basis = point.unit_scores, model.unit_basis
    q, column_count, marker_count = scores.shape[1:]
    operator = jnp.einsum("kab,lcd,klm->adbcm", basis, basis, covariance)
    middle = multiply_vector(
        operator.reshape(q * q, q * q, marker_count),
        point.unit_precisions.reshape(-1, q * q, marker_count),
    ).reshape(-1, q, q, marker_count)
    flat_shape = -1, column_count, marker_count
    total = sum_products(scores.reshape(flat_shape), multiply(middle, scores).reshape(flat_shape))
    mixed = (covariance[:, :, None, None] * point.derivatives).sum(1)
    if (masks := model.crossed_masks) is not None:
        # A pair of a crossed group and a unit's parameter stands for both of its orders.
        doubled = covariance * (2 - masks.max(1))[:, None]
        weights = jnp.einsum("kc,klm->lcm", masks, doubled)
        crossed = multiply(point.gram, (weights[:, :, None] * point.derivatives).sum(0))
        total += (crossed + transpose(crossed)) / 2
    total -= multiply(multiply(point.derivatives, point.inverse), mixed).sum(0)
    return 2 * multiply(point.inverse, multiply(total, point.inverse))
