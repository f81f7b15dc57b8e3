"""Testing many replicates of a single-marker study in one fit, each as an outcome of its own."""

from dataclasses import dataclass
from typing import ClassVar

from jaxsel.differential.method import Differential, SweepOptions
from jaxsel.differential.result import DifferentialFit
from jaxsel.runtime.method_protocol import ReplicateResult, SummaryTable


@dataclass(frozen=True)
class ReplicatedOptions(SweepOptions):
    """Options under which the outcomes share no information."""

    is_replicated: ClassVar[bool] = True


class ReplicatedTest(Differential):
    """The t test of one coefficient in a linear mixed model, at the level ``alpha``."""

    options_type = ReplicatedOptions

    def summarize_fit(self, fit: DifferentialFit, keep_draws: bool) -> ReplicateResult:
        index = fit.hypotheses.names.index(
            self.options.coefficient or fit.schema.covariates[-1].name
        )
        is_selected = fit.analysis.coefficients.columns["p_value"][index] <= self.options.alpha
        return ReplicateResult(
            fit.converged, SummaryTable(fit.schema.marker_names, {"selected": is_selected})
        )
