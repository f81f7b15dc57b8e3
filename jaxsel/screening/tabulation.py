"""Testing the markers block by block, and tabulating the tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from jaxsel.data.design import Frame, find_varying_columns
from jaxsel.options import resolve_process
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.executor import FitCoroutine
from jaxsel.screening.discrete import fit_discrete_model
from jaxsel.screening.groups import fit_groups
from jaxsel.screening.multiplicity import ADJUSTMENTS, adjust_p_values
from jaxsel.screening.null_model import FittedNullModel, GroupCodes
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.padding import count_padded_rows
from jaxsel.screening.process_solvers import screen_complete_with_process, screen_terms_with_process
from jaxsel.screening.products import ProductTerms
from jaxsel.screening.result import RATIO_NAMES, STATUSES
from jaxsel.screening.solvers import (
    SCORE_MODEL,
    create_complete_request,
    create_term_request,
    select_model,
)
from jaxsel_kernels.screening.sandwich import MIN_SIGN_FLIP_SUBJECTS
from jaxsel_kernels.screening.tests import MarkerTest

MIN_SUBJECTS = 3
# A sign-flip p-value is at least 2 ** (1 - subjects). This multiple of the Wald p-value caps it, so
# that a strong effect in few subjects can pass a multiplicity adjustment.
WALD_MULTIPLIER = 3
# Complete markers share a design, unless their block has this many times as many incomplete ones.
MAX_INCOMPLETE_RATIO = 4
_STATUS_DTYPE = pd.CategoricalDtype(STATUSES)


class _MarkerChecks(NamedTuple):
    """Each marker's index in ``STATUSES``, and the rows and subjects in which it is observed."""

    statuses: np.ndarray
    row_counts: np.ndarray
    subject_counts: np.ndarray


def compute_tests(
    frame: Frame,
    names: list[str],
    read_markers: Callable[[np.ndarray], np.ndarray],
    options: ScreenOptions,
    groups: GroupCodes | None = None,
    products: ProductTerms | None = None,
) -> FitCoroutine[tuple[pd.DataFrame, dict[str, Any]]]:
    """Return the summary, and the settings that describe how it was computed.

    ``read_markers`` maps marker indices to values ``(rows, markers)``. With ``groups``, a Gaussian
    response gets the robust test.
    """
    model, null_model = select_model(frame, options), None
    if model == SCORE_MODEL:
        null_model = yield from fit_discrete_model(frame, options.chosen_family, groups or {})
    elif groups:
        model, null_model = "robust", (yield from fit_groups(frame, groups))
    solutions, checks = yield from _test_markers(
        frame, len(names), read_markers, model, options, products, null_model
    )
    test = _merge_tests(solutions, checks.statuses)
    settings = {"between_subjects": model == "between", "dtype": solutions[0].dtype}
    if null_model is not None:
        settings |= null_model.settings
        # A marker that varies mainly between a few groups has only their signs to flip.
        checks = checks._replace(subject_counts=np.fmin(checks.subject_counts, test.df + 1))
    return _build_table(test, checks, names, model, options), settings


def _test_markers(
    frame: Frame,
    marker_count: int,
    read_markers: Callable[[np.ndarray], np.ndarray],
    model: str,
    options: ScreenOptions,
    products: ProductTerms | None,
    null_model: FittedNullModel | None,
) -> FitCoroutine[tuple[list[Solution], _MarkerChecks]]:
    """Check every marker, and test the complete ones, which share one design, in one request.

    Later requests test the products and the markers with missing cells, which each have their own.
    """
    row_count, process = frame.rows.size, resolve_process(options.process)
    checks = _MarkerChecks(*np.zeros((3, marker_count), int))
    term_counts = np.ones(marker_count, int) if products is None else products.count_terms()
    has_own_rows = np.zeros(marker_count, bool)

    def read_complete(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = read_markers(indices)
        for field, block_field in zip(checks, _check_markers(frame, values), strict=True):
            field[indices] = block_field
        is_incomplete = checks.row_counts[indices] < row_count
        is_incomplete |= is_incomplete.sum() > MAX_INCOMPLETE_RATIO * (~is_incomplete).sum()
        has_own_rows[indices] = is_incomplete
        is_shared = (checks.statuses[indices] == 0) & ~is_incomplete & (term_counts[indices] == 1)
        return indices[is_shared], values.T if is_shared.all() else values.T[is_shared]

    def read_terms(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if products is not None and term_counts[indices[0]] > 1:
            return indices, products.read_terms(indices.tolist())
        return indices, read_markers(indices).T[:, None]

    indices, padded_count = np.arange(marker_count), count_padded_rows(frame)
    if null_model is not None:
        solutions = yield null_model.create_request(
            model, indices, (1, padded_count), read_complete, True
        )
    elif model == "process":
        solutions = yield from screen_complete_with_process(frame, process, indices, read_complete)
    else:
        request = create_complete_request(frame, model, indices, read_complete)
        solutions = yield request
    is_pending = (checks.statuses == 0) & (has_own_rows | (term_counts > 1))
    for count in np.unique(term_counts[is_pending]).tolist():
        pending = indices[is_pending & (term_counts == count)]
        if null_model is not None:
            is_complete = ~has_own_rows[pending]
            for flag in np.unique(is_complete).tolist():
                solutions += yield null_model.create_request(
                    model, pending[is_complete == flag], (count, padded_count), read_terms, flag
                )
        elif model == "process":
            solutions += yield from screen_terms_with_process(
                frame, process, pending, count, read_terms
            )
        else:
            solutions += yield create_term_request(
                frame, model, pending, count, read_terms, request.items[0]
            )
    return solutions, checks


def is_collinear(test: MarkerTest) -> np.ndarray:
    """Flag the markers that the covariates explain to within rounding error."""
    return ~(np.asarray(test.unique) > {"float64": 1e-11, "float32": 1e-5}[test.unique.dtype.name])


def compute_p_values(test: MarkerTest, model: str, subject_counts: np.ndarray | int) -> np.ndarray:
    """Return the p-values that are corrected for few subjects."""
    df, statistic, deviate = np.array(
        [test.df, test.corrected_statistic, test.sign_flip_statistic], float
    )
    wald = 2 * stdtr(df, -abs(statistic))
    if model != "robust":
        return wald
    combined = np.minimum(2 * ndtr(-deviate), WALD_MULTIPLIER * wald)
    return np.where(subject_counts < MIN_SIGN_FLIP_SUBJECTS, wald, combined)


def _check_markers(frame: Frame, values: np.ndarray) -> _MarkerChecks:
    row_count, marker_count = values.shape
    visits = np.bincount(frame.subjects)
    # Counting the missing cells, which are few, is faster than counting the others.
    rows, markers = np.divmod(np.flatnonzero(np.isnan(values)), marker_count)

    def count_levels(codes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the number of levels of ``codes`` at which each marker is observed."""
        keys, counts = np.unique(markers * sizes.size + codes[rows], return_counts=True)
        absent = keys[counts == sizes[keys % sizes.size]] // sizes.size
        return sizes.size - np.bincount(absent, minlength=marker_count)

    row_counts = row_count - np.bincount(markers, minlength=marker_count)
    subject_counts = count_levels(frame.subjects, visits)
    is_sparse = (subject_counts < MIN_SUBJECTS) | (row_counts < frame.covariates.shape[1] + 3)
    # Rows that all have one response, such as rows without an event, cannot test a marker.
    _, codes, sizes = np.unique(frame.response, return_inverse=True, return_counts=True)
    is_sparse |= count_levels(codes, sizes) < 2
    faults = {
        "missing values": (row_counts < len(values)) & is_sparse,
        "infinite values": np.isinf(values).any(axis=0),
        "constant": ~find_varying_columns(values),
    }
    return _MarkerChecks(_select_statuses(faults), row_counts, subject_counts)


def _select_statuses(faults: dict[str, np.ndarray]) -> np.ndarray:
    """Return the index in ``STATUSES`` of each marker's first fault, or 0."""
    return np.select(list(faults.values()), [STATUSES.index(status) for status in faults])


def _merge_tests(solutions: list[Solution], statuses: np.ndarray) -> MarkerTest:
    """Return all markers' tests as float64, and set ``statuses`` for those that failed."""
    merged = np.zeros((len(MarkerTest._fields), statuses.size))
    for indices, test in (x.value for x in solutions if x.value is not None):
        merged[:, indices] = test
        has_failed = ~test.converged | np.isnan(test.corrected_statistic) | np.isnan(test.df)
        faults = {"collinear": is_collinear(test), "not converged": has_failed}
        statuses[indices] = _select_statuses(faults)
    merged[:, statuses > 0] = np.nan
    return MarkerTest(*merged)


def _build_table(
    test: MarkerTest, checks: _MarkerChecks, names: list[str], model: str, options: ScreenOptions
) -> pd.DataFrame:
    estimate, quantile = test.estimate, (1 + options.level) / 2
    if options.small_sample or model in ("ols", "between"):
        error, statistic, df = test.corrected_error, test.corrected_statistic, test.df
        p_values = compute_p_values(test, model, checks.subject_counts)
        critical_value = stdtrit(np.asarray(df), quantile)
    else:
        error, statistic, df = test.std_error, test.statistic, test.df + np.inf
        p_values, critical_value = 2 * ndtr(-np.abs(statistic)), ndtri(quantile)
    adjusted = adjust_p_values(p_values)
    lower, upper = estimate - critical_value * error, estimate + critical_value * error
    columns = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
    if ratio := RATIO_NAMES.get(options.chosen_family):
        # A slope per unit of a marker with tiny values can overflow.
        with np.errstate(over="ignore"):
            ratios = np.exp([estimate, lower, upper])
        columns |= zip((ratio, f"{ratio}_lower", f"{ratio}_upper"), ratios, strict=True)
    columns |= {
        "selected": adjusted[ADJUSTMENTS[options.adjust]] <= options.alpha,
        **adjusted,
        "statistic": statistic,
        "df": df,
        "n_rows": checks.row_counts,
        "at_bound": test.at_bound == 1,
        "status": pd.Categorical.from_codes(checks.statuses, dtype=_STATUS_DTYPE, validate=False),
    }
    return pd.DataFrame(columns, pd.Index(names, name="term"), copy=False)
