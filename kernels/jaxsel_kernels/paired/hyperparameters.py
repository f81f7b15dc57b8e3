"""The prior's hyperparameters, and the common scale of the coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.metropolis import sample_scalar_random_walk
from jaxsel_kernels.paired.model import (
    FIXED_SD,
    CaseControl,
    PairedPrior,
    PairedState,
    get_inclusion_mask,
)
from jaxsel_kernels.random import sample_gamma

# Steps in the log of the common factor. The long one is for separable data.
RESCALING_STEPS = (0.15, 0.6, 0.25)
# One per step, and one per shape of two Beta distributions.
UNIFORM_COUNT = len(RESCALING_STEPS) + 4


def update_hyperparameters(
    key: PRNGKeyArray,
    normals: Float[Array, " steps"],
    uniforms: Float[Array, " steps+4"],
    data: CaseControl,
    prior: PairedPrior,
    state: PairedState,
) -> tuple[PairedState, list[Float[Array, ""]]]:
    """Multiply all coefficients by one factor with each ``s`` integrated out, then draw each ``s``.

    Every other move leaves that factor almost fixed, especially if the classes are separable.
    Also draw the prior log odds of each level against the one below.
    """
    dtype = state.coef.dtype
    counts = jnp.sum(get_inclusion_mask(state.levels, prior.scales.size), axis=0, dtype=dtype)
    # The Gamma shape of each `s`, and the coefficients' term in its rate.
    shapes = prior.scale_shape + counts / 2
    rates = jnp.sum((state.coef / prior.scales) ** 2, axis=0) / 2
    dimension = state.fixed.size + jnp.sum(counts)
    fixed_rate = state.fixed @ state.fixed / (2 * FIXED_SD**2)
    current = data.compute_log_densities(state.predictor)

    # Row by row, since in float32 the difference of two totals would be rounding error.
    def compute_log_ratio(log_factor: Array) -> Array:
        relative_change = jnp.expm1(2 * log_factor)
        log_prior = -sum(shapes * jnp.log1p(relative_change * rates / (prior.scale_shape + rates)))
        differences = data.compute_log_densities(jnp.exp(log_factor) * state.predictor) - current
        return (
            jnp.sum(differences) + log_prior - relative_change * fixed_rate + dimension * log_factor
        )

    steps = normals * jnp.array(RESCALING_STEPS, dtype)
    factor = jnp.exp(sample_scalar_random_walk(compute_log_ratio, steps, uniforms[: steps.size]))
    beta_shapes = _compute_beta_shapes(prior, counts, len(data.markers))
    # Gamma(a) is Gamma(a + 1) times U^(1/a), however small a is. One call compiles faster than two.
    all_shapes = jnp.append(beta_shapes + 1, shapes)
    gammas = sample_gamma(key, all_shapes, jnp.ones_like(all_shapes))
    boosted, gammas = jnp.split(gammas, [beta_shapes.size])
    log_gammas = jnp.log(boosted) + jnp.log(uniforms[steps.size :]) / beta_shapes
    precisions = gammas / (prior.scale_shape + factor**2 * rates)
    state = state._replace(
        coef=factor * state.coef,
        fixed=factor * state.fixed,
        predictor=factor * state.predictor,
        prior_sd=prior.scales * jax.lax.rsqrt(precisions),
    )
    return state, _compute_level_log_odds(prior, log_gammas)


def _compute_beta_shapes(prior: PairedPrior, counts: Array, cluster_count: int) -> Array:
    """Return the Beta posteriors of the probabilities of a cluster, and of its secondary.

    A uniform size arises from independent clusters with a uniform inclusion probability.
    """
    size, n_both, dispersion = counts[0], counts[-1], prior.secondary_dispersion
    total = 1 / jnp.where(dispersion > 0, dispersion, 1)
    both, primary_only = prior.secondary_fraction * total, (1 - prior.secondary_fraction) * total
    return jnp.stack(
        [size + 1, cluster_count - size + 1, both + n_both, primary_only + (size - n_both)]
    )


def _compute_level_log_odds(prior: PairedPrior, log_gammas: Array) -> list[Float[Array, ""]]:
    cluster_log_odds = log_gammas[0] - log_gammas[1]
    if prior.scales.size == 1:
        return [cluster_log_odds]
    secondary_log_odds = jnp.where(
        prior.secondary_dispersion > 0,
        log_gammas[2] - log_gammas[3],
        jax.scipy.special.logit(prior.secondary_fraction),
    )
    return [cluster_log_odds - jax.nn.softplus(secondary_log_odds), secondary_log_odds]
