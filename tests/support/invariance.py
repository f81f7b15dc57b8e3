"""Checking that a transition leaves a known target invariant.

Many chains start from exact draws of the target and take a few transitions. The results are then
again independent draws of the target, so no assumption about mixing is needed.
"""

import jax
from scipy import stats

from jaxsel_kernels.cpu import get_cpu_compiler_options

MIN_P_VALUE = 1e-4


def apply_transitions(transition, states, step_count=5):
    """Return the states after ``step_count`` calls of ``transition(key, state)`` each."""

    def run_chain(index, state):
        key = jax.random.fold_in(jax.random.key(0, impl="philox4x32"), index)
        keys = jax.random.split(key, step_count)
        return jax.lax.scan(lambda state, key: (transition(key, state), None), state, keys)[0]

    def run_chains(states):
        return jax.vmap(run_chain)(jax.numpy.arange(len(jax.tree.leaves(states)[0])), states)

    options = get_cpu_compiler_options(uses_all_cores=False) | {"xla_backend_optimization_level": 1}
    return jax.device_get(jax.jit(run_chains, compiler_options=options)(states))


def assert_distribution(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > MIN_P_VALUE


def assert_same_distribution(values, expected):
    assert stats.ks_2samp(values, expected, method="asymp").pvalue > MIN_P_VALUE
