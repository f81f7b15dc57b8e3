"""The interface of a shrinkage prior: its updates, and the moves that it adds to a sampler."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

if TYPE_CHECKING:
    from jaxsel_kernels.lmm.moves import Moves
    from jaxsel_kernels.lmm.state import LMMState

N_RESTORING_UPDATES = 10
N_GRID_POINTS = 32

Scalar = Float[Array, ""]
Vector = Float[Array, " p"]


class Scales(NamedTuple):
    """A prior's latent state.

    Samplers may change ``log_global`` with the other two fields held fixed, so ``extra``
    must be expressed relative to it.
    """

    local: Vector
    log_global: Scalar
    extra: Array

    @property
    def variance(self) -> Vector:
        """Prior variance of each coefficient, in units of the noise variance."""
        return self.local * jnp.exp(self.log_global)


class AbstractShrinkagePrior(eqx.Module):
    """A prior on the markers' coefficients. Hyperparameters are leaves, so they can be swept."""

    name: eqx.AbstractClassVar[str]
    reported: eqx.AbstractClassVar[tuple[str, ...]]
    warmup_windows: ClassVar[tuple[int, ...]] = (20, 30, 50)
    # How many times per iteration `run_move_round` runs.
    round_count: ClassVar[int] = 1
    # Whether warm-up must rank the markers, for moves that switch them.
    is_sparse: ClassVar[bool] = False

    def init(self, n_markers: int, n_subjects: int, dtype: DTypeLike) -> Scales:
        """Return the initial scales."""
        return Scales(
            jnp.ones(n_markers, dtype),
            jnp.asarray(-math.log(n_markers), dtype),
            jnp.ones((), dtype),
        )

    @abc.abstractmethod
    def update(self, key: PRNGKeyArray, scales: Scales, coef: Vector) -> Scales:
        """Update the scales given the coefficients, in units of the noise SD."""

    @abc.abstractmethod
    def report(self, scales: Scales) -> tuple[Scalar, ...]:
        """Return the hyperparameters named in ``reported``, which must converge too."""

    def run_initial_moves(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        """Run the moves that follow the coefficients' update once per iteration."""
        return state

    def run_move_round(self, keys: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        """Run one round of moves, which must include ``update``, with a vector of four ``keys``."""
        return moves.update_scales(keys[0], self, state)

    def get_global_position(self, scales: Scales) -> Float[Array, " k"]:
        """Return the parameters that a sampler may update with the coefficients integrated out."""
        return scales.local[:0]

    def apply_global_position(self, scales: Scales, position: Array) -> tuple[Scales, Scalar]:
        """Return ``scales`` with those parameters set to ``position``, and their log density."""
        return scales, jnp.zeros_like(scales.log_global)

    def shift_global_position(
        self, scales: Scales, position: Array, is_strong: Bool[Array, " p"]
    ) -> tuple[Scales, Scalar]:
        """Like ``apply_global_position``, but strong markers may keep their variances.

        The density then includes that of their log local variances.
        """
        return self.apply_global_position(scales, position)

    def for_markers(self, names: Sequence[str]) -> Self:
        """Return the prior for these markers, in the sampler's order. Runs on the host."""
        return self

    def sample_local_variances(
        self, key: PRNGKeyArray, reported: Array, coef: Vector, n_subjects: int
    ) -> Vector:
        """Draw the variances, which are not stored, given a stored draw.

        This default suits a prior whose ``update`` mixes within a few steps.
        """

        def update(index: Array, scales: Scales) -> Scales:
            return self.update(jax.random.fold_in(key, index), scales, coef)

        start = self.init(coef.size, n_subjects, coef.dtype)
        return jax.lax.fori_loop(0, N_RESTORING_UPDATES, update, start).variance


class AbstractGlobalPrior(AbstractShrinkagePrior):
    """A prior with a global scale, which the collapsed sampler updates marginally."""

    @abc.abstractmethod
    def compute_log_global_density(self, scales: Scales) -> Scalar:
        """Log prior density of ``log_global`` given the other fields, up to a constant."""

    def get_global_position(self, scales: Scales) -> Float[Array, " k"]:
        return scales.log_global[None]

    def apply_global_position(self, scales: Scales, position: Array) -> tuple[Scales, Scalar]:
        scales = scales._replace(log_global=position[0])
        return scales, self.compute_log_global_density(scales)


class AbstractSparsePrior(AbstractShrinkagePrior):
    """A prior under which a marker is nearly in or out, so that it needs moves that switch it.

    ``signal`` is a local variance at which the likelihood dominates the marker's prior.
    """

    warmup_windows: ClassVar[tuple[int, ...]] = (25, 50, 75, 150)
    # The scales mix more slowly than anything else.
    round_count: ClassVar[int] = 3
    is_sparse: ClassVar[bool] = True

    def run_initial_moves(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        if moves.is_collapsed or moves.model.n_markers == 1:
            return state
        return self.switch_markers(key, moves, state)

    def run_move_round(self, keys: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        if moves.is_collapsed and moves.model.n_markers > 1:
            state = self.switch_markers(keys[0], moves, state)
        state = self.move_global_scale(keys[1], moves, moves.update_scales(keys[2], self, state))
        return moves.update_intercept_ratio(keys[3], state)

    def switch_markers(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        """Let markers enter, leave or swap. The model has at least two."""
        pair_key, strata_key = jax.random.split(key)
        return moves.update_strata(strata_key, self, moves.update_pairs(pair_key, self, state))

    def move_global_scale(self, key: PRNGKeyArray, moves: "Moves", state: "LMMState") -> "LMMState":
        """Update the global scale jointly with the coefficients, if the prior has such a move."""
        return state

    @abc.abstractmethod
    def propose_local(self, scales: Scales, signal: Array, side: Array, quantile: Array) -> Array:
        """Turn two uniform variables into a local variance, about as often in as out."""

    @abc.abstractmethod
    def compute_log_local_weight(self, scales: Scales, signal: Array, local: Array) -> Array:
        """Log of the prior's density over the proposal's, up to a constant."""

    @abc.abstractmethod
    def compute_inclusion_weight(self, variance: Array, information: Array) -> Array:
        """Return an inclusion weight from 0 to 1, given the precision of the estimate."""


def get_expected_signals(expected_signals: float | None, n_markers: int) -> float:
    """Return the number of real effects that a sparse prior expects."""
    return min(5, n_markers / 2) if expected_signals is None else expected_signals


def compute_half_cauchy_density(square: Array) -> Array:
    """Density of log(x²) for a standard half-Cauchy x, at x² = ``square``, times 2π."""
    return jnp.sqrt(square) / (1 + square)


def sample_variances_on_grid(
    key: PRNGKeyArray,
    coef: Vector,
    density: Callable[[Array], Array],
    min_variance: Array,
    typical_variance: Array,
) -> tuple[Vector, Vector]:
    """Draw each variance given its coefficient; also return the coefficient's density times √2π.

    ``density`` is the log variance's prior density. It must vanish well above ``typical_variance``.
    """
    squares = coef**2 + jnp.finfo(coef.dtype).tiny ** 0.5
    low, high = (
        jnp.log(jnp.maximum(squares / 20, min_variance)),
        jnp.log(jnp.maximum(squares, typical_variance)) + 7,
    )
    cell_width = (high - low) / N_GRID_POINTS
    grid = jnp.exp(low + cell_width * (jnp.arange(N_GRID_POINTS, dtype=coef.dtype)[:, None] + 0.5))
    masses = cell_width * density(grid) * jax.lax.rsqrt(grid) * jnp.exp(-squares / (2 * grid))
    cumulative = jnp.tri(N_GRID_POINTS, dtype=coef.dtype) @ masses
    uniforms = jax.random.uniform(key, (2, coef.size), coef.dtype)
    cell = jnp.sum(cumulative < uniforms[0] * cumulative[-1], axis=0)
    return jnp.exp(low + cell_width * (cell + uniforms[1])), cumulative[-1]
