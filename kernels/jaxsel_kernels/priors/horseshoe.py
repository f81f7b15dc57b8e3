"""The horseshoe, which is the default prior."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxsel_kernels.cpu import compute_log1p
from jaxsel_kernels.priors.base import (
    AbstractGlobalPrior,
    AbstractSparsePrior,
    Scalar,
    Scales,
    Vector,
    compute_half_cauchy_density,
    get_expected_signals,
    sample_variances_on_grid,
)
from jaxsel_kernels.random import sample_noise

if TYPE_CHECKING:
    from jaxsel_kernels.lmm.moves import Moves
    from jaxsel_kernels.lmm.state import LMMState


class Horseshoe(AbstractSparsePrior, AbstractGlobalPrior):
    """Half-Cauchy local and global scales (Carvalho, Polson and Scott, 2010).

    The global half-Cauchy has scale ``expected_signals / (markers * √subjects)`` (Piironen
    and Vehtari, 2017). By default min(5, markers / 2) signals are expected. At unit scale,
    thousands of markers would absorb the noise.
    """

    name: ClassVar[str] = "horseshoe"
    reported: ClassVar[tuple[str, ...]] = ("global_scale",)
    expected_signals: float | None = None

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        signals = get_expected_signals(self.expected_signals, n_markers)
        log_centre = 2 * jnp.log(jnp.asarray(signals / (n_markers * n_subjects**0.5), dtype))
        return Scales(jnp.ones(n_markers, dtype), log_centre, extra=log_centre)

    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        # Makalic and Schmidt (2016): given an auxiliary variable, precisions are exponential.
        _, uniform = sample_noise(key, coef.dtype, uniform=(2, coef.size))
        first, second = -jnp.log(uniform)
        auxiliary = first / (1 + 1 / scales.local)
        local = (auxiliary + coef**2 * jnp.exp(-scales.log_global) / 2) / second
        return scales._replace(local=local)

    def switch_markers(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        if moves.is_collapsed:
            return super().switch_markers(key, moves, state)
        # Where the data identify every marker, `update` mixes without the stratified move.
        return moves.update_pairs(jax.random.split(key)[0], self, state)

    def move_global_scale(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        return moves.update_global_scale(key, self, state)

    def compute_log_global_density(self, scales: Scales) -> Scalar:
        return jnp.log(compute_half_cauchy_density(jnp.exp(scales.log_global - scales.extra)))

    def shift_global_position(
        self, scales: Scales, position: Array, is_strong: Bool[Array, " p"]
    ) -> tuple[Scales, Scalar]:
        shift = position[0] - scales.log_global
        local = jnp.where(is_strong, scales.local * jnp.exp(-shift), scales.local)
        scales, density = self.apply_global_position(scales._replace(local=local), position)
        return scales, density - jnp.sum(shift / 2 + compute_log1p(local), where=is_strong)

    def propose_local(self, scales: Scales, signal: Array, side: Array, quantile: Array) -> Array:
        return jnp.where(side < 0.5, signal, 1) * jnp.tan(jnp.pi / 2 * quantile) ** 2

    def compute_log_local_weight(self, scales: Scales, signal: Array, local: Array) -> Array:
        return -jnp.log1p(
            compute_half_cauchy_density(local / signal) / compute_half_cauchy_density(local)
        )

    def compute_inclusion_weight(self, variance: Array, information: Array) -> Array:
        return variance * information / (1 + variance * information)

    def sample_local_variances(
        self, key: PRNGKeyArray, reported: Array, coef: Vector, n_subjects: int
    ) -> Vector:
        global_variance = reported[0] ** 2
        return sample_variances_on_grid(
            key,
            coef,
            lambda variance: compute_half_cauchy_density(variance / global_variance),
            0 * global_variance,
            global_variance,
        )[0]

    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        return (jnp.exp(scales.log_global / 2),)
