"""Finding which markers are constant, or linear in time, within every subject."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Deviations below this fraction of a marker's range are rounding error.
TOLERANCE = 1e-11
BLOCK_COLUMNS = 128


class MarkerCounts(NamedTuple):
    """How many markers are constant within subject, linear in time, or neither."""

    constant: int
    linear: int
    varying: int


@dataclass(frozen=True)
class MarkerTable:
    """Marker values, stored without repeating a subject's value at each visit.

    ``order`` lists the markers by kind: constant, linear, varying. ``levels`` has subject
    means of the first two kinds, ``slopes`` the linear ones' multiples of ``slope_basis``,
    and ``varying`` the rest, by visit.
    """

    order: np.ndarray
    levels: np.ndarray
    slopes: np.ndarray
    varying: np.ndarray
    slope_basis: np.ndarray

    @property
    def counts(self) -> MarkerCounts:
        """The number of markers of each kind."""
        linear = self.slopes.shape[1]
        return MarkerCounts(self.levels.shape[1] - linear, linear, self.varying.shape[1])

    def expand_to_visits(self, subjects: np.ndarray, rows: np.ndarray, skip: int = 0) -> np.ndarray:
        """Return values at some rows, in ``order``, without the first ``skip`` markers."""
        counts, members = self.counts, subjects[rows]
        levels = self.levels[members, skip:]
        if skip <= counts.constant:
            levels[:, counts.constant - skip :] += (
                self.slope_basis[rows, None] * self.slopes[members]
            )
        return np.hstack([levels, self.varying[rows]])

    def get_column_block(
        self, subjects: np.ndarray, markers: slice | np.ndarray, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return some markers at ``rows``, by default all, in the design's order."""
        marker_mask = np.zeros(self.order.size, bool)
        marker_mask[markers] = True
        part, rows = self.take(marker_mask), np.arange(subjects.size) if rows is None else rows
        return part.expand_to_visits(subjects, rows)[:, np.argsort(part.order)]

    def take(self, marker_mask: np.ndarray) -> "MarkerTable":
        """Return the markers in ``marker_mask``."""
        constant, linear, varying = np.split(marker_mask[self.order], np.cumsum(self.counts[:2]))
        order = (np.cumsum(marker_mask) - 1)[self.order[marker_mask[self.order]]]
        levels = self.levels[:, np.append(constant, linear)]
        return MarkerTable(
            order, levels, self.slopes[:, linear], self.varying[:, varying], self.slope_basis
        )

    def select_subjects(self, subject_mask: np.ndarray, subjects: np.ndarray) -> "MarkerTable":
        """Return the subjects in ``subject_mask``."""
        rows = subject_mask[subjects]
        return MarkerTable(
            order=self.order,
            levels=self.levels[subject_mask],
            slopes=self.slopes[subject_mask],
            varying=self.varying[rows],
            slope_basis=self.slope_basis[rows],
        )

    def compute_missing_fractions(self) -> np.ndarray:
        """Return each marker's fraction of subjects without a value or, if it varies, of visits."""
        fractions = np.append(
            np.isnan(self.levels).mean(axis=0), np.isnan(self.varying).mean(axis=0)
        )
        return fractions[np.argsort(self.order)]

    def compute_means(self) -> np.ndarray:
        """Return each marker's mean over subjects or, if it varies freely, over visits."""
        return np.append(self.levels.mean(axis=0), self.varying.mean(axis=0))[
            np.argsort(self.order)
        ]

    def compute_standard_deviations(self, subjects: np.ndarray) -> np.ndarray:
        """Return each marker's SD over visits."""
        counts = np.bincount(subjects)
        levels = self.levels - self.levels[:1]
        squares = counts @ (levels - counts @ levels / subjects.size) ** 2
        squares[self.counts.constant :] += counts @ self.slopes**2
        varying = (self.varying - self.varying[:1]).var(axis=0) * subjects.size
        return np.sqrt(np.append(squares, varying) / (subjects.size - 1))[np.argsort(self.order)]

    def append_time_terms(
        self, subjects: np.ndarray, times: np.ndarray, centres: np.ndarray
    ) -> "MarkerTable":
        """Append each marker, less its centre, times the time."""
        marker_count, constant = self.order.size, self.counts.constant
        constant_values, other_centres = np.split(centres[self.order], [constant])
        constant_values = self.levels[:, :constant] - constant_values
        time_mean, time_slope = self._compute_time_profile(subjects, times)
        values = (
            self.expand_to_visits(subjects, np.arange(subjects.size), skip=constant) - other_centres
        )
        marker_order, product_order = (
            np.split(self.order, [self.levels.shape[1]]),
            np.split(self.order + marker_count, [constant]),
        )
        return dataclasses.replace(
            self,
            order=np.concatenate(
                [marker_order[0], product_order[0], marker_order[1], product_order[1]]
            ),
            levels=np.hstack([self.levels, constant_values * time_mean]),
            slopes=np.hstack([self.slopes, constant_values * time_slope]),
            varying=np.hstack([self.varying, values * times[:, None]]),
        )

    def has_only_products(self, subjects: np.ndarray, times: np.ndarray) -> bool:
        """Tell whether every linear marker is, within each subject, a multiple of the time."""
        time_mean, time_slope = self._compute_time_profile(subjects, times)
        levels = self.levels[:, self.counts.constant :]
        deviation = np.abs(levels * time_slope - self.slopes * time_mean)
        at_zero = levels[time_mean.ravel() == 0]
        return bool(
            (deviation <= TOLERANCE * np.abs(levels * time_mean)).all() and not at_zero.any()
        )

    def _compute_time_profile(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the level and the slope of time itself, each as a column by subject."""
        sums = [np.bincount(subjects, x) for x in (times, times * self.slope_basis)]
        return (sums / np.bincount(subjects))[..., None]


def compress_markers(markers: np.ndarray, subjects: np.ndarray, times: np.ndarray) -> MarkerTable:
    """Classify the markers of rows that are sorted by subject and time.

    A marker with missing values is constant if no subject has two values of it, and otherwise
    varying.
    """
    counts = np.bincount(subjects)
    starts = np.cumsum(counts) - counts

    def average_by_subject(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, axis=-1) / counts

    # Differences from the first visit are exactly zero for a subject seen at one time.
    basis = times - times[starts][subjects]
    basis -= average_by_subject(basis)[subjects]
    time_sd = np.sqrt(average_by_subject(basis**2))
    basis /= np.where(time_sd > 0, time_sd, 1)[subjects]

    levels, slopes = markers[starts].T.copy(), np.zeros((markers.shape[1], counts.size))
    kinds = np.zeros(markers.shape[1], int)
    for start in range(0, kinds.size, BLOCK_COLUMNS):
        block = slice(start, start + BLOCK_COLUMNS)
        values = markers[:, block].T
        if (is_missing := np.isnan(values)).any():
            low, high = (x.reduceat(values, starts, axis=1) for x in (np.fmin, np.fmax))
            is_constant = np.sum(high - low > TOLERANCE * np.abs(high), axis=1) == 0
            if is_constant.all():
                levels[block] = high
                continue
            levels[block][is_constant] = high[is_constant]
            values = np.where(is_constant[:, None], high[:, subjects], values)
        change = values - np.repeat(levels[block], counts, axis=1)
        if is_missing.any():
            change[is_constant] = 0
        if not change.any():
            continue
        tolerance = TOLERANCE * np.nan_to_num(np.ptp(values, axis=1))
        means, slopes[block] = average_by_subject(change), average_by_subject(change * basis)
        levels[block] += means
        residuals = change - means[:, subjects] - slopes[block][:, subjects] * basis
        kinds[block] = np.select(
            [np.abs(change).max(axis=1) <= tolerance, np.abs(residuals).max(axis=1) <= tolerance],
            [0, 1],
            default=2,
        )
    order = np.argsort(kinds, kind="stable")
    structured = order[: np.sum(kinds < 2)]
    return MarkerTable(
        order, levels[structured].T, slopes[kinds == 1].T, markers[:, kinds == 2], basis
    )
