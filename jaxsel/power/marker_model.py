"""A low-rank normal model of a pilot's markers, from which new subjects are drawn.

Resampling the pilot's subjects would repeat the chance correlations between their markers.
"""

from typing import NamedTuple

import numpy as np

from jaxsel.differential.detection import build_indicators


class FactorModel(NamedTuple):
    """A regression on the covariates, whose residuals have a few factors and independent noise."""

    coefficients: np.ndarray
    loadings: np.ndarray
    noise_sds: np.ndarray

    def draw(self, rng: np.random.Generator, covariates: np.ndarray) -> np.ndarray:
        """Return one row of markers for each row of ``covariates``."""
        count, (rank, marker_count) = len(covariates), self.loadings.shape
        noise = self.noise_sds * rng.standard_normal((count, marker_count))
        return (
            covariates @ self.coefficients
            + rng.standard_normal((count, rank)) @ self.loadings
            + noise
        )


def fit_factor_model(
    values: np.ndarray, covariates: np.ndarray, df: int, excess_variances: np.ndarray | float = 0
) -> tuple[FactorModel, np.ndarray]:
    """Return the model and its variances, less ``excess_variances``, for ``df`` free values.

    It keeps the principal components above the Marchenko-Pastur edge, and removes their upward bias
    (Baik and Silverstein, 2006).
    """
    coefficients, _, rank, _ = np.linalg.lstsq(covariates, values, rcond=1e-10)
    residuals, df = values - covariates @ coefficients, max(df - rank, 1)
    variances = (residuals**2).sum(axis=0) / df
    is_varying = variances > 1e-20 * (values**2).mean(axis=0).max()
    scaled = residuals / np.sqrt(df * np.where(is_varying, variances, np.inf))
    _, singular_values, vectors = np.linalg.svd(scaled, full_matrices=False)
    ratio = is_varying.sum() / df
    is_kept = singular_values > 1 + ratio**0.5
    eigenvalues = singular_values[is_kept] ** 2
    noise = max(is_varying.sum() - eigenvalues.sum(), 0) / max(is_varying.sum() - is_kept.sum(), 1)
    centred = eigenvalues - noise * (1 + ratio)
    spikes = (centred + np.sqrt(np.maximum(centred**2 - 4 * ratio * noise**2, 0))) / 2
    loadings = np.sqrt(spikes)[:, None] * vectors[is_kept]
    loadings /= np.sqrt(np.maximum((loadings**2).sum(axis=0), 1))
    variances = np.maximum(variances - excess_variances, 0)
    noise_variances = variances * np.maximum(1 - (loadings**2).sum(axis=0), 0)
    return FactorModel(coefficients, loadings * variances**0.5, noise_variances**0.5), variances


def _split_covariates(
    covariates: np.ndarray, subjects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the subjects' means, and the rows' deviations from them."""
    means = build_indicators(subjects) @ covariates / np.bincount(subjects)[:, None]
    deviations = covariates - means[subjects]
    return means, deviations * (np.abs(deviations) > 1e-10 * np.abs(covariates).max(axis=0))


class MarkerModel:
    """Markers as the sum of a part for each subject and a part for each visit."""

    def __init__(self, values: np.ndarray, covariates: np.ndarray, subjects: np.ndarray) -> None:
        """``covariates`` include the intercept."""
        counts = np.bincount(subjects)
        (means, deviations), (between, within) = (
            _split_covariates(x, subjects) for x in (values, covariates)
        )
        self.within, variances = fit_factor_model(deviations, within, subjects.size - counts.size)
        self.between, _ = fit_factor_model(
            means, between, counts.size, variances * np.mean(1 / counts)
        )

    def draw(
        self, rng: np.random.Generator, covariates: np.ndarray, subjects: np.ndarray
    ) -> np.ndarray:
        """Return the markers of new subjects."""
        between, within = _split_covariates(covariates, subjects)
        return self.between.draw(rng, between)[subjects] + self.within.draw(rng, within)
