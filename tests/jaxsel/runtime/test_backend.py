import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from threadpoolctl import threadpool_info, threadpool_limits

import jaxsel
from jaxsel.runtime import backend as backends
from jaxsel.runtime.backend import MIN_ACCELERATOR_WORKLOAD, Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.compilation_cache import DIRECTORY_OPTION, use_compilation_cache


class Accelerator:
    def __init__(self, platform):
        self.platform = platform

    def memory_stats(self):
        return {"bytes_limit": 1100, "bytes_in_use": 100}


@pytest.fixture
def attach(monkeypatch):
    def attach(platform):
        devices = {"cpu": jax.devices("cpu")} | dict.fromkeys(
            (None, platform), (Accelerator(platform),)
        )
        monkeypatch.setattr(backends, "find_devices", devices.__getitem__)

    return attach


def test_a_small_job_stays_on_the_cpu_unless_the_device_is_named(attach):
    attach("gpu")
    small, large = (
        Backend.choose().select_for_workload(x)
        for x in (MIN_ACCELERATOR_WORKLOAD / 2, MIN_ACCELERATOR_WORKLOAD)
    )
    assert (small.device.platform, small.is_accelerator) == ("cpu", False)
    assert (large.device.platform, large.is_accelerator, large.dtype) == ("gpu", True, "float64")
    assert Backend.choose("gpu").select_for_workload(1).is_accelerator
    assert large.select_for_workload(1).is_accelerator


def test_only_a_tpu_defaults_to_float32_and_its_set_up_is_on_the_host(attach):
    attach("tpu")
    backend = Backend.choose()
    assert backend.dtype == "float32" and backend.select_for_workload(1).dtype == "float64"
    assert (backend.float64_backend.device.platform, backend.float64_backend.dtype) == (
        "cpu",
        "float64",
    )
    with pytest.raises(jaxsel.InputError, match="A TPU has no float64"):
        Backend.choose(dtype="float64")


def test_a_missing_device_names_its_extra():
    with pytest.raises(jaxsel.InputError, match=r"Install jaxsel\[tpu\]"):
        Backend.choose("tpu")


@pytest.mark.parametrize("wide", [False, True])
def test_carried_buffers_are_donated_on_an_accelerator(wide):
    backend = Backend(jax.devices("cpu")[0], "float32", 1, wide)
    kernel = CompiledFunction(lambda step, state: state + step, donate_argnum=1)
    step, state = backend.transfer_to_device((np.ones(3), np.zeros(3)))
    assert kernel(backend, step, state).dtype == "float32"
    assert (step.is_deleted(), state.is_deleted()) == (False, wide)


def test_overlapping_fits_restore_the_blas_thread_count():
    def get_thread_counts():
        return {entry["num_threads"] for entry in threadpool_info() if entry["user_api"] == "blas"}

    with threadpool_limits(2, user_api="blas"):
        expected = get_thread_counts()
        first, second = backends.limit_blas_threads(), backends.limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == expected


def test_the_compilation_cache_is_used_without_outliving_a_call(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = jax.config.values[DIRECTORY_OPTION]
    jax.config.update(DIRECTORY_OPTION, None)
    compilation_cache.reset_cache()
    try:
        settings = dict(jax.config.values)
        with use_compilation_cache():
            jax.jit(lambda x: x + 1)(1)
        jax.jit(lambda x: x + 2)(1)
        assert jax.config.values == settings
        assert len(list((tmp_path / "jaxsel").glob("*-cache"))) == 1
    finally:
        jax.config.update(DIRECTORY_OPTION, directory)
