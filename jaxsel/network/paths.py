"""Precision matrices along decreasing strengths, as an algorithm for the executor."""

import functools
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsel.network.blocks import get_padded_size
from jaxsel.network.correlations import DEFAULT_STRENGTH_COUNT, build_problem
from jaxsel.network.edges import GraphPath, concatenate_paths
from jaxsel.network.options import PathOptions
from jaxsel.network.solvers import AbstractPathSolver, create_solver
from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, Cost, FinishedItems
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees, vmap_over_batch
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel_kernels.graph.path import GraphSolution, PathProblem
from jaxsel_kernels.status import Status

MAX_NODES = 20_000
# Up to this many nodes, one compiled call can return a whole default path.
MAX_WHOLE_PATH_NODES = 512
PEAK_MATRIX_COUNT = 20
# Large paths are limited by memory bandwidth, so more than two run at once only within this size.
MAX_CONCURRENT_BYTES = 1.4 * 2**30


class PathInput(NamedTuple):
    """Rows of mean zero, and decreasing strengths."""

    rows: np.ndarray
    strengths: np.ndarray


@dataclass(frozen=True)
class PathContext:
    """The paths solved so far for one data set and seed, and whether it belongs to a sweep.

    A whole path takes longer to compile than a strength, which on a CPU only a sweep recovers.
    """

    is_sweep: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict)


class RegularizationPath(AbstractAlgorithm):
    """Solves a ``PathInput`` into a ``GraphPath``. The status is the worst of its strengths."""

    solver: AbstractPathSolver
    is_sweep: bool

    def estimate_cost(self, item: PathInput) -> Cost:
        return estimate_path_cost(item.rows.shape[1])

    def get_batch_key(self, item: PathInput) -> Hashable:
        return item.rows.shape[1], item.strengths.size

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        backend, tolerance = batch.backend, self.solver.get_tolerance(batch.backend.dtype)
        if backend.is_accelerator:
            paths = yield from self._solve_together(batch.items, backend)
        for index in np.flatnonzero(batch.is_requested).tolist():
            item, path = batch.items[index], paths[index] if backend.is_accelerator else None
            if path is None and self.is_sweep and item.rows.shape[1] <= MAX_WHOLE_PATH_NODES:
                # The CPU's methods skip zeros, so they cannot be vmapped.
                (path,) = yield from self._solve_together([item], backend)
            if path is None or not (path.residuals <= tolerance).all():
                path = yield from self._solve_each_strength(item, backend.host)
            status = Status.CONVERGED if (path.residuals <= tolerance).all() else Status.MAX_STEPS
            yield {index: (status, path)}

    def _solve_together(
        self, items: Sequence[PathInput], backend: Backend
    ) -> Generator[FinishedItems, None, list[GraphPath]]:
        """Solve ``items`` in the same calls, as many strengths at a time as memory allows."""
        problems, orders = zip(*(self._build_problem(x, backend) for x in items), strict=True)
        samples, strengths, tolerances = stack_pytrees(problems)
        state, samples = self.solver.init_state(samples), backend.transfer_to_device(samples)
        chunk_length, chunks = _get_chunk_length(orders[0].size), []
        for first in range(0, items[0].strengths.size, chunk_length):
            chunk_strengths = strengths[:, first : first + chunk_length + 1]
            count = chunk_strengths.shape[1] - 1
            padded = np.pad(chunk_strengths, [(0, 0), (0, chunk_length - count)])
            state, solutions = _solve_paths(
                backend,
                self.solver,
                PathProblem(samples, padded, tolerances),
                state,
                is_accelerator=backend.is_accelerator,
            )
            solved = zip(*(x[:, :count] for x in jax.device_get(solutions)), strict=True)
            chunks.append(list(map(_extract_graphs, map(GraphSolution._make, solved), orders)))
            yield {}
        return list(map(concatenate_paths, zip(*chunks, strict=True)))

    def _solve_each_strength(
        self, item: PathInput, backend: Backend
    ) -> Generator[FinishedItems, None, GraphPath]:
        (problem, order), graphs = self._build_problem(item, backend), []
        for solution in self.solver.solve_each_strength(problem, backend):
            graphs.append(_extract_graphs(GraphSolution(*(x[None] for x in solution)), order))
            yield {}
        return concatenate_paths(graphs)

    def _build_problem(self, item: PathInput, backend: Backend) -> tuple[PathProblem, np.ndarray]:
        tolerance = self.solver.get_tolerance(backend.dtype)
        return build_problem(item.rows, item.strengths, tolerance, backend.dtype)


def request_paths(
    samples: Mapping[Hashable, np.ndarray],
    strengths: np.ndarray,
    options: PathOptions,
    context: PathContext,
) -> FitCoroutine[tuple[list[GraphPath], float]]:
    """Return the path of each set of rows in ``samples``, and the tolerance that applied.

    ``strengths`` may be in any order. Paths are reused from ``context``, in which a key of
    ``samples`` must always stand for the same rows.
    """
    solver, order = create_solver(options), np.argsort(-strengths, kind="stable")
    solutions = context.cache.setdefault((solver, strengths.tobytes()), {})
    if missing_keys := [key for key in samples if key not in solutions]:
        items = [PathInput(samples[key], strengths[order]) for key in missing_keys]
        new_solutions = yield Request(_get_algorithm(solver, context.is_sweep), items)
        solutions.update(zip(missing_keys, new_solutions, strict=True))
    paths = [solutions[key].value for key in samples]
    if (order[1:] < order[:-1]).any():
        paths = [concatenate_paths(list(map(x.get_graph, np.argsort(order)))) for x in paths]
    # A TPU computes in float32, and its fallback to the CPU in float64.
    return paths, max(solver.get_tolerance(solutions[key].dtype) for key in samples)


def estimate_path_cost(node_count: int, chunk_length: int | None = None) -> Cost:
    """Return what solving one path needs, with ``chunk_length`` strengths in each call."""
    # An accelerator's loop holds two copies of a chunk's precision matrices.
    matrix_count = PEAK_MATRIX_COUNT + 2 * ((chunk_length or _get_chunk_length(node_count)) - 1)
    peak_bytes = matrix_count * 8 * get_padded_size(node_count) ** 2
    return Cost(
        workload=node_count**3 / 4,
        peak_bytes=peak_bytes,
        description=f"A graph of {node_count:,} variables",
        remedy="Use fewer variables",
        max_concurrency=max(2, int(MAX_CONCURRENT_BYTES / peak_bytes)),
    )


def _get_chunk_length(node_count: int) -> int:
    """Return the number of strengths whose matrices one compiled call returns."""
    return max(1, int(DEFAULT_STRENGTH_COUNT * min(1, MAX_WHOLE_PATH_NODES / node_count) ** 2))


@functools.lru_cache
def _get_algorithm(solver: AbstractPathSolver, is_sweep: bool) -> RegularizationPath:
    """The executor compares identical algorithms faster than equal ones."""
    return RegularizationPath(solver, is_sweep)


@functools.partial(CompiledFunction, donate_argnum=2)
def _solve_paths(
    solver: AbstractPathSolver, problems: PathProblem, starts: Any, is_accelerator: bool
) -> tuple[Any, GraphSolution]:
    return vmap_over_batch(solver.solve_path)(problems, starts, is_accelerator=is_accelerator)


def _extract_graphs(solutions: GraphSolution, order: np.ndarray) -> GraphPath:
    """Return the graphs without padding, and in the nodes' original order."""
    precisions, node_count = solutions.precision, order.size
    graph_count, size, _ = precisions.shape
    is_upper = np.zeros((size, size), bool)
    is_upper[:node_count, :node_count] = order[:, None] < order
    entries = np.flatnonzero((precisions != 0) & is_upper)
    stacked_rows = entries // size
    graph_indices, diagonals = stacked_rows // size, precisions.diagonal(axis1=1, axis2=2)
    padding_log_dets = np.log(diagonals[:, node_count:], dtype=float).sum(axis=1)
    return GraphPath(
        first=order[stacked_rows - graph_indices * size],
        second=order[entries - stacked_rows * size],
        values=precisions.take(entries).astype(float, copy=False),
        edge_counts=np.bincount(graph_indices, minlength=graph_count),
        residuals=solutions.residual.astype(float),
        log_dets=(solutions.log_det - padding_log_dets).astype(float),
        diagonals=diagonals[:, order.argsort()].astype(float),
    )
