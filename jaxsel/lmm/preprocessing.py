"""From a table to the visits that are fitted: validating, imputing, screening, time terms."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.design import Design, ExcludedData, Schema, build_design, check_identifiable
from jaxsel.data.groups import list_group_columns
from jaxsel.data.options import ANNOTATIONS
from jaxsel.data.reading import Data, read_table
from jaxsel.data.roles import Names, as_list, assign_roles
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError, format_name_list
from jaxsel.lmm.differential_ranking import rank_markers
from jaxsel.lmm.imputation import impute_markers
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.prescreening import screen_visits, split_subjects
from jaxsel.lmm.random_terms import add_groups, add_random_slopes
from jaxsel.lmm.structure_selection import select_structure
from jaxsel.lmm.subject_outcomes import (
    average_by_subject,
    has_subject_outcome,
    warn_if_nearly_constant,
)
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel_kernels.priors.laplace import GroupLasso

MIN_SUBJECTS_PER_SPLIT = 4
# With no more rows per subject than this, only its prior would set the variance of the intercepts.
MIN_MEAN_ROW_COUNT = 1.05


class PreprocessedData(NamedTuple):
    """The data of a fit and its model. ``settings`` records the preprocessing, as JSON values."""

    schema: Schema
    omissions: ExcludedData
    visits: LongitudinalData
    settings: dict[str, Any]
    screening: pd.DataFrame | None
    options: ModelOptions


def preprocess_table(
    data: Data,
    options: ModelOptions,
    marker_options: MarkerOptions | None = None,
    seed: int = 0,
    backend: Backend | None = None,
    *,
    response: str,
    subject: str,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    matched: str | None = None,
    random_slopes: Names = (),
    random_groups: Names = (),
    offset: str | None = None,
    case: Any = None,
) -> PreprocessedData:
    """Read and validate the data of a longitudinal fit, prepare its markers and choose its model.

    ``random_slopes`` and ``random_groups`` are added to those of ``options``.
    """
    if response is None or subject is None:
        raise InputError("The longitudinal model needs a response and a subject column.")
    marker_options = marker_options or MarkerOptions()
    options = dataclasses.replace(
        options,
        random_slopes=tuple(dict.fromkeys([*options.random_slopes, *as_list(random_slopes)])),
        random_groups=tuple(dict.fromkeys([*options.random_groups, *as_list(random_groups)])),
    )
    if time is None:
        options = _restrict_to_clusters(options, marker_options)
    table = read_table(
        data,
        text=[
            subject,
            matched,
            *(x for x in list_group_columns(options.random_groups) if x != time),
        ],
        names=[response, time, markers, covariates, options.random_slopes, offset],
    )
    if marker_options.rank_by is not None:
        # Numeric group codes are not a default marker.
        table.attrs[ANNOTATIONS] = [*table.attrs[ANNOTATIONS], marker_options.rank_by]
    roles = assign_roles(
        table,
        response=response,
        subject=subject,
        time=time,
        markers=markers,
        covariates=covariates,
        matched=matched,
        random_groups=options.random_groups,
        random_slopes=options.random_slopes,
        offset=offset,
        allow_no_markers=True,
    )
    origin = None if options.from_first_visit else options.origin
    design = build_design(
        table,
        roles,
        time_zero=origin,
        log2=marker_options.log2,
        complete=not marker_options.imputations,
        family=options.family,
        case=case,
    )
    design, options, response_settings = _adapt_to_response(
        design, table, None if matched is None else str(matched), options, marker_options
    )
    visits = LongitudinalData.from_design(design, from_first_visit=options.from_first_visit)
    if options.covariance.process is not None and not visits.process_times.any():
        raise InputError(
            f"No subject has a second time in column {time!r}, so a process that starts at the "
            "first visit never moves. Leave out the origin, or use process='none'."
        )
    _check_groups(options, design.schema)
    visits = add_random_slopes(visits, design.schema, roles.random_slopes)
    visits, schema, labels = add_groups(
        visits, design, table, None if matched is None else str(matched)
    )
    used = schema.matched, marker_options.rank_by
    unused = [name for name in design.omissions.unused_columns if name not in used]
    omissions = design.omissions._replace(unused_columns=unused)
    settings = marker_options.describe_non_defaults() if schema.markers else {}
    all_settings = settings | labels | response_settings
    preprocessed = PreprocessedData(schema, omissions, visits, all_settings, None, options)
    if settings.keys() - {"log2"}:
        preprocessed = _prepare_markers(preprocessed, table, design, marker_options, seed, backend)
    return _resolve_structure(preprocessed)


def _adapt_to_response(
    design: Design,
    table: pd.DataFrame,
    matched: str | None,
    options: ModelOptions,
    marker_options: MarkerOptions,
) -> tuple[Design, ModelOptions, dict[str, Any]]:
    """Apply a Gaussian offset, and remove what a binary or count response cannot identify."""
    if options.is_gaussian:
        if design.offset is not None:
            response = design.response - design.offset
            check_identifiable(design.schema, response, design.covariates)
            design = dataclasses.replace(design, response=response, offset=None)
        return design, options, {}
    settings = {}
    if has_subject_outcome(design):
        settings["averaged_rows"] = design.response.size
        design, options = average_by_subject(design, table, matched, options, marker_options)
    likelihood = options.discrete_likelihood
    has_single_rows = design.response.size <= MIN_MEAN_ROW_COUNT * len(design.subject_labels)
    if has_single_rows and (likelihood.is_binary or likelihood.has_dispersion):
        covariance = dataclasses.replace(options.covariance, random_intercept=False)
        options = dataclasses.replace(options, covariance=covariance, selects_covariance=False)
    if likelihood.is_binary and options.covariance.random_intercept:
        warn_if_nearly_constant(design)
    return design, options, settings


def _restrict_to_clusters(options: ModelOptions, marker_options: MarkerOptions) -> ModelOptions:
    """Return the options of a model without time, or raise if one of them needs a time."""
    needs_time = {
        "process": options.covariance.process is not None,
        "origin": options.origin is not None,
        "time_interactions": marker_options.time_interactions,
    }
    for name in (name for name, is_set in needs_time.items() if is_set):
        raise InputError(f"`{name}` needs a time column. Give `time`, or leave out `{name}`.")
    return dataclasses.replace(options, trend="linear", selects_covariance=False)


def _resolve_structure(preprocessed: PreprocessedData) -> PreprocessedData:
    """Build the trend and choose the covariance, as far as the options ask for them."""
    time, options = preprocessed.schema.time, preprocessed.options
    if not (options.is_overdispersed is None or (time is not None and options.needs_table)):
        return preprocessed
    options, visits, criteria = select_structure(
        preprocessed.visits, options, "" if time is None else time.column
    )
    settings = preprocessed.settings
    if preprocessed.options.selects_covariance:
        settings = settings | {"covariance_selection": criteria}
    return preprocessed._replace(visits=visits, settings=settings, options=options)


def _prepare_markers(
    preprocessed: PreprocessedData,
    table: pd.DataFrame,
    design: Design,
    marker_options: MarkerOptions,
    seed: int,
    backend: Backend | None,
) -> PreprocessedData:
    """Screen and impute the markers, and add their products with time."""
    _check_time_markers(preprocessed, marker_options)
    rng = np.random.default_rng(derive_key(seed, "markers"))
    if marker_options.imputations:
        preprocessed = _drop_sparse_markers(preprocessed, marker_options.max_missing)
    if marker_options.top is not None:
        preprocessed, marker_mask = _screen_markers(
            preprocessed, table, design, marker_options, rng, backend or Backend.choose()
        )
    # The markers that the screen rejected are still predictors in the imputation.
    preprocessed = _impute_missing(preprocessed, marker_options.imputations or 1, rng)
    if marker_options.top is not None:
        varies = (
            preprocessed.visits.markers.compute_standard_deviations(preprocessed.visits.subjects)
            > 0
        )
        constant = np.array(preprocessed.schema.marker_names)[marker_mask & ~varies].tolist()
        omissions = preprocessed.omissions._replace(
            constant_markers=preprocessed.omissions.constant_markers + constant
        )
        preprocessed = _select_markers(
            preprocessed._replace(omissions=omissions),
            marker_mask & varies,
            "is constant among the fitted subjects",
        )
    return _add_time_terms(preprocessed) if marker_options.time_interactions else preprocessed


def _check_time_markers(preprocessed: PreprocessedData, marker_options: MarkerOptions) -> None:
    """Raise if a marker that is itself a product with time would be imputed or multiplied again."""
    schema, has_missing = (
        preprocessed.schema,
        preprocessed.visits.markers.compute_missing_fractions() > 0,
    )
    if schema.time is None:
        return
    is_time_product = np.array(
        [(schema.time.column, None) in feature.parts for feature in schema.markers]
    )
    if (is_invalid := is_time_product & (has_missing | marker_options.time_interactions)).any():
        raise InputError(
            f"The marker {format_name_list(np.array(schema.marker_names)[is_invalid].tolist())} is "
            "a product with time, which can be neither imputed nor multiplied by time again. Name "
            "it without the time, and let time_interactions form the product."
        )


def _check_groups(options: ModelOptions, schema: Schema) -> None:
    prior = options.prior
    if isinstance(prior, GroupLasso) and schema.markers:
        members = [name for group in prior.groups for name in group]
        if set(members).isdisjoint(schema.marker_names):
            raise InputError(
                f"No member of the groups is a marker. They have {format_name_list(members, 3)}, "
                f"and the markers are {format_name_list(schema.marker_names, 3)}. Use the same "
                "names in both."
            )


def _select_markers(
    preprocessed: PreprocessedData, marker_mask: np.ndarray, reason: str
) -> PreprocessedData:
    if not marker_mask.any():
        raise InputError(f"Every marker {reason}. Give others, or change that option.")
    features = tuple(
        x
        for x, is_selected in zip(preprocessed.schema.markers, marker_mask, strict=True)
        if is_selected
    )
    schema, visits = dataclasses.replace(preprocessed.schema, markers=features), preprocessed.visits
    visits = visits.replace_markers(
        [x.take(marker_mask) for x in visits.marker_tables], schema.marker_names
    )
    return preprocessed._replace(schema=schema, visits=visits)


def _drop_sparse_markers(preprocessed: PreprocessedData, max_missing: float) -> PreprocessedData:
    is_sparse = preprocessed.visits.markers.compute_missing_fractions() > max_missing + 1e-12
    settings = preprocessed.settings | {
        "sparse_markers": np.array(preprocessed.schema.marker_names)[is_sparse].tolist()
    }
    return _select_markers(
        preprocessed._replace(settings=settings),
        ~is_sparse,
        f"misses more than max_missing = {max_missing:g} of its values",
    )


def _impute_missing(
    preprocessed: PreprocessedData,
    count: int,
    rng: np.random.Generator,
    *,
    use_response: bool = True,
) -> PreprocessedData:
    visits, missing_fractions = (
        preprocessed.visits,
        preprocessed.visits.markers.compute_missing_fractions(),
    )
    if not missing_fractions.any():
        return preprocessed
    if (is_empty := missing_fractions == 1).any():
        raise InputError(
            f"{format_name_list(np.array(visits.marker_names)[is_empty].tolist())} has no value in "
            "one part of the split subjects. Lower max_missing."
        )
    has_curved_trend = preprocessed.options.trend == "spline"
    # The imputation's regressions are linear in the response.
    response = visits.response
    if preprocessed.options.likelihood.is_count:
        response = np.log(response + 0.5) - visits.get_offset()
    tables = impute_markers(
        dataclasses.replace(visits, response=response),
        count,
        rng,
        use_response=use_response,
        has_curved_trend=has_curved_trend,
    )
    visits = visits.replace_markers(tables, visits.marker_names)
    return preprocessed._replace(
        visits=visits, settings=preprocessed.settings | {"imputed_share": missing_fractions.mean()}
    )


def _screen_markers(
    preprocessed: PreprocessedData,
    table: pd.DataFrame,
    design: Design,
    marker_options: MarkerOptions,
    rng: np.random.Generator,
    backend: Backend,
) -> tuple[PreprocessedData, np.ndarray]:
    """Return the subjects to fit, and a mask of the top markers on the screening subjects."""
    screened = fitted = preprocessed.visits
    if not marker_options.exploratory:
        screening_mask = split_subjects(preprocessed.visits, marker_options.screen_share, rng)
        screened, fitted = (
            _select_valid_split(preprocessed, subject_mask)
            for subject_mask in (screening_mask, ~screening_mask)
        )
    if (rank_by := marker_options.rank_by) is not None:
        tests = rank_markers(table, preprocessed.schema, screened.subject_labels, rank_by, backend)
    else:
        # With the response as a predictor, a single imputation would inflate the test statistics.
        subset = _impute_missing(preprocessed._replace(visits=screened), 1, rng, use_response=False)
        subset = _add_time_terms(subset) if marker_options.time_interactions else subset
        subset = _resolve_structure(subset)
        tests = screen_visits(subset.visits, design, subset.options, backend)
    abs_statistics = np.nan_to_num(tests["statistic"].abs().to_numpy(), nan=-1)
    top_indices = np.argsort(
        -abs_statistics.reshape(-1, len(preprocessed.schema.markers)).max(axis=0)
    )[: marker_options.top]
    marker_mask = np.isin(np.arange(len(preprocessed.schema.markers)), top_indices)
    tests = tests.assign(fitted=np.resize(marker_mask, len(tests)))
    settings = preprocessed.settings | {"screened_subjects": screened.subject_labels}
    return preprocessed._replace(visits=fitted, settings=settings, screening=tests), marker_mask


def _select_valid_split(
    preprocessed: PreprocessedData, subject_mask: np.ndarray
) -> LongitudinalData:
    if subject_mask.sum() < MIN_SUBJECTS_PER_SPLIT:
        raise InputError(
            f"Screening would leave {subject_mask.sum()} subject(s) in one part, and each needs "
            f"{MIN_SUBJECTS_PER_SPLIT}. Change screen_share, or leave out `top`."
        )
    subset = preprocessed.visits.select_subjects(subject_mask)
    try:
        check_identifiable(preprocessed.schema, subset.response, subset.covariates)
    except InputError as error:
        raise InputError(f"After the subjects were split for screening: {error}") from error
    return subset


def _add_time_terms(preprocessed: PreprocessedData) -> PreprocessedData:
    """Add each marker's product with time. It is centred, so that its zero changes nothing."""
    schema, visits = preprocessed.schema, preprocessed.visits
    assert schema.time is not None
    products = tuple(Feature((*x.parts, (schema.time.column, None))) for x in schema.markers)
    names = [feature.name for feature in products]
    if repeated := sorted(set(names).intersection(schema.terms)):
        raise InputError(
            f"time_interactions would add {format_name_list(repeated)}, which the model has "
            "already. Leave that term out, or its marker."
        )
    centres = np.mean([table.compute_means() for table in visits.marker_tables], axis=0)
    times = visits.times
    tables = [x.append_time_terms(visits.subjects, times, centres) for x in visits.marker_tables]
    schema = dataclasses.replace(schema, markers=schema.markers + products)
    visits = visits.replace_markers(tables, schema.marker_names)
    return preprocessed._replace(
        schema=schema, visits=visits, settings=preprocessed.settings | {"centres": centres.tolist()}
    )
