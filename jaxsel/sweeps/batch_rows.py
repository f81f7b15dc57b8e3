"""Fitting and scoring one batch of a sweep's data sets."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from jaxsel.errors import is_out_of_memory
from jaxsel.runtime.executor import FIT_ERRORS, Executor
from jaxsel.runtime.method_protocol import FitStatus, Replicate, ReplicateResult
from jaxsel.sweeps.method_groups import plan_threads
from jaxsel.sweeps.metrics import METRICS, Trial
from jaxsel.sweeps.set_metrics import choose_estimator
from jaxsel.sweeps.study import Study
from jaxsel.sweeps.task import Case, Row, Task, describe_error, describe_failure, get_fit_key


class Fit(NamedTuple):
    """A method's name, and the data set that it is applied to."""

    case: Case
    replicate: Replicate
    method: str


@dataclass
class RowCollector:
    """A task's finished rows by fit, each passed to ``on_row``, and its ``batch_errors``."""

    on_row: Callable[[Row], None]
    rows: dict[tuple, Row] = field(default_factory=dict)
    batch_errors: dict[str, str] = field(default_factory=dict)

    def add_row(self, row: Row) -> None:
        """Record a fit that has ended."""
        self.rows[get_fit_key(row)] = row
        self.on_row(row)

    def filter_pending(self, fits: Sequence[Fit]) -> list[Fit]:
        """Return the fits that have no row yet."""
        return [x for x in fits if get_fit_key(x.case.create_row(x.method)) not in self.rows]


def compute_batch(task: Task, executor: Executor, collector: RowCollector) -> None:
    """Compute the task's pending fits as one batch. Running out of memory propagates."""
    data_sets = [(case, task.create_replicate(case, executor.backend)) for case in task.cases]

    def run_groups(groups: list[list[str]], executor: Executor) -> None:
        for names in groups:
            fits = [Fit(case, replicate, name) for case, replicate in data_sets for name in names]
            _compute_group(task, collector.filter_pending(fits), executor, collector)

    threads = plan_threads(task.study, task.methods, executor.backend.is_accelerator)
    if len(threads) == 1:
        return run_groups(threads[0], executor)
    with ThreadPoolExecutor(len(threads)) as pool:
        list(pool.map(run_groups, threads, [replace(executor, cache={}) for _ in threads]))


def _compute_group(
    task: Task, fits: list[Fit], executor: Executor, collector: RowCollector
) -> None:
    """Compute fits together. If that raises, only a fit that also raises alone has failed."""
    try:
        return _run_fits(task.study, fits, executor, collector.add_row)
    except Exception as error:
        if executor.batch_size == 1 == len(fits):
            return collector.add_row(
                fits[0].case.create_row(fits[0].method) | describe_failure(error)
            )
        if is_out_of_memory(error) and task.batch_size > 1:
            raise
        message = describe_error(error)
    singles = RowCollector(lambda row: None)
    for fit in collector.filter_pending(fits):
        _compute_group(task, [fit], replace(executor, batch_size=1), singles)
    is_batch_error = all(row["message"] != message for row in singles.rows.values())
    for row in singles.rows.values():
        if is_batch_error:
            collector.batch_errors[row["method"]] = message
            row["message"] = row["message"] or f"Refitted alone after {message}"
        collector.add_row(row)


def _run_fits(
    study: Study, fits: list[Fit], executor: Executor, add_row: Callable[[Row], None]
) -> None:
    start_time = time.perf_counter()
    coroutines = [
        choose_estimator(study.resolved_methods[name], study.resolved_metrics)(
            replicate,
            study.derive_method_seed(case.scenario, case.replicate, name),
            study.keep_draws,
        )
        for case, replicate, name in fits
    ]
    for index, result in executor.iterate_fits(coroutines):
        fit, seconds = fits[index], (time.perf_counter() - start_time) / len(fits)
        if not isinstance(result, BaseException):
            row = {"seconds": seconds} | _score_result(study, fit, result)
        elif (executor.batch_size != 1 or len(fits) > 1) and is_out_of_memory(result):
            raise result
        else:
            row = describe_failure(result)
        add_row(fit.case.create_row(fit.method) | row)


def _score_result(study: Study, fit: Fit, result: ReplicateResult) -> Row:
    status = FitStatus.CONVERGED if result.converged else FitStatus.UNCONVERGED
    details = {name: float(value) for name, value in result.details.items()}
    row: Row = {"status": status.value, "message": result.message, "details": details}
    if result.summary is None:
        return row
    try:
        truth, values = fit.replicate.get_truth(), fit.case.scenario.values
        trial = Trial(result.summary, truth, values, fit.replicate.get_dataset)
        computed = {id(METRICS[name]): value for name, value in result.metrics.items()}
        scores = {
            name: float(computed[id(metric)] if id(metric) in computed else metric(trial))
            for name, metric in study.resolved_metrics.items()
        }
    except FIT_ERRORS as error:
        return row | describe_failure(error)
    if result.draws is not None:
        row["draws"] = {name: list(np.asarray(x, float)) for name, x in result.draws.items()}
    return row | scores | {"selected": list(map(str, compress(trial.markers, trial.is_selected)))}
