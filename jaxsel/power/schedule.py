"""Drawing a study's subjects and visits from those of a pilot."""

from typing import NamedTuple

import numpy as np

from jaxsel.differential.layout import rank_within

# A group with more levels per subject, such as families, gains levels with the sample size.
MAX_FIXED_LEVELS_PER_SUBJECT = 0.25


class Rows(NamedTuple):
    """A study's rows. Each lies ``fractions`` of the way from one row of the pilot to another.

    ``copies`` counts the earlier subjects that come from the same subject of the pilot.
    """

    subjects: np.ndarray
    copies: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    fractions: np.ndarray

    def take(self, values: np.ndarray) -> np.ndarray:
        """Return the pilot's ``values`` in the nearest rows."""
        return values[np.where(self.fractions < 0.5, self.starts, self.ends)]

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """Return the pilot's ``values``, which are linear in time between its visits."""
        return (
            values[self.starts].T + self.fractions * (values[self.ends] - values[self.starts]).T
        ).T


class Schedule:
    """The pilot's visits. ``keys`` are columns, by priority, whose distribution a study keeps."""

    def __init__(self, subjects: np.ndarray, times: np.ndarray, keys: list[np.ndarray]) -> None:
        self.times, self.counts = times, np.bincount(subjects)
        self.row_order = np.lexsort([times, subjects])
        means = [np.bincount(subjects, key) / self.counts for key in keys]
        self.subject_order = np.lexsort([self.counts, *means[::-1]])

    def draw_rows(
        self, rng: np.random.Generator, n_subjects: int, n_visits: int | None, dropout: float
    ) -> Rows:
        """Take a systematic sample of the subjects, which keeps the allocation to groups."""
        steps = (np.arange(n_subjects) + rng.random()) * self.counts.size / n_subjects
        sources = self.subject_order[steps.astype(int)]
        pilot_counts, first_rows = (
            self.counts[sources],
            (self.counts.cumsum() - self.counts)[sources],
        )
        counts = pilot_counts if n_visits is None else np.where(pilot_counts > 1, n_visits, 1)
        subjects = np.repeat(np.arange(n_subjects), counts)
        visits = rank_within(subjects)
        # A constant hazard loses the fraction `dropout` of the subjects by their last visit.
        progress = visits / np.maximum(counts - 1, 1)[subjects]
        is_kept = rng.random(n_subjects)[subjects] < (1 - dropout) ** progress
        subjects, visits, progress = subjects[is_kept], visits[is_kept], progress[is_kept]
        copies, first_rows = rank_within(sources)[subjects], first_rows[subjects]
        if n_visits is None:
            rows = self.row_order[first_rows + visits]
            return Rows(subjects, copies, rows, rows, np.zeros(rows.size))

        last_rows, times = first_rows + pilot_counts[subjects] - 1, self.times[self.row_order]
        targets = times[first_rows] + progress * (times[last_rows] - times[first_rows])
        # Shifting each subject's times past the previous subject's makes one sorted sequence.
        shifts = np.repeat(np.arange(self.counts.size), self.counts) * (2 * np.ptp(times))
        starts = np.searchsorted(times + shifts, targets + shifts[first_rows], "right") - 1
        starts = np.clip(starts, first_rows, last_rows)
        ends = np.minimum(starts + 1, last_rows)
        gaps = times[ends] - times[starts]
        fractions = (targets - times[starts]) / np.where(gaps > 0, gaps, np.inf)
        return Rows(subjects, copies, self.row_order[starts], self.row_order[ends], fractions)

    def draw_levels(self, rows: Rows, codes: np.ndarray) -> np.ndarray:
        """Return the levels of a random group in the study's ``rows``."""
        level_count = codes.max() + 1
        grows = level_count > MAX_FIXED_LEVELS_PER_SUBJECT * self.counts.size
        return rows.take(codes) + grows * level_count * rows.copies
