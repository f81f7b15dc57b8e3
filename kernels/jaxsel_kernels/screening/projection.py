"""Generalized least squares with row weights, and random intercepts for several factors.

The factors that are nested with the subjects update the rows' precision level by level. Any other
factor has one column for each level, whose coefficient has a normal prior (Henderson's equations).
P denotes the precision of the residuals: the inverse covariance with the covariates projected out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsel_kernels.linalg import cholesky, factor_gram, solve_lower
from jaxsel_kernels.screening.tests import Scalar

# The prior precision of an unpenalized coefficient. It keeps collinear columns solvable.
FLAT_PRECISION = 1e-10
# A term with a smaller fraction of its sum of squares unexplained is collinear with the covariates.
RANK_TOLERANCE = 1e-11
CONTRAST_RIDGE = 1e-5

Rows = Float[Array, " rows"]


class GroupedColumns(eqx.Module):
    """The response, the design, and each row's level of each factor.

    ``columns`` are the indicators of the crossed factors' levels, and then the covariates with the
    intercept. ``nested`` factors go from the finest to the coarsest, whose largest level has
    at most ``max_cluster_size`` rows that are ``used``. The others are padding, and come last.
    """

    used: Rows
    columns: Float[Array, "rows levels+covariates"]
    response: Rows
    nested: Int[Array, "nested rows"]
    nested_counts: tuple[int, ...] = eqx.field(static=True)
    crossed_counts: tuple[int, ...] = eqx.field(static=True)
    max_cluster_size: int = eqx.field(static=True)

    @property
    def level_factors(self) -> Int[np.ndarray, " levels"]:
        """The index of each crossed level's factor among the crossed factors."""
        return np.repeat(np.arange(len(self.crossed_counts)), np.array(self.crossed_counts, int))

    @property
    def covariate_count(self) -> int:
        """The number of columns that are not levels."""
        return self.columns.shape[1] - sum(self.crossed_counts)

    def sum_by_level(self, factor: int, values: Float[Array, "rows *k"]) -> Array:
        """Sum the rows of each level of the nested factor with the index ``factor``."""
        return jax.ops.segment_sum(values, self.nested[factor], self.nested_counts[factor])

    def sum_by_crossed_factor(self, values: Float[Array, " levels"]) -> Float[Array, " crossed"]:
        """Sum the values of each crossed factor's levels."""
        return values @ np.eye(len(self.crossed_counts))[self.level_factors]


class FactorContrasts(NamedTuple):
    """How a marker varies between the levels of one crossed factor.

    Attributes
    ----------
    levels
        The indices of the factor's ``Residual.effects``.
    share
        The fraction of the marker's information that is between those levels.
    df, expected_squares
        The number of free contrasts among the effects, and their expected sum of squares.
    """

    levels: Int[np.ndarray, " levels"]
    share: Scalar
    df: Scalar
    expected_squares: Scalar


class NestedPrecision(NamedTuple):
    """The inverse covariance of the rows, given the crossed factors' effects.

    Each nested factor subtracts from ``diag(weights)``, within each of its levels, the outer
    product of its ``directions`` times the level's ``shrinkages``. ``log_det`` omits the weights.
    """

    data: GroupedColumns
    weights: Rows
    directions: tuple[Rows, ...] = ()
    shrinkages: tuple[Float[Array, " levels"], ...] = ()
    log_det: Scalar | float = 0.0

    def apply(self, values: Float[Array, "rows *k"]) -> Float[Array, "rows *k"]:
        """Multiply ``values`` by the precision."""
        result = _scale_rows(self.weights, values)
        for factor, direction in enumerate(self.directions):
            sums = self.data.sum_by_level(factor, _scale_rows(direction, values))
            shrunk = _scale_rows(self.shrinkages[factor], sums)
            result -= _scale_rows(direction, shrunk[self.data.nested[factor]])
        return result


def build_precision(
    data: GroupedColumns, weights: Rows, variances: Array, loadings: Rows
) -> NestedPrecision:
    """Add to rows of precision ``weights`` the nested factors' effects, times ``loadings``."""
    precision = NestedPrecision(data, weights)
    for factor in range(len(data.nested)):
        direction = precision.apply(loadings)
        gains = variances[factor] * data.sum_by_level(factor, loadings * direction)
        precision = precision._replace(
            directions=(*precision.directions, direction),
            shrinkages=(*precision.shrinkages, variances[factor] / (1 + gains)),
            log_det=precision.log_det + jnp.sum(jnp.log(1 + gains)),
        )
    return precision


class Residual(NamedTuple):
    """A column minus its fit on the design, and P times that column, which is ``weighted``.

    ``effects`` are the crossed levels' coefficients over their prior standard deviations.
    """

    values: Rows
    weighted: Rows
    effects: Float[Array, " levels"]

    def multiply(self, other: "Residual") -> Scalar:
        """Return the product of two columns under P."""
        return self.weighted @ other.values + self.effects @ other.effects

    def subtract(self, coefficient: Scalar, other: "Residual") -> "Residual":
        """Return the residual of this column minus ``coefficient`` times the other."""
        return jax.tree.map(lambda a, b: a - coefficient * b, self, other)


class Projection(NamedTuple):
    """The regression on ``columns``, whose coefficients have the covariance ``root @ root.T``.

    ``root`` is upper triangular. ``weighted_columns`` and ``gram`` are under ``precision``.
    """

    precision: NestedPrecision
    columns: Float[Array, "rows k"]
    weighted_columns: Float[Array, "rows k"]
    gram: Float[Array, "k k"]
    root: Float[Array, "k k"]
    level_variances: Float[Array, " levels"]

    def compute_coefficients(self, values: Rows) -> Float[Array, " k"]:
        """Return the coefficients of ``values``."""
        return self.root @ (values @ self.weighted_columns @ self.root)

    def residualize(self, values: Rows) -> Residual:
        """Return the residual of ``values``."""
        coefficients = self.compute_coefficients(values)
        residual = values - self.columns @ coefficients
        effects = coefficients[: self.level_variances.size] * jax.lax.rsqrt(self.level_variances)
        return Residual(residual, self.precision.apply(residual), effects)

    def compute_level_basis(self) -> Float[Array, "levels k"]:
        """Return the ``effects`` of the orthonormal columns ``columns @ root``."""
        return _scale_rows(
            jax.lax.rsqrt(self.level_variances), self.root[: self.level_variances.size]
        )

    def compute_contrasts(self, factor: int, marker: Residual) -> FactorContrasts:
        """Decompose ``marker`` by the crossed factor with the index ``factor``."""
        levels = np.flatnonzero(self.precision.data.level_factors == factor)
        explained = self.gram[levels] @ self.root
        # P between the levels' indicators. The intercept makes it singular.
        matrix = self.gram[np.ix_(levels, levels)] - explained @ explained.T
        trace, variance = jnp.trace(matrix), self.level_variances[levels[0]]
        root = cholesky(matrix + CONTRAST_RIDGE * trace * jnp.eye(levels.size))
        between = jnp.sum(solve_lower(root, marker.effects[levels]) ** 2) / variance
        share = jnp.minimum(jnp.nan_to_num(between / marker.multiply(marker)), 1)
        return FactorContrasts(levels, share, trace**2 / jnp.sum(matrix**2), variance * trace)

    def compare_variances(
        self, residual: Residual, variances: Array, loadings: Rows
    ) -> tuple[Float[Array, " nested+crossed"], Float[Array, " nested+crossed"]]:
        """Return, for each factor, the sum of its levels' squared scores and its expectation.

        They are equal at the REML estimates of ``variances``.
        """
        data, weights = self.precision[:2]
        columns = _scale_rows(
            loadings, jnp.column_stack([residual.weighted, self.weighted_columns])
        )
        sums = [data.sum_by_level(factor, columns) for factor in range(len(data.nested))]
        observed = jnp.stack([x[:, 0] @ x[:, 0] for x in sums])
        explained = jnp.stack([jnp.sum((x[:, 1:] @ self.root) ** 2) for x in sums])
        totals = jax.jacfwd(lambda x: build_precision(data, weights, x, loadings).log_det)(
            variances[: len(data.nested)]
        )
        level_rows = self.gram[: self.level_variances.size]
        level_traces = jnp.diagonal(level_rows) - jnp.sum((level_rows @ self.root) ** 2, axis=1)
        return (
            jnp.append(
                observed, data.sum_by_crossed_factor(residual.effects**2 / self.level_variances)
            ),
            jnp.append(totals - explained, data.sum_by_crossed_factor(level_traces)),
        )


def build_projection(
    precision: NestedPrecision,
    variances: Float[Array, " nested+crossed"],
    columns: Float[Array, "rows k"],
    prior_precision: float = FLAT_PRECISION,
) -> Projection:
    """Regress on ``columns``: the crossed levels, and then covariates with ``prior_precision``."""
    level_variances = variances[len(precision.data.nested) + precision.data.level_factors]
    priors = jnp.full(columns.shape[1], prior_precision)
    priors = priors.at[: level_variances.size].set(1 / level_variances)
    weighted_columns = precision.apply(columns)
    gram = weighted_columns.T @ columns
    root = solve_lower(factor_gram(gram + jnp.diag(priors)), jnp.eye(len(gram))).T
    return Projection(precision, columns, weighted_columns, gram, root, level_variances)


class AdjustedTerm(NamedTuple):
    """A marker's last term given the design and its ``lower`` terms, which are orthonormal.

    ``unique`` is the fraction of its weighted sum of squares that remains.
    """

    marker: Residual
    lower: list[Residual]
    unique: Scalar


def adjust_terms(projection: Projection, terms: Float[Array, "terms rows"]) -> AdjustedTerm:
    """Residualize each term on the design and the earlier terms."""
    lower: list[Residual] = []
    for index, term in enumerate(terms):
        marker = remove_terms(projection.residualize(term), lower)
        information, total = marker.multiply(marker), term**2 @ projection.precision.weights
        unique = jnp.where(total > 0, information / total, 0)
        if index < len(terms) - 1:
            scale = jnp.where(unique > RANK_TOLERANCE, jax.lax.rsqrt(information), 0)
            lower.append(Residual(*(scale * x for x in marker)))
    return AdjustedTerm(marker, lower, unique)


def remove_terms(residual: Residual, terms: Sequence[Residual]) -> Residual:
    """Project orthonormal ``terms`` out of ``residual``."""
    for term in terms:
        residual = residual.subtract(term.multiply(residual), term)
    return residual


def standardize_terms(
    terms: Float[Array, "terms rows"], observed: Rows
) -> tuple[Float[Array, "terms rows"], Scalar]:
    """Give each term mean 0 and mean square 1 on the ``observed`` rows, and 0 on the others.

    Also return the factor by which the last term was multiplied.
    """
    weights = observed / jnp.maximum(jnp.sum(observed), 1)
    filled = jnp.where(observed > 0, terms, 0)
    centred = (filled - (filled @ weights)[:, None]) * observed
    squares = centred**2 @ weights
    # What remains of a constant is rounding error.
    varies = squares > 1e-28 * (filled @ weights) ** 2
    units = jnp.where(varies, jax.lax.rsqrt(squares), 0)
    return centred * units[:, None], units[-1]


def _scale_rows(scales: Float[Array, " n"], values: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
    return jnp.expand_dims(scales, range(1, values.ndim)) * values
