"""One training set's path of penalized GEE, scored on its held-out rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.coordinate_descent import AbstractQuadraticSolver
from jaxsel_kernels.gee.families import compute_deviance, compute_pearson_residual
from jaxsel_kernels.gee.solve import (
    NULL_MODEL_STRENGTH,
    Equations,
    GEEState,
    create_start,
    is_at_capacity,
    solve_at_strength,
)
from jaxsel_kernels.linalg import orthonormalize
from jaxsel_kernels.scaling import impute_row_means, standardize_rows

# The first strength is this multiple of the largest that admits a marker, to allow for rounding.
MAX_STRENGTH_MARGIN = 1.01
# A model with at least this many markers is overfitted if it does not converge, or if its held-out
# deviance is this multiple of that without markers. Weaker penalties would only be slow.
MIN_OVERFITTED_SIZE, OVERFITTED_LOSS_RATIO = 16, 2.0


class TuningData(NamedTuple):
    """Equations on all rows, with NaN for a missing marker value, and what their paths share.

    ``strength_ratios`` decrease from 1, which stands for the model without markers.
    """

    equations: Equations
    subjects: Int[Array, " rows"]
    is_flipped: Bool[Array, "subjects flips"]
    strength_ratios: Float[Array, " path"]
    tolerance: Float[Array, ""]


class PathScores(NamedTuple):
    """A path's held-out deviances, which are NaN once it has ended.

    ``false_selections`` are computed only if no row is held out.
    """

    losses: Float[Array, " path"]
    false_selections: Float[Array, " path"]
    kkt_residuals: Float[Array, " path"]
    max_strength: Float[Array, ""]
    is_at_capacity: Bool[Array, ""]


def score_path(
    solver: AbstractQuadraticSolver,
    data: TuningData,
    training_mask: Bool[Array, " rows"],
    max_strength: Float[Array, ""],
    *,
    capacity: int,
    standardize: bool,
) -> PathScores:
    """Fit the training rows at each ratio of ``max_strength`` or, if that is 0, of their own.

    The path ends when it is overfitted, or has ``capacity`` markers or half as many as rows.
    """
    equations, response_unit = _scale_training_rows(data, training_mask, standardize)
    one = jnp.ones_like(max_strength)
    unit_slope = equations.penalty.compute_derivative(0 * one, one)

    def score_point(carry: tuple, ratio: Array) -> tuple[tuple, tuple]:
        state, max_strength, null_loss, has_ended = carry
        strength = jnp.where(ratio < 1, ratio * max_strength, NULL_MODEL_STRENGTH)
        tolerance = jnp.where(has_ended, jnp.inf, data.tolerance)
        state = solve_at_strength(solver, equations, state, strength, tolerance)
        own_strength = MAX_STRENGTH_MARGIN * state.max_score / unit_slope
        max_strength = jnp.where(max_strength > 0, max_strength, own_strength)
        size = jnp.sum(state.coef != 0)
        has_ended |= is_at_capacity(equations, state) | (2 * size > jnp.sum(training_mask))

        deviances = compute_deviance(state.family, equations.response, state.predictor)
        loss = jnp.sum(jnp.where(training_mask, 0, deviances)) / response_unit**2
        false_selections = jax.lax.cond(
            jnp.all(training_mask) & ~has_ended,
            lambda: _count_noise_scores(data, equations, state, ratio * max_strength * unit_slope),
            lambda: jnp.nan * one,
        )
        scores = jnp.where(has_ended, jnp.nan, loss), false_selections, state.kkt_residual
        null_loss = jnp.where(ratio < 1, null_loss, loss)
        is_poor = (state.kkt_residual > tolerance) | (loss > OVERFITTED_LOSS_RATIO * null_loss)
        has_ended |= is_poor & (size >= MIN_OVERFITTED_SIZE)
        return (state, max_strength, null_loss, has_ended), scores

    start: tuple = create_start(equations, capacity), max_strength, one, jnp.array(False)
    end, (losses, false_selections, residuals) = jax.lax.scan(
        score_point, start, data.strength_ratios
    )
    state, max_strength, _, _ = end
    is_full = is_at_capacity(equations, state)
    return PathScores(losses, false_selections, residuals, max_strength, is_full)


def _scale_training_rows(
    data: TuningData, training_mask: Bool[Array, " rows"], standardize: bool
) -> tuple[Equations, Array | float]:
    """Impute and scale by the training rows alone. Also return the response's factor."""
    equations = data.equations
    used = training_mask.astype(equations.response.dtype)
    markers, _, units = standardize_rows(
        impute_row_means(equations.markers, training_mask), training_mask, standardize
    )
    if standardize:
        # A marker's weight is the reciprocal of the SD that it is to have.
        markers /= jnp.where(equations.weights > 0, equations.weights, 1)[:, None]
    response, response_unit = equations.response, 1.0
    if equations.family.is_linear:
        response, _, response_unit = standardize_rows(response, training_mask, standardize)
    equations = equations._replace(
        response=response,
        fixed=standardize_rows(equations.fixed, training_mask).values.at[0].set(1),
        markers=markers,
        weights=equations.weights * (units > 0),
        subject_count=used @ (jnp.diff(data.subjects, prepend=-1) > 0).astype(used.dtype),
        used=used,
    )
    return equations, response_unit


def _count_noise_scores(
    data: TuningData, equations: Equations, state: GEEState, threshold: Array
) -> Float[Array, ""]:
    """Return how many scores are expected to exceed ``threshold`` if no marker has an effect.

    Flipping the signs of whole subjects' residuals removes their association with the markers, and
    keeps the markers' correlations and any covariance within subject.
    """
    roots, residual = compute_pearson_residual(state.family, equations.response, state.predictor)
    whitened, transpose = jax.vjp(
        lambda x: equations.correlation.whiten(state.parameters, x),
        jnp.where(data.is_flipped[data.subjects], -residual[:, None], residual[:, None]),
    )
    fixed = equations.correlation.whiten(state.parameters, (equations.fixed * roots).T)
    basis = orthonormalize(fixed)
    (adjusted,) = transpose(whitened - basis @ (basis.T @ whitened))
    scores = equations.markers @ (roots[:, None] * adjusted) / equations.subject_count

    # The residuals had already lost the covariates' degrees of freedom once. A covariate takes one
    # of the subjects' to the extent that it varies between them.
    subject_count = len(data.is_flipped)
    sums = jax.ops.segment_sum(basis, data.subjects, subject_count, indices_are_sorted=True)
    visits = jnp.bincount(data.subjects, length=subject_count).astype(sums.dtype)
    between_df = jnp.sum(sums**2 / visits[:, None])
    lost_fraction = between_df / subject_count + (jnp.sum(basis**2) - between_df) / len(basis)
    threshold *= jnp.sqrt(jnp.maximum(1 - lost_fraction, 0))
    return jnp.sum(jnp.abs(scores) > threshold, dtype=scores.dtype) / scores.shape[1]
