"""The sampler of the mixed model for binary and count responses.

An iteration is one Hamiltonian trajectory in all effects and variances, given the markers' prior
variances, and then moves of those. Warm-up fits the Gaussian approximation that both use.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsel_kernels.glmm.hamiltonian import MAX_DURATION, run_trajectory
from jaxsel_kernels.glmm.marker_moves import MarkerMoves, MarkerState
from jaxsel_kernels.glmm.markers import MarkerApproximation
from jaxsel_kernels.glmm.model import GLMM, Position, Rows
from jaxsel_kernels.glmm.null_fit import fit_null_predictor
from jaxsel_kernels.glmm.position_map import PositionMap, PositionMoments
from jaxsel_kernels.glmm.transport import Evaluation, Noise, Transport
from jaxsel_kernels.lmm.sampler import summarize_subject_effects
from jaxsel_kernels.metropolis import StudentTProposal, fit_reference
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.sampler import AbstractSampler

WARMUP_WINDOWS = (10, 15, 25, 50, 75, 125)
# Until this window the approximation changes so much that a chain restarts from its mean.
FIRST_STABLE_WINDOW = 3
TARGET_ACCEPTANCE = 0.8
# The rates at which the log step size adapts, before that window and from it on.
FAST_ADAPTATION, SLOW_ADAPTATION = 1.0, 0.2
# A trajectory of a fixed number of steps is too short below this duration.
MIN_STATIC_DURATION = 1.0

Problem = tuple[GLMM, AbstractShrinkagePrior]


class GLMMState(NamedTuple):
    """One chain. The markers' evaluation is that under the tuning of ``window``."""

    markers: MarkerState
    position: Position
    noise: Noise
    log_step: Float[Array, ""]
    window: Int[Array, ""]


class GLMMInfo(NamedTuple):
    """The natural parameters of the likelihood's Gaussian approximation at the new state."""

    weights: Rows
    weighted_values: Rows


class GLMMStatistics(NamedTuple):
    """What warm-up averages. ``global_moments`` are the first two of the log global variance."""

    info: GLMMInfo
    marker_coef: Float[Array, " markers"]
    moments: PositionMoments
    global_moments: Float[Array, "2"]
    log_step: Float[Array, ""]


class GLMMTuning(NamedTuple):
    """What a fit's chains share in one window.

    ``position_map`` also shifts the covariates' noise, since with rare events the intercept falls
    as the variances rise.
    """

    transport: Transport
    markers: MarkerApproximation | None
    global_reference: StudentTProposal
    position_map: PositionMap
    log_step: Float[Array, ""]
    window: Int[Array, ""]


class GLMMSampler(AbstractSampler):
    """Samples a ``Problem``. With a ``step_count``, an iteration has no dynamic loop.

    A draw is ordered like that of ``LongitudinalSampler``, with any dispersion in place of τ².
    ``has_fallback`` tells that a sampler with more steps can replace this one.
    """

    effect_count: int = eqx.field(static=True)
    step_count: int | None = eqx.field(static=True, default=None)
    has_fallback: bool = eqx.field(static=True, default=False)

    @property
    def windows(self) -> tuple[int, ...]:
        return WARMUP_WINDOWS

    @property
    def undiagnosed_count(self) -> int:
        return self.effect_count

    def init(self, key: PRNGKeyArray, problem: Problem) -> tuple[GLMMState, GLMMInfo]:
        model, prior = problem
        layout, dtype = model.covariance.layout, model.response.dtype
        position = jax.random.uniform(key, (model.dimension,), dtype, -2, 1)
        headroom = jnp.minimum(model.covariance.compute_upper_bounds() - 1.5, 0)
        mean = model.likelihood.compute_mean(fit_null_predictor(model))
        noise = Noise.create_zeros(model)
        # A count says much about its own predictor, and a class says little.
        start = model.response + jnp.minimum(mean, 0.5) if model.likelihood.is_count else mean
        start = jnp.clip(start, 1e-3, model.likelihood.response_range[1] - 1e-3)
        predictor = layout.mask * model.likelihood.apply_link(start)
        state = GLMMState(
            markers=MarkerState(
                coef=jnp.zeros(model.marker_count, dtype),
                scales=prior.init(model.marker_count, layout.n_subjects, dtype),
                evaluation=Evaluation(jnp.zeros((), dtype), 0 * predictor, predictor, noise.terms),
            ),
            position=position + jnp.pad(headroom, (0, position.size - headroom.size)),
            noise=noise,
            log_step=jnp.asarray(-1, dtype),
            window=jnp.zeros((), jnp.int32),
        )
        return state, _approximate_likelihood(model, state)

    def extract_statistics(self, state: GLMMState, info: GLMMInfo) -> GLMMStatistics:
        moments = PositionMoments.compute(state.position, state.noise.terms[0])
        log_global = state.markers.scales.log_global
        global_moments = jnp.stack([log_global, log_global**2])
        return GLMMStatistics(info, state.markers.coef, moments, global_moments, state.log_step)

    def tune(self, problem: Problem, statistics: GLMMStatistics, window: Array) -> GLMMTuning:
        model, prior = problem
        position, centre = statistics.moments.powers[0], statistics.marker_coef
        # With these averages, the approximation has the posterior's mean.
        transport = Transport.build(model, model.build_working_response(*statistics.info), position)
        markers = None
        if model.marker_count:
            markers = MarkerApproximation.build(model, transport, position, centre, prior.is_sparse)
        # Until the chains are stationary, the reference is widened.
        mean, square = statistics.global_moments
        square += jnp.where(window <= FIRST_STABLE_WINDOW, 0.5, 0.0)
        # The first windows are too short for moments, and take about the variance that the subjects
        # leave in a log variance.
        weight = jnp.clip((window + 1 - FIRST_STABLE_WINDOW) / 3, 0, 0.95).astype(mean.dtype)
        default_variance = 4 / (1 + model.covariance.layout.n_subjects)
        return GLMMTuning(
            transport=transport,
            markers=markers,
            global_reference=fit_reference(mean[None], square[None, None]),
            position_map=PositionMap.fit(statistics.moments, weight, default_variance),
            log_step=statistics.log_step,
            window=jnp.asarray(window, jnp.int32),
        )

    def is_warmup_successful(self, statistics: GLMMStatistics) -> Bool[Array, ""]:
        if not (self.has_fallback and self.step_count):
            return jnp.array(True)
        return self.step_count * jnp.exp(statistics.log_step) >= MIN_STATIC_DURATION

    def step(
        self, key: PRNGKeyArray, problem: Problem, tuning: GLMMTuning, state: GLMMState
    ) -> tuple[GLMMState, GLMMInfo]:
        model, prior = problem
        trajectory_key, marker_key = jax.random.split(key)
        is_early = tuning.window < FIRST_STABLE_WINDOW
        is_restart = is_early & (state.window != tuning.window)
        state = state._replace(
            noise=jax.tree.map(lambda x: jnp.where(is_restart, 0, x), state.noise),
            log_step=jnp.where(tuning.window < len(self.windows), state.log_step, tuning.log_step),
            window=tuning.window,
        )
        state, acceptance = self._run_trajectory(trajectory_key, model, tuning, state)
        rate = jnp.where(is_early, FAST_ADAPTATION, SLOW_ADAPTATION).astype(acceptance.dtype)
        log_step = state.log_step + rate * (acceptance - TARGET_ACCEPTANCE)
        state = state._replace(log_step=jnp.minimum(log_step, jnp.log(MAX_DURATION / 2)))
        if tuning.markers is not None:
            moves = MarkerMoves(
                model,
                prior,
                tuning.transport,
                tuning.markers,
                tuning.global_reference,
                state.position,
                state.noise,
            )
            state = state._replace(markers=moves.run(marker_key, state.markers))
        return state, model.call_fused(lambda: _approximate_likelihood(model, state))

    def _run_trajectory(
        self, key: PRNGKeyArray, model: GLMM, tuning: GLMMTuning, state: GLMMState
    ) -> tuple[GLMMState, Array]:
        """Return the new state and the acceptance probability."""
        variance, dimension = state.markers.scales.variance, model.dimension
        precision = 1 / variance + model.slab_precisions
        approximation = tuning.markers
        precondition = approximation.build_preconditioner(variance) if approximation else None
        start, unravel = ravel_pytree(state.noise)
        size, position_map = dimension + start.size, tuning.position_map
        coordinates = position_map.to_coordinates(state.position)

        def compute_log_density(point: Array) -> tuple[Array, tuple]:
            position_change, noise_change, marker_change = jnp.split(point, [dimension, size])
            position, log_jacobian = position_map.to_position(
                coordinates + position_map.root @ position_change
            )
            regression = position_map.regression @ position_change
            noise = unravel(start + noise_change)
            noise = noise._replace(terms=(noise.terms[0] + regression, *noise.terms[1:]))
            coef, marker_predictor = state.markers.coef, jnp.zeros_like(model.offset)
            if approximation is not None and precondition is not None:
                coef += precondition(marker_change)
                marker_predictor = approximation.compute_predictor(model, coef)
            evaluation = tuning.transport.evaluate(model, position, marker_predictor, noise)
            log_density = evaluation.log_density + log_jacobian - jnp.sum(precision * coef**2) / 2
            return log_density, (coef, evaluation, position, noise)

        step_size, point_size = jnp.exp(state.log_step), size + model.marker_count
        (coef, evaluation, position, noise), acceptance = model.call_fused(
            lambda: run_trajectory(key, compute_log_density, point_size, step_size, self.step_count)
        )
        markers = state.markers._replace(coef=coef, evaluation=evaluation)
        return state._replace(markers=markers, position=position, noise=noise), acceptance

    def extract_draw(self, problem: Problem, state: GLMMState) -> Float[Array, " quantities"]:
        model, prior = problem
        covariance, spec = model.covariance, model.covariance.spec
        ratios = covariance.compute_ratios(state.position[: covariance.dimension])
        variances = [*summarize_subject_effects(covariance, ratios), *[ratios.sets] * spec.matched]
        variances.append(model.get_term_variances(state.position)[1:])
        variances += [ratios.process] * (spec.process is not None)
        variances += [jnp.exp(state.position[-1:])] * model.likelihood.has_dispersion
        fixed, *terms = state.markers.evaluation.term_coef
        coef = jnp.concatenate([model.fixed_sds * fixed, *terms, state.markers.coef])
        fixed, effects, markers = jnp.split(
            model.scaling.to_user_units(coef), [fixed.size, fixed.size + self.effect_count]
        )
        parameters = [*variances, ratios.parameters, *prior.report(state.markers.scales)]
        return jnp.hstack([fixed, markers, *parameters, effects])


def _approximate_likelihood(model: GLMM, state: GLMMState) -> GLMMInfo:
    likelihood, predictor = model.get_likelihood(state.position), state.markers.evaluation.predictor
    scores, weights = likelihood.compute_score_and_curvature(model.response, predictor)
    return GLMMInfo(weights, scores + weights * predictor)
