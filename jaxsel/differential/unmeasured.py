"""Telling values that were never measured from values that were not detected.

A failed sample, or a panel that was run on some samples only, lacks many markers at once. Such
cells say nothing about a marker's level, so they are neither censored nor tested for detection.
"""

from typing import NamedTuple

import numpy as np

from jaxsel.differential.design import DifferentialDesign

# A row that lacks this fraction of the markers is a sample that was not measured.
MIN_ABSENT_FRACTION = 0.8
# A panel is at least this many markers, and this fraction of all, that lack exactly the same rows.
MIN_PANEL_MARKERS, MIN_PANEL_FRACTION = 4, 0.005
# With fewer subjects in all, or fewer that lack the panel, markers share a pattern by chance.
MIN_SUBJECTS, MIN_ABSENT_SUBJECTS = 12, 3


class UnmeasuredRows(NamedTuple):
    """Masks of the rows that lack nearly every marker, and of those that each panel lacks."""

    samples: np.ndarray
    panels: np.ndarray

    def flag_cells(self, is_missing: np.ndarray) -> np.ndarray:
        """Return which of the missing cells ``(markers, rows)`` were not measured."""
        flags = is_missing & self.samples
        for rows in self.panels:
            flags[is_missing[:, rows].all(axis=1)] |= rows
        return flags


def find_unmeasured_rows(
    design: DifferentialDesign, is_missing: np.ndarray, *, has_limits: bool
) -> UnmeasuredRows | None:
    """Inspect the missing cells of a sample of markers, which ``has_limits`` or not."""
    if not is_missing.any():
        return None
    marker_count, row_count = is_missing.shape
    # Sparse markers are absent from most rows, so only the better half of the markers counts.
    missing_counts = is_missing.sum(axis=1)
    is_common = missing_counts <= np.median(missing_counts)
    samples = is_missing[is_common].mean(axis=0) >= MIN_ABSENT_FRACTION
    # A few markers are often all below their limits.
    if has_limits and marker_count < 2 * MIN_PANEL_MARKERS:
        samples[:] = False
    packed = np.packbits(is_missing & ~samples, axis=1)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
    _, indices, counts = np.unique(keys, return_index=True, return_counts=True)
    is_shared = counts >= max(MIN_PANEL_MARKERS, MIN_PANEL_FRACTION * marker_count)
    patterns = is_missing[indices[is_shared]] & ~samples
    # Markers that are absent from exactly one group are a finding, and not a panel.
    basis, sizes = design.orthogonal_basis[0], patterns.sum(axis=1)
    is_explained = ((patterns @ basis) ** 2).sum(axis=1) / row_count > sizes - 1e-6
    subjects = design.subject_term.codes if design.subject_term else np.arange(row_count)
    absent_counts = np.array([np.unique(subjects[rows]).size for rows in patterns])
    is_panel = (absent_counts >= MIN_ABSENT_SUBJECTS) & ~is_explained
    is_panel &= subjects.max() + 1 >= MIN_SUBJECTS
    return UnmeasuredRows(samples, patterns[is_panel]) if samples.any() or is_panel.any() else None
