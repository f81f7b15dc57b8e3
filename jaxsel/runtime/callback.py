"""The state of a sampler's run, and the callback that observes it between chunks."""

from dataclasses import dataclass, field
from typing import Any

from jaxtyping import PyTree

from jaxsel.runtime.batch_means import BatchMeansAccumulator


@dataclass
class RunState:
    """Everything needed to continue a run.

    ``states`` and ``totals`` have one entry for each group of chains. ``totals`` are from the
    warm-up window that ended last, and the current tuning follows from them. Each chain has
    ``draw_count`` stored draws. On a CPU they are in ``chunks``, with axes
    ``(fits, quantities, chains, draws)``, and on an accelerator in ``states``.
    """

    states: list[PyTree]
    totals: list[PyTree]
    chunks: list[Any] = field(default_factory=list)
    window: int = 0
    iteration: int = 0
    thin: int = 1
    draw_count: int = 0
    check_at: int = 0
    batches: BatchMeansAccumulator = field(default_factory=BatchMeansAccumulator)


class SamplingCallback:
    """Observes one batch. This base class does nothing."""

    def begin_attempt(self) -> bool:
        """Called before the algorithm and before each fallback. False skips to the next one."""
        return True

    def resume(self, initial: RunState) -> RunState:
        """Return the state to start from."""
        return initial

    def on_chunk(self, run: RunState, planned_iterations: int) -> None:
        """Called with the iteration at which convergence will next be checked."""

    def on_end(self, run: RunState) -> None:
        """Called when every fit has ended."""
