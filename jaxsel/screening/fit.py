"""``screen``: a test of each marker on its own."""

import dataclasses
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from jaxsel.data.design import Frame, build_frame, check_identifiable
from jaxsel.data.groups import encode_groups, list_group_columns
from jaxsel.data.reading import Data, read_table
from jaxsel.data.roles import Names, Roles, as_list, assign_roles
from jaxsel.data.terms import Feature, encode
from jaxsel.errors import InputError
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine
from jaxsel.screening.blocks import BLOCK_ELEMENTS
from jaxsel.screening.joint import fit_jointly, limit_marker_count
from jaxsel.screening.null_model import GroupCodes
from jaxsel.screening.options import ScreenOptions
from jaxsel.screening.products import ProductTerms, add_time_products
from jaxsel.screening.result import ScreenResult
from jaxsel.screening.shared_curve import estimate_shared_curve
from jaxsel.screening.tabulation import MIN_SUBJECTS, compute_tests
from jaxsel.screening.trend import append_spline, build_with_trend, choose_spline, serialize_spline
from jaxsel_kernels.processes import AbstractProcess


def screen(
    data: Data,
    *,
    response: str,
    subject: str | None = None,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    random_groups: Names = (),
    family: str | None = None,
    offset: str | None = None,
    case: Any = None,
    trend: str = "spline",
    time_interactions: bool = False,
    log2: bool = False,
    method: str | None = None,
    test: str | None = None,
    process: str | AbstractProcess = "none",
    origin: Any = None,
    correlation: str = "exchangeable",
    small_sample: bool = True,
    adjust: str = "bh",
    alpha: float = 0.05,
    level: float = 0.95,
    dtype: Any = None,
    device: Any = None,
) -> ScreenResult:
    """Test each marker on its own against the response, adjusted for the covariates.

    Each marker is tested on the rows where it is observed, and a product beside its main effects.
    A marker that cannot be tested is flagged in the summary's ``status``, and the others are
    still tested.

    Parameters
    ----------
    data, response, subject, markers, covariates, dtype, device
        As for ``fit_lmm``.
    time, trend
        The tests are adjusted for a trend in ``time``: ``"spline"``, ``"linear"`` or ``"none"``.
    random_groups
        Columns such as sites, plates or families, nested or crossed, that each get a random
        intercept in the robust screen. With them, ``subject`` is optional.
    family, case
        ``"binomial"``, ``"poisson"`` and ``"negative_binomial"`` get a score test, and odds or rate
        ratios. ``case`` is the class whose odds are modelled. The default is ``"gaussian"``, which
        must be named for a response with two values.
    offset
        A column that is added to the linear predictor, or ``"log(days)"`` for an exposure.
    time_interactions
        Whether to test each marker's product with time too, as ``marker:time``.
    log2
        Whether to take the markers' logarithms to base 2.
    method
        ``"robust"`` holds its level under any covariance within subject. ``"lmm"`` assumes a random
        intercept, ``"gee"`` is geepack's Wald test, and ``"ols"`` assumes independent rows. The
        default is ``"robust"``, or ``"lmm"`` if ``test`` or ``process`` is given.
    test
        For the mixed model: ``"wald"`` by REML, or the likelihood ratio ``"lrt"`` by ML.
    process, origin
        A longitudinal process of ``fit_lmm``, which is tested by the likelihood ratio, and the
        number or date at which it starts.
    correlation
        For GEE: ``"exchangeable"`` or ``"independence"``.
    small_sample
        Whether to correct for few subjects. False gives the usual tests on the normal distribution.
    adjust, alpha
        A marker is selected if its p-value, adjusted by ``"bh"``, ``"storey"``, ``"bonferroni"``
        or ``"none"``, is at most ``alpha``.
    level
        The level of the confidence intervals.
    """
    options = ScreenOptions(
        method=method,
        test=test,
        process=process,
        origin=origin,
        correlation=correlation,
        trend=trend,
        small_sample=small_sample,
        adjust=adjust,
        alpha=alpha,
        level=level,
        time_interactions=time_interactions,
        log2=log2,
        family=family,
        case=case,
    )
    coroutine = run_screen(
        data,
        options,
        response=response,
        subject=subject,
        time=time,
        markers=markers,
        covariates=covariates,
        random_groups=random_groups,
        offset=offset,
    )
    result = Executor(Backend.choose(device, dtype)).run_fit(coroutine)
    result.warn_if_unconverged()
    return result


def run_screen(data: Data, options: ScreenOptions, **columns: Any) -> FitCoroutine[ScreenResult]:
    """Screen the markers block by block, so that they are never encoded all at once.

    The ``random_groups`` of ``options``, unless None, replace those among the ``columns``.
    """
    columns = {"subject": None, "time": None, "markers": None, "covariates": ()} | columns
    groups = as_list(
        columns.get("random_groups") if options.random_groups is None else options.random_groups
    )
    options = dataclasses.replace(options, random_groups=groups or None)
    columns["random_groups"] = groups
    text = [columns["subject"], *list_group_columns(groups)]
    table = read_table(data, text=text, names=columns.values())
    roles = assign_roles(table, **columns, fit_time=False)
    if options.has_process and roles.time is None:
        raise InputError("A process needs the column of times. Give `time`.")
    if options.trend != "none" and len(roles.markers) > 1 and (roles.time,) in roles.markers:
        raise InputError(
            f"Column {roles.time!r} is both a marker and `time`, for which the other markers are "
            "adjusted. Remove it from `markers`, or pass trend='none'."
        )

    def build_for_roles(roles: Roles) -> Frame:
        return build_frame(
            table,
            roles,
            time_zero=options.origin,
            keep_zero=not options.has_process,
            family=options.family,
            case=options.case,
            log2=options.log2,
        )

    frame = build_with_trend(build_for_roles, roles, options.trend)
    if options.time_interactions:
        frame = dataclasses.replace(frame, schema=add_time_products(frame.schema))
    codes = {":".join(x): encode_groups(table, x, frame.rows).codes for x in roles.random_groups}
    schema, sorted_rows = frame.schema, np.sort(frame.rows)
    # A value that has no logarithm is no error in a row that is not used.
    if schema.logged and sorted_rows.size < len(table):
        table, rows = table.iloc[sorted_rows], sorted_rows.searchsorted(frame.rows)
    else:
        rows = frame.rows

    def read_features(features: tuple[Feature, ...]) -> np.ndarray:
        if not features:
            return np.zeros((frame.rows.size, 0))
        return encode(
            table, features, schema.levels, schema.time, finite=False, logged=schema.logged
        )[rows]

    # Encoding has a fixed cost, so the markers of a single block are encoded only once.
    is_small = rows.size * len(schema.markers) <= BLOCK_ELEMENTS
    values = read_features(schema.markers) if is_small else None

    def read_markers(indices: np.ndarray) -> np.ndarray:
        if values is not None:
            return values[:, indices]
        return read_features(tuple(schema.markers[index] for index in indices.tolist()))

    products = ProductTerms(schema, read_features)
    return (yield from screen_frame(frame, read_markers, options, codes, products))


def screen_frame(
    frame: Frame,
    read_markers: Callable[[np.ndarray], np.ndarray],
    options: ScreenOptions,
    groups: GroupCodes | None = None,
    products: ProductTerms | None = None,
) -> FitCoroutine[ScreenResult]:
    """Add the trend's spline to the frame, and screen it. See ``compute_tests``."""
    schema, family = frame.schema, options.chosen_family
    if schema.subject is not None or not groups:
        check_repeats(frame, options.chosen_method)
    if family == "gaussian" and frame.offset is not None:
        frame = dataclasses.replace(frame, response=frame.response - frame.offset, offset=None)
        check_identifiable(schema, frame.response, frame.covariates)
    spline = choose_spline(frame, options.trend)
    frame = append_spline(frame, spline)
    tested_frame, curve = frame, None
    # With two columns fewer than knots, the spline gives each time its own mean.
    if 0 < spline.variances.size < spline.knots.size - 2:
        curve = estimate_shared_curve(frame, read_markers)
    if curve is not None:
        covariates = np.column_stack([frame.covariates, curve])
        tested_frame = dataclasses.replace(frame, covariates=covariates)
    summary, test_settings = yield from compute_tests(
        tested_frame, schema.marker_names, read_markers, options, groups, products
    )

    count = min(limit_marker_count(frame, family), summary["selected"].to_numpy().sum())
    best = np.argsort(summary["p_value"].to_numpy())[:count]
    joint_columns, main_effects = read_markers(best), list[Feature]()
    if products is not None:
        main_effects = products.list_main_effects(best.tolist())
        joint_columns = np.hstack([joint_columns, products.read_features(tuple(main_effects))])
    run_settings = {
        "test": options.chosen_test,
        "product_count": 0 if products is None else len(products.lower_terms),
        "n_rows": frame.rows.size,
        "n_subjects": len(frame.subject_labels),
        "joint_markers": best.tolist(),
        "joint_main_effects": [[list(part) for part in x.parts] for x in main_effects],
        "shared_curve": curve is not None,
        **test_settings,
        **serialize_spline(spline),
    }
    constant = list(compress(schema.marker_names, summary["status"].array == "constant"))
    omissions = frame.omissions._replace(constant_markers=constant)
    joint = fit_jointly(frame, joint_columns, family)
    return ScreenResult(schema, omissions, options.describe() | run_settings, summary, joint)


def check_repeats(frame: Frame, method: str) -> None:
    """Raise unless the subjects suit the method."""
    subject_count, column = len(frame.subject_labels), frame.schema.subject
    if method == "ols":
        if column is not None and subject_count < frame.rows.size:
            raise InputError(
                f"Subjects in {column!r} have several rows, which 'ols' would count as "
                "independent. Omit `method`, or omit `subject` if the rows are independent."
            )
    elif column is None:
        raise InputError(f"The {method!r} screen needs `subject`. For independent rows, use 'ols'.")
    elif subject_count < MIN_SUBJECTS:
        raise InputError(
            f"Column {column!r} has only {subject_count} subject(s). At least {MIN_SUBJECTS} "
            "are needed."
        )
    elif method == "lmm" and subject_count == frame.rows.size:
        raise InputError(f"No subject in {column!r} has two rows. Use 'ols' instead of 'lmm'.")
