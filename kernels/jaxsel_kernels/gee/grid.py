"""One training set's whole grid of screening sizes and strengths.

Once the ranked markers are scaled and whitened, each size is a leading block of one Gram matrix.
For a binary response or counts its weights are those of the pilot fit, so that each point of the
grid is one penalized scoring step from there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxsel_kernels.coordinate_descent import AbstractQuadraticSolver, QuadraticProblem, SolverState
from jaxsel_kernels.gee.correlations import AbstractCorrelation
from jaxsel_kernels.gee.families import compute_deviance
from jaxsel_kernels.gee.pilot import TOLERANCE, LinearModel, TrainingSet, fit_null_model, fit_pilot
from jaxsel_kernels.gee.quadratic import Quadratic
from jaxsel_kernels.gee.solve import NULL_MODEL_STRENGTH
from jaxsel_kernels.likelihoods import AbstractLikelihood
from jaxsel_kernels.linalg import factor_gram, solve_lower
from jaxsel_kernels.penalties import AbstractPenalty
from jaxsel_kernels.scaling import impute_row_means, standardize_rows

# The paper's threshold on a standardized coefficient.
SELECTION_THRESHOLD = 1e-3
# The numbers of top markers that are also fitted without a penalty.
TOP_SIZES = (0, 5, 10, 15, 20)


class GridData(NamedTuple):
    """A data set and its model, which all splits share. A missing marker value is NaN."""

    response: Float[Array, " rows"]
    offset: Float[Array, " rows"]
    covariates: Float[Array, "covariates rows"]
    markers: Float[Array, "markers rows"]
    subjects: Int[Array, " rows"]
    family: AbstractLikelihood
    correlation: AbstractCorrelation
    penalty: AbstractPenalty


class Grid(NamedTuple):
    """The numbers of ranked markers that enter, and the strengths in decreasing order.

    The size 0 and ``NULL_MODEL_STRENGTH`` are padding.
    """

    sizes: Int[Array, " sizes"]
    strengths: Float[Array, " strengths"]


class Split(NamedTuple):
    """The rows to fit, the best markers there, and the rows to predict, each with its subject."""

    training_mask: Bool[Array, " rows"]
    ranking: Int[Array, " k"]
    held_out_rows: Int[Array, " held_out"]
    held_out_subjects: Bool[Array, "held_out subjects"]


class ReducedSplit(NamedTuple):
    """A split's least-squares problem, and its held-out rows on the training rows' scale.

    No marker enters at ``max_strength`` or above. ``null_predictor`` is that of the covariates
    alone, unless the family is Gaussian.
    """

    model: LinearModel
    max_strength: Float[Array, ""]
    family: AbstractLikelihood
    columns: Float[Array, "fixed+k held_out"]
    response: Float[Array, " held_out"]
    response_unit: Float[Array, ""]
    null_predictor: Float[Array, " held_out"]


class SplitScores(NamedTuple):
    """Deviances by held-out subject, in the response's unit, and each grid point's selection.

    ``selection_bits`` are packed by ``packbits``, and ``parameters`` are the working correlation's.
    """

    losses: Float[Array, "sizes strengths subjects"]
    top_losses: Float[Array, "tops subjects"]
    selection_bits: UInt8[Array, "sizes strengths k/8"]
    kkt_residual: Float[Array, ""]
    parameters: Array


def reduce_split(
    solver: AbstractQuadraticSolver,
    data: GridData,
    split: Split,
    max_size: Array,
    has_missing_values: bool,
) -> ReducedSplit:
    """Impute and scale on the training rows, and whiten the ranked markers at the pilot fit."""
    mask, fixed_count = split.training_mask, 1 + len(data.covariates)
    table = jnp.vstack([data.covariates, data.markers[split.ranking], data.response])
    values, _, units = standardize_rows(
        impute_row_means(table, mask) if has_missing_values else table, mask
    )
    columns, used = (
        jnp.pad(values[:-1], ((1, 0), (0, 0)), constant_values=1),
        mask.astype(table.dtype),
    )
    training = TrainingSet(
        fixed=columns[:fixed_count],
        markers=columns[fixed_count:],
        response=values[-1] if data.family.is_linear else data.response,
        offset=data.offset,
        used=used,
        subject_count=used @ (jnp.diff(data.subjects, prepend=-1) > 0).astype(used.dtype),
        family=data.family,
        correlation=data.correlation,
    )
    null_predictor, one = jnp.zeros_like(used), jnp.ones_like(units[-1])
    if not data.family.is_linear:
        null_predictor, family = fit_null_model(training)
        training = training._replace(family=family)
    predictor, null_score = fit_pilot(
        solver, training, null_predictor, data.penalty, max_size, len(data.markers)
    )
    model = training.linearize(predictor)
    weights = model.is_varying * (jnp.arange(split.ranking.size) < max_size)
    max_score = jnp.max(jnp.abs(model.quadratic.score * weights))
    if not data.family.is_linear:
        max_score = jnp.maximum(max_score, null_score)
    return ReducedSplit(
        model=model,
        max_strength=max_score / data.penalty.compute_derivative(0 * one, one),
        family=training.family,
        columns=columns[:, split.held_out_rows],
        response=training.response[split.held_out_rows],
        response_unit=units[-1] if data.family.is_linear else one,
        null_predictor=null_predictor[split.held_out_rows],
    )


def solve_grid(
    solver: AbstractQuadraticSolver,
    quadratic: Quadratic,
    weights: Float[Array, " k"],
    penalty: AbstractPenalty,
    grid: Grid,
) -> tuple[Float[Array, "sizes strengths k"], Float[Array, ""]]:
    """Return each size's path, and the largest KKT residual as a fraction of its strength."""
    tolerances = jnp.where(
        grid.strengths < NULL_MODEL_STRENGTH, TOLERANCE * grid.strengths, jnp.inf
    )

    def solve_size(size: Array) -> tuple[Array, Array]:
        size_weights = weights * (jnp.arange(weights.size) < size)
        problems = QuadraticProblem(
            quadratic.gram, size_weights, penalty, grid.strengths, tolerances
        )
        return solver.run_path(problems, SolverState(0 * weights, quadratic.score))

    coef, residuals = solver.map_problems(solve_size, grid.sizes)
    return coef, jnp.max(residuals / grid.strengths)


def score_split(
    solver: AbstractQuadraticSolver, data: GridData, split: Split, reduced: ReducedSplit, grid: Grid
) -> SplitScores:
    """Fit every model to the training rows, and predict the held-out rows."""
    quadratic, weights = reduced.model.quadratic, reduced.model.is_varying
    # A split that holds out no row only provides the correlation and the largest strength.
    strengths = jnp.where(jnp.all(split.training_mask), NULL_MODEL_STRENGTH, grid.strengths)
    coef, kkt_residual = solve_grid(
        solver, quadratic, weights, data.penalty, Grid(grid.sizes, strengths)
    )
    models = jnp.vstack([_fit_top_markers(quadratic, weights), coef.reshape(-1, weights.size)])
    predictors = jnp.hstack([quadratic.compute_fixed_change(models), models]) @ reduced.columns
    if not data.family.is_linear:
        has_markers = jnp.any(models != 0, axis=1, keepdims=True)
        predictors = jnp.where(has_markers, predictors, reduced.null_predictor)
        predictors += data.offset[split.held_out_rows]
    deviances = compute_deviance(reduced.family, reduced.response, predictors)
    losses = deviances @ split.held_out_subjects.astype(coef.dtype) / reduced.response_unit**2
    return SplitScores(
        losses=losses[len(TOP_SIZES) :].reshape(*coef.shape[:2], -1),
        top_losses=losses[: len(TOP_SIZES)],
        selection_bits=jnp.packbits(jnp.abs(coef) > SELECTION_THRESHOLD, axis=-1),
        kkt_residual=kkt_residual,
        parameters=reduced.model.parameters,
    )


def _fit_top_markers(quadratic: Quadratic, weights: Array) -> Float[Array, "tops k"]:
    """Fit the leading markers by least squares. One factor serves each of ``TOP_SIZES``."""
    max_size = min(weights.size, TOP_SIZES[-1])
    mask = weights[:max_size]
    factor = factor_gram(quadratic.gram[:max_size, :max_size] * mask * mask[:, None])
    whitened = solve_lower(factor, quadratic.score[:max_size] * mask)
    is_included = jnp.arange(max_size)[:, None] < jnp.array(TOP_SIZES)
    coef = solve_lower(factor, whitened[:, None] * is_included, transpose=True)
    return jnp.pad(coef.T, ((0, 0), (0, weights.size - max_size)))
