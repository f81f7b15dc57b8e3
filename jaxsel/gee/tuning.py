"""Choosing the strength of penalized GEE by cross-validation over subjects."""

from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import Design
from jaxsel.gee.folds import rank_subjects
from jaxsel.gee.options import MAX_MODEL_SIZE, PGEEOptions, create_module
from jaxsel.gee.scaled_design import ScaledDesign
from jaxsel.gee.solvers import WARM_START_TOLERANCE, PathScorer
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.solver import SolverInput
from jaxsel_kernels.gee.families import PRIOR_SD
from jaxsel_kernels.gee.search import find_minimum
from jaxsel_kernels.gee.tuning import PathScores, TuningData

INITIAL_CAPACITY = 64
# Fractions of the strength that admits no marker. The first are closest, as most choices are there.
STRENGTH_RATIOS = 0.005 ** (np.linspace(0, 1, 30) ** 1.5)
# The choice interpolates this many steps between consecutive strengths.
INTERPOLATION_STEPS = 8
FLIP_COUNT = 256
# The most markers that noise alone may be expected to select under `cautious`.
MAX_FALSE_SELECTIONS = 0.15
# Many strong effects can hide each other from that bound. So it yields as far as is needed to keep
# the held-out deviance within this multiple of its minimum.
MAX_LOSS_RATIO = 2.0
# That could happen on a longer path if the deviance is still falling, at this fraction or less.
LONGER_PATH_RATIO = 0.75
# A fold has converged if its KKT residual is within this multiple of the tolerance.
TOLERANCE_MARGIN = 1.01


class TuningPath(NamedTuple):
    """Decreasing strengths from the model without markers on, with their held-out deviances."""

    strengths: np.ndarray
    losses: np.ndarray
    false_selections: np.ndarray


def tune_strength(
    design: Design,
    scaled: ScaledDesign,
    training_masks: np.ndarray,
    options: PGEEOptions,
    seed: int,
) -> FitCoroutine[tuple[float, dict[str, Any]]]:
    """Return the chosen strength, and the entry of the fit's ``settings`` that records why."""
    data, capacity = _build_tuning_data(design, scaled, seed), INITIAL_CAPACITY
    while True:
        scorer = create_module(PathScorer, capacity, options.standardize)
        path, scores = yield from _cross_validate(scorer, data, training_masks)
        position, false_selections = choose_position(path, options.cautious)
        is_full = any(x.is_at_capacity for x in scores) and capacity < MAX_MODEL_SIZE
        if not (is_full and _could_improve(path, position)):
            break
        capacity *= 2
    indices = np.arange(path.strengths.size)
    strength = float(np.exp(np.interp(position, indices, np.log(path.strengths))))
    residuals = np.array([x.kkt_residuals[[0, int(np.ceil(position))]] for x in scores[1:]])
    is_converged = (residuals <= TOLERANCE_MARGIN * data.tolerance).all(axis=1)
    return strength, {
        "strengths": path.strengths.tolist(),
        "errors": (scaled.scale * np.sqrt(path.losses / design.response.size)).tolist(),
        "false_selections": path.false_selections.tolist(),
        "chosen_false_selections": false_selections,
        "unconverged_fold_count": int(np.sum(~is_converged)),
        "folds": len(training_masks),
        "seed": int(seed),
    }


def choose_position(path: TuningPath, cautious: bool) -> tuple[float, float]:
    """Return the fractional index of the best strength, and its expected false selections."""
    indices = np.arange(path.strengths.size)
    positions = np.arange(INTERPOLATION_STEPS * indices[-1] + 1) / INTERPOLATION_STEPS
    losses = np.interp(positions, indices, path.losses)
    # A tail probability is about exponential in the strength. Half a count keeps 0 finite.
    log_counts = np.log(path.false_selections + 0.5 / FLIP_COUNT)
    false_selections = np.exp(np.interp(positions, indices, log_counts))
    is_admissible = (false_selections <= MAX_FALSE_SELECTIONS) | (positions == 0) | (not cautious)
    best = find_minimum(np.where(is_admissible, losses, np.inf))
    if losses[best] > (max_loss := MAX_LOSS_RATIO * losses.min()):
        best = np.argmax(losses <= max_loss)
    return float(positions[best]), float(false_selections[best]) * bool(best)


def _cross_validate(
    scorer: PathScorer, data: TuningData, training_masks: np.ndarray
) -> FitCoroutine[tuple[TuningPath, list[PathScores]]]:
    """Return the path as far as every fit reaches, and the scores of all rows and of each fold."""
    (solution,) = yield Request(scorer, [SolverInput(data, (data.subjects >= 0, 0.0))])
    max_strength = float(solution.value.max_strength)
    items = [SolverInput(data, (mask, max_strength)) for mask in training_masks]
    scores = [x.value for x in (solution, *(yield Request(scorer, items)))]
    losses = np.sum([x.losses for x in scores], axis=0, dtype=float)
    length = max(1, np.isfinite(losses).cumprod().sum())
    columns = max_strength * STRENGTH_RATIOS, losses, solution.value.false_selections
    return TuningPath(*(np.asarray(x[:length], float) for x in columns)), scores


def _could_improve(path: TuningPath, position: float) -> bool:
    """Tell whether a longer path could change the choice."""
    losses = path.losses
    is_far_better = losses[-1] < LONGER_PATH_RATIO * losses[int(position)]
    return position == losses.size - 1 or (is_far_better and losses[-1] == losses.min())


def _build_tuning_data(design: Design, scaled: ScaledDesign, seed: int) -> TuningData:
    equations: Any = scaled.equations
    if (is_missing := np.isnan(design.markers.T)).any():
        # Each fold imputes by its own means.
        equations = equations._replace(markers=equations.markers.copy())
        equations.markers[: len(is_missing)][is_missing] = np.nan
    if not equations.family.is_linear:
        equations = equations._replace(prior_precision=PRIOR_SD**-2)
    rng, ranks = np.random.default_rng(derive_key(seed, "sign flips")), rank_subjects(design)
    arrays: dict[str, Any] = {
        "subjects": design.subjects,
        "is_flipped": rng.integers(2, size=(ranks.size, FLIP_COUNT), dtype=bool)[ranks],
        "strength_ratios": STRENGTH_RATIOS,
        "tolerance": WARM_START_TOLERANCE * scaled.score_scale,
    }
    return TuningData(equations, **arrays)
