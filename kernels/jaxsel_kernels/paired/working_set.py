"""Selecting the few clusters whose inclusion one iteration updates.

The clusters are partitioned into strata, and one is drawn from each: with a weight tuned in
warm-up, plus 1 if it is in the model. So the set holds most of the model and the most probable
additions, at a size that does not depend on the model's. The probability of the set is a product
over strata, so correcting for it only shifts each drawn cluster's log odds.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.paired.model import CaseControl, PairedState

# Two clusters of one stratum are never in the same set, so iterations vary the partition.
PARTITION_COUNT = 16
# The uniform part of the weights, relative to the rest. It bounds the time between proposals.
UNIFORM_WEIGHT_FRACTION = 0.3
# The weight of removing a cluster whose level is certain, relative to an uncertain one.
MIN_REMOVAL_WEIGHT = 0.2
# The weight of removing no cluster grows with this fraction of a typical model's total weight.
NO_REMOVAL_FRACTION = 0.2


class StratifiedPartitions(NamedTuple):
    """Each partition's clusters by stratum, their cumulative weights, and the inverse map."""

    weights: Float[Array, " clusters"]
    clusters: Int[Array, "partitions strata depth"]
    cumulative: Float[Array, "partitions strata depth"]
    stratum_indices: Int[Array, "partitions clusters"]


class WorkingSet(NamedTuple):
    """One cluster per stratum. ``member_indices`` has its index in the model, or -1.

    ``is_outside`` marks the members of the model that are not in the set.
    """

    clusters: Int[Array, " slots"]
    log_odds: Float[Array, " slots"]
    member_indices: Int[Array, " slots"]
    is_outside: Bool[Array, " capacity"]


def compute_proposal_weights(
    data: CaseControl,
    inclusion: Float[Array, " clusters"],
    fitted: Float[Array, " rows"],
    information: Float[Array, "clusters width"],
    stratum_count: int,
) -> Float[Array, " clusters"]:
    """Estimate each cluster's odds of inclusion, from warm-up's averages.

    Among thousands of clusters warm-up may never have proposed a probable one. So clusters that
    explain the residuals, or correlate with a probable cluster, get weight as well.
    """
    score = data.markers @ (data.row_mask * (data.response - fitted))
    tiny = jnp.finfo(score.dtype).tiny
    evidence = jnp.sum(score**2 / (information + tiny), axis=1) / 2
    size = 1 + jnp.sum(inclusion)
    score_weights = jnp.exp(jnp.minimum(evidence + jnp.log(size / inclusion.size / 20), -1))

    primaries = data.markers[:, 0] * data.row_mask
    primaries *= jax.lax.rsqrt(jnp.sum(primaries**2, axis=1, keepdims=True) + tiny)
    probabilities, top_clusters = jax.lax.top_k(inclusion, stratum_count)
    correlation_weights = (
        jnp.max(probabilities * (primaries @ primaries[top_clusters].T) ** 8, axis=1) / 20
    )

    weights = jnp.minimum(inclusion / jnp.maximum(1 - inclusion, 0.5), 1) + correlation_weights
    weights += score_weights * jnp.minimum(1, size / jnp.sum(score_weights))
    return weights + UNIFORM_WEIGHT_FRACTION * size / inclusion.size


def compute_removal_weights(inclusion: Float[Array, "clusters width"]) -> Float[Array, " clusters"]:
    """Weigh each cluster's removal by a jump, against no removal, from warm-up's averages.

    A cluster whose level is certain would only be added again, so it is rarely removed.
    """
    weights = jnp.clip(2 * (1 - jnp.max(inclusion, axis=1)), MIN_REMOVAL_WEIGHT, 1)
    return weights / (1 + NO_REMOVAL_FRACTION * weights @ jnp.sum(inclusion, axis=1))


def partition_clusters(
    weights: Float[Array, " clusters"], stratum_count: int
) -> StratifiedPartitions:
    """Assign clusters round-robin by decreasing weight, each round from a random stratum."""
    depth = math.ceil(weights.size / stratum_count)
    # Evenly spaced starts take every cluster through all parts of the set.
    spaced = np.arange(PARTITION_COUNT)[:, None, None] * stratum_count // PARTITION_COUNT
    starts = np.random.default_rng(0).permuted(np.tile(spaced, depth), axis=0)
    ranks = (
        np.arange(depth) * stratum_count
        + (np.arange(stratum_count)[:, None] - starts) % stratum_count
    )
    order = jnp.argsort(-weights).astype(jnp.int32)
    # A short last round repeats the stratum's first cluster, with no weight.
    is_cluster = ranks < weights.size
    clusters = order[np.where(is_cluster, ranks, ranks[..., :1])]
    rank = jnp.argsort(order)
    stratum_indices = (rank + jnp.asarray(starts[:, 0])[:, rank // stratum_count]) % stratum_count
    cumulative = jnp.cumsum(weights[clusters] * is_cluster, axis=-1)
    return StratifiedPartitions(weights, clusters, cumulative, stratum_indices.astype(jnp.int32))


def draw_working_set(
    uniforms: Float[Array, " 1+slots+capacity"],
    partitions: StratifiedPartitions,
    state: PairedState,
) -> WorkingSet:
    """Draw a partition, and a cluster from each of its strata."""
    partition = (uniforms[0] * PARTITION_COUNT).astype(int)
    clusters, cumulative = partitions.clusters[partition], partitions.cumulative[partition]
    slots, total = jnp.arange(len(clusters), dtype=jnp.int32), cumulative[:, -1]
    slot_uniforms, priorities = jnp.split(uniforms[1:], [slots.size])
    is_included = state.levels > 0
    strata = jnp.where(is_included, partitions.stratum_indices[partition, state.members], -1)
    is_in_stratum = strata[:, None] == slots
    counts = jnp.sum(is_in_stratum, axis=0, dtype=jnp.int32)

    # Below 0, the stratum's member of highest priority is drawn; otherwise a cluster by weight.
    thresholds = slot_uniforms * (counts + total) - counts
    top_priorities = jnp.max(jnp.where(is_in_stratum, priorities[:, None], 0), axis=0)
    by_weight = clusters[slots, jnp.sum(cumulative[:, :-1] < thresholds[:, None], axis=1)]
    is_drawn = jnp.where(
        thresholds[strata] < 0,
        priorities == top_priorities[strata],
        state.members == by_weight[strata],
    )
    indices = jnp.where(is_drawn, jnp.arange(strata.size, dtype=jnp.int32), -1)
    member_indices = jnp.max(jnp.where(is_in_stratum, indices[:, None], -1), axis=0)
    is_member = member_indices >= 0
    drawn = jnp.where(is_member, state.members[member_indices], by_weight)
    log_odds = jnp.log1p(1 / partitions.weights[drawn]) - jnp.log1p(
        1 / (total + (counts - is_member))
    )
    is_outside = is_included & (member_indices[strata] != jnp.arange(strata.size))
    return WorkingSet(drawn, log_odds, member_indices, is_outside)
