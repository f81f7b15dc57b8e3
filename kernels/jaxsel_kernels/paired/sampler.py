"""The sampler of paired logistic selection.

An iteration rescales all coefficients together, draws the prior's scales and a working set, and
updates that set's levels and coefficients: by trajectories and Newton jumps under the logistic
likelihood, then by collapsed jumps given Pólya-Gamma weights.
"""

import math
import operator
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.likelihoods import Binomial
from jaxsel_kernels.paired.collapsed_jumps import run_collapsed_jumps
from jaxsel_kernels.paired.hyperparameters import (
    RESCALING_STEPS,
    UNIFORM_COUNT,
    update_hyperparameters,
)
from jaxsel_kernels.paired.model import (
    FIXED_SD,
    CaseControl,
    PairedInfo,
    PairedPrior,
    PairedState,
    Problem,
    get_inclusion_mask,
)
from jaxsel_kernels.paired.newton_jumps import run_newton_jumps
from jaxsel_kernels.paired.submodel import ByLevel, Submodel, SubmodelState
from jaxsel_kernels.paired.trajectories import run_trajectories
from jaxsel_kernels.paired.working_set import (
    StratifiedPartitions,
    WorkingSet,
    compute_proposal_weights,
    compute_removal_weights,
    draw_working_set,
    partition_clusters,
)
from jaxsel_kernels.random import sample_noise
from jaxsel_kernels.sampler import AbstractSampler

TARGET_ACCEPTANCE = 0.7
# The change in the log step size after a window, per unit of excess acceptance.
ADAPTATION_RATE = 1.5
FIRST_LOG_STEP = -0.5
# Smaller proposal weights put more of the model in the working set, where it can move jointly.
TRAJECTORY_WEIGHT_FACTOR = 0.25


class MoveSchedule(NamedTuple):
    """The work of one iteration, on a working set of ``slot_count`` clusters.

    The collapsed jumps use only the last ``collapsed_slot_count`` slots, since their cost is
    quadratic in that. A move whose count is 0 is not compiled.
    """

    slot_count: int
    collapsed_slot_count: int
    collapsed_jump_count: int
    newton_jump_count: int = 0
    trajectory_count: int = 0
    leapfrog_count: int = 0


class _Noise(NamedTuple):
    """One iteration's normals, or its uniforms, by the step that uses them."""

    hyperparameters: Any
    working_set: Any
    trajectories: Any
    newton_jumps: Any
    collapsed_jumps: Any


class PairedWarmupStatistics(NamedTuple):
    """Probabilities of each cluster's levels above 0, of each size, and of a case in each row.

    The scalars tune the trajectories. ``log_prior_sd`` is that of the primaries.
    """

    inclusion: Float[Array, "clusters width"]
    size: Float[Array, " capacity+1"]
    fitted: Float[Array, " rows"]
    acceptance: Float[Array, ""]
    log_step: Float[Array, ""]
    log_prior_sd: Float[Array, ""]


class PairedTuningParameters(NamedTuple):
    """The strata of the working set, and what determines the trajectories' step sizes.

    The information in each coefficient applies where the primaries' prior SD is 1.
    """

    partitions: StratifiedPartitions
    removal_weights: Float[Array, " clusters"]
    marker_information: Float[Array, "clusters width"]
    fixed_information: Float[Array, " fixed"]
    log_step: Float[Array, ""]


class PairedSampler(AbstractSampler):
    """Samples a ``Problem``. With ``is_accelerator``, every loop has a static trip count.

    Neither the number of slots nor the prior's ``max_size`` may exceed the number of clusters. A
    draw holds the fixed coefficients in the user's units, the prior's SDs and the deviance, which
    are diagnosed; then the model's clusters, -1 for padding, and their coefficients.
    """

    prior: PairedPrior
    schedule: MoveSchedule = eqx.field(static=True)
    is_accelerator: bool = eqx.field(static=True)

    @property
    def windows(self) -> tuple[int, ...]:
        return (50, 100, 150, 200) if self.schedule.newton_jump_count else (100, 150, 250, 500)

    @property
    def undiagnosed_count(self) -> int:
        return self.prior.max_size * (1 + self.prior.scales.size)

    def init(self, key: PRNGKeyArray, problem: Problem) -> tuple[PairedState, PairedInfo]:
        data, capacity = problem.data, self.prior.max_size
        markers_per_cluster, dtype = self.prior.scales.size, data.signs.dtype
        state = PairedState(
            members=jnp.zeros(capacity, jnp.int32),
            levels=jnp.zeros(capacity, jnp.int32),
            coef=jnp.zeros((capacity, markers_per_cluster), dtype),
            fixed=jnp.zeros(len(data.fixed), dtype),
            predictor=jnp.zeros_like(data.signs),
            prior_sd=self.prior.scales,
        )
        return state, PairedInfo(
            inclusion=jnp.zeros_like(problem.marker_units),
            acceptance=jnp.array(TARGET_ACCEPTANCE, dtype),
            log_step=jnp.array(FIRST_LOG_STEP, dtype),
        )

    def extract_statistics(self, state: PairedState, info: PairedInfo) -> PairedWarmupStatistics:
        is_size = jnp.sum(state.levels > 0) == jnp.arange(self.prior.max_size + 1)
        return PairedWarmupStatistics(
            inclusion=info.inclusion,
            size=is_size.astype(state.coef.dtype),
            fitted=Binomial().compute_mean(state.predictor),
            acceptance=info.acceptance,
            log_step=info.log_step,
            log_prior_sd=jnp.log(state.prior_sd[0]),
        )

    def extract_running_sums(self, totals: PairedWarmupStatistics) -> Any:
        """Return the probabilities of each size, then by cluster of any level and of each."""
        xp = totals.size.__array_namespace__()
        levels = xp.unstack(totals.inclusion, axis=-1)
        return xp.concat([totals.size, xp.sum(totals.inclusion, axis=-1), *levels], axis=-1)

    def tune(
        self, problem: Problem, statistics: PairedWarmupStatistics, window: Int[Array, ""]
    ) -> PairedTuningParameters:
        data, fitted, slot_count = problem.data, statistics.fitted, self.schedule.slot_count
        variances = data.row_mask * fitted * (1 - fitted)
        information, inclusion = data.markers**2 @ variances, jnp.sum(statistics.inclusion, axis=1)
        weights = compute_proposal_weights(data, inclusion, fitted, information, slot_count)
        if self.schedule.trajectory_count:
            weights *= TRAJECTORY_WEIGHT_FACTOR
        typical_sd = jnp.exp(statistics.log_prior_sd)
        excess_acceptance = statistics.acceptance - TARGET_ACCEPTANCE
        return PairedTuningParameters(
            partitions=partition_clusters(weights, slot_count),
            removal_weights=compute_removal_weights(statistics.inclusion),
            marker_information=typical_sd * information,
            fixed_information=typical_sd * (data.fixed**2 @ variances),
            log_step=statistics.log_step + ADAPTATION_RATE * excess_acceptance,
        )

    def step(
        self,
        key: PRNGKeyArray,
        problem: Problem,
        tuning: PairedTuningParameters,
        state: PairedState,
    ) -> tuple[PairedState, PairedInfo]:
        data, schedule, width = problem.data, self.schedule, self.prior.scales.size
        dropped_count = schedule.slot_count - schedule.collapsed_slot_count

        def update_without_weights(state: PairedState) -> tuple:
            noise_key, gamma_key, weight_key = jax.random.split(key, 3)
            normals, uniforms = self._draw_noise(noise_key, data)
            state, log_odds = update_hyperparameters(
                gamma_key,
                normals.hyperparameters,
                uniforms.hyperparameters,
                data,
                self.prior,
                state,
            )
            working_set = draw_working_set(uniforms.working_set, tuning.partitions, state)
            submodel, inner = self._build_submodel(data, tuning, working_set, state)
            acceptance = jnp.full_like(tuning.log_step, TARGET_ACCEPTANCE)
            # Trajectories come first: the jumps integrate `log_odds` out, which invalidates it.
            if schedule.trajectory_count:
                steps = self._compute_step_sizes(tuning, working_set, state)
                noise = normals.trajectories, uniforms.trajectories
                inner, acceptance = run_trajectories(
                    *noise, submodel, inner, log_odds, steps, schedule.leapfrog_count
                )
            if schedule.newton_jump_count:
                noise = normals.newton_jumps, uniforms.newton_jumps
                inner = run_newton_jumps(*noise, submodel, inner)
            working_response = data.likelihood.sample_working_response(
                weight_key, data.response, inner.predictor, is_static=self.is_accelerator
            )
            subset, subset_state = submodel.drop_slots(inner, dropped_count)
            # Returning the data from a fused kernel would copy them.
            subset = subset._replace(data=None)  # type: ignore[arg-type]
            inputs = (
                normals.collapsed_jumps,
                uniforms.collapsed_jumps,
                subset,
                working_response,
                subset_state,
            )
            return state, working_set, inner, acceptance, inputs

        # An accelerator's version has a scatter and a matrix product, which cannot be fused.
        call: Any = operator.call if self.is_accelerator else fuse_on_cpu
        state, working_set, inner, acceptance, inputs = call(update_without_weights, state)
        normals, uniforms, subset, working_response, subset_state = inputs
        subset = subset._replace(data=data)
        collapsed, probabilities = run_collapsed_jumps(
            normals, uniforms, subset, working_response, subset_state, self.is_accelerator
        )
        inner = SubmodelState(
            jnp.append(inner.levels[:dropped_count], collapsed.levels),
            jnp.append(inner.coef[: dropped_count * width], collapsed.coef),
            collapsed.predictor,
        )
        state, inclusion = self._merge_submodel(problem, working_set, state, inner, probabilities)
        return state, PairedInfo(inclusion, acceptance, tuning.log_step)

    def extract_draw(self, problem: Problem, state: PairedState) -> Float[Array, " quantities"]:
        fixed, coef = problem.to_user_units(state.fixed, state.members, state.coef)
        deviance = -2 * jnp.sum(problem.data.compute_log_densities(state.predictor))
        members = jnp.where(state.levels > 0, state.members, -1).astype(coef.dtype)
        return jnp.hstack([fixed, state.prior_sd, deviance, members, coef.ravel()])

    def _draw_noise(self, key: PRNGKeyArray, data: CaseControl) -> tuple[_Noise, _Noise]:
        """Draw normals and uniforms with one call of the generator."""
        schedule, width, fixed_count = self.schedule, self.prior.scales.size, len(data.fixed)
        marker_count = schedule.slot_count * width
        normal_shapes = _Noise(
            hyperparameters=(len(RESCALING_STEPS),),
            working_set=(0,),
            trajectories=(schedule.trajectory_count, marker_count + fixed_count),
            newton_jumps=(schedule.newton_jump_count, width),
            collapsed_jumps=(
                data.signs.size + schedule.collapsed_slot_count * width + fixed_count,
            ),
        )
        uniform_shapes = _Noise(
            hyperparameters=(UNIFORM_COUNT,),
            working_set=(1 + schedule.slot_count + self.prior.max_size,),
            trajectories=(schedule.trajectory_count, 2 + marker_count),
            newton_jumps=(schedule.newton_jump_count, 3),
            collapsed_jumps=(schedule.collapsed_jump_count, 2),
        )
        normals, uniforms = sample_noise(
            key,
            data.signs.dtype,
            normal=(sum(map(math.prod, normal_shapes)),),
            uniform=(sum(map(math.prod, uniform_shapes)),),
        )
        return _split_noise(normals, normal_shapes), _split_noise(uniforms, uniform_shapes)

    def _get_column_sds(self, state: PairedState) -> Float[Array, " columns"]:
        marker_sds = jnp.tile(state.prior_sd, self.schedule.slot_count)
        return jnp.pad(marker_sds, (0, state.fixed.size), constant_values=FIXED_SD)

    def _build_submodel(
        self,
        data: CaseControl,
        tuning: PairedTuningParameters,
        working_set: WorkingSet,
        state: PairedState,
    ) -> tuple[Submodel, SubmodelState]:
        indices, column_sds = working_set.member_indices, self._get_column_sds(state)
        markers = data.get_columns(working_set.clusters)
        markers *= column_sds[: len(markers), None]
        outside_levels = jnp.where(working_set.is_outside, state.levels, 0)
        submodel = Submodel(
            data=data,
            prior=self.prior,
            columns=jnp.concatenate([markers, FIXED_SD * data.fixed]),
            offset=self._sum_outside(data, working_set, state),
            outside_counts=jnp.sum(get_inclusion_mask(outside_levels, 2), axis=0),
            log_odds=working_set.log_odds,
            removal_weights=tuning.removal_weights[working_set.clusters],
        )
        levels = jnp.where(indices >= 0, state.levels[indices], 0)
        coef = jnp.append(jnp.where(indices[:, None] >= 0, state.coef[indices], 0), state.fixed)
        coef /= column_sds
        # The predictor is recomputed, so that rounding errors do not accumulate.
        return submodel, SubmodelState(levels, coef, submodel.offset + coef @ submodel.columns)

    def _sum_outside(self, data: CaseControl, working_set: WorkingSet, state: PairedState) -> Array:
        """Sum the predictor of the few members that are not in the working set."""
        if self.is_accelerator:
            coef = jnp.where(working_set.is_outside[:, None], state.coef, 0)
            dense_coef = jnp.zeros(data.markers.shape[:2], coef.dtype).at[state.members].add(coef)
            return jnp.tensordot(dense_coef, data.markers)
        order = jnp.cumsum(working_set.is_outside)

        def add_member(rank: Array, total: Array) -> Array:
            index = jnp.sum(order <= rank)
            terms = state.coef[index][:, None] * data.markers[state.members[index]]
            return total + jnp.sum(terms, axis=0)

        return jax.lax.fori_loop(0, order[-1], add_member, jnp.zeros_like(data.signs))

    def _compute_step_sizes(
        self, tuning: PairedTuningParameters, working_set: WorkingSet, state: PairedState
    ) -> Float[Array, " columns"]:
        """Estimate each coefficient's conditional SD, in units of its prior SD.

        Larger coefficients leave fewer rows near the boundary, so the information falls as the
        prior SD grows. A trajectory conditions on that SD, so it needs no correction for this.
        """
        information = jnp.append(
            tuning.marker_information[working_set.clusters], tuning.fixed_information
        )
        precisions = 1 + information / state.prior_sd[0] * self._get_column_sds(state) ** 2
        return jnp.exp(tuning.log_step) * jax.lax.rsqrt(precisions)

    def _merge_submodel(
        self,
        problem: Problem,
        working_set: WorkingSet,
        state: PairedState,
        inner: SubmodelState,
        collapsed_probabilities: ByLevel,
    ) -> tuple[PairedState, Float[Array, "clusters width"]]:
        """Return the whole model's state, and the probabilities of each cluster's levels."""
        width, dtype = self.prior.scales.size, state.coef.dtype
        # In float32 a huge prior SD beside duplicate columns can make the elimination overflow.
        # The state is then unchanged, and its levels have probability 1.
        is_finite = jnp.isfinite(jnp.sum(inner.predictor))
        members = jnp.append(state.members, working_set.clusters)
        levels = jnp.append(
            jnp.where(working_set.is_outside | ~is_finite, state.levels, 0),
            jnp.where(is_finite, inner.levels, 0),
        )
        is_at_level = levels[: -len(collapsed_probabilities), None] == 1 + jnp.arange(width)
        probabilities = jnp.concatenate(
            [is_at_level.astype(dtype), jnp.where(is_finite, collapsed_probabilities, 0)]
        )
        if width == 2:
            absent = jnp.where(problem.has_secondary[members], 0, probabilities[:, 1])
            probabilities += absent[:, None] * jnp.array([1, -1], dtype)

        marker_coef, fixed = jnp.split(
            inner.coef * self._get_column_sds(state), [inner.levels.size * width]
        )
        coef = jnp.concatenate([state.coef, marker_coef.reshape(-1, width)])
        indices = jnp.where(levels > 0, jnp.cumsum(levels > 0) - 1, self.prior.max_size)
        # The source of each entry of the packed model. Padding is out of range, so it reads 0.
        sources = jnp.full_like(state.levels, levels.size)
        sources = sources.at[indices].set(jnp.arange(levels.size, dtype=jnp.int32), mode="drop")
        pack = partial(jnp.take, indices=sources, axis=0, fill_value=0)
        updated = PairedState(
            members=pack(members),
            levels=pack(levels),
            coef=pack(coef),
            fixed=jnp.where(is_finite, fixed, state.fixed),
            predictor=jnp.where(is_finite, inner.predictor, state.predictor),
            prior_sd=state.prior_sd,
        )
        return updated, jnp.zeros_like(problem.marker_units).at[members].add(probabilities)


def _split_noise(values: Array, shapes: _Noise) -> _Noise:
    parts = jnp.split(values, np.cumsum([math.prod(x) for x in shapes[:-1]]))
    return _Noise(*map(jnp.reshape, parts, shapes))
