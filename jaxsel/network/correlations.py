"""From rows of mean zero to a path's problem. Arrays are NumPy's or JAX's, and may be traced."""

from typing import Any

import numpy as np

from jaxsel.network.blocks import get_padded_size
from jaxsel.network.options import PathOptions
from jaxsel_kernels.graph.path import PathProblem

DEFAULT_STRENGTH_COUNT = 10


def compute_column_sds(rows: Any) -> Any:
    """Return the SDs of columns of mean zero. One that is all zero gets the largest."""
    xp = rows.__array_namespace__()
    sds = xp.sqrt(xp.einsum("ij,ij->j", rows, rows) / len(rows))
    return xp.where(sds > 0, sds, sds.max())


def compute_correlations(rows: Any, diagonal: float = 1) -> Any:
    """Return the correlations of columns of mean zero, with the given ``diagonal``."""
    normalized = rows / (compute_column_sds(rows) * len(rows) ** 0.5)
    xp = rows.__array_namespace__()
    return xp.where(xp.eye(rows.shape[1], dtype=bool), diagonal, normalized.T @ normalized)


def compute_default_strengths(rows: Any, l1_ratio: float) -> Any:
    """Return a path down from the smallest strength that admits no edge."""
    xp = rows.__array_namespace__()
    max_strength = xp.maximum(abs(compute_correlations(rows, diagonal=0)).max(), 1e-3) * (1 + 1e-9)
    # Null correlations have an SD of 1 / √rows. Far below it, edges only fit noise.
    ratio = xp.minimum(0.1, 0.55 * len(rows) ** -0.5 / max_strength)
    return max_strength * ratio ** xp.linspace(0, 1, DEFAULT_STRENGTH_COUNT) / l1_ratio


def choose_strengths(rows: np.ndarray, options: PathOptions) -> np.ndarray:
    """Return ``options.strengths``, or else the default path."""
    if options.strengths is None:
        return compute_default_strengths(rows, options.l1_ratio)
    return np.ravel(options.strengths).astype(float)


def build_problem(rows: Any, strengths: Any, tolerance: Any, dtype: Any) -> tuple[PathProblem, Any]:
    """Return the problem, padded with isolated nodes, and the order of the columns in it."""
    xp, node_count = rows.__array_namespace__(), rows.shape[1]
    size, correlations = get_padded_size(node_count), compute_correlations(rows, diagonal=0)
    # A canonical order makes even an unconverged result independent of the columns' order.
    order = xp.einsum("ij,ij->i", correlations, correlations).argsort().astype(np.int32)
    sample = xp.pad(correlations.take(order, axis=0).take(order, axis=1), (0, size - node_count))
    sample += xp.eye(size, dtype=bool)
    # The identity is the solution from the largest correlation up.
    strengths = xp.append(xp.maximum(correlations.max(), -correlations.min()), strengths)
    return PathProblem(*(xp.asarray(x, dtype) for x in (sample, strengths, tolerance))), order
