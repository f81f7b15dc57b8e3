"""Estimating a sparse graph, and choosing its strength."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import check_integer
from jaxsel.network.correlations import choose_strengths, compute_column_sds, compute_correlations
from jaxsel.network.criteria import PathColumns, compute_information_criteria, mask_ineligible
from jaxsel.network.edges import GraphPath, concatenate_paths
from jaxsel.network.graph_result import GraphFit
from jaxsel.network.options import GraphOptions
from jaxsel.network.paths import PathContext, request_paths
from jaxsel.network.responses import (
    Responses,
    assign_row_folds,
    get_training_rows,
    read_responses,
    regress_each,
)
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine
from jaxsel.runtime.keys import derive_key

# While the criterion chooses the default path's last strength, the path is extended by this many.
EXTENSION_LENGTH = 3
MAX_EXTENSIONS = 4


def fit_graph(
    data: Data,
    *,
    markers: Names | None = None,
    covariates: Names = (),
    method: str = "glasso",
    strengths: Sequence[float] | None = None,
    criterion: str = "bic",
    penalize_diagonal: bool = False,
    mix: float = 0.5,
    gamma: float = 0.5,
    folds: int = 5,
    subsamples: int = 20,
    instability: float = 0.05,
    tolerance: float | None = None,
    seed: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> GraphFit:
    """Estimate which markers are dependent given all the others.

    Parameters
    ----------
    data
        A table, or its path, with one row per independent sample.
    markers
        The graph's nodes: names or globs. By default, every numeric column but the covariates.
    covariates
        Columns whose linear effects are removed from the markers first.
    method
        ``"glasso"``, or each node's regression on the others. Of those, ``"mb"`` joins two nodes if
        either selects the other, and ``"lasso"`` and ``"elastic_net"`` if both do.
    strengths
        The penalties λ, on the scale of correlations. By default 10, down from the empty graph's,
        and more if the criterion chooses the last.
    criterion
        What chooses among them: ``"aic"``, ``"bic"``, ``"ebic"``, ``"cv"`` or ``"stability"``.
    penalize_diagonal
        Whether glasso penalizes the precision's diagonal too, as R's glasso and huge do.
    mix
        The fraction of the elastic net's penalty that is lasso.
    gamma
        The extended BIC's weight on the number of possible graphs.
    folds
        The number of folds of ``"cv"``.
    subsamples, instability
        ``"stability"`` takes the densest graph whose edges disagree no more than this between this
        many subsamples (StARS; Liu et al., 2010).
    tolerance
        The limit on the KKT residual: by default 1e-6, or 1e-3 in float32.
    seed
        Fixes the folds and the subsamples.
    dtype, device
        ``"float64"`` or ``"float32"``; ``"cpu"``, ``"gpu"``, ``"tpu"`` or a JAX device.
    """
    options = GraphOptions(
        method=method,
        strengths=strengths,
        penalize_diagonal=penalize_diagonal,
        mix=mix,
        tolerance=tolerance,
        folds=folds,
        criterion=criterion,
        gamma=gamma,
        subsamples=subsamples,
        instability=instability,
    )
    check_integer("seed", seed, 0)
    responses = read_responses(data, markers, covariates, role="marker")
    rows = regress_each(responses, responses.covariates, seed).rows
    coroutine = estimate_graph(responses, rows, options, seed, context=PathContext())
    fit = Executor(Backend.choose(device, dtype)).run_fit(coroutine)
    fit.warn_if_unconverged()
    return fit


def estimate_graph(
    responses: Responses,
    rows: np.ndarray,
    options: GraphOptions,
    seed: int,
    context: PathContext,
) -> FitCoroutine[GraphFit]:
    """Fit the residual ``rows``. Fits with equal ``rows`` and ``seed`` may share ``context``."""
    strengths, held_out_rows = choose_strengths(rows, options), list[np.ndarray]()
    resamples: dict[Hashable, np.ndarray] = {}
    if options.criterion == "cv":
        fold_labels = assign_row_folds(len(rows), options.folds, seed)
        resamples = get_training_rows(rows, fold_labels)
        held_out_rows = [rows[fold_labels == index] for index in range(len(resamples))]
    elif options.criterion == "stability":
        size = int(min(10 * len(rows) ** 0.5, 0.8 * len(rows)))
        rng = np.random.default_rng(derive_key(seed, "subsamples"))
        for index in range(options.subsamples):
            resamples["subsample", index] = rows[rng.permutation(len(rows))[:size]]
    samples: dict[Hashable, np.ndarray] = {"all rows": rows, **resamples}
    paths, tolerance = yield from request_paths(samples, strengths, options, context)

    for extension_count in range(MAX_EXTENSIONS + 1):
        columns = build_path_columns(paths, strengths, rows, tolerance)
        edge_penalty = 4 * options.gamma * np.log(len(responses.names))
        columns["ebic"] = columns["bic"] + edge_penalty * columns["edges"]
        if options.criterion == "cv":
            columns["cv"] = np.sum(
                list(map(_compute_cv_deviances, paths[1:], resamples.values(), held_out_rows)), 0
            )
        elif options.criterion == "stability":
            columns["instability"] = _compute_instabilities(paths[1:])
        chosen = _choose_strength(columns, options)
        # A smaller strength can add no edge to a complete graph.
        is_complete = columns["edges"][-1] == math.comb(len(responses.names), 2)
        is_last = options.strengths is None and chosen == strengths.size - 1
        if not is_last or is_complete or extension_count == MAX_EXTENSIONS:
            break
        factors = (strengths[1] / strengths[0]) ** np.arange(1, EXTENSION_LENGTH + 1)
        new_strengths = strengths[-1] * factors
        extensions, _ = yield from request_paths(samples, new_strengths, options, context)
        paths = list(map(concatenate_paths, zip(paths, extensions, strict=True)))
        strengths = np.append(strengths, new_strengths)

    settings = options.describe() | {
        "seed": seed,
        "tolerance": tolerance,
        "n_rows": len(responses.values),
        "chosen": chosen,
        "is_at_grid_end": bool(is_last and not is_complete),
    }
    return GraphFit(
        responses.schema, responses.omissions, settings, responses.names, paths[0], columns
    )


def build_path_columns(
    paths: Sequence[GraphPath], strengths: np.ndarray, rows: np.ndarray, tolerance: float
) -> PathColumns:
    """Describe the first path, fitted to ``rows``. Residuals are the maximum over all paths."""
    deviances = paths[0].compute_deviances(compute_correlations(rows))
    edge_counts, residuals = paths[0].edge_counts, np.max([x.residuals for x in paths], axis=0)
    return {
        "strength": strengths,
        "edges": edge_counts,
        "kkt_residual": residuals,
        "converged": residuals <= tolerance,
    } | compute_information_criteria(deviances, edge_counts, len(rows))


def _choose_strength(columns: PathColumns, options: GraphOptions) -> int:
    if options.criterion == "stability":
        # Instability falls again as graphs become complete, so only its first rise counts.
        order = np.argsort(-columns["strength"], kind="stable")
        is_stable = np.maximum.accumulate(columns["instability"][order]) <= options.instability
        is_stable[0] = True
        scores = np.where(is_stable[np.argsort(order)], columns["strength"], np.inf)
    else:
        scores = columns[options.criterion]
    return int(mask_ineligible(scores, columns).argmin())


def _compute_cv_deviances(
    path: GraphPath, training_rows: np.ndarray, held_out_rows: np.ndarray
) -> np.ndarray:
    scaled = held_out_rows / compute_column_sds(training_rows)
    return len(scaled) * path.compute_deviances(scaled.T @ scaled / len(scaled))


def _compute_instabilities(paths: Sequence[GraphPath]) -> np.ndarray:
    """Return, by strength, the mean probability that two subsamples disagree on an edge."""
    node_count, instabilities = np.int64(paths[0].node_count), []
    for index in range(paths[0].edge_counts.size):
        graphs = concatenate_paths([path.get_graph(index) for path in paths])
        _, counts = np.unique(graphs.first * node_count + graphs.second, return_counts=True)
        fractions = counts / len(paths)
        instabilities.append(2 * np.sum(fractions * (1 - fractions)) / math.comb(node_count, 2))
    return np.array(instabilities)
