"""The working linear model of a binary or count response, by iteratively reweighted least squares.

A binary response has a marginal model, as in GEE: the nested factors are exchangeable correlations
of the Pearson residuals. Counts have a conditional model, fitted by penalized quasi-likelihood
(Breslow and Clayton, 1993), with the variance ``mean + dispersion * mean**2``. Their slopes are the
same in both models, and a marginal score would be dominated by the subjects with large counts.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.likelihoods import AbstractLikelihood
from jaxsel_kernels.loops import iterate_while
from jaxsel_kernels.screening.projection import (
    GroupedColumns,
    Projection,
    Residual,
    Rows,
    build_precision,
    build_projection,
)

# Each column has mean square 1, and its coefficient a normal prior with SD 5. That keeps it finite
# under separation.
PRIOR_PRECISION = 1 / 25
# Under separation the prior supplies about 1 / (1 + |predictor|) of a coefficient's precision.
MAX_PRIOR_SHARE = 0.05
MAX_STEPS = 100
# Fisher scoring can oscillate, so Aitken's method shortens the steps, down to this fraction.
MIN_STEP_LENGTH = 0.05
# The information-weighted sum of squared changes in the predictor at which a fit has converged.
TOLERANCE = 1e-7
MAX_PREDICTOR = 30.0
START_VARIANCE = 0.3
# The bounds of a variance that is not fixed at 0, and of its ratio between consecutive steps.
VARIANCE_BOUNDS, STEP_RATIO_BOUNDS = (1e-6, 25.0), (0.25, 4.0)
# A binary row with less than this fraction of the mean information correlates less with the others.
# Otherwise one improbable event's Pearson residual could leave the equations without a solution.
MIN_RELATIVE_INFORMATION = 0.25


class DiscreteColumns(eqx.Module):
    """A binary or count response, with its design and the order of its rows.

    Attributes
    ----------
    offset, times
        Times are standardized, or 0.
    series
        Equal for consecutive rows that are in the order of one subject's times.
    subject_factor
        The index of the subjects among the nested factors.
    """

    likelihood: AbstractLikelihood
    groups: GroupedColumns
    offset: Rows
    times: Rows
    series: Int[Array, " rows"]
    subject_factor: int = eqx.field(static=True)

    def sum_by_subject(self, values: Float[Array, "rows *k"]) -> Float[Array, "subjects *k"]:
        """Sum each subject's rows."""
        return self.groups.sum_by_level(self.subject_factor, values)

    def expand_to_rows(self, values: Float[Array, "subjects *k"]) -> Float[Array, "rows *k"]:
        """Repeat each subject's value for their rows."""
        return values[self.groups.nested[self.subject_factor]]


class WorkingState(NamedTuple):
    """The linear predictor, and the variances of the rows and of the nested and crossed factors.

    ``offset`` includes the intercept at which the coefficients' prior is centred.
    """

    offset: Rows
    predictor: Rows
    variances: Float[Array, " 1+nested+crossed"]


class WorkingModel(NamedTuple):
    """The regression of ``response``, with the variance ``noise`` and the nested ``loadings``."""

    response: Rows
    noise: Rows
    loadings: Rows
    projection: Projection


class WorkingFit(NamedTuple):
    """A fit's last state, and its coefficients with their variances under the working model."""

    state: WorkingState
    coefficients: Float[Array, " k"]
    coefficient_variances: Float[Array, " k"]
    converged: Bool[Array, ""]

    def flag_separation(self) -> Bool[Array, " k"]:
        """Flag the coefficients that the prior determines rather than the data."""
        return self.coefficient_variances * PRIOR_PRECISION > MAX_PRIOR_SHARE


class _Iteration(NamedTuple):
    """A fit after ``step_count`` steps, of which the last was ``length`` times ``change``."""

    step_count: Int[Array, ""]
    fit: WorkingFit
    change: Rows
    length: Float[Array, ""]


def initialize_state(data: DiscreteColumns, used: Rows) -> WorkingState:
    """Start halfway between the response and its mean on the rows that are ``used``."""
    groups, link = data.groups, data.likelihood.apply_link
    mean = (used @ groups.response + 0.5) / (jnp.sum(used) + 1)
    offset = data.offset + link(mean) - jax.nn.logsumexp(data.offset, b=used / jnp.sum(used))
    variances = jnp.full(1 + len(groups.nested) + len(groups.crossed_counts), START_VARIANCE)
    if data.likelihood.is_binary:
        variances = variances.at[: 1 + len(groups.nested)].set(0).at[0].set(1)
    elif groups.nested_counts[data.subject_factor] == used.size:
        variances = variances.at[1 + data.subject_factor].set(0)
    return WorkingState(offset, link((groups.response + mean) / 2), variances)


def linearize(
    data: DiscreteColumns,
    state: WorkingState,
    used: Rows,
    columns: Float[Array, "rows k"],
    prior_precision: float = PRIOR_PRECISION,
) -> WorkingModel:
    """Return the working model at ``state``, on the rows that are ``used``."""
    likelihood, variances = data.likelihood, state.variances
    information = likelihood.compute_information(state.predictor)
    response = likelihood.compute_residual(data.groups.response, state.predictor) / information
    if likelihood.is_binary:
        floor = MIN_RELATIVE_INFORMATION * (used @ information) / jnp.sum(used)
        loadings = jax.lax.rsqrt(jnp.maximum(information, floor))
        noise = 1 / information - (1 - variances[0]) * loadings**2
    else:
        noise, loadings = variances[0] + 1 / information, jnp.ones_like(information)
    precision = build_precision(data.groups, used / noise, variances[1:], loadings)
    projection = build_projection(precision, variances[1:], columns, prior_precision)
    return WorkingModel(response + state.predictor - state.offset, noise, loadings, projection)


def fit_working_model(
    data: DiscreteColumns,
    start: WorkingState,
    used: Rows,
    columns: Float[Array, "rows k"],
    variance_steps: int,
    block_steps: int,
) -> WorkingFit:
    """Iterate from ``start``, on the rows that are ``used``.

    The variances move only in the first ``variance_steps`` steps. They weight the rows, and no
    test assumes that they are right. ``block_steps`` is that of ``iterate_while``.
    """

    def step(carry: _Iteration) -> _Iteration:
        state, has_fixed_variances = carry.fit.state, carry.step_count >= variance_steps
        model = linearize(data, state, used, columns)
        projection, residual = model.projection, model.projection.residualize(model.response)
        is_marginal, weights = data.likelihood.is_binary, projection.precision.weights
        errors = residual.values if is_marginal else model.noise * residual.weighted
        target = jnp.clip(state.offset + model.response - errors, -MAX_PREDICTOR, MAX_PREDICTOR)
        change, limit = used * (target - state.predictor), data.likelihood.max_predictor_change

        difference = weights * (carry.change - change)
        length = carry.length * (difference @ carry.change) / (difference @ (carry.change - change))
        is_relaxed = (carry.step_count > variance_steps) & (length > 0)
        length = jnp.where(is_relaxed, jnp.clip(length, MIN_STEP_LENGTH, 1), 1)
        predictor = state.predictor + length * jnp.clip(change, -limit, limit)
        updated = _update_variances(data, state, used, model, residual)
        variances = jnp.where(has_fixed_variances, state.variances, updated)
        fit = WorkingFit(
            WorkingState(state.offset, predictor, variances),
            projection.compute_coefficients(model.response),
            jnp.sum(projection.root**2, axis=1),
            has_fixed_variances & (change**2 @ weights < TOLERANCE),
        )
        return _Iteration(carry.step_count + 1, fit, change, length)

    zeros = jnp.zeros(columns.shape[1])
    first = WorkingFit(start, zeros, zeros, jnp.array(False))
    return iterate_while(
        lambda carry: (carry.step_count < MAX_STEPS) & ~carry.fit.converged,
        step,
        _Iteration(jnp.array(0), first, jnp.zeros_like(used), jnp.ones(())),
        block_steps,
    ).fit


def _update_variances(
    data: DiscreteColumns, state: WorkingState, used: Rows, model: WorkingModel, residual: Residual
) -> Array:
    """Take a multiplicative step towards the REML estimates (Schall, 1991).

    A binary response's correlations are instead estimated by moments.
    """
    projection, precision, variances = model.projection, model.projection.precision, state.variances
    diagonal = precision.weights - jnp.sum((projection.weighted_columns @ projection.root) ** 2, 1)
    for factor, direction in enumerate(precision.directions):
        diagonal -= direction**2 * precision.shrinkages[factor][data.groups.nested[factor]]
    observed, expected = projection.compare_variances(residual, variances[1:], model.loadings)
    ratios = jnp.append(jnp.sum(residual.weighted**2) / jnp.sum(diagonal), observed / expected)
    updated = variances * jnp.clip(jnp.nan_to_num(ratios), *STEP_RATIO_BOUNDS)
    updated = jnp.where(variances > 0, jnp.clip(updated, *VARIANCE_BOUNDS), 0)
    if not data.likelihood.is_binary:
        return updated
    errors = data.likelihood.compute_residual(data.groups.response, state.predictor)
    fractions = _estimate_fractions(data.groups, used, used * model.loadings * errors)
    return updated.at[: fractions.size].set(fractions)


def _estimate_fractions(
    groups: GroupedColumns, used: Rows, residuals: Rows
) -> Float[Array, " 1+nested"]:
    """Divide the Pearson residuals' variance among the rows and the nested factors.

    A correlation α above 1/2 is replaced by 1 - α. Otherwise the few subjects who change class
    would carry all the weight when the response is a persistent state, such as a diagnosis.
    """
    squares, row_count = residuals @ residuals, jnp.sum(used)
    products, pair_counts = (
        jnp.stack(
            [
                total,
                *(jnp.sum(groups.sum_by_level(x, values) ** 2) for x in range(len(groups.nested))),
            ]
        )
        for values, total in ((residuals, squares), (used, row_count))
    )
    # The pairs of rows that share a level of each factor, but of no finer one.
    covariances = jnp.diff(products) / jnp.maximum(jnp.diff(pair_counts), 1)
    correlations = jnp.clip(covariances * row_count / squares, 0, 1)
    correlations = jax.lax.cummax(jnp.minimum(correlations, 1 - correlations), reverse=True)
    return -jnp.diff(jnp.pad(correlations, 1, constant_values=(1, 0)))
