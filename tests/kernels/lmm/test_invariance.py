"""Each transition of the mixed model leaves the joint distribution of data and parameters intact.

Every chain has its own response, drawn given parameters from the prior (Geweke, 2004). The
priors of the fixed effects and of the noise variance are improper but invariant under shifting
and scaling, so those start at 0 and 1, and only statistics that are invariant too are compared.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import configure_preprocessing
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.lmm import pair_moves, scale_moves
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.coefficient_samplers.collapsed import CollapsedSampler
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler
from jaxsel_kernels.lmm.prepare import prepare
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.metropolis import fit_reference
from jaxsel_kernels.priors.base import Scales
from tests.support.invariance import apply_transitions, assert_distribution

CHAIN_COUNT, SUBJECT_COUNT, VISIT_COUNT, MARKER_COUNT = 4000, 6, 2, 4
LOG_GLOBAL_CENTRE = -2.0
PRIOR = jaxsel.Horseshoe()
COEFFICIENT_SAMPLERS = {
    "direct": CholeskySampler(),
    "frozen": FixedGramSampler(),
    "collapsed": CollapsedSampler(),
}


@pytest.fixture(scope="module")
def models():
    """Return the same subject-level markers stored as dense columns, and in a subspace."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(SUBJECT_COUNT), VISIT_COUNT)
    markers = rng.normal(size=(SUBJECT_COUNT, MARKER_COUNT)) + rng.normal(size=(SUBJECT_COUNT, 1))
    table = pd.DataFrame(markers[ids]).add_prefix("m")
    table = table.assign(id=ids, t=rng.random(ids.size), y=rng.normal(size=ids.size))
    options = ModelOptions.resolve(process="none", trend="linear")
    visits = preprocess_table(table, options, response="y", subject="id", time="t").visits

    def prepare_model(sampler_config):
        config = configure_preprocessing(options, sampler_config, Backend.choose())
        return jax.device_get(jax.jit(prepare)(config, visits.to_cohort(sampler_config)))

    with jax.enable_x64(True):
        return prepare_model(SamplerConfig(FixedGramSampler())), prepare_model(
            SamplerConfig(CholeskySampler(), rank=1)
        )


def draw_states(model, design):
    """Draw parameters from the prior, and the residuals given them."""
    rng, shape = np.random.default_rng(1), (CHAIN_COUNT, MARKER_COUNT)
    ones, mask = model.covariance.ones, model.covariance.layout.mask
    position = rng.logistic(size=(CHAIN_COUNT, 1))
    log_global = LOG_GLOBAL_CENTRE + np.log(rng.standard_cauchy(CHAIN_COUNT) ** 2)
    local = rng.standard_cauchy(shape) ** 2
    markers = np.sqrt(local * np.exp(log_global)[:, None]) * rng.normal(size=shape)
    indicators = (
        np.asarray(model.covariance.layout.broadcast_to_rows(jnp.eye(SUBJECT_COUNT))) * ones
    )
    intercepts = np.exp(position / 2) * rng.normal(size=(CHAIN_COUNT, SUBJECT_COUNT))
    residual = intercepts @ indicators + mask * rng.normal(size=(CHAIN_COUNT, mask.size))
    coefficients = np.pad(markers, [(0, 0), (model.n_fixed, 0)])
    scales = Scales(local, log_global, np.full(CHAIN_COUNT, LOG_GLOBAL_CENTRE))
    zeros = np.zeros(CHAIN_COUNT)
    state = LMMState(coefficients, residual, position, zeros + 1, scales, zeros)
    return state, coefficients @ design + residual, indicators


def apply_transition(name, key, model, state, estimate):
    """``estimate`` of the coefficients depends on the response alone, like a warm-up mean."""
    if name in COEFFICIENT_SAMPLERS:
        coefficient_sampler = COEFFICIENT_SAMPLERS[name]
        size = coefficient_sampler.get_position(PRIOR, state).size
        reference = fit_reference(jnp.zeros(size), 4 * jnp.eye(size))
        tuning = coefficient_sampler.tune(model, jnp.zeros(1), estimate, is_final=jnp.array(True))
        return coefficient_sampler.update(key, model, PRIOR, reference, tuning, state)[0]
    whitening, indices = model.covariance.factorize_at(state.position), jnp.arange(MARKER_COUNT)
    information = jnp.full(MARKER_COUNT, 4.0)
    candidates = pair_moves.Candidates(indices, jnp.roll(indices, 1)[:, None], information)
    if name == "pairs":
        return pair_moves.update_pairs(key, model, PRIOR, candidates, whitening, state, None)
    if name == "strata":
        return pair_moves.update_strata(key, model, PRIOR, candidates, whitening, state)
    keys = jax.random.split(key)
    state = scale_moves.update_global_scale(keys[0], model, PRIOR, information, whitening, state)
    return scale_moves.update_intercept_ratio(keys[1], model, whitening, state)


@pytest.mark.parametrize("name", [*COEFFICIENT_SAMPLERS, "pairs", "strata", "scales"])
def test_a_transition_leaves_the_joint_distribution_invariant(name, models, monkeypatch, x64):
    # With fewer markers drawn than there are, their selection probabilities matter.
    for constant, value in {"N_PAIRS": 2, "N_DRAWN": 2, "PROMINENT_SHARE": 4}.items():
        monkeypatch.setattr(pair_moves, constant, value)
    model, design = models[name != "frozen"], models[0].columns
    start, responses, indicators = draw_states(model, design)

    def transition(key, carry):
        state, response, estimate = carry
        chain_model = eqx.tree_at(lambda x: x.response, jax.tree.map(jnp.asarray, model), response)
        return apply_transition(name, key, chain_model, state, estimate), response, estimate

    carry = start, responses, responses @ np.linalg.pinv(design)
    end, *_ = apply_transitions(transition, carry, step_count=3)
    assert np.mean((end.coef != start.coef).any(axis=1)) > 0.5
    noise_sd = np.sqrt(end.noise_var)[:, None]
    residual = (responses - end.coef @ design) / noise_sd
    np.testing.assert_allclose(end.residual / noise_sd, residual, rtol=1e-3, atol=0.05)

    variances = end.scales.local * np.exp(end.scales.log_global)[:, None]
    marker_squares = np.sum((end.coef[:, model.n_fixed :] / noise_sd) ** 2 / variances, axis=1)
    sum_squares = np.sum((residual @ indicators.T) ** 2, axis=1) / VISIT_COUNT
    between_squares = sum_squares / (1 + VISIT_COUNT * np.exp(end.position[:, 0]))
    within_squares = np.sum(residual**2, axis=1) - sum_squares
    global_scales = np.exp((end.scales.log_global - LOG_GLOBAL_CENTRE) / 2)
    assert_distribution(marker_squares, stats.chi2(MARKER_COUNT))
    assert_distribution(between_squares, stats.chi2(SUBJECT_COUNT))
    assert_distribution(within_squares, stats.chi2(SUBJECT_COUNT * (VISIT_COUNT - 1)))
    assert_distribution(end.position[:, 0], stats.logistic())
    assert_distribution(global_scales, stats.halfcauchy())
    assert_distribution(np.sqrt(end.scales.local[:, 0]), stats.halfcauchy())
