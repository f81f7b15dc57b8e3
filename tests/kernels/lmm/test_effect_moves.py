"""The update of the groups' variances leaves the joint distribution intact (Geweke, 2004)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import configure_preprocessing
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler
from jaxsel_kernels.lmm.effect_moves import update_effect_ratios
from jaxsel_kernels.lmm.prepare import prepare
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.metropolis import fit_reference
from tests.support.invariance import apply_transitions, assert_distribution

CHAIN_COUNT, NOISE_SD = 4000, 0.5


def test_the_move_is_exact_even_on_a_surrogate_at_the_wrong_variance(x64):
    rng, rows, sampler = np.random.default_rng(0), np.arange(12), FixedGramSampler()
    table = pd.DataFrame({"id": rows // 2, "a": rows // 4, "b": rows % 2, "y": rng.normal(size=12)})
    options, config = ModelOptions.resolve(random_groups=["a", "b"]), SamplerConfig(sampler)
    data = preprocess_table(table, options, response="y", subject="id", markers=[])
    preprocessing = configure_preprocessing(data.options, config, Backend.choose())
    model = jax.jit(prepare)(preprocessing, data.visits.to_cohort(config))
    columns, layout = np.asarray(model.columns), model.covariance.layout
    subjects = np.asarray(layout.broadcast_to_rows(jnp.eye(6)) * layout.mask)

    position, zeros = rng.logistic(size=(CHAIN_COUNT, 2)), np.zeros(CHAIN_COUNT)
    effects = np.exp(position / 2).repeat([3, 2], axis=1) * rng.normal(size=(CHAIN_COUNT, 5))
    coef = NOISE_SD * np.pad(effects, [(0, 0), (1, 0)])
    residual = rng.normal(size=(CHAIN_COUNT, 6)) @ subjects
    residual = NOISE_SD * (residual + np.asarray(layout.mask) * rng.normal(size=residual.shape))
    noise_var = zeros + NOISE_SD**2
    start = LMMState(coef, residual, zeros[:, None], noise_var, None, zeros, position, zeros)
    responses = coef @ columns + residual

    def transition(key, carry):
        state, response, estimate = carry
        chain_model = eqx.tree_at(lambda x: x.response, model, response)
        surrogate = sampler.tune(chain_model, jnp.full(1, 2.0), estimate, jnp.array(True))
        statistics = sampler.compute_effect_statistics(chain_model, surrogate, state)
        reference = fit_reference(jnp.zeros(2), 4 * jnp.eye(2))
        state, _ = update_effect_ratios(key, chain_model, statistics, reference, surrogate, state)
        return state, response, estimate

    end, *_ = apply_transitions(transition, (start, responses, responses @ np.linalg.pinv(columns)))
    assert np.mean(end.effect_position != position) > 0.5
    np.testing.assert_allclose(end.residual, responses - end.coef @ columns, atol=1e-8)
    variances = NOISE_SD**2 * np.exp(end.effect_position).repeat([3, 2], axis=1)
    assert_distribution(end.effect_position.ravel(), stats.logistic())
    assert_distribution(np.sum(end.coef[:, 1:] ** 2 / variances, axis=1), stats.chi2(5))
    between_squares = np.sum((end.residual @ subjects.T) ** 2, axis=1) / (6 * NOISE_SD**2)
    assert_distribution(between_squares, stats.chi2(6))
