"""The responses' weights at each strength, and the variance of their weighted mean.

But for ``compute_plug_in_variances``, arrays are NumPy's or JAX's, and may be traced.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.special import zeta

from jaxsel.network.edges import GraphPath


class WeightEstimates(NamedTuple):
    """By strength: the weights, their mean's variance, and the weights for each fold's rows."""

    weights: Any
    variances: Any
    fold_weights: Any


def normalize_weights(row_sums: Any) -> Any:
    """Return weights that sum to 1 along the last axis."""
    return row_sums / row_sums.sum(axis=-1, keepdims=True)


def compute_candidate_sds(sds: Any, row_counts: np.ndarray, units: Any = None) -> Any:
    """Return, by path and candidate, the SDs to which a precision matrix is rescaled.

    The candidates are each path's own ``sds``, and those shrunk towards each other by the fraction
    of their logarithms' variance that is noise. ``units`` are given for standardized slopes.
    """
    xp = sds.__array_namespace__()
    log_sds = xp.log(sds)
    means = log_sds.mean(axis=1, keepdims=True)
    variances = ((log_sds - means) ** 2).sum(axis=1) / (sds.shape[1] - 1)
    # zeta(2, x) is the trigamma function.
    noise_variances = zeta(2, row_counts / 2) / 4
    factors = 1 - noise_variances / xp.maximum(variances, noise_variances)
    candidates = xp.stack([sds, xp.exp(means + factors[:, None] * (log_sds - means))], axis=1)
    if units is None:
        return candidates
    # Equal standardized slopes imply equal residual variances in SD units.
    return xp.broadcast_to((candidates / units).mean(axis=-1, keepdims=True), candidates.shape)


def cross_fit_weights(rows: Any, fold_labels: np.ndarray, row_sums: Any) -> WeightEstimates:
    """Choose each strength's candidate weights by their variance on held-out ``rows``.

    ``row_sums`` are Ω1 by path, candidate, strength and response. The first path was fitted to all
    rows, and each other without one fold.
    """
    xp, fold_count = rows.__array_namespace__(), len(row_sums) - 1
    # Rows of zeros make the folds equally long, and add no loss.
    padding = np.arange(len(rows), len(rows) + -len(rows) % fold_count) % fold_count
    indices = np.append(fold_labels, padding).argsort(kind="stable").reshape(fold_count, -1)
    folds = xp.pad(rows, [(0, padding.size), (0, 0)])[indices]
    # Noise in the variances, or in the graph, can cost more than they gain over equal weights.
    candidates = xp.concatenate([row_sums, xp.ones_like(row_sums[:, :1])], axis=1)
    weights = normalize_weights(candidates).swapaxes(1, 2)
    losses = ((weights[1:].reshape(fold_count, -1, rows.shape[1]) @ folds.mT) ** 2).sum(axis=-1)
    totals = losses.sum(axis=0)
    # The minimum loss is biased downward. Estimate the bias by selecting the candidate on the other
    # folds and evaluating it on the held-out fold.
    choices = xp.fmin(totals - losses, np.inf).argmin(axis=1)
    optimism = losses[np.arange(fold_count), choices].sum() / xp.fmin(totals, np.inf).min()
    totals = totals.reshape(weights.shape[1:3])
    best_weights = weights[:, np.arange(len(totals)), totals.argmin(axis=1)]
    variances = totals.min(axis=1) * xp.fmax(optimism, 1) / len(rows)
    return WeightEstimates(best_weights[0], variances, best_weights[1:].swapaxes(0, 1))


def compute_plug_in_variances(
    graph: GraphPath, rows: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the paper's wᵀΣ(d)w for each row of ``weights``, and each power d from 0 on.

    Σ(d) keeps the sample covariances of nodes that are at most d edges apart in the graph. The last
    power is that from which no more are added. Before it Σ(d) need not be positive definite, and a
    variance that is not positive is NaN.
    """
    size = graph.node_count
    adjacency = csr_array((np.ones(graph.values.size), (graph.first, graph.second)), (size, size))
    distances = dijkstra(adjacency, directed=False)
    first, second = np.nonzero(np.triu(np.isfinite(distances)))
    powers = distances[first, second].astype(int)
    terms = (rows.T @ rows)[first, second] * (1 + (powers > 0)) / len(rows)
    sums = np.cumsum([np.bincount(powers, w[first] * w[second] * terms) for w in weights], axis=1)
    return np.where(sums > 0, sums, np.nan)
