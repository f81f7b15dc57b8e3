"""Where tasks run: on this machine's threads, or on a Dask cluster."""

import abc
import asyncio
import math
import os
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from jaxsel.errors import InputError
from jaxsel.runtime.backend import limit_blas_threads
from jaxsel.sweeps.sizing import (
    BatchSizeEstimate,
    Resources,
    choose_thread_count,
    get_local_resources,
)
from jaxsel.sweeps.task import Row
from jaxsel.sweeps.worker import PoolLink, pool_link

Item = TypeVar("Item")
Result = TypeVar("Result")

# The interval between checks for workers that have joined or died.
POLL_SECONDS = 1.0
NO_WORKER_WARNING_SECONDS = 300.0
# One death may have another cause, such as a job's time limit.
ISOLATED_ATTEMPTS = 2
WORKER_DIED_MESSAGE = (
    "The Dask worker's process ended during this fit. Its log has the cause; the usual one is "
    "exceeding the memory limit."
)
DISCONNECTED_MESSAGE = (
    "The Dask cluster cancelled a task or disconnected. Finished batches are saved; run the sweep "
    "again to resume."
)


class WorkerDiedError(Exception):
    """The process that was assigned a task ended before returning its result."""


class AbstractPool(abc.ABC):
    """Runs functions on workers. Only the process that holds the pool writes results."""

    @abc.abstractmethod
    def get_resources(self, device: Any, dtype: Any) -> Resources:
        """Describe one of the processes that will compute."""

    @abc.abstractmethod
    def count_slots(self, resources: Resources, sizes: Sequence[BatchSizeEstimate]) -> int:
        """Return how many tasks may be submitted and unfinished now."""

    @abc.abstractmethod
    def submit(self, function: Callable[[Item], Result], item: Item) -> "Future[Result]":
        """Start ``function(item)`` on a worker."""

    def wait_for_any(self, futures: Collection[Future]) -> set[Future]:
        """Return the futures that are done, as soon as there is one or after ``POLL_SECONDS``."""
        return wait(futures, POLL_SECONDS, FIRST_COMPLETED).done

    def pop_early_rows(self) -> list[tuple[Row, list]]:
        """Return the rows that tasks reported ahead of their results, each with its devices."""
        return []

    def run_isolated(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple["Future[Result]", Item]]:
        """Call ``function`` on each item with no other task in its process; yield each future."""
        return ((self.submit(function, item), item) for item in items)

    def run_all(
        self, function: Callable[[Item], Result], items: Sequence[Item], resources: Resources
    ) -> list["Future[Result]"]:
        """Return the finished future of each item. A call that fails is repeated in isolation."""
        futures: list[Future[Result]] = []
        running: set[Future[Result]] = set()
        while running or len(futures) < len(items):
            free_slot_count = max(0, self.count_slots(resources, []) - len(running))
            for item in items[len(futures) : len(futures) + free_slot_count]:
                futures.append(self.submit(function, item))
                running.add(futures[-1])
            running -= self.wait_for_any(running)
        failed_items = [item for item, x in zip(items, futures, strict=True) if x.exception()]
        retries = {id(item): future for future, item in self.run_isolated(function, failed_items)}
        return [retries.get(id(item), future) for item, future in zip(items, futures, strict=True)]


class LocalPool(AbstractPool):
    """One thread per core or device. Closing ``exit_stack`` cancels the unfinished tasks."""

    def __init__(self, exit_stack: ExitStack) -> None:
        stop_event, self._early_rows = threading.Event(), deque[tuple[Row, list]]()
        # Threads start only as tasks need them, so `count_slots` sets their number.
        self._threads = ThreadPoolExecutor(
            max_workers=4096,
            thread_name_prefix="jaxsel",
            initializer=pool_link.set,
            initargs=(PoolLink(stop_event, lambda *report: self._early_rows.append(report)),),
        )
        exit_stack.enter_context(limit_blas_threads())
        exit_stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
        exit_stack.callback(stop_event.set)

    def get_resources(self, device: Any, dtype: Any) -> Resources:
        return get_local_resources(device, dtype)

    def count_slots(self, resources: Resources, sizes: Sequence[BatchSizeEstimate]) -> int:
        return choose_thread_count(resources, sizes)

    def submit(self, function: Callable[[Item], Result], item: Item) -> "Future[Result]":
        return self._threads.submit(function, item)

    def pop_early_rows(self) -> list[tuple[Row, list]]:
        return [self._early_rows.popleft() for _ in range(len(self._early_rows))]


class DaskPool(AbstractPool):
    """A cluster, which reruns the tasks of a worker that dies. Workers may join at any time."""

    def __init__(self, client: Any, exit_stack: ExitStack) -> None:
        exit_stack.callback(self._cancel_tasks)
        self._client = client
        self._dask_futures: dict[Future, Any] = {}
        self._worker_seen_at = time.monotonic()
        self._exit_stack = exit_stack
        self._early_rows: Any = None

    def get_resources(self, device: Any, dtype: Any) -> Resources:
        from distributed import Queue

        resources = self._call_on_any_worker(get_local_resources, device, dtype)
        if resources.is_accelerator:
            self._early_rows = Queue(client=self._client)
            self._exit_stack.callback(self._early_rows.close)
        return resources

    def pop_early_rows(self) -> list[tuple[Row, list]]:
        if self._early_rows is None:
            return []
        return list(map(pickle.loads, self._early_rows.get(batch=True)))

    def count_slots(self, resources: Resources, sizes: Sequence[BatchSizeEstimate]) -> int:
        # Twice the threads, so that no worker waits for a round trip.
        return 2 * max(1, sum(self._get_thread_counts().values()))

    def wait_for_any(self, futures: Collection[Future]) -> set[Future]:
        finished = super().wait_for_any(futures)
        for future in finished:
            del self._dask_futures[future]
            if future.cancelled() or isinstance(future.exception(), CancelledError):
                raise InputError(DISCONNECTED_MESSAGE)
        return finished

    def run_isolated(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple["Future[Result]", Item]]:
        pending = deque((item, 1) for item in items)
        running: dict[str, tuple[Future, tuple[Item, int] | None]] = {}
        # A cluster may close a worker as it starts, which must not count against an item.
        started_addresses: set[str] = set()
        while pending or running:
            addresses = self._get_thread_counts().keys()
            for address in list(addresses - running.keys())[: len(pending)]:
                if address in started_addresses:
                    entry = pending.popleft()
                    running[address] = self.submit(function, entry[0], workers=[address]), entry
                else:
                    running[address] = self.submit(_import_package, workers=[address]), None
            if not running:
                # Unlike polling, a task makes an adaptive cluster start a worker, which may die.
                with suppress(WorkerDiedError):
                    self._call_on_any_worker(os.getpid)
            finished = self.wait_for_any([future for future, _ in running.values()])
            for address, (future, running_entry) in list(running.items()):
                if future not in finished:
                    if address in addresses:
                        continue
                    # Dask would keep the task waiting for a worker with that address.
                    self._dask_futures.pop(future).cancel()
                    future = Future()
                    future.set_exception(WorkerDiedError(WORKER_DIED_MESSAGE))
                del running[address]
                if running_entry is None:
                    started_addresses.add(address)
                    continue
                item, attempt = running_entry
                if isinstance(future.exception(), WorkerDiedError) and attempt < ISOLATED_ATTEMPTS:
                    pending.append((item, attempt + 1))
                else:
                    yield future, item

    def _cancel_tasks(self) -> None:
        if self._dask_futures and self._client.status == "running":
            self._client.cancel(list(self._dask_futures.values()))

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Future:
        # Client.get_executor's futures never finish if a task fails after its result was lost.
        from distributed import KilledWorker

        if self._early_rows is not None:
            function = partial(_call_with_link, self._early_rows, function)
        dask_future = self._client.submit(function, *arguments, pure=False, **options)

        async def get_result() -> Any:
            try:
                return await dask_future
            except KilledWorker as error:
                raise WorkerDiedError(WORKER_DIED_MESSAGE) from error

        future = asyncio.run_coroutine_threadsafe(get_result(), self._client.loop.asyncio_loop)
        self._dask_futures[future] = dask_future
        return future

    def _call_on_any_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        future = self.submit(function, *arguments)
        while not self.wait_for_any([future]):
            self._get_thread_counts()
        return future.result()

    def _replace_lost_workers(self) -> None:
        """Restart a ``LocalCluster``'s workers that it closed for good, or a sweep would hang.

        It does so if a worker is absent 15 seconds after a death, as during a later restart. Other
        clusters are left alone, since a new worker there may be a new batch job.
        """
        from distributed import LocalCluster

        cluster = self._client.cluster
        if isinstance(cluster, LocalCluster) and len(cluster.workers) < len(cluster.worker_spec):
            cluster.scale(len(cluster.worker_spec))

    def _get_thread_counts(self) -> dict[str, int]:
        """Return each worker's thread count by address, and warn after a long time without any."""
        if self._client.status != "running":
            raise InputError(DISCONNECTED_MESSAGE)
        try:
            thread_counts = self._client.nthreads()
        except OSError as error:
            raise InputError(DISCONNECTED_MESSAGE) from error
        self._replace_lost_workers()
        if thread_counts:
            self._worker_seen_at = time.monotonic()
        elif time.monotonic() - self._worker_seen_at > NO_WORKER_WARNING_SECONDS:
            self._worker_seen_at = math.inf
            warnings.warn(
                f"The Dask cluster has had no worker for {NO_WORKER_WARNING_SECONDS:g} seconds. "
                "The sweep continues when one joins. Finished batches are saved.",
                RuntimeWarning,
                stacklevel=1,
            )
        return thread_counts


@contextmanager
def open_pool(scheduler: Any) -> Iterator[AbstractPool]:
    """Yield the pool for None, a Dask ``Client``, or a scheduler's address."""
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            scheduler = stack.enter_context(_connect(scheduler))
        if scheduler is not None and not hasattr(scheduler, "get_executor"):
            raise InputError(f"scheduler must be a Dask Client or an address, not {scheduler!r}.")
        yield LocalPool(stack) if scheduler is None else DaskPool(scheduler, stack)


def _call_with_link(queue: Any, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call ``function`` on a Dask worker, which puts the rows that it reports in ``queue``."""
    # A queue transmits only msgpack's types, and a row may hold NumPy's.
    link = PoolLink(threading.Event(), lambda *report: queue.put(pickle.dumps(report)))
    token = pool_link.set(link)
    try:
        return function(*arguments)
    finally:
        pool_link.reset(token)


def _import_package() -> None:
    """A worker that unpickles this function imports the package, which completes its start."""


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask. Install jaxsel with its `dask` extra.") from error
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {error}. Check the address, and that it runs."
        ) from error
