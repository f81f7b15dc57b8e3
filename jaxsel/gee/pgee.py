"""``fit_pgee``: penalized GEE at one strength, which is given or tuned."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import Design
from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import InputError, check_integer, format_name_list
from jaxsel.gee.clusters import choose_finite_spline, find_subject_level_markers, read_repeated
from jaxsel.gee.folds import create_training_masks
from jaxsel.gee.options import MAX_MODEL_SIZE, PGEEOptions, create_module
from jaxsel.gee.result import Coefficients, PGEEFit
from jaxsel.gee.scaled_design import ScaledDesign, compute_marker_scales, scale_design
from jaxsel.gee.solvers import TOLERANCE, PathArguments, PenaltyPath
from jaxsel.gee.tuning import tune_strength
from jaxsel.results.separation import (
    compute_null_space,
    find_separating_directions,
    flag_undetermined,
)
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine, Request
from jaxsel.runtime.solver import SolverInput
from jaxsel.screening.trend import append_spline, name_spline_columns, serialize_spline
from jaxsel_kernels.gee.correlations import AR1
from jaxsel_kernels.gee.families import PRIOR_SD
from jaxsel_kernels.gee.grid import SELECTION_THRESHOLD
from jaxsel_kernels.gee.solve import MAX_CORRELATION_ROUNDS, NULL_MODEL_STRENGTH, GEEState
from jaxsel_kernels.likelihoods import NegativeBinomial
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.penalties import AbstractPenalty
from jaxsel_kernels.status import Status

INITIAL_CAPACITY = 128


def fit_pgee(
    data: Data,
    *,
    response: str,
    subject: str,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    trend: str = "spline",
    strength: float | None = None,
    penalty: str | AbstractPenalty = "scad",
    correlation: str = "exchangeable",
    family: str | None = None,
    offset: str | None = None,
    case: Any = None,
    standardize: bool = True,
    folds: int = 10,
    cautious: bool = True,
    level: float = 0.95,
    seed: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> PGEEFit:
    """Select markers for a few repeated measures by penalized GEE (Wang, Zhou and Qu, 2012).

    Parameters
    ----------
    data, response, subject, markers, covariates, dtype, device
        As for ``fit_lmm``. A missing marker value is imputed, within each fold.
    time, trend
        The model has a trend in ``time``: ``"spline"``, ``"linear"`` or ``"none"``. The ``"ar1"``
        and ``"unstructured"`` correlations need ``time``.
    strength
        The penalty λ; 0 is plain GEE. By default it is chosen by cross-validation over subjects.
    penalty
        ``"scad"``, ``"mcp"``, ``"lasso"``, ``"elastic_net"``, or an object such as ``SCAD(a=3)``.
    correlation
        ``"independence"``, ``"exchangeable"``, ``"ar1"`` or ``"unstructured"``.
    family, case
        ``"gaussian"``, ``"binomial"``, ``"poisson"`` or ``"negative_binomial"``, and a binomial
        response's class to model. The default is Gaussian, but refuses a response with two values.
    offset
        A column that is added to the linear predictor. For an exposure, give ``"log(days)"``.
    standardize
        Whether λ applies to markers, and a Gaussian response, scaled to SD 1. Results are in your
        units anyway.
    folds, seed
        Of the cross-validation. There are no more folds than subjects.
    cautious
        Tune only among the strengths at which noise is expected to select at most 0.15 markers.
        Markers that vary between and within subjects are then penalized alike, relative to the
        noise in their scores. False takes the smallest held-out error, with many false markers.
    level
        The level of the intervals, which take the selection as given.
    """
    options = PGEEOptions(
        strength=strength,
        penalty=penalty,
        correlation=correlation,
        family=family,
        standardize=standardize,
        folds=folds,
        cautious=cautious,
        level=level,
        trend=trend,
    )
    executor = Executor(Backend.choose(device, dtype))
    check_integer("seed", seed, 0)
    design = read_repeated(
        data,
        family,
        trend,
        response=response,
        subject=subject,
        time=time,
        markers=markers,
        covariates=covariates,
        offset=offset,
        case=case,
    )
    fit = executor.run_fit(fit_design(design, options, seed))
    fit.warn_if_unconverged()
    return fit


def fit_design(design: Design, options: PGEEOptions, seed: int) -> FitCoroutine[PGEEFit]:
    """Fit all of a design's markers."""
    candidates = np.arange(design.markers.shape[1])
    spline = choose_finite_spline(design, options.trend, options.likelihood)
    design, settings, marker_scales = append_spline(design, spline), options.describe(), None
    if options.strength is None:
        training_masks = create_training_masks(design, options.folds, seed)
        padded_count = _pad_marker_count(candidates.size)
        if options.cautious and options.standardize:
            scaled = scale_design(design, candidates[:0], padded_count, options)
            null_model = yield from _solve_equations(scaled, NULL_MODEL_STRENGTH)
            residuals = null_model.value.pearson_residuals.astype(float)
            marker_scales = compute_marker_scales(design, residuals, options.correlation)
        scaled = scale_design(design, candidates, padded_count, options, marker_scales)
        strength, tuning = yield from tune_strength(design, scaled, training_masks, options, seed)
        tuning["rescaled_count"] = 0 if marker_scales is None else int(np.sum(marker_scales != 1))
        settings |= {"strength": strength, "tuning": tuning}
        options = dataclasses.replace(options, strength=strength)
    coefficients, run_settings = yield from fit_candidates(
        design, candidates, options, marker_scales=marker_scales
    )
    settings |= run_settings | serialize_spline(spline)
    return PGEEFit(design.schema, design.omissions, settings, coefficients)


def fit_candidates(
    design: Design,
    candidates: np.ndarray,
    options: PGEEOptions,
    correlation_parameters: np.ndarray | None = None,
    max_candidate_count: int = 0,
    marker_scales: np.ndarray | None = None,
) -> FitCoroutine[tuple[Coefficients, dict[str, Any]]]:
    """Fit the markers at the indices ``candidates``; also return the run's entries of ``settings``.

    The working correlation is estimated unless ``correlation_parameters`` are given. Fits with
    equal ``max_candidate_count`` are padded to one shape, and so share a batch.
    ``marker_scales`` are those of ``scale_design``.
    """
    fixed_count = 1 + design.covariates.shape[1]
    # A spline's columns are the last covariates, and are numbered after the schema's terms.
    listed_count = 1 + len(design.schema.covariates)
    spline_terms = len(design.schema.markers) + np.arange(listed_count, fixed_count)
    terms = np.concatenate([np.arange(listed_count), spline_terms, listed_count + candidates])
    padded_count = _pad_marker_count(max(candidates.size, max_candidate_count))
    scaled = scale_design(design, candidates, padded_count, options, marker_scales)
    if options.strength == 0:
        _check_full_rank(design, scaled, terms)
    equations: Any = scaled.equations._replace(parameters=correlation_parameters)  # type: ignore[arg-type]
    scaled = scaled._replace(equations=equations)
    solution = yield from _find_active_terms(design, scaled, options.strength)
    if uses_prior := bool(solution.is_infinite.any()):
        scaled = scaled._replace(equations=equations._replace(prior_precision=PRIOR_SD**-2))
        solution = yield from _find_active_terms(design, scaled, options.strength)

    state, indices, coef = solution.state, solution.indices, solution.coef
    transform = np.diag(scaled.scale * scaled.units[indices])
    transform[0] -= scaled.means[indices] @ transform
    is_marker, standard_deviations = indices >= fixed_count, np.ones(indices.size)
    standard_deviations[is_marker] /= equations.weights[indices[is_marker] - fixed_count]
    prior_precisions = uses_prior * (indices > 0) * (standard_deviations / PRIOR_SD) ** 2
    curvature = solution.penalty_curvature + prior_precisions / len(design.subject_labels)
    covariance = _compute_sandwich_covariance(solution.whitened_columns, curvature, design.subjects)
    magnitudes = np.abs(coef) * standard_deviations
    magnitudes /= scaled.score_scale if equations.family.is_linear else 1
    coefficients = Coefficients(
        indices=terms[indices],
        estimate=transform @ coef + scaled.shift * (indices == 0),
        covariance=transform @ covariance @ transform.T,
        selected=(magnitudes > SELECTION_THRESHOLD) & is_marker,
        correlation=np.asarray(state.parameters, float),
    )

    active_markers = candidates[indices[is_marker] - fixed_count]
    is_subject_level = find_subject_level_markers(
        design.markers[:, active_markers], design.subjects
    )
    correlation = equations.correlation
    is_estimated = correlation_parameters is None and options.correlation != "independence"
    run_settings = {
        "violation": float(state.kkt_residual / scaled.score_scale),
        "tolerance": TOLERANCE[solution.dtype],
        "separated": bool(solution.is_infinite.any()),
        "infinite_terms": terms[indices[solution.is_infinite]].tolist(),
        "collinear_terms": terms[indices[solution.is_collinear]].tolist(),
        "subject_level_terms": (listed_count + active_markers[is_subject_level]).tolist(),
        "correlation_held": is_estimated and bool(state.round_count >= MAX_CORRELATION_ROUNDS),
        "correlation_clipped": correlation.is_clipped(state.parameters),
        "unidentified_correlation_count": correlation.count_unidentified(),
        "n_rows": design.response.size,
        "n_subjects": len(design.subject_labels),
        "dtype": solution.dtype,
    }
    if uses_prior:
        run_settings["prior_sd"] = PRIOR_SD
    if isinstance(state.family, NegativeBinomial):
        run_settings["dispersion"] = float(state.family.dispersion)  # type: ignore[arg-type]
    if options.correlation == "ar1":
        run_settings["time_step"] = AR1.compute_time_step(design.subjects, design.times)
    if options.correlation == "unstructured":
        run_settings["times"] = [design.schema.time.describe(x) for x in np.unique(design.times)]  # type: ignore[union-attr]
    return coefficients, run_settings


class _ActiveTerms(NamedTuple):
    """The fixed terms and the nonzero markers, at ``indices`` of the scaled columns.

    The last of ``whitened_columns`` is the residual.
    """

    state: GEEState
    dtype: str
    indices: np.ndarray
    coef: np.ndarray
    whitened_columns: np.ndarray
    penalty_curvature: np.ndarray
    is_infinite: np.ndarray
    is_collinear: np.ndarray


def _pad_marker_count(marker_count: int) -> int:
    """Padding to a size class lets similar fits share their compiled code."""
    return round_up_to_size_class(max(INITIAL_CAPACITY, marker_count), 8)


def _solve_equations(scaled: ScaledDesign, strength: float) -> FitCoroutine[Solution]:
    arguments = PathArguments(scaled.equations, float(strength), scaled.score_scale)
    (solution,) = yield Request(
        create_module(PenaltyPath, INITIAL_CAPACITY), [SolverInput(None, arguments)]
    )
    if solution.status == Status.NEEDS_FALLBACK:
        raise InputError(
            f"strength={strength:g} admits more than the maximum of {MAX_MODEL_SIZE:,} "
            "markers. Use a larger strength."
        )
    return solution


def _find_active_terms(
    design: Design, scaled: ScaledDesign, strength: float
) -> FitCoroutine[_ActiveTerms]:
    """Solve at ``strength``, and flag the coefficients that the data do not determine."""
    equations, fixed_count = scaled.equations, len(scaled.equations.fixed)
    solution = yield from _solve_equations(scaled, strength)
    state, whitened, row_scores, _, penalty_slopes = solution.value
    active = np.append(np.arange(fixed_count), fixed_count + np.flatnonzero(state.coef))
    indices = np.append(np.arange(fixed_count), fixed_count + state.working_set)[active]
    coef = np.append(state.fixed, state.coef)[active].astype(float)
    curvature = np.zeros(active.size)
    curvature[fixed_count:] = penalty_slopes[state.coef != 0] / np.abs(coef[fixed_count:])

    # A penalty that still increases at the solution determines its coefficient.
    unpenalized = indices[curvature == 0]
    columns, offsets = scaled.columns[unpenalized].T, (scaled.means * scaled.units)[unpenalized]
    separating = find_separating_directions(
        columns, design.response, row_scores.astype(float), equations.family
    )
    flags = np.zeros((2, active.size), bool)
    flags[:, curvature == 0] = [
        flag_undetermined(directions, offsets)
        for directions in (separating, compute_null_space(columns))
    ]
    whitened = whitened[:, np.append(active, -1)].astype(float)
    return _ActiveTerms(state, solution.dtype, indices, coef, whitened, curvature, *flags)


def _check_full_rank(design: Design, scaled: ScaledDesign, terms: np.ndarray) -> None:
    if terms.size >= design.response.size:
        raise InputError(
            f"Without a penalty, {design.response.size:,} rows cannot determine {terms.size:,} "
            "coefficients. Give a strength above 0."
        )
    directions = compute_null_space(scaled.columns[: terms.size].T)
    collinear = terms[flag_undetermined(directions, (scaled.means * scaled.units)[: terms.size])]
    if collinear.size:
        spline_count = design.covariates.shape[1] - len(design.schema.covariates)
        all_names = design.schema.terms + name_spline_columns(design.schema, spline_count)
        names = format_name_list([all_names[index] for index in collinear])
        raise InputError(
            f"{names} are collinear, so with strength=0 their coefficients are not identified. "
            "Remove one of them, or use penalty='elastic_net' with a strength above 0."
        )


def _compute_sandwich_covariance(
    whitened: np.ndarray, curvature: np.ndarray, subjects: np.ndarray
) -> np.ndarray:
    """Return the covariance of Wang, Zhou and Qu, whose Hessian has the penalty's curvature."""
    columns, residual = whitened[:, :-1], whitened[:, -1]
    first_rows = np.flatnonzero(np.diff(subjects, prepend=-1))
    scores = np.add.reduceat(columns * residual[:, None], first_rows)
    hessian = columns.T @ columns + len(scores) * np.diag(curvature)
    scale = np.diag(hessian) ** -0.5
    inverse = np.linalg.pinv(hessian * scale * scale[:, None], hermitian=True)
    influence = scores * scale @ inverse * scale
    return influence.T @ influence
