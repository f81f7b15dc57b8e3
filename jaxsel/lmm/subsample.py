"""A bounded sample of a cohort's visits as padded series, and the mean that they need."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg
from scipy.special import fdtrc

from jaxsel.lmm.reml import Blocks, Columns
from jaxsel.lmm.visits import LongitudinalData

MAX_SUBJECTS = 300
# Each subject keeps this many visits, or more if the subjects are few.
MIN_LENGTH, MAX_LENGTH, TARGET_ROWS = 12, 48, 600
# The numbers of spline columns. A larger one is used if the columns that it adds are significant.
TREND_SIZES, TREND_SIGNIFICANCE = (10, 20, 38), 0.005
MAX_STRONG_MARKERS = 30
SHORTLIST_SIZE = 200
MARKERS_PER_BLOCK = 512
BACKFITTING_CYCLES = 10


@dataclass(frozen=True)
class Subsample:
    """Some ``rows`` of ``visits``, by subject, at the true elements of ``mask``."""

    visits: LongitudinalData
    rows: np.ndarray
    mask: np.ndarray

    @classmethod
    def from_visits(cls, visits: LongitudinalData) -> Self:
        """Sample systematically by mean response, so that labels and row order have no effect."""
        counts = visits.visit_counts
        means = [np.bincount(visits.subjects, x) / counts for x in (visits.times, visits.response)]
        subjects = np.lexsort(means)
        if subjects.size > MAX_SUBJECTS and np.sum(counts > 1) > 1:
            subjects = subjects[counts[subjects] > 1]
        positions = np.linspace(0, subjects.size - 1, min(subjects.size, MAX_SUBJECTS))
        subjects = subjects[positions.round().astype(int)]
        lengths = counts[subjects, None]
        max_length = 2 * (np.clip(TARGET_ROWS // subjects.size, MIN_LENGTH, MAX_LENGTH) // 2)
        slots = np.arange(min(lengths.max(), max_length))
        # Pairs of consecutive visits keep the shortest lags, and phases vary the times kept.
        phases = np.arange(subjects.size)[:, None] * (5**0.5 - 1) / 2 % 1
        pairs = (slots // 2 * lengths + phases * (lengths - max_length)) * 2 // max_length
        offsets = np.where(lengths > max_length, pairs.astype(int) + slots % 2, slots)
        mask = slots < lengths
        return cls(visits, ((np.cumsum(counts) - counts)[subjects, None] + offsets)[mask], mask)

    def pad(self, values: np.ndarray) -> np.ndarray:
        """Arrange values at ``rows`` by subject, with zeros on padding."""
        padded = np.zeros((*self.mask.shape, *values.shape[1:]))
        padded[self.mask] = values
        return padded

    def build_basis(self, *parts: np.ndarray) -> Columns:
        """Return an orthonormal basis of the intercept, the covariates and other ``parts``."""
        return self.pad(_orthonormalize(self.visits.covariates[self.rows], *parts))

    def get_markers(self, markers: np.ndarray) -> np.ndarray:
        """Return the values of some markers, in the order of their indices."""
        return self.visits.markers.get_column_block(self.visits.subjects, markers, self.rows)


def remove_group_effects(visits: LongitudinalData, trend: np.ndarray) -> np.ndarray:
    """Return the response less its shrunken means by group, which would resemble covariance.

    A group that is constant within subjects only adds to the variance of the random intercept.
    """
    codes = [x.codes for x in visits.groups if not x.is_constant_within(visits.subjects)]
    if not codes:
        return visits.response
    basis = _orthonormalize(visits.covariates, trend)
    residual = visits.response - basis @ (basis.T @ visits.response)
    effects = np.zeros((1 + len(codes), residual.size))
    for _ in range(BACKFITTING_CYCLES):
        for effect, levels in zip(effects, [visits.subjects, *codes], strict=True):
            residual += effect
            effect[:] = (np.bincount(levels, residual) / (np.bincount(levels) + 1))[levels]
            residual -= effect
    return visits.response - effects[1:].sum(axis=0)


class WhitenedRegression:
    """Least squares on a subsample, after whitening by ``factors`` and adjusting for ``basis``."""

    def __init__(
        self, sample: Subsample, factors: Blocks, basis: Columns, response: np.ndarray
    ) -> None:
        self.sample, self.inverses = sample, np.linalg.inv(factors)
        self.basis = np.linalg.qr((self.inverses @ basis)[sample.mask]).Q
        self.residual = self._adjust(response[:, None])[:, 0]
        self.degrees = self.residual.size - self.basis.shape[1]

    def compute_weighted_residual(self) -> np.ndarray:
        """Return V⁻¹ times the residual, at the sample's rows."""
        return np.einsum("sij,si->sj", self.inverses, self.sample.pad(self.residual))[
            self.sample.mask
        ]

    def choose_trend_size(self, trend: np.ndarray, size: int) -> int:
        """Return how many of the ``trend`` columns are needed, given the first ``size``."""
        for larger in (x for x in TREND_SIZES if size < x and size < trend.shape[1]):
            added = scipy.linalg.orth(self._adjust(trend[:, size:larger]), 1e-6)
            count, explained = added.shape[1], np.sum((self.residual @ added) ** 2)
            unexplained, degrees = self.residual @ self.residual - explained, self.degrees - count
            if count and degrees > 0 and unexplained > 0:
                statistic = explained / count / (unexplained / degrees)
                if fdtrc(count, degrees, statistic) < TREND_SIGNIFICANCE:
                    return larger
        return size

    def shortlist_markers(self) -> np.ndarray:
        """Return the sorted indices of the markers that correlate most with the response."""
        markers = np.arange(len(self.sample.visits.marker_names))
        if markers.size <= SHORTLIST_SIZE:
            return markers
        blocks = np.array_split(markers, -(-markers.size // MARKERS_PER_BLOCK))
        scores = np.concatenate([self.residual @ self._adjust_markers(x) for x in blocks])
        return np.sort(np.argsort(-np.abs(scores))[:SHORTLIST_SIZE])

    def select_strong_markers(self, shortlist: np.ndarray) -> np.ndarray:
        """Select forwards while a marker is significant among all; return the sorted indices."""
        if not shortlist.size:
            return shortlist
        columns, residual = self._adjust_markers(shortlist), self.residual.copy()
        threshold, selected = 2 * np.log(len(self.sample.visits.marker_names)) + 4, list[int]()
        while len(selected) < min(MAX_STRONG_MARKERS, self.degrees // 4):
            squared_norms = np.sum(columns**2, axis=0)
            explained = (residual @ columns) ** 2 / np.maximum(squared_norms, 1e-6)
            best = int(np.argmax(explained))
            if explained[best] * (self.degrees - len(selected)) <= threshold * residual @ residual:
                break
            selected.append(best)
            unit = columns[:, best] / np.sqrt(squared_norms[best])
            columns -= np.outer(unit, unit @ columns)
            residual -= unit * (unit @ residual)
        return np.sort(shortlist[selected])

    def _adjust(self, columns: np.ndarray) -> np.ndarray:
        whitened = (self.inverses @ self.sample.pad(columns))[self.sample.mask]
        return whitened - self.basis @ (self.basis.T @ whitened)

    def _adjust_markers(self, markers: np.ndarray) -> np.ndarray:
        """Return adjusted markers of unit norm, or zero for those that the basis spans."""
        columns = self._adjust(_standardize(self.sample.get_markers(markers)))
        norms = np.linalg.norm(columns, axis=0)
        return columns / np.where(norms > 1e-9, norms, np.inf)


def _standardize(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns[:1]
    centred -= centred.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    return centred / np.where(norms > 0, norms, 1)


def _orthonormalize(*parts: np.ndarray) -> np.ndarray:
    columns = _standardize(np.hstack(parts))
    return scipy.linalg.orth(
        np.column_stack([np.ones(len(columns)) / len(columns) ** 0.5, columns]), 1e-7
    )
