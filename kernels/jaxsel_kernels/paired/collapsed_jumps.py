"""Jumps given Pólya-Gamma weights, with all coefficients of the working set integrated out.

Given the weights the model is a linear regression. Its cross-product matrix, swept on the columns
in the model (Goodnight, 1979), holds the evidence for adding any other column, and the
coefficients. Columns come slot by slot, then the fixed ones, the response and noise. Correlation
between columns does not slow these jumps, nor the draw of the coefficients that follows them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.likelihoods import WorkingResponse
from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.paired.submodel import (
    ByLevel,
    Levels,
    Submodel,
    SubmodelState,
    compute_log_bayes_factors,
    draw_addition,
)

Matrix = Float[Array, "size size"]

RESPONSE, NOISE = -2, -1
OVERRELAXATION = 0.95


class ModelJumpResult(NamedTuple):
    """The last model, the matrix swept on it, and the summed probability of each level above 0."""

    levels: Levels
    matrix: Matrix
    probabilities: ByLevel


def run_collapsed_jumps(
    normals: Float[Array, " rows+columns"],
    uniforms: Float[Array, "jumps 2"],
    submodel: Submodel,
    working_response: WorkingResponse,
    state: SubmodelState,
    is_accelerator: bool,
) -> tuple[SubmodelState, ByLevel]:
    """Jump, and redraw the coefficients. Also return the mean probability of each level above 0."""

    def run_jumps(matrix: Matrix) -> tuple[SubmodelState, ByLevel]:
        column_mask = submodel.get_column_mask(state.levels)
        if is_accelerator:
            matrix = sweep_by_factorization(matrix, column_mask)
        else:
            matrix = sweep_model(matrix, state.levels, submodel.markers_per_cluster)
        matrix = overrelax(matrix, column_mask, state.coef)
        levels, matrix, totals = jump_between_models(uniforms, matrix, state.levels, submodel)
        draw = matrix[:RESPONSE, RESPONSE] + matrix[:RESPONSE, NOISE]
        coef = jnp.where(submodel.get_column_mask(levels), draw, 0)
        predictor = submodel.offset + coef @ submodel.columns
        return SubmodelState(levels, coef, predictor), totals / len(uniforms)

    matrix = _compute_cross_products(normals, submodel, working_response)
    return run_jumps(matrix) if is_accelerator else fuse_on_cpu(run_jumps, matrix)


def _compute_cross_products(
    normals: Array, submodel: Submodel, working_response: WorkingResponse
) -> Matrix:
    """Return the posterior precision of scaled coefficients, bordered by the response and noise.

    The noise has the precision as its covariance, so solving for it perturbs the posterior mean
    into a draw, whichever columns end up in the model.
    """
    root = jnp.sqrt(working_response.weights) * submodel.data.row_mask
    response = root * (working_response.values - submodel.offset)
    rows = jnp.vstack([submodel.columns * root, response, normals[: root.size]])
    prior_noise = jnp.pad(normals[root.size :], (0, 2))
    index = jnp.arange(len(rows))
    border = prior_noise[:, None] * (index == len(rows) - 1)
    return rows @ rows.T + jnp.eye(len(rows), dtype=rows.dtype) + border + border.T


def sweep_by_factorization(matrix: Matrix, column_mask: Bool[Array, " columns"]) -> Matrix:
    """Sweep on all columns in ``column_mask`` at once, with no loop."""
    pivots, identity = jnp.pad(column_mask, (0, 2)), jnp.eye(len(matrix), dtype=matrix.dtype)
    factor = cholesky(jnp.where(pivots[:, None] & pivots, matrix, identity))
    rows = solve_lower(factor, jnp.where(pivots[:, None], jnp.where(pivots, -identity, matrix), 0))
    return jnp.where(pivots[:, None] | pivots, 0, matrix) - rows.T @ rows


def sweep_model(matrix: Matrix, levels: Levels, markers_per_cluster: int) -> Matrix:
    """Sweep on the fixed columns and on those of the slots in the model."""
    order = jnp.cumsum(levels > 0)

    def add_slot(rank: Array, matrix: Matrix) -> Matrix:
        slot = jnp.sum(order <= rank)
        return sweep_columns(
            matrix, slot * markers_per_cluster, levels[slot], markers_per_cluster, 1
        )

    first_fixed, end = levels.size * markers_per_cluster, len(matrix) + RESPONSE
    matrix = jax.lax.fori_loop(
        first_fixed, end, lambda column, m: sweep_columns(m, column, 1, 1, 1), matrix
    )
    return jax.lax.fori_loop(0, order[-1], add_slot, matrix)


def overrelax(
    matrix: Matrix, swept: Bool[Array, " columns"], coef: Float[Array, " columns"]
) -> Matrix:
    """Set the noise so that, without jumps, new coefficients nearly reflect the current ones.

    The current ones, minus their mean, are one draw of the noise, and its negative is another
    (Adler, 1981). That doubles the step length where the weights make coefficients mix slowly.
    """
    independent_noise, mean = matrix[:RESPONSE, NOISE], matrix[:RESPONSE, RESPONSE]
    noise = jnp.where(
        swept,
        OVERRELAXATION * (mean - coef) + (1 - OVERRELAXATION**2) ** 0.5 * independent_noise,
        independent_noise,
    )
    noise, index = jnp.pad(noise, (0, 2)), jnp.arange(len(matrix))
    return jnp.where(
        index == index[NOISE],
        noise[:, None],
        jnp.where(index[:, None] == index[NOISE], noise, matrix),
    )


def sweep_columns(
    matrix: Matrix, first: Array, count: Array | int, markers_per_cluster: int, sign: int
) -> Matrix:
    """Sweep ``count`` columns from ``first`` on, or with sign -1 undo that, in one pass."""
    index = jnp.arange(len(matrix))
    rows = jax.lax.dynamic_slice_in_dim(matrix, first, markers_per_cluster)
    block = jax.lax.dynamic_slice_in_dim(rows, first, markers_per_cluster, axis=1)
    pivots = (index >= first) & (index < first + count)
    rows = jnp.where(
        pivots, -sign * (index == first + jnp.arange(markers_per_cluster)[:, None]), rows
    )
    matrix = jnp.where(pivots[:, None] | pivots, 0, matrix)
    matrix -= jnp.outer(rows[0], rows[0] * jnp.where(count > 0, 1 / block[0, 0], 0))
    if markers_per_cluster == 2:
        slope = block[0, 1] / block[0, 0]
        row, pivot = rows[1] - slope * rows[0], block[1, 1] - slope * block[0, 1]
        matrix -= jnp.outer(row, row * jnp.where(count > 1, 1 / pivot, 0))
    return matrix


def compute_log_evidence(matrix: Matrix, n_slots: int, markers_per_cluster: int) -> ByLevel:
    """Return the log Bayes factor for adding each slot that is out, at each level."""
    first, positions = jnp.arange(n_slots) * markers_per_cluster, range(markers_per_cluster)
    return compute_log_bayes_factors(
        [matrix[first + i, RESPONSE] for i in positions],
        [matrix[first + i, first + j] for i in positions for j in positions[i:]],
    )


def jump_between_models(
    uniforms: Float[Array, "jumps 2"], matrix: Matrix, levels: Levels, submodel: Submodel
) -> ModelJumpResult:
    """Run one jump per row of ``uniforms``. Each addition is a Gibbs draw, so none is rejected."""
    slots, width = jnp.arange(levels.size), submodel.markers_per_cluster

    def run_jump(carry: ModelJumpResult, uniforms: Array) -> tuple[ModelJumpResult, None]:
        levels, matrix, totals = carry
        removal = submodel.draw_removal(uniforms[0], levels)
        matrix = sweep_columns(matrix, removal.slot * width, removal.level, width, -1)
        log_evidence = compute_log_evidence(matrix, slots.size, width)
        slot, level, probabilities = draw_addition(uniforms[1], removal, log_evidence)
        totals += probabilities + (removal.levels[:, None] == 1 + jnp.arange(width))
        matrix = sweep_columns(matrix, slot * width, level, width, 1)
        levels = jnp.where(slots == slot, level, removal.levels)
        return ModelJumpResult(levels, matrix, totals), None

    start = ModelJumpResult(levels, matrix, jnp.zeros((slots.size, width), matrix.dtype))
    return jax.lax.scan(run_jump, start, uniforms)[0]
