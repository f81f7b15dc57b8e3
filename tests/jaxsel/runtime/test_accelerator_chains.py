"""The accelerator's sampling loop, on autoregressive chains whose answers are known exactly."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel.runtime import accelerator_chains, checkpoint
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.callback import SamplingCallback
from jaxsel.runtime.chains import SharedProblems, find_distinct_data
from jaxsel.runtime.executor import Executor, Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel.runtime.mcmc import AbstractMCMC
from jaxsel.runtime.stopping import AveragingRule
from jaxsel_kernels.diagnostics import compute_diagnostics, compute_nested_diagnostics
from jaxsel_kernels.sampler import AbstractSampler
from jaxsel_kernels.status import Status

CPU = Backend(jax.devices("cpu")[0], "float64", threads=1)
ACCELERATOR = dataclasses.replace(CPU, is_accelerator=True)
WARMUP = 20
RULE = AveragingRule(max_iterations=8000, max_error=0.05, min_iterations=100)


class AutoregressiveSampler(AbstractSampler):
    """Samples Normal(mean, 1) with autocorrelation rho. A draw also holds its iteration."""

    windows, undiagnosed_count = (WARMUP,), 1

    def init(self, key, problem):
        return (problem[0] + jax.random.normal(key), 0.0), None

    def step(self, key, problem, tuning, state):
        (mean, rho), (value, iteration) = problem, state
        noise = jnp.sqrt(1 - rho**2) * jax.random.normal(key)
        return (mean + rho * (value - mean) + noise, iteration + 1), None

    def extract_draw(self, problem, state):
        return jnp.stack(state)

    def extract_statistics(self, state, info):
        return state[0][None]

    def extract_running_sums(self, totals):
        return totals

    def tune(self, problem, statistics, window):
        return None


class Item(NamedTuple):
    mean: float
    rho: float
    keys: np.ndarray


class Autoregression(AbstractMCMC):
    def estimate_cost(self, item):
        return Cost(1, 1)

    def prepare_problems(self, batch):
        items, indices = find_distinct_data(batch.items, lambda item: item.mean)
        means, rhos = np.array([x.mean for x in items]), np.array([x.rho for x in batch.items])
        return AutoregressiveSampler(), SharedProblems(means, indices, rhos)


def create_request(mean, rho, *callback):
    item = Item(float(mean), rho, derive_chain_keys(0, 4, str(mean), str(rho)))
    return Request(Autoregression(RULE, summary_level=0.9), [item], *callback)


@pytest.fixture(scope="module")
def batch():
    """Two fits on each of 10 data sets. One is slow, one never converges, and one breaks down."""
    rhos = [0.97, 0.0, 0.0, 0.99999, 2.0, *[0.0] * 14, 0.1]
    requests = [create_request(index // 2, rho + index * 1e-9) for index, rho in enumerate(rhos)]
    advance, slot_counts = accelerator_chains.SlotPlanner.plan_calls, []

    def count_slots(planner, fit_indices):
        calls = advance(planner, fit_indices)
        slot_counts.extend(x.size for x in calls)
        return calls

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(accelerator_chains.SlotPlanner, "plan_calls", count_slots)
        solutions = {i: x for i, (x,) in Executor(ACCELERATOR, 20).iterate_batch(requests)}
    return requests, solutions, slot_counts


def test_fits_leave_the_batch_as_they_end(batch):
    _, solutions, slot_counts = batch
    assert list(solutions)[-2:] == [0, 3]
    assert [solutions[index].status for index in (0, 1, 3, 4)] == [
        *(Status.CONVERGED, Status.CONVERGED, Status.MAX_STEPS, Status.NON_FINITE)
    ]
    assert slot_counts[:11] == [20] * 11 and set(slot_counts[11:]) == {8}
    assert solutions[1].value.iterations == 500 < solutions[0].value.iterations
    assert 7900 < solutions[3].value.iterations <= 8000


def test_a_fit_in_a_batch_has_the_draws_of_its_own_chain(batch):
    """The reference is the CPU's loop, which stores every iteration of one fit."""
    requests, solutions, _ = batch
    result = solutions[0].value
    values, iterations = result.draws
    algorithm = Autoregression(AveragingRule(draws=4000))
    ((reference,),) = Executor(CPU).run_batch([requests[0]._replace(algorithm=algorithm)])
    indices = iterations[0].astype(int) - WARMUP - 1
    assert indices[-1] + 1 == result.iterations and np.all(iterations == iterations[0])
    np.testing.assert_allclose(
        values[:, indices < 4000], reference.value.draws[0][:, indices[indices < 4000]], atol=1e-9
    )
    # Repeated thinning leaves the draws nearly evenly spaced.
    assert np.abs(indices - np.linspace(0, indices[-1], 500)).max() < 3 * result.thin


def test_device_diagnostics_summaries_and_averages_are_right(batch):
    requests, solutions, _ = batch
    for index in (0, 1, 19):
        result, (mean, rho, _) = solutions[index].value, requests[index].items[0]
        values = result.draws[:1]
        np.testing.assert_allclose(result.diagnostics, compute_diagnostics(values), rtol=0.02)
        np.testing.assert_allclose(result.summary.upper, np.quantile(values, 0.95))
        expected_error = ((1 + rho) / (1 - rho) / (4 * result.iterations)) ** 0.5
        # The estimate has 31 degrees of freedom, so its relative SD is 0.13.
        assert result.averages.error[0] == pytest.approx(expected_error, rel=0.45)
        assert abs(result.averages.mean[0] - mean) < 4 * expected_error
    np.testing.assert_allclose(result.averages.by_chain[:, 0], values[0].mean(axis=1))


def test_a_lone_fit_runs_short_subchains_and_resumes_exactly(tmp_path, monkeypatch):
    class Interrupt(SamplingCallback):
        def on_chunk(self, run, planned_iterations):
            if run.thin == 3:
                raise KeyboardInterrupt

    def sample(inner, name):
        callback = checkpoint.Checkpoint(tmp_path / name, "", inner)
        return Executor(ACCELERATOR).run_batch([create_request(5, 0.97, lambda _: callback)])[0][0]

    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    status, result, *_ = sample(SamplingCallback(), "whole")
    assert status == Status.CONVERGED and result.draws.shape == (2, 4, 500)
    assert result.draws[1].max() - WARMUP == result.iterations / 10
    expected_ess = 4 * result.iterations * 0.03 / 1.97
    assert result.diagnostics.ess[0] == pytest.approx(expected_ess, rel=0.35)
    assert abs(result.summary.estimate[0] - 5) < 4 / expected_ess**0.5
    with pytest.raises(KeyboardInterrupt):
        sample(Interrupt(), "resumed")
    np.testing.assert_array_equal(sample(SamplingCallback(), "resumed").value.draws, result.draws)


def test_nested_r_hat_detects_start_points_and_a_shared_drift():
    noise = np.random.default_rng(0).normal(size=(4, 10, 50))
    offsets, drift = 0.3 * np.arange(4)[:, None, None], np.linspace(1, 0, 50)
    r_hat = compute_nested_diagnostics(np.stack([noise, noise + offsets, noise + drift])).r_hat
    assert r_hat[0] < 1.01 < min(r_hat[1:])
    assert compute_diagnostics((noise + drift).reshape(4, -1)).r_hat < 1.01
