"""A fit that raises, exits or kills its worker fails alone, and a sweep never waits for it."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import psutil
import pytest
from distributed import get_worker

import jaxsel
from jaxsel.runtime.executor import Cancelled
from jaxsel.sweeps import pools, worker
from jaxsel.sweeps.task import Case, Task
from tests.support import studies
from tests.support.dask_cluster import start_client

pytestmark = pytest.mark.timeout(300)


def disconnect_worker():
    """To the scheduler this is a crash, and it needs no separate process."""
    dask_worker = get_worker()
    dask_worker.loop.add_callback(dask_worker.batched_stream.abort)
    time.sleep(0.2)


def create_study(crash):
    """Return a study of 8 fits, of which only method "crash" on replicate 2 calls ``crash``."""
    study = studies.create_linear_study(grid={"n": [20]}, replicates=4)
    (scenario,) = study.scenarios
    trigger = (
        scenario.simulator.dataset(study.derive_data_key(scenario, 2), None).table["y"].iloc[0]
    )

    def select_markers(dataset, rng):
        if dataset.table["y"].iloc[0] == trigger:
            crash()
        return ["a"]

    methods = {"crash": select_markers, "ols": studies.least_squares}
    return studies.create_linear_study(grid={"n": [20]}, methods=methods, replicates=4)


def assert_fails_alone(crash, message, directory, **options):
    with pytest.warns(jaxsel.ConvergenceWarning, match=f"^1 fit.s. failed.*{message}"):
        rows = jaxsel.sweep(create_study(crash), out=directory, **options).replicates()
    failed = rows.loc[rows["status"] != "converged", ["method", "replicate"]]
    assert len(rows) == 8 and failed.values.tolist() == [["crash", 2]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fit_that_calls_exit_fails_alone(tmp_path):
    assert_fails_alone(lambda: sys.exit(3), "SystemExit: 3", tmp_path, batch_size=4)


def test_a_fit_that_disconnects_its_worker_fails_alone(tmp_path):
    with start_client(n_workers=4) as client:
        options = {"scheduler": client, "batch_size": 4}
        assert_fails_alone(disconnect_worker, "WorkerDiedError", tmp_path, **options)


@pytest.mark.validation
def test_a_fit_that_kills_its_process_fails_alone(tmp_path):
    with start_client(allowed_failures=3, processes=True) as client:
        assert_fails_alone(lambda: os._exit(137), "WorkerDiedError", tmp_path, scheduler=client)


@pytest.mark.validation
def test_a_sweep_ends_after_a_local_cluster_closes_its_dead_worker(tmp_path):
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"}),
        start_client(processes=True) as client,
    ):
        assert_fails_alone(lambda: os._exit(137), "WorkerDiedError", tmp_path, scheduler=client)


def test_a_task_that_fails_while_its_result_is_fetched_finishes(monkeypatch):
    with start_client() as client:

        async def fail_to_gather(*arguments, **options):
            raise OSError("recomputing the lost result failed")

        monkeypatch.setattr(client, "_gather", fail_to_gather)
        with pools.open_pool(client) as pool, pytest.raises(OSError, match="lost result"):
            pool.get_resources(None, None)


def test_a_cluster_without_workers_warns_and_a_closed_one_raises(monkeypatch):
    monkeypatch.setattr(pools, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(pools, "NO_WORKER_WARNING_SECONDS", 0)
    with start_client(n_workers=0) as client, pools.open_pool(client) as pool:
        monkeypatch.setattr(client, "nthreads", dict)
        threading.Timer(0.5, client.close).start()
        with (
            pytest.warns(RuntimeWarning, match="no worker"),
            pytest.raises(jaxsel.InputError, match="run the sweep again"),
        ):
            pool.get_resources(None, None)


def test_closing_the_local_pool_cancels_a_running_task():
    has_started, has_closed = threading.Event(), threading.Event()

    def wait_until_closed(batch_size):
        has_started.set()
        has_closed.wait(60)

    study = studies.create_linear_study(methods={"guess": studies.BatchedGuess(wait_until_closed)})
    task = Task(study, [Case(study.scenarios[0], x) for x in (0, 1)], ["guess"], None, None)
    with pools.open_pool(None) as pool:
        future = pool.submit(worker.run_task, task)
        assert has_started.wait(60)
    has_closed.set()
    assert isinstance(future.exception(60), Cancelled)


def test_resources_are_those_of_the_dask_worker():
    used_bytes = psutil.Process().memory_info().rss
    with start_client(memory_limit=used_bytes + 2**30) as client, pools.open_pool(client) as pool:
        resources = pool.get_resources("cpu", None)
    assert resources.free_bytes < 2**30 and resources.device_count == 1


@pytest.mark.parametrize(("byte_count", "expected"), [(30, 2), (31, 1), (1000, 1)])
def test_concurrent_tasks_stay_within_the_memory_budget(monkeypatch, byte_count, expected):
    monkeypatch.setattr(worker, "get_free_bytes", lambda: 60 / worker.USABLE_FRACTION)
    budget, active, active_counts = worker.MemoryBudget(), set(), []

    def run_task(index):
        with budget.reserve(byte_count):
            active.add(index)
            time.sleep(0.1)
            active_counts.append(len(active))
            active.remove(index)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run_task, range(4)))
    assert len(active_counts) == 4 and max(active_counts) == expected


def test_an_exception_that_only_batches_raise_is_reported(tmp_path):
    def fail_in_batches(batch_size):
        if batch_size > 1:
            raise TypeError("cannot vmap")

    # The last batch has two replicates, padded to four.
    methods = {"guess": studies.BatchedGuess(fail_in_batches)}
    study = studies.create_linear_study(methods=methods, replicates=6)
    with pytest.warns(RuntimeWarning, match="'guess' raised 'TypeError: cannot vmap'") as caught:
        result = jaxsel.sweep(study, out=tmp_path, batch_size=4)
    assert result.converged and len(result.replicates()) == 12
    assert [warning.filename for warning in caught if "vmap" in str(warning.message)] == [__file__]
    assert set(result.replicates()["message"]) == {"Refitted alone after TypeError: cannot vmap"}
