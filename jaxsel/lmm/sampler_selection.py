"""Choosing, from the shape of the data, how to store the markers and draw their coefficients."""

from typing import NamedTuple

import numpy as np

from jaxsel.lmm.markers import MarkerCounts
from jaxsel_kernels.lmm.coefficient_samplers.base import AbstractCoefficientSampler
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.coefficient_samplers.collapsed import CollapsedSampler
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler

# With this many markers per direction, variance ratios mix badly unless markers are integrated out.
MIN_COLLAPSED_MARKER_RATIO = 2 / 3
# Evaluations of the marginal likelihood in one iteration of the collapsed sampler.
COLLAPSED_EVALUATIONS = 4
# Multiply-adds of a matrix product that take as long as an iteration's fixed work, by row.
OVERHEAD_PER_ROW = 300
# With fewer degrees of freedom between subjects, or between matched sets, subject-level effects
# have heavy tails. The fixed-Gram sampler's normal proposals seldom enter them, and are then
# rejected for long.
MIN_FIXED_GRAM_DEGREES = 25


class SamplerConfig(NamedTuple):
    """A coefficient sampler, and which markers form its subspace.

    ``rank`` 1 takes the markers that are constant within subject, and 2 those linear in time
    as well. ``row_space`` takes all of them. With ``time_constant_marker_count``, the subspace has
    that many constant markers, and the rest of it are products of constants with time.
    """

    coefficient_sampler: AbstractCoefficientSampler
    rank: int = 0
    row_space: bool = False
    time_constant_marker_count: int | None = None


def select_sampler_configs(
    row_count: int,
    subject_count: int,
    n_fixed: int,
    markers: MarkerCounts,
    has_only_products: bool = False,
    set_count: int | None = None,
    effect_count: int = 0,
    has_groups: bool = False,
) -> list[SamplerConfig]:
    """Return the configurations to try in order. The last suits any data; all are exact.

    ``has_only_products`` tells that every linear marker is a constant times the time, and
    ``set_count`` counts the matched sets. ``effect_count`` counts the columns of the trend and of
    the random groups.
    """
    marker_count = sum(markers)
    size = n_fixed + effect_count + marker_count
    cholesky_costs = {SamplerConfig(CholeskySampler()): row_count * size**2 + size**3 / 6}
    collapsed_costs = {}
    for rank in (1, 2):
        if not markers[rank - 1]:
            continue
        subspace_size, directions = sum(markers[:rank]), rank * subject_count
        dense_count = size - subspace_size
        reduction = row_count * (dense_count + 4 * rank) ** 2 + dense_count**3 / 6
        if subspace_size >= MIN_COLLAPSED_MARKER_RATIO * directions:
            evaluation = reduction + directions**3 / 6 + directions**2 * dense_count
            cost = directions**2 * subspace_size + COLLAPSED_EVALUATIONS * evaluation
            time_constant_marker_count = (
                markers.constant if rank == 1 or has_only_products else None
            )
            collapsed_costs[
                SamplerConfig(
                    CollapsedSampler(), rank, time_constant_marker_count=time_constant_marker_count
                )
            ] = cost
        else:
            cholesky_costs[SamplerConfig(CholeskySampler(), rank)] = (
                reduction + directions * size**2 + size**3 / 6
            )
    if marker_count >= MIN_COLLAPSED_MARKER_RATIO * row_count:
        cost = row_count**2 * marker_count + COLLAPSED_EVALUATIONS * row_count**3 / 6
        collapsed_costs[SamplerConfig(CollapsedSampler(), row_space=True)] = cost

    costs = collapsed_costs or cholesky_costs
    best = min(costs, key=costs.__getitem__)
    fixed_gram_cost = row_count * (5 * size + OVERHEAD_PER_ROW) + 20 * size**2
    # A fixed Gram matrix approximates subject-level columns badly, so with many it must save more.
    margin = 1 if markers.constant + markers.linear <= subject_count / 4 else 30
    degrees = min(subject_count - markers.constant, set_count or subject_count) - n_fixed
    is_applicable = row_count >= 3 * size and degrees >= MIN_FIXED_GRAM_DEGREES
    if (markers.varying or has_groups) and is_applicable and margin * fixed_gram_cost < costs[best]:
        return [SamplerConfig(FixedGramSampler()), best]
    return [best]


def estimate_sampler_bytes(
    sampler_config: SamplerConfig,
    counts: np.ndarray,
    n_fixed: int,
    markers: MarkerCounts,
    chains: int,
) -> float:
    """Estimate a fit's peak memory, excluding its draws, from its subjects' numbers of visits.

    ``n_fixed`` counts all columns but the markers.
    """
    row_count, dense_count = float(counts.sum()), n_fixed + sum(markers[sampler_config.rank :])
    factored: float = n_fixed + sum(markers)
    if isinstance(sampler_config.coefficient_sampler, CollapsedSampler):
        factored = (
            row_count
            if sampler_config.row_space
            else sampler_config.rank * counts.size + dense_count
        )
    data = 6 * row_count * dense_count + 3 * np.sum(counts**2.0)
    return 8 * (data + chains * (80 * row_count + 4 * factored**2))
