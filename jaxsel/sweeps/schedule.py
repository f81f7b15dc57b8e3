"""Dividing the pending fits into tasks, and submitting them to a pool."""

import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from jaxsel.errors import check_integer
from jaxsel.runtime.method_protocol import FitStatus
from jaxsel.sweeps.pools import AbstractPool, WorkerDiedError
from jaxsel.sweeps.sizing import BatchSizeEstimate, Resources, choose_batch_size
from jaxsel.sweeps.store import KEY_COLUMNS, Store
from jaxsel.sweeps.study import Study
from jaxsel.sweeps.task import Case, Row, Task, TaskResult, get_fit_key
from jaxsel.sweeps.worker import run_task

# Fast fits are grouped until a task lasts about this long, which bounds both the number of
# files and the work that is lost if the process is killed.
TASK_SECONDS = 3.0


@dataclass
class Queue:
    """Data sets that can share a batch, and lack the same methods."""

    methods: tuple[str, ...]
    cases: deque[Case]
    size: BatchSizeEstimate
    batches_per_task: int = 1

    @property
    def fit_count(self) -> int:
        """Number of pending fits."""
        return len(self.cases) * len(self.methods)

    def resize_tasks(self, result: TaskResult, replicate_count: int) -> None:
        """Set the size of later tasks from the batch size and duration of a finished one."""
        self.size = self.size._replace(batch_size=min(self.size.batch_size, result.batch_size))
        batch_seconds = result.seconds * result.batch_size / replicate_count
        batch_count = int(TASK_SECONDS / max(batch_seconds, 1e-6))
        self.batches_per_task = max(1, min(batch_count, 4 * self.batches_per_task))


def find_queues(
    study: Study,
    store: Store,
    *,
    where: Mapping[str, Any],
    resources: Resources,
    batch_size: int | None,
    retry_failed: bool,
) -> list[Queue]:
    """Return the fits that match ``where`` and are not in the store."""
    if batch_size is not None:
        check_integer("batch_size", batch_size, 1)
    scenarios, methods = study.filter_fits(where)
    rows = store.read_rows(columns=[])
    if retry_failed:
        rows = rows[rows["status"] != FitStatus.FAILED]
    stored_fits = set(rows[KEY_COLUMNS].itertuples(index=False, name=None))
    # An accelerator batches the scenarios whose data have one shape.
    shapes: dict[str, Hashable] = {
        x.name: (resources.is_accelerator and x.simulator.table_shape) or x.name for x in scenarios
    }
    pending: dict[tuple[Hashable, tuple[str, ...]], deque[Case]] = defaultdict(deque)
    for replicate in range(study.replicates):
        for scenario in scenarios:
            name = scenario.name
            if missing := tuple(m for m in methods if (name, replicate, m) not in stored_fits):
                pending[shapes[name], missing].append(Case(scenario, replicate))
    queues, scenario_counts = [], Counter(shapes.values())
    for (shape, missing), cases in pending.items():
        sizes = [
            choose_batch_size(study, x, missing, resources, batch_size, scenario_counts[shape])
            for x in {case.scenario.name: case.scenario for case in cases}.values()
        ]
        queues.append(Queue(missing, cases, max(sizes, key=lambda x: x.bytes_per_replicate)))
    return queues


def run_queues(
    study: Study,
    queues: Sequence[Queue],
    pool: AbstractPool,
    resources: Resources,
    device: Any,
    store: Store,
    report_progress: Callable[[int], Any],
) -> None:
    """Compute and store every fit.

    The next task comes from the queue with the largest fraction of fits remaining. Interleaving
    keeps the remaining-time estimate unbiased, and an interrupted sweep has results for every
    scenario.
    """
    totals = [queue.fit_count for queue in queues]
    sizes = [queue.size for queue in queues]
    running: dict[Future[TaskResult], tuple[Queue, Task]] = {}
    interrupted_fits: list[Task] = []
    reported_methods: set[str] = set()

    # The fits that this run has stored, since a task's result repeats its early rows.
    stored_fits: set[Hashable] = set()

    def store_rows(rows: Sequence[Row], workers: list[dict[str, Any]]) -> None:
        if rows := [row for row in rows if get_fit_key(row) not in stored_fits]:
            store.write_batch(rows, workers)
            stored_fits.update(map(get_fit_key, rows))
            report_progress(len(rows))

    def store_result(future: "Future[TaskResult]", task: Task) -> None:
        if isinstance(error := future.exception(), Exception):
            store_rows(task.create_failed_rows(error), [])
        else:
            store_rows(future.result().rows, future.result().workers)
            _warn_of_batch_errors(future.result(), reported_methods)

    # These are the verifier's refits.
    pool.pop_early_rows()
    while running or any(queue.fit_count for queue in queues):
        for _ in range(pool.count_slots(resources, sizes) - len(running)):
            queue = max(zip(queues, totals, strict=True), key=lambda q: q[0].fit_count / q[1])[0]
            batch_size = queue.size.batch_size
            if count := min(batch_size * queue.batches_per_task, len(queue.cases)):
                task = Task(
                    study,
                    [queue.cases.popleft() for _ in range(count)],
                    queue.methods,
                    device=device,
                    dtype=resources.dtype,
                    batch_size=batch_size,
                    required_bytes=queue.size.batch_bytes,
                )
                running[pool.submit(run_task, task)] = queue, task
        finished = pool.wait_for_any(running)
        reports = pool.pop_early_rows()
        store_rows([row for row, _ in reports], [x for _, workers in reports for x in workers])
        for future in finished:
            queue, task = running.pop(future)
            if isinstance(future.exception(), WorkerDiedError):
                # The cause may be any fit of this task, or of another task on the same worker.
                interrupted_fits += task.split_into_fits()
                continue
            store_result(future, task)
            if not future.exception():
                queue.resize_tasks(future.result(), len(task.cases))
    for future, task in pool.run_isolated(run_task, interrupted_fits):
        store_result(future, task)


def _warn_of_batch_errors(result: TaskResult, reported_methods: set[str]) -> None:
    for method in sorted(result.batch_errors.keys() - reported_methods):
        reported_methods.add(method)
        warnings.warn(
            f"Method {method!r} raised {result.batch_errors[method]!r} on a batch of replicates, "
            "but not on any of them alone. They were refitted one at a time, which is slower. "
            "Use batch_size=1 to skip the failing batches.",
            RuntimeWarning,
            stacklevel=5,
        )
