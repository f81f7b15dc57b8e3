"""Scoring a sweep's longitudinal fit from its summary."""

from typing import Any

from jaxtyping import Float, Int

from jaxsel.results.array_metrics import COEFFICIENT_METRICS, SELECTION_METRICS, MarkerArrays
from jaxsel.results.posterior import excludes_zero, find_worst_diagnostics
from jaxsel.runtime.chains import AbstractScorer, FitScores
from jaxsel_kernels.diagnostics import Diagnostics, DrawSummary


class LMMScorer(AbstractScorer):
    """Each marker's true coefficient, and its index among the sampler's quantities."""

    true_values: Float[Any, " markers"]
    indices: Int[Any, " markers"]

    def score_fit(
        self, diagnostics: Diagnostics, averages: None, summary: DrawSummary
    ) -> FitScores:
        columns = {name: x[self.indices] for name, x in summary._asdict().items()}
        markers = MarkerArrays(self.true_values, excludes_zero(summary)[self.indices], columns)
        metrics = markers.compute_metrics(SELECTION_METRICS + COEFFICIENT_METRICS)
        return FitScores(markers.is_selected, metrics, find_worst_diagnostics(diagnostics))
