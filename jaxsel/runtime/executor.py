"""Running fits in batches.

A fit is a coroutine: it yields a ``Request`` whenever it needs a sampler or a solver, and is sent
the solutions. The executor advances many fits together and merges their requests, so a method is
written for one data set and still batched over replicates. A single fit is a batch of one.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, Solution
from jaxsel.runtime.backend import Backend, ParallelMap
from jaxsel.runtime.batch_plan import BatchLimits, BatchPlan, plan_batch
from jaxsel.runtime.callback import SamplingCallback
from jaxsel_kernels.status import Status

Result = TypeVar("Result")

# A user's function may call sys.exit, which must not end the sweep or a Dask worker.
FIT_ERRORS = (Exception, SystemExit)


class Request(NamedTuple):
    """Problems of one shape for one algorithm.

    ``create_callback`` returns the callback of a batch, given the index of its first item.
    ``reduce_solution`` is applied to each solution and its item at once, which bounds memory.
    """

    algorithm: AbstractAlgorithm
    items: Sequence[Any]
    create_callback: Callable[[int], SamplingCallback] = lambda index: SamplingCallback()
    reduce_solution: Callable[[Solution, Any], Any] = lambda solution, item: solution


FitCoroutine: TypeAlias = Generator[Request, list[Any], Result]


class Cancelled(BaseException):
    """Unwinds a thread whose result is no longer needed. It is not a failure of the fit."""


class _Entry(NamedTuple):
    """One item of a request, and the index of that request in its batch."""

    request_index: int
    request: Request
    item_index: int


@dataclass
class Executor:
    """Runs fits together until ``stop_event`` is set. ``BatchLimits`` documents two of its fields.

    ``used_devices`` records where the batches ran, which is the CPU for a small workload.
    """

    backend: Backend
    batch_size: int | None = None
    stop_event: threading.Event = field(default_factory=threading.Event)
    cache: dict[Hashable, Any] = field(default_factory=dict)
    used_devices: set[jax.Device] = field(default_factory=set)
    is_checkpointed: bool = False

    def run_fit(self, fit: FitCoroutine[Result]) -> Result:
        """Return the result of one fit, or raise its exception."""
        (result,) = self.run_fits([fit])
        if isinstance(result, BaseException):
            raise result
        return result

    def run_fits(self, fits: Sequence[FitCoroutine[Result]]) -> list[Result | BaseException]:
        """Return what ``iterate_fits`` yields, in the order of ``fits``."""
        results = dict(self.iterate_fits(fits))
        return [results[index] for index in range(len(fits))]

    def iterate_fits(
        self, fits: Sequence[FitCoroutine[Result]]
    ) -> Iterator[tuple[int, Result | BaseException]]:
        """As each fit ends, yield its index and its result, or the exception of its own code.

        An exception from an algorithm belongs to a whole batch, so it propagates.
        """
        replies: Iterable[tuple[int, Any]] = [(index, None) for index in range(len(fits))]
        while True:
            requests = {}
            for index, reply in replies:
                _check_cancellation(self.stop_event)
                try:
                    requests[index] = fits[index].send(reply)
                except StopIteration as end:
                    yield index, end.value
                except FIT_ERRORS as error:
                    yield index, error
            if not requests:
                return
            replies = self._solve_requests(dict(sorted(requests.items())))

    def run_batch(self, requests: Sequence[Request]) -> list[list[Any]]:
        """Return what ``iterate_batch`` yields, in the order of ``requests``."""
        solutions = dict(self.iterate_batch(requests))
        return [solutions[index] for index in range(len(requests))]

    def iterate_batch(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Any]]]:
        """Solve requests with equal algorithms and shapes; yield each one's index and solutions.

        Every sampler and solver runs through here, and nothing else plans a batch or a fallback.
        """
        entries = [
            _Entry(request_index, request, item_index)
            for request_index, request in enumerate(requests)
            for item_index in range(len(request.items))
        ]
        plan = plan_batch(
            requests[0].algorithm,
            [item for request in requests for item in request.items],
            len(requests),
            self.backend,
            BatchLimits(self.batch_size, self.is_checkpointed),
        )
        self.used_devices.add(plan.backend.device)
        parts = [entries[start : start + plan.size] for start in range(0, len(entries), plan.size)]
        solutions: dict[int, dict[int, Any]] = defaultdict(dict)
        for (index, request, item_index), solution in self._solve_parts(plan, parts):
            solutions[index][item_index] = solution
            if len(solutions[index]) == len(request.items):
                yield index, [value for _, value in sorted(solutions.pop(index).items())]

    def _solve_requests(self, requests: dict[int, Request]) -> Iterator[tuple[int, list[Any]]]:
        for keys in _group_requests(requests):
            for index, solutions in self.iterate_batch([requests.pop(key) for key in keys]):
                yield keys[index], solutions

    def _solve_parts(
        self, plan: BatchPlan, parts: list[list[_Entry]]
    ) -> Iterable[tuple[_Entry, Any]]:
        has_ended = threading.Event()
        solvers = [self._solve_part(plan, part, has_ended) for part in parts]
        if plan.concurrency == 1:
            return chain.from_iterable(solvers)
        try:
            with replace(plan.backend, threads=plan.concurrency).start_threads() as parallel_map:
                return chain.from_iterable(parallel_map(list, solvers))
        finally:
            # After an error or Ctrl-C, this stops the other threads at their next chunk.
            has_ended.set()

    def _solve_part(
        self, plan: BatchPlan, entries: list[_Entry], has_ended: threading.Event
    ) -> Iterator[tuple[_Entry, Any]]:
        """Run one batch, padded to the plan's size, through the algorithm and its fallbacks."""
        algorithm: Any = plan.algorithm
        backend, items = plan.backend, [x.request.items[x.item_index] for x in entries]
        items += [items[-1]] * (plan.size - len(items))
        callback = entries[0].request.create_callback(entries[0].item_index)
        is_pending = np.arange(plan.size) < len(entries)

        def run_attempt(parallel_map: ParallelMap) -> Iterator[list[tuple[_Entry, Any]]]:
            batch = Batch(items, is_pending.copy(), backend, parallel_map, callback, self.cache)
            is_skipped = not callback.begin_attempt() and fallback is not None
            for finished in () if is_skipped else algorithm.run_chunks(batch):
                _check_cancellation(self.stop_event, has_ended)
                solved = []
                for index, (status, value) in finished.items():
                    if status != Status.NEEDS_FALLBACK or fallback is None:
                        entry, is_pending[index] = entries[index], False
                        solution = Solution(status, value, algorithm, backend.dtype)
                        solved.append(
                            (entry, entry.request.reduce_solution(solution, items[index]))
                        )
                yield solved

        with backend.start_threads() as parallel_map:
            while is_pending.any():
                fallback, chunks = algorithm.get_fallback(), run_attempt(parallel_map)
                # The backend's settings must not apply to the caller's code, between chunks.
                while (solved := backend.call_with_settings(next, chunks, None)) is not None:
                    yield from solved
                algorithm = fallback


def _check_cancellation(*events: threading.Event) -> None:
    if any(event.is_set() for event in events):
        raise Cancelled


def _group_requests(requests: dict[int, Request]) -> list[list[int]]:
    """Return the keys of the requests that can share a batch."""
    if len(requests) == 1:
        return [list(requests)]
    groups: list[tuple[Hashable, AbstractAlgorithm, list[int]]] = []
    for index, (algorithm, items, *_) in requests.items():
        batch_key = algorithm.get_batch_key(items[0])
        for group_key, group_algorithm, indices in groups:
            if batch_key == group_key and (
                algorithm is group_algorithm or eqx.tree_equal(algorithm, group_algorithm)
            ):
                indices.append(index)
                break
        else:
            groups.append((batch_key, algorithm, [index]))
    return [indices for *_, indices in groups]
