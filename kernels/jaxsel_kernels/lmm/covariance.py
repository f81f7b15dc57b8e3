"""The covariance ``V = φ₁J + φ₂R + I`` of a subject's responses, in units of τ², and its prior.

Subjects of one matched set also share φ₀. Random slopes add ``Z FᵀF Zᵀ``, where Z holds a column
of ones and the slopes' covariates.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.lmm import slopes
from jaxsel_kernels.lmm.blocks import AbstractBlocks, BlockFactor, Rows
from jaxsel_kernels.lmm.layout import Layout
from jaxsel_kernels.lmm.random_effects import RandomEffects
from jaxsel_kernels.log_sum import Terms, sum_terms
from jaxsel_kernels.processes import AbstractProcess, Parameters

UNIFORM_BOUND = 100.0

UnconstrainedParameters = Float[Array, " dimension"]


class CovarianceSpec(eqx.Module):
    """Which terms the covariance has, and whether its ratios get the paper's uniform prior."""

    process: AbstractProcess | None
    random_intercept: bool = eqx.field(static=True)
    uniform_prior: bool = eqx.field(static=True)
    matched: bool = eqx.field(static=True, default=False)


class VarianceRatios(NamedTuple):
    """φ₁, φ₂, the process's parameters, φ₀ and F. A term that is off has ratio 0.

    With ``slope_factor`` F, the covariance of a subject's intercept and slopes is FᵀF, plus φ₁ for
    the intercept.
    """

    intercept: Float[Array, ""]
    process: Float[Array, ""]
    parameters: Parameters
    sets: Float[Array, ""] | float = 0.0
    slope_factor: Float[Array, "k q"] | None = None


class SlopeDesign(NamedTuple):
    """The covariates with random slopes, less ``means`` and over ``scales``, then rotated."""

    columns: Float[Array, "q-1 rows"]
    means: Float[Array, " q-1"]
    scales: Float[Array, " q-1"]

    def to_user_units(self, factor: Float[Array, "k q"]) -> Float[Array, "k q"]:
        """Express a factor F for the original covariates, with the intercept at their zero."""
        slope_factor = factor[:, 1:] / self.scales
        return jnp.column_stack([factor[:, 0] - slope_factor @ self.means, slope_factor])

    def from_user_units(self, factor: Float[Array, "k q"]) -> Float[Array, "k q"]:
        """Undo ``to_user_units``."""
        slope_factor = factor[:, 1:]
        intercepts = factor[:, 0] + slope_factor @ self.means
        return jnp.column_stack([intercepts, slope_factor * self.scales])


def compute_ratio_log_prior(log_ratios: Float[Array, " k"]) -> Float[Array, ""]:
    """Return the log density of log φ, for independent ratios with the density 1 / (1 + φ)²."""
    return jnp.sum(log_ratios - 2 * jax.nn.softplus(log_ratios))


class Whitening:
    """Algebra with V⁻¹ at given ratios: the blocks' factor, then the random effects."""

    def __init__(self, layout: Layout, blocks: BlockFactor, effects: RandomEffects) -> None:
        self._layout, self._blocks, self.effects = layout, blocks, effects
        self.log_dets = blocks.log_dets, *effects.log_dets

    @property
    def log_det(self) -> Float[Array, ""]:
        """The log determinant of V, which is the sum of ``log_dets``."""
        return sum_terms(self.log_dets)

    def whiten(self, rows: Rows, across_sets: bool = True) -> Rows:
        """Apply a matrix W with WᵀW = V⁻¹ along the last axis, or only its part within subjects."""
        return self.effects.whiten(self._blocks.whiten(rows), across_sets)

    def compute_squares(self, rows: Rows) -> Terms:
        """Return terms that sum to xᵀV⁻¹x, for each column."""
        rows, correction = self._split_square(rows)
        return self._layout.reduce_tiles(jnp.add, rows**2), -(correction**2)

    def compute_squared_norm(self, rows: Rows) -> Float[Array, "*columns"]:
        """Return xᵀV⁻¹x for each column."""
        return sum_terms(self.compute_squares(rows))

    def compute_gram(self, rows: Float[Array, "k rows"]) -> Float[Array, "k k"]:
        """Return XᵀV⁻¹X."""
        rows, correction = self._split_square(rows)
        return rows @ rows.T - correction @ correction.T

    def solve(self, rows: Rows) -> Rows:
        """Return V⁻¹x for each column."""
        return jax.grad(lambda x: jnp.sum(self.compute_squared_norm(x)) / 2)(rows)

    def compute_subject_log_dets(self) -> Float[Array, " subjects"]:
        """Return the log determinant of each subject's block, without their set's term."""
        effects = sum(terms[: self._layout.n_subjects] for terms in self.effects.log_dets)
        return effects - 2 * self._layout.sum_by_subject(jnp.log(self._blocks.pivots))

    def project(self, rows: Rows) -> tuple[Rows, Array]:
        """Return x whitened by A, which is V without intercepts, and each subject's 1ᵀA⁻¹x."""
        return self.effects.project(self._blocks.whiten(rows))

    def _split_square(self, rows: Rows) -> tuple[Rows, Array]:
        """Return a and b with xᵀV⁻¹x = |a|² - |b|², which saves a pass over the rows."""
        if rows.dtype == jnp.float32:
            # The difference would cancel when φ₁ is large.
            return self.whiten(rows), rows[..., :0]
        rows, scores = self.project(rows)
        return rows, self.effects.compute_correction(scores)


class Covariance(eqx.Module):
    """The covariance of one data set, as a function of an unconstrained position.

    The position holds log φ₁, log φ₀, log(φ₂ × mean diag R) and the process's parameters as
    standard normals, each only if the model has it. With random slopes, their log ratios and the
    coordinates of the correlations follow, and its first element is the intercept's log ratio at
    the covariates' means. None has a unit. ``ones`` and ``slope_design`` are the columns of Z.
    """

    spec: CovarianceSpec
    layout: Layout
    blocks: AbstractBlocks
    ones: Float[Array, " rows"]
    mean_variance: Float[Array, ""]
    typical_lag: Float[Array, ""]
    sets: Int[Array, " subjects"] | None
    slope_design: SlopeDesign | None = None

    @property
    def n_ratios(self) -> int:
        """How many of φ₁, φ₀ and φ₂ are sampled."""
        return self.spec.random_intercept + self.spec.matched + (self.spec.process is not None)

    @property
    def slope_count(self) -> int:
        """Number of random slopes."""
        return 0 if self.slope_design is None else self.slope_design.means.size

    @property
    def dimension(self) -> int:
        """Length of the position."""
        return self._first_slope + self.slope_count + slopes.count_pairs(self._effect_count)

    @property
    def _first_slope(self) -> int:
        process = self.spec.process
        return self.n_ratios + (0 if process is None else len(process.parameter_names))

    @property
    def _effect_count(self) -> int:
        return self.spec.random_intercept + self.slope_count

    def compute_ratios(self, position: UnconstrainedParameters) -> VarianceRatios:
        """Map a position to the model's parameters."""
        zero = jnp.zeros((), position.dtype)
        intercept = jnp.exp(position[0]) if self.spec.random_intercept else zero
        sets = jnp.exp(position[int(self.spec.random_intercept)]) if self.spec.matched else zero
        ratios = VarianceRatios(intercept, zero, position[:0], sets)
        if self.spec.process is not None:
            normals = position[self.n_ratios : self._first_slope]
            ratios = ratios._replace(
                process=jnp.exp(position[self.n_ratios - 1]) / self.mean_variance,
                parameters=self.spec.process.parameters(normals, self.typical_lag),
            )
        if not self.slope_count:
            return ratios
        log_ratios, coordinates = jnp.split(position[self._first_slope :], [self.slope_count])
        if not self.spec.random_intercept:
            factor = slopes.build_covariance_factor(log_ratios, coordinates)
            return ratios._replace(slope_factor=jnp.pad(factor.T, [(0, 0), (1, 0)]))
        # With the intercept last, φ₁ is its variance given the slopes.
        factor = slopes.build_covariance_factor(jnp.append(log_ratios, position[0]), coordinates)
        return ratios._replace(
            intercept=factor[-1, -1] ** 2, slope_factor=jnp.roll(factor.T[:-1], 1, axis=1)
        )

    def scale_intercept_ratio(
        self, position: UnconstrainedParameters, shift: Float[Array, ""]
    ) -> tuple[UnconstrainedParameters, Array | float]:
        """Multiply φ₁ by ``exp(shift)`` with F fixed. Return the position and the log Jacobian."""
        if not self.slope_count:
            return position.at[0].add(shift), 0.0
        rest, last_row = jnp.split(position, [position.size - self.slope_count])
        change, last_row, log_jacobian = slopes.scale_last_pivot(last_row, shift)
        return jnp.concatenate([rest.at[0].add(change), last_row]), log_jacobian

    def compute_upper_bounds(self) -> UnconstrainedParameters:
        """Return the largest position that the prior allows."""
        bounds = jnp.full(self.dimension, jnp.inf, self.ones.dtype)
        if self.spec.uniform_prior:
            bounds = bounds.at[: self.n_ratios].set(jnp.log(UNIFORM_BOUND).astype(bounds.dtype))
            if self.spec.process is not None:
                bounds = bounds.at[self.n_ratios - 1].add(jnp.log(self.mean_variance))
        return bounds

    def compute_log_prior(self, position: UnconstrainedParameters) -> Float[Array, ""]:
        """Return the log prior density of a position, up to a constant."""
        boundaries = self.n_ratios, self._first_slope, self._first_slope + self.slope_count
        log_ratios, normals, slope_log_ratios, coordinates = jnp.split(position, boundaries)
        density = -normals @ normals / 2
        if self.slope_count:
            density += compute_ratio_log_prior(slope_log_ratios)
            density += slopes.compute_correlation_log_prior(coordinates, self._effect_count)
        if not self.spec.uniform_prior:
            return density + compute_ratio_log_prior(log_ratios)
        is_within_bounds = jnp.all(position < self.compute_upper_bounds())
        return jnp.where(is_within_bounds, density + jnp.sum(log_ratios), -jnp.inf)

    def factorize(self, ratios: VarianceRatios) -> Whitening:
        """Factor V at the given ``ratios``."""
        blocks = self.blocks.factorize(
            self.layout, self.spec.process, ratios.process, ratios.parameters
        )
        design = self.ones[None]
        if ratios.slope_factor is not None:
            assert self.slope_design is not None
            columns = self.ones, *self.slope_design.columns
            # Unlike a matrix product, a sum of q terms fuses with the whitening.
            loaded = sum(
                x[:, None] * z for x, z in zip(ratios.slope_factor.T, columns, strict=True)
            )
            design = jnp.vstack([design, loaded])
        effects = RandomEffects.from_design(
            self.layout, blocks.whiten(design), ratios.intercept, self.sets, ratios.sets
        )
        return Whitening(self.layout, blocks, effects)

    def factorize_at(self, position: UnconstrainedParameters) -> Whitening:
        """Factor V at the given position."""
        return self.factorize(self.compute_ratios(position))
