"""Slopes that are shared by a network of responses, by generalized least squares."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import InputError, check_integer, format_name_list
from jaxsel.network.correlations import choose_strengths, compute_column_sds
from jaxsel.network.criteria import choose_strength_index
from jaxsel.network.edges import GraphPath
from jaxsel.network.estimates import build_estimates
from jaxsel.network.graph import build_path_columns
from jaxsel.network.graph_result import GraphFit
from jaxsel.network.heterogeneity_test import compute_heterogeneity_p_values
from jaxsel.network.options import NetworkOptions
from jaxsel.network.paths import PathContext, request_paths
from jaxsel.network.pca import Components, find_components
from jaxsel.network.responses import (
    Regressions,
    Responses,
    assign_row_folds,
    get_training_rows,
    read_responses,
    regress_each,
)
from jaxsel.network.result import NetworkGLSFit
from jaxsel.network.weights import (
    WeightEstimates,
    compute_candidate_sds,
    compute_plug_in_variances,
    cross_fit_weights,
    normalize_weights,
)
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine


class NetworkInput(NamedTuple):
    """What network GLS needs before any path is solved.

    ``p_differ`` is from ``compute_heterogeneity_p_values``, as an array or a ``LazyArray``.
    """

    responses: Responses
    components: Components
    regressions: Regressions
    p_differ: Any


def fit_network_gls(
    data: Data,
    *,
    responses: Names,
    covariates: Names = (),
    predictors: Names | None = None,
    components: float | None = None,
    method: str = "glasso",
    strengths: Sequence[float] | None = None,
    variance: str = "cross_fit",
    criterion: str | None = None,
    power: int | None = None,
    standardize: bool = False,
    penalize_diagonal: bool = False,
    mix: float = 0.5,
    folds: int = 5,
    tolerance: float | None = None,
    level: float = 0.95,
    seed: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> NetworkGLSFit:
    """Estimate how covariates move a whole network of responses (Zeng and Lumley, 2024).

    Each response has its own intercept, and all share one slope per covariate. The estimate is
    least squares of their weighted mean, weighted by a sparse precision matrix of the residuals.

    Parameters
    ----------
    data
        A table, or its path, with one row per independent sample.
    responses
        Names or globs of columns in one unit, such as log abundances.
    covariates
        The exposures and confounders: names, globs or ``a:b`` terms.
    predictors, components
        Columns that enter as this many principal components, or as enough for this fraction of
        their variance. By default that is 80%, with at most a third as many components as rows.
    method, strengths, penalize_diagonal, mix
        As for ``fit_graph``.
    variance
        ``"cross_fit"`` evaluates weights, and chooses λ, on rows that did not estimate them.
        ``"plug_in"`` is the paper's sandwich, whose intervals are too narrow.
    criterion, power
        For ``"plug_in"``: λ is chosen by ``"bic"`` (the default), ``"aic"`` or the least
        ``"variance"``, and covariances are kept up to this power of the adjacency matrix (by
        default, until it adds no more).
    standardize
        Whether slopes are in SDs of each response for each SD of the covariate.
    folds
        The number of folds of the cross-fitting.
    tolerance
        The limit on the precision matrices' KKT residual: by default 1e-3 when cross-fitting.
    level
        The level of the intervals.
    seed
        Fixes the folds.
    dtype, device
        ``"float64"`` or ``"float32"``; ``"cpu"``, ``"gpu"``, ``"tpu"`` or a JAX device.
    """
    options = NetworkOptions(
        method=method,
        strengths=strengths,
        penalize_diagonal=penalize_diagonal,
        mix=mix,
        tolerance=tolerance,
        folds=folds,
        variance=variance,
        criterion=criterion,
        power=power,
        standardize=standardize,
        components=components,
        level=level,
    )
    check_integer("seed", seed, 0)
    parsed = read_responses(data, responses, covariates, predictors)
    inputs = _regress_on_components(parsed, options, seed)
    coroutine = estimate_network(inputs, options, seed, context=PathContext())
    fit = Executor(Backend.choose(device, dtype)).run_fit(coroutine)
    fit.warn_if_unconverged()
    return fit


def estimate_network(
    inputs: NetworkInput, options: NetworkOptions, seed: int, context: PathContext
) -> FitCoroutine[NetworkGLSFit]:
    """Fit network GLS. Fits with equal regressions and ``seed`` may share ``context``."""
    responses, regressions, rows = inputs.responses, inputs.regressions, inputs.regressions.rows
    if not regressions.slopes.size:
        raise InputError("There is no slope to estimate. Name `covariates` or `predictors`.")
    strengths, is_cross_fitted = choose_strengths(rows, options), options.variance == "cross_fit"
    samples: dict[Hashable, np.ndarray] = {"all rows": rows}
    fold_labels = np.zeros(len(rows), int)
    if is_cross_fitted:
        fold_labels = assign_row_folds(len(rows), options.folds, seed)
        samples |= get_training_rows(rows, fold_labels)
    paths, tolerance = yield from request_paths(samples, strengths, options, context)

    columns = build_path_columns(paths, strengths, rows, tolerance)
    units = regressions.response_sds if options.standardize else None
    sds = np.array([compute_column_sds(x) for x in samples.values()])
    sds = compute_candidate_sds(sds, np.array([len(x) for x in samples.values()]), units)
    row_sums = np.array(list(map(GraphPath.compute_row_sums, paths, sds)))
    scaled_rows = rows if units is None else rows / units
    if is_cross_fitted:
        weights = cross_fit_weights(scaled_rows, fold_labels, row_sums)
        by_power, criterion = np.empty((strengths.size, 0)), "cv"
        columns |= {"variance": weights.variances, "cv": weights.variances}
    else:
        middle_graph = paths[0].get_graph(np.argsort(strengths)[strengths.size // 2])
        normalized, criterion = normalize_weights(row_sums[0, 0]), options.criterion or "bic"
        by_power = compute_plug_in_variances(middle_graph, scaled_rows, normalized)
        power_count = None if options.power is None else options.power + 1
        columns["variance"] = by_power[:, :power_count][:, -1]
        weights = WeightEstimates(normalized, columns["variance"], normalized[:, None])
    settings = options.describe() | {
        "seed": seed,
        "tolerance": tolerance,
        "n_rows": len(responses.values),
        "degrees_of_freedom": len(rows),
        "criterion": criterion,
        "chosen": choose_strength_index(columns, criterion),
    }
    schema, omissions = responses.schema, responses.omissions
    graph = GraphFit(schema, omissions, settings, responses.names, paths[0], columns)
    estimates = build_estimates(
        regressions, weights, fold_labels, options.standardize, inputs.p_differ
    )._replace(model_variances=1 / row_sums[0, 0].sum(axis=-1), plug_in_variances=by_power)
    return NetworkGLSFit(schema, omissions, settings, graph, inputs.components, estimates)


def _regress_on_components(
    responses: Responses, options: NetworkOptions, seed: int
) -> NetworkInput:
    components = find_components(responses.predictors, options.components)
    if conflicts := [x.name for x in responses.schema.covariates if x.name in components.names]:
        raise InputError(
            f"{format_name_list(conflicts)} would also name a component. Rename the column."
        )
    scores = components.compute_scores(responses.predictors)
    regressions = regress_each(responses, np.column_stack([responses.covariates, scores]), seed)
    p_differ = compute_heterogeneity_p_values(regressions, options.standardize)
    return NetworkInput(responses, components, regressions, p_differ)
