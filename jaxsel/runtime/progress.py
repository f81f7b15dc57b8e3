"""Progress bars."""

import sys
from typing import Any

from tqdm.auto import tqdm

from jaxsel.runtime.callback import RunState, SamplingCallback


class ProgressBar(tqdm):
    """A bar that also records, by fit, the completed and the planned iterations."""

    def __init__(self, **options: Any) -> None:
        super().__init__(dynamic_ncols=True, **options)
        self.progress_by_fit: dict[int, tuple[int, int]] = {}


def create_progress_bar(show: bool | None, **options: Any) -> ProgressBar:
    """Return a bar. If ``show`` is None it appears in a terminal or a notebook, not in a log."""
    if show is None:
        show = "ipykernel" in sys.modules or sys.stderr.isatty()
    return ProgressBar(disable=not show, **options)


class ProgressCallback(SamplingCallback):
    """Adds the iterations of fit ``index`` of ``count`` to a bar that concurrent fits share.

    The bar counts the iterations of all started fits, so its total grows until they converge.
    """

    def __init__(self, bar: ProgressBar, index: int, count: int) -> None:
        self._bar, self._index, self._count = bar, index, count

    def on_chunk(self, run: RunState, planned_iterations: int) -> None:
        with self._bar.get_lock():
            progress = self._bar.progress_by_fit
            progress[self._index] = run.iteration, planned_iterations
            if self._index == max(progress):
                stage = "Sampling" if run.draw_count else "Warming up"
                suffix = f" {self._index + 1} of {self._count}" * (self._count > 1)
                self._bar.set_description(stage + suffix, refresh=False)
            iterations, self._bar.total = map(sum, zip(*progress.values(), strict=True))
            self._bar.update(iterations - self._bar.n)
