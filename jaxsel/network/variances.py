"""The covariance of the shared slopes in SD units, given weights for the responses."""

from typing import NamedTuple

import numpy as np

from jaxsel.network.responses import Regressions


class HeldOutRows(NamedTuple):
    """Residual rows, each with weights that were estimated without it."""

    rows: np.ndarray
    weights: np.ndarray


def compute_standardized_covariance(
    regressions: Regressions, weights: np.ndarray, held_out: HeldOutRows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance of the slopes in SD units, and each one's degrees of freedom.

    They depend on three independent sources: the slopes' errors, the residual variances and the
    sample of covariates. The first two are estimated from ``held_out``, which must be in SD units
    too, and the last is jackknifed.
    """
    row_count, held_out_count = len(regressions.design), len(held_out.rows)
    design = regressions.design / regressions.design.std(axis=0, ddof=1)
    correlation = design.T @ design / (row_count - 1)
    inverse_gram = np.linalg.inv(correlation) / (row_count - 1)
    slopes = _shrink_slopes(
        regressions.standardized_slopes, np.diag(inverse_gram) * held_out.rows.var(axis=1).mean()
    )

    # A larger slope also makes its response's SD larger.
    weighted = held_out.rows * held_out.weights
    sd_gradient = np.tensordot(weighted, slopes[:, None] * (correlation @ slopes), (1, 2))
    effects = weighted.sum(axis=1)[:, None, None] * np.eye(len(slopes)) - sd_gradient
    error_covariance = (
        np.tensordot(effects @ inverse_gram, effects, ([0, 2], [0, 2])) / held_out_count
    )
    sd_effects = _centre_columns(weighted * held_out.rows @ slopes.T / (2 * (row_count - 1)))
    error_covariance += sd_effects.T @ sd_effects

    def compute_jackknife_variances(centred: np.ndarray) -> np.ndarray:
        squares = centred**2
        return np.maximum(squares.sum(axis=0) - squares * row_count / (row_count - 1), 0) / (
            row_count - 2
        )

    fitted = design @ slopes
    totals = compute_jackknife_variances(fitted) + np.mean(
        held_out.rows**2, axis=0
    ) * held_out_count / (row_count - 1)
    jackknife_slopes = np.sqrt(compute_jackknife_variances(design)) * (
        weights / np.sqrt(totals) @ slopes.T
    )
    jackknife_slopes = _centre_columns(jackknife_slopes) * np.sqrt(1 - 1 / row_count)
    covariance = error_covariance + jackknife_slopes.T @ jackknife_slopes
    # The jackknife depends on fourth moments, so it counts for fewer degrees of freedom.
    variance_of_variance = (
        np.diag(error_covariance) ** 2 / held_out_count
        + np.sum(_centre_columns(jackknife_slopes**2) ** 2, axis=0) / 2
    )
    return covariance, np.minimum(np.diag(covariance) ** 2 / variance_of_variance, held_out_count)


def _shrink_slopes(slopes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Shrink the responses' slopes to their true variance, or its noise would be counted twice."""
    means, variances = slopes.mean(axis=1, keepdims=True), slopes.var(axis=1)
    factors = np.sqrt(np.maximum(variances - noise, 0) / np.maximum(variances, 1e-300))
    return means + factors[:, None] * (slopes - means)


def _centre_columns(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=0)
