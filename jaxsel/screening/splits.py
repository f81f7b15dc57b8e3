"""Solving one problem on each of many splits of its subjects."""

import abc
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsel.runtime.algorithm import Batch, FinishedItems
from jaxsel.runtime.compilation import concatenate_pytrees
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.solver import AbstractSolver
from jaxsel_kernels.status import Status


class SplitInput(NamedTuple):
    """One split of a ``problem``, whose field ``data`` is transferred once for all its splits."""

    problem: Any
    split_index: int


class AbstractSplitSolver(AbstractSolver):
    """Solves ``SplitInput`` items.

    An accelerator takes thousands of splits in one call. So the host prepares and reduces those of
    one problem together, as arrays with a leading axis of splits.
    """

    @abc.abstractmethod
    def build_arguments(self, problem: Any, indices: np.ndarray) -> PyTree:
        """Return the stacked arguments of ``solve`` for the splits at ``indices``."""

    def reduce_values(self, problem: Any, indices: np.ndarray, values: PyTree) -> PyTree:
        """Reduce the stacked solutions of those splits to what the fit keeps."""
        return values

    def solve_splits(self, problem: Any, split_count: int) -> FitCoroutine[PyTree]:
        """Return the reduced values of the first ``split_count`` splits, stacked."""
        solutions = yield Request(self, [SplitInput(problem, x) for x in range(split_count)])
        parts = [solution.value for solution in solutions if solution.value is not None]
        return concatenate_pytrees(parts)

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        """Yield each problem's stacked values as the value of its first item in the batch."""
        count = int(batch.is_requested.sum())
        groups = [list(x) for _, x in groupby(batch.items[:count], lambda item: id(item.problem))]
        problems = [group[0].problem for group in groups]
        indices = [np.array([item.split_index for item in group]) for group in groups]
        parts = list(map(self.build_arguments, problems, indices))
        if padding := len(batch.items) - count:
            parts.append(
                jax.tree.map(lambda x: np.broadcast_to(x[-1], (padding, *x.shape[1:])), parts[-1])
            )
        data = [item.problem.data for item in batch.items]
        values, statuses = self.solve_stacked(batch, data, concatenate_pytrees(parts))
        offsets = np.cumsum([0, *map(len, groups)]).tolist()

        def reduce_group(index: int) -> PyTree:
            group_values = jax.tree.map(lambda x: x[offsets[index] : offsets[index + 1]], values)
            return self.reduce_values(problems[index], indices[index], group_values)

        reduced = dict(zip(offsets, map(reduce_group, range(len(groups))), strict=False))
        yield {
            index: (Status(status), reduced.get(index))
            for index, status in enumerate(statuses[:count].tolist())
        }
