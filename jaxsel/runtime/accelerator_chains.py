"""Chains on an accelerator: which fits each compiled call computes, and what it transfers."""

import importlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsel.runtime.accelerator_programs import (
    CheckOutput,
    StorageUpdate,
    advance_slots,
    check_slots,
    start_chains,
    tune_chains,
)
from jaxsel.runtime.algorithm import Batch, FinishedItems
from jaxsel.runtime.batch_means import BatchMeansAccumulator
from jaxsel.runtime.callback import RunState
from jaxsel.runtime.chains import (
    AbstractChains,
    SamplingResult,
    SharedProblems,
    copy_entry,
    get_scorer,
)
from jaxsel.runtime.compilation import stack_pytrees
from jaxsel.runtime.draw_buffer import DrawBuffer
from jaxsel.runtime.stopping import SamplingOptions
from jaxsel_kernels.sampler import CHUNK_DRAWS, AbstractSampler, Chunk
from jaxsel_kernels.status import Status

# A batch has a second, small program, for this fraction of its fits.
SMALL_CALL_FRACTION = 1 / 10
# A smaller call would not be faster, as launches dominate its time.
MIN_SMALL_CALL_SIZE = 8
# With a smaller fraction of its fits running, a batch is advanced in small calls.
MIN_RUNNING_FRACTION = 0.6
# Between two calls a run can be cancelled or saved.
MAX_CHUNK_ITERATIONS = 500


@dataclass(frozen=True)
class DeferredArray:
    """One fit's array, which stays on the device until NumPy reads one of any fit in its check."""

    get_leaves: Callable[[], list[np.ndarray]]
    leaf_index: int
    column: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.get_leaves()[self.leaf_index][self.column], dtype)


class SlotPlanner:
    """Assigns running fits to the slots of one of two compiled programs.

    The large program has a row of slots for each data set. Once many fits have ended, the others
    take turns in the small one, which has one fit per row.
    """

    def __init__(self, data_indices: np.ndarray, is_requested: np.ndarray, data_count: int) -> None:
        self._fit_count = data_indices.size
        rows = defaultdict(list)
        for index in np.flatnonzero(is_requested).tolist():
            rows[data_indices[index]].append(index)
        width = max(self._fit_count // data_count, *map(len, rows.values()))
        # Unused slots index past the last fit.
        self.all_slots = np.full((data_count, width), self._fit_count, np.int32)
        for data_index, row in rows.items():
            self.all_slots[data_index, : len(row)] = row
        small_size = max(math.ceil(SMALL_CALL_FRACTION * self._fit_count), MIN_SMALL_CALL_SIZE)
        self.small_size = min(small_size, self._fit_count)

    @property
    def has_small_program(self) -> bool:
        """Whether the batch is large enough for a second program."""
        return self.small_size < MIN_RUNNING_FRACTION * self.all_slots.size

    def plan_calls(self, fit_indices: np.ndarray) -> list[np.ndarray]:
        """Return the slots of each call that advances ``fit_indices``."""
        if self.has_small_program and fit_indices.size < MIN_RUNNING_FRACTION * self.all_slots.size:
            return [x[:, None] for x in self.split_fits(fit_indices) if x[0] < self._fit_count]
        return [self.all_slots]

    def split_fits(self, fit_indices: np.ndarray) -> np.ndarray:
        """Return ``fit_indices`` in rows of ``small_size``, as many as all fits would take."""
        row_count = math.ceil(self._fit_count / self.small_size)
        slots = np.full(row_count * self.small_size, self._fit_count, np.int32)
        slots[: fit_indices.size] = fit_indices
        return slots.reshape(row_count, -1)


class AcceleratorChains(AbstractChains):
    """A batch's chains and draws, all on the device. Only statuses and final results leave it."""

    def __init__(
        self,
        sampler: AbstractSampler,
        problems: SharedProblems,
        batch: Batch,
        options: SamplingOptions,
        buffer: DrawBuffer,
    ) -> None:
        # Importing blackjax computes a constant, which during a trace would keep a tracer.
        with jax.transfer_guard("allow"):
            importlib.import_module("blackjax.diagnostics")
        self._batch, self._backend, self._buffer = batch, batch.backend, buffer
        self._data_indices = np.asarray(problems.data_indices)
        self._sampler, self._problems, self._keys = batch.backend.transfer_to_device(
            (sampler, problems, np.stack([item.keys for item in batch.items]))
        )
        self._check_options = {"options": options, "undiagnosed_count": sampler.undiagnosed_count}
        self._draw_indices = np.arange(buffer.length)
        self._scorers = batch.backend.transfer_to_device(
            stack_pytrees(list(map(get_scorer, batch.items)))
        )

    def init_state(self) -> RunState:
        arguments = self._backend, self._sampler, self._problems, self._keys
        data, state, totals = start_chains.compile_ahead(*arguments, buffer=self._buffer)
        self._set_data(data)
        data_count = len(jax.tree.leaves(self._problems.data)[0])
        self._planner = SlotPlanner(self._data_indices, self._batch.is_requested, data_count)
        self._compile_ahead(state, totals)
        data, state, totals = start_chains(*arguments, buffer=self._buffer)
        self._set_data(data)
        batches = BatchMeansAccumulator(np.zeros(self._buffer.batch_count))
        return RunState([state], [totals], batches=batches)

    def tune(self, run: RunState) -> Array:
        iteration_count = (1, *self._sampler.windows)[run.window]
        # The old tunings would otherwise take memory beside the new.
        self._tunings = None
        self._tunings, is_successful = tune_chains(
            self._backend, self._sampler, self._problems, run.totals, iteration_count, run.window
        )
        return is_successful

    def run_window(self, run: RunState, fit_indices: np.ndarray, iteration_count: int) -> None:
        chunk = Chunk(run.iteration, iteration_count, math.ceil(iteration_count / CHUNK_DRAWS))
        self._advance(run, fit_indices, chunk, self._create_warmup_update())

    def schedule_check(self, run: RunState) -> None:
        run.thin = self._buffer.get_next_thin(run.thin if run.draw_count else 0)
        iteration_count = run.iteration - sum(self._sampler.windows)
        retained = self._buffer.select_retained_draws(iteration_count, run.thin)
        # The next chunk's call moves them, so no program is needed for that.
        self._draw_indices[: retained.size] = retained
        run.draw_count, run.check_at = retained.size, self._buffer.length

    def sample_chunk(self, run: RunState, fit_indices: np.ndarray) -> None:
        length, start = self._buffer.length, run.draw_count
        max_count = min(CHUNK_DRAWS, math.ceil(MAX_CHUNK_ITERATIONS / run.thin))
        count = min(length - start, max_count)
        draw_indices, self._draw_indices = self._draw_indices, np.arange(length)
        draw_indices[start : start + count] = length + np.arange(count)
        update = StorageUpdate(draw_indices, run.batches.plan_merge(count * run.thin), False)
        self._advance(run, fit_indices, Chunk(run.iteration, count * run.thin, run.thin), update)
        run.draw_count += count

    def check_fits(self, run: RunState, fit_indices: np.ndarray) -> FinishedItems:
        buffer, (state,), finished = self._buffer, run.states, dict[int, tuple[Status, Any]]()
        is_last = buffer.get_next_thin(run.thin) == run.thin
        iterations = buffer.subchain_count * (run.iteration - sum(self._sampler.windows))
        slots = self._planner.split_fits(fit_indices)
        statuses, outputs = check_slots(
            self._backend, state, slots, run.batches.lengths, self._scorers, **self._check_options
        )
        statuses = jax.device_get(statuses)
        has_ended = (slots < self._data_indices.size) & (is_last | (statuses != Status.MAX_STEPS))
        rows = {row: outputs[row] for row in np.flatnonzero(has_ended.any(axis=1)).tolist()}
        get_output = _transfer_outputs(rows)
        for row, column in np.argwhere(has_ended).tolist():
            status = Status(statuses[row, column])
            result = SamplingResult(iterations, run.thin, *get_output(row, column))
            finished[int(slots[row, column])] = (
                status,
                None if status == Status.NON_FINITE else result,
            )
        return finished

    def _set_data(self, data: Any) -> None:
        if data is not None:
            problems = self._problems
            self._problems = SharedProblems(data, problems.data_indices, problems.arguments)

    def _create_warmup_update(self) -> StorageUpdate:
        count = self._buffer.batch_count
        return StorageUpdate(np.arange(self._buffer.length), np.eye(count, count + 1), True)

    def _compile_ahead(self, state: Any, totals: Any) -> None:
        """Start compiling the other programs, for the shapes of ``state`` and ``totals``."""
        backend, planner = self._backend, self._planner
        tunings, _ = tune_chains.compile_ahead(
            backend, self._sampler, self._problems, [totals], 1, 0
        )

        def compile_advance(slots: np.ndarray) -> None:
            advance_slots.compile_ahead(
                backend,
                self._sampler,
                self._problems,
                tunings,
                self._keys,
                (state, totals),
                slots,
                Chunk(0, 1, 1),
                self._create_warmup_update(),
            )

        compile_advance(planner.all_slots)
        slots, lengths = planner.split_fits(np.arange(1)), np.zeros(self._buffer.batch_count)
        check_slots.compile_ahead(
            backend, state, slots, lengths, self._scorers, **self._check_options
        )
        if planner.has_small_program and self._buffer.rule.draws is None:
            compile_advance(slots[0, :, None])

    def _advance(
        self, run: RunState, fit_indices: np.ndarray, chunk: Chunk, update: StorageUpdate
    ) -> None:
        carry = run.states.pop(), run.totals.pop()
        device_chunk, update = self._backend.transfer_to_device((chunk, update))
        for slots in self._planner.plan_calls(fit_indices):
            carry = advance_slots(
                self._backend,
                self._sampler,
                self._problems,
                self._tunings,
                self._keys,
                carry,
                slots,
                device_chunk,
                update,
            )
        # Waiting keeps progress, checkpoints and cancellation in step with the device.
        run.states, run.totals = ([x] for x in jax.block_until_ready(carry))
        run.iteration += chunk.iteration_count  # type: ignore[assignment]


def _transfer_outputs(rows: dict[int, CheckOutput]) -> Callable[[int, int], CheckOutput]:
    """Return the function from a slot's row and column to its output.

    If there are scores only they are transferred, and the other arrays are deferred.
    """
    if all(output.scores is None for output in rows.values()):
        outputs = jax.device_get(rows)
        return lambda row, column: copy_entry(outputs[row], column)
    scores = jax.device_get({row: output.scores for row, output in rows.items()})
    leaves, structure = jax.tree.flatten({row: x._replace(scores=None) for row, x in rows.items()})
    get_leaves = cache(partial(jax.device_get, leaves))
    leaf_indices = jax.tree.unflatten(structure, range(len(leaves)))

    def get_output(row: int, column: int) -> CheckOutput:
        output = jax.tree.map(lambda x: DeferredArray(get_leaves, x, column), leaf_indices[row])
        return output._replace(scores=copy_entry(scores[row], column))

    return get_output
