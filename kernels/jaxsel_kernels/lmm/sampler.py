"""The sampler of the longitudinal model: a coefficient sampler, then the prior's moves."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsel_kernels.lmm.coefficient_samplers.base import AbstractCoefficientSampler
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import Surrogate
from jaxsel_kernels.lmm.covariance import Covariance, CovarianceSpec, VarianceRatios
from jaxsel_kernels.lmm.effect_moves import update_effect_ratios
from jaxsel_kernels.lmm.model import Coefficients, Model
from jaxsel_kernels.lmm.moves import Moves
from jaxsel_kernels.lmm.pair_moves import Candidates, find_candidates
from jaxsel_kernels.lmm.state import LMMInfo, LMMState
from jaxsel_kernels.metropolis import StudentTProposal, adapt_step_size, fit_reference
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.sampler import AbstractSampler

SLOPE_PREFIX, CORRELATION_PREFIX = "omega2_slope[", "correlation["
MIN_COEF_ACCEPTANCE = 0.4
# Random keys for each round of a prior's moves.
KEYS_PER_ROUND = 4
# Random slopes add two dimensions or more to the position, so its reference takes longer to fit.
SLOPE_WARMUP_WINDOWS = (25, 50, 75, 150)


class PositionStatistics(NamedTuple):
    """A position, its outer product and its step size, from which its proposal is tuned."""

    position: Float[Array, " d"]
    outer: Float[Array, "d d"]
    log_step: Float[Array, ""]


class Proposal(NamedTuple):
    """The tuned proposal for a position."""

    reference: StudentTProposal
    # Stored draws use the average, since one chain may end warm-up far out in a tail.
    log_step: Float[Array, ""]


class LMMWarmupStatistics(NamedTuple):
    """The quantities that warm-up averages over iterations and chains."""

    position: PositionStatistics
    effect_position: PositionStatistics | None
    coef: Coefficients
    coef_acceptance: Float[Array, ""]


class LMMTuningParameters(NamedTuple):
    """The parameters that all chains of a fit share in one window, or while sampling."""

    proposal: Proposal
    effect_proposal: Proposal | None
    coefficient_sampler: Surrogate | None
    candidates: Candidates | None
    is_adapting: Bool[Array, ""]

    def update_step(self, proposal: Proposal, log_step: Array, acceptance: Array) -> Array:
        """Return a chain's next log step size for ``proposal``."""
        return jnp.where(self.is_adapting, adapt_step_size(log_step, acceptance), proposal.log_step)


class LongitudinalSampler(AbstractSampler):
    """Samples a ``Model`` under a shrinkage prior.

    A draw holds the coefficients of the intercept, covariates and markers; the variances and
    correlations that the model has, in the order of ``extract_draw``; the process's parameters; the
    prior's; and the ``effect_count`` effects of the trend and groups. All are in the user's units.
    """

    prior: AbstractShrinkagePrior
    coefficient_sampler: AbstractCoefficientSampler
    effect_count: int = eqx.field(static=True, default=0)
    has_slopes: bool = eqx.field(static=True, default=False)

    @property
    def windows(self) -> tuple[int, ...]:
        return max(self.prior.warmup_windows, SLOPE_WARMUP_WINDOWS * self.has_slopes, key=sum)

    @property
    def undiagnosed_count(self) -> int:
        return self.effect_count

    @property
    def prefers_vmap(self) -> bool:
        return self.coefficient_sampler.prefers_vmap

    def unpack_problem(self, problem: Any) -> tuple[Model, AbstractShrinkagePrior]:
        """Return the model and the prior of one fit."""
        return problem, self.prior

    def init(self, key: PRNGKeyArray, problem: Any) -> tuple[LMMState, LMMInfo]:
        model, prior = self.unpack_problem(problem)
        covariance, dtype = model.covariance, model.response.dtype
        centre = jnp.minimum(covariance.compute_upper_bounds() - 2.5, 0)
        one, term_count = jnp.ones((), dtype), len(model.term_sizes)
        offsets = jax.random.uniform(key, (centre.size + term_count,), dtype, -2, 2)
        state = LMMState(
            coef=jnp.zeros_like(model.scaling.means),
            residual=model.response,
            position=centre + offsets[: centre.size],
            noise_var=one,
            scales=prior.init(model.n_markers, covariance.layout.n_subjects, dtype),
            log_step=0 * one,
        )
        if term_count:
            state = state._replace(effect_position=offsets[centre.size :], effect_log_step=0 * one)
        return state, LMMInfo(position_acceptance=one, coef_acceptance=one)

    def extract_statistics(self, state: LMMState, info: LMMInfo) -> LMMWarmupStatistics:
        def summarize_position(position: Any, log_step: Any) -> Any:
            if position is None:
                return None
            return PositionStatistics(position, jnp.outer(position, position), log_step)

        position = self.coefficient_sampler.get_position(self.prior, state)
        return LMMWarmupStatistics(
            position=summarize_position(position, state.log_step),
            effect_position=summarize_position(state.effect_position, state.effect_log_step),
            coef=state.coef,
            coef_acceptance=info.coef_acceptance,
        )

    def tune(
        self, problem: Any, statistics: LMMWarmupStatistics, window: Int[Array, ""]
    ) -> LMMTuningParameters:
        model, prior = self.unpack_problem(problem)
        # Until the last window the chains may not be stationary, so widen the reference.
        extra_variance = jnp.where(
            window == 0, 4.0, jnp.where(window < len(self.windows) - 1, 0.25, 0.0)
        )

        def fit_proposal(means: PositionStatistics) -> Proposal:
            identity = jnp.eye(means.position.size, dtype=means.position.dtype)
            reference = fit_reference(means.position, means.outer + extra_variance * identity)
            return Proposal(reference, means.log_step)

        position, coef = statistics.position.position[: model.covariance.dimension], statistics.coef
        return LMMTuningParameters(
            proposal=fit_proposal(statistics.position),
            effect_proposal=statistics.effect_position and fit_proposal(statistics.effect_position),
            coefficient_sampler=self.coefficient_sampler.tune(
                model, position, coef, is_final=window >= len(self.windows) - 1
            ),
            candidates=find_candidates(model, position, coef) if prior.is_sparse else None,
            is_adapting=window < len(self.windows),
        )

    def is_warmup_successful(self, statistics: LMMWarmupStatistics) -> Bool[Array, ""]:
        return statistics.coef_acceptance >= MIN_COEF_ACCEPTANCE

    def step(
        self, key: PRNGKeyArray, problem: Any, tuning: LMMTuningParameters, state: LMMState
    ) -> tuple[LMMState, LMMInfo]:
        model, prior = self.unpack_problem(problem)
        keys = jax.random.split(key, (1 + prior.round_count, KEYS_PER_ROUND))
        updated, info = self.coefficient_sampler.update(
            keys[0, 0],
            model,
            prior,
            tuning.proposal.reference,
            tuning.coefficient_sampler,
            self._update_effect_ratios(keys[0, 2], model, tuning, state),
        )
        # A local variance far out in its tail can make a factorization fail, mainly in float32.
        # That depends only on what the coefficient sampler conditions on, so keeping the state is
        # exact.
        is_finite = jnp.isfinite(updated.noise_var + jnp.sum(updated.coef))
        state = jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), updated, state)
        log_step = tuning.update_step(tuning.proposal, state.log_step, info.position_acceptance)
        state = state._replace(log_step=log_step)

        def build_moves(state: LMMState) -> Moves:
            return Moves(
                model,
                state.position,
                tuning.candidates,
                tuning.coefficient_sampler,
                self.coefficient_sampler.is_collapsed,
            )

        def run_round(state: LMMState, keys: PRNGKeyArray) -> tuple[LMMState, None]:
            return prior.run_move_round(keys, build_moves(state), state), None

        state = prior.run_initial_moves(keys[0, 1], build_moves(state), state)
        return jax.lax.scan(run_round, state, keys[1:])[0], info

    def _update_effect_ratios(
        self, key: PRNGKeyArray, model: Model, tuning: LMMTuningParameters, state: LMMState
    ) -> LMMState:
        proposal, surrogate = tuning.effect_proposal, tuning.coefficient_sampler
        if proposal is None or state.effect_log_step is None:
            return state
        statistics = self.coefficient_sampler.compute_effect_statistics(model, surrogate, state)
        updated, acceptance = update_effect_ratios(
            key, model, statistics, proposal.reference, surrogate, state
        )
        log_step = tuning.update_step(proposal, state.effect_log_step, acceptance)
        return updated._replace(effect_log_step=log_step)

    def extract_draw(self, problem: Any, state: LMMState) -> Float[Array, " quantities"]:
        model, prior = self.unpack_problem(problem)
        spec, ratios = model.covariance.spec, model.covariance.compute_ratios(state.position)
        noise_var = state.noise_var * model.scaling.response_scale**2
        subject_ratios, correlations = summarize_subject_effects(model.covariance, ratios)
        variances = [subject_ratios * noise_var, correlations]
        variances += [ratios.sets * noise_var] * spec.matched
        if state.effect_position is not None:
            variances.append(jnp.exp(state.effect_position) * noise_var)
        variances += [ratios.process * noise_var] * (spec.process is not None)
        parameters = [*variances, noise_var, ratios.parameters, *prior.report(state.scales)]
        fixed, effects, markers = jnp.split(
            model.scaling.to_user_units(state.coef), [model.n_fixed, model.first_marker]
        )
        return jnp.hstack([fixed, markers, *parameters, effects])


def summarize_subject_effects(
    covariance: Covariance, ratios: VarianceRatios
) -> tuple[Array, Array]:
    """Return the variance ratios of a subject's intercept and slopes, and their correlations."""
    first = int(not covariance.spec.random_intercept)
    if covariance.slope_design is None or ratios.slope_factor is None:
        return ratios.intercept[None][first:], ratios.parameters[:0]
    factor = covariance.slope_design.to_user_units(ratios.slope_factor)
    matrix = (factor.T @ factor).at[0, 0].add(ratios.intercept)[first:, first:]
    variances, (rows, columns) = jnp.diag(matrix), np.triu_indices(len(matrix), 1)
    scales = jax.lax.rsqrt(variances)
    return variances, matrix[rows, columns] * scales[rows] * scales[columns]


def get_quantity_names(
    spec: CovarianceSpec,
    prior: AbstractShrinkagePrior,
    slopes: Sequence[str] = (),
    shared_variances: Sequence[str] = (),
) -> list[str]:
    """Return the names of the quantities in a draw that follow the coefficients.

    ``shared_variances`` names those of the matched sets, the trend and the groups, in that order.
    """
    names = ["omega2"] * spec.random_intercept + [f"{SLOPE_PREFIX}{name}]" for name in slopes]
    pairs = itertools.combinations(["Intercept"] * spec.random_intercept + list(slopes), 2)
    names += [f"{CORRELATION_PREFIX}{first}, {second}]" for first, second in pairs]
    names += shared_variances or ["omega2_set"] * spec.matched
    if spec.process is None:
        return [*names, "tau2", *prior.reported]
    return [*names, "sigma2", "tau2", *spec.process.parameter_names, *prior.reported]


class PerFitPriorSampler(LongitudinalSampler):
    """For a batch whose priors differ in their settings. A problem is a model and its prior."""

    def __init__(self, base_sampler: LongitudinalSampler) -> None:
        self.prior, self.coefficient_sampler = base_sampler.prior, base_sampler.coefficient_sampler
        self.effect_count, self.has_slopes = base_sampler.effect_count, base_sampler.has_slopes

    def unpack_problem(self, problem: Any) -> tuple[Model, AbstractShrinkagePrior]:
        return problem
