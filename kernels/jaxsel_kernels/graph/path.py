"""What the graph solvers share: consecutive strengths, each warm-started by the last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsel_kernels.graph.neighbours import Scalar

# A solver is restarted with a smaller inner tolerance up to this many times.
MAX_ROUNDS = 8


class PathProblem(NamedTuple):
    """A correlation matrix, decreasing strengths, and the limit on the KKT residual.

    The initial state is the solution at ``strengths[0]``. Trailing zeros are padding.
    """

    sample: Any
    strengths: Any
    tolerance: Any

    @property
    def strength_count(self) -> Array:
        """The number of strengths to solve."""
        return jnp.count_nonzero(self.strengths[1:])

    def get_strength(self, index: Array) -> Array:
        """Return the strength to solve at ``index``, or the last one if that is in the padding."""
        return self.strengths[jnp.minimum(index + 1, self.strength_count)]


class GraphSolution(NamedTuple):
    """A precision matrix, its largest violation of a KKT condition, and its log determinant.

    The last two are NaN unless the matrix is positive definite. Along a path each has a leading
    axis of strengths, and ``residual`` is NaN after the first strength that did not converge.
    """

    precision: Any
    residual: Any
    log_det: Any


def tighten_tolerance(inner_tolerance: Scalar, residual: Scalar, tolerance: Scalar) -> Scalar:
    """Return the inner tolerance for the round after one that ended with ``residual``."""
    return inner_tolerance * jnp.fmin(tolerance / residual / 2, 0.3)


def allocate_path(problem: PathProblem) -> GraphSolution:
    """Return a path on which no strength is solved."""
    missing = jnp.full(problem.strengths.size - 1, jnp.nan, problem.sample.dtype)
    precisions = jnp.zeros((missing.size, *problem.sample.shape), missing.dtype)
    return GraphSolution(precisions, missing, missing)


def store_solution(path: GraphSolution, index: Array, solution: GraphSolution) -> GraphSolution:
    """Return ``path`` with ``solution`` at ``index``, or unchanged if that is past its end."""
    return jax.tree.map(
        lambda x, y: x.at[index].set(y, mode="drop", unique_indices=True), path, solution
    )


def solve_sequentially(
    solve_strength: Callable[[PathProblem, Any], tuple[Any, GraphSolution]],
    problem: PathProblem,
    start: Any,
) -> tuple[Any, GraphSolution]:
    """Apply ``solve_strength``, which solves a problem's second strength, along the path."""

    def advance(carry: tuple) -> tuple:
        index, state, path, _ = carry
        strengths = jax.lax.dynamic_slice_in_dim(problem.strengths, index, 2)
        state, solution = solve_strength(problem._replace(strengths=strengths), state)
        has_next = index + 1 < problem.strength_count
        is_unfinished = has_next & (solution.residual <= problem.tolerance)
        return index + 1, state, store_solution(path, index, solution), is_unfinished

    initial = jnp.int32(0), start, allocate_path(problem), jnp.bool_(True)
    return jax.lax.while_loop(lambda carry: carry[3], advance, initial)[1:3]
