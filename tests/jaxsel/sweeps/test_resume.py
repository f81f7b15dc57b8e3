"""Finished work is never lost or repeated, and never mixed with another study's."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow.parquet
import pytest
from distributed import Client, LocalCluster

import jaxsel
from tests.support import studies
from tests.support.cohorts import PAPER_MODEL
from tests.support.studies import (
    create_linear_study,
    get_reproducible_columns,
    wait_until_batches_exist,
)

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return jaxsel.sweep(
        create_linear_study(replicates=30), out=tmp_path_factory.mktemp("uninterrupted")
    )


def read_batches(directory):
    return {path: path.read_bytes() for path in directory.glob("batches/[!.]*.parquet")}


def count_stored_fits(directory):
    return sum(pyarrow.parquet.read_metadata(path).num_rows for path in read_batches(directory))


def assert_equals_uninterrupted(result, uninterrupted):
    pd.testing.assert_frame_equal(
        get_reproducible_columns(result), get_reproducible_columns(uninterrupted), check_exact=True
    )
    summaries = [(x.directory / "summary.csv").read_bytes() for x in (result, uninterrupted)]
    assert summaries[0] == summaries[1]
    assert count_stored_fits(result.directory) == 120


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.validation)]
)
def test_a_killed_sweep_resumes_to_the_same_result(tmp_path, uninterrupted, signal_number):
    code = (
        "import sys, signal, jaxsel, tests.support.studies as s\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "jaxsel.sweep(s.create_linear_study(replicates=30), out=sys.argv[1])"
    )
    environment = os.environ | {"SECONDS_PER_FIT": "0.3"}
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.DEVNULL) as process:
        wait_until_batches_exist(tmp_path, 2, lambda: process.poll() is None)
        with pytest.raises(jaxsel.InputError, match="Another sweep is writing"):
            jaxsel.sweep(create_linear_study(), out=tmp_path)
        process.send_signal(signal_number)
    finished = read_batches(tmp_path)
    assert 0 < len(jaxsel.load(tmp_path).replicates()) < 120
    assert_equals_uninterrupted(
        jaxsel.sweep(create_linear_study(replicates=30), out=tmp_path), uninterrupted
    )
    assert finished.items() <= read_batches(tmp_path).items()


def test_a_full_disk_loses_no_finished_batch(tmp_path, uninterrupted, monkeypatch):
    write = Path.write_bytes

    def write_until_full(path, content):
        if len(read_batches(tmp_path)) >= 3:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_until_full)
        jaxsel.sweep(create_linear_study(replicates=30), out=tmp_path)
    finished = read_batches(tmp_path)
    assert len(finished) == len(list((tmp_path / "batches").iterdir())) == 3
    assert_equals_uninterrupted(
        jaxsel.sweep(create_linear_study(replicates=30), out=tmp_path), uninterrupted
    )
    assert finished.items() <= read_batches(tmp_path).items()


@pytest.mark.validation
def test_a_killed_dask_worker_loses_nothing(tmp_path, uninterrupted):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_port": 0}
    with (
        LocalCluster(**options, dashboard_address=None, env={"SECONDS_PER_FIT": "0.1"}) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        pids = set(client.run(os.getpid).values())
        study = create_linear_study(replicates=30)
        running = background.submit(jaxsel.sweep, study, out=tmp_path, scheduler=client)
        wait_until_batches_exist(tmp_path, 3, lambda: not running.done())
        os.kill(min(pids), signal.SIGKILL)
        assert count_stored_fits(tmp_path) < 120
        result = running.result()
        assert_equals_uninterrupted(result, uninterrupted)
        assert os.getpid() not in {w["pid"] for w in result.manifest["runs"][0]["workers"]}

        more = jaxsel.sweep(study, out=tmp_path, replicates=32, scheduler=cluster.scheduler_address)
        assert len(more.replicates()) == 128


def test_only_missing_fits_are_computed(tmp_path, uninterrupted):
    small = create_linear_study(grid={"n": [20]}, methods={"ols": studies.least_squares})
    assert len(jaxsel.sweep(small, out=tmp_path, replicates=5).replicates()) == 5
    assert jaxsel.plan_sweep(create_linear_study(), out=tmp_path)["fits"].sum() == 35
    part = jaxsel.sweep(create_linear_study(), out=tmp_path, where={"n": 40.0, "method": ["guess"]})
    assert part.summary()[["n", "method", "replicates"]].values.tolist() == [
        [20, "ols", 5],
        [40, "guess", 10],
    ]
    reordered = create_linear_study(grid={"n": [40, 20]}, replicates=30)
    assert_equals_uninterrupted(jaxsel.sweep(reordered, out=tmp_path, batch_size=7), uninterrupted)
    before = read_batches(tmp_path)
    jaxsel.sweep(reordered, out=tmp_path)
    assert read_batches(tmp_path) == before


def test_a_generator_that_keeps_a_log_is_still_the_same_study(tmp_path):
    calls = []

    def generate_and_log(rng, n):
        calls.append(n)
        return studies.linear(rng, n)

    for replicates in (2, 3):
        result = jaxsel.sweep(
            create_linear_study(generator=generate_and_log, replicates=replicates), out=tmp_path
        )
    assert calls and len(result.replicates()) == count_stored_fits(tmp_path) == 12


def create_threshold_method(cut):
    return lambda dataset, rng: [m for m in dataset.markers if dataset.table[m].mean() > cut]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"parameters": {"effect": 2}}, "parameters"),
        ({"grid": {"n": [20], "effect": [1]}}, "the grid's names"),
        ({"methods": {"cut": create_threshold_method(0.2)}}, "code of method 'cut'"),
        ({"metrics": ["true_discoveries"]}, "metrics"),
        ({"generator": lambda rng, n: studies.linear(rng, n, 3)}, "generator"),
    ],
)
def test_a_different_study_is_refused(tmp_path, changes, message):
    base = {"methods": {"cut": create_threshold_method(0.1)}, "replicates": 1}
    jaxsel.sweep(create_linear_study(**base), out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(jaxsel.InputError, match=f"different study: {message}"):
        jaxsel.sweep(create_linear_study(**base | changes), out=tmp_path)
    assert before == {path: path.read_bytes() for path in before}


def test_other_results_in_the_directory_are_not_overwritten(tmp_path):
    (tmp_path / "summary.csv").write_text("existing")
    with pytest.raises(jaxsel.InputError, match=r"summary\.csv already exists"):
        jaxsel.sweep(create_linear_study(), out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.csv"]


@pytest.mark.parametrize("name", ["sweep-format-1-functions", "sweep-format-2"])
def test_a_sample_with_user_code_opens_and_is_verified(tmp_path, uninterrupted, monkeypatch, name):
    shutil.copytree(ROOT / "tests" / "samples" / name, tmp_path, dirs_exist_ok=True)
    expected = pd.read_csv(tmp_path / "summary.csv")
    pd.testing.assert_frame_equal(jaxsel.load(tmp_path).summary(), expected, check_dtype=False)
    with monkeypatch.context() as patch, pytest.raises(jaxsel.InputError, match="different study"):
        patch.setattr(studies.linear, "__defaults__", (0.2,))
        jaxsel.sweep(create_linear_study(replicates=30), out=tmp_path)
    assert_equals_uninterrupted(
        jaxsel.sweep(create_linear_study(replicates=30), out=tmp_path), uninterrupted
    )


@pytest.mark.parametrize("keep_draws", [False, True])
def test_a_changed_bit_in_a_batch_is_detected_and_named(tmp_path, keep_draws):
    study = create_linear_study(
        grid={"n": [20]}, metrics=["mean_squared_error"], replicates=1, keep_draws=keep_draws
    )
    rows = jaxsel.sweep(study, out=tmp_path, where={"method": "ols"}).replicates()
    ((path, content),) = read_batches(tmp_path).items()
    patterns = [rows["mean_squared_error"].to_numpy().tobytes(), b"mean_squared_error"]
    for pattern in patterns + [b"parquet-cpp"] * (not keep_draws):
        damaged = bytearray(content)
        damaged[content.index(pattern)] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(jaxsel.InputError, match=f"{path.name} is damaged"):
            jaxsel.load(tmp_path).summary()


def test_format_1_of_built_in_parts_can_be_resumed(tmp_path):
    shutil.copytree(ROOT / "tests/samples/sweep-format-1", tmp_path, dirs_exist_ok=True)
    stored = jaxsel.load(tmp_path).manifest["study"]
    fields = {name: stored[name] for name in ("generator", "parameters", "grid", "keep_draws")}
    methods = {"ridge": jaxsel.LMM(prior="ridge", chains=2, draws=10, **PAPER_MODEL)}
    study = jaxsel.Study(**fields, methods=methods, replicates=3)
    assert jaxsel.plan_sweep(study, out=tmp_path)["fits"].sum() == 1


def test_format_1_still_opens():
    directory = ROOT / "tests" / "samples" / "sweep-format-1"
    result = jaxsel.load(directory)
    pd.testing.assert_frame_equal(
        result.summary(), pd.read_csv(directory / "summary.csv"), check_dtype=False
    )
    assert result.draws(replicate=0, where={"rho": 0.5, "method": "ridge"})["tau2"].shape == (2, 10)
