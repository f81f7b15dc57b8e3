"""Paths on the executor: sharing between methods, batches, and the fallbacks."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.network import method, weight_solver
from jaxsel.network.simulate import NetworkSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate
from jaxsel_kernels.graph import glasso
from jaxsel_kernels.status import Status

ROLES = {"responses": "y*", "covariates": "x*"}
PLUG_IN = {"variance": "plug_in", "tolerance": 1e-3}
# These share the default's compiled call.
SHARING_OPTIONS = [
    {},
    {"standardize": True},
    PLUG_IN,
    PLUG_IN | {"criterion": "aic"},
    PLUG_IN | {"criterion": "variance", "standardize": True},
]


def create_replicates(count, **parameters):
    simulator = NetworkSimulator(graph="random", shape=(40, 12), **parameters)
    return [Replicate(simulator, derive_key(x), Backend.choose("cpu")) for x in range(count)]


def estimate_replicates(replicates, options, batch_size=1, dtype=None):
    fits = [jaxsel.NetworkGLS(**options).estimate(x, seed=1, keep_draws=False) for x in replicates]
    return Executor(Backend.choose("cpu", dtype), batch_size).run_fits(fits)


def fit_replicates(replicates, options):
    return [jaxsel.fit_network_gls(x.get_dataset().table, **ROLES, **options) for x in replicates]


def assert_equals_single_fits(replicates, options, batch_size=1):
    results = estimate_replicates(replicates, options, batch_size)
    for result, fit in zip(results, fit_replicates(replicates, options), strict=True):
        expected = fit.summary()
        actual = result.summary.to_frame()[expected.columns]
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-8)
        assert result.converged and result.details == pytest.approx(
            {"strength": fit.strength, "edges": len(fit.graph.edges())}
        )


def test_a_sweeps_unvalidated_tables_give_the_single_fits(monkeypatch):
    monkeypatch.setattr(method, "read_responses", None)
    replicates = create_replicates(3)
    for options in [*SHARING_OPTIONS, PLUG_IN | {"power": 1}]:
        assert_equals_single_fits(replicates, options)


@pytest.mark.validation
@pytest.mark.parametrize(
    "options",
    [{"folds": 3, "penalize_diagonal": True}, {"strengths": [0.1, 0.5, 0.3, 0.2], "method": "mb"}],
)
def test_a_padded_batch_equals_single_fits(options):
    replicates = create_replicates(3)
    for variance_options in ({}, PLUG_IN):
        assert_equals_single_fits(replicates, options | variance_options, batch_size=4)


@pytest.mark.validation
def test_an_accelerators_batch_in_float32_handles_any_unit(emulate_accelerator, monkeypatch):
    replicates = create_replicates(3, noise=1e-25, slopes=[1e-25, 0])
    fits = fit_replicates(replicates, {})
    emulate_accelerator()
    monkeypatch.setattr(method, "estimate_network", None)
    for result, fit in zip(estimate_replicates(replicates, {}, 4, "float32"), fits, strict=True):
        expected, columns = fit.summary(), ["estimate", "std_error"]
        differences = (result.summary.to_frame()[columns] - expected[columns]).abs()
        assert differences.div(expected["std_error"], axis=0).max(axis=None) < 1e-2


def test_methods_of_equal_tolerance_share_one_call(monkeypatch):
    replicates, calls, call = create_replicates(1), [], CompiledFunction.__call__

    def record_call(*arguments, **static):
        calls.append(static)
        return call(*arguments, **static)

    monkeypatch.setattr(CompiledFunction, "__call__", record_call)
    for options in SHARING_OPTIONS:
        estimate_replicates(replicates, options)
    assert len(calls) == 1
    estimate_replicates(replicates, {"tolerance": 1e-4})
    assert len(calls) == 2


def test_a_replicate_whose_call_fails_is_fitted_in_full():
    (replicate,) = replicates = create_replicates(1)
    estimate_replicates(replicates, {})
    (solutions,) = replicate.cache["network", "response"].context.cache.values()
    solutions[5] = solutions[5]._replace(status=Status.MAX_STEPS, value=None)
    assert_equals_single_fits(replicates, {})


def test_connected_pairs_span_the_longest_chain():
    groups = np.arange(40) < 37
    is_same_group = groups == groups[:, None]
    is_adjacent = is_same_group & (abs(np.arange(40) - np.arange(40)[:, None]) <= 1)
    np.testing.assert_array_equal(weight_solver._find_connected_pairs(is_adjacent), is_same_group)


def test_a_failed_strength_is_retried_with_the_other_method(monkeypatch):
    replicates, options = create_replicates(1), {"tolerance": 1e-6, "folds": 2}
    expected = fit_replicates(replicates, options)[0].graph
    monkeypatch.setattr(glasso, "solve_block_coordinate_descent", lambda sample, start, *_: start)
    actual = fit_replicates(replicates, options)[0].graph
    assert actual.converged and len(actual.edges(actual.strengths[-1])) > 0
    np.testing.assert_allclose(actual.precision, expected.precision, atol=2e-5)
