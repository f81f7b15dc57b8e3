"""Results do not depend on XLA's default CPU options or on the user's JAX configuration."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsel
import jaxsel_kernels
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels import cpu


def compute_squared_norms(matrix, rows):
    return jax.vmap(lambda row: jnp.sum((matrix @ row) ** 2))(rows)


@pytest.mark.parametrize("uses_all_cores", [False, True])
def test_a_product_followed_by_a_reduction_matches_numpy(uses_all_cores):
    rng = np.random.default_rng(0)
    matrix, rows = rng.normal(size=(3, 3)), rng.normal(size=(20_000, 3))
    actual = CompiledFunction(compute_squared_norms, uses_all_cores=uses_all_cores)(
        Backend.choose("cpu"), matrix, rows
    )
    np.testing.assert_allclose(actual, ((rows @ matrix.T) ** 2).sum(axis=1), rtol=1e-12)


def test_xla_supports_every_option():
    """After a failure, check whether the new JAX release still needs the option's workaround."""
    expected = cpu.FUSION_OPTIONS | cpu.ONE_THREAD | cpu.QUICK_COMPILE
    assert cpu.get_cpu_compiler_options(uses_all_cores=False) == expected | cpu.WIDEST_VECTORS


def test_an_unsupported_option_is_omitted(monkeypatch):
    monkeypatch.setattr(cpu, "QUICK_COMPILE", {"xla_cpu_removed_option": True})
    assert (
        cpu.get_cpu_compiler_options(uses_all_cores=True) == cpu.FUSION_OPTIONS | cpu.WIDEST_VECTORS
    )


def test_only_the_runtime_compiles_and_only_cpu_names_xla_internals():
    # An inlined `jit` compiles nothing: it only caches a trace.
    pattern = re.compile(r"\b(jit|filter_jit|pmap)\b(?!.*inline=True)[(,\n]|xla_cpu_")
    matching_files = {
        path.name
        for package in (jaxsel, jaxsel_kernels)
        for path in Path(package.__file__).parent.rglob("*.py")
        if pattern.search(path.read_text("utf-8"))
    }
    # model_parts.py lowers a user's prior to digest it, and runs nothing.
    assert matching_files == {"compilation.py", "cpu.py", "model_parts.py"}


def test_simulated_data_depend_on_the_seed_alone():
    parameters = {"n_subjects": 12, "min_visits": 3, "max_visits": 4, "n_markers": 3}
    expected = jaxsel.simulate_cohort(effects=[1], **parameters)
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        pd.testing.assert_frame_equal(jaxsel.simulate_cohort(effects=[1], **parameters), expected)
    # The value from release 0.2.0, which resumed sweeps depend on.
    assert expected["y"].sum() == pytest.approx(4049.53319, rel=1e-6)


FIT_SCRIPT = """
import sys, warnings
import numpy as np
import jaxsel

warnings.simplefilter("ignore")
pairs = jaxsel.simulate_pairs(n_subjects=60, n_pairs=4, effects=[[1, 0.3, 0]])
paired = jaxsel.fit_paired(pairs, response="y", primary="u*", secondary="v*", chains=1, draws=20)
cohort = jaxsel.simulate_cohort(n_subjects=12, min_visits=3, max_visits=4, n_markers=5)
lmm = jaxsel.fit_lmm(cohort, response="y", subject="id", time="age", chains=1, draws=20)
graph = jaxsel.fit_graph(jaxsel.simulate_network(shape=(50, 8))[0])
np.savez(sys.argv[1], paired.posterior.draws, lmm.posterior.draws, graph.precision)
"""


@pytest.mark.validation
def test_fits_are_the_same_without_the_speed_workarounds(tmp_path):
    for value in "01":
        environment = os.environ | {"JAXSEL_PLAIN_XLA": value}
        command = [sys.executable, "-c", FIT_SCRIPT, tmp_path / f"{value}.npz"]
        subprocess.run(command, env=environment, check=True)
    with np.load(tmp_path / "0.npz") as expected, np.load(tmp_path / "1.npz") as actual:
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-8)
