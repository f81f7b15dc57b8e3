"""Folds of whole subjects, which do not depend on their labels or on the order of the rows."""

import numpy as np
from jaxtyping import Bool, Int

from jaxsel.data.design import Design
from jaxsel.data.folds import assign_folds, list_held_out_folds
from jaxsel.errors import InputError
from jaxsel.gee.options import PGSOptions
from jaxsel.runtime.keys import derive_key
from jaxsel_kernels.gee.search import FoldLayout

MIN_SUBJECTS = 6
# Subjects with equal mean responses, as most are if it is binary, are ordered by this many markers.
SORT_KEY_MARKER_COUNT = 8


def rank_subjects(design: Design) -> Int[np.ndarray, " subjects"]:
    """Return each subject's rank by mean response."""
    visit_counts = np.bincount(design.subjects)
    keys = np.vstack([design.markers.T[:SORT_KEY_MARKER_COUNT][::-1], design.response])
    totals = [np.bincount(design.subjects, x) for x in np.where(np.isnan(keys), 0, keys)]
    return np.argsort(np.lexsort(totals / visit_counts))


def assign_subject_folds(
    ranks: Int[np.ndarray, " subjects"], fold_count: int, repeat_count: int, seed: int
) -> Int[np.ndarray, "repeats subjects"]:
    """Assign subjects to folds, stratified by their ``ranks``."""
    strata = np.arange(ranks.size) // fold_count
    keys = (derive_key(seed, "folds", repeat) for repeat in range(repeat_count))
    return np.array([assign_folds(strata, fold_count, key)[ranks] for key in keys])


def create_training_masks(
    design: Design, fold_count: int, seed: int
) -> Bool[np.ndarray, "folds rows"]:
    """Return the training rows of each of at most ``fold_count`` folds, for tuning a strength."""
    subject_count, remedy = len(design.subject_labels), "give a `strength`"
    if subject_count < MIN_SUBJECTS:
        raise InputError(
            f"{subject_count} subjects are too few to choose the penalty by cross-validation, "
            f"which needs {MIN_SUBJECTS}. Add subjects, or {remedy}."
        )
    fold_count = min(fold_count, subject_count)
    (folds,) = assign_subject_folds(rank_subjects(design), fold_count, 1, seed)
    training_masks = folds[design.subjects] != np.arange(fold_count)[:, None]
    check_training_responses(design, training_masks, remedy)
    return training_masks


def check_training_responses(
    design: Design, training_masks: Bool[np.ndarray, "fits rows"], remedy: str
) -> None:
    """Raise if the response is constant in a training set."""
    first_values = design.response[training_masks.argmax(axis=1), None]
    if not ((design.response != first_values) & training_masks).any(axis=1).all():
        raise InputError(
            f"The response {design.schema.response!r} is constant but for a few subjects, so a "
            f"fold of the cross-validation has nothing to fit. Check the column, or {remedy}."
        )


class Folds(FoldLayout):
    """The layout of repeated and possibly nested cross-validation."""

    @classmethod
    def from_design(cls, design: Design, options: PGSOptions, seed: int) -> "Folds":
        """Assign the subjects to folds, and list the fits."""
        subject_count, fold_count = len(design.subject_labels), options.folds
        if subject_count < max(fold_count, MIN_SUBJECTS):
            raise InputError(
                f"{subject_count} subjects are too few for {fold_count} folds. Use fewer "
                f"folds; at least {MIN_SUBJECTS} subjects are needed."
            )
        folds = assign_subject_folds(rank_subjects(design), fold_count, options.repeats, seed)
        fold_sets = list_held_out_folds(fold_count, options.nested)
        first, last = np.array([[min(x), max(x)] for x in fold_sets]).T
        indices = np.arange(options.repeats * first.size).reshape(options.repeats, -1) + 1
        fit_indices = np.zeros((options.repeats, fold_count, fold_count), np.int32)
        fit_indices[:, first, last] = fit_indices[:, last, first] = indices
        masks = (folds[:, None] == first[:, None]) | (folds[:, None] == last[:, None])
        masks = np.vstack([np.zeros(subject_count, bool), *masks])
        return cls(folds.astype(np.int32), fit_indices, masks)
