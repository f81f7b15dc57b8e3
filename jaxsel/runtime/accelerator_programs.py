"""The compiled programs that start, advance and check a batch's chains on an accelerator.

Every fit's state stays on the device, with the axes ``(fits, subchains, ...)``. A call computes
only the fits that its ``slots`` name, and ignores a slot whose index is past the last fit.
"""

import math
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxsel.runtime.batch_means import compute_averages, merge_sums
from jaxsel.runtime.chains import (
    AbstractScorer,
    SharedProblems,
    build_problem,
    init_fit,
    take_entry,
    tune_fits,
)
from jaxsel.runtime.compilation import CompiledFunction, vmap_over_batch
from jaxsel.runtime.draw_buffer import DrawBuffer
from jaxsel.runtime.keys import wrap_sampler_key
from jaxsel.runtime.stopping import SamplingOptions, is_converged
from jaxsel_kernels.diagnostics import compute_nested_diagnostics, summarize_draws
from jaxsel_kernels.sampler import AbstractSampler, Chunk, run_chunk, run_iteration
from jaxsel_kernels.status import Status

# Diagnosing a block of draws takes about 20 copies of it.
BLOCK_ELEMENTS = 2**24

tune_chains = CompiledFunction(tune_fits)


class DeviceState(NamedTuple):
    """The subchains' states, their stored draws, and their batch sums if the sampler has any."""

    chains: PyTree
    draws: Float[Array, "fits subchains quantities length"]
    sums: Float[Array, "fits subchains batches averages"] | None


class StorageUpdate(NamedTuple):
    """How a chunk is stored.

    ``draw_indices`` select from the stored draws followed by the chunk's, and ``merge_matrix`` is
    for ``merge_sums``. Only warm-up replaces the totals, from which the tuning follows.
    """

    draw_indices: ArrayLike
    merge_matrix: ArrayLike
    is_warmup: ArrayLike


class CheckOutput(NamedTuple):
    """The fields of a ``SamplingResult`` that are arrays."""

    diagnostics: Any
    averages: Any
    draws: Any
    summary: Any
    scores: Any


@CompiledFunction
def start_chains(
    sampler: AbstractSampler, problems: SharedProblems, keys: Array, *, buffer: DrawBuffer
) -> tuple[PyTree, DeviceState, PyTree]:
    """Return the data sets if they had to be prepared, the state, and the first totals."""
    data = None
    if problems.prepare is not None:
        data = problems.prepare(**problems.data)
        problems = SharedProblems(data, problems.data_indices, problems.arguments)

    def start_fit(problem: PyTree, fit_keys: Array) -> tuple[DeviceState, PyTree]:
        # The subchains of a chain start at one point, which nested R-hat requires.
        chains, totals = jax.tree.map(
            lambda x: jnp.repeat(x, buffer.subchain_count, axis=0),
            init_fit(sampler, problem, fit_keys),
        )
        draws = jax.vmap(partial(sampler.extract_draw, problem))(chains)
        sums = jax.tree.map(
            lambda x: jnp.zeros((len(x), buffer.batch_count, x.shape[1]), x.dtype),
            sampler.extract_running_sums(totals),
        )
        return DeviceState(
            chains, jnp.zeros((*draws.shape, buffer.length), draws.dtype), sums
        ), totals

    state, totals = problems.map_fits(start_fit, keys)
    return data, state, totals


@partial(CompiledFunction, donate_argnum=4)
def advance_slots(
    sampler: AbstractSampler,
    problems: SharedProblems,
    tunings: PyTree,
    keys: Array,
    carry: tuple[DeviceState, PyTree],
    slots: Int[Array, "rows fits_per_row"],
    chunk: Chunk,
    update: StorageUpdate,
) -> tuple[DeviceState, PyTree]:
    """Advance the state and the totals. The fits in a row share each pass over one data set."""
    data = vmap_over_batch(problems.get_data)(slots[:, 0])
    gather = vmap_over_batch(
        vmap_over_batch(partial(take_entry, (problems.arguments, tunings, keys, carry)))
    )
    arguments, tunings, keys, (state, totals) = gather(slots)
    step_keys = wrap_sampler_key(keys[..., 1, :])
    if (subchain_count := state.draws.shape[2] // keys.shape[2]) > 1:
        split = jax.vmap(partial(jax.random.split, num=subchain_count))
        step_keys = split(step_keys.ravel()).reshape(*slots.shape, -1)

    def step(iteration: Array, chains: PyTree) -> tuple:
        def step_row(row_data: PyTree, row: tuple) -> tuple:
            return vmap_over_batch(partial(_step_fit, sampler, iteration, row_data))(row)

        return vmap_over_batch(step_row)(data, (arguments, tunings, step_keys, chains))

    chains, draws, new_totals = run_chunk(step, state.chains, chunk)
    draws = jnp.concatenate([state.draws, draws], axis=-1)[..., update.draw_indices]
    new_sums = sampler.extract_running_sums(new_totals)
    sums = None if new_sums is None else merge_sums(update.merge_matrix, state.sums, new_sums)
    totals = jax.tree.map(partial(jnp.where, update.is_warmup), new_totals, totals)
    updated = DeviceState(chains, draws, sums), totals
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), carry, updated)


# `jit` caches the trace, which the programs for both numbers of slots then share.
@partial(jax.jit, inline=True)
def _step_fit(sampler: AbstractSampler, iteration: Array, data: PyTree, fit: tuple) -> tuple:
    arguments, tuning, keys, chains = fit
    problem = build_problem(data, arguments)
    return jax.vmap(partial(run_iteration, sampler, iteration, problem, tuning))(keys, chains)


@CompiledFunction
def check_slots(
    state: DeviceState,
    slots: Int[Array, "rows slots"],
    batch_lengths: Array,
    scorers: AbstractScorer | None,
    *,
    options: SamplingOptions,
    undiagnosed_count: int,
) -> tuple[Int[Array, "rows slots"], list[CheckOutput]]:
    """Return each fit's ``Status``, which is ``MAX_STEPS`` if unconverged, and each row's results.

    Rows without a fit are skipped. Each row has its own arrays, to be transferred alone.
    """
    check = partial(_check_row, state, batch_lengths, scorers, options, undiagnosed_count)
    check_row = jax.jit(check, inline=True)
    zeros = jax.tree.map(jnp.zeros_like, check_row.eval_shape(slots[0]))
    statuses, outputs = jax.lax.map(
        lambda row: jax.lax.cond(row[0] < len(state.draws), check_row, lambda _: zeros, row), slots
    )
    return statuses, [jax.tree.map(itemgetter(row), outputs) for row in range(len(slots))]


def _check_row(
    state: DeviceState,
    batch_lengths: Array,
    scorers: AbstractScorer | None,
    options: SamplingOptions,
    undiagnosed_count: int,
    slots: Int[Array, " slots"],
) -> tuple[Int[Array, " slots"], CheckOutput]:
    rule, level, keep_draws = options
    draws, sums, scorers = jax.tree.map(
        lambda x: x.at[slots].get(mode="clip"), (state.draws, state.sums, scorers)
    )
    slot_count, _, quantity_count, length = draws.shape
    nested = draws.swapaxes(1, 2).reshape(slot_count, quantity_count, rule.chains, -1, length)
    diagnosed = nested[:, : quantity_count - undiagnosed_count]

    def process_block(block: Array) -> tuple:
        joined = block.reshape(len(block), rule.chains, -1)
        summary = None if level is None else summarize_draws(joined, level)
        return compute_nested_diagnostics(block), summary

    diagnostics, summary = _map_quantities(process_block, diagnosed)
    averages = None
    if sums is not None:
        averages = compute_averages(sums, batch_lengths)
        by_chain = averages.by_chain.reshape(slot_count, rule.chains, -1, sums.shape[-1])
        averages = averages._replace(by_chain=by_chain.mean(axis=2))
    has_converged = is_converged(diagnostics).all(axis=1) & rule.is_precise(averages)
    statuses = jnp.select(
        [~jnp.isfinite(diagnosed[..., -1]).all(axis=(1, 2, 3)), has_converged],
        [int(Status.NON_FINITE), int(Status.CONVERGED)],
        int(Status.MAX_STEPS),
    )
    draws = nested.reshape(*nested.shape[:3], -1) if keep_draws else None
    scores = None
    if scorers is not None:
        scores = jax.vmap(type(scorers).score_fit)(scorers, diagnostics, averages, summary)
    return statuses, CheckOutput(diagnostics, averages, draws, summary, scores)


def _map_quantities(function: Any, draws: Array) -> PyTree:
    """Apply ``function`` to equal blocks of the rows that the first two axes index."""
    rows = draws.reshape(-1, *draws.shape[2:])
    block_count = math.ceil(rows.size / BLOCK_ELEMENTS)
    padded = jnp.pad(rows, [(0, -len(rows) % block_count), *[(0, 0)] * (rows.ndim - 1)])
    results = jax.lax.map(function, padded.reshape(block_count, -1, *rows.shape[1:]))
    return jax.tree.map(lambda x: x.ravel()[: len(rows)].reshape(draws.shape[:2]), results)
