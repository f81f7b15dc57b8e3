"""Solving ``S(β) - N q(|β|) sign(β) = 0`` along a path of decreasing strengths.

Each round estimates the working correlation, checks the KKT conditions of all markers, and takes
one Fisher scoring step on a working set. So no Gram matrix covers all markers.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.coordinate_descent import (
    AbstractQuadraticSolver,
    QuadraticProblem,
    SolverState,
    compute_kkt_residuals,
    solve_with_newton_steps,
)
from jaxsel_kernels.gee.correlations import AbstractCorrelation, Independence
from jaxsel_kernels.gee.families import (
    compute_damping,
    compute_pearson_residual,
    estimate_dispersion,
)
from jaxsel_kernels.gee.quadratic import NormalPrior, Quadratic
from jaxsel_kernels.likelihoods import AbstractLikelihood
from jaxsel_kernels.penalties import AbstractPenalty

MAX_ROUNDS = 120
# The selection and the correlation can cycle, so the correlation is fixed after this many rounds.
MAX_CORRELATION_ROUNDS = 40
# The smallest fraction of a scoring step that is taken to stop an oscillation.
MIN_STEP_LENGTH = 0.1
# A strength at which no marker enters.
NULL_MODEL_STRENGTH = 1e15


class Equations(NamedTuple):
    """A centred data set and its model. A KKT residual is multiplied by its marker's weight.

    ``parameters`` are the correlation's, if they are not to be estimated. ``used`` is 0 on the rows
    of held-out subjects. ``prior_precision`` is that of a normal prior on every standardized
    coefficient but the intercept.
    """

    response: Float[Array, " rows"]
    fixed: Float[Array, "fixed rows"]
    markers: Float[Array, "markers rows"]
    weights: Float[Array, " markers"]
    subject_count: Float[Array, ""]
    family: AbstractLikelihood
    correlation: AbstractCorrelation
    penalty: AbstractPenalty
    parameters: Array | None = None
    offset: Float[Array, " rows"] | None = None
    used: Float[Array, " rows"] | None = None
    prior_precision: Float[Array, ""] | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the weights and the correlation are the same at every solution."""
        is_fixed = self.parameters is not None or isinstance(self.correlation, Independence)
        return is_fixed and self.family.is_linear

    def get_row_weights(self) -> Float[Array, " rows"]:
        """Return 1 for each row that is fitted, and 0 for the others."""
        return jnp.ones_like(self.response) if self.used is None else self.used

    def add_offset(self, predictor: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Return ``predictor`` plus the offset, if there is one."""
        return predictor if self.offset is None else predictor + self.offset

    def compute_prior_precisions(self) -> tuple[Float[Array, " fixed"], Float[Array, " markers"]]:
        """Return the prior's precisions for the fixed terms and for the markers."""
        assert self.prior_precision is not None
        fixed = self.prior_precision * (jnp.arange(len(self.fixed)) > 0)
        return fixed, self.prior_precision / jnp.where(self.weights > 0, self.weights, 1) ** 2


class GEEState(NamedTuple):
    """Coefficients, which are zero outside ``working_set``, and their working covariance."""

    fixed: Float[Array, " fixed"]
    working_set: Int[Array, " capacity"]
    coef: Float[Array, " capacity"]
    predictor: Float[Array, " rows"]
    parameters: Array
    family: AbstractLikelihood
    kkt_residual: Float[Array, ""]
    max_score: Float[Array, ""]
    round_count: Int[Array, ""]


class StepControl(NamedTuple):
    """The next step's length; the last full step in the predictor, and the fraction taken of it.

    Fisher scoring oscillates where the observed curvature is far above the expected, as it is at
    an outlying negative binomial count.
    """

    length: Float[Array, ""]
    last_step: Float[Array, " rows"]
    last_fraction: Float[Array, ""]

    def update(self, change: Float[Array, " rows"], damping: Array) -> "StepControl":
        """Choose the length by Aitken's rule, after a step that proposed ``change``."""
        step = change / self.length
        decrease = self.last_step @ (self.last_step - step)
        length = self.last_fraction * (self.last_step @ self.last_step) / decrease
        length = jnp.where(decrease > 0, jnp.clip(length, MIN_STEP_LENGTH, 1), 1)
        return StepControl(length, step, self.length * damping)


def whiten_columns(data: Equations, state: GEEState) -> Float[Array, "rows fixed+capacity+1"]:
    """Return the fixed columns, the working set and the residual, weighted and whitened."""
    roots, residual = compute_pearson_residual(
        state.family, data.response, state.predictor, data.used
    )
    columns = jnp.vstack([data.fixed, data.markers[state.working_set]]) * roots
    return data.correlation.whiten(state.parameters, jnp.vstack([columns, residual]).T)


def is_at_capacity(data: Equations, state: GEEState) -> Bool[Array, ""]:
    """Tell whether the working set is full while some markers are outside it."""
    return jnp.all(state.coef != 0) & (state.working_set.size < data.weights.size)


def create_start(data: Equations, capacity: int) -> GEEState:
    """Return a state with an intercept alone, and a working set of ``capacity`` markers."""
    used = data.get_row_weights()
    zero = jnp.zeros((), used.dtype)
    intercept = data.family.apply_link(data.response @ used / jnp.sum(used))
    parameters = data.parameters
    if parameters is None:
        parameters = jnp.zeros_like(jax.eval_shape(data.correlation.fit, used, used))
    return GEEState(
        fixed=jnp.zeros(len(data.fixed), zero.dtype).at[0].set(intercept),
        working_set=jnp.arange(capacity, dtype=jnp.int32),
        coef=jnp.zeros(capacity, zero.dtype),
        predictor=data.add_offset(jnp.full_like(used, intercept)),
        parameters=parameters,
        family=jax.tree.map(lambda x: jnp.asarray(x, zero.dtype), data.family),
        kkt_residual=zero,
        max_score=zero,
        round_count=jnp.array(0),
    )


def solve_path(
    solver: AbstractQuadraticSolver,
    data: Equations,
    fractions: Float[Array, " path"],
    strength: Array,
    tolerances: Float[Array, " path"],
    capacity: int,
) -> GEEState:
    """Solve at strengths from the one that admits no marker down to ``strength``.

    ``fractions``, from 0 to 1, position them on a log scale. A first solution has no markers.
    """
    zero, start = jnp.zeros_like(strength), create_start(data, capacity)
    unit_slope = data.penalty.compute_derivative(zero, zero + 1)

    def solve_point(carry: tuple[GEEState, Array], inputs: tuple[Array, Array]) -> tuple:
        (state, max_strength), (fraction, tolerance) = carry, inputs
        min_strength = jnp.maximum(strength, 1e-3 * max_strength)
        interpolated = max_strength ** (1 - fraction) * min_strength**fraction
        path_strength = jnp.where(fraction < 1, jnp.maximum(interpolated, strength), strength)
        path_strength = jnp.where(fraction < 0, NULL_MODEL_STRENGTH, path_strength)
        state = solve_at_strength(solver, data, state, path_strength, tolerance)
        return (state, jnp.where(fraction < 0, state.max_score / unit_slope, max_strength)), state

    inputs = jnp.append(-1 + zero, fractions), jnp.append(tolerances[0], tolerances)
    return jax.lax.scan(solve_point, (start, zero + 1), inputs)[1]


def solve_at_strength(
    solver: AbstractQuadraticSolver,
    data: Equations,
    start: GEEState,
    strength: Array,
    tolerance: Array,
) -> GEEState:
    """Iterate from ``start`` until no weighted KKT residual exceeds ``tolerance``."""
    used = data.get_row_weights()
    # Where markers are selected, each would lower the dispersion and so raise the others' scores.
    estimates_dispersion = (strength == 0) | (strength >= NULL_MODEL_STRENGTH)

    # It is called twice, and this way traced once.
    @partial(jax.jit, inline=True)
    def update_working_set(state: GEEState) -> GEEState:
        """Estimate the working covariance, compute the KKT residuals, and take the largest."""
        is_estimating = state.round_count < MAX_CORRELATION_ROUNDS
        term_count = len(data.fixed) + jnp.sum(state.coef != 0)
        family = jax.tree.map(
            partial(jnp.where, is_estimating & estimates_dispersion),
            estimate_dispersion(state.family, data.response, state.predictor, used, term_count),
            state.family,
        )
        roots, residual = compute_pearson_residual(
            family, data.response, state.predictor, data.used
        )
        parameters = state.parameters
        if data.parameters is None:
            parameters = jnp.where(is_estimating, data.correlation.fit(residual, used), parameters)
        whitened, transpose = jax.vjp(
            lambda x: data.correlation.whiten(parameters, x), residual[:, None]
        )
        weighted = roots * transpose(whitened)[0][:, 0] / data.subject_count
        coef = jnp.zeros_like(data.weights).at[state.working_set].set(state.coef)
        fixed_score, score = data.fixed @ weighted, data.markers @ weighted
        if data.prior_precision is not None:
            fixed_precisions, precisions = data.compute_prior_precisions()
            fixed_score -= fixed_precisions * state.fixed / data.subject_count
            score -= precisions * coef / data.subject_count
        residuals = compute_kkt_residuals(SolverState(coef, score), data.penalty, strength)
        residuals *= data.weights
        priority = jnp.where(coef != 0, jnp.inf, jnp.where(data.weights > 0, residuals, -jnp.inf))
        working_set = jax.lax.top_k(priority.astype(jnp.float32), state.working_set.size)[1]
        return state._replace(
            working_set=working_set,
            coef=coef[working_set],
            parameters=parameters,
            family=family,
            kkt_residual=jnp.maximum(jnp.max(residuals), jnp.max(jnp.abs(fixed_score))),
            max_score=jnp.max(jnp.abs(score)),
        )

    def take_scoring_step(carry: tuple[GEEState, StepControl]) -> tuple[GEEState, StepControl]:
        state, control = carry
        columns, prior = whiten_columns(data, state), None
        if not data.family.is_linear:
            # This divides the curvature by the step length. Unlike damping, it keeps exact zeros.
            is_residual = jnp.arange(columns.shape[1]) == columns.shape[1] - 1
            columns *= jnp.sqrt(jnp.where(is_residual, control.length, 1 / control.length))
        if data.prior_precision is not None:
            fixed_precisions, precisions = data.compute_prior_precisions()
            precisions = jnp.append(fixed_precisions, precisions[state.working_set])
            prior = NormalPrior(precisions, jnp.append(state.fixed, state.coef))
        quadratic = Quadratic.from_whitened(columns, len(data.fixed), data.subject_count, prior)
        problem = QuadraticProblem(
            gram=quadratic.gram,
            weights=data.weights[state.working_set],
            penalty=data.penalty,
            strength=strength,
            # While the correlation and the weights still change, an exact solution is wasted.
            tolerance=jnp.maximum(tolerance / 2, 0 if data.is_linear else state.kkt_residual / 300),
        )
        coef, _ = solve_with_newton_steps(solver, problem, SolverState(state.coef, quadratic.score))
        fixed = state.fixed + quadratic.compute_fixed_change(coef - state.coef)
        predictor = data.add_offset(fixed @ data.fixed + coef @ data.markers[state.working_set])
        if not data.family.is_linear:
            change = (predictor - state.predictor) * used
            damping = compute_damping(data.family, change)
            control = control.update(change, damping)
            fixed, coef, predictor = jax.tree.map(
                lambda new, old: jnp.where(damping < 1, old + damping * (new - old), new),
                (fixed, coef, predictor),
                (state.fixed, state.coef, state.predictor),
            )
        state = state._replace(
            fixed=fixed, coef=coef, predictor=predictor, round_count=state.round_count + 1
        )
        return update_working_set(state), control

    def is_unfinished(carry: tuple[GEEState, StepControl]) -> Bool[Array, ""]:
        state = carry[0]
        is_unconverged = state.kkt_residual > tolerance
        return (state.round_count < MAX_ROUNDS) & is_unconverged & ~is_at_capacity(data, state)

    one = jnp.ones_like(start.kkt_residual)
    initial = update_working_set(start._replace(round_count=jnp.array(0)))
    control = StepControl(one, jnp.zeros_like(used), one)
    return jax.lax.while_loop(is_unfinished, take_scoring_step, (initial, control))[0]
