"""Running a task within its share of the devices and memory, on a thread or a Dask worker."""

import gc
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jaxsel.data.design import MARKER_COPIES
from jaxsel.errors import is_out_of_memory
from jaxsel.limits import count_cores
from jaxsel.memory import USABLE_FRACTION, get_free_bytes
from jaxsel.runtime.backend import Backend, find_devices
from jaxsel.runtime.executor import FIT_ERRORS, Executor
from jaxsel.sweeps.batch_rows import RowCollector, compute_batch
from jaxsel.sweeps.sizing import OVERLAPPING_BATCHES
from jaxsel.sweeps.task import Row, Task, TaskResult


class PoolLink(NamedTuple):
    """A task's connection to its pool.

    Tasks end at their next chunk once ``stop_event`` is set. On an accelerator, whose batches are
    long, ``report_row`` gets each fit as it ends, with the devices used so far.
    """

    stop_event: threading.Event
    report_row: Callable[[Row, list[dict[str, Any]]], None] = lambda row, workers: None


pool_link: ContextVar[PoolLink] = ContextVar("pool_link")
_tasks_by_device: Counter[Any] = Counter()
_tasks_lock = threading.Lock()


class MemoryBudget:
    """Delays a task while the process's other tasks have reserved the memory that it needs.

    Dask starts one task per thread, whatever the worker's memory limit.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._reserved_bytes, self._capacity = 0, 0.0

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Wait until ``byte_count`` fits or no other task has a reservation."""
        with self._condition:
            self._condition.wait_for(
                lambda: (
                    not self._reserved_bytes or self._reserved_bytes + byte_count <= self._capacity
                )
            )
            if byte_count and not self._reserved_bytes:
                self._capacity = USABLE_FRACTION * get_free_bytes()
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()


_memory_budget = MemoryBudget()


@contextmanager
def claim_backend(device: Any, dtype: Any) -> Iterator[Backend]:
    """Yield a backend on this process's least busy device. On a CPU it has one thread."""
    devices = find_devices(device)
    with _tasks_lock:
        claimed_device = min(devices, key=_tasks_by_device.__getitem__)
        _tasks_by_device[claimed_device] += 1
    try:
        backend = Backend.choose(claimed_device, dtype, threads=1)
        if backend.is_accelerator:
            threads = max(1, count_cores() // len(devices) // OVERLAPPING_BATCHES)
            cpu_fallback = Backend.choose("cpu", dtype, threads) if device is None else None
            backend = replace(backend, threads=threads, cpu_fallback=cpu_fallback)
        yield backend
    finally:
        with _tasks_lock:
            _tasks_by_device[claimed_device] -= 1


def run_task(task: Task) -> TaskResult:
    """Compute a task. A fit that raises becomes a row with the status ``failed``."""
    pending, batch_size, used_devices = list(task.cases), task.batch_size, set[jax.Device]()
    link = pool_link.get(PoolLink(threading.Event()))
    process = {"host": socket.gethostname(), "pid": os.getpid()}

    def describe_workers() -> list[dict[str, Any]]:
        devices = list(used_devices) or [backend.host.device]
        return [process | {"device": str(x), "kind": x.device_kind} for x in devices]

    def report_row(row: Row) -> None:
        if backend.is_accelerator:
            link.report_row(row, describe_workers())

    collector = RowCollector(report_row)
    with (
        _memory_budget.reserve(task.required_bytes),
        claim_backend(task.device, task.dtype) as backend,
    ):
        start_time, has_run_out_of_memory = time.perf_counter(), False
        if batch_size > 1 and not task.required_bytes:
            batch_size = min(batch_size, _count_tables_that_fit(task, backend))
        while pending:
            batch = replace(task, cases=pending[:batch_size], batch_size=batch_size)
            if has_run_out_of_memory:
                # The exception's traceback is in a cycle, and holds the failed batch's arrays.
                gc.collect()
            try:
                executor = Executor(backend, batch_size, link.stop_event, used_devices=used_devices)
                compute_batch(batch, executor, collector)
                del pending[:batch_size]
            except Exception as error:
                if batch_size == 1 or not is_out_of_memory(error):
                    raise
                batch_size, has_run_out_of_memory = batch_size // 2, True
    rows, seconds = list(collector.rows.values()), time.perf_counter() - start_time
    return TaskResult(rows, batch_size, seconds, describe_workers(), collector.batch_errors)


def _count_tables_that_fit(task: Task, backend: Backend) -> int:
    """Measure one table of a user's generator, whose size no parameter reveals."""
    try:
        table = task.create_replicate(task.cases[0], backend).get_dataset().table
    except FIT_ERRORS:
        # Each replicate records the error itself.
        return task.batch_size
    free_bytes = USABLE_FRACTION * get_free_bytes() / OVERLAPPING_BATCHES
    return max(1, int(free_bytes / (MARKER_COPIES * 8 * max(table.size, 1))))
