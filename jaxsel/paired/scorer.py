"""Scoring a sweep's paired fit from its running sums."""

from typing import Any

import equinox as eqx
from jaxtyping import Float

from jaxsel.paired.inclusion import PosteriorProbabilities
from jaxsel.results.array_metrics import PAIR_METRICS, SELECTION_METRICS, MarkerArrays
from jaxsel.results.posterior import find_worst_diagnostics
from jaxsel.runtime.batch_means import MonteCarloEstimate
from jaxsel.runtime.chains import AbstractScorer, FitScores
from jaxsel_kernels.diagnostics import Diagnostics


class PairedScorer(AbstractScorer):
    """Selects markers of the ``shape`` ``(clusters, width)`` at the rate ``fdr``.

    Without ``true_values`` it computes no metric.
    """

    true_values: Float[Any, " markers"] | None
    shape: tuple[int, ...] = eqx.field(static=True)
    fdr: float | None = eqx.field(static=True)

    def score_fit(
        self, diagnostics: Diagnostics, averages: MonteCarloEstimate, summary: None
    ) -> FitScores:
        probabilities = PosteriorProbabilities(averages, self.shape)
        is_selected = probabilities.select_markers(self.fdr)
        metrics = MarkerArrays(self.true_values, is_selected.T.ravel()).compute_metrics(
            () if self.true_values is None else SELECTION_METRICS + PAIR_METRICS
        )
        details = find_worst_diagnostics(diagnostics) | probabilities.get_run_details()
        return FitScores(is_selected, metrics, details)
