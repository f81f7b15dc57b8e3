"""Rank-normalized R-hat, bulk and tail ESS, and posterior summaries (Vehtari et al., 2021).

Draws have shape ``(..., chains, draws)``. NumPy draws are diagnosed on the host, where NumPy sorts
15 times faster than XLA. JAX draws are diagnosed on their device, by blackjax.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import ndtri

# A NumPy or JAX array.
Draws = Any

TAIL_PROBABILITIES = (0.05, 0.95)


class Diagnostics(NamedTuple):
    """R-hat, bulk ESS and tail ESS. All are NaN if a draw is not finite or a chain is constant."""

    r_hat: Draws
    ess: Draws
    ess_tail: Draws


class DrawSummary(NamedTuple):
    """Each quantity's mean, SD, equal-tailed interval and probability of being positive."""

    estimate: Draws
    std_error: Draws
    lower: Draws
    upper: Draws
    positive_fraction: Draws


def compute_diagnostics(draws: Draws) -> Diagnostics:
    """Return the larger of the bulk and folded R-hat, and both effective sample sizes."""
    xp, halves = draws.__array_namespace__(), _split_chains(draws)
    values = (_diagnose_on_device if isinstance(draws, jax.Array) else _diagnose_on_host)(halves)
    # Ranks would hide a NaN or an infinity.
    is_valid = xp.isfinite(halves).all(axis=(-2, -1))
    is_valid &= (halves != halves[..., :1]).any(axis=-1).all(axis=-1)
    return Diagnostics(*(xp.where(is_valid, value, np.nan) for value in values))


def compute_nested_diagnostics(draws: Draws) -> Diagnostics:
    """Diagnose draws ``(..., chains, subchains, draws)``, whose subchains start at one point.

    With each chain's subchains concatenated, R-hat is the nested R-hat of Margossian et al. (2024),
    which is valid however short they are. That misses a drift that all chains share, so R-hat is
    also computed with the subchains interleaved, which compares early draws with late ones.
    """
    shape = (*draws.shape[:-2], -1)
    if draws.shape[-2] == 1:
        return compute_diagnostics(draws.reshape(shape))
    orderings = [draws.reshape(shape), draws.swapaxes(-1, -2).reshape(shape)]
    r_hat, ess, ess_tail = compute_diagnostics(draws.__array_namespace__().stack(orderings))
    return Diagnostics(r_hat.max(axis=0), ess[0], ess_tail[0])


def compute_split_r_hat(draws: Draws) -> Draws:
    """Return the split R-hat without ranks: it needs no sort, and finds the slowest quantities."""
    return _compute_r_hat(_split_chains(draws))


def summarize_draws(draws: Draws, level: float) -> DrawSummary:
    """Summarize the pooled chains, with intervals at ``level``."""
    ordered = draws.__array_namespace__().sort(_pool_chains(draws), axis=-1)
    return DrawSummary(
        estimate=ordered.mean(axis=-1, dtype=float),
        std_error=ordered.std(axis=-1, ddof=1, dtype=float),
        lower=_interpolate_quantile(ordered, (1 - level) / 2),
        upper=_interpolate_quantile(ordered, (1 + level) / 2),
        positive_fraction=(ordered > 0).mean(axis=-1),
    )


def _diagnose_on_host(halves: np.ndarray) -> Diagnostics:
    scores, ordered = _rank_normalize(halves)
    median, *tails = (
        _interpolate_quantile(ordered, probability)[..., None, None]
        for probability in (0.5, *TAIL_PROBABILITIES)
    )
    folded_scores, _ = _rank_normalize(abs(halves - median))
    # A constant indicator, as at a point mass, has no Monte Carlo error: its NaN is ignored.
    with np.errstate(invalid="ignore"):
        lower_ess, upper_ess = (_compute_ess((halves <= x).astype(np.float32)) for x in tails)
    return Diagnostics(
        r_hat=np.maximum(_compute_r_hat(scores), _compute_r_hat(folded_scores)),
        ess=_compute_ess(scores),
        ess_tail=np.fmin(lower_ess, upper_ess),
    )


def _diagnose_on_device(halves: jax.Array) -> Diagnostics:
    # Importing blackjax takes seconds and starts the JAX backend.
    from blackjax import diagnostics

    # blackjax splits the chains itself.
    draws = halves.reshape(*halves.shape[:-2], -1, 2 * halves.shape[-1])
    by_chain = jnp.moveaxis(draws, (-2, -1), (0, 1))
    # blackjax's `ess_tail` gives 0 where a tail quantile is at a point mass.
    quantiles = jnp.quantile(_pool_chains(halves), jnp.array(TAIL_PROBABILITIES), axis=-1)
    indicators = (halves <= quantiles[..., None, None]).astype(halves.dtype)
    tail_ess = diagnostics.effective_sample_size(jnp.moveaxis(indicators, (-2, -1), (0, 1)))
    return Diagnostics(
        r_hat=diagnostics.rhat(by_chain),
        ess=diagnostics.ess_bulk(by_chain),
        ess_tail=jnp.nanmin(jnp.where(tail_ess > 0, tail_ess, jnp.nan), axis=0),
    )


def _split_chains(draws: Draws) -> Draws:
    half, is_odd = divmod(draws.shape[-1], 2)
    if is_odd:
        draws = draws.__array_namespace__().delete(draws, half, axis=-1)
    return draws.reshape(*draws.shape[:-2], -1, half)


def _pool_chains(draws: Draws) -> Draws:
    return draws.reshape(*draws.shape[:-2], -1)


def _rank_normalize(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal quantiles of the draws' ranks, averaged over ties, and the sorted draws."""
    pooled = _pool_chains(draws)
    size = pooled.shape[-1]
    # Indices into the flattened array: much faster than `take_along_axis`.
    offsets = np.arange(0, pooled.size, size)
    order = (np.argsort(pooled, axis=-1).reshape(-1, size) + offsets[:, None]).ravel()
    ordered = pooled.ravel()[order]
    is_run_start = np.append(True, ordered[1:] != ordered[:-1])
    is_run_start[offsets] = True
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=pooled.size)
    # Average ranks are multiples of 1/2. Scores are bounded, so float32 is precise enough.
    quantiles = ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4)).astype(np.float32)
    scores = np.empty(pooled.size, np.float32)
    scores[order] = np.repeat(quantiles[2 * (run_starts % size) + run_lengths - 1], run_lengths)
    return scores.reshape(draws.shape), ordered.reshape(pooled.shape)


def _compute_variances(draws: Draws) -> tuple[Draws, Draws]:
    """Return the variance within chains, and the estimate that adds that between them."""
    length = draws.shape[-1]
    within = draws.var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (length - 1) / length + draws.mean(axis=-1).var(axis=-1, ddof=1)


def _compute_r_hat(draws: Draws) -> Draws:
    within, total = _compute_variances(draws)
    return (total / within) ** 0.5


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """Return Geyer's initial monotone sequence estimate, for chains that are already split."""
    chains, length = draws.shape[-2:]
    padded_length = next_fast_len(2 * length, real=True)
    spectrum = rfft(draws - draws.mean(axis=-1, keepdims=True), n=padded_length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=-2)
    covariance = irfft(power, n=padded_length)[..., : length - length % 2] / length
    within, total = _compute_variances(draws)
    correlation = 1 - (within[..., None] - covariance) / total[..., None]
    correlation[..., 0] = 1
    pair_sums = np.maximum(correlation[..., ::2] + correlation[..., 1::2], 0)
    time = 2 * np.minimum.accumulate(pair_sums, axis=-1).sum(axis=-1) - 1
    # As in Stan, a positive even lag at the cutoff counts, which helps with antithetic chains.
    cutoff = 2 * np.argmin(pair_sums, axis=-1, keepdims=True)
    time += np.maximum(np.take_along_axis(correlation, cutoff, axis=-1)[..., 0], 0)
    return chains * length / np.maximum(time, 1 / math.log10(chains * length))


def _interpolate_quantile(ordered: Draws, probability: float) -> Draws:
    index, fraction = divmod(probability * (ordered.shape[-1] - 1), 1)
    below, above = ordered[..., int(index)], ordered[..., int(index) + 1]
    return below + fraction * (above - below)
