import dataclasses
import threading

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxsel
from jaxsel.runtime import batch_plan
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import MIN_ACCELERATOR_WORKLOAD, Backend
from jaxsel.runtime.executor import Cancelled, Executor, Request
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.status import Status, get_solver_status

CPU = Backend(jax.devices("cpu")[0], "float32", threads=2)
ACCELERATOR = dataclasses.replace(CPU, is_accelerator=True)
batch_sizes = []


class ScaledSum(AbstractSolver):
    """Returns ``sum(data) * arguments``, and needs its fallback if that exceeds ``capacity``."""

    capacity: float = 1000.0
    cost: Cost = eqx.field(static=True, default=Cost(workload=1, peak_bytes=1))

    def estimate_cost(self, item):
        return self.cost

    def get_fallback(self):
        return dataclasses.replace(self, capacity=2 * self.capacity)

    def solve(self, data, arguments):
        value = data.sum() * arguments
        return value, get_solver_status(0 * value, 0, needs_fallback=value > self.capacity)

    def run_chunks(self, batch):
        batch_sizes.append(len(batch.items))
        return super().run_chunks(batch)


def fit_sums(data, factors, solver=None):
    data = np.array(data, float)
    solutions = yield Request(solver or ScaledSum(), [SolverInput(data, 1.0 * x) for x in factors])
    return [float(solution.value) for solution in solutions]


@pytest.fixture(autouse=True)
def clear_batch_sizes():
    batch_sizes.clear()


@pytest.mark.parametrize("backend", [CPU, ACCELERATOR])
def test_each_fit_gets_the_solutions_of_its_own_items(backend):
    fits = [fit_sums([1, 2], [1, 2]), fit_sums([1, 2, 3], [1]), fit_sums([3, 4], [1, 2, 3])]
    assert Executor(backend).run_fits(fits) == [[3, 6], [6], [7, 14, 21]]
    # An accelerator merges the two requests of equal shape.
    assert batch_sizes == ([5, 1] if backend.is_accelerator else [1] * 6)


def test_requests_to_different_algorithms_are_not_merged():
    fits = [fit_sums([1], [1], ScaledSum(capacity)) for capacity in (5.0, 6.0, 5.0)]
    assert Executor(ACCELERATOR).run_fits(fits) == [[1]] * 3
    assert batch_sizes == [2, 1]


@pytest.mark.parametrize(("fit_count", "expected"), [(1, 1), (3, 4), (4, 4), (5, 16), (16, 16)])
def test_a_partial_batch_is_padded_to_one_of_few_sizes(fit_count, expected):
    Executor(ACCELERATOR, batch_size=16).run_fits([fit_sums([1], [1]) for _ in range(fit_count)])
    assert batch_sizes == [expected]


def test_only_the_items_that_need_it_take_the_fallback():
    request = Request(ScaledSum(4.0), [SolverInput(np.ones(1), x) for x in (3.0, 30.0)])
    (solutions,) = Executor(ACCELERATOR).run_batch([request])
    assert [(x.status, x.value, x.algorithm.capacity) for x in solutions] == [
        (Status.CONVERGED, 3, 4),
        (Status.CONVERGED, 30, 32),
    ]


@pytest.mark.parametrize(("peak_mb", "expected"), [(10, [10]), (100, [5, 5]), (900, [1] * 10)])
def test_batches_are_equal_and_fit_in_memory(peak_mb, expected, monkeypatch):
    monkeypatch.setattr(batch_plan, "get_free_bytes", lambda device: 1000 * 2**20)
    solver = ScaledSum(cost=Cost(1, peak_mb * 2**20))
    assert Executor(ACCELERATOR).run_fit(fit_sums([1], range(10), solver)) == list(range(10))
    assert batch_sizes == expected


def test_a_problem_larger_than_memory_is_refused():
    with pytest.raises(jaxsel.InputError, match="The fit needs about"):
        Executor(CPU).run_fit(fit_sums([1], [1], ScaledSum(cost=Cost(1, 1e18))))


@pytest.mark.parametrize(("fit_count", "expected"), [(3, [1, 1, 1]), (4, [4])])
def test_the_whole_batch_decides_the_device(fit_count, expected):
    solver = ScaledSum(cost=Cost(MIN_ACCELERATOR_WORKLOAD / 4, 1))
    executor = Executor(dataclasses.replace(ACCELERATOR, cpu_fallback=CPU))
    executor.run_fits([fit_sums([1], [1], solver) for _ in range(fit_count)])
    assert batch_sizes == expected


def test_a_sweeps_last_fits_run_on_the_device_of_its_full_batches():
    solver = ScaledSum(cost=Cost(MIN_ACCELERATOR_WORKLOAD / 16, 1))
    executor = Executor(dataclasses.replace(ACCELERATOR, cpu_fallback=CPU), batch_size=16)
    executor.run_fits([fit_sums([1], [1], solver) for _ in range(3)])
    assert batch_sizes == [4]


def test_checkpointed_items_run_alone():
    executor = Executor(ACCELERATOR, is_checkpointed=True)
    assert executor.run_fit(fit_sums([1], [1, 2])) == [1, 2]
    assert batch_sizes == [1, 1]


def test_a_fit_that_raises_fails_alone():
    def fail_after_request():
        yield from fit_sums([1], [1])
        raise ValueError("invalid")

    first, second = Executor(ACCELERATOR).run_fits([fail_after_request(), fit_sums([2], [1])])
    assert isinstance(first, ValueError) and second == [2]


def test_a_set_stop_event_cancels_the_fits():
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(Cancelled):
        Executor(CPU, stop_event=stop_event).run_fit(fit_sums([1], [1]))
