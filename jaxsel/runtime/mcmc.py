"""Markov chain Monte Carlo as an algorithm: warm up, then sample until each fit has converged."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxsel.runtime.accelerator_chains import AcceleratorChains
from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, FinishedItems
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.chains import AbstractChains, SharedProblems
from jaxsel.runtime.cpu_chains import CPUChains
from jaxsel.runtime.draw_buffer import DrawBuffer
from jaxsel.runtime.stopping import SamplingOptions, StoppingRule
from jaxsel_kernels.sampler import AbstractSampler
from jaxsel_kernels.status import Status


class AbstractMCMC(AbstractAlgorithm):
    """Samples items that have ``keys`` of shape ``(chains, 2, 2)``, into a ``SamplingResult``.

    Convergence is checked on a schedule that depends only on ``rule`` and the kind of device, and a
    fit ends at the first check that it passes, so its result does not depend on its batch.

    With a ``summary_level``, the draws are summarized with intervals at that level. Unless
    ``keep_draws``, they never leave an accelerator. Of an item that has a ``scorer`` only the
    scores leave it, until ``load_arrays`` is called. ``specialize`` sets ``buffer``.
    """

    rule: StoppingRule
    summary_level: float | None = eqx.field(default=None, kw_only=True)
    keep_draws: bool = eqx.field(default=True, kw_only=True)
    buffer: DrawBuffer | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def prepare_problems(self, batch: Batch) -> tuple[AbstractSampler, PyTree]:
        """Return the sampler, and ``SharedProblems`` or the items' problems, stacked."""

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        if not backend.is_accelerator:
            return self
        return dataclasses.replace(self, buffer=DrawBuffer.create(self.rule, max_copies))

    def estimate_draw_bytes(self, quantity_count: int) -> int:
        """Return the peak memory of one fit's draws."""
        if self.buffer is None:
            return self.rule.estimate_draw_bytes(quantity_count)
        return self.buffer.estimate_bytes(quantity_count)

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        chains, windows = self._create_chains(batch)
        run, running = (
            batch.callback.resume(chains.init_state()),
            np.flatnonzero(batch.is_requested),
        )
        while run.window < len(windows):
            chains.tune(run)
            chains.run_window(run, running, windows[run.window])
            run.window += 1
            batch.callback.on_chunk(run, sum(windows))
            yield {}

        is_successful = jax.device_get(chains.tune(run))[running]
        yield dict.fromkeys(running[~is_successful].tolist(), (Status.NEEDS_FALLBACK, None))
        running = running[is_successful]

        if not run.check_at:
            chains.schedule_check(run)
        while running.size:
            while run.draw_count < run.check_at:
                chains.sample_chunk(run, running)
                planned_iterations = run.iteration + (run.check_at - run.draw_count) * run.thin
                batch.callback.on_chunk(run, planned_iterations)
                yield {}
            finished = chains.check_fits(run, running)
            running = np.setdiff1d(running, list(finished))
            if running.size:
                chains.schedule_check(run)
            else:
                batch.callback.on_end(run)
            yield finished

    def _create_chains(self, batch: Batch) -> tuple[AbstractChains, tuple[int, ...]]:
        """Return the chains, and the lengths of their warm-up windows."""
        sampler, problems = self.prepare_problems(batch)
        if not isinstance(problems, SharedProblems):
            problems = SharedProblems(problems, np.arange(len(batch.items), dtype=np.int32))
        options = SamplingOptions(self.rule, self.summary_level, self.keep_draws)
        if self.buffer is None:
            return CPUChains(sampler, problems, batch, options), sampler.windows
        return AcceleratorChains(sampler, problems, batch, options, self.buffer), sampler.windows
