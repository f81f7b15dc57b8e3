import jax
import jax.numpy as jnp
import numpy as np

from jaxsel_kernels.metropolis import StudentTProposal, run_metropolis_steps


def test_a_run_of_steps_is_reversible(x64):
    """A move on a surrogate density relies on it. A pair of stationary states is exchangeable."""
    reference = StudentTProposal(jnp.array([2.0]), jnp.array([[0.4]]), jnp.array([[2.5]]))

    def run_steps(key, position):
        return run_metropolis_steps(
            key, lambda x: -x @ x / 2, jnp.subtract, position, reference, jnp.array(0.0)
        ).position

    count = 1_000_000
    starts = np.random.default_rng(0).normal(size=(count, 1))
    ends = jax.jit(jax.vmap(run_steps))(jax.random.split(jax.random.key(0), count), starts)
    edges = [-np.inf, -1, 0, 0.7, 1.4, 2, np.inf]
    flows = np.histogram2d(starts[:, 0], ends[:, 0], [edges, edges])[0]
    assert np.abs((flows - flows.T) / np.sqrt(flows + flows.T + 1)).max() < 4
