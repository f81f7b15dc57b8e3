"""Moves that switch markers, for priors under which a marker is nearly in or out.

Gibbs steps random-walk a local variance over many orders of magnitude, so an uncertain marker
takes thousands of iterations to switch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import Surrogate
from jaxsel_kernels.lmm.covariance import UnconstrainedParameters, Whitening
from jaxsel_kernels.lmm.model import Coefficients, Model
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.log_sum import sum_term_differences
from jaxsel_kernels.priors.base import AbstractSparsePrior, Scales
from jaxsel_kernels.random import sample_noise

N_CANDIDATES = 128
N_PARTNERS = 4
N_PAIRS = 8
N_DRAWN = 32
# A marker that is in is drawn as often as this fraction of all the markers that are out.
PROMINENT_SHARE = 1 / 8
PROPOSAL_COUNT = 4
# The candidate of rank k is selected with probability proportional to 1 / (k + RANK_OFFSET).
RANK_OFFSET = 8
# A marker that is "in" is proposed with a prior SD of about three standard errors.
SIGNAL_VARIANCE = 9


class Candidates(NamedTuple):
    """Markers ranked by evidence, those most correlated with each, and all markers' precision."""

    markers: Int[Array, " candidates"]
    partners: Int[Array, "candidates partners"]
    information: Float[Array, " markers"]


def find_candidates(
    model: Model, position: UnconstrainedParameters, coef: Coefficients
) -> Candidates:
    """Rank markers by their z statistic given the others' warm-up means."""
    whitening = model.covariance.factorize_at(position)
    information = model.compute_marker_information(whitening)
    root_information = jnp.sqrt(information)

    def compute_scaled_score(rows: Array) -> Array:
        return model.compute_score(whitening, rows)[model.first_marker :] / root_information

    def find_largest(values: Array, count: int) -> Array:
        return jax.lax.top_k(values.astype(jnp.float32), count)[1]

    z_scores = (
        compute_scaled_score(model.response - model.compute_predictor(coef))
        + root_information * coef[model.first_marker :]
    )
    markers = find_largest(jnp.abs(z_scores), min(N_CANDIDATES, model.n_markers))
    similarity = jnp.abs(jax.vmap(compute_scaled_score)(model.get_marker_columns(markers)))
    similarity = jnp.where(markers[:, None] == jnp.arange(model.n_markers), -1, similarity)
    partners = find_largest(similarity, min(N_PARTNERS, model.n_markers - 1))
    return Candidates(markers, partners, information)


def update_pairs(
    key: PRNGKeyArray,
    model: Model,
    prior: AbstractSparsePrior,
    candidates: Candidates,
    whitening: Whitening,
    state: LMMState,
    surrogate: Surrogate | None,
) -> LMMState:
    """Redraw a few high-ranking markers, each together with one that is correlated with it.

    The pairs are drawn independently, so the whole pass is reversible. It can therefore run on a
    ``surrogate`` likelihood, which needs no pass over the rows, and be corrected once.
    """
    selection_key, draw_key = jax.random.split(key)
    _, uniforms = sample_noise(selection_key, state.coef.dtype, uniform=(3, N_PAIRS))
    n_candidates, n_partners = candidates.partners.shape
    rank = (RANK_OFFSET * ((1 + n_candidates / RANK_OFFSET) ** uniforms[0] - 1)).astype(int)
    partner = candidates.partners[rank, (uniforms[1] * n_partners).astype(int)]
    pairs = jnp.stack([candidates.markers[rank], partner], axis=1)
    if surrogate is None:
        statistics = model.compute_marker_statistics(whitening, pairs.ravel(), state.residual)
    else:
        statistics = surrogate.compute_statistics(model.first_marker + pairs.ravel(), state)
    updated, change = _redraw_pairs(
        draw_key, model, prior, candidates, statistics, state, pairs, None
    )
    if surrogate is None:
        return updated
    gram, score = statistics
    exact_log_ratio = (
        sum_term_differences(
            whitening.compute_squares(state.residual), whitening.compute_squares(updated.residual)
        )
        / 2
    )
    log_ratio = (exact_log_ratio - change @ (score - gram @ change / 2)) / state.noise_var
    is_accepted = surrogate.is_accepted(log_ratio, uniforms[2, 0])
    return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), updated, state)


def update_strata(
    key: PRNGKeyArray,
    model: Model,
    prior: AbstractSparsePrior,
    candidates: Candidates,
    whitening: Whitening,
    state: LMMState,
) -> LMMState:
    """Redraw a stratified sample of markers: most of the included ones, and a few of the rest.

    One marker per stratum is selected, with more weight if it is included. Its variance is then
    weighted by its selection probability. So an excluded marker that was selected enters more
    often, and the model's size mixes as if every marker were visited.
    """
    selection_key, draw_key = jax.random.split(key)
    n_markers, size = model.n_markers, min(N_DRAWN, model.n_markers - model.n_markers % 2)

    def compute_weight(variance: Array, information: Array) -> Array:
        return 1 + PROMINENT_SHARE * n_markers * prior.compute_inclusion_weight(
            variance, information
        )

    weights = compute_weight(state.scales.variance, candidates.information)
    cumulative = jnp.cumsum(jnp.pad(weights, (0, -n_markers % size)).reshape(-1, size), axis=0)
    thresholds = sample_noise(selection_key, weights.dtype, uniform=(size,))[1] * cumulative[-1]
    selected = size * jnp.sum(cumulative < thresholds, axis=0) + jnp.arange(size)
    competing_weights = jnp.maximum(cumulative[-1] - weights[selected], 0)

    def log_selection_probability(slots: Array, variance: Array) -> Array:
        marker_weights = compute_weight(variance, candidates.information[selected[slots], None])
        return -jnp.log1p(competing_weights[slots, None] / marker_weights)

    pairs = selected.reshape(-1, 2)
    statistics = model.compute_marker_statistics(whitening, selected, state.residual)
    return _redraw_pairs(
        draw_key, model, prior, candidates, statistics, state, pairs, log_selection_probability
    )[0]


def _redraw_pairs(
    key: PRNGKeyArray,
    model: Model,
    prior: AbstractSparsePrior,
    candidates: Candidates,
    statistics: tuple[Float[Array, "k k"], Float[Array, " k"]],
    state: LMMState,
    pairs: Int[Array, "pairs 2"],
    log_selection_probability: Callable[[Array, Array], Array] | None,
) -> tuple[LMMState, Float[Array, " k"]]:
    """Apply ``sample_pairs`` to a chain; also return the changes of the coefficients."""
    markers, noise_sd = pairs.ravel(), jnp.sqrt(state.noise_var)
    index, (gram, score) = model.first_marker + markers, statistics
    scales, coef, changes = sample_pairs(
        key,
        prior,
        state.scales,
        state.coef[index] / noise_sd,
        candidates.information,
        (gram, score / noise_sd),
        pairs,
        log_selection_probability,
    )
    change = noise_sd * changes
    return state._replace(
        coef=state.coef.at[index].set(coef * noise_sd),
        residual=state.residual - model.compute_marker_predictor(markers, change),
        scales=scales,
    ), change


def sample_pairs(
    key: PRNGKeyArray,
    prior: AbstractSparsePrior,
    scales: Scales,
    coef: Float[Array, " k"],
    information: Float[Array, " markers"],
    statistics: tuple[Float[Array, "k k"], Float[Array, " k"]],
    pairs: Int[Array, "pairs 2"],
    log_selection_probability: Callable[[Array, Array], Array] | None,
) -> tuple[Scales, Float[Array, " k"], Float[Array, " k"]]:
    """Redraw pairs of markers in turn, given their Gram matrix and score at unit noise variance.

    Return the scales, and for ``pairs.ravel()`` the new ``coef`` and the change at each step.

    A pair's two variances join a pool of proposals, and two of the pool are selected by
    importance weight with the pair's coefficients integrated out. That is a Gibbs step on
    the pool's labels, which covers either marker entering or leaving, and the two swapping.
    """
    normals, uniforms = sample_noise(
        key, coef.dtype, normal=pairs.shape, uniform=(1 + 2 * PROPOSAL_COUNT, len(pairs))
    )
    markers, global_var = pairs.ravel(), jnp.exp(scales.log_global)
    gram, score = statistics
    signal = SIGNAL_VARIANCE / (information[pairs[:, 0]] * global_var)
    sides, quantiles = jnp.split(uniforms[1:], 2)
    proposals = prior.propose_local(scales, signal, sides, quantiles)

    def update_pair(carry: tuple[Array, Array, Array], inputs: tuple) -> tuple[tuple, Array]:
        coef, local, score = carry
        slots, proposals, signal, uniform, normal = inputs
        pool = jnp.concatenate([local[slots], proposals])
        log_weights = jnp.tile(prior.compute_log_local_weight(scales, signal, pool), (2, 1))
        if log_selection_probability is not None:
            log_weights += log_selection_probability(slots, pool * global_var)
        pair_gram = gram[slots][:, slots]
        pool_indices, pair_coef = _draw_pair(
            pair_gram,
            score[slots] + jnp.sum(pair_gram * coef[slots], axis=1),
            pool * global_var,
            log_weights,
            uniform,
            normal,
        )
        change = pair_coef - coef[slots]
        # A marker may occur in several pairs, so update every copy of it.
        for side in range(2):
            is_same_marker = markers == markers[slots[side]]
            coef = jnp.where(is_same_marker, pair_coef[side], coef)
            local = jnp.where(is_same_marker, pool[pool_indices[side]], local)
        return (coef, local, score - jnp.sum(change[:, None] * gram[slots], axis=0)), change

    (coef, local, _), changes = fuse_on_cpu(
        jax.lax.scan,
        update_pair,
        (coef, scales.local[markers], score),
        (jnp.arange(markers.size).reshape(-1, 2), proposals.T, signal, uniforms[0], normals),
    )
    return scales._replace(local=scales.local.at[markers].set(local)), coef, changes.ravel()


def _draw_pair(
    gram: Float[Array, "2 2"],
    score: Float[Array, "2"],
    pool: Float[Array, " pool"],
    log_weights: Float[Array, "2 pool"],
    uniform: Float[Array, ""],
    normal: Float[Array, "2"],
) -> tuple[Int[Array, "2"], Float[Array, "2"]]:
    """Select two different variances from the pool, then draw the two coefficients."""
    (a, b), (_, c) = gram
    first, second = pool[:, None], pool[None, :]
    det = 1 + first * a + second * c + first * second * jnp.maximum(a * c - b**2, 0)
    second_var = second * (1 + first * a) / det
    second_score = score[1] - score[0] * b * first / (1 + first * a)
    explained_squares = score[0] ** 2 * first / (1 + first * a) + second_score**2 * second_var
    log_odds = (explained_squares - jnp.log(det)) / 2 + log_weights[0, :, None] + log_weights[1]
    log_odds = jnp.where(jnp.eye(pool.size, dtype=bool), -jnp.inf, log_odds)

    odds = jnp.exp(log_odds - jnp.max(log_odds)).ravel()
    cumulative = jnp.sum(odds[:, None] * jnp.tri(odds.size, dtype=odds.dtype).T, axis=0)
    i, j = jnp.divmod(jnp.sum(cumulative < uniform * cumulative[-1]), pool.size)
    second_coef = second_var[i, j] * second_score[i, 0] + jnp.sqrt(second_var[i, j]) * normal[1]
    first_var = pool[i] / (1 + pool[i] * a)
    first_coef = first_var * (score[0] - b * second_coef) + jnp.sqrt(first_var) * normal[0]
    return jnp.stack([i, j]), jnp.stack([first_coef, second_coef])
