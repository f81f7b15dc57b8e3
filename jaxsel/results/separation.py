"""Finding the coefficients that the data do not determine: infinite or collinear ones."""

import numpy as np

from jaxsel_kernels.likelihoods import AbstractLikelihood

# Columns have norm 1, so a smaller singular value is rounding error.
RANK_TOLERANCE = 1e-7
# A lower bound on the rows' weights, which keeps the weighted regression well conditioned.
MIN_WEIGHT = 1e-6


def compute_null_space(columns: np.ndarray) -> np.ndarray:
    """Return, as rows, a basis of the coefficient vectors that the columns map to zero."""
    norms = np.linalg.norm(columns, axis=0)
    norms = np.where(norms > 0, norms, 1)
    _, values, vectors = np.linalg.svd(np.linalg.qr(columns / norms, mode="r"))
    return vectors[(values > RANK_TOLERANCE).sum() :] / norms


def flag_undetermined(directions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Flag the coefficients that change along any of the directions.

    The first is the intercept, and the others' columns were centred by subtracting ``offsets``.
    """
    directions = directions / np.abs(directions).max(axis=1, keepdims=True)
    directions[:, 0] -= directions @ offsets
    return (np.abs(directions) > 1e-4).any(axis=0)


def find_separating_directions(
    columns: np.ndarray, response: np.ndarray, residuals: np.ndarray, family: AbstractLikelihood
) -> np.ndarray:
    """Return, as rows, the directions in which the columns' coefficients have no finite estimate.

    There are some if a combination of the columns moves some rows' means to a response at a
    bound of its range, and changes no other row. ``residuals`` only speed up the search.
    """
    low, high = family.response_range
    signs = 1.0 * (response == high) - (response == low)
    if signs.any() and not _has_overlap(columns, signs, residuals):
        is_separated = _find_separated_rows(columns, signs)
        if is_separated.any():
            return compute_null_space(columns * ~is_separated[:, None])
    return np.zeros((0, columns.shape[1]))


def _has_overlap(columns: np.ndarray, signs: np.ndarray, residuals: np.ndarray) -> bool:
    """Try to rule out separation at the cost of one regression.

    By Stiemke's theorem there is none if a vector orthogonal to the columns has the rows' signs.
    The residuals nearly are one, and ``residuals - weights * change`` is exactly orthogonal.
    """
    weights = np.maximum(np.abs(residuals), MIN_WEIGHT)
    targets = np.where(signs == 0, residuals / weights, signs)
    roots = np.sqrt(weights)
    if not np.isfinite(roots).all():
        return False
    change = columns @ np.linalg.lstsq(columns * roots[:, None], targets * roots)[0]
    return bool((signs * change < 0.5).all())


def _find_separated_rows(columns: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Maximize, by linear programming, the number of rows that one direction separates."""
    from scipy import optimize, sparse

    on_boundary = signs != 0
    column_count, slack_count = columns.shape[1], on_boundary.sum()
    # Each boundary row has a slack from 0 to 1 that its signed predictor must reach.
    slacks = sparse.eye_array(len(signs), format="csc")[:, on_boundary]
    matrix = sparse.hstack([columns * np.where(on_boundary, signs, 1)[:, None], -slacks])
    is_slack = np.arange(column_count + slack_count) >= column_count
    solution = optimize.milp(
        -1.0 * is_slack,
        constraints=optimize.LinearConstraint(matrix, 0, np.where(on_boundary, np.inf, 0)),
        bounds=optimize.Bounds(np.where(is_slack, 0, -np.inf), np.where(is_slack, 1, np.inf)),
    )
    # A program that fails numerically is itself on the edge of separation.
    return slacks @ solution.x[is_slack] > 0.5 if solution.success else on_boundary
