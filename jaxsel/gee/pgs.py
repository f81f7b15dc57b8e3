"""``fit_pgs``: screening and penalized GEE, tuned together by cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel.data.design import Design
from jaxsel.data.imputation import impute_markers
from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import InputError, check_integer
from jaxsel.gee.clusters import (
    build_working_correlation,
    centre_offset,
    choose_finite_spline,
    read_repeated,
)
from jaxsel.gee.folds import Folds, check_training_responses
from jaxsel.gee.grid_solver import GridProblem, GridShape, GridSolver
from jaxsel.gee.options import (
    MAX_MODEL_SIZE,
    PGEEOptions,
    PGSOptions,
    create_module,
    resolve_penalty,
)
from jaxsel.gee.pgee import fit_candidates
from jaxsel.gee.pgs_result import PGSFit, TuningResult
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine, Request
from jaxsel.screening.fit import check_repeats
from jaxsel.screening.ranking import rank_markers
from jaxsel.screening.trend import append_spline, serialize_spline
from jaxsel_kernels.gee.grid import TOP_SIZES, Grid, GridData, Split
from jaxsel_kernels.gee.search import SearchSummary, find_minimum
from jaxsel_kernels.penalties import AbstractPenalty
from jaxsel_kernels.scaling import standardize_rows

SIZE_COUNT = 10
STRENGTH_COUNT = 20
# The smallest default strength, as a fraction of the largest.
MIN_STRENGTH_RATIO = 0.04
MAX_DEFAULT_SIZE = 256
MAX_EXTENSIONS = 2
# What an extension appends to the strengths, as fractions of the smallest.
EXTENSION_RATIOS = np.geomspace(1, 0.2, 8)[1:]
# An edge of the grid is best if its loss is below that of every other point by this fraction.
MIN_EDGE_GAIN = 1e-3


def fit_pgs(
    data: Data,
    *,
    response: str,
    subject: str,
    time: str | None = None,
    markers: Names | None = None,
    covariates: Names = (),
    trend: str = "spline",
    family: str | None = None,
    offset: str | None = None,
    case: Any = None,
    sizes: Sequence[int] | None = None,
    strengths: Sequence[float] | None = None,
    screen_method: str = "lmm",
    correlation: str = "exchangeable",
    penalty: str | AbstractPenalty = "scad",
    folds: int = 10,
    repeats: int = 5,
    nested: bool = True,
    screen_once: bool = False,
    cautious: bool = True,
    level: float = 0.95,
    seed: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> PGSFit:
    """Select markers for an outcome with a few repeated measures (Zheng et al., 2014).

    Markers are ranked by a screen, and the best are fitted by penalized GEE. How many, and the
    penalty, are chosen by cross-validation over subjects, with every step redone in each fold.

    Parameters
    ----------
    data, response, subject, time, trend, markers, covariates
        As for ``fit_pgee``.
    family, offset, case, correlation, penalty, level, dtype, device
        As for ``fit_pgee``.
    sizes, strengths
        The grid: how many ranked markers enter, and λ on the standardized scale. By default both
        come from the data, and grow when the best point is on an edge.
    screen_method
        ``"lmm"``, ``"robust"``, ``"gee"`` or ``"ols"``, as for ``screen``. A binary response or
        counts are ranked by its score test.
    folds, repeats, seed
        The cross-validation is averaged over ``repeats`` random partitions.
    nested
        Whether to repeat the tuning without each fold, which ``cv_error`` needs. False is about
        five times faster.
    screen_once
        Rank on all the data, as the paper does. The errors are then optimistic.
    cautious
        Select nothing unless the best point beats the covariates alone by one standard error and,
        if ``nested``, ``cv_error`` is no worse than theirs.
    """
    options = PGSOptions(
        family=family,
        sizes=sizes,
        strengths=strengths,
        screen_method=screen_method,
        correlation=correlation,
        penalty=penalty,
        folds=folds,
        repeats=repeats,
        nested=nested,
        screen_once=screen_once,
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
    fit = executor.run_fit(search_design(design, options, seed))
    fit.warn_if_unconverged()
    return fit


def search_design(design: Design, options: PGSOptions, seed: int) -> FitCoroutine[PGSFit]:
    """Tune on the folds, and fit the chosen point to all subjects.

    The requests are the ranking, the grid and each of its extensions, and the final fit.
    """
    if options.screen_method != "ols" and options.likelihood.is_linear:
        check_repeats(design, options.screen_method)
    spline = choose_finite_spline(design, options.trend, options.likelihood)
    design = append_spline(design, spline)
    row_count, marker_count = design.markers.shape
    max_size = min(marker_count, row_count, MAX_MODEL_SIZE)
    if options.sizes is None:
        sizes = _build_sizes(1, min(max_size, len(design.subject_labels), MAX_DEFAULT_SIZE))
    else:
        sizes = np.unique(np.minimum(options.sizes, marker_count))
    if sizes[-1] > MAX_MODEL_SIZE:
        raise InputError(f"The size {sizes[-1]:,} exceeds the maximum of {MAX_MODEL_SIZE:,}.")
    data, folds = _build_grid_data(design, options), Folds.from_design(design, options, seed)
    splits = yield from _create_splits(design, data, folds, options, sizes[-1] << MAX_EXTENSIONS)

    strengths = np.geomspace(1, MIN_STRENGTH_RATIO, STRENGTH_COUNT)
    if options.strengths is not None:
        strengths = np.unique(np.array(options.strengths, float))[::-1]
    grid = Grid(sizes, strengths)  # type: ignore[arg-type]
    shape = GridShape(sizes.size, strengths.size, int(sizes[-1]))
    problem = GridProblem(data, splits, folds, grid, options.strengths is None, shape)
    sizes, strengths, search = yield from _search_grid(problem, options, max_size)

    best_point = np.unravel_index(
        find_minimum(search.total_losses.ravel()), search.total_losses.shape
    )
    has_markers = bool(search.beats_baseline)
    # The minimum over hundreds of points is biased downward, which the outer folds reveal.
    if options.cautious and options.nested:
        has_markers &= search.outer_losses.sum() <= search.top_losses[0].sum()
    size, strength = (
        (sizes[best_point[0]], strengths[best_point[1]]) if has_markers else (0, strengths[0])
    )
    final_options = PGEEOptions(
        strength=float(strength),
        family=options.family,
        penalty=options.penalty,
        correlation=options.correlation,
        level=options.level,
    )
    coefficients, run_settings = yield from fit_candidates(
        design,
        np.asarray(splits.ranking[0, :size]),
        final_options,
        search.parameters,
        max_candidate_count=min(splits.ranking.shape[1], max_size),
    )
    outer_fits = np.diagonal(folds.fit_indices, axis1=1, axis2=2)
    repeats, outer_folds, ranks = np.unpackbits(search.selection_bits, axis=-1).nonzero()
    selected = splits.ranking[outer_fits[repeats, outer_folds], ranks]
    tuning = TuningResult(
        sizes=sizes,
        strengths=strengths,
        grid_errors=np.sqrt(search.total_losses / row_count),
        top_sizes=np.array(TOP_SIZES),
        top_squares=search.top_losses,
        outer_squares=search.outer_losses * (1 if options.nested else np.nan),
        frequencies=np.bincount(selected, minlength=marker_count) / outer_fits.size,
    )
    is_max_size_best, is_min_strength_best = _find_best_edges(search.total_losses)
    is_at_edge = (is_max_size_best and max_size > sizes[-1] and sizes.size > 1) or (
        is_min_strength_best and strengths.size > 1
    )
    run_settings |= {
        "size": int(size),
        "best": tuple(map(int, best_point)),
        "seed": int(seed),
        "at_grid_edge": bool(has_markers and is_at_edge),
        "grid_violation": float(search.kkt_residual),
    }
    settings = (
        final_options.describe() | options.describe() | run_settings | serialize_spline(spline)
    )
    return PGSFit(design.schema, design.omissions, settings, coefficients, tuning)


def _search_grid(
    problem: GridProblem, options: PGSOptions, max_size: int
) -> FitCoroutine[tuple[np.ndarray, np.ndarray, SearchSummary]]:
    """Extend a default grid while its edge is best; return its sizes, strengths and summary."""
    has_missing_values = bool(np.isnan(problem.data.markers).any())
    solver = create_module(GridSolver, options.nested, options.cautious, has_missing_values)
    sizes: Any = problem.grid.sizes
    padded_sizes, strengths = sizes, np.asarray(problem.grid.strengths)
    padded_strength_count = (
        strengths.size + problem.is_relative * MAX_EXTENSIONS * EXTENSION_RATIOS.size
    )
    for extension_count in range(MAX_EXTENSIONS + 1):
        (solution,) = yield Request(solver, [problem])
        padded_strengths, search = solution.value
        strengths = padded_strengths[: strengths.size].astype(float)
        total_losses = search.total_losses[: sizes.size, : strengths.size].astype(float)
        is_max_size_best, is_min_strength_best = _find_best_edges(total_losses)
        extends_sizes = is_max_size_best and options.sizes is None and sizes[-1] < max_size
        extends_strengths = is_min_strength_best and options.strengths is None
        can_extend = search.beats_baseline and extension_count < MAX_EXTENSIONS
        if not (can_extend and (extends_sizes or extends_strengths)):
            break
        if extends_sizes:
            sizes = _extend_sizes(sizes, max_size)
        if extends_strengths:
            strengths = np.append(strengths, strengths[-1] * EXTENSION_RATIOS)
        if options.sizes is None:
            padded_sizes = _extend_sizes(padded_sizes, max_size)
        problem = problem._replace(
            grid=Grid(sizes, strengths),  # type: ignore[arg-type]
            is_relative=False,
            padded_shape=GridShape(padded_sizes.size, padded_strength_count, int(padded_sizes[-1])),
        )
    search = search._replace(
        total_losses=total_losses,
        top_losses=search.top_losses.astype(float),
        outer_losses=search.outer_losses.astype(float),
    )
    return sizes, strengths, search


def _find_best_edges(total_losses: np.ndarray) -> tuple[bool, bool]:
    """Tell whether the minimum is clearly at the largest size, and at the smallest strength."""
    is_worse = total_losses > total_losses.min() * (1 + MIN_EDGE_GAIN)
    return bool(is_worse[:-1].all()), bool(is_worse[:, :-1].all())


def _extend_sizes(sizes: np.ndarray, max_size: int) -> np.ndarray:
    return np.append(sizes, _build_sizes(sizes[-1], min(2 * sizes[-1], max_size), 3)[1:])


def _build_sizes(min_size: int, max_size: int, count: int = SIZE_COUNT) -> np.ndarray:
    return np.unique(np.geomspace(min_size, max_size, count).round().astype(int))


def _build_grid_data(design: Design, options: PGSOptions) -> GridData:
    """Standardize, so that each fold's scaling is well conditioned. A last marker of zeros pads."""
    all_rows, family = np.ones(design.response.size, bool), options.likelihood
    markers = np.zeros((design.markers.shape[1] + 1, all_rows.size))
    imputed = impute_markers(design.markers)
    markers[:-1] = standardize_rows(imputed.T, all_rows).values
    if imputed is not design.markers:
        # Each fold imputes by its own means.
        markers[:-1][np.isnan(design.markers.T)] = np.nan
    arrays: dict[str, Any] = {
        "response": design.response - family.is_linear * design.response.mean(),
        "offset": centre_offset(design)[0],
        "covariates": standardize_rows(design.covariates.T, all_rows).values,
        "markers": markers,
        "subjects": design.subjects,
        "family": family,
    }
    correlation = build_working_correlation(design, options.correlation)
    return GridData(**arrays, correlation=correlation, penalty=resolve_penalty(options.penalty))


def _create_splits(
    design: Design, data: GridData, folds: Folds, options: PGSOptions, max_size: int
) -> FitCoroutine[Split]:
    """Return the fits' splits, stacked, each with the best markers in its training rows."""
    held_out_masks = folds.held_out_masks
    training_masks = ~held_out_masks[:, design.subjects]
    check_training_responses(design, training_masks, "use nested=False and more folds")
    rankings = yield from rank_markers(
        design,
        markers=np.asarray(data.markers[:-1]),
        training_masks=training_masks[:1] if options.screen_once else training_masks,
        method=options.screen_method,
        max_count=max(max_size, TOP_SIZES[-1]),
        family=options.likelihood.name,
    )
    rankings = np.broadcast_to(rankings, (len(training_masks), rankings.shape[1]))
    # Held-out rows come first. Training rows pad them to one length, and belong to no subject.
    rows = np.argsort(training_masks, axis=1, kind="stable")
    rows = rows[:, : (~training_masks).sum(axis=1).max()]
    held_out_indices = np.where(held_out_masks, held_out_masks.cumsum(axis=1) - 1, -1)
    row_subjects = np.take_along_axis(held_out_indices, design.subjects[rows], axis=1)
    indicators = row_subjects[..., None] == np.arange(row_subjects.max() + 1)
    return Split(training_masks, rankings, rows.astype(np.int32), indicators)  # type: ignore[arg-type]
