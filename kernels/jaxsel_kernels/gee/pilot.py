"""The pilot fit of a training set, which fixes the weights and the correlation of its whole grid.

It admits only strong markers, which would distort both if they were left in the residuals.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.coordinate_descent import AbstractQuadraticSolver, QuadraticProblem, SolverState
from jaxsel_kernels.gee.correlations import AbstractCorrelation
from jaxsel_kernels.gee.families import (
    PRIOR_SD,
    compute_damping,
    compute_pearson_residual,
    estimate_dispersion,
)
from jaxsel_kernels.gee.quadratic import NormalPrior, Quadratic
from jaxsel_kernels.likelihoods import AbstractLikelihood
from jaxsel_kernels.penalties import MCP, AbstractPenalty

# The largest KKT residual, as a fraction of the strength.
TOLERANCE = 2e-3
# The rounds of a Gaussian pilot fit, and how many of the best markers it considers.
LINEAR_ROUNDS, LINEAR_MARKERS = 3, 128
# The same for another family, whose rounds are scoring steps, after those without markers.
SCORING_ROUNDS, SCORING_MARKERS, NULL_ROUNDS = 10, 64, 10
# Effects on counts inflate the residual variance so much that they can hide each other. So the
# first rounds admit every marker whose score is at least this fraction of the largest.
LIBERAL_ROUNDS, LIBERAL_FRACTION = 4, 0.7

Rows = Float[Array, " rows"]


class LinearModel(NamedTuple):
    """The least-squares problem of one scoring step, and the mean square of its residuals."""

    quadratic: Quadratic
    parameters: Array
    variance: Float[Array, ""]

    @property
    def is_varying(self) -> Float[Array, " k"]:
        """1 for each marker that the covariates do not determine, and 0 for the others."""
        diagonal = jnp.diag(self.quadratic.gram)
        return (diagonal > jnp.finfo(diagonal.dtype).eps ** 0.5).astype(diagonal.dtype)


class TrainingSet(NamedTuple):
    """Columns that are scaled on the rows that are ``used``. Predictors exclude the offset."""

    fixed: Float[Array, "fixed rows"]
    markers: Float[Array, "k rows"]
    response: Rows
    offset: Rows
    used: Rows
    subject_count: Float[Array, ""]
    family: AbstractLikelihood
    correlation: AbstractCorrelation

    def linearize(self, predictor: Rows) -> LinearModel:
        """Estimate the correlation at ``predictor``, and whiten the working response there."""
        columns, prior = jnp.vstack([self.fixed, self.markers]), None
        if self.family.is_linear:
            roots, residual = self.used, (self.response - predictor) * self.used
        else:
            roots, residual = compute_pearson_residual(
                self.family, self.response, predictor + self.offset, self.used
            )
            precisions = jnp.full(len(columns), PRIOR_SD**-2, roots.dtype).at[0].set(0)
            prior = NormalPrior(precisions, 0 * precisions)
        parameters = self.correlation.fit(residual, self.used)
        rows = jnp.vstack([columns * roots, predictor * roots + residual, residual])
        whitened = self.correlation.whiten(parameters, rows.T)
        quadratic = Quadratic.from_whitened(
            whitened[:, :-1], len(self.fixed), self.subject_count, prior
        )
        return LinearModel(quadratic, parameters, jnp.sum(whitened[:, -1] ** 2) / self.used.sum())

    def take_step(self, predictor: Rows, quadratic: Quadratic, coef: Float[Array, " k"]) -> Rows:
        """Move ``predictor`` to that of ``coef``, as far as the family allows."""
        new = quadratic.compute_fixed_change(coef) @ self.fixed + coef @ self.markers
        if self.family.is_linear:
            return new
        damping = compute_damping(self.family, (new - predictor) * self.used)
        return predictor + damping * (new - predictor)


def fit_null_model(training: TrainingSet) -> tuple[Rows, AbstractLikelihood]:
    """Return the predictor without markers, and the family with its dispersion there."""
    training = training._replace(markers=training.markers[:0])
    response, offset, used = training.response, training.offset, training.used

    def fit_family(predictor: Rows) -> AbstractLikelihood:
        return estimate_dispersion(
            training.family, response, predictor + offset, used, len(training.fixed)
        )

    def run_round(_: int, predictor: Rows) -> Rows:
        model = training._replace(family=fit_family(predictor)).linearize(predictor)
        return training.take_step(predictor, model.quadratic, model.quadratic.score)

    start = jnp.full_like(used, training.family.apply_link(response @ used / used.sum()))
    predictor = jax.lax.fori_loop(0, NULL_ROUNDS, run_round, start)
    return predictor, fit_family(predictor)


def fit_pilot(
    solver: AbstractQuadraticSolver,
    training: TrainingSet,
    start: Rows,
    penalty: AbstractPenalty,
    max_size: Array,
    marker_count: int,
) -> tuple[Rows, Float[Array, ""]]:
    """Return the pilot's predictor, and the largest score at ``start``.

    It considers at most ``max_size`` markers, which are the best of ``marker_count``.
    """
    is_linear = training.family.is_linear
    training = training._replace(
        markers=training.markers[: LINEAR_MARKERS if is_linear else SCORING_MARKERS]
    )

    def run_round(predictor: Rows, index: Array) -> tuple[Rows, Array]:
        model = training.linearize(predictor)
        gram, score, _ = model.quadratic
        weights = model.is_varying * (jnp.arange(score.size) < max_size)
        curvature = jnp.diag(gram) @ weights / jnp.maximum(jnp.sum(weights), 1)
        # Noise alone is not expected to pass this strength.
        strength = jnp.sqrt(
            2 * jnp.log(1.0 + marker_count) * model.variance * curvature / training.subject_count
        )
        max_score, round_penalty = jnp.max(jnp.abs(score * weights)), penalty
        if is_linear:
            weights *= index > 0
        else:
            is_liberal = index < LIBERAL_ROUNDS
            strength = jnp.fmin(
                strength, jnp.where(is_liberal, LIBERAL_FRACTION * max_score, jnp.inf)
            )
            # Whatever the size of the Fisher weights, this leaves strong markers unshrunk.
            round_penalty = MCP(2 / curvature)
        problem = QuadraticProblem(gram, weights, round_penalty, strength, TOLERANCE * strength)
        (coef, _), _ = solver.solve(problem, SolverState(0 * score, score))
        return training.take_step(predictor, model.quadratic, coef), max_score

    rounds = jnp.arange(LINEAR_ROUNDS if is_linear else SCORING_ROUNDS)
    predictor, max_scores = jax.lax.scan(run_round, start, rounds)
    return predictor, max_scores[0]
