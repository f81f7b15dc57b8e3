"""Sparse graphs, network GLS and its least-squares competitors, as methods in sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.design import ExcludedData, Schema
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError, check_between, check_choice
from jaxsel.network.estimates import (
    ChosenEstimates,
    LazyArray,
    build_estimates,
    compute_t_intervals,
)
from jaxsel.network.gls import NetworkInput, estimate_network
from jaxsel.network.graph import estimate_graph
from jaxsel.network.graph_result import GraphFit, build_edge_names
from jaxsel.network.heterogeneity_test import compute_heterogeneity_p_values
from jaxsel.network.options import GraphOptions, NetworkOptions
from jaxsel.network.paths import PathContext, estimate_path_cost
from jaxsel.network.pca import find_components
from jaxsel.network.responses import Regressions, Responses, read_responses, regress_each
from jaxsel.network.result import NetworkGLSFit
from jaxsel.network.simulate import GraphSimulator, NetworkSimulator
from jaxsel.network.weight_solver import request_chosen_weights
from jaxsel.options import Options
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.runtime.method_protocol import (
    AbstractBuiltInMethod,
    AbstractSimulator,
    Replicate,
    ReplicateResult,
    SummaryTable,
)

# Folds follow the data's canonical order, so they differ between data sets under one seed.
# With the same rotation and folds, methods share their regressions and paths.
SEED = 0


class SharedInput(NamedTuple):
    """What the methods that fit one replicate compute only once."""

    responses: Responses
    covariates: list[str]
    regressions: Regressions
    context: PathContext


class AbstractPathMethod(AbstractBuiltInMethod):
    """A method that solves regularization paths."""

    def estimate_bytes(self, simulator: AbstractSimulator, table_bytes: float) -> float:
        if not isinstance(simulator, GraphSimulator):
            return table_bytes
        return max(table_bytes, estimate_path_cost(simulator.n_responses).peak_bytes)


class SparseGraph(AbstractPathMethod):
    """``fit_graph`` with the given options, for a ``Study`` whose truth is by pair of nodes."""

    name, options_type = "graph", GraphOptions

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[GraphFit]:
        responses, _, regressions, context = _get_shared_input(replicate, "marker")
        return (yield from estimate_graph(responses, regressions.rows, self.options, SEED, context))

    def summarize_fit(self, fit: GraphFit, keep_draws: bool) -> ReplicateResult:
        pairs, graph = np.triu_indices(len(fit.nodes), 1), fit.get_graph()
        partial_correlations = np.zeros((len(fit.nodes),) * 2)
        partial_correlations[graph.first, graph.second] = graph.compute_partial_correlations()
        columns = {
            "estimate": partial_correlations[pairs],
            "selected": partial_correlations[pairs] != 0,
            "score": fit.entry_scores()[pairs],
        }
        summary = SummaryTable(build_edge_names(fit.nodes, *pairs).tolist(), columns)
        return ReplicateResult(fit.converged, summary, _get_details(fit))


class NetworkGLS(AbstractPathMethod):
    """``fit_network_gls`` with the given options, for a ``Study``. Its markers are covariates."""

    name, options_type = "network_gls", NetworkOptions

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[NetworkGLSFit]:
        responses, _, regressions, context = _get_shared_input(replicate, "response")
        components = find_components(responses.predictors, self.options.components)
        inputs = NetworkInput(responses, components, regressions, self._defer_test(regressions))
        return (yield from estimate_network(inputs, self.options, SEED, context))

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        responses, covariates, regressions, context = _get_shared_input(replicate, "response")
        choice = None
        # Each shape is compiled, and a user's generator may give each table another.
        if replicate.simulator.table_shape:
            choice = yield from request_chosen_weights(regressions, self.options, SEED, context)
        if choice is None:
            return (yield from super().estimate(replicate, seed, keep_draws))
        standardize, p_differ = self.options.standardize, self._defer_test(regressions)
        estimates = build_estimates(
            regressions, choice.weights, choice.fold_labels, standardize, p_differ
        )
        chosen = ChosenEstimates(
            estimates, 0, choice.weights.variances[0], len(responses.values), standardize
        )
        summary = self._build_summary(chosen, covariates)
        return ReplicateResult(
            True, summary, {"strength": choice.strength, "edges": choice.edge_count}
        )

    def summarize_fit(self, fit: NetworkGLSFit, keep_draws: bool) -> ReplicateResult:
        summary = self._build_summary(fit.get_chosen_estimates(), fit.covariates)
        return ReplicateResult(fit.converged, summary, _get_details(fit.graph))

    def _defer_test(self, regressions: Regressions) -> LazyArray:
        """The test takes longer than the estimates, and no built-in metric reads it."""
        return LazyArray(
            partial(compute_heterogeneity_p_values, regressions, self.options.standardize)
        )

    def _build_summary(self, chosen: ChosenEstimates, covariates: Sequence[str]) -> SummaryTable:
        summary, estimates = (
            chosen.build_summary_table(covariates, self.options.level),
            chosen.estimates,
        )
        if self.options.standardize:
            return summary
        unscaled_variances = np.append(np.nan, estimates.inverse_gram.diagonal())
        return _attach_weights(
            summary, estimates.weights[chosen.strength_index], unscaled_variances
        )


@dataclass(frozen=True)
class PooledOptions(Options):
    """See ``PooledOLS``."""

    model: str = "mean"
    level: float = 0.95

    def __post_init__(self) -> None:
        check_choice("model", self.model, ("mean", "stacked", "mixed"))
        check_between("level", self.level, 0, 1)


class PooledOLS(AbstractBuiltInMethod):
    """The competitors of network GLS, which all weight the responses equally.

    ``model="mean"`` is least squares of the mean response. The paper's two take errors as
    independent: ``"stacked"`` is least squares of all the values with one intercept, and
    ``"mixed"`` gives each response a random intercept, by REML.
    """

    name, options_type = "pooled_ols", PooledOptions

    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[pd.DataFrame]:
        result = yield from self.estimate(replicate, seed, keep_draws=False)
        assert isinstance(result.summary, SummaryTable)
        return result.summary.to_frame()

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        # Least squares runs on the host, so it requests nothing.
        yield from ()
        responses, covariates, regressions, _ = _get_shared_input(replicate, "response")
        slopes, response_count = regressions.slopes.mean(axis=1), len(responses.names)
        variance, degrees_of_freedom = self._estimate_variance(regressions, slopes)
        unscaled_variances = regressions.inverse_gram.diagonal()
        errors = np.sqrt(variance * unscaled_variances)
        columns = compute_t_intervals(slopes, errors, degrees_of_freedom, self.options.level)
        columns["selected"] = columns["lower"] * columns["upper"] > 0
        summary = SummaryTable(covariates, columns)
        weights = np.full(response_count, 1 / response_count)
        return ReplicateResult(True, _attach_weights(summary, weights, unscaled_variances))

    def _estimate_variance(self, regressions: Regressions, slopes: np.ndarray) -> tuple[float, int]:
        """Return the mean response's error variance, and its degrees of freedom."""
        rows, design = regressions.rows, regressions.design
        row_count, response_count = len(design), rows.shape[1]
        if self.options.model == "mean":
            return (rows.mean(axis=1) ** 2).mean(), len(rows)
        # Sums of squares within and between responses, about the shared slopes.
        within = (rows**2).sum() + ((design @ (regressions.slopes - slopes[:, None])) ** 2).sum()
        between = row_count * response_count * regressions.response_means.var()
        within_count, between_count = (
            response_count * (row_count - 1) - slopes.size,
            response_count - 1,
        )
        # REML puts the intercepts' variance at zero if they vary less than noise would.
        if self.options.model == "stacked" or between / between_count < within / within_count:
            within, within_count = within + between, within_count + between_count
        return within / within_count / response_count, within_count


def _get_shared_input(replicate: Replicate, role: str) -> SharedInput:
    """``role`` is that of the graph's nodes: ``"marker"`` or ``"response"``."""
    if ("network", role) not in replicate.cache:
        responses = _read_replicate(replicate, role)
        regressions = regress_each(responses, responses.covariates, SEED)
        replicate.cache["network", role] = SharedInput(
            responses, responses.schema.terms[1:], regressions, PathContext(is_sweep=True)
        )
    return replicate.cache["network", role]


def _read_replicate(replicate: Replicate, role: str) -> Responses:
    simulator, dataset = replicate.simulator, replicate.get_dataset()
    if type(simulator) is (GraphSimulator if role == "marker" else NetworkSimulator):
        covariates = [] if role == "marker" else dataset.markers
        return _wrap_simulated_values(dataset.table.to_numpy(), covariates, simulator.names)
    covariates = dataset.roles.get("covariates", ())
    if role == "marker":
        return read_responses(dataset.table, dataset.columns["markers"], covariates, role=role)
    if "responses" not in dataset.roles:
        raise InputError(
            "The data set's roles must name `responses`, as the network generator's do."
        )
    covariates = [*dataset.markers, *covariates]
    return read_responses(dataset.table, dataset.roles["responses"], covariates)


def _wrap_simulated_values(
    values: np.ndarray, covariates: Sequence[str], names: list[str]
) -> Responses:
    """A built-in generator's covariates and responses are numeric and complete by construction."""
    features = tuple(Feature(((name, None),)) for name in covariates)
    return Responses(
        schema=Schema(
            names[0], subject=None, time=None, levels={}, covariates=features, markers=()
        ),
        omissions=ExcludedData(
            0, missing_by_column={}, constant_markers=[], unused_columns=[], notes=[]
        ),
        names=names,
        values=values[:, len(features) :],
        covariates=values[:, : len(features)],
        predictors=values[:, :0],
    )


def _get_details(fit: GraphFit) -> dict[str, float]:
    return {"strength": fit.strength, "edges": fit.graphs.edge_counts[fit.settings["chosen"]]}


def _attach_weights(
    summary: SummaryTable, weights: np.ndarray, unscaled_variances: np.ndarray
) -> SummaryTable:
    """Add what ``trace_difference`` needs to find the slopes' true variances."""
    columns = {**summary.columns, "unscaled_variance": unscaled_variances}
    return SummaryTable(summary.terms, columns, attrs={"weights": tuple(weights.tolist())})
