"""The public functions ``sweep``, ``plan_sweep`` and ``rebuild``."""

import dataclasses
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsel.errors import InputError, check_integer
from jaxsel.files import PathLike
from jaxsel.runtime.compilation_cache import use_compilation_cache
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.method_protocol import Replicate
from jaxsel.runtime.progress import create_progress_bar
from jaxsel.sweeps.fingerprint import Fingerprint
from jaxsel.sweeps.pools import open_pool
from jaxsel.sweeps.result import SweepResult
from jaxsel.sweeps.schedule import find_queues, run_queues
from jaxsel.sweeps.sizing import (
    Resources,
    choose_thread_count,
    get_local_resources,
)
from jaxsel.sweeps.store import Store
from jaxsel.sweeps.study import Study
from jaxsel.sweeps.study_file import read_study
from jaxsel.sweeps.verification import Verifier
from jaxsel.sweeps.worker import claim_backend

Where = Mapping[str, Any] | None


def sweep(
    study: Study | PathLike,
    *,
    out: PathLike,
    replicates: int | None = None,
    where: Where = None,
    scheduler: Any = None,
    batch_size: int | None = None,
    retry_failed: bool = False,
    progress: bool | None = None,
    dtype: Any = None,
    device: Any = None,
) -> SweepResult:
    """Run the fits of a study that are not yet in the directory ``out``, and summarize it.

    Parameters
    ----------
    study
        A ``Study``, or the path of a TOML file.
    replicates
        Overrides the study's number of replicates.
    where
        Run only these values of the grid or of ``method``, such as ``{"rho": [0.1, 0.6]}``.
    scheduler
        A Dask ``Client``, or a scheduler's address. By default, all local cores or devices.
    batch_size
        Replicates in one compiled call. By default 1 on a CPU. Free memory caps it.
    retry_failed
        Whether to run again the fits that are recorded as failed.
    progress, dtype, device
        As for ``fit_lmm``.

    Warns
    -----
    ConvergenceWarning
        If any fit failed or did not converge, or has no estimates for a metric that needs them.
    """
    study, store = _resolve_study(study, replicates), Store(Path(out).expanduser())
    study.filter_fits(where or {})
    fingerprints = study.compute_fingerprints()
    with use_compilation_cache(), open_pool(scheduler) as pool:
        resources = pool.get_resources(device, dtype)
        description = _describe_study(study, fingerprints, resources)
        find_pending = partial(
            find_queues,
            study,
            store,
            where=where or {},
            resources=resources,
            batch_size=batch_size,
            retry_failed=retry_failed,
        )
        # Once before anything is written, so that an oversized study is refused immediately.
        store.check_study(description)
        find_pending()
        with store.hold_lock():
            store.check_study(description)
            queues = find_pending()
            verifier = Verifier(study, fingerprints, store, pool, resources, device)
            scenarios = [case.scenario for queue in queues for case in queue.cases]
            store.begin_run(description, verifier.verify(scenarios))
            total = sum(queue.fit_count for queue in queues)
            with create_progress_bar(progress, total=total, unit="fit", smoothing=0.02) as bar:
                run_queues(study, queues, pool, resources, device, store, bar.update)
            result = SweepResult(store, study)
            result.write_outputs()
    result.warn_if_incomplete()
    return result


def plan_sweep(
    study: Study | PathLike,
    *,
    out: PathLike | None = None,
    replicates: int | None = None,
    where: Where = None,
    batch_size: int | None = None,
    retry_failed: bool = False,
    dtype: Any = None,
    device: Any = None,
) -> pd.DataFrame:
    """Return the fits that ``sweep`` would run on this machine, and their estimated memory.

    Nothing is computed or written. ``memory_gb`` is for all threads together, and NaN where the
    generator is your own.
    """
    study, resources = _resolve_study(study, replicates), get_local_resources(device, dtype)
    store = Store(Path(os.devnull if out is None else out).expanduser())
    if store.manifest:
        store.check_study(_describe_study(study, study.compute_fingerprints(), resources))
    queues = find_queues(
        study,
        store,
        where=where or {},
        resources=resources,
        batch_size=batch_size,
        retry_failed=retry_failed,
    )
    thread_count = choose_thread_count(resources, [queue.size for queue in queues])
    rows = [
        scenario.point
        | {
            "fits": len(queue.methods) * sum(case.scenario is scenario for case in queue.cases),
            "batch_size": queue.size.batch_size,
            "memory_gb": thread_count * (queue.size.batch_bytes or math.nan) / 2**30,
        }
        for scenario in study.scenarios
        for queue in queues
        if any(case.scenario is scenario for case in queue.cases)
    ]
    return pd.DataFrame(rows, columns=[*study.axes, "fits", "batch_size", "memory_gb"])


def rebuild(
    study: Study | PathLike,
    *,
    replicate: int,
    where: Where = None,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    """Rerun one fit of a study, from the same data and seed, and return it in full.

    ``where`` must leave one scenario and one method. Replicates count from 0.
    """
    study = _resolve_study(study, None)
    check_integer("replicate", replicate, 0)
    scenarios, methods = study.filter_fits(where or {})
    if len(scenarios) * len(methods) != 1:
        raise InputError(
            f"where={where!r} matches {len(scenarios)} scenario(s) and {len(methods)} method(s). "
            f"Give it one value for each of {', '.join([*study.axes, 'method'])}."
        )
    (scenario,), (method,) = scenarios, methods
    with claim_backend(device, dtype) as backend:
        data = Replicate(scenario.simulator, study.derive_data_key(scenario, replicate), backend)
        seed = study.derive_method_seed(scenario, replicate, method)
        return Executor(backend, batch_size=1).run_fit(
            study.resolved_methods[method].fit(data, seed)
        )


def _resolve_study(study: Study | PathLike, replicates: int | None) -> Study:
    if isinstance(study, str | os.PathLike):
        study = read_study(study)
    if not isinstance(study, Study):
        raise InputError(f"study must be a jaxsel.Study or the path of a TOML file, not {study!r}.")
    if replicates is None:
        return study
    # The original grid and metrics may be exhausted iterators.
    return dataclasses.replace(
        study, replicates=replicates, grid=study.axes, metrics=study.resolved_metrics
    )


def _describe_study(
    study: Study, fingerprints: dict[str, Fingerprint | None], resources: Resources
) -> dict[str, Any]:
    digests = {label: code and code.digest for label, code in fingerprints.items()}
    return study.describe() | {"dtype": resources.dtype, "code": digests}
