"""Distributions of a response given its linear predictor."""

import abc
import math
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsel_kernels.cpu import compute_log1p
from jaxsel_kernels.log_sum import Terms, sum_term_differences, sum_terms
from jaxsel_kernels.polya_gamma import sample_polya_gamma
from jaxsel_kernels.random import sample_gamma


class AbstractLikelihood(eqx.Module):
    """A mean as a function of the linear predictor. The defaults assume the canonical link."""

    name: eqx.AbstractClassVar[str]
    # Whether the link is the identity, so that weights do not depend on the predictor.
    is_linear: ClassVar[bool] = False
    # The largest change in a row's predictor that one Fisher scoring step may make.
    max_predictor_change: ClassVar[float] = 2.0
    # The smallest and the largest response. The mean reaches them only at an infinite predictor.
    response_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    # Whether the response is one of two classes, coded as 0 and 1.
    is_binary: ClassVar[bool] = False
    # Whether the response is a nonnegative integer, whose mean an offset multiplies.
    is_count: ClassVar[bool] = False

    @abc.abstractmethod
    def apply_link(self, mean: Array) -> Array:
        """Return the linear predictor at which the response has this ``mean``."""

    @abc.abstractmethod
    def compute_mean(self, predictor: Array) -> Array:
        """Return the mean of the response."""

    @abc.abstractmethod
    def compute_standard_deviation(self, predictor: Array) -> Array:
        """Return the standard deviation of the response, at dispersion 1."""

    def compute_residual(self, response: Array, predictor: Array) -> Array:
        """Return ``response`` minus its mean."""
        return response - self.compute_mean(predictor)

    def compute_score(self, response: Array, predictor: Array) -> Array:
        """Return the log density's derivative by ``predictor``."""
        return self.compute_residual(response, predictor)

    def compute_information(self, predictor: Array) -> Array:
        """Return the variance of the score, which is the weight in Fisher scoring."""
        return self.compute_standard_deviation(predictor) ** 2


class AbstractDiscreteLikelihood(AbstractLikelihood):
    """A likelihood without a noise variance, which is log-concave in the predictor."""

    has_dispersion: ClassVar[bool] = False

    def replace_dispersion(self, dispersion: ArrayLike) -> Self:
        """Return the likelihood with this ``dispersion``, or itself if it has none."""
        return self

    @abc.abstractmethod
    def compute_log_kernel(self, response: Array, predictor: Array) -> Array:
        """Return the terms of each row's log probability that depend on ``predictor``."""

    def compute_log_constant(self, response: Array) -> Array:
        """Return the other terms."""
        return jnp.zeros_like(response)

    def compute_log_density(self, response: Array, predictor: Array) -> Array:
        """Return the log probability of each row's ``response``."""
        return self.compute_log_kernel(response, predictor) + self.compute_log_constant(response)

    def compute_score_and_curvature(self, response: Array, predictor: Array) -> tuple[Array, Array]:
        """Return the log density's first derivative by ``predictor``, and minus its second."""
        tangent = -jnp.ones_like(predictor)
        return jax.jvp(lambda x: self.compute_score(response, x), (predictor,), (tangent,))


class LogDensityTerms(NamedTuple):
    """A Gaussian model's log density with the noise variance τ² integrated out under p ∝ 1/τ².

    It is ``log_prior - (sum(log_dets) + degrees_of_freedom * log(sum(squares))) / 2``.
    """

    log_prior: Float[Array, ""]
    log_dets: Terms
    squares: Terms


class Gaussian(AbstractLikelihood):
    """A continuous response, with the identity link and the noise variance τ²."""

    name: ClassVar[str] = "gaussian"
    is_linear: ClassVar[bool] = True
    max_predictor_change: ClassVar[float] = math.inf

    def apply_link(self, mean: Array) -> Array:
        return mean

    def compute_mean(self, predictor: Array) -> Array:
        return predictor

    def compute_standard_deviation(self, predictor: Array) -> Array:
        return jnp.ones_like(predictor)

    def compute_marginal_log_ratio(
        self, new: LogDensityTerms, old: LogDensityTerms, degrees_of_freedom: Array
    ) -> Float[Array, ""]:
        """Return the log density of ``new`` minus that of ``old``, with τ² integrated out."""
        relative_change = sum_term_differences(new.squares, old.squares) / sum_terms(old.squares)
        log_det_change = sum_term_differences(new.log_dets, old.log_dets)
        deviance_change = log_det_change + degrees_of_freedom * jnp.log1p(relative_change)
        return new.log_prior - old.log_prior - deviance_change / 2

    def sample_noise_variance(
        self, key: PRNGKeyArray, terms: LogDensityTerms, degrees_of_freedom: Array
    ) -> Float[Array, ""]:
        """Draw τ² from its inverse gamma conditional, given the parameters behind ``terms``."""
        return 1 / sample_gamma(key, degrees_of_freedom / 2, sum_terms(terms.squares) / 2)


class WorkingResponse(NamedTuple):
    """Given ``weights``, the likelihood is that of ``values ~ Normal(predictor, 1 / weights)``."""

    values: Float[Array, " rows"]
    weights: Float[Array, " rows"]


class Binomial(AbstractDiscreteLikelihood):
    """A response of 0 or 1, with the logit link."""

    name: ClassVar[str] = "binomial"
    response_range: ClassVar[tuple[float, float]] = (0, 1)
    is_binary: ClassVar[bool] = True

    def apply_link(self, mean: Array) -> Array:
        return jnp.log(mean / (1 - mean))

    def compute_mean(self, predictor: Array) -> Array:
        return jax.nn.sigmoid(predictor)

    def compute_standard_deviation(self, predictor: Array) -> Array:
        return 0.5 / jnp.cosh(jnp.clip(predictor, -60, 60) / 2)

    def compute_residual(self, response: Array, predictor: Array) -> Array:
        # 1 - sigmoid(predictor) would cancel where the classes are nearly separable.
        signs = 2 * response - 1
        return signs * jax.nn.sigmoid(-signs * predictor)

    def compute_log_kernel(self, response: Array, predictor: Array) -> Array:
        margin = (2 * response - 1) * predictor
        return jnp.minimum(margin, 0) - compute_log1p(jnp.exp(-jnp.abs(margin)))

    def sample_working_response(
        self, key: PRNGKeyArray, response: Array, predictor: Array, *, is_static: bool = False
    ) -> WorkingResponse:
        """Draw Pólya-Gamma weights given ``predictor`` (Polson, Scott and Windle, 2013)."""
        weights = sample_polya_gamma(key, predictor, is_static=is_static)
        return WorkingResponse(values=(response - 0.5) / weights, weights=weights)


class AbstractCountLikelihood(AbstractDiscreteLikelihood):
    """A count, with the log link."""

    response_range: ClassVar[tuple[float, float]] = (0, math.inf)
    is_count: ClassVar[bool] = True

    def apply_link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def compute_mean(self, predictor: Array) -> Array:
        return jnp.exp(predictor)


class Poisson(AbstractCountLikelihood):
    """A count whose variance is its mean."""

    name: ClassVar[str] = "poisson"

    def compute_standard_deviation(self, predictor: Array) -> Array:
        return jnp.exp(jnp.maximum(predictor, -60) / 2)

    def compute_log_kernel(self, response: Array, predictor: Array) -> Array:
        return response * predictor - jnp.exp(predictor)

    def compute_log_constant(self, response: Array) -> Array:
        return -gammaln(response + 1)


class NegativeBinomial(AbstractCountLikelihood):
    """A count with the variance ``mean + dispersion * mean**2``. Its link is not canonical.

    ``dispersion`` is positive, and is 1 / theta in MASS and glmmTMB.
    """

    name: ClassVar[str] = "negative_binomial"
    has_dispersion: ClassVar[bool] = True
    dispersion: Float[ArrayLike, "..."] = 1.0

    def replace_dispersion(self, dispersion: ArrayLike) -> Self:
        return type(self)(dispersion)

    def compute_standard_deviation(self, predictor: Array) -> Array:
        mean = jnp.exp(jnp.maximum(predictor, -60))
        return jnp.sqrt(mean * (1 + self.dispersion * mean))

    def compute_score(self, response: Array, predictor: Array) -> Array:
        mean = jnp.exp(predictor)
        return (response - mean) / (1 + self.dispersion * mean)

    def compute_information(self, predictor: Array) -> Array:
        return 1 / (jnp.exp(-predictor) + self.dispersion)

    def compute_log_kernel(self, response: Array, predictor: Array) -> Array:
        log_inflation = compute_log1p(self.dispersion * jnp.exp(predictor))
        return response * predictor - (response + 1 / self.dispersion) * log_inflation

    def compute_log_constant(self, response: Array) -> Array:
        size = 1 / jnp.asarray(self.dispersion)
        rising_factorial = gammaln(response + size) - gammaln(size)
        return rising_factorial - response * jnp.log(size) - gammaln(response + 1)


LIKELIHOODS: dict[str, type[AbstractLikelihood]] = {
    likelihood.name: likelihood for likelihood in (Gaussian, Binomial, Poisson, NegativeBinomial)
}


def list_discrete_families() -> list[str]:
    """Return the registered families that a mixed model accepts besides the Gaussian."""
    return [name for name, x in LIKELIHOODS.items() if issubclass(x, AbstractDiscreteLikelihood)]
