"""Moves of the scales that mix slowly given thousands of small coefficients."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.lmm.covariance import Whitening
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.state import LMMState
from jaxsel_kernels.log_sum import compute_grouped_logs
from jaxsel_kernels.metropolis import sample_scalar_random_walk
from jaxsel_kernels.priors.base import compute_half_cauchy_density
from jaxsel_kernels.priors.horseshoe import Horseshoe
from jaxsel_kernels.random import sample_noise

N_WALK_STEPS = 4


def update_global_scale(
    key: PRNGKeyArray,
    model: Model,
    prior: Horseshoe,
    information: Float[Array, " markers"],
    whitening: Whitening,
    state: LMMState,
) -> LMMState:
    """Update the global scale jointly with the coefficients that the prior dominates.

    Each marker is tied to the scale with probability equal to its shrinkage factor. Tied
    markers keep their local variance and their coefficient is rescaled; the rest keep their
    coefficient and total variance. So only the few large effects limit the step size.
    """
    scales, n_markers = state.scales, model.n_markers
    normals, uniforms = sample_noise(
        key, state.coef.dtype, normal=(N_WALK_STEPS,), uniform=(n_markers + N_WALK_STEPS,)
    )
    signal_to_noise = scales.variance * information
    is_tied = uniforms[:n_markers] * (1 + signal_to_noise) < 1
    tied_coef = jnp.where(jnp.pad(is_tied, (model.first_marker, 0)), state.coef, 0)
    direction = model.compute_predictor_change(tied_coef)
    weighted_direction = whitening.solve(direction) / state.noise_var
    curvature, score = (
        jnp.sum(weighted_direction * direction),
        jnp.sum(weighted_direction * state.residual),
    )
    untied_density = compute_half_cauchy_density(scales.local)

    def compute_log_ratio(shift: Array) -> Array:
        """Return the change in log density from adding ``shift`` to ``log_global``."""
        relative_change, factor = jnp.expm1(shift / 2), jnp.exp(shift)
        shifted = scales._replace(log_global=scales.log_global + shift)
        ratios = jnp.where(
            is_tied,
            (1 + signal_to_noise) / (1 + signal_to_noise * factor),
            compute_half_cauchy_density(scales.local / factor) / untied_density,
        )
        hyperprior = prior.compute_log_global_density(shifted) - prior.compute_log_global_density(
            scales
        )
        return (
            hyperprior
            + jnp.sum(compute_grouped_logs(ratios, 8))
            + relative_change * (score - relative_change * curvature / 2)
        )

    steps = 4 * normals * jax.lax.rsqrt(1 + jnp.sum(~is_tied, dtype=normals.dtype))
    shift = sample_scalar_random_walk(compute_log_ratio, steps, uniforms[n_markers:])
    relative_change = jnp.expm1(shift / 2)
    return state._replace(
        coef=state.coef + relative_change * tied_coef,
        residual=state.residual - relative_change * direction,
        scales=scales._replace(
            local=jnp.where(is_tied, scales.local, scales.local * jnp.exp(-shift)),
            log_global=scales.log_global + shift,
        ),
    )


def update_intercept_ratio(
    key: PRNGKeyArray, model: Model, whitening: Whitening, state: LMMState
) -> LMMState:
    """Update φ₁ given the residual, in O(subjects) per step.

    Subject-level markers compete with the random intercept, so its conditional changes
    whenever one enters or leaves the model.
    """
    normals, uniforms = sample_noise(
        key, state.coef.dtype, normal=(N_WALK_STEPS,), uniform=(N_WALK_STEPS,)
    )
    _, scores = whitening.project(state.residual)
    covariance = model.covariance

    def compute_log_terms(shift: Array) -> tuple[Array, Array]:
        position, log_jacobian = covariance.scale_intercept_ratio(state.position, shift)
        ratio = whitening.effects.ratio * jnp.exp(shift)
        effects = dataclasses.replace(whitening.effects, ratio=ratio)
        explained = effects.compute_correction(scores) ** 2 / state.noise_var
        log_prior = covariance.compute_log_prior(position) + log_jacobian
        return (explained - effects.outer_log_dets) / 2, log_prior

    likelihood, prior = compute_log_terms(jnp.zeros_like(state.noise_var))

    def compute_log_ratio(shift: Array) -> Array:
        new_likelihood, new_prior = compute_log_terms(shift)
        return jnp.sum(new_likelihood - likelihood) + new_prior - prior

    shift = sample_scalar_random_walk(compute_log_ratio, 4 * normals / scores.size**0.5, uniforms)
    return state._replace(position=covariance.scale_intercept_ratio(state.position, shift)[0])
