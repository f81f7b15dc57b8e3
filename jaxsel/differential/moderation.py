"""Empirical-Bayes moderation of variances across markers (Smyth, 2004)."""

import math

import numpy as np
from scipy.special import digamma, polygamma

# The logarithm of a variance with fewer degrees of freedom is too noisy to inform the prior.
MIN_PRIOR_DF = 0.99
MIN_RELATIVE_VARIANCE = 1e-5
MAX_NEWTON_STEPS = 50


def moderate_variances(
    variances: np.ndarray, df: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the posterior variances, their degrees of freedom, and those of the prior.

    The prior is a scaled inverse chi-square, fitted by the moments of the logarithms. NaN stays.
    """
    is_used = np.isfinite(variances) & (df >= MIN_PRIOR_DF)
    if is_used.sum() < 2:
        return variances, df, 0.0
    used, half_df = variances[is_used], df[is_used] / 2
    used = np.maximum(used, MIN_RELATIVE_VARIANCE * np.median(used))
    logarithms = np.log(used * half_df) - digamma(half_df)
    excess = logarithms.var(ddof=1) - _compute_trigamma(half_df).mean()
    # The prior cannot hold more information than the markers that it was fitted to.
    max_df = np.maximum(2 * half_df.sum(), df)
    if excess <= 0:
        return used.mean() + 0 * variances, max_df, math.inf
    half_prior = _invert_trigamma(excess)
    prior = np.exp(logarithms.mean() + digamma(half_prior)) / half_prior
    total_df = df + 2 * half_prior
    posterior = (df * variances + 2 * half_prior * prior) / total_df
    return posterior, np.minimum(total_df, max_df), 2 * half_prior


def _compute_trigamma(x: np.ndarray) -> np.ndarray:
    """Return the trigamma function by its asymptotic series, which is faster than SciPy's."""
    inverse = 1 / (x + 6)
    square = inverse**2
    series = inverse + square / 2 + inverse * square * (1 / 6 - square * (1 / 30 - square / 42))
    return series + sum((x + shift) ** -2 for shift in range(6))


def _invert_trigamma(value: float) -> float:
    """Use Newton's method on the reciprocal, which is nearly linear (Smyth, 2004, appendix)."""
    x = 0.5 + 1 / value
    for _ in range(MAX_NEWTON_STEPS):
        trigamma = polygamma(1, x)
        x += (step := trigamma * (1 - trigamma / value) / polygamma(2, x))
        if abs(step) < 1e-10 * x:
            break
    return float(x)
