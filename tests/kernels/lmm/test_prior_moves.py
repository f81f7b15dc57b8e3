"""A prior that is defined outside the package schedules its own moves."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel_kernels.cpu import get_cpu_compiler_options
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.sampler import LongitudinalSampler
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from tests.kernels.lmm.test_covariance import build_model
from tests.support.cohorts import ROLES, mixed_cohort


class CountingPrior(AbstractShrinkagePrior):
    """Counts its updates in the units digit of ``extra``, and its moves in higher digits."""

    name = "counting"
    reported = ()
    round_count = 2

    def update(self, key, scales, coef):
        return scales._replace(extra=scales.extra + 1)

    def report(self, scales):
        return ()

    def run_initial_moves(self, key, moves, state):
        return state._replace(
            scales=state.scales._replace(extra=jnp.full_like(state.noise_var, 100))
        )

    def run_move_round(self, keys, moves, state):
        state = super().run_move_round(keys, moves, state)
        return state._replace(scales=state.scales._replace(extra=state.scales.extra + 10))


def test_sampler_runs_the_moves_of_a_user_prior(x64):
    model, *_ = build_model(mixed_cohort(counts=(1, 2, 3, 4, 1, 70, 3, 16, 11)), ROLES, "none")
    sampler = LongitudinalSampler(CountingPrior(), CholeskySampler())

    @partial(jax.jit, compiler_options=get_cpu_compiler_options(uses_all_cores=False))
    def run_iteration(key, model):
        state, info = sampler.init(key, model)
        tuning = sampler.tune(model, sampler.extract_statistics(state, info), jnp.array(0))
        return sampler.step(key, model, tuning, state)[0].scales.extra

    np.testing.assert_array_equal(run_iteration(jax.random.key(0), model), 122)
