import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel_kernels.loops import iterate_in_slots, iterate_while


@pytest.mark.parametrize("block_steps", [1, 20])
def test_blocks_of_steps_stop_where_single_steps_do(block_steps):
    def count_halvings(start):
        return iterate_while(
            lambda state: state[0] > 1,
            lambda state: (state[0] / 2, state[1] + 1),
            (start, 0),
            block_steps,
        )[1]

    exponents = np.array([0, 1, 19, 20, 21, 45])
    np.testing.assert_array_equal(jax.vmap(count_halvings)(jnp.array(2.0**exponents)), exponents)


def test_slots_give_each_problem_its_own_result_and_skip_finished_problems():
    computed = []

    def run_block(problem, state):
        jax.debug.callback(lambda _: computed.append(1), state[0])
        return state[0] + 1, state[1] * problem[1]

    def compute_power(exponent):
        start = jnp.int32(0), jnp.float32(1)
        return iterate_in_slots(
            lambda problem, state: problem[0] - state[0], run_block, (exponent, 2.0), start
        )[1]

    exponents = np.tile(np.array([0, 12, 9, 8, 10, 11, 12, 10], np.int32), (10, 1))
    np.testing.assert_array_equal(jax.vmap(jax.vmap(compute_power))(exponents), 2.0**exponents)
    jax.effects_barrier()
    # A vmapped while_loop would compute 80 × 12 blocks.
    assert len(computed) == exponents.sum()
    assert compute_power(exponents[0, 1]) == 2.0**12
