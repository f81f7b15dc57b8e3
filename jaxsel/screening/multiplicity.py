"""Adjusting p-values for the number of tests."""

import numpy as np

# Each choice of `adjust`, and the summary's column that it reads.
ADJUSTMENTS = {"bh": "p_bh", "storey": "q_value", "bonferroni": "p_bonferroni", "none": "p_value"}
STOREY_LAMBDA = 0.5


def adjust_benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """Return the smallest false discovery rate at which each test is rejected. NaN is no test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(p_values.size, np.nan)
    scaled = p_values[order] * order.size / np.arange(1, order.size + 1)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return the q-values of Storey, Taylor and Siegmund (2004, Theorem 3). NaN is no test.

    Their estimate of the false discovery rate controls it for any number of tests, and is 1 at a
    threshold above λ. A q-value is its minimum over the thresholds that reject the test.
    """
    is_above = p_values > STOREY_LAMBDA
    null_count = (1 + is_above.sum()) / (1 - STOREY_LAMBDA)
    eligible = np.where(is_above, np.nan, p_values)
    rates = adjust_benjamini_hochberg(eligible) * null_count / max(np.isfinite(eligible).sum(), 1)
    return np.where(is_above, 1, np.minimum(rates, 1))


def adjust_p_values(p_values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the p-values and their adjustments, by column of the summary."""
    return {
        "p_value": p_values,
        "p_bonferroni": np.minimum(np.isfinite(p_values).sum() * p_values, 1),
        "p_bh": adjust_benjamini_hochberg(p_values),
        "q_value": compute_q_values(p_values),
    }
