"""Finding, from many markers together, whether missing values lie below a detection limit.

If they do, the observed rows alone understate effects, and turn two main effects into a false
interaction.
"""

import numpy as np
from scipy.special import ndtri, stdtr

from jaxsel.differential.design import DifferentialDesign
from jaxsel.differential.detection import build_indicators
from jaxsel.differential.markers import MarkerBlock, MarkerStatus

MIN_OBSERVED_VALUES = 5
MIN_INCOMPLETE_MARKERS = 10
# The observed values must have this fraction of the skewness that truncation gives a normal.
MIN_SKEWNESS_FRACTION = 0.35
ASSOCIATION_LEVEL = 0.001


def is_left_censored(design: DifferentialDesign, sample: MarkerBlock) -> bool:
    """Tell whether values are low where others are missing, and are cut off below.

    Skewed markers with values missing at random show only the second sign. A gradual loss of low
    values shows only the first, and is left to the test of detection.
    """
    is_used = sample.is_undetected.any(axis=1) & (sample.detected_counts >= MIN_OBSERVED_VALUES)
    is_used &= sample.statuses == MarkerStatus.OK
    if is_used.sum() < MIN_INCOMPLETE_MARKERS:
        return False
    values, is_missing = sample.values[is_used], sample.is_undetected[is_used]
    counts = sample.detected_counts[is_used]
    scores = np.nan_to_num(values - np.nanmean(values, axis=1, keepdims=True))
    scores /= np.sqrt(np.einsum("mr,mr->m", scores, scores) / counts)[:, None]
    skewness = np.einsum("mr,mr,mr->m", scores, scores, scores)
    skewness *= np.sqrt((counts - 1) / counts) / (counts - 2)
    expected = _compute_truncated_skewness(1 / (1 + counts / is_missing.sum(axis=1)))
    if skewness @ expected < MIN_SKEWNESS_FRACTION * (expected @ expected):
        return False

    basis = design.orthogonal_basis[0]
    propensities = (is_missing @ basis / len(basis)) @ basis.T
    for term in design.random_terms:
        fractions = (build_indicators(term.codes) @ is_missing.T).T / np.bincount(term.codes)
        propensities += fractions[:, term.codes]
    associations = np.einsum("mr,mr->m", scores, propensities)
    error = associations.std(ddof=1) / np.sqrt(associations.size)
    return (
        error > 0 and stdtr(associations.size - 1, associations.mean() / error) < ASSOCIATION_LEVEL
    )


def _compute_truncated_skewness(fractions: np.ndarray) -> np.ndarray:
    """Return the skewness of a normal distribution without its lowest ``fractions``."""
    limits = ndtri(fractions)
    means = np.exp(-(limits**2) / 2) / (np.sqrt(2 * np.pi) * (1 - fractions))
    third_moments = means * ((means - limits) * (2 * means - limits) - 1)
    return third_moments / (1 - means * (means - limits)) ** 1.5
