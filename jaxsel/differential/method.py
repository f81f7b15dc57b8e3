"""The differential analysis as a method in sweeps."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxsel.data.roles import Names, as_list
from jaxsel.differential.fit import run_differential
from jaxsel.differential.options import DifferentialOptions
from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import check_choice
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import AbstractBuiltInMethod, Replicate, ReplicateResult

ROLES = ("terms", "covariates", "subject", "random_slopes", "random_groups")


@dataclass(frozen=True)
class SweepOptions(DifferentialOptions):
    """The ``coefficient`` to score, and the roles that replace the data set's unless None."""

    coefficient: str | None = None
    terms: Names | None = None
    covariates: Names | None = None
    random_slopes: Names | None = None
    random_groups: Names | None = None


class Differential(AbstractBuiltInMethod):
    """``fit_differential`` with the given options, for a ``Study``.

    The data set names the columns. Its truth is that of ``coefficient``, by default the last of the
    terms. Without ``terms``, its response is the term.
    """

    name = "differential"
    options_type: ClassVar[type[SweepOptions]] = SweepOptions
    runs_concurrently = True

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[DifferentialFit]:
        dataset = replicate.get_dataset()
        roles = {"terms": dataset.roles.get("response"), **dataset.roles}
        columns = {role: roles[role] for role in ROLES if role in roles}
        for role in ROLES:
            if (names := getattr(self.options, role, None)) is not None:
                columns[role] = as_list(names)
        coroutine = run_differential(
            dataset.table, self.options, markers=dataset.markers, **columns
        )
        return (yield from coroutine)

    def summarize_fit(self, fit: DifferentialFit, keep_draws: bool) -> ReplicateResult:
        name = self.options.coefficient or fit.schema.covariates[-1].name
        check_choice("coefficient", name, fit.hypotheses.names)
        summary = fit.summary().xs(name, level="coefficient").rename_axis("term")
        return ReplicateResult(fit.converged, summary.astype({"status": np.dtype(object)}))
