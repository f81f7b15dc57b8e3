"""Choosing a strength from the columns of a path."""

from typing import Any, TypeAlias

import numpy as np

from jaxsel.errors import InputError

# The columns of ``path()``, with ``strength``.
PathColumns: TypeAlias = dict[str, np.ndarray]


def find_eligible_strengths(columns: PathColumns) -> np.ndarray:
    """Tell which strengths may be chosen: those that converged, or all if none did."""
    return columns["converged"] | ~columns["converged"].any()


def mask_ineligible(scores: np.ndarray, columns: PathColumns) -> np.ndarray:
    """Return ``scores``, with infinity for NaN and for a strength that may not be chosen."""
    return np.where(find_eligible_strengths(columns) & ~np.isnan(scores), scores, np.inf)


def compute_information_criteria(deviances: Any, edge_counts: Any, row_count: int) -> PathColumns:
    """Return AIC and BIC, from ``deviances`` per row. The arrays may be traced."""
    return {
        "aic": row_count * deviances + 2 * edge_counts,
        "bic": row_count * deviances + np.log(row_count) * edge_counts,
    }


def find_first_minimum(scores: Any) -> Any:
    """Return the first index whose score is the least, up to rounding. It may be traced.

    Equal weights give every strength the same variance, and rounding differs between devices.
    """
    rounding_error = 64 * np.finfo(scores.dtype).eps * abs(scores.min())
    return (scores <= scores.min() + rounding_error).argmax()


def choose_strength_index(columns: PathColumns, criterion: str) -> int:
    """Return the index that minimizes ``criterion``, among strengths with a positive variance."""
    scores = mask_ineligible(np.where(columns["variance"] > 0, columns[criterion], np.inf), columns)
    if (scores == np.inf).all():
        raise InputError(
            "No strength gives the slopes a positive variance. Omit `power`, or use larger "
            "`strengths`."
        )
    return int(find_first_minimum(scores))
