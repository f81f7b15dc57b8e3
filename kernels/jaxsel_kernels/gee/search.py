"""Choosing a point of the grid from every split's held-out losses.

These functions run in the library that the scores belong to. So an accelerator reduces its scores
before it transfers them, and a CPU compiles nothing for it.
"""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int, UInt8

from jaxsel_kernels.gee.grid import SplitScores


class FoldLayout(NamedTuple):
    """The folds of the subjects, and the fits that hold them out. Fit 0 holds out no subject.

    ``fit_indices[repeat, a, b]`` is the fit that holds out the folds a and b, which may be equal.
    """

    subject_folds: Int[Any, "repeats subjects"]
    fit_indices: Int[Any, "repeats folds folds"]
    held_out_masks: Bool[Any, "fits subjects"]


class SearchSummary(NamedTuple):
    """The outcome of a search. Losses are averaged over the repeats.

    ``top_losses`` are those of the unpenalized top markers, from 0 up. ``outer_losses`` and
    ``selection_bits`` are those of each fold's own choice. ``parameters`` are those of the working
    correlation on all subjects.
    """

    total_losses: Float[Any, "sizes strengths"]
    beats_baseline: Bool[Any, ""]
    top_losses: Float[Any, "tops subjects"]
    outer_losses: Float[Any, " subjects"]
    selection_bits: UInt8[Any, "repeats folds k/8"]
    kkt_residual: Float[Any, ""]
    parameters: Any


def summarize_search(
    scores: SplitScores, folds: FoldLayout, *, nested: bool, cautious: bool
) -> SearchSummary:
    """Reduce ``scores``, which are stacked by fit.

    If ``nested``, each fold's choice is made without it; otherwise all take the best point.
    """
    xp = scores.losses.__array_namespace__()
    fit_count, *grid_shape, held_out_count = scores.losses.shape
    losses, top_losses = scores.losses.reshape(fit_count, -1, held_out_count), scores.top_losses
    repeat_count, fold_count, _ = folds.fit_indices.shape
    repeats, subjects = xp.arange(repeat_count)[:, None], xp.arange(folds.subject_folds.shape[1])
    held_out_indices = xp.cumsum(folds.held_out_masks, axis=1) - 1

    own_fits = folds.fit_indices[repeats, folds.subject_folds, folds.subject_folds]
    own_indices = held_out_indices[own_fits, subjects]
    mean_losses, mean_top_losses = (
        x[own_fits, :, own_indices].mean(axis=0) for x in (losses, top_losses)
    )
    best_point, beats_baseline = _select_point(
        mean_losses, mean_top_losses[:, 0], subjects >= 0, cautious
    )

    outer_folds = xp.arange(fold_count)
    points, has_markers = (
        xp.broadcast_to(x, (repeat_count, fold_count)) for x in (best_point, beats_baseline)
    )
    if nested:
        inner_folds = folds.subject_folds[:, None]
        fits = folds.fit_indices[repeats[..., None], outer_folds[:, None], inner_folds]
        indices, is_inner = held_out_indices[fits, subjects], inner_folds != outer_folds[:, None]
        points, has_markers = _select_point(
            losses[fits, :, indices], top_losses[fits, 0, indices], is_inner, cautious
        )
    outer_losses = xp.where(
        has_markers[repeats, folds.subject_folds],
        losses[own_fits, points[repeats, folds.subject_folds], own_indices],
        top_losses[own_fits, 0, own_indices],
    )
    bits = scores.selection_bits.reshape(fit_count, losses.shape[1], -1)
    outer_fits = folds.fit_indices[repeats, outer_folds, outer_folds]
    return SearchSummary(
        total_losses=mean_losses.sum(axis=0).reshape(grid_shape),
        beats_baseline=beats_baseline,
        top_losses=mean_top_losses.T,
        outer_losses=outer_losses.mean(axis=0),
        selection_bits=bits[outer_fits, points] * has_markers[..., None],
        kkt_residual=scores.kkt_residual[1:].max(),
        parameters=scores.parameters[0],
    )


def find_minimum(totals: Float[Any, "*batch points"]) -> Int[Any, "*batch"]:
    """Return the point with the smallest loss; among ties the first, which is the simplest."""
    return (totals <= totals.min(axis=-1, keepdims=True) * (1 + 1e-5)).argmax(axis=-1)


def _select_point(
    losses: Float[Any, "*batch subjects points"],
    baseline: Float[Any, "*batch subjects"],
    is_used: Bool[Any, "*batch subjects"],
    cautious: bool,
) -> tuple[Int[Any, "*batch"], Bool[Any, "*batch"]]:
    """Return the best point, and whether it beats ``baseline``: if ``cautious``, by a paired SE."""
    xp = losses.__array_namespace__()
    weights = is_used.astype(losses.dtype)
    best_point = find_minimum((weights[..., None, :] @ losses)[..., 0, :])
    best_losses = xp.take_along_axis(losses, best_point[..., None, None], axis=-1)[..., 0]
    gains, count = (baseline - best_losses) * weights, weights.sum(axis=-1)
    total_gain = gains.sum(axis=-1)
    squares = ((gains - (total_gain / count)[..., None]) ** 2 * weights).sum(axis=-1)
    margin = cautious * xp.sqrt(squares * count / (count - 1))
    return best_point, total_gain > margin + 1e-6 * (baseline * weights).sum(axis=-1)
