"""Testing whether a marker is missing more often in some rows than in others."""

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from jaxsel.differential.design import DifferentialDesign
from jaxsel.differential.hypotheses import Hypotheses


def build_indicators(codes: np.ndarray) -> sparse.csr_array:
    """Return the matrix ``(levels, rows)`` that sums the rows of each level."""
    return sparse.csr_array((np.ones(codes.size), (codes, np.arange(codes.size))))


class DetectionTest:
    """Score tests of contrasts in a linear model for the indicator of a missing value.

    With few missing values, a sandwich variance is too small for a group that has none, and a
    pooled variance for a group that has them all. The largest of these variances is used, so the
    test is conservative, in the far tail too. ``hypotheses`` are on the orthogonal basis.
    """

    def __init__(self, design: DifferentialDesign, hypotheses: Hypotheses) -> None:
        self.basis = design.orthogonal_basis[0]
        self.hypotheses = hypotheses
        weights = np.vstack([hypotheses.weights[hypotheses.is_tested], *hypotheses.terms.values()])
        weights, self.row_indices = np.unique(weights, axis=0, return_inverse=True)
        self.contrasts = weights @ self.basis.T
        self.contrasts /= np.linalg.norm(self.contrasts, axis=1, keepdims=True)
        self.groups = [build_indicators(term.codes) for term in design.random_terms]
        has_subjects = design.subject_term is not None
        clusters = self.groups[0] if has_subjects else build_indicators(np.arange(design.rows.size))
        self.cluster_weights = [sparse.csr_array(clusters * row) for row in self.contrasts]

    def compute_p_values(self, is_undetected: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Return the p-values of the summary's rows and then the terms, for ``(markers, rows)``.

        Missing cells other than ``is_undetected`` were not measured, and have a score of 0. The
        p-values are NaN for a marker that is always or never detected.
        """
        hypotheses, row_count = self.hypotheses, len(self.hypotheses.names)
        result = np.full((row_count + len(hypotheses.terms), len(is_missing)), np.nan)
        if (indices := np.flatnonzero(is_undetected.any(axis=1) & ~is_missing.all(axis=1))).size:
            is_measured = (is_undetected | ~is_missing)[indices]
            statistics = self._compute_statistics(is_undetected[indices], is_measured)
            p_values = 2 * ndtr(-np.abs(statistics))[self.row_indices]
            sizes = [hypotheses.is_tested.sum(), *map(len, hypotheses.terms.values())]
            rows, *terms = np.split(p_values, np.cumsum(sizes)[:-1])
            result[np.flatnonzero(hypotheses.is_tested)[:, None], indices] = rows
            result[row_count:, indices] = [np.minimum(len(x) * x.min(axis=0), 1) for x in terms]
        return result

    def _compute_statistics(self, is_undetected: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
        counts = np.count_nonzero(is_measured, axis=1)
        fractions = np.count_nonzero(is_undetected, axis=1) / counts
        centred = np.ascontiguousarray(is_undetected.T) - fractions
        if not is_measured.all():
            centred *= is_measured.T
        scores, total = self.contrasts @ centred, fractions * (1 - fractions)
        pooled = []
        for group in self.groups:
            sizes, sums = group.sum(axis=1), group @ centred
            products = np.einsum("gm,gm->m", sums, sums) - counts * total
            shared = np.clip(products / (sizes @ (sizes - 1)), 0, total)
            loadings = ((group @ self.contrasts.T) ** 2).sum(axis=0)
            pooled.append(total + np.outer(loadings - 1, shared))
        residuals = centred - self.basis @ (self.basis.T @ centred / len(centred))
        sandwich = []
        for weights, contrast, score in zip(
            self.cluster_weights, self.contrasts, scores, strict=True
        ):
            sums = weights @ residuals + np.outer(weights @ contrast, score)
            sandwich.append(np.einsum("gm,gm->m", sums, sums))
        variances = np.maximum(np.max(pooled or [total], axis=0), sandwich)
        # A contrast within subjects has neither score nor variance if whole subjects are missing.
        return scores / np.sqrt(np.maximum(variances, 1e-12))
