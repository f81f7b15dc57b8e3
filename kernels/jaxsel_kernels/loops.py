"""Iterating until convergence, with few synchronizations between an accelerator and its host."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

# A GPU copies the predicate of a `while_loop` to the host on every trip, and waits. A loop with a
# static trip count has no such wait.
STEPS_PER_SYNCHRONIZATION = 20
# The fraction of a batch that `iterate_in_slots` advances at a time. The slowest graphical lasso
# path of a study takes about 4/3 of the mean number of steps, so this adds few sequential steps.
SLOT_FRACTION = 0.75
# A smaller batch takes about as long as this many problems, so it runs whole.
MIN_SLOT_COUNT = 32

Problem = TypeVar("Problem")
State = TypeVar("State")


def iterate_while(
    is_running: Callable[[State], Bool[Array, ""]],
    step: Callable[[State], State],
    state: State,
    block_steps: int = STEPS_PER_SYNCHRONIZATION,
) -> State:
    """``lax.while_loop``, with the same result, synchronizing once in ``block_steps`` steps.

    Steps past the end of a block's last running step are computed and discarded.
    """

    def run_masked_step(_: int, state: State) -> State:
        return jax.tree.map(partial(jnp.where, is_running(state)), step(state), state)

    def run_block(state: State) -> State:
        return jax.lax.fori_loop(0, block_steps, run_masked_step, state)

    return jax.lax.while_loop(is_running, step if block_steps == 1 else run_block, state)


def iterate_in_slots(
    count_remaining: Callable[[Problem, State], Int[Array, ""]],
    run_block: Callable[[Problem, State], State],
    problem: Problem,
    state: State,
) -> State:
    """Apply ``run_block`` while ``count_remaining`` is positive. Neither may close over an array.

    A vmapped ``while_loop`` computes every problem until the slowest ends. Under ``vmap``, this
    loop computes only the ``SLOT_FRACTION`` of them that have the most work remaining.
    """

    @partial(jax.jit, inline=True)
    def run_masked_block(problem: Problem, state: State) -> State:
        is_running = count_remaining(problem, state) > 0
        return jax.tree.map(partial(jnp.where, is_running), run_block(problem, state), state)

    @custom_vmap
    def iterate_stack(problems: Problem, states: State) -> State:
        count_all = partial(jax.vmap(count_remaining), problems)
        size = len(jax.tree.leaves(states)[0])
        slot_count = max(MIN_SLOT_COUNT, math.ceil(SLOT_FRACTION * size))

        def advance(states: State) -> State:
            if slot_count >= size:
                return jax.vmap(run_masked_block)(problems, states)
            _, indices = jax.lax.top_k(count_all(states), slot_count)
            slots = jax.tree.map(lambda x: x[indices], (problems, states))
            updated = jax.vmap(run_masked_block)(*slots)
            return jax.tree.map(
                lambda x, y: x.at[indices].set(y, unique_indices=True), states, updated
            )

        return jax.lax.while_loop(lambda x: jnp.any(count_all(x) > 0), advance, states)

    @iterate_stack.def_vmap
    def merge_axes(size: int, is_batched: list, *arguments: Any) -> tuple[State, State]:
        def merge(x: Array, has_axis: bool) -> Array:
            return jax.lax.collapse(x if has_axis else jax.lax.broadcast(x, (size,)), 0, 2)

        states = iterate_stack(*jax.tree.map(merge, list(arguments), list(is_batched)))
        states = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), states)
        return states, jax.tree.map(lambda _: True, states)

    stack = jax.tree.map(lambda x: jnp.asarray(x)[None], (problem, state))
    return jax.tree.map(lambda x: x[0], iterate_stack(*stack))
