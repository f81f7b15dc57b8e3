"""On an accelerator, a batch takes the same calls whatever its size, and changes no result."""

import threading
import warnings
from collections import Counter
from contextlib import nullcontext

import jax
import pandas as pd
import pytest

import jaxsel
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.keys import derive_key
from jaxsel.sweeps import pools
from jaxsel.sweeps.registry import SIMULATORS
from jaxsel.sweeps.store import Store
from jaxsel_kernels.status import Status
from tests.support.dask_cluster import start_client
from tests.support.four_devices import STUDIES
from tests.support.studies import BatchedGuess, HostAlgorithm, create_linear_study

QUICK_METHODS = ("screen", "pooled_ols")
CASES = [
    pytest.param(
        generator, name, id=name, marks=[] if name in QUICK_METHODS else pytest.mark.validation
    )
    for generator, (_, methods) in STUDIES.items()
    for name in methods
]


@pytest.fixture
def run_counted_sweep(emulate_accelerator, monkeypatch, tmp_path):
    """Runs one batch; returns its rows, and the numbers of compiled calls and transfers."""
    emulate_accelerator()
    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in [(CompiledFunction, "__call__"), (jax, "device_put"), (jax, "device_get")]:
        count_calls(owner, name)

    def run(study, replicates, batch_size):
        counts.clear()
        output_directory = tmp_path / f"{replicates}-{batch_size}"
        with warnings.catch_warnings():
            # The samplers have too few draws to converge.
            warnings.simplefilter("ignore", jaxsel.ConvergenceWarning)
            result = jaxsel.sweep(
                study, out=output_directory, replicates=replicates, batch_size=batch_size
            )
        rows = result.replicates().drop(columns="seconds")
        assert set(rows["message"]) == {""}
        return rows, counts.copy()

    return run


def assert_batches_are_equivalent(run_counted_sweep, generator, parameters, method):
    study = jaxsel.Study(
        generator=generator,
        parameters=parameters,
        methods={"method": method},
        metrics=["true_positive_rate", "mean_squared_error"],
        replicates=1,
    )
    single_rows, _ = run_counted_sweep(study, 2, batch_size=1)
    _, small_counts = run_counted_sweep(study, 4, batch_size=4)
    rows, large_counts = run_counted_sweep(study, 32, batch_size=32)
    assert large_counts <= small_counts
    for column in single_rows:
        # Rounding decides whether the two draws next to the median tie in the folded R-hat.
        tolerance = 1e-3 if column == "max_r_hat" else 1e-5
        pd.testing.assert_series_equal(rows[column].iloc[:2], single_rows[column], rtol=tolerance)


@pytest.mark.parametrize(("generator", "name"), CASES)
def test_32_replicates_take_the_calls_of_4(generator, name, run_counted_sweep):
    parameters, methods = STUDIES[generator]
    assert_batches_are_equivalent(run_counted_sweep, generator, parameters, methods[name])


@pytest.mark.parametrize(
    ("generator", "name"),
    [("repeated", "screen"), pytest.param("cohort", "lmm", marks=pytest.mark.validation)],
)
def test_a_users_generator_is_batched_too(generator, name, run_counted_sweep):
    parameters, methods = STUDIES[generator]
    simulator, backend = SIMULATORS[generator](**parameters), Backend.choose()
    datasets = [simulator.dataset(derive_key(index), backend) for index in range(8)]

    def generate(rng):
        return datasets[rng.integers(len(datasets))]

    assert_batches_are_equivalent(run_counted_sweep, generate, {}, methods[name])


@pytest.mark.parametrize("open_scheduler", [nullcontext, start_client], ids=["threads", "dask"])
def test_a_fit_is_stored_while_its_batch_still_runs(
    open_scheduler, emulate_accelerator, monkeypatch, tmp_path
):
    emulate_accelerator()
    monkeypatch.setattr(pools, "POLL_SECONDS", 0.01)
    has_stored, write_batch, batch_lengths = threading.Event(), Store.write_batch, []

    def record_batch(store, rows, workers):
        write_batch(store, rows, workers)
        batch_lengths.append(len(rows))
        has_stored.set()

    def finish_first_alone(algorithm, batch):
        yield {0: (Status.CONVERGED, None)}
        assert has_stored.wait(timeout=60)
        yield dict.fromkeys(range(1, len(batch.items)), (Status.CONVERGED, None))

    monkeypatch.setattr(Store, "write_batch", record_batch)
    monkeypatch.setattr(HostAlgorithm, "run_chunks", finish_first_alone)
    study = create_linear_study(methods={"guess": BatchedGuess(None)}, grid={"n": [20]})
    with open_scheduler() as scheduler:
        options = {"replicates": 4, "batch_size": 4, "scheduler": scheduler}
        rows = jaxsel.sweep(study, out=tmp_path, **options).replicates()
    assert set(rows["message"]) == {""} and batch_lengths[0] == 1 and sum(batch_lengths) == 4
