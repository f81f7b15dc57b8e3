"""A test of whether a covariate has the same slope in all responses, whatever their number."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from jaxsel.network.responses import Regressions


def compute_heterogeneity_p_values(regressions: Regressions, standardize: bool) -> np.ndarray:
    """Return a p-value for each covariate.

    If the slopes are equal, their contrasts over their standard error are distributed like those
    of one more residual row. So that row's whitened length is compared with that of a random
    rotation of all the rows. With few responses this is Hotelling's test.
    """
    units = regressions.response_sds if standardize else 1
    rows, slopes, unscaled = (
        regressions.rows / units,
        regressions.slopes / units,
        np.diag(regressions.inverse_gram),
    )
    if standardize:
        # A larger slope also makes its response's SD larger, which cancels some of its error.
        unscaled = unscaled - slopes.mean(axis=1) ** 2 / (len(regressions.design) - 1)
    weights = 1 / np.sum(rows**2, axis=0)

    def compute_contrasts(values: np.ndarray) -> np.ndarray:
        return values - (values @ weights / weights.sum())[:, None]

    min_squares, rows = 1e-20 / weights, compute_contrasts(rows)
    p_values = []
    for row in compute_contrasts(slopes) / np.sqrt(unscaled)[:, None]:
        stacked = np.vstack([row, rows])
        squares = np.sum(stacked**2, axis=0)
        stacked = stacked[:, squares > min_squares] / np.sqrt(squares[squares > min_squares])
        p_values.append(_compute_rotation_p_value(stacked) if stacked.size else 1)
    return np.array(p_values, float)


def _compute_rotation_p_value(stacked: np.ndarray) -> float:
    """Return the probability that a random rotation makes the first row at least as long."""
    row_count, column_count = stacked.shape
    # The ridge is negligible with few columns; with many it only downweights the common factors.
    ridge = (column_count / row_count) ** 2
    if row_count <= column_count:
        values, vectors = np.linalg.eigh(stacked @ stacked.T)
        squares = values * vectors[0] ** 2
    else:
        values, vectors = np.linalg.eigh(stacked.T @ stacked)
        squares = (stacked[0] @ vectors) ** 2
    leverages = np.pad(values / (values + ridge), (0, row_count - values.size))
    return _compute_positive_probability(leverages - np.sum(squares / (values + ridge)))


def _compute_positive_probability(weights: np.ndarray) -> float:
    """Return P(Σ weights χ²₁ > 0), by the saddlepoint approximation (Kuonen, 1999)."""
    if weights.max() < 1e-13 or weights.min() > -1e-13:
        return float(weights.min() > -1e-13)
    poles = (1 - 1e-12) / (2 * np.array([weights.min(), weights.max()]))
    saddle = brentq(lambda t: np.sum(weights / (1 - 2 * t * weights)), *poles)
    root = np.sign(saddle) * np.sqrt(max(np.sum(np.log1p(-2 * saddle * weights)), 0))
    if abs(root) < 1e-4:
        return float(ndtr(-8 * np.sum(weights**3) / (2 * np.sum(weights**2)) ** 1.5 / 6))
    slope = saddle * np.sqrt(2 * np.sum((weights / (1 - 2 * saddle * weights)) ** 2))
    return float(ndtr(-root - np.log(slope / root) / root))
