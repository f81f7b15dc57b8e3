"""Gaussian processes for how a subject drifts over time. Times count from the origin.

The built-in covariances also take NumPy arrays, and then stay in NumPy.
"""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

Parameters = Float[Array, " n_parameters"]


class AbstractProcess(eqx.Module):
    """A covariance function, which the model multiplies by the variance σ²."""

    name: eqx.AbstractClassVar[str]
    parameter_names: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        """Covariance between the process at times ``s`` and ``t``, broadcast elementwise."""

    def parameters(self, standard_normal: Parameters, typical_lag: Float[Array, ""]) -> Parameters:
        """Define the parameters' prior, as a function of standard normal variables.

        ``typical_lag`` is the median gap between a subject's consecutive visits, with which
        a prior can be made free of the unit of time.
        """
        return standard_normal


class AbstractMarkovProcess(AbstractProcess):
    """A stationary Markov process of unit variance, whose likelihood a filter gives."""


class AbstractSmoothProcess(AbstractProcess):
    """A process that has a rate of change at every instant."""

    @abc.abstractmethod
    def rate_covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        """Covariance between the rate at time ``s`` and the process at time ``t``."""

    @abc.abstractmethod
    def rate_variance(self, s: Array, parameters: Parameters) -> Array:
        """Variance of the rate at time ``s``."""


class IntegratedBrownian(AbstractSmoothProcess):
    """The integral of a Brownian motion: each subject's rate of change is a random walk."""

    name: ClassVar[str] = "integrated_brownian"

    def covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        xp = (s - t).__array_namespace__()
        early, late = xp.minimum(s, t), xp.maximum(s, t)
        return early**2 / 2 * (late - early / 3)

    def rate_covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        # The integral of min(s, u) over u up to t. It is t² / 2 only where s ≥ t.
        early = jnp.minimum(s, t)
        return early * (t - early / 2)

    def rate_variance(self, s: Array, parameters: Parameters) -> Array:
        return s


class Brownian(AbstractProcess):
    """Brownian motion: each subject's level is a random walk."""

    name: ClassVar[str] = "brownian"

    def covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        return (s - t).__array_namespace__().minimum(s, t)


class Exponential(AbstractMarkovProcess):
    """Correlation ``exp(-lag / range)``; the range is log-normal around the typical lag."""

    name: ClassVar[str] = "exponential"
    parameter_names: ClassVar[tuple[str, ...]] = ("range",)
    log_sd: float = 1.5

    def covariance(self, s: Array, t: Array, parameters: Parameters) -> Array:
        scaled_lag = abs(s - t) / parameters[0]
        return scaled_lag.__array_namespace__().exp(-scaled_lag)

    def parameters(self, standard_normal: Parameters, typical_lag: Float[Array, ""]) -> Parameters:
        return typical_lag * jnp.exp(self.log_sd * standard_normal)


PROCESSES: dict[str, type[AbstractProcess]] = {
    process.name: process for process in (IntegratedBrownian, Brownian, Exponential)
}
