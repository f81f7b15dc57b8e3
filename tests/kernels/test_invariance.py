"""The Metropolis steps and the priors' updates leave a known target invariant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsel
from jaxsel_kernels.metropolis import fit_reference, run_metropolis_steps, sample_scalar_random_walk
from jaxsel_kernels.priors.base import AbstractGlobalPrior, Scales
from jaxsel_kernels.priors.spikes import SPIKE
from tests.support.invariance import (
    apply_transitions,
    assert_distribution,
    assert_same_distribution,
)

pytestmark = pytest.mark.usefixtures("x64")
CHAIN_COUNT = 10_000
MARKER_COUNT = 3
SHAPE, RATE = 2.0, 1.5


def test_metropolis_is_exact_with_a_reference_unlike_the_target():
    target = stats.loggamma(2)
    start = target.rvs((CHAIN_COUNT, 2), random_state=0)
    reference = fit_reference(jnp.array([-0.5, 1.0]), jnp.array([[1.0, -0.2], [-0.2, 2.0]]))
    # Half of the chains propose independently from the reference, and half take small steps.
    log_steps = np.resize([0.0, -1.0], CHAIN_COUNT)

    def compute_log_density(position):
        return jnp.sum(2 * position - jnp.exp(position))

    def transition(key, state):
        position, log_step = state
        result = run_metropolis_steps(
            key, compute_log_density, jnp.subtract, position, reference, log_step
        )
        return result.position, log_step

    end, _ = apply_transitions(transition, (start, log_steps))
    assert np.mean(end != start) > 0.95
    for values in (*end[::2].T, *end[1::2].T):
        assert_distribution(values, target)


def test_the_scalar_random_walk_is_exact():
    start = np.random.default_rng(0).normal(size=CHAIN_COUNT)

    def transition(key, value):
        uniforms = jax.random.uniform(key, (2, 4))
        steps = 4 * uniforms[0] - 2
        return value + sample_scalar_random_walk(lambda x: -x * (value + x / 2), steps, uniforms[1])

    end = apply_transitions(transition, start)
    assert np.mean(end != start) > 0.95
    assert_distribution(end, stats.norm())


def draw_scales(name, rng):
    """Return a prior, and exact draws of its scales from the model in its documentation."""
    shape, zeros = (CHAIN_COUNT, MARKER_COUNT), np.zeros(CHAIN_COUNT)
    gammas = rng.gamma(SHAPE, 1 / RATE, CHAIN_COUNT)
    hyperparameters = {"r": SHAPE, "delta": RATE}
    if name == "ridge":
        return jaxsel.Ridge(**hyperparameters), Scales(np.ones(shape), -np.log(gammas), zeros)
    if name == "lasso":
        scales = Scales(rng.exponential(2, shape), -np.log(gammas), zeros)
        return jaxsel.Lasso(**hyperparameters), scales
    if name == "adaptive_lasso":
        squared_rates = rng.gamma(SHAPE, 1 / RATE, shape)
        scales = Scales(rng.exponential(2 / squared_rates), zeros, np.sqrt(squared_rates).mean(1))
        return jaxsel.AdaptiveLasso(**hyperparameters), scales
    if name == "elastic_net":
        # Draw from the lasso, and accept with the ridge's factor integrated over lambda2.
        count = 20 * CHAIN_COUNT
        squared_rates = rng.gamma(SHAPE, 1 / RATE, count)
        local = rng.exponential(2, (count, MARKER_COUNT))
        squares = np.sum(local * rng.normal(size=local.shape) ** 2, axis=1) / squared_rates
        ridge_shape = SHAPE + MARKER_COUNT / 2
        ratios = rng.gamma(ridge_shape, 1 / (RATE + squares / 2)) / squared_rates
        is_accepted = rng.random(count) < (1 + squares / (2 * RATE)) ** -ridge_shape
        scales = Scales(1 / (1 / local + ratios[:, None]), -np.log(squared_rates), ratios)
        indices = np.flatnonzero(is_accepted)[:CHAIN_COUNT]
        return jaxsel.ElasticNet(**hyperparameters), Scales(*(x[indices] for x in scales))
    if name == "horseshoe":
        log_global = np.log(rng.standard_cauchy(CHAIN_COUNT) ** 2) - 2
        return jaxsel.Horseshoe(), Scales(rng.standard_cauchy(shape) ** 2, log_global, zeros - 2)
    if name == "normal_gamma":
        local = np.maximum(rng.gamma(0.3, 1 / gammas[:, None], shape), SPIKE)
        return jaxsel.NormalGamma(shape=0.3, **hyperparameters), Scales(local, zeros, 1 / gammas)
    fractions = rng.beta(1, MARKER_COUNT - 1, CHAIN_COUNT)
    local = np.where(rng.random(shape) < fractions[:, None], 1 / gammas[:, None], SPIKE)
    scales = Scales(local, zeros, np.column_stack([fractions, 1 / gammas]))
    return jaxsel.SpikeAndSlab(expected_signals=1, **hyperparameters), scales


@pytest.mark.parametrize(
    "name",
    [
        *("ridge", "lasso", "adaptive_lasso", "elastic_net"),
        *("horseshoe", "normal_gamma", "spike_and_slab"),
    ],
)
def test_a_priors_updates_leave_the_prior_invariant(name):
    prior, start = draw_scales(name, np.random.default_rng(0))
    _, expected = draw_scales(name, np.random.default_rng(1))

    def transition(key, scales):
        update_key, noise_key = jax.random.split(key)
        uniforms = jax.random.uniform(noise_key, (MARKER_COUNT + 2,))
        coefficients = scales.variance**0.5 * jax.scipy.special.ndtri(uniforms[2:])
        scales = prior.update(update_key, scales, coefficients)
        if not isinstance(prior, AbstractGlobalPrior):
            return scales

        # The move of the collapsed sampler, without a likelihood.
        def compute_log_ratio(shift):
            shifted = scales._replace(log_global=scales.log_global + shift)
            return prior.compute_log_global_density(shifted) - prior.compute_log_global_density(
                scales
            )

        shift = sample_scalar_random_walk(compute_log_ratio, 4 * uniforms[:1] - 2, uniforms[1:2])
        return scales._replace(log_global=scales.log_global + shift)

    def extract_statistics(scales):
        variances = scales.local[:, 0] * np.exp(scales.log_global)
        extra = scales.extra.reshape(CHAIN_COUNT, -1).T
        return [variances, scales.local[:, 1], scales.log_global, *extra]

    end = apply_transitions(transition, start)
    assert not np.array_equal(extract_statistics(end)[0], extract_statistics(start)[0])
    for samples in zip(extract_statistics(end), extract_statistics(expected), strict=True):
        assert_same_distribution(*samples)
