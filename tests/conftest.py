import os

import jax
import pytest
from threadpoolctl import threadpool_limits

import jaxsel
from jaxsel.runtime import backend
from tests.support.cohorts import FIT_OPTIONS, mixed_cohort


@pytest.fixture(scope="session", autouse=True)
def share_compiled_code(tmp_path_factory):
    """Compiling is most of the tests' time, so the workers of one run do each kernel once.

    Setting ``JAX_COMPILATION_CACHE_DIR`` shares the cache between runs too.
    """
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        base = tmp_path_factory.getbasetemp()
        run_directory = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        jax.config.update("jax_compilation_cache_dir", str(run_directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session", autouse=True)
def use_one_blas_thread():
    """The test processes already occupy every core, where idle BLAS threads would spin."""
    with threadpool_limits(1, user_api="blas"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def emulate_accelerator(monkeypatch):
    """After a call of this, the CPU passes for an accelerator and takes even small jobs."""

    def switch():
        monkeypatch.setattr(backend, "is_accelerator_device", lambda device: True)
        monkeypatch.setattr(backend, "MIN_ACCELERATOR_WORKLOAD", 0)

    return switch


@pytest.fixture(
    params=[
        pytest.param(("float64", False), id="cpu"),
        pytest.param(("float32", True), id="as_tpu"),
        pytest.param(("float64", True), id="as_gpu", marks=pytest.mark.validation),
        pytest.param(("float32", False), id="cpu_float32", marks=pytest.mark.validation),
    ]
)
def dtype(request, emulate_accelerator):
    """Runs a test in both precisions, with a CPU's kernels and with an accelerator's."""
    name, wide = request.param
    if wide:
        emulate_accelerator()
    return name


@pytest.fixture(scope="session")
def cohort():
    """Never change it in place. Tests that keep its shape share one compilation."""
    return mixed_cohort()


@pytest.fixture(scope="session")
def fit(cohort):
    return jaxsel.fit_lmm(cohort, **FIT_OPTIONS)
