"""``fit_sparse_group_lasso``: the paper's comparator, with stability selection."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from jaxsel.data.design import ExcludedData, Schema
from jaxsel.data.folds import list_held_out_folds
from jaxsel.data.reading import Data
from jaxsel.data.roles import Names
from jaxsel.errors import InputError, check_between, check_flag, check_integer
from jaxsel.options import Options
from jaxsel.paired.lasso_result import SparseGroupFit
from jaxsel.paired.lasso_solver import TOLERANCE, PathArguments, SparseGroupSolver
from jaxsel.paired.pairs import Pairs, read_pairs
from jaxsel.paired.validation import CrossValidation, assign_stratified_folds
from jaxsel.results.identification import describe_separation
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor, FitCoroutine, Request
from jaxsel.runtime.solver import SolverInput
from jaxsel_kernels.paired.prepare import PairedSample
from jaxsel_kernels.scaling import standardize_rows

STRENGTH_COUNT = 20
# The path's last strength as a fraction of its first. The next is tried if a fit chooses the last.
MIN_STRENGTH_RATIOS = (0.02, 0.005, 0.001)
FIRST_CAPACITY = 128
# The first path must leave spare capacity, so that the folds' paths seldom need the fallback.
FIRST_PATH_LOAD_FACTOR = 0.9


@dataclass(frozen=True)
class LassoOptions(Options):
    """See ``fit_sparse_group_lasso``."""

    mix: float = 0.95
    strength: float | None = None
    folds: int = 10
    threshold: float = 0.5
    standardize: bool = True

    def __post_init__(self) -> None:
        for name, allowed_bounds in (("mix", (0, 1)), ("threshold", (1,))):
            if getattr(self, name) not in allowed_bounds:
                check_between(name, getattr(self, name), 0, 1)
        if self.strength is not None:
            check_between("strength", self.strength, 0)
        check_integer("folds", self.folds, 3)
        check_flag("standardize", self.standardize)


def fit_sparse_group_lasso(
    data: Data,
    *,
    response: str,
    primary: Names | None = None,
    secondary: Names | None = None,
    covariates: Names = (),
    case: Any = None,
    log2: bool = False,
    mix: float = 0.95,
    strength: float | None = None,
    folds: int = 10,
    threshold: float = 0.5,
    standardize: bool = True,
    seed: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> SparseGroupFit:
    """Fit a logistic sparse-group lasso, and count how often each marker is chosen in subsamples.

    Each subsample leaves out one of ``folds`` stratified folds, and chooses its own penalty by
    cross-validation over the rest. So its predictions for that fold are out of sample.

    Parameters
    ----------
    data, response, primary, secondary, covariates, case, log2, standardize, seed, dtype, device
        As for ``fit_paired``. Here a secondary may enter without its primary.
    mix
        The fraction of the penalty on single markers: 1 is the lasso, and 0 the group lasso.
    strength
        The penalty λ on the mean log-likelihood, if it is not to be cross-validated.
    threshold
        A marker is selected if at least this fraction of the subsamples choose it.
    """
    options = LassoOptions(
        mix=mix, strength=strength, folds=folds, threshold=threshold, standardize=standardize
    )
    check_integer("seed", seed, 0)
    executor = Executor(Backend.choose(device, dtype))
    schema, omissions, pairs = read_pairs(
        data,
        response=response,
        primary=primary,
        secondary=secondary,
        covariates=covariates,
        case=case,
        log2=log2,
    )
    fit = executor.run_fit(fit_pairs(schema, omissions, pairs, options, seed))
    fit.warn_if_unconverged()
    return fit


def fit_pairs(
    schema: Schema, omissions: ExcludedData, pairs: Pairs, options: LassoOptions, seed: int
) -> FitCoroutine[SparseGroupFit]:
    """Solve the paths on all rows, without each fold and without each two, and choose strengths."""
    row_folds = assign_stratified_folds(schema, pairs, options.folds, seed, min_folds=3)
    names = [feature.name for feature in schema.covariates]
    if separation := describe_separation(names, pairs.sample.covariates.T, pairs.cases):
        raise InputError(separation)
    held_out_folds = [
        frozenset[int](),
        *list_held_out_folds(options.folds, nested=options.strength is None),
    ]
    training_masks = [~np.isin(row_folds, list(folds)) for folds in held_out_folds]
    # Each fold imputes and standardizes again, which is then well conditioned.
    covariates = standardize_rows(pairs.sample.covariates, training_masks[0])
    markers = standardize_rows(pairs.sample.markers, training_masks[0], options.standardize)
    sample = PairedSample(pairs.cases, covariates.values, pairs.mask_imputed(markers.values))
    solver = SparseGroupSolver(
        mix=float(options.mix),
        standardize=bool(options.standardize),
        capacity=min(FIRST_CAPACITY, len(pairs.names)),
        cluster_count=len(pairs.names),
        has_missing=pairs.is_imputed is not None,
    )
    if options.strength is None:
        max_strength = yield from _find_max_strength(solver, sample)
        for ratio in MIN_STRENGTH_RATIOS:
            strengths = max_strength * np.geomspace(1, ratio, STRENGTH_COUNT)
            solutions = yield from _solve_paths(solver, sample, training_masks, strengths)
            predictors = np.stack([solution.value.predictor for solution in solutions])
            indices = _choose_strength_indices(predictors, pairs.cases, row_folds, held_out_folds)
            if max(indices) < STRENGTH_COUNT - 1:
                break
    else:
        strengths = np.full(STRENGTH_COUNT, options.strength, float)
        indices = [-1] * (1 + options.folds)
        solutions = yield from _solve_paths(solver, sample, training_masks, strengths)

    paths, dtype = [solution.value for solution in solutions], solutions[-1].dtype
    coef = np.zeros((len(indices), *pairs.names.shape))
    for fit_coef, path, index in zip(coef, paths, indices, strict=False):
        fit_coef[path.members[index]] = path.coef[index]
    coef *= markers.units
    fixed = paths[0].fixed[indices[0]] * np.append(1, covariates.units)
    fixed[0] -= fixed[1:] @ covariates.means + np.sum(coef[0] * markers.means)
    log_odds = np.array([x.predictor[i] for x, i in zip(paths, indices, strict=False)], float)
    probabilities = expit(log_odds[1 + row_folds, np.arange(row_folds.size)])
    run_settings = {
        "chosen_strength": float(strengths[indices[0]]),
        "is_at_grid_end": indices[0] == STRENGTH_COUNT - 1,
        "violation": float(np.max([path.violation for path in paths])),
        "tolerance": TOLERANCE[dtype],
        "seed": int(seed),
        "dtype": dtype,
    }
    return SparseGroupFit(
        schema,
        omissions,
        options.describe() | run_settings,
        pairs,
        fixed,
        coef,
        CrossValidation(pairs, row_folds, probabilities),
    )


def _find_max_strength(solver: SparseGroupSolver, sample: PairedSample) -> FitCoroutine[float]:
    """Return the largest score of a marker in the model that has none."""
    # No score exceeds a marker's SD. The tolerance is relative to the strength.
    bound = 1.0 if solver.standardize else 1 + np.nanstd(sample.markers, axis=-1).max()
    arguments = PathArguments(
        training_mask=np.ones(sample.cases.size, bool),
        strengths=np.full(STRENGTH_COUNT, bound),
        tolerance_factor=0.1 / bound,
    )
    (solution,) = yield Request(solver, [SolverInput(sample, arguments)])
    return float(solution.value.largest_score[-1])


def _solve_paths(
    solver: SparseGroupSolver,
    sample: PairedSample,
    training_masks: list[np.ndarray],
    strengths: np.ndarray,
) -> FitCoroutine[list[Solution]]:
    """Solve one path per mask. The others start at the capacity that the first one needed."""
    arguments = PathArguments(training_masks[0], strengths, max_load_factor=FIRST_PATH_LOAD_FACTOR)
    (first,) = yield Request(solver, [SolverInput(sample, arguments)])
    items = [SolverInput(sample, PathArguments(mask, strengths)) for mask in training_masks[1:]]
    return [first, *(yield Request(first.algorithm, items))]


def _choose_strength_indices(
    predictors: np.ndarray,
    cases: np.ndarray,
    row_folds: np.ndarray,
    held_out_folds: list[frozenset[int]],
) -> list[int]:
    """Minimize the held-out deviance, for the fit to all rows and the fit without each fold."""
    losses = np.logaddexp(0, np.where(cases, -1, 1) * predictors)
    path_indices = {excluded: index for index, excluded in enumerate(held_out_folds)}
    folds = range(row_folds.max() + 1)

    def choose_index(excluded: frozenset[int]) -> int:
        fold_losses = (
            losses[path_indices[excluded | {fold}]][:, row_folds == fold].sum(axis=1)
            for fold in folds
            if fold not in excluded
        )
        return int(np.argmin(sum(fold_losses)))

    return [choose_index(excluded) for excluded in held_out_folds[: 1 + len(folds)]]
