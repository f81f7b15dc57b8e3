"""Priors under which most variances equal a spike that is negligible beside the noise."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from jaxsel_kernels.priors.base import (
    AbstractSparsePrior,
    Scalar,
    Scales,
    Vector,
    compute_half_cauchy_density,
    get_expected_signals,
    sample_variances_on_grid,
)
from jaxsel_kernels.random import sample_gamma, sample_noise

SPIKE = 1e-8
N_WALK_STEPS = 2


class AbstractSpikePrior(AbstractSparsePrior):
    """``local`` is the whole variance, and exactly ``SPIKE`` for a marker that is out."""

    def compute_inclusion_weight(self, variance: Array, information: Array) -> Array:
        return (variance > SPIKE).astype(variance.dtype)


class SpikeAndSlab(AbstractSpikePrior):
    """Each marker is in with probability π, with the variance v (George and McCulloch, 1993).

    ``π ~ Beta(1, b)`` has the mean ``expected_signals / markers``, by default min(5, markers / 2)
    of them, and ``1 / v ~ Gamma(r, delta)``.
    """

    name: ClassVar[str] = "spike_and_slab"
    reported: ClassVar[tuple[str, ...]] = ("included_share", "slab_scale")
    expected_signals: float | None = None
    r: float = 1.0
    delta: float = 0.25

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        extra = jnp.array(
            [1 / (1 + self._compute_prior_odds(n_markers)), self.delta / self.r], dtype
        )
        return Scales(jnp.full(n_markers, SPIKE, dtype), jnp.zeros((), dtype), extra)

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        included = scales.local > SPIKE
        size, squares = jnp.sum(included, dtype=coef.dtype), jnp.sum(coef**2, where=included)
        shapes = [
            1 + size,
            self._compute_prior_odds(coef.size) + coef.size - size,
            self.r + size / 2,
        ]
        included_mass, excluded_mass, precision = sample_gamma(
            key, jnp.array(shapes), jnp.ones(3, coef.dtype)
        )
        slab = jnp.maximum((self.delta + squares / 2) / precision, 2 * SPIKE)
        extra = jnp.stack([included_mass / (included_mass + excluded_mass), slab])
        return scales._replace(local=jnp.where(included, slab, SPIKE), extra=extra)

    def propose_local(self, scales: Scales, signal: Array, side: Array, quantile: Array) -> Array:
        return jnp.where(side < 0.5, scales.extra[1], SPIKE)

    def compute_log_local_weight(self, scales: Scales, signal: Array, local: Array) -> Array:
        return jnp.log(jnp.where(local > SPIKE, scales.extra[0], 1 - scales.extra[0]))

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return scales.extra[0], jnp.sqrt(scales.extra[1])

    def sample_local_variances(
        self, key: PRNGKeyArray, reported: Array, coef: Vector, n_subjects: int
    ) -> Vector:
        log_odds = jax.random.logistic(key, coef.shape, coef.dtype)
        included = log_odds < self.compute_log_odds(coef, reported[0], reported[1])
        return jnp.where(included, reported[1] ** 2, SPIKE)

    @staticmethod
    def compute_log_odds(coef: Any, fraction: Any, slab_scale: Any) -> Any:
        """Return the log odds that a marker is in, given its coefficient in noise SDs."""
        xp = fraction.__array_namespace__()
        prior = xp.log(fraction / (1 - fraction) * SPIKE**0.5 / slab_scale)
        return prior + coef**2 / 2 * (1 / SPIKE - 1 / slab_scale**2)

    def _compute_prior_odds(self, n_markers: int) -> Array:
        return jnp.maximum(
            n_markers / get_expected_signals(self.expected_signals, n_markers) - 1, 1
        )


class NormalGamma(AbstractSpikePrior):
    """Griffin and Brown (2010): ``variance[j] ~ Gamma(shape, 1/g)``, ``1/g ~ Gamma(r, delta)``.

    Shape 1 is the lasso. By default it is ``expected_signals / (4 * markers)``, which puts about
    ``expected_signals`` variances above g / 100. The rest would underflow, so ``SPIKE`` is a lower
    bound.
    """

    name: ClassVar[str] = "normal_gamma"
    reported: ClassVar[tuple[str, ...]] = ("slab_scale",)
    expected_signals: float | None = None
    shape: float | None = None
    r: float = 1.0
    delta: float = 1.0

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        slab = jnp.asarray(self.delta / self.r, dtype)
        # The prior's expected fraction of markers starts above the spike.
        is_above_spike = jnp.arange(n_markers) < n_markers * (
            1 - SPIKE ** self._get_shape(n_markers)
        )
        return Scales(jnp.where(is_above_spike, 1 / n_markers, SPIKE).astype(dtype), 0 * slab, slab)

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        walk_key, slab_key = jax.random.split(key)
        local, shape, size = scales.local, self._get_shape(coef.size), (N_WALK_STEPS, coef.size)

        def compute_log_density(local: Vector) -> Vector:
            return (shape - 0.5) * jnp.log(local) - local / scales.extra - coef**2 / (2 * local)

        for normal, uniform in zip(
            *sample_noise(walk_key, coef.dtype, normal=size, uniform=size), strict=True
        ):
            proposal = local * jnp.exp(2 * normal)
            accept = jnp.log(uniform) < compute_log_density(proposal) - compute_log_density(local)
            local = jnp.where(accept & (jnp.minimum(local, proposal) > SPIKE), proposal, local)
        total = self.delta + jnp.sum(local, where=local > SPIKE)
        slab = 1 / sample_gamma(slab_key, self.r + shape * coef.size, total)
        return scales._replace(local=local, extra=slab)

    def propose_local(self, scales: Scales, signal: Array, side: Array, quantile: Array) -> Array:
        small = SPIKE * (scales.extra / SPIKE) ** quantile
        large = signal * jnp.tan(jnp.pi / 2 * quantile) ** 2
        return jnp.select([side < 0.5, side < 0.7], [SPIKE, small], large)

    def compute_log_local_weight(self, scales: Scales, signal: Array, local: Array) -> Array:
        small = (local < scales.extra) / jnp.log(scales.extra / SPIKE)
        proposal = 0.2 * small + 0.3 * compute_half_cauchy_density(local / signal) / jnp.pi
        slab = self._compute_log_density(local, scales.extra, scales.local.size) - jnp.log(proposal)
        return jnp.select([local > SPIKE, local == SPIKE], [slab, math.log(2)], -jnp.inf)

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (jnp.sqrt(scales.extra),)

    def sample_local_variances(
        self, key: PRNGKeyArray, reported: Array, coef: Vector, n_subjects: int
    ) -> Vector:
        (grid_key, spike_key), slab = jax.random.split(key), reported[0] ** 2

        def compute_density(local: Array) -> Array:
            return jnp.exp(self._compute_log_density(local, slab, coef.size))

        local, mass = sample_variances_on_grid(
            grid_key, coef, compute_density, jnp.array(SPIKE), slab
        )
        spike = jnp.exp(-(coef**2) / (2 * SPIKE)) / SPIKE**0.5
        uniform = jax.random.uniform(spike_key, coef.shape, coef.dtype)
        return jnp.where(uniform * (mass + spike) < spike, SPIKE, local)

    def _get_shape(self, n_markers: int) -> float:
        default = get_expected_signals(self.expected_signals, n_markers) / (4 * n_markers)
        return default if self.shape is None else self.shape

    def _compute_log_density(self, local: Array, slab: Array, n_markers: int) -> Array:
        """Log density of the log of a variance above the spike, over the spike's probability."""
        shape = self._get_shape(n_markers)
        return jnp.log(shape) + shape * jnp.log(local / SPIKE) - local / slab
