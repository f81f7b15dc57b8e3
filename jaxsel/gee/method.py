"""Penalized GEE and PGS as methods in sweeps."""

from jaxsel.data.design import Design
from jaxsel.gee.clusters import read_repeated
from jaxsel.gee.options import PGEEOptions, PGSOptions
from jaxsel.gee.pgee import fit_design
from jaxsel.gee.pgs import search_design
from jaxsel.gee.pgs_result import PGSFit
from jaxsel.gee.result import PGEEFit
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import AbstractBuiltInMethod, Replicate, ReplicateResult
from jaxsel.screening.method import get_simulated_design

RANDOM_ROLES = ("random_groups", "random_slopes")


class AbstractGEEMethod(AbstractBuiltInMethod):
    """A method whose fit is a ``PGEEFit``."""

    runs_concurrently = True

    def read_design(self, replicate: Replicate) -> Design:
        """Return the replicate's design, without a table if its simulator allows."""
        family, trend = self.options.family, self.options.trend
        if self.options.likelihood.is_linear and (design := get_simulated_design(replicate, trend)):
            return design
        dataset = replicate.get_dataset()
        # GEE has no random effects, and may be compared with methods that do.
        columns = {role: x for role, x in dataset.columns.items() if role not in RANDOM_ROLES}
        return read_repeated(dataset.table, family, trend, **columns)

    def summarize_fit(self, fit: PGEEFit, keep_draws: bool) -> ReplicateResult:
        return ReplicateResult(fit.converged, fit.build_summary_table())


class PGEE(AbstractGEEMethod):
    """``fit_pgee`` with the given options, for a ``Study``. The data set names the columns."""

    name, options_type = "pgee", PGEEOptions

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[PGEEFit]:
        return (yield from fit_design(self.read_design(replicate), self.options, seed))


class PGS(AbstractGEEMethod):
    """``fit_pgs`` with the given options, for a ``Study``. The data set names the columns."""

    name, options_type = "pgs", PGSOptions

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[PGSFit]:
        return (yield from search_design(self.read_design(replicate), self.options, seed))
