"""Sweeps on a mock accelerator, and on four host devices with implicit transfers disallowed."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import jax
import pytest

import jaxsel
from jaxsel.runtime import backend
from jaxsel.sweeps import sizing, worker
from jaxsel.sweeps.registry import METHODS
from tests.support.four_devices import STUDIES
from tests.support.studies import BatchedGuess, create_linear_study

SETTINGS = {
    "JAX_NUM_CPU_DEVICES": "4",
    "JAX_TRANSFER_GUARD": "disallow",
    # Each device compiles for itself, and the problems are tiny.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


@pytest.mark.parametrize(
    ("device", "min_elements", "expected_kind"),
    [(None, 100, "cpu"), (None, 0, "Mock GPU"), ("gpu", 100, "Mock GPU")],
)
def test_the_manifest_records_the_device_that_ran(
    tmp_path, monkeypatch, device, min_elements, expected_kind
):
    accelerator = MagicMock(jax.Device, platform="gpu", device_kind="Mock GPU")
    accelerator.memory_stats.return_value = {"bytes_limit": 2**30, "bytes_in_use": 0}
    for module in (backend, sizing, worker):
        monkeypatch.setattr(
            module, "find_devices", lambda x: jax.devices("cpu") if x == "cpu" else [accelerator]
        )
    # JAX accepts only real devices as its default.
    monkeypatch.setattr(jax, "default_device", MagicMock())
    monkeypatch.setattr(backend, "MIN_ACCELERATOR_WORKLOAD", min_elements)
    monkeypatch.setattr(jaxsel.SweepResult, "write_outputs", lambda self: None)
    methods = {"guess": BatchedGuess(lambda batch_size: None)}
    study = create_linear_study(methods=methods, replicates=4)
    result = jaxsel.sweep(study, out=tmp_path, device=device)
    assert result.converged
    assert [x["kind"] for x in jaxsel.load(tmp_path).manifest["runs"][0]["workers"]] == [
        expected_kind
    ]


@pytest.mark.validation
def test_every_method_runs_on_four_devices_under_a_transfer_guard(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.four_devices", tmp_path],
        cwd=Path(__file__).parents[3],
        env=os.environ | SETTINGS,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0 and "donated" not in process.stderr, process.stderr
    assert {name for _, methods in STUDIES.values() for name in methods} == set(METHODS)
    for generator in STUDIES:
        result = jaxsel.load(tmp_path / generator)
        fits = result.replicates()
        # The samplers stop too early to converge.
        assert "failed" not in set(fits["status"]), set(fits["message"])
        # A fit that was rerun alone after its batch raised has a message.
        assert set(fits["message"]) == {""}
        assert fits.groupby("method")["true_positive_rate"].mean().min() > 0.8
        assert len({x["device"] for x in result.manifest["runs"][0]["workers"]}) == 4
