"""The grid search of PGS as an algorithm. One item is all the splits of a data set."""

import dataclasses
from collections.abc import Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxsel.gee.solvers import get_quadratic_solver
from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, Cost, FinishedItems, get_shape_key
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import (
    CompiledFunction,
    concatenate_pytrees,
    stack_pytrees,
    vmap_over_batch,
)
from jaxsel_kernels.coordinate_descent import SIMD_WIDTH, AbstractQuadraticSolver
from jaxsel_kernels.gee.grid import (
    TOP_SIZES,
    Grid,
    GridData,
    ReducedSplit,
    Split,
    SplitScores,
    reduce_split,
    score_split,
)
from jaxsel_kernels.gee.pilot import TOLERANCE
from jaxsel_kernels.gee.search import FoldLayout, summarize_search
from jaxsel_kernels.gee.solve import NULL_MODEL_STRENGTH
from jaxsel_kernels.status import Status, get_solver_status

# The most memory that the splits of one data set take at once on an accelerator.
MAX_CALL_BYTES = 8 * 2**30
# A fit can be cancelled after this many calls for each thread.
CALLS_PER_CHUNK = 32


class GridShape(NamedTuple):
    """The numbers of sizes and of strengths, and the largest size."""

    size_count: int
    strength_count: int
    max_size: int

    @property
    def marker_count(self) -> int:
        """The number of ranked markers in a split's Gram matrix, with padding."""
        count = max(self.max_size, TOP_SIZES[-1])
        return count + -count % SIMD_WIDTH


class GridProblem(NamedTuple):
    """A grid, and ``splits`` with a leading axis, of which the first holds out no row.

    If ``is_relative``, the strengths are fractions of the largest that admits a marker there. An
    accelerator pads the grid to ``padded_shape``, so that its extensions share one program.
    """

    data: GridData
    splits: Split
    folds: FoldLayout
    grid: Grid
    is_relative: bool
    padded_shape: GridShape


class GridArguments(NamedTuple):
    """A problem's arrays in one call. Without ``folds``, the splits' scores are returned."""

    grid: Grid
    is_relative: Bool[Array, ""]
    splits: Split
    folds: FoldLayout | None


class GridSolution(NamedTuple):
    """The grid's strengths, and its ``SearchSummary`` or the stacked ``SplitScores`` of a call."""

    strengths: Float[Any, " strengths"]
    result: Any


class GridSolver(AbstractAlgorithm):
    """Solves a ``GridProblem``, with a ``GridSolution`` that holds its summary.

    An accelerator takes whole problems in one call, and transfers only their summaries. A CPU
    takes one split per call and thread.
    """

    nested: bool = eqx.field(static=True)
    cautious: bool = eqx.field(static=True)
    has_missing_values: bool = eqx.field(static=True)
    max_call_bytes: int = eqx.field(static=True, default=0)

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        if backend.is_accelerator:
            return dataclasses.replace(self, max_call_bytes=MAX_CALL_BYTES)
        return self

    def get_batch_key(self, item: GridProblem) -> Hashable:
        splits = item.splits._replace(ranking=None)  # type: ignore[arg-type]
        return get_shape_key((item.data, splits, item.folds)), item.padded_shape

    def estimate_cost(self, item: GridProblem) -> Cost:
        split_count, row_count = item.splits.training_mask.shape
        marker_count = item.padded_shape.marker_count
        return Cost(
            workload=split_count * marker_count * (row_count + marker_count) / 2,
            peak_bytes=self._count_splits_per_call(item) * _estimate_split_bytes(item),
            thread_count=split_count,
            description="The grid",
            remedy="Use smaller sizes",
        )

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        if self._count_splits_per_call(batch.items[0]) < len(batch.items[0].splits.ranking):
            for index in np.flatnonzero(batch.is_requested).tolist():
                yield from self._run_in_parts(batch, index)
            return
        arguments = [_build_arguments(item, item.padded_shape) for item in batch.items]
        data = stack_pytrees([item.data for item in batch.items])
        solutions, statuses = self._solve(batch.backend, data, stack_pytrees(arguments))
        yield {
            index: (Status(statuses[index]), jax.tree.map(itemgetter(index), solutions))
            for index in np.flatnonzero(batch.is_requested).tolist()
        }

    def _solve(
        self, backend: Backend, data: GridData, arguments: GridArguments
    ) -> tuple[GridSolution, np.ndarray]:
        result = _solve_grids(backend, self, get_quadratic_solver(backend), data, arguments)
        return backend.transfer_to_host(result)

    def _count_splits_per_call(self, item: GridProblem) -> int:
        count = max(1, self.max_call_bytes // _estimate_split_bytes(item))
        return min(count, len(item.splits.ranking))

    def _run_in_parts(self, batch: Batch, index: int) -> Iterator[FinishedItems]:
        """Solve one problem in calls of some of its splits, and summarize them on the host."""
        item: GridProblem = batch.items[index]
        sizes, strengths = item.grid
        shape = GridShape(sizes.size, strengths.size, int(sizes[-1]))
        grid, is_relative, splits, _ = _build_arguments(item, shape)
        split_count, part_size = len(splits.ranking), self._count_splits_per_call(item)
        data = batch.backend.transfer_to_device(stack_pytrees([item.data]))

        def solve_part(grid: Grid, is_relative: Any, start: int) -> tuple[GridSolution, Any]:
            # The last split pads the last part.
            indices = np.minimum(start + np.arange(part_size), split_count - 1)
            arguments = GridArguments(grid, is_relative, Split(*(x[indices] for x in splits)), None)
            result = self._solve(batch.backend, data, stack_pytrees([arguments]))
            return jax.tree.map(itemgetter(0), result)

        parts = [solve_part(grid, is_relative, 0)]
        strengths = parts[0][0].strengths.astype(float)
        solve_later_part = partial(solve_part, Grid(grid.sizes, strengths), False)
        starts = range(part_size, split_count, part_size)
        chunk_size = CALLS_PER_CHUNK * batch.backend.threads
        for offset in range(0, len(starts), chunk_size):
            parts += batch.parallel_map(solve_later_part, starts[offset : offset + chunk_size])
            yield {}
        scores = concatenate_pytrees([solution.result for solution, _ in parts])
        summary = summarize_search(scores, item.folds, nested=self.nested, cautious=self.cautious)
        yield {
            index: (Status(max(status for _, status in parts)), GridSolution(strengths, summary))
        }


@CompiledFunction
def _solve_grids(
    options: GridSolver, solver: AbstractQuadraticSolver, data: GridData, arguments: GridArguments
) -> tuple[GridSolution, Array]:
    """Solve stacked problems. One ``vmap`` covers all splits, as each nested one retraces loops."""
    grids, is_relative, splits, folds = arguments
    problem_count, split_count, _ = splits.ranking.shape
    owners = jnp.repeat(jnp.arange(problem_count), split_count)
    splits = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), splits)

    def select(tree: PyTree, owner: Array) -> PyTree:
        # A static index keeps a single problem's arrays unbatched.
        return jax.tree.map(lambda x: x[0 if problem_count == 1 else owner], tree)

    def reduce(owner: Array, split: Split) -> ReducedSplit:
        max_size = jnp.max(select(grids.sizes, owner))
        return reduce_split(
            solver, select(data, owner), split, max_size, options.has_missing_values
        )

    reduced = vmap_over_batch(reduce)(owners, splits)
    scales = jnp.where(is_relative, reduced.max_strength[::split_count], 1)
    scaled_grids = Grid(grids.sizes, scales[:, None] * grids.strengths)

    def score(owner: Array, split: Split, reduced: ReducedSplit) -> SplitScores:
        return score_split(solver, select(data, owner), split, reduced, select(scaled_grids, owner))

    result = jax.tree.map(
        lambda x: x.reshape(problem_count, split_count, *x.shape[1:]),
        vmap_over_batch(score)(owners, splits, reduced),
    )
    statuses = get_solver_status(jnp.max(result.kkt_residual, axis=1), TOLERANCE)
    if folds is not None:
        summarize = partial(summarize_search, nested=options.nested, cautious=options.cautious)
        result = vmap_over_batch(summarize)(result, folds)
    return GridSolution(scaled_grids.strengths, result), statuses


def _estimate_split_bytes(item: GridProblem) -> int:
    shape, row_count = item.padded_shape, item.splits.training_mask.shape[1]
    point_count = shape.size_count * shape.strength_count
    return 64 * shape.marker_count * (row_count + shape.marker_count + point_count)


def _build_arguments(item: GridProblem, shape: GridShape) -> GridArguments:
    """Pad the grid and the rankings to ``shape``. The last marker is zero, and pads the latter."""
    sizes: Any = np.zeros(shape.size_count, np.int32)
    strengths: Any = np.full(shape.strength_count, NULL_MODEL_STRENGTH)
    sizes[: item.grid.sizes.size], strengths[: item.grid.strengths.size] = item.grid
    best = item.splits.ranking[:, : max(shape.max_size, TOP_SIZES[-1])]
    ranking: Any = np.full((len(best), shape.marker_count), len(item.data.markers) - 1, np.int32)
    ranking[:, : best.shape[1]] = best
    is_relative: Any = np.array(item.is_relative)
    splits = item.splits._replace(ranking=ranking)
    return GridArguments(Grid(sizes, strengths), is_relative, splits, item.folds)
