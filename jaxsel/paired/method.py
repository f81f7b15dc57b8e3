"""Paired selection and its comparator as methods in sweeps."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.design import INTERCEPT, ExcludedData, Schema
from jaxsel.errors import check_keywords
from jaxsel.paired.checks import describe_estimation_problems
from jaxsel.paired.fit import assemble_fit, sample_pairs
from jaxsel.paired.lasso import LassoOptions, fit_pairs
from jaxsel.paired.lasso_result import SparseGroupFit
from jaxsel.paired.options import PairedOptions
from jaxsel.paired.pairs import Pairs, read_pairs
from jaxsel.paired.result import PairedFit
from jaxsel.paired.sampling import PairedAlgorithm, create_request, get_sampling_result
from jaxsel.paired.scorer import PairedScorer
from jaxsel.paired.simulate import PairsSimulator
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import (
    AbstractBuiltInMethod,
    AbstractSimulator,
    DeferredColumns,
    Replicate,
    ReplicateResult,
    SummaryTable,
)
from jaxsel_kernels.status import Status


class Paired(AbstractBuiltInMethod):
    """``fit_paired`` with the given options, for a ``Study``. The data set names the columns."""

    name, options_type, runs_concurrently = "paired", PairedOptions, True

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[PairedFit]:
        schema, omissions, pairs = _read_replicate(replicate)
        return (yield from sample_pairs(schema, omissions, pairs, self.options, seed))

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        """Select from the running sums. Only a metric that needs more builds a ``PairedFit``."""
        if keep_draws:
            return (yield from super().estimate(replicate, seed, keep_draws))
        options, (covariate_names, pairs) = self.options, _get_pairs(replicate)
        # Other simulators may have markers that the fit excludes, which only a table can score.
        has_all_markers = type(replicate.simulator) is PairsSimulator
        true_values = replicate.get_truth().to_numpy() if has_all_markers else None
        scorer = PairedScorer(true_values, pairs.names.shape, options.fdr)
        (solution,) = yield create_request(pairs, options, seed, scorer=scorer)
        result = get_sampling_result(solution)
        assert result.scores is not None
        is_selected, metrics, details = result.scores
        problems = describe_estimation_problems(
            covariate_names, pairs, options.max_size, details["mass_at_max_size"]
        )

        def summarize() -> pd.DataFrame:
            loaded = solution._replace(value=result.load_arrays())
            return assemble_fit(*_read_replicate(replicate), options, loaded, seed).summary()

        terms = [INTERCEPT, *covariate_names]
        is_selected = np.append(np.zeros(len(terms), bool), pairs.flatten_by_marker(is_selected))
        return ReplicateResult(
            converged=solution.status == Status.CONVERGED and not problems,
            summary=SummaryTable(
                terms + pairs.marker_names, DeferredColumns(is_selected, summarize)
            ),
            details={"iterations": result.iterations, **details},
            metrics=metrics,
        )

    def summarize_fit(self, fit: PairedFit, keep_draws: bool) -> ReplicateResult:
        posterior, summary = fit.posterior, fit.summary()
        details = posterior.get_run_details() | fit.probabilities.get_run_details()
        if not keep_draws:
            return ReplicateResult(fit.converged, summary, details)
        draws = posterior.get_draws_by_name()
        for cluster, names in enumerate(fit.pairs.names.tolist()):
            if summary.at[names[0], "selected"]:
                draws |= {
                    x: y
                    for x, y in zip(names, fit.models.get_dense_draws(cluster), strict=True)
                    if x
                }
        return ReplicateResult(fit.converged, summary, details, draws)

    def estimate_bytes(self, simulator: AbstractSimulator, table_bytes: float) -> float:
        if not isinstance(simulator, PairsSimulator):
            return table_bytes
        shape = simulator.n_pairs, 2, simulator.n_subjects
        algorithm = PairedAlgorithm(self.options.create_stopping_rule(shape), self.options)
        return max(table_bytes, algorithm.estimate_peak_bytes(shape))


class SparseGroupLasso(AbstractBuiltInMethod):
    """``fit_sparse_group_lasso`` with the given options, for a ``Study``."""

    name, options_type, runs_concurrently = "sparse_group_lasso", LassoOptions, True

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[SparseGroupFit]:
        schema, omissions, pairs = _read_replicate(replicate)
        return (yield from fit_pairs(schema, omissions, pairs, self.options, seed))


def _get_pairs(replicate: Replicate) -> tuple[list[str], Pairs]:
    """Return the covariates' names and the data. The built-in simulator needs no table."""
    if type(replicate.simulator) is PairsSimulator:
        pairs = replicate.simulator.simulate_arrays(replicate.key)
        # Reading the table raises the error for a response with one class.
        if 0 < pairs.cases.sum() < pairs.cases.size:
            return [], pairs.sort_rows()
    schema, _, pairs = _read_replicate(replicate)
    return [covariate.name for covariate in schema.covariates], pairs


def _read_replicate(replicate: Replicate) -> tuple[Schema, ExcludedData, Pairs]:
    dataset = replicate.get_dataset()
    roles: dict[str, Any] = {"primary": dataset.markers, **dataset.roles}
    check_keywords("The paired model", roles, read_pairs)
    return read_pairs(dataset.table, **roles)
