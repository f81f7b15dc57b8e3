"""The adjustment for time that ``screen``, ``fit_pgee`` and ``fit_pgs`` share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxsel.data.design import Frame, Schema, check_identifiable
from jaxsel.data.roles import Roles
from jaxsel.data.spline import MAX_KNOTS, SplineBasis, build_spline_basis
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError
from jaxsel.screening.reduction import compute_centred_basis
from jaxsel_kernels.screening.robust import compute_working_ratio

AnyFrame = TypeVar("AnyFrame", bound=Frame)
# Time is a linear function of the covariates if they leave less of its standard deviation.
SPAN_TOLERANCE = 1e-5
# A marker's curve must be adjusted for even if the response shows none, since the response's noise
# along that curve would otherwise shift the statistics of all such markers together. So up to this
# many spline columns always enter, while they take at most this fraction of the information.
BASE_COLUMN_COUNT = 4
MAX_INFORMATION_LOSS = 0.05
# The larger numbers of columns among which AIC chooses, each column with at least this many rows.
EXTENDED_COLUMN_COUNTS = (8, 16, MAX_KNOTS)
MIN_ROWS_PER_COLUMN = 4
# A column enters only if earlier columns leave this fraction of its variance. The first limit keeps
# a curve among the covariates from becoming nearly collinear with columns that AIC does not need.
MIN_BASE_RESIDUAL, MIN_EXTENDED_RESIDUAL = 0.1, 1e-8
NO_SPLINE = SplineBasis(np.zeros(0), np.zeros((0, 0)), np.zeros(0))


def build_with_trend(build: Callable[[Roles], AnyFrame], roles: Roles, trend: str) -> AnyFrame:
    """Call ``build`` with time as the first covariate, unless the model already contains it.

    It does if time is named as a covariate or a marker, is constant, or is a linear function of the
    covariates, as it is of a factor for the visit.
    """
    if roles.time is None or trend == "none":
        return build(roles)
    if (roles.time,) in roles.covariates + roles.markers:
        return build(roles)
    try:
        return build(roles._replace(covariates=((roles.time,), *roles.covariates)))
    except InputError:
        frame = build(roles)
        if not _is_time_spanned(frame):
            raise
        return frame


def _is_time_spanned(frame: Frame) -> bool:
    used = np.ones(frame.rows.size, bool)
    basis = compute_centred_basis(frame.covariates, used)
    time = compute_centred_basis(frame.times[:, None], used)
    return bool(np.linalg.norm(time - basis @ (basis.T @ time)) < SPAN_TOLERANCE)


def choose_spline(frame: Frame, trend: str) -> SplineBasis:
    """Return the unpenalized spline columns that ``trend`` adds to the frame's covariates.

    There are none for fewer than three times, if time is a marker, or if the covariates span them.
    """
    time, row_count = frame.schema.time, frame.rows.size
    if trend != "spline" or time is None or np.unique(frame.times).size < 3:
        return NO_SPLINE
    max_count = (row_count - frame.covariates.shape[1] - 1) // MIN_ROWS_PER_COLUMN
    if max_count < 1 or _get_time_feature(frame.schema) in frame.schema.markers:
        return NO_SPLINE
    spline = build_spline_basis(frame.times, max_count)
    covariates = compute_centred_basis(frame.covariates, np.ones(row_count, bool)) * row_count**0.5
    response = (frame.response - frame.response.mean()) / frame.response.std()
    table = np.column_stack(
        [np.ones(row_count), covariates, spline.evaluate(frame.times), response]
    )
    visits, fixed_count = np.bincount(frame.subjects), 1 + covariates.shape[1]
    means = np.add.reduceat(table, np.cumsum(visits) - visits) / visits[:, None]
    gram, between = table.T @ table, means.T * visits @ means

    # A column takes one degree of freedom, of the subjects' to the extent that it separates them.
    between_fractions = np.diag(between)[fixed_count:-1] / row_count
    losses = np.cumsum(between_fractions / visits.size + (1 - between_fractions) / row_count)
    base_count = np.sum(losses[:BASE_COLUMN_COUNT] <= MAX_INFORMATION_LOSS).clip(1)
    candidates = range(fixed_count, len(gram) - 1)
    residual_gram, fixed = _eliminate_columns(gram, range(fixed_count), row_count / 2)
    residual_gram, base = _eliminate_columns(
        residual_gram, candidates[:base_count], MIN_BASE_RESIDUAL * row_count
    )
    _, extension = _eliminate_columns(residual_gram, candidates, MIN_EXTENDED_RESIDUAL * row_count)

    chosen = fixed + base + extension
    coef = np.zeros(len(gram))
    coef[chosen], coef[-1] = -np.linalg.lstsq(gram[np.ix_(chosen, chosen)], gram[chosen, -1])[0], 1
    squares = coef @ gram @ coef
    with np.errstate(divide="ignore", invalid="ignore"):
        within_squares: Any = np.maximum(squares - coef @ between @ coef, 0)
        ratio = np.nan_to_num(compute_working_ratio(squares, within_squares, visits))  # type: ignore[arg-type]
    whitened_gram = gram - between + means.T * (visits / (1 + ratio * visits)) @ means
    counts = np.unique(np.minimum([len(base), *EXTENDED_COLUMN_COUNTS], len(base + extension)))
    count = _minimize_aic(whitened_gram, chosen, len(fixed) + counts, row_count)
    return select_spline_columns(spline, [x - fixed_count for x in chosen[len(fixed) : count]])


def select_spline_columns(spline: SplineBasis, indices: list[int]) -> SplineBasis:
    """Return the spline with only the columns at ``indices``."""
    return SplineBasis(spline.knots, spline.values[:, indices], spline.variances[indices])


def append_spline(frame: AnyFrame, spline: SplineBasis) -> AnyFrame:
    """Return the frame with the spline as its last covariates. The schema does not list them."""
    if not spline.variances.size:
        return frame
    covariates = np.column_stack([frame.covariates, spline.evaluate(frame.times)])
    features = (
        Feature(((x, None),)) for x in name_spline_columns(frame.schema, spline.variances.size)
    )
    schema = dataclasses.replace(frame.schema, covariates=(*frame.schema.covariates, *features))
    check_identifiable(schema, frame.response, covariates)
    return dataclasses.replace(frame, covariates=covariates)


def name_spline_columns(schema: Schema, column_count: int) -> list[str]:
    """Return the labels by which messages refer to the spline's columns."""
    return [f"spline({_get_time_feature(schema).name})[{x + 1}]" for x in range(column_count)]


def serialize_spline(spline: SplineBasis) -> dict[str, Any]:
    """Return the entry of a fit's ``settings`` that holds the spline, if it has any column."""
    arrays = {"knots": spline.knots, "values": spline.values, "variances": spline.variances}
    return (
        {"spline": {key: x.tolist() for key, x in arrays.items()}} if spline.variances.size else {}
    )


def deserialize_spline(settings: Mapping[str, Any]) -> SplineBasis:
    """Invert ``serialize_spline``."""
    if (saved := settings.get("spline")) is None:
        return NO_SPLINE
    return SplineBasis(*(np.array(saved[key]) for key in ("knots", "values", "variances")))


def encode_spline(schema: Schema, settings: Mapping[str, Any], table: pd.DataFrame) -> np.ndarray:
    """Return the values of a fit's spline columns in the rows of ``table``."""
    if not (spline := deserialize_spline(settings)).variances.size:
        return np.zeros((len(table), 0))
    return spline.evaluate(schema.encode(table, (_get_time_feature(schema),))[:, 0])


def describe_adjustment(schema: Schema, settings: Mapping[str, Any]) -> str:
    """Return the clause of a method's description that lists its covariates and its spline."""
    names = ", ".join(feature.name for feature in schema.covariates)
    if count := deserialize_spline(settings).variances.size:
        names += (
            f" and a natural cubic spline in {_get_time_feature(schema).name} with {count} "
            "nonlinear degree(s) of freedom"
        )
    return f", adjusted for {names}" if names else ""


def _get_time_feature(schema: Schema) -> Feature:
    assert schema.time is not None
    return Feature(((schema.time.column, None),))


def _eliminate_columns(
    gram: np.ndarray, indices: range, min_pivot: float
) -> tuple[np.ndarray, list[int]]:
    """Eliminate each column whose pivot exceeds ``min_pivot``. Also return their indices."""
    eliminated = []
    for index in indices:
        if gram[index, index] > min_pivot:
            gram = gram - np.outer(gram[index], gram[index] / gram[index, index])
            eliminated.append(index)
    return gram, eliminated


def _minimize_aic(gram: np.ndarray, order: list[int], counts: np.ndarray, row_count: int) -> int:
    """Return how many of the columns in ``order`` to regress the last on, by corrected AIC."""
    criteria = []
    for count in counts.tolist():
        used = order[:count]
        coef = np.linalg.lstsq(gram[np.ix_(used, used)], gram[used, -1])[0]
        squares = max(gram[-1, -1] - coef @ gram[used, -1], MIN_EXTENDED_RESIDUAL * gram[-1, -1])
        criteria.append(np.log(squares) + 2 * (count + 1) / max(row_count - count - 2, 1))
    return int(counts[np.argmin(criteria)])
