"""The likelihood-ratio screen under a random intercept and a longitudinal process."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.linalg import cholesky, orthonormalize, solve_lower
from jaxsel_kernels.lmm.covariance import Covariance, UnconstrainedParameters, VarianceRatios
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.screening.bfgs import (
    MAX_REMAINING_GAIN,
    RATIO_OFFSET,
    Optimum,
    minimize_deviance,
)
from jaxsel_kernels.screening.tests import MarkerTest, Scalar, VarianceInformation

MAX_POSITION = 22.0
# Past this, the noise variance is under 1e-5 of the total, and steps towards 0 gain nothing.
NOISELESS_POSITION = 16.2
MAX_RANGE_SDS = 6.0
# Points of the grid of starts along each ratio, and the best of them that the null fit refines.
GRID_SIZE = 7
NULL_START_COUNT = 3


class NullFit(NamedTuple):
    """The fit without a marker, and the information about its variance ratios under ML and REML."""

    optimum: Optimum
    converged: Bool[Array, ""]
    full: VarianceInformation
    restricted: VarianceInformation


def _compute_ratios(covariance: Covariance, position: UnconstrainedParameters) -> VarianceRatios:
    logs = jnp.log(RATIO_OFFSET * jnp.expm1(position[:2]) + 1e-8)
    return covariance.compute_ratios(jnp.concatenate([logs, position[2:]]))


def _factorize_gram(
    covariance: Covariance, ratios: VarianceRatios, columns: Array
) -> tuple[Array, Scalar]:
    whitening = covariance.factorize(ratios)
    gram = whitening.compute_gram(columns)
    return cholesky((gram + gram.T) / 2), whitening.log_det


def _compute_residual(
    model: Model, columns: Array, position: UnconstrainedParameters
) -> tuple[Array, Array]:
    """Return the last column's residual on the others, and the Cholesky factor."""
    factor, _ = _factorize_gram(
        model.covariance, _compute_ratios(model.covariance, position), columns
    )
    coef = solve_lower(factor[:-1, :-1], factor[-1, :-1], transpose=True)
    return jnp.append(-coef, 1) @ columns, factor


def _compute_deviance(
    model: Model, columns: Array, position: UnconstrainedParameters
) -> tuple[Scalar, UnconstrainedParameters]:
    """Return -2 log-likelihood of the last column, up to a constant, and its gradient.

    The coefficients are at their optimum, so they need no derivative.
    """
    residual, _ = _compute_residual(model, columns, position)

    def compute_deviance(position: UnconstrainedParameters) -> tuple[Scalar, Scalar]:
        whitening = model.covariance.factorize(_compute_ratios(model.covariance, position))
        return (
            model.n_visits * jnp.log(whitening.compute_squared_norm(residual)) + whitening.log_det,
        ) * 2

    return jax.jacfwd(compute_deviance, has_aux=True)(position)[::-1]


def _split_ratios(
    model: Model, position: UnconstrainedParameters
) -> tuple[Callable[[Array], VarianceRatios], Array]:
    """Return a function from φ₁ and φ₂ to the ratios at ``position``, and their values there."""
    ratios = _compute_ratios(model.covariance, position)
    return (
        lambda values: ratios._replace(intercept=values[0], process=values[1]),
        jnp.stack([ratios.intercept, ratios.process]),
    )


def _build_grid(model: Model) -> Float[Array, "points d"]:
    size = model.covariance.dimension
    axes = [jnp.linspace(1, 13, GRID_SIZE)] * 2 + [jnp.linspace(-1, 3, 3)] * (size - 2)
    return jnp.stack(jnp.meshgrid(*axes), axis=-1).reshape(-1, size)


def _get_initial_curvature(model: Model) -> Float[Array, "d d"]:
    return model.covariance.layout.n_subjects / 4 * jnp.eye(model.covariance.dimension)


def _evaluate_grid(
    model: Model,
) -> tuple[Float[Array, " points"], Float[Array, "points markers"], Float[Array, "points markers"]]:
    """Return the null deviance, and each marker's deviance and slope, at each point of the grid."""

    def evaluate(position: UnconstrainedParameters) -> tuple[Array, Array, Array]:
        whitening = model.covariance.factorize(_compute_ratios(model.covariance, position))
        whitened = whitening.whiten(jnp.vstack([model.columns, model.response]))
        basis, others = orthonormalize(whitened[: model.n_fixed].T), whitened[model.n_fixed :]
        residuals = others - others @ basis @ basis.T
        squares, scores = jnp.sum(residuals**2, axis=1), residuals[:-1] @ residuals[-1]
        slopes = scores / squares[:-1]
        remaining = squares[-1] - jnp.append(slopes * scores, 0)
        deviances = model.n_visits * jnp.log(remaining) + whitening.log_det
        return deviances[-1], deviances[:-1], slopes

    return jax.lax.map(evaluate, _build_grid(model))


def fit_null(model: Model, block_steps: int) -> NullFit:
    """Fit the covariates alone, from the best few of a grid of starts."""
    fixed = model.columns[: model.n_fixed]
    objective = partial(_compute_deviance, model, jnp.vstack([fixed, model.response]))
    starts = _build_grid(model)[jnp.argsort(_evaluate_grid(model)[0])[:NULL_START_COUNT]]
    curvature, bounds = _get_initial_curvature(model), _get_bounds(starts.shape[1])
    fits = jax.lax.map(
        lambda x: minimize_deviance(objective, x, curvature, bounds, block_steps), starts
    )
    optimum, converged = jax.tree.map(lambda x: x[jnp.nanargmin(fits[0].value)], fits)

    create_ratios, ratios = _split_ratios(model, optimum.position)

    def factorize(values: Array) -> tuple[Array, Scalar]:
        return _factorize_gram(model.covariance, create_ratios(values), fixed)

    def compute_restricted_log_det(values: Array) -> Scalar:
        triangle, log_det = factorize(values)
        return log_det + 2 * jnp.sum(jnp.log(jnp.diag(triangle)))

    return NullFit(
        optimum,
        converged,
        VarianceInformation.from_log_det(
            lambda values: factorize(values)[1], ratios, model.n_visits
        ),
        VarianceInformation.from_log_det(
            compute_restricted_log_det, ratios, model.n_visits - model.n_fixed
        ),
    )


def screen_process(
    model: Model, null: NullFit, batch_size: int | None, block_steps: int
) -> MarkerTest:
    """Refit with each marker, ``batch_size`` at a time, from the null fit and its curvature.

    A second start is the best point of the grid that beats that fit or has a clearly different
    slope, as there is when the slopes within and between subjects differ.
    """
    fixed, markers = jnp.split(model.columns, [model.n_fixed])
    basis, grid = orthonormalize(fixed.T), _build_grid(model)
    low, high = _get_bounds(grid.shape[1])
    # About the most by which a point of the grid exceeds a nearby minimum of the deviance.
    grid_excess = 4 + model.n_visits / 4

    def test_marker(inputs: tuple[Array, Array, Array]) -> MarkerTest:
        marker, grid_deviances, grid_slopes = inputs
        unique = 1 - jnp.sum((marker @ basis) ** 2) / jnp.sum(marker**2)
        columns = jnp.vstack([fixed, marker, model.response])

        def fit_from_start(carry: tuple) -> tuple:
            count, (position, curvature), _, best = carry
            optimum, converged = minimize_deviance(
                partial(_compute_deviance, model, columns),
                position,
                curvature,
                (low, high),
                block_steps,
            )
            _, triangle = _compute_residual(model, columns, optimum.position)
            estimate = triangle[-1, -2] / triangle[-2, -2]
            error = triangle[-1, -1] / triangle[-2, -2] / jnp.sqrt(model.n_visits)
            fit = optimum.value, optimum.position, estimate, error, converged
            is_better = (count == 0) | (optimum.value < best[0] - MAX_REMAINING_GAIN)
            best = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), fit, best)

            excess = grid_deviances - optimum.value
            is_distinct = (jnp.abs(grid_slopes - estimate) > 2 * error) & (excess < grid_excess)
            is_candidate = is_distinct | (excess < -MAX_REMAINING_GAIN)
            position = grid[jnp.argmin(jnp.where(is_candidate, excess, jnp.inf))]
            start = position, _get_initial_curvature(model)
            return count + 1, start, (count == 0) & jnp.any(is_candidate), best

        position, value, _, curvature = null.optimum
        first = 0, (position, curvature), True, (value, position, value, value, False)
        *_, best = jax.lax.while_loop(lambda carry: carry[2], fit_from_start, first)
        value, position, estimate, error, converged = best

        adjusted, _ = _compute_residual(model, columns[:-1], null.optimum.position)
        create_ratios, ratios = _split_ratios(model, null.optimum.position)
        slope = jax.jacfwd(
            lambda x: (
                -jnp.log(
                    model.covariance.factorize(create_ratios(x)).compute_squared_norm(adjusted)
                )
            )
        )(ratios)
        df = jnp.maximum(null.restricted.compute_degrees_of_freedom(slope) - 1, 1)
        gain, units = null.optimum.value - value, null.full.compute_degrees_of_freedom(slope)
        test = MarkerTest.from_likelihood_ratio(estimate, error, gain, units, df, unique)
        return test._replace(
            converged=converged & null.converged,
            at_bound=jnp.any((position <= low) | (position >= high))
            | (jnp.max(position[:2]) > NOISELESS_POSITION),
        )

    _, deviances, slopes = _evaluate_grid(model)
    return jax.lax.map(test_marker, (markers, deviances.T, slopes.T), batch_size=batch_size)


def _get_bounds(size: int) -> tuple[UnconstrainedParameters, UnconstrainedParameters]:
    is_ratio = jnp.arange(size) < 2
    return jnp.where(is_ratio, 0, -MAX_RANGE_SDS), jnp.where(is_ratio, MAX_POSITION, MAX_RANGE_SDS)
