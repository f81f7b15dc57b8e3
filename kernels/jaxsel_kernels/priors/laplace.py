"""The priors of Gecili et al., and the group lasso. They shrink all markers alike."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxsel_kernels.priors.base import (
    AbstractGlobalPrior,
    AbstractShrinkagePrior,
    Scalar,
    Scales,
    Vector,
)
from jaxsel_kernels.random import sample_gamma, sample_inverse_gaussian, sample_noise


def _sample_laplace_rate(
    key: PRNGKeyArray, current: Scalar, coef: Vector, r: float, delta: float
) -> Scalar:
    """Update λ, where λ² ~ Gamma(r, delta), with the local variances integrated out.

    The conditional is Gamma-shaped times exp(-delta λ²). Linearizing that factor at the
    mode gives a proposal that is accepted over 70% of the time, whatever the data.
    """
    proposal_key, accept_key = jax.random.split(key)
    shape, total = 2 * r + coef.size, jnp.sum(jnp.abs(coef))
    mode = 2 * shape / (total + jnp.sqrt(total**2 + 8 * delta * shape))
    proposal = sample_gamma(proposal_key, shape, total + 2 * delta * mode)
    log_ratio = delta * ((current - mode) ** 2 - (proposal - mode) ** 2)
    accept = jnp.log(sample_noise(accept_key, coef.dtype, uniform=())[1]) < log_ratio
    return jnp.where(accept, proposal, current)


def _sample_laplace_precision(key: PRNGKeyArray, rate: Array, coef: Vector) -> Vector:
    """Draw 1 / (λ a_j)², where a_j² ~ Exponential(λ² / 2) is the variance of coef[j]."""
    magnitude = jnp.maximum(jnp.abs(rate * coef), jnp.finfo(coef.dtype).eps)
    return sample_inverse_gaussian(key, 1 / magnitude, 1.0)


def _compute_log_gamma_density(log_value: Scalar, r: float, delta: float) -> Scalar:
    """Log density of the log of a Gamma(r, delta) variable, up to a constant."""
    return r * log_value - delta * jnp.exp(log_value)


class Lasso(AbstractGlobalPrior):
    """Laplace prior (Park and Casella, 2008).

    ``variance[j] ~ Exponential(λ² / 2)`` and ``λ² ~ Gamma(r, delta)``, with delta a rate.
    """

    name: ClassVar[str] = "lasso"
    reported: ClassVar[tuple[str, ...]] = ("lambda",)
    r: float = 1.0
    delta: float = 1.0

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        rate_key, local_key = jax.random.split(key)
        rate = self.report(scales)[0]
        rate = _sample_laplace_rate(rate_key, rate, coef, self.r, self.delta)
        local = 1 / _sample_laplace_precision(local_key, rate, coef)
        return scales._replace(local=local, log_global=-2 * jnp.log(rate))

    def compute_log_global_density(self, scales: Scales) -> Scalar:
        return _compute_log_gamma_density(-scales.log_global, self.r, self.delta)

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (jnp.exp(-scales.log_global / 2),)


class AdaptiveLasso(AbstractShrinkagePrior):
    """The lasso with one rate per marker: ``λ_j² ~ Gamma(r, delta)``."""

    name: ClassVar[str] = "adaptive_lasso"
    reported: ClassVar[tuple[str, ...]] = ("lambda_mean",)
    r: float = 1.0
    delta: float = 1.0

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        return Scales(jnp.ones(n_markers, dtype), jnp.zeros((), dtype), jnp.ones((), dtype))

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        rate_key, local_key = jax.random.split(key)
        rate_squared = sample_gamma(
            rate_key, self.r + 1, self.delta + scales.local / 2, attempt_count=4
        )
        rate = jnp.sqrt(rate_squared)
        local = 1 / (rate_squared * _sample_laplace_precision(local_key, rate, coef))
        return scales._replace(local=local, extra=jnp.mean(rate))

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (scales.extra,)


class Ridge(AbstractGlobalPrior):
    """Normal prior: ``variance[j] = 1 / λ`` and ``λ ~ Gamma(r, delta)``."""

    name: ClassVar[str] = "ridge"
    reported: ClassVar[tuple[str, ...]] = ("lambda",)
    r: float = 1.0
    delta: float = 1.0

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        precision = sample_gamma(key, self.r + coef.size / 2, self.delta + coef @ coef / 2)
        return scales._replace(log_global=-jnp.log(precision))

    def compute_log_global_density(self, scales: Scales) -> Scalar:
        return _compute_log_gamma_density(-scales.log_global, self.r, self.delta)

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (jnp.exp(-scales.log_global),)


class ElasticNet(AbstractGlobalPrior):
    """The lasso's and the ridge's densities multiplied together.

    With b = coef / noise SD, the density is ``∏ λ₁ exp(-λ₁|b_j|) √λ₂ exp(-λ₂ b_j² / 2)``
    times ``λ₁² ~ Gamma(r, delta)`` and ``λ₂ ~ Gamma(r2, delta2)``. The second pair defaults
    to the first. The product is not renormalized in λ₁ and λ₂, as in Gecili et al.
    """

    name: ClassVar[str] = "elastic_net"
    reported: ClassVar[tuple[str, ...]] = ("lambda1", "lambda2")
    r: float = 1.0
    delta: float = 1.0
    r2: float | None = None
    delta2: float | None = None

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        rate_key, ridge_key, local_key = jax.random.split(key, 3)
        r2, delta2 = self._get_ridge_hyperparameters()
        rate = self.report(scales)[0]
        rate = _sample_laplace_rate(rate_key, rate, coef, self.r, self.delta)
        ratio = sample_gamma(ridge_key, r2 + coef.size / 2, delta2 + coef @ coef / 2) / rate**2
        local = 1 / (_sample_laplace_precision(local_key, rate, coef) + ratio)
        return Scales(local, -2 * jnp.log(rate), extra=ratio)

    def compute_log_global_density(self, scales: Scales) -> Scalar:
        r2, delta2 = self._get_ridge_hyperparameters()
        log_lambda2 = jnp.log(scales.extra) - scales.log_global
        # Each marker's factor √λ₂ remains when its normal density is normalized.
        ridge = _compute_log_gamma_density(log_lambda2, r2 + scales.local.size / 2, delta2)
        return _compute_log_gamma_density(-scales.log_global, self.r, self.delta) + ridge

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        rate_squared = jnp.exp(-scales.log_global)
        return jnp.sqrt(rate_squared), scales.extra * rate_squared

    def _get_ridge_hyperparameters(self) -> tuple[float, float]:
        return (
            self.r if self.r2 is None else self.r2,
            self.delta if self.delta2 is None else self.delta2,
        )


class GroupLasso(AbstractGlobalPrior):
    """The density ``λᵖ exp(-λ Σ √m |b_g|)`` over groups g of m markers (Kyung et al., 2010).

    ``λ² ~ Gamma(r, delta)``. Groups may overlap, and a marker in none forms a singleton group.
    """

    name: ClassVar[str] = "group_lasso"
    reported: ClassVar[tuple[str, ...]] = ("lambda",)
    groups: Any = eqx.field(static=True, default=None)
    r: float = 1.0
    delta: float = 1.0
    # Set by `for_markers`: the marker and the group of each membership, and the groups' sizes.
    _incidence: Any = None

    def for_markers(self, names: Sequence[str]) -> Self:
        indices = {name: index for index, name in enumerate(names)}
        groups = [[indices[x] for x in members if x in indices] for members in self.groups]
        ungrouped = set(indices.values()).difference(*groups)
        groups = [*filter(None, groups), *([index] for index in sorted(ungrouped))]
        sizes = np.array(list(map(len, groups)))
        incidence = np.concatenate(groups), np.repeat(np.arange(sizes.size), sizes), sizes
        return type(self)(groups=None, r=self.r, delta=self.delta, _incidence=incidence)

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        rate_key, local_key = jax.random.split(key)
        marker, group, sizes = self._incidence
        norms = jnp.sqrt(sizes * jax.ops.segment_sum(coef[marker] ** 2, group, sizes.size))
        rate = self.report(scales)[0]
        rate = _sample_laplace_rate(
            rate_key, rate, norms, self.r + (coef.size - sizes.size) / 2, self.delta
        )
        precision = sizes * _sample_laplace_precision(local_key, rate, norms)
        local = 1 / jax.ops.segment_sum(precision[group], marker, coef.size)
        return scales._replace(local=local, log_global=-2 * jnp.log(rate))

    def compute_log_global_density(self, scales: Scales) -> Scalar:
        return _compute_log_gamma_density(-scales.log_global, self.r, self.delta)

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (jnp.exp(-scales.log_global / 2),)
