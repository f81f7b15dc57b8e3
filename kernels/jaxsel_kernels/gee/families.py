"""What estimating equations need from a family: weights, residuals, dispersion and deviance."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.likelihoods import (
    AbstractDiscreteLikelihood,
    AbstractLikelihood,
    NegativeBinomial,
)

Rows = Float[Array, " rows"]

# The SD of a normal prior on a log odds or rate ratio per SD of its term, as weak as that of
# Gelman et al. (2008). It keeps a fit finite where the predictors separate the responses.
PRIOR_SD = 2.5
# The negative binomial is then Poisson for practical purposes.
MIN_DISPERSION = 1e-6
DISPERSION_STEPS = 8
# Bounds the deviance of an extrapolated prediction, and the predictor of a saturated model.
MAX_PREDICTOR = 30.0


def compute_pearson_residual(
    family: AbstractLikelihood, response: Rows, predictor: Rows, used: Rows | None = None
) -> tuple[Rows, Rows]:
    """Return the roots of the Fisher weights and the Pearson residuals; 0 where not ``used``."""
    if used is not None:
        # A held-out row's mean may overflow.
        roots, residual = compute_pearson_residual(family, response, predictor * used)
        return roots * used, residual * used
    residual = family.compute_residual(response, predictor)
    roots = jnp.sqrt(family.compute_information(predictor))
    return roots, residual / family.compute_standard_deviation(predictor)


def estimate_dispersion(
    family: AbstractLikelihood, response: Rows, predictor: Rows, used: Rows, term_count: Array | int
) -> AbstractLikelihood:
    """Return the negative binomial whose Pearson statistic equals its degrees of freedom.

    Any other ``family`` is returned as it is.
    """
    if not isinstance(family, NegativeBinomial):
        return family
    mean = jnp.exp(jnp.clip(predictor, -MAX_PREDICTOR, MAX_PREDICTOR))
    squares, df = used * (response - mean) ** 2 / mean, jnp.maximum(used.sum() - term_count, 1)

    def take_newton_step(_: int, dispersion: Array) -> Array:
        # The statistic's reciprocal is concave and nearly linear, so the steps rise to the root.
        inflation = 1 + dispersion * mean
        statistic, slope = jnp.sum(squares / inflation), squares @ (mean / inflation**2)
        return jnp.fmax(dispersion + (statistic / df - 1) * statistic / slope, MIN_DISPERSION)

    start = jnp.asarray(MIN_DISPERSION, mean.dtype)
    return NegativeBinomial(jax.lax.fori_loop(0, DISPERSION_STEPS, take_newton_step, start))


def compute_deviance(family: AbstractLikelihood, response: Rows, predictor: Array) -> Array:
    """Return each row's deviance, which for a Gaussian response is the squared error."""
    if not isinstance(family, AbstractDiscreteLikelihood):
        return compute_pearson_residual(family, response, predictor)[1] ** 2
    saturated, fitted = (
        family.compute_log_kernel(response, jnp.clip(x, -MAX_PREDICTOR, MAX_PREDICTOR))
        for x in (family.apply_link(response), predictor)
    )
    return 2 * (saturated - fitted)


def compute_damping(family: AbstractLikelihood, change: Rows) -> Float[Array, ""]:
    """Return the fraction of a scoring step to take, given its ``change`` of the predictor."""
    return jnp.minimum(family.max_predictor_change / jnp.max(jnp.abs(change)), 1)
