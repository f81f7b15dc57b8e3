"""From a block's fits to estimates of contrasts, with their variances and degrees of freedom.

A joint hypothesis is split into uncorrelated contrasts, whose mean squared t is its F statistic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsel.differential.hypotheses import Hypotheses
from jaxsel_kernels.differential.fit import Estimates

# A contrast is estimable if less than this fraction of its squared length is aliased.
MAX_ALIASED_FRACTION = 1e-10
# With fewer degrees of freedom the data do not estimate a contrast's variance.
MIN_DF = 0.1
# In unbalanced data the unbounded estimate of a variance can be negative.
MIN_UNBOUNDED_FRACTION = 0.05
# Kenward and Roger match the variance of an F distribution, which needs more degrees of freedom.
MIN_MATCHED_DF = 4


class Contrasts(NamedTuple):
    """Arrays ``(contrasts, markers)``, with NaN where a contrast cannot be tested.

    ``unscaled`` is the variance that independent errors of variance 1 would give.
    """

    estimate: np.ndarray
    variance: np.ndarray
    unscaled: np.ndarray
    df: np.ndarray


class BlockContrasts:
    """Computes the contrasts of one block.

    A moderated test needs variances that are distributed like a chi-square, which a variance
    truncated at the boundary is not. With ``is_moderated`` they take the kernel's unbounded scoring
    step, which in balanced data gives the mean squares of the analysis of variance.
    """

    def __init__(self, fit: Estimates, *, is_moderated: bool, uses_kenward_roger: bool) -> None:
        self.fit, self.is_moderated, self.uses_kenward_roger = fit, is_moderated, uses_kenward_roger
        self.is_deficient = np.einsum("iim->m", fit.aliasing) > 0.5

    def compute_all(self, hypotheses: Hypotheses) -> list[Contrasts]:
        """Return the contrasts of the summary's rows, and then those of each term."""
        terms = [
            self._split_term(x) if len(x) > 1 else self._compute_rows(x)
            for x in hypotheses.terms.values()
        ]
        return [self._compute_rows(hypotheses.weights), *terms]

    def _compute_rows(self, weights: np.ndarray) -> Contrasts:
        def project(matrix: Any) -> np.ndarray:
            return np.einsum("hjm,hj->hm", np.tensordot(weights, matrix, 1), weights)

        estimate = weights @ self.fit.coefficients
        if self.is_deficient.any():
            aliased = (np.tensordot(weights, self.fit.aliasing, 1) ** 2).sum(axis=1)
            is_aliased = aliased > MAX_ALIASED_FRACTION * (weights**2).sum(axis=1, keepdims=True)
            estimate = np.where(is_aliased, np.nan, estimate)
        return self._compute_contrasts(estimate, project)

    def _compute_contrasts(
        self, estimate: np.ndarray, project: Callable[[Any], np.ndarray]
    ) -> Contrasts:
        """``project`` maps a covariance matrix of the coefficients to the contrasts' variances."""
        fit = self.fit
        variance = project(fit.covariance)
        slopes = np.reshape([project(x) / variance for x in fit.derivatives], (-1, *variance.shape))
        spread = np.einsum("khm,klm,lhm->hm", slopes, fit.variance_covariance, slopes)
        df = 1 / (1 / fit.residual_df + spread / 2)
        if self.uses_kenward_roger:
            ratio = 1 + project(fit.bias) / variance
            if self.is_moderated:
                ratio += np.einsum("khm,km->hm", slopes, fit.scoring_step)
            variance = variance * np.maximum(ratio, MIN_UNBOUNDED_FRACTION)
        variance = variance * fit.scale
        invalid = np.where(np.isfinite(estimate) & (variance > 0) & (df > MIN_DF), 0, np.nan)
        return Contrasts(*(x + invalid for x in (estimate, variance, project(fit.unscaled), df)))

    def _split_term(self, weights: np.ndarray) -> Contrasts:
        fit, size = self.fit, len(weights)

        def restrict(matrix: Any) -> np.ndarray:
            left = np.tensordot(weights, matrix, 1)
            return np.tensordot(left, weights, (1, 1)).transpose(1, 0, 2)

        # Rows that span the part of the hypothesis that each marker can estimate, and zero rows.
        covariance = np.nan_to_num(restrict(fit.covariance), posinf=0, neginf=0)
        rows = np.broadcast_to(np.eye(size), covariance.shape).copy()
        if self.is_deficient.any():
            lengths = np.linalg.norm(weights, axis=1)
            aliased = np.tensordot(weights / lengths[:, None], fit.aliasing, 1).transpose(2, 0, 1)
            values, vectors = np.linalg.eigh(aliased @ aliased.mT)
            partial = vectors.mT * (values < MAX_ALIASED_FRACTION)[..., None] / lengths
            rows = np.where((values[:, -1] >= MAX_ALIASED_FRACTION)[:, None, None], partial, rows)
        # lmerTest's degrees of freedom depend on its choice of the principal axes.
        if not self.is_moderated and not self.uses_kenward_roger:
            values, vectors = np.linalg.eigh(rows @ covariance @ rows.mT)
            rows = (vectors.mT * (values > 1e-13 * values[:, -1:])[..., None]) @ rows
        rows = _orthonormalize(rows, covariance)

        def rotate(matrix: Any) -> np.ndarray:
            return rows @ restrict(matrix) @ rows.mT

        estimate = (rows @ (weights @ fit.coefficients).T[..., None])[..., 0].T
        contrasts = self._compute_contrasts(estimate, lambda x: np.einsum("mii->im", rotate(x)))
        if self.is_moderated or not self.uses_kenward_roger or not len(fit.derivatives):
            return contrasts
        derivatives = np.array([rotate(x) for x in fit.derivatives])
        return _apply_kenward_roger(contrasts, fit, rotate(fit.bias), derivatives)


def _orthonormalize(rows: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Apply Gram-Schmidt to each marker's rows, in the inner product of its ``covariance``."""
    rows = rows.copy()
    for index in range(rows.shape[1]):
        products = (rows[:, index:] @ (covariance @ rows[:, index, :, None]))[..., 0]
        products *= np.where(products[:, :1] > 0, products[:, :1] ** -0.5, 0)
        rows[:, index] *= np.where(products[:, :1] > 0, 1 / products[:, :1], 0)
        rows[:, index + 1 :] -= products[:, 1:, None] * rows[:, None, index]
    return rows


def _apply_kenward_roger(
    contrasts: Contrasts, fit: Estimates, bias: np.ndarray, derivatives: np.ndarray
) -> Contrasts:
    """Return equal contrasts that combine to the scaled F test of Kenward and Roger (1997).

    ``bias`` and ``derivatives`` are those of the contrasts, whose covariance is the identity.
    """
    is_valid = np.isfinite(contrasts.estimate)
    size, estimate = is_valid.sum(axis=0), np.nan_to_num(contrasts.estimate).T
    mask = is_valid.T[:, None] & is_valid.T[..., None]
    bias, derivatives = np.where(mask, bias, 0), np.where(mask, derivatives, 0)
    solved = np.linalg.solve(np.eye(len(is_valid)) + bias, estimate[..., None])[..., 0]
    statistic = (solved * estimate).sum(axis=1) / (size * fit.scale)
    traces, weights = np.einsum("kmii->km", derivatives), fit.variance_covariance
    a1 = 2 * size**2 / fit.residual_df + np.einsum("km,klm,lm->m", traces, weights, traces)
    a2 = 2 * size / fit.residual_df + np.einsum(
        "kmij,klm,lmij->m", derivatives, weights, derivatives
    )
    g = ((size + 1) * a1 - (size + 4) * a2) / ((size + 2) * a2)
    b = (a1 + 6 * a2) / (2 * size * (3 * size + 2 * (1 - g)))
    mean = 1 / (1 - a2 / size)
    variance = 2 / size * (1 + g * b) / ((1 - (size - g) * b) ** 2 * (1 - (size + 2 - g) * b))
    df = 4 + (size + 2) / (size * variance / (2 * mean**2) - 1)
    is_matched = (2 * size / a2 > MIN_MATCHED_DF) & (df > 2)
    statistic *= np.where(is_matched, df / (mean * (df - 2)), 1)
    ones = np.where(is_valid, 1, np.nan)
    return Contrasts(
        ones * statistic**0.5, ones, ones, ones * np.where(is_matched, df, 2 * size / a2)
    )
