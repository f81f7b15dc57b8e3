"""An iteration of the paired sampler whose elimination is not finite."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel_kernels.cpu import get_cpu_compiler_options
from jaxsel_kernels.paired.model import PairedPrior
from jaxsel_kernels.paired.prepare import PairedSample, prepare
from jaxsel_kernels.paired.sampler import MoveSchedule, PairedSampler


def test_overflow_keeps_the_model_and_reports_its_levels():
    rng = np.random.default_rng(0)
    sample = PairedSample(np.arange(6) < 3, np.zeros((0, 6)), rng.normal(size=(4, 1, 6)))

    def run_iteration(key, sample):
        one = jnp.ones(())
        prior = PairedPrior(
            jnp.full(1, jnp.inf), one, secondary_fraction=one, secondary_dispersion=one, max_size=2
        )
        sampler = PairedSampler(prior, MoveSchedule(2, 2, 2), is_accelerator=False)
        problem = prepare(sample, jnp.ones(6, bool), standardize=True)
        state, info = sampler.init(key, problem)
        state = state._replace(members=jnp.int32([2, 0]), levels=jnp.int32([1, 0]))
        tuning = sampler.tune(problem, sampler.extract_statistics(state, info), jnp.array(0))
        return sampler.step(key, problem, tuning, state)

    compiled = jax.jit(
        run_iteration, compiler_options=get_cpu_compiler_options(uses_all_cores=False)
    )
    state, info = compiled(jax.random.key(0), sample)
    assert (state.members.tolist(), state.levels.tolist()) == ([2, 0], [1, 0])
    assert np.isfinite(state.predictor).all()
    assert info.inclusion[:, 0].tolist() == [0, 0, 1, 0]
