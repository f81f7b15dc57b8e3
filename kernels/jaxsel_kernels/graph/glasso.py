"""The graphical lasso, by either of two methods, with a check of the KKT conditions.

It minimizes ``-log det P + tr(S P) + strength * sum |P_ij|`` over the off-diagonal entries. To
penalize the diagonal too, the strength is added to that of S, which must be constant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.graph.dual import DualIterate, build_bounds
from jaxsel_kernels.graph.neighbours import (
    MIN_LARGE_NODES,
    Index,
    Matrix,
    Scalar,
    limit_tolerance,
    regress_node,
    set_at_index,
)
from jaxsel_kernels.graph.path import (
    MAX_ROUNDS,
    GraphSolution,
    PathProblem,
    allocate_path,
    store_solution,
    tighten_tolerance,
)
from jaxsel_kernels.linalg import invert
from jaxsel_kernels.loops import STEPS_PER_SYNCHRONIZATION, iterate_in_slots

MAX_SWEEPS = 100
MAX_PASSES = 200
# A column is solved only to this fraction of the last sweep's change, since its problem changes.
INEXACTNESS = 0.2
# Above this fraction of non-zero entries, the dual method is the faster on a CPU.
DENSE_FRACTION = 0.55


class PrimalDualState(NamedTuple):
    """Estimates that converge to each other's inverses. ``covariance`` is the dual variable.

    ``tolerance_ratio`` is a method's tolerance over the KKT residual to expect from it.
    """

    covariance: Any
    precision: Any
    tolerance_ratio: Any


class _PathState(NamedTuple):
    strength_index: Array
    round_count: Array
    inner_tolerance: Scalar
    iterate: DualIterate
    path: GraphSolution


Method = Callable[[Matrix, PrimalDualState, Scalar, Scalar], PrimalDualState]


def is_dense(precision: Any) -> Any:
    """Tell whether the dual method is the faster on a CPU, starting from ``precision``."""
    return (
        precision.__array_namespace__().count_nonzero(precision) > DENSE_FRACTION * precision.size
    )


def solve(
    problem: PathProblem,
    start: PrimalDualState,
    penalize_diagonal: ArrayLike,
    method: Method | None = None,
) -> tuple[PrimalDualState, GraphSolution]:
    """Solve the problem's second strength by ``method``, or else by the faster on a CPU."""
    (previous, strength), tolerance = problem.strengths, problem.tolerance
    sample = _add_to_diagonal(problem.sample, penalize_diagonal * strength)
    method = method or partial(
        jax.lax.cond,
        is_dense(start.precision),
        solve_dual_projected_gradient,
        solve_block_coordinate_descent,
    )

    def run_round(carry: tuple) -> tuple:
        count, state, _, _, inner_tolerance = carry
        state = method(sample, state, strength, inner_tolerance)
        inverse, log_det = invert(state.precision)
        residual = _check_solution(sample, state.precision, inverse, log_det, strength).residual
        # Twice the residual leaves a margin for the next strength.
        state = state._replace(
            tolerance_ratio=inner_tolerance / jnp.maximum(2 * residual, tolerance / 2)
        )
        inner_tolerance = tighten_tolerance(inner_tolerance, residual, tolerance)
        return count + 1, state, residual, log_det, inner_tolerance

    def is_unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < MAX_ROUNDS) & ~(carry[2] <= tolerance)

    gap = _shrink_gap(start.covariance - sample, previous, strength)
    start = start._replace(covariance=sample + gap)
    inner_tolerance = tolerance
    if len(sample) >= MIN_LARGE_NODES and method is solve_block_coordinate_descent:
        # A check then costs as much as several sweeps, so the first round aims to pass it.
        inner_tolerance *= jnp.fmin(start.tolerance_ratio * strength / previous, 1)
    initial = 0, start, strength + jnp.nan, strength + jnp.nan, inner_tolerance
    _, state, residual, log_det, _ = jax.lax.while_loop(is_unfinished, run_round, initial)
    return state, GraphSolution(state.precision, residual, log_det)


def solve_path_in_one_loop(
    problem: PathProblem, start: PrimalDualState, penalize_diagonal: ArrayLike
) -> tuple[PrimalDualState, GraphSolution]:
    """Apply ``solve`` with the dual method along the path, in a form that suits an accelerator.

    Each step inverts one matrix: a proposed covariance or, to check it, the precision. So under
    ``vmap`` no problem waits for another's strength, and steps run in blocks of a fixed length.
    """

    def run_block(arguments: tuple, state: _PathState) -> _PathState:
        take_step = partial(_take_path_step, arguments[0], arguments[1])
        return jax.lax.fori_loop(0, STEPS_PER_SYNCHRONIZATION, lambda _, x: take_step(x), state)

    gap = _shrink_gap(start.covariance - problem.sample, problem.strengths[0], problem.strengths[1])
    iterate, zero = DualIterate.create(gap, start.precision), jnp.int32(0)
    *_, iterate, path = iterate_in_slots(
        lambda arguments, state: arguments[0].strength_count - state.strength_index,
        run_block,
        (problem, penalize_diagonal),
        _PathState(zero, zero, problem.tolerance, iterate, allocate_path(problem)),
    )
    return start._replace(covariance=problem.sample + iterate.gap, precision=iterate.gradient), path


def _take_path_step(
    problem: PathProblem, penalize_diagonal: ArrayLike, state: _PathState
) -> _PathState:
    index, round_count, inner_tolerance, iterate, path = state
    strength, tolerance = problem.get_strength(index), problem.tolerance
    sample = _add_to_diagonal(problem.sample, penalize_diagonal * strength)
    is_check = (index >= problem.strength_count) | ~iterate.is_unfinished(inner_tolerance)
    gap, precision = iterate.propose_gap(strength), iterate.compute_precision(strength)
    inverse, log_det = invert(jnp.where(is_check, precision, sample + gap))

    solution = _check_solution(sample, precision, inverse, log_det, strength)
    is_solved = is_check & (solution.residual <= tolerance)
    round_count = jnp.where(is_solved, 0, round_count + is_check)
    next_index = jnp.where(round_count < MAX_ROUNDS, index + is_solved, problem.strengths.size)
    tightened = tighten_tolerance(inner_tolerance, solution.residual, tolerance)
    inner_tolerance = jnp.select([is_solved, is_check], [tolerance, tightened], inner_tolerance)
    restarted = DualIterate.create(
        _shrink_gap(iterate.gap, strength, problem.get_strength(next_index)), iterate.gradient
    )
    updated = iterate.update(gap, inverse, log_det, strength)
    iterate = jax.tree.map(partial(jnp.where, is_check), restarted, updated)
    # The last step at an index is its final check, which overwrites the others.
    path = store_solution(path, index, solution)
    return _PathState(next_index, round_count, inner_tolerance, iterate, path)


def solve_block_coordinate_descent(
    sample: Matrix, start: PrimalDualState, strength: Scalar, tolerance: Scalar
) -> PrimalDualState:
    """Block coordinate descent (Friedman et al., 2008), whose cost follows the number of edges."""
    nodes, zero = jnp.arange(len(sample), dtype=jnp.uint32), jnp.zeros_like(strength)
    tolerance = limit_tolerance(tolerance, sample.dtype)

    def run_sweep(carry: tuple) -> tuple:
        def update_column(node: Index, inner: tuple) -> tuple:
            covariance, coefs, changes = inner
            coef, score = regress_node(
                gram=covariance,
                target=sample[node],
                coef=coefs[node],
                node=node,
                strength=strength,
                ridge=zero,
                tolerance=column_tolerance,
                max_passes=MAX_PASSES,
                stride_index=17 * count,
            )
            column = sample[node] - jnp.where(nodes == node, 0, score)
            changes = jnp.maximum(changes, jnp.abs(column - covariance[node]))
            # Unless the write depends on the read, XLA copies the whole matrix between them.
            node += changes[0] < 0
            covariance = set_at_index(set_at_index(covariance, node, column), node, column, axis=1)
            return covariance, set_at_index(coefs, node, coef), changes

        count, covariance, coefs, max_change = carry
        column_tolerance = INEXACTNESS * max_change
        inner = covariance, coefs, jnp.zeros_like(sample[0])
        *state, changes = jax.lax.fori_loop(
            jnp.uint32(0), jnp.uint32(nodes.size), update_column, inner
        )
        return count + 1, *state, jnp.max(changes)

    def run_sweeps(*state: Matrix) -> tuple:
        initial = 0, *state, jnp.maximum(strength / 4, 2 * tolerance)
        return jax.lax.while_loop(
            lambda c: (c[0] < MAX_SWEEPS) & (c[3] > tolerance), run_sweep, initial
        )

    identity = jnp.eye(len(sample), dtype=sample.dtype)
    coefs = (identity - 1) * start.precision / jnp.diag(start.precision)[:, None]
    _, covariance, coefs, _ = fuse_on_cpu(run_sweeps, start.covariance, coefs)
    rows = (identity - coefs) / (sample[0, 0] - jnp.sum(covariance * coefs, axis=1))[:, None]
    return start._replace(covariance=covariance, precision=(rows + rows.T) / 2)


def solve_dual_projected_gradient(
    sample: Matrix, start: PrimalDualState, strength: Scalar, tolerance: Scalar
) -> PrimalDualState:
    """Maximize the covariance's log determinant within ``strength`` of the sample."""

    def take_step(iterate: DualIterate) -> DualIterate:
        gap = iterate.propose_gap(strength)
        return iterate.update(gap, *invert(sample + gap), strength)

    gap = _shrink_gap(start.covariance - sample, strength, strength)
    iterate = jax.lax.while_loop(
        lambda x: x.is_unfinished(tolerance), take_step, DualIterate.create(gap, start.precision)
    )
    precision = iterate.compute_precision(strength)
    return start._replace(covariance=sample + iterate.gap, precision=precision)


def _add_to_diagonal(matrix: Matrix, value: ArrayLike) -> Matrix:
    return matrix + value * jnp.eye(len(matrix), dtype=matrix.dtype)


def _shrink_gap(gap: Matrix, previous_strength: Scalar, strength: Scalar) -> Matrix:
    """A convex combination of the sample and the last covariance is positive definite."""
    bounds = build_bounds(gap, strength)
    return jnp.clip(strength / jnp.maximum(previous_strength, strength) * gap, -bounds, bounds)


def _check_solution(
    sample: Matrix, precision: Matrix, inverse: Matrix, log_det: Scalar, strength: Scalar
) -> GraphSolution:
    """Return ``precision`` with its KKT residual, given its ``inverse`` and ``log_det``."""
    bounds = build_bounds(sample, strength)
    violations = jnp.abs(inverse - sample - bounds * jnp.sign(precision))
    violations -= bounds * (precision == 0)
    residual = jnp.where(jnp.isfinite(log_det), jnp.max(violations), jnp.nan)
    return GraphSolution(precision, residual, log_det)
