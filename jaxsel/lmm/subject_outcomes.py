"""A binary response that belongs to the subject, as in a case-control study with repeated samples.

A random intercept would explain such a response exactly, so each subject becomes one row.
"""

import dataclasses
import warnings

import numpy as np
import pandas as pd

from jaxsel.data.design import Design, check_identifiable, find_varying_columns
from jaxsel.data.groups import encode_groups
from jaxsel.data.identifiers import normalize_labels
from jaxsel.errors import InputError, format_name_list
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.random_terms import check_one_set_per_subject
from jaxsel.lmm.visits import Grouping

# A class nearly belongs to the subject if this many always have it for each one who changes class.
CONSTANT_SUBJECTS_PER_CHANGE = 10


def has_subject_outcome(design: Design) -> bool:
    """Tell whether the response has classes, and subjects have repeated rows of one class only."""
    is_repeat = np.diff(design.subjects) == 0
    is_binary = design.schema.classes is not None
    return bool(is_binary and is_repeat.any() and not np.diff(design.response)[is_repeat].any())


def warn_if_nearly_constant(design: Design) -> None:
    """Warn if so few subjects change class that a random intercept's variance has no bound."""
    counts = np.bincount(design.subjects)
    means = np.bincount(design.subjects, design.response) / counts
    changed = np.flatnonzero((means > 0) & (means < 1))
    least_constant = min(np.sum((means == value) & (counts > 1)) for value in (0, 1))
    if 0 < CONSTANT_SUBJECTS_PER_CHANGE * changed.size <= least_constant:
        names = format_name_list(design.subject_labels[index] for index in changed)
        warnings.warn(
            f"The response {design.schema.response!r} changes only within subject(s) {names}, so "
            "the random intercept's variance is barely bounded, odds ratios are inflated and the "
            "fit may not converge. If the response is each subject's status, give them one class.",
            stacklevel=5,
        )


def average_by_subject(
    design: Design,
    table: pd.DataFrame,
    matched: str | None,
    options: ModelOptions,
    marker_options: MarkerOptions,
) -> tuple[Design, ModelOptions]:
    """Return each subject's means as one row, and the options of a model for such rows."""
    schema, subjects = design.schema, design.subjects
    first_rows = np.flatnonzero(np.diff(subjects, prepend=-1))

    rows = design.rows[first_rows]
    if matched is not None:
        labels = normalize_labels(table[matched].iloc[design.rows])
        check_one_set_per_subject(labels, subjects, design.subject_labels)
        # The row that stands for a subject must have their set's label, if any has.
        rows = design.rows[np.lexsort([labels.isna(), subjects])[first_rows]]

    def average(values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            counts = np.add.reduceat(~np.isnan(values), first_rows, dtype=float)
            return np.add.reduceat(np.nan_to_num(values), first_rows) / counts

    times, covariates = average(design.times), average(design.covariates)
    conflicts = {
        "`process`": options.covariance.process is not None,
        "`random_slopes`": bool(options.random_slopes),
        "`time_interactions`": marker_options.time_interactions,
    }
    for term in schema.random_groups:
        group = Grouping("", encode_groups(table, term, design.rows).codes, 0)
        conflicts[f"the random group {':'.join(term)!r}"] = not group.is_constant_within(subjects)
    if schema.time is not None and np.ptp(times) <= 1e-9 * np.ptp(design.times):
        time_part, others = (schema.time.column, None), schema.covariates[1:]
        conflicts["products with time"] = any(time_part in x.parts for x in others + schema.markers)
        schema = dataclasses.replace(schema, time=None, covariates=others)
        times, covariates = 0 * times, covariates[:, 1:]
    for name in (name for name, is_conflict in conflicts.items() if is_conflict):
        raise InputError(
            f"The response {schema.response!r} never changes within a subject, so each subject's "
            f"rows are averaged, and {name} cannot be used. Leave that out. To compare the "
            "markers' trajectories between cases and controls, use fit_differential."
        )
    check_identifiable(schema, design.response[first_rows], covariates)
    markers = average(design.markers)
    # A marker that differs only within subjects is constant now.
    varies = find_varying_columns(markers)
    constant = np.array(schema.marker_names, object)[~varies].tolist()
    features = tuple(x for x, is_kept in zip(schema.markers, varies, strict=True) if is_kept)
    averaged = dataclasses.replace(
        design,
        schema=dataclasses.replace(schema, markers=features),
        omissions=design.omissions._replace(
            constant_markers=design.omissions.constant_markers + constant
        ),
        rows=rows,
        response=design.response[first_rows],
        covariates=covariates,
        subjects=subjects[first_rows],
        times=times,
        offset=None if design.offset is None else average(design.offset),
        markers=markers[:, varies],
    )
    return averaged, dataclasses.replace(options, trend="linear", selects_covariance=False)
