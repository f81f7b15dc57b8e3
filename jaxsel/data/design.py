"""The validated design that every regression method starts from."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import TimeAxis, check_column, describe_row
from jaxsel.data.identifiers import find_near_duplicates, normalize_labels
from jaxsel.data.offsets import OffsetTerm, check_log_exposure, read_offset
from jaxsel.data.options import NOTES, OPTIONS, format_option
from jaxsel.data.reading import Data, read_table
from jaxsel.data.response import COUNT_FAMILIES, encode_response
from jaxsel.data.roles import Roles
from jaxsel.data.terms import Feature, Levels, encode, expand_terms, find_factor_levels, is_factor
from jaxsel.errors import InputError, format_name_list
from jaxsel.memory import check_memory

INTERCEPT = "Intercept"
SORT_KEY_MARKER_COUNT = 30
# The approximate number of copies of the markers at any method's peak memory.
MARKER_COPIES = 4


@dataclass(frozen=True)
class Schema:
    """How a table's columns become the design's. New data are encoded by the same rules."""

    response: str
    subject: str | None
    time: TimeAxis | None
    levels: Levels
    covariates: tuple[Feature, ...]
    markers: tuple[Feature, ...]
    # The control's label and the case's, if the response has classes.
    classes: list[str] | None = None
    # The column of matched sets, and the columns that enter as their log2.
    matched: str | None = None
    logged: list[str] = dataclasses.field(default_factory=list)
    # The columns of each grouping factor that has random intercepts.
    random_groups: list[list[str]] = dataclasses.field(default_factory=list)
    # The offset's column, and whether the offset is that column's natural logarithm.
    offset: str | None = None
    offset_takes_log: bool = False
    # The value that replaces a missing one, by marker, if the method imputes by the mean.
    marker_means: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def case(self) -> str:
        """The class that is coded 1."""
        assert self.classes is not None
        return self.classes[1]

    @cached_property
    def marker_names(self) -> list[str]:
        """Labels of the penalized coefficients."""
        return [feature.name for feature in self.markers]

    @property
    def terms(self) -> list[str]:
        """Labels of all coefficients: the intercept, covariates, markers."""
        return [INTERCEPT, *(feature.name for feature in self.covariates), *self.marker_names]

    def read(self, data: Data) -> pd.DataFrame:
        """Read new rows, with their columns spelled as in the fit."""
        names = [self.response, *(x for f in self.covariates + self.markers for x, _ in f.parts)]
        text = [self.subject, self.matched, *chain(*self.random_groups)]
        # Predictions are often requested for a row of means.
        return read_table(data, text=text, names=[self.offset, names], summary_rows="keep")

    def read_offset(self, table: pd.DataFrame) -> np.ndarray:
        """Return each row's offset, which is 0 in a model without one."""
        if self.offset is None:
            return np.zeros(len(table))
        return read_offset(table, OffsetTerm(self.offset, self.offset_takes_log))

    def encode(
        self, table: pd.DataFrame, features: tuple[Feature, ...], *, complete: bool = True
    ) -> np.ndarray:
        """Return the values of some of the features.

        If ``complete``, a missing value takes its entry in ``marker_means``, or is refused.
        """
        for name in dict.fromkeys(name for feature in features for name, _ in feature.parts):
            check_column(table, name, "a predictor in the fit")
        values = encode(table, features, self.levels, self.time, logged=self.logged)
        if complete and self.marker_means and (missing := np.isnan(values)).any():
            means = [self.marker_means.get(feature.name, np.nan) for feature in features]
            values = np.where(missing, means, values)
        if complete and (missing := np.isnan(values)).any():
            affected = np.flatnonzero(missing.any(axis=0))
            raise InputError(
                f"Values are missing in {format_name_list(features[i].name for i in affected)} "
                f"({missing.sum():,} in all), the first in "
                f"{describe_row(table.index, missing[:, affected[0]])}. Impute them, drop those "
                "rows, or leave those columns out. fit_lmm can impute markers, given `imputations`."
            )
        return values


class ExcludedData(NamedTuple):
    """The parts of the table that the design excludes. A row may be missing several columns."""

    dropped_rows: int
    missing_by_column: dict[str, int]
    constant_markers: list[str]
    unused_columns: list[str]
    # What reading and joining the files excluded.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Frame:
    """Complete rows without their markers, sorted by subject, time and values.

    ``rows`` are their positions in the table, and ``subjects`` indexes ``subject_labels``. The
    intercept is implied. ``offset`` is on the scale of the linear predictor.
    """

    schema: Schema
    omissions: ExcludedData
    rows: np.ndarray
    response: np.ndarray
    covariates: np.ndarray
    subjects: np.ndarray
    subject_labels: list[str]
    times: np.ndarray
    offset: np.ndarray | None = dataclasses.field(default=None, kw_only=True)


@dataclass(frozen=True)
class Design(Frame):
    """A frame with the markers that vary."""

    markers: np.ndarray


def build_frame(
    table: pd.DataFrame,
    roles: Roles,
    *,
    time_zero: Any = None,
    keep_zero: bool = False,
    family: str | None = "gaussian",
    case: Any = None,
    log2: bool = False,
) -> Frame:
    """Validate and encode all of a table but the markers' values.

    Time counts from ``time_zero``, or else from its minimum; with ``keep_zero``, numbers stay as
    they are. ``family`` and ``case`` are those of ``encode_response``. ``log2`` applies to the
    markers' own columns.
    """
    time = None if roles.time is None else TimeAxis.from_column(table[roles.time])
    encoded_terms = [term for term in roles.markers if len(term) > 1] + list(roles.covariates)
    candidates = dict.fromkeys(name for name in chain(*encoded_terms) if name != roles.time)
    offset_column = None if roles.offset is None else roles.offset.column
    role_columns = [
        x for x in (roles.response, roles.subject, roles.time, offset_column) if x is not None
    ]
    group_columns = list(chain(*roles.random_groups))
    used = {*role_columns, *group_columns, *chain(*roles.covariates, *roles.markers)}
    unused = [name for name in table.columns.tolist() if name not in used]
    table = table[list(dict.fromkeys([*role_columns, *group_columns, *candidates]))]
    non_numeric = {name for name, dtype in table.dtypes.items() if dtype.kind not in "fiub"}
    factors = [name for name in candidates if name in non_numeric and is_factor(table[name])]

    required = [roles.response, *chain(*roles.covariates), roles.time, offset_column]
    required += group_columns
    is_empty = dict(zip(table.columns.tolist(), table.isna().to_numpy(bool).T, strict=True))
    missing = {name: is_empty[name] for name in required if name}
    labelled = {*factors, *group_columns, *[roles.response] * (family == "binomial")}
    for name in labelled.intersection(required, non_numeric):
        missing[name] = pd.isna(normalize_labels(table[name]).to_numpy())
    if time is not None:
        missing[time.column] = np.isnan(time.read(table))
    is_missing = np.column_stack(list(missing.values()))
    rows, counts = np.flatnonzero(~is_missing.any(axis=1)), is_missing.sum(axis=0).tolist()
    by_column = {name: count for name, count in zip(missing, counts, strict=True) if count}
    if not rows.size:
        raise InputError(
            f"Every row is missing the response or a covariate (missing cells: {by_column}). "
            "Fill them in, or leave out the covariates that are mostly missing."
        )
    notes = list(table.attrs.get(NOTES, ()))
    omissions = ExcludedData(len(table) - rows.size, by_column, [], unused, notes)
    table = table.iloc[rows] if by_column else table

    if time is not None and (time.dates or not keep_zero):
        time = _set_zero(table, time, time_zero)
    levels = {name: find_factor_levels(table[name]) for name in factors}
    features = expand_terms(roles.covariates, levels, roles.markers)
    _check_covariate_count(rows.size, [feature.name for feature in features])
    response, classes = encode_response(table[roles.response], family, case)
    markers = expand_terms(roles.markers, levels)
    schema = Schema(roles.response, roles.subject, time, levels, features, markers, classes)
    schema = dataclasses.replace(schema, random_groups=list(map(list, roles.random_groups)))
    if log2:
        unlogged = {roles.time, *levels, *chain(*roles.covariates)}
        logged = dict.fromkeys(name for name in chain(*roles.markers) if name not in unlogged)
        schema = dataclasses.replace(schema, logged=list(logged))
    if repeated := [name for name, count in Counter(schema.terms).items() if count > 1]:
        raise InputError(f"Two terms would be named {format_name_list(repeated)}. Rename a column.")
    offset = np.zeros(rows.size)
    if (term := roles.offset) is not None:
        schema = dataclasses.replace(schema, offset=term.column, offset_takes_log=term.takes_log)
        offset = read_offset(table, term)
        if family in COUNT_FAMILIES:
            check_log_exposure(offset, term)
    covariates = schema.encode(table, schema.covariates)
    check_identifiable(schema, response, covariates)
    subjects, subject_labels = _encode_subjects(table, roles.subject)
    times = np.zeros(rows.size) if time is None else time.read(table)

    order = np.lexsort([offset, response, *covariates.T[::-1], times, subjects])
    arrays = rows[order], response[order], covariates[order], subjects[order]
    sorted_offset = None if roles.offset is None else offset[order]
    return Frame(schema, omissions, *arrays, subject_labels, times[order], offset=sorted_offset)


def build_design(
    table: pd.DataFrame, roles: Roles, *, complete: bool = True, **options: Any
) -> Design:
    """Validate and encode a table, with the options of ``build_frame``.

    Unless ``complete``, markers may be missing.
    """
    frame = build_frame(table, roles, **options)
    schema, sorted_rows = frame.schema, np.sort(frame.rows)
    job = f"A fit to {sorted_rows.size:,} rows of {len(schema.markers):,} markers"
    required_bytes = MARKER_COPIES * 8 * sorted_rows.size * len(schema.markers)
    check_memory(job, required_bytes, "Screen the markers first")
    used = table.iloc[sorted_rows] if sorted_rows.size < len(table) else table
    markers = schema.encode(used, schema.markers, complete=complete)
    varies = find_varying_columns(markers)
    constant = list(compress(schema.marker_names, ~varies))
    if constant and not varies.any():
        raise InputError(f"Every marker is constant: {format_name_list(constant)}. Give others.")
    markers = markers if varies.all() else markers[:, varies]
    order = sorted_rows.searchsorted(frame.rows)

    fields: dict[str, Any] = vars(frame) | {
        "schema": dataclasses.replace(schema, markers=tuple(compress(schema.markers, varies))),
        "omissions": frame.omissions._replace(constant_markers=constant),
    }
    if roles.subject is None:
        # Without subjects, rows are sorted by their values, so that folds ignore row order.
        keys = *markers.T[:SORT_KEY_MARKER_COUNT, order], frame.response, *frame.covariates.T
        by_values = np.lexsort(keys)
        order = order[by_values]
        for name in ("rows", "response", "covariates", "times", "offset"):
            fields[name] = None if fields[name] is None else fields[name][by_values]
    return Design(**fields, markers=markers.T.take(order, axis=1).T)


def _set_zero(table: pd.DataFrame, time: TimeAxis, time_value: Any) -> TimeAxis:
    times = time.read(table)
    zero = times.min() if time_value is None else time.locate(time_value, "origin")
    if (is_early := times < zero).any():
        raise InputError(
            f"Column {time.column!r} is {time.describe(times[is_early][0])} in "
            f"{describe_row(table.index, is_early)}, before the origin {time.describe(zero)}. "
            f"Give an origin no later than {time.describe(times.min())}, or omit it."
        )
    return dataclasses.replace(time, zero=float(zero))


def _encode_subjects(table: pd.DataFrame, subject: str | None) -> tuple[np.ndarray, list[str]]:
    if subject is None:
        return np.arange(len(table)), []
    codes, names = pd.factorize(normalize_labels(table[subject]), sort=True)
    if (codes < 0).any():
        raise InputError(
            f"Subject column {subject!r} is empty in {describe_row(table.index, codes < 0)}. "
            "Fill in the subject on every row, or drop the row."
        )
    labels, is_numeric = names.tolist(), table[subject].dtype.kind in "fiu"
    duplicates = [] if is_numeric else find_near_duplicates(labels)
    # A spreadsheet saves 123456789012 as 1.23457E+11, which merges it with its neighbours.
    invalid = duplicates or list(filter(re.compile(r"\d\.\d+[eE]\+").match, labels))
    if invalid and "identifiers" not in table.attrs.get(OPTIONS, ()):
        raise InputError(
            f"Subject column {subject!r} has {format_name_list(invalid, 2)}: one label in two "
            f"spellings, or rounded numbers. Correct them, or set {format_option('identifiers')}."
        )
    return codes, labels


def find_varying_columns(values: np.ndarray) -> np.ndarray:
    """Tell which columns vary by more than rounding error, or are wholly missing."""
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    return ~(high - low <= 1e-14 * np.maximum(-low, high))


def _check_covariate_count(row_count: int, names: list[str]) -> None:
    description = f"{len(names):,} covariate columns ({format_name_list(names)})"
    if row_count < len(names) + 3:
        raise InputError(
            f"{row_count:,} complete rows are too few for the intercept and {description}. Use "
            "fewer covariates; text columns take one for each level."
        )
    check_memory(f"Encoding {description}", 40 * row_count * len(names), "Use fewer")


def check_identifiable(schema: Schema, response: np.ndarray, covariates: np.ndarray) -> None:
    """Raise if a covariate, or the response, is a linear function of earlier covariates."""
    names = [*(feature.name for feature in schema.covariates), schema.response]
    columns = np.column_stack([covariates, response])
    _check_covariate_count(len(columns), names[:-1])
    if not (varies := find_varying_columns(columns)).all():
        raise InputError(
            f"Column {names[varies.argmin()]!r} is constant in the rows used, so it is collinear "
            "with the intercept. Check the column, or remove it if it is a covariate."
        )
    columns -= columns.mean(axis=0)
    r_factor = np.linalg.qr(columns / np.linalg.norm(columns, axis=0)).R
    # A covariate may separate two classes perfectly.
    pivots = np.abs(np.diag(r_factor))[: None if schema.classes is None else -1]
    for index in np.flatnonzero(pivots < 1e-6)[:1]:
        weights = np.linalg.solve(r_factor[:index, :index], r_factor[:index, index])
        predictors = [names[i] for i in np.flatnonzero(np.abs(weights) > 1e-4)]
        raise InputError(
            f"Column {names[index]!r} is collinear with {format_name_list(predictors)}, so their "
            "effects are not identified. Remove one of these from the covariates."
        )
