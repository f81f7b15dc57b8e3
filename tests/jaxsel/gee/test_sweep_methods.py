"""In a sweep, the built-in simulator's arrays give the results of its table."""

import dataclasses

import pandas as pd
import pytest

import jaxsel
from jaxsel.gee import grid_solver
from jaxsel.gee.simulate import RepeatedSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate

SIMULATOR = RepeatedSimulator(n_subjects=40, n_visits=3, n_markers=60, n_effects=10)


def create_replicate(seed):
    """An odd seed has no effects, so its grid is not extended."""
    simulator = dataclasses.replace(SIMULATOR, n_effects=0) if seed % 2 else SIMULATOR
    return Replicate(simulator, derive_key(seed), Backend.choose(threads=1))


def estimate_replicates(method, replicate_count, batch_size):
    replicates = list(map(create_replicate, range(replicate_count)))
    fits = [method.estimate(x, seed, False) for seed, x in enumerate(replicates)]
    results = Executor(replicates[0].backend, batch_size).run_fits(fits)
    assert not any("dataset" in replicate.cache for replicate in replicates)
    assert all(result.converged for result in results)
    return [result.summary.to_frame() for result in results]


@pytest.mark.parametrize(
    ("method", "function", "options"),
    [
        (jaxsel.Screen, jaxsel.screen, {}),
        pytest.param(
            jaxsel.PGS, jaxsel.fit_pgs, {"folds": 3, "repeats": 2}, marks=pytest.mark.validation
        ),
    ],
)
def test_arrays_give_the_summary_of_the_table(method, function, options):
    dataset = SIMULATOR.dataset(derive_key(0))
    expected = function(dataset.table, **dataset.columns, **options).summary()
    (summary,) = estimate_replicates(method(**options), 1, batch_size=1)
    pd.testing.assert_frame_equal(summary, expected, check_dtype=False, check_categorical=False)


@pytest.mark.validation
def test_default_grid_in_a_batch_equals_its_single_fits(emulate_accelerator, monkeypatch):
    emulate_accelerator()
    problems, build_arguments = {}, grid_solver._build_arguments

    def record_problem(problem, shape):
        problems[id(problem)] = problem
        return build_arguments(problem, shape)

    monkeypatch.setattr(grid_solver, "_build_arguments", record_problem)
    method = jaxsel.PGS(folds=3, repeats=1, screen_method="ols")
    batched = estimate_replicates(method, 5, batch_size=8)
    # Some but not all fits extend the grid.
    assert 5 < len(problems) < 10 and len({x.padded_shape for x in problems.values()}) == 2
    # The single fits take their 4 splits in two padded calls, and summarize them on the host.
    monkeypatch.setattr(grid_solver.GridSolver, "_count_splits_per_call", lambda *_: 3)
    for seed, summary in enumerate(batched):
        replicate = create_replicate(seed)
        single = Executor(replicate.backend).run_fit(method.fit(replicate, seed))
        pd.testing.assert_frame_equal(summary, single.summary(), rtol=1e-6)
