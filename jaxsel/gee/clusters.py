"""Reading repeated measures, and building a working correlation on their visits."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxsel.data.design import Design, build_design
from jaxsel.data.imputation import prepare_imputation
from jaxsel.data.reading import Data, read_table
from jaxsel.data.response import FAMILIES
from jaxsel.data.roles import Names, assign_roles
from jaxsel.data.spline import SplineBasis
from jaxsel.errors import InputError
from jaxsel.results.separation import find_separating_directions
from jaxsel.screening.trend import build_with_trend, choose_spline, select_spline_columns
from jaxsel_kernels.gee.correlations import CORRELATIONS, AbstractCorrelation
from jaxsel_kernels.likelihoods import AbstractLikelihood, Gaussian

MAX_UNSTRUCTURED_TIMES = 50


def read_repeated(
    data: Data,
    family: str | None,
    trend: str,
    *,
    response: str,
    subject: str,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    offset: str | None = None,
    case: Any = None,
) -> Design:
    """Read and validate a table. Unless ``trend`` is none, linear time is a covariate.

    Missing markers stay NaN, and a Gaussian response has its offset subtracted.
    """
    if subject is None:
        raise InputError("GEE needs `subject`, the column that identifies each row's subject.")
    table = read_table(data, text=[subject], names=[response, time, markers, covariates, offset])
    roles = assign_roles(
        table,
        response=response,
        subject=subject,
        time=time,
        markers=markers,
        covariates=covariates,
        offset=offset,
        fit_time=False,
    )
    # The response of any other registered family is read as a continuous one.
    read_as = family if family in (None, *FAMILIES) else Gaussian.name
    build = partial(build_design, table, complete=False, keep_zero=True, family=read_as, case=case)
    design = build_with_trend(build, roles, trend)
    if len(design.subject_labels) < 3:
        raise InputError(f"Column {subject!r} has fewer than 3 subjects, too few for GEE.")
    if design.offset is not None and family in (None, Gaussian.name):
        design = replace(design, response=design.response - design.offset, offset=None)
    return prepare_imputation(_complete_subject_level_markers(design))


def find_subject_level_markers(markers: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Flag the columns in which no subject, whose rows are consecutive, has two values."""
    first_rows = np.flatnonzero(np.diff(subjects, prepend=-1))
    low, high = (x.reduceat(markers, first_rows) for x in (np.fmin, np.fmax))
    return np.count_nonzero(low < high, axis=0) == 0


def copy_within_subjects(markers: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Give each missing cell an observed value of its subject, if there is one."""
    values = np.full((subjects.max() + 1, markers.shape[1]), np.nan)
    np.fmax.at(values, subjects, markers)
    return np.where(np.isnan(markers), values[subjects], markers)


def _complete_subject_level_markers(design: Design) -> Design:
    """A mean would make such a marker vary within subject, and so dilute its effect."""
    markers, subjects = design.markers, design.subjects
    if not (incomplete := np.flatnonzero(np.isnan(markers).any(axis=0))).size:
        return design
    indices = incomplete[find_subject_level_markers(markers[:, incomplete], subjects)]
    completed = copy_within_subjects(markers[:, indices], subjects)
    if count := int(np.isnan(markers[:, indices]).sum() - np.isnan(completed).sum()):
        markers[:, indices] = completed
        note = (
            f"Copied {count:,} missing value(s) of markers that are constant within subject from "
            "the subject's other visits."
        )
        omissions = design.omissions._replace(notes=[*design.omissions.notes, note])
        return replace(design, omissions=omissions)
    return design


def centre_offset(design: Design) -> tuple[np.ndarray, float]:
    """Return the offset minus its mean, which the intercept absorbs, and that mean."""
    offset = np.zeros(design.response.size) if design.offset is None else design.offset
    return offset - offset.mean(), float(offset.mean())


def choose_finite_spline(design: Design, trend: str, likelihood: AbstractLikelihood) -> SplineBasis:
    """Return the spline of ``trend``, without its last columns while they separate the responses.

    They do if, for example, no subject has an event at the first visit.
    """
    spline = choose_spline(design, trend)
    if likelihood.is_linear or not spline.variances.size:
        return spline
    times, time_indices = np.unique(design.times, return_inverse=True)
    means = np.bincount(time_indices, design.response) / np.bincount(time_indices)
    linear = np.vander((times - times.mean()) / times.std(), 2)
    columns, count = np.hstack([linear, spline.evaluate(times)]), spline.variances.size
    while count and len(
        find_separating_directions(columns[:, : 2 + count], means, means - means.mean(), likelihood)
    ):
        count -= max(1, count // 4)
    return select_spline_columns(spline, list(range(count)))


def build_working_correlation(design: Design, name: str) -> AbstractCorrelation:
    """Return a working correlation over the design's visits, or raise if it is not valid."""
    correlation_type, time = CORRELATIONS[name], design.schema.time
    if correlation_type.needs_time:
        if time is None:
            raise InputError(
                f"The {name} correlation needs `time`, the column with each visit's time; the "
                "order of rows is never used. Give it, or use correlation='exchangeable'."
            )
        is_repeat = (np.diff(design.subjects) == 0) & (np.diff(design.times) == 0)
        for row in np.flatnonzero(is_repeat)[:1]:
            raise InputError(
                f"Subject {design.subject_labels[design.subjects[row]]!r} has two rows at "
                f"{time.column} = {time.describe(design.times[row])}, and the {name} correlation "
                "needs one. Average the repeats, or use correlation='exchangeable'."
            )
        max_time_count = min(MAX_UNSTRUCTURED_TIMES, len(design.subject_labels) - 1)
        if name == "unstructured" and (count := np.unique(design.times).size) > max_time_count:
            raise InputError(
                f"Column {time.column!r} has {count:,} distinct times, and an unstructured "
                f"correlation can have {max_time_count} here. Use the visit's number, or "
                "correlation='ar1'."
            )
    return correlation_type.from_visits(design.subjects, design.times)
