"""Chains on a CPU: a thread for each group of chains, and draws in NumPy.

Arrays have the axes ``(fits, chains, ...)``; problems and tunings have no axis for chains.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsel.runtime.algorithm import Batch, FinishedItems
from jaxsel.runtime.callback import RunState
from jaxsel.runtime.chains import (
    AbstractChains,
    SamplingResult,
    SharedProblems,
    copy_entry,
    get_scorer,
    init_fit,
    tune_fits,
)
from jaxsel.runtime.compilation import CompiledFunction, vmap_over_batch
from jaxsel.runtime.draws import diagnose_fits, map_quantities
from jaxsel.runtime.keys import wrap_sampler_key
from jaxsel.runtime.stopping import SamplingOptions, is_converged
from jaxsel_kernels.diagnostics import summarize_draws
from jaxsel_kernels.sampler import CHUNK_DRAWS, AbstractSampler, Chunk, run_chunk, run_iteration
from jaxsel_kernels.status import Status

_tune_fits = CompiledFunction(tune_fits, uses_all_cores=True)


class CPUChains(AbstractChains):
    """A batch's chains in equal groups, each advanced by one compiled call on its own thread."""

    def __init__(
        self,
        sampler: AbstractSampler,
        problems: SharedProblems,
        batch: Batch,
        options: SamplingOptions,
    ) -> None:
        keys, backend = np.stack([item.keys for item in batch.items]), batch.backend
        chain_count = keys.shape[1]
        max_size = math.ceil(chain_count / backend.threads) if sampler.prefers_vmap else 1
        group_size = max(x for x in range(1, max_size + 1) if chain_count % x == 0)
        self._batch, self._options = batch, options
        self._sampler, self._problems, self._keys = backend.transfer_to_device(
            (sampler, problems, np.split(keys, chain_count // group_size, axis=1))
        )

    def init_state(self) -> RunState:
        arguments, keys = (self._batch.backend, self._sampler, self._problems), self._keys
        # Each program compiles while the next is traced.
        state, total = _init_chains.compile_ahead(*arguments, keys[0])
        tunings, _ = _tune_fits.compile_ahead(*arguments, [total] * len(keys), 1, 0)
        _advance_chains.compile_ahead(*arguments, tunings, keys[0], state, Chunk(0, 1, 1))
        groups = [_init_chains(*arguments, x) for x in keys]
        states, totals = zip(*groups, strict=True)
        return RunState(list(states), list(totals))

    def tune(self, run: RunState) -> Array:
        iteration_count = (1, *self._sampler.windows)[run.window]
        self._tunings, is_successful = _tune_fits(
            self._batch.backend,
            self._sampler,
            self._problems,
            run.totals,
            iteration_count,
            run.window,
        )
        return is_successful

    def run_window(self, run: RunState, fit_indices: np.ndarray, iteration_count: int) -> None:
        _, run.totals = self._advance(run, iteration_count)

    def schedule_check(self, run: RunState) -> None:
        rule = self._options.rule
        quantity_count = run.chunks[0].shape[1] if run.chunks else 1
        if not run.chunks:
            run.thin = rule.first_thin
        elif run.draw_count >= rule.get_capacity(quantity_count):
            run.chunks, run.thin = [run.chunks[0][..., 1::2]], 2 * run.thin
            run.draw_count //= 2
        run.check_at = rule.get_next_check(run.draw_count, run.thin, quantity_count)

    def sample_chunk(self, run: RunState, fit_indices: np.ndarray) -> None:
        draw_count = min(run.check_at - run.draw_count, CHUNK_DRAWS)
        groups, totals = jax.device_get(self._advance(run, draw_count * run.thin))
        run.chunks.append(np.concatenate(groups, axis=2)[..., :draw_count])
        run.draw_count += draw_count
        sums = [x for x in map(self._sampler.extract_running_sums, totals) if x is not None]
        if sums:
            run.batches.add(np.concatenate(sums, axis=1, dtype=float), draw_count * run.thin)

    def check_fits(self, run: RunState, fit_indices: np.ndarray) -> FinishedItems:
        rule, level, keep_draws = self._options
        draws, is_last = np.concatenate(run.chunks, axis=-1), rule.is_last(run.draw_count, run.thin)
        run.chunks = [draws]
        quantity_count = draws.shape[1] - self._sampler.undiagnosed_count
        parallel_map = self._batch.parallel_map
        diagnostics, is_finite = diagnose_fits(
            parallel_map, draws, fit_indices, quantity_count, is_last
        )
        averages = copy_entry(run.batches.compute_estimate(), fit_indices)
        has_converged: Any = is_converged(diagnostics).all(axis=1) & rule.is_precise(averages)
        rows = np.flatnonzero(is_finite & (has_converged | is_last))
        summaries = None
        if level is not None and rows.size:
            summarize, quantities = partial(summarize_draws, level=level), np.arange(quantity_count)
            summaries = map_quantities(
                parallel_map, summarize, draws, fit_indices[rows], quantities
            )
        finished: dict[int, tuple[Status, Any]] = dict.fromkeys(
            fit_indices[~is_finite].tolist(), (Status.NON_FINITE, None)
        )
        for position, (row, index) in enumerate(zip(rows, fit_indices[rows].tolist(), strict=True)):
            result = SamplingResult(
                iterations=run.draw_count * run.thin,
                thin=run.thin,
                diagnostics=copy_entry(diagnostics, row),
                averages=copy_entry(averages, row),
                draws=copy_entry(draws, index) if keep_draws else None,
                summary=copy_entry(summaries, position),
            )
            if (scorer := get_scorer(self._batch.items[index])) is not None:
                scores = scorer.score_fit(result.diagnostics, result.averages, result.summary)
                result = result._replace(scores=scores)
            finished[index] = Status.CONVERGED if has_converged[row] else Status.MAX_STEPS, result
        return finished

    def _advance(self, run: RunState, iteration_count: int) -> tuple[list, list]:
        """Advance ``run``; return each group's draws and its summed statistics."""
        thin = max(run.thin, math.ceil(iteration_count / CHUNK_DRAWS))
        backend = self._batch.backend
        chunk = backend.transfer_to_device(Chunk(run.iteration, iteration_count, thin))

        def advance_group(group: int) -> tuple:
            result = _advance_chains(
                backend,
                self._sampler,
                self._problems,
                self._tunings,
                self._keys[group],
                run.states[group],
                chunk,
            )
            # Waiting here keeps the work on this thread's core.
            return jax.block_until_ready(result)

        groups = self._batch.parallel_map(advance_group, range(len(self._keys)))
        run.states, draws, totals = map(list, zip(*groups, strict=True))
        run.iteration += iteration_count
        return draws, totals


@CompiledFunction
def _init_chains(sampler: AbstractSampler, problems: SharedProblems, keys: Array) -> PyTree:
    return problems.map_fits(partial(init_fit, sampler), keys)


@CompiledFunction
def _advance_chains(
    sampler: AbstractSampler,
    problems: SharedProblems,
    tunings: PyTree,
    keys: Array,
    states: PyTree,
    chunk: Chunk,
) -> tuple[PyTree, Array, PyTree]:
    """Return the states, the draws ``(fits, quantities, chains, draws)`` and the totals."""
    fit_problems, step_keys = problems.map_fits(lambda x: x), wrap_sampler_key(keys[:, :, 1])

    def step(iteration: Array, states: PyTree) -> tuple:
        def step_fit(problem: PyTree, tuning: PyTree, fit_keys: Array, fit_states: PyTree) -> tuple:
            step_chain = partial(run_iteration, sampler, iteration, problem, tuning)
            return vmap_over_batch(step_chain)(fit_keys, fit_states)

        return vmap_over_batch(step_fit)(fit_problems, tunings, step_keys, states)

    states, draws, totals = run_chunk(step, states, chunk)
    return states, draws.swapaxes(1, 2), totals
