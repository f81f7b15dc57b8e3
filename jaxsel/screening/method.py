"""The screen as a method in sweeps."""

import abc

import numpy as np

from jaxsel.data.design import Design
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import (
    AbstractBuiltInMethod,
    AbstractSimulator,
    Replicate,
    ReplicateResult,
    SummaryTable,
)
from jaxsel.screening.fit import run_screen, screen_frame
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.result import ScreenResult


class AbstractDesignSimulator(AbstractSimulator):
    """A simulator whose data sets may be fitted without a table."""

    @abc.abstractmethod
    def simulate_design(self, key: np.ndarray, trend: str) -> Design | None:
        """Return the design that reading the table of ``key`` with ``trend`` would give.

        Return None if the response is not continuous.
        """


def get_simulated_design(replicate: Replicate, trend: str) -> Design | None:
    """Return the replicate's design, which its methods share, or None if it needs a table."""
    if not isinstance(replicate.simulator, AbstractDesignSimulator):
        return None
    if (cache_key := ("design", trend)) not in replicate.cache:
        replicate.cache[cache_key] = replicate.simulator.simulate_design(replicate.key, trend)
    return replicate.cache[cache_key]


class Screen(AbstractBuiltInMethod):
    """``screen`` with the given options, for a ``Study``. The data set names the columns."""

    name, options_type = "screen", ScreenOptions
    runs_concurrently = True

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[ScreenResult]:
        options = self.options
        needs_table = (
            options.has_process
            or options.time_interactions
            or options.log2
            or options.random_groups
            or options.chosen_family != "gaussian"
            or options.case is not None
        )
        if not needs_table and (design := get_simulated_design(replicate, options.trend)):
            return (yield from screen_frame(design, lambda x: design.markers[:, x], options))
        dataset = replicate.get_dataset()
        # The robust test allows for random slopes, and the other methods have none.
        columns = {role: x for role, x in dataset.columns.items() if role != "random_slopes"}
        return (yield from run_screen(dataset.table, options, **columns))

    def summarize_fit(self, fit: ScreenResult, keep_draws: bool) -> ReplicateResult:
        return ReplicateResult(fit.converged, SummaryTable(fit.schema.marker_names, fit.table))
