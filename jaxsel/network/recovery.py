"""Comparing a path of graphs with a known one."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, format_name_list

KnownGraph: TypeAlias = Any


def read_truth(truth: KnownGraph, nodes: list[str]) -> np.ndarray:
    """Return which pairs are joined, from a matrix, a networkx graph or pairs of names."""
    index, size = pd.Index(nodes), len(nodes)
    if hasattr(truth, "edges"):
        truth = list(truth.edges)
    table = pd.DataFrame(truth)
    if table.shape == (size, size):
        rows, columns = (
            None if isinstance(axis, pd.RangeIndex) else _get_node_indices(axis.map(str), nodes)
            for axis in table.axes
        )
        columns = np.arange(size) if columns is None else columns
        magnitudes = np.abs(table.to_numpy(float))[columns if rows is None else rows][:, columns]
        # An inverted covariance has rounding errors for zeros.
        is_edge = magnitudes > 1e-10 * np.sqrt(np.outer(np.diag(magnitudes), np.diag(magnitudes)))
    else:
        pairs = table.to_numpy(str)
        if pairs.shape[1] != 2:
            raise InputError(
                f"The known graph must be a {size} × {size} matrix, a networkx graph or a list of "
                "pairs of names."
            )
        is_edge = np.zeros((size, size), bool)
        is_edge[_get_node_indices(index, pairs[:, 0]), _get_node_indices(index, pairs[:, 1])] = True
    is_edge = (is_edge | is_edge.T) & ~np.eye(size, dtype=bool)
    if not 0 < is_edge.sum() < size * (size - 1):
        raise InputError("The known graph is empty or complete, so it has no ROC curve.")
    return is_edge


def _get_node_indices(index: pd.Index, names: Any) -> np.ndarray:
    indices = index.get_indexer(names)
    if (indices < 0).any():
        unmatched = format_name_list(np.asarray(names)[indices < 0].tolist())
        raise InputError(f"Only one of the two graphs has {unmatched}. Name their nodes alike.")
    return indices


def compute_roc_curve(scores: np.ndarray, is_edge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and the true positive rates as the threshold falls."""
    from sklearn.metrics import roc_curve

    false_positive_rates, true_positive_rates, _ = roc_curve(is_edge, scores)
    return false_positive_rates, true_positive_rates
