"""One subject's effects given their binary or count responses, by importance sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.glmm.process_factors import factorize_covariance
from jaxsel_kernels.likelihoods import AbstractDiscreteLikelihood, WorkingResponse
from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.lmm.prediction import ConditionalMoments, Measurement, VarianceComponents
from jaxsel_kernels.processes import AbstractProcess

NEWTON_STEPS = 12
# A draw's distribution is a normal around one particle, which has this fraction of the variance.
PARTICLE_VARIANCE_FRACTION = 0.9
DRAWS_PER_BLOCK = 100


class SubjectHistory(NamedTuple):
    """A subject's visits, with zeros on padding.

    ``design`` starts with the columns of the intercept and slopes. ``fitted`` is the predictor
    without the subject's own effects, by draw, and then at the posterior mean.
    """

    is_observed: Bool[Array, " past"]
    times: Float[Array, " past"]
    design: Float[Array, "past columns"]
    response: Float[Array, " past"]
    fitted: Float[Array, "past draws+1"]


class Particles(NamedTuple):
    """Points that stand for a standard normal, their log weights, and a uniform for each draw.

    The coordinates are the process's at each visit, if there is one, then the other effects'.
    Each draw multiplies them by its own ``signs``, so that their errors average out over draws.
    """

    points: Float[Array, "particles latents"]
    log_weights: Float[Array, " particles"]
    uniforms: Float[Array, " draws"]
    signs: Float[Array, "draws latents"]


def condition_on_responses(
    likelihood: AbstractDiscreteLikelihood,
    process: AbstractProcess | None,
    target: Measurement,
    components: VarianceComponents,
    dispersions: Float[Array, " draws"],
    shared_variance: Float[Array, ""],
    history: SubjectHistory,
    particles: Particles,
    new_times: Float[Array, " new"],
    new_design: Float[Array, "new q"],
) -> tuple[ConditionalMoments, Float[Array, " draws"]]:
    """Return the moments of the ``target``'s deviations, and the history's log probability.

    The proposals of all draws come from one Gaussian approximation of the likelihood, in which the
    intercept has ``shared_variance`` added. The Gram matrices and scores are that approximation's.
    """
    is_observed, times, design, response, fitted = history
    effect_count = new_design.shape[1]

    def build_loadings(draw: VarianceComponents) -> tuple[Array, Array, Array]:
        """Return the past's and the target's loadings, and the target's remaining variance."""
        factor = jnp.sqrt(draw.intercept) * jnp.eye(1, effect_count)
        if draw.slope_factor is not None:
            factor = jnp.vstack([factor, draw.slope_factor])
        past, new = design[:, :effect_count] @ factor.T, new_design @ factor.T
        if process is None:
            return past, new, jnp.zeros_like(new_times)
        # Without parameters, one factorization serves every draw.
        parameters = draw.parameters if draw.parameters.size else jnp.zeros(0)
        covariance = process.covariance(times[:, None], times, parameters)
        root = factorize_covariance(covariance * (is_observed[:, None] & is_observed))
        cross = target.covariance(process, times[:, None], new_times, parameters)
        kriging, sd = solve_lower(root, cross * is_observed[:, None]), jnp.sqrt(draw.process)
        remainder = target.variance(process, new_times, parameters) - jnp.sum(kriging**2, axis=0)
        return (
            jnp.hstack([sd * root, past]),
            jnp.hstack([sd * kriging.T, new]),
            draw.process * jnp.maximum(remainder, 0),
        )

    def weigh_particles(
        likelihood: AbstractDiscreteLikelihood, loadings: Array, fixed: Array, latents: Array
    ) -> tuple[Array, Array]:
        predictors = fixed + latents @ loadings.T
        kernels = likelihood.compute_log_kernel(response, predictors)
        log_ratios = jnp.sum(particles.points**2 - latents**2, axis=1) / 2
        return predictors, particles.log_weights + log_ratios + kernels @ is_observed

    typical = jax.tree.map(lambda x: x[0], components)._replace(
        intercept=jnp.median(components.intercept) + shared_variance,
        process=jnp.median(components.process),
    )
    typical_loadings = build_loadings(typical)[0]
    typical_likelihood = likelihood.replace_dispersion(jnp.median(dispersions))

    def linearize(predictors: Float[Array, "points past"], weights: Array) -> WorkingResponse:
        scores, curvatures = typical_likelihood.compute_score_and_curvature(response, predictors)
        curvature = jnp.maximum(weights @ curvatures, 1e-12)
        values = weights @ predictors + weights @ scores / curvature
        return WorkingResponse(values * is_observed, curvature * is_observed)

    def take_newton_step(_: Array, predictor: Array) -> Array:
        working = linearize(predictor[None], jnp.ones(1))
        mean = _solve_latents(typical_loadings, working, fitted[:, -1])[1]
        limit = likelihood.max_predictor_change
        return predictor + jnp.clip(
            fitted[:, -1] + typical_loadings @ mean - predictor, -limit, limit
        )

    start = jnp.log(response + 0.5) if likelihood.is_count else 0 * response
    mode = jax.lax.fori_loop(0, NEWTON_STEPS, take_newton_step, start)
    root, mean = _solve_latents(typical_loadings, linearize(mode[None], jnp.ones(1)), fitted[:, -1])
    predictors, log_weights = weigh_particles(
        typical_likelihood, typical_loadings, fitted[:, -1], mean + particles.points @ root
    )
    # Averaged over the posterior, the approximation has its mean and not its mode.
    working = linearize(predictors, jax.nn.softmax(log_weights))
    fraction = jnp.any(is_observed) * PARTICLE_VARIANCE_FRACTION
    control_variate = working.weights * (fitted[:, :-1].mean(axis=1) - fitted[:, -1])

    def condition_draw(inputs: tuple) -> tuple[ConditionalMoments, Array]:
        draw, dispersion, fixed, uniform, signs = inputs
        loadings, new_loadings, remainder = build_loadings(draw)
        draw_likelihood = likelihood.replace_dispersion(dispersion)
        root, mean = _solve_latents(loadings, working, fixed)
        latents = mean + (signs * particles.points) @ root
        log_weights = weigh_particles(draw_likelihood, loadings, fixed, latents)[1]
        log_density = jax.nn.logsumexp(log_weights) + jnp.sum(jnp.log(jnp.diag(root)))
        log_density += draw_likelihood.compute_log_constant(response) @ is_observed
        weights, values = jax.nn.softmax(log_weights), latents @ new_loadings.T
        average = weights @ values
        variances = weights @ (values - average) ** 2
        variances = jnp.where(fraction > 0, variances, jnp.sum(new_loadings**2, axis=1))
        particle = values[jnp.sum(jnp.cumsum(weights)[:-1] < uniform)]
        weighted = working.weights * design.T
        explained = weighted @ loadings @ root.T
        moments = ConditionalMoments(
            shifts=average + jnp.sqrt(fraction) * (particle - average),
            average=average + new_loadings @ (root @ (control_variate @ loadings) @ root),
            variances=(1 - fraction) * variances + remainder,
            grams=weighted @ design - explained @ explained.T,
            scores=weighted @ (working.values - fixed - loadings @ mean),
        )
        return moments, log_density

    draws = components, dispersions, fitted[:, :-1].T, particles.uniforms, particles.signs
    by_draw, log_densities = jax.lax.map(condition_draw, draws, batch_size=DRAWS_PER_BLOCK)
    return by_draw._replace(
        shifts=by_draw.shifts.T, average=by_draw.average.mean(axis=0), variances=by_draw.variances.T
    ), log_densities


def _solve_latents(
    loadings: Float[Array, "past k"], working: WorkingResponse, fixed: Float[Array, " past"]
) -> tuple[Float[Array, "k k"], Float[Array, " k"]]:
    """Return a triangular R with RᵀR the latents' covariance under ``working``, and their mean."""
    weighted, identity = working.weights * loadings.T, jnp.eye(loadings.shape[1])
    root = solve_lower(cholesky(identity + weighted @ loadings), identity)
    return root, root @ (weighted @ (working.values - fixed)) @ root
