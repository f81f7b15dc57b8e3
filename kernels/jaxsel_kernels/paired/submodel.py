"""The regression on one working set, given the rest of the model, and the steps of a jump in it.

A jump removes at most one cluster, then adds at most one. An addition alone is a birth, and a
removal alone a death. Adding the removed cluster at another level is a change, and adding another
cluster is a swap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.paired.model import CaseControl, PairedPrior, get_inclusion_mask

Levels = Int[Array, " slots"]
BySlot = Float[Array, " slots"]
ByLevel = Float[Array, "slots width"]


class Removal(NamedTuple):
    """The slot and level removed, the levels left, and each addition's log odds before evidence.

    For no removal, ``slot`` is the number of slots and ``level`` is 0.
    """

    slot: Int[Array, ""]
    level: Int[Array, ""]
    levels: Levels
    log_odds: ByLevel


class SubmodelState(NamedTuple):
    """Each slot's level, the coefficients in units of their prior SDs, and the whole predictor."""

    levels: Levels
    coef: Float[Array, " columns"]
    predictor: Float[Array, " rows"]


class Submodel(NamedTuple):
    """Columns come slot by slot, then the fixed ones, each multiplied by its prior SD.

    ``offset`` is the predictor of the members outside the set, and ``outside_counts`` the numbers
    of their primaries and secondaries. ``log_odds`` corrects for the selection of the set. A jump
    removes an included slot in proportion to its ``removal_weights``, where none has weight 1.
    """

    data: CaseControl
    prior: PairedPrior
    columns: Float[Array, "columns rows"]
    offset: Float[Array, " rows"]
    outside_counts: Int[Array, " 2"]
    log_odds: BySlot
    removal_weights: BySlot

    @property
    def markers_per_cluster(self) -> int:
        """2 for pairs, and 1 without secondaries."""
        return self.prior.scales.size

    def split_columns(self, values: Array) -> list[Array]:
        """Split a first axis of columns into the primaries, any secondaries, and the fixed ones."""
        width, end = self.markers_per_cluster, len(values) - len(self.data.fixed)
        return [*(values[i:end:width] for i in range(width)), values[end:]]

    def count_markers(self, levels: Levels) -> Float[Array, " 2"]:
        """Return the numbers of primaries and of secondaries in the whole model."""
        counts = self.outside_counts + jnp.sum(get_inclusion_mask(levels, 2), axis=0)
        return counts.astype(self.offset.dtype)

    def get_column_mask(self, levels: Levels) -> Bool[Array, " columns"]:
        """Return which columns are in the model."""
        marker_mask = get_inclusion_mask(levels, self.markers_per_cluster).ravel()
        return jnp.pad(marker_mask, (0, len(self.data.fixed)), constant_values=True)

    def drop_slots(self, state: SubmodelState, count: int) -> tuple["Submodel", SubmodelState]:
        """Condition on the first ``count`` slots, and return the regression on the others."""
        if count == 0:
            return self, state
        start = count * self.markers_per_cluster
        submodel = self._replace(
            columns=self.columns[start:],
            offset=state.predictor - state.coef[start:] @ self.columns[start:],
            outside_counts=self.count_markers(state.levels[:count]).astype(jnp.int32),
            log_odds=self.log_odds[count:],
            removal_weights=self.removal_weights[count:],
        )
        return submodel, state._replace(levels=state.levels[count:], coef=state.coef[start:])

    def draw_removal(self, uniform: Array, levels: Levels) -> Removal:
        """Remove at most one of the included slots."""
        slots = jnp.arange(levels.size, dtype=jnp.int32)
        cumulative = jnp.cumsum(jnp.where(levels > 0, self.removal_weights, 0))
        slot = jnp.sum(cumulative <= uniform * (cumulative[-1] + 1), dtype=jnp.int32)
        is_removed = slots == slot
        remaining = jnp.where(is_removed, 0, levels)
        # Sums of one shape and dtype are one launch.
        size, n_both, level, remaining_weight = (
            jnp.sum(x, dtype=cumulative.dtype)
            for x in (
                remaining > 0,
                remaining > 1,
                levels - remaining,
                jnp.where(remaining > 0, self.removal_weights, 0),
            )
        )
        prior_log_odds = self.prior.compute_log_odds_of_adding(
            size + self.outside_counts[0], n_both + self.outside_counts[1], len(self.data.markers)
        )
        # Each choice is also weighted by the probability of the reverse removal.
        reverse_log_odds = -jnp.log(1 / self.removal_weights + 1 / (remaining_weight + 1))
        log_odds = prior_log_odds + (self.log_odds + reverse_log_odds)[:, None]
        return Removal(slot, level.astype(jnp.int32), remaining, log_odds)


def draw_addition(
    uniform: Array, removal: Removal, log_evidence: ByLevel
) -> tuple[Int[Array, ""], Int[Array, ""], ByLevel]:
    """Return the slot to add, its level, and the probability of every addition.

    For no addition, the slot is the number of slots and the level is 0.
    """
    log_odds = jnp.where(removal.levels[:, None] > 0, -jnp.inf, removal.log_odds + log_evidence)
    shift = jnp.maximum(jnp.max(log_odds), 0)
    weights = jnp.exp(log_odds - shift)
    cumulative = jnp.cumsum(sum(weights.T))
    total = cumulative[-1] + jnp.exp(-shift)
    slot = jnp.sum(cumulative <= uniform * total, dtype=jnp.int32)
    # The threshold's distance from the end of the slot's interval is uniform too.
    is_level_two = cumulative[slot] - uniform * total > weights[slot, 0]
    level = jnp.where(slot < len(weights), 1 + is_level_two * (weights.shape[1] - 1), 0)
    return slot, level.astype(jnp.int32), weights / total


def compute_log_bayes_factors(scores: Sequence[BySlot], precisions: Sequence[BySlot]) -> ByLevel:
    """Return the evidence for each slot's levels, under a Gaussian likelihood.

    ``precisions`` holds the upper triangle of each slot's posterior precision, row by row.
    """
    evidence = [(scores[0] ** 2 / precisions[0] - jnp.log(precisions[0])) / 2]
    if len(scores) == 2:
        score, precision = eliminate_primary(scores, precisions)
        evidence.append(evidence[0] + (score**2 / precision - jnp.log(precision)) / 2)
    return jnp.stack(evidence, axis=1)


def eliminate_primary(scores: Sequence[Array], precisions: Sequence[Array]) -> tuple[Array, Array]:
    """Return a secondary's score and precision, with its primary integrated out."""
    slope = precisions[1] / precisions[0]
    return scores[1] - slope * scores[0], precisions[2] - slope * precisions[1]
