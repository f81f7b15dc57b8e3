"""Penalized GEE and its cross-validation as solvers for the executor."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsel.gee.options import MAX_MODEL_SIZE, create_module
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.coordinate_descent import (
    QUADRATIC_SOLVERS,
    AbstractQuadraticSolver,
    CoordinateDescent,
)
from jaxsel_kernels.gee.families import compute_pearson_residual
from jaxsel_kernels.gee.solve import Equations, GEEState, is_at_capacity, solve_path, whiten_columns
from jaxsel_kernels.gee.tuning import PathScores, TuningData, score_path
from jaxsel_kernels.status import get_solver_status

PATH_LENGTH = 20
# The largest KKT residual, in SDs of the marker and the response.
TOLERANCE = {"float64": 1e-8, "float32": 5e-5}
WARM_START_TOLERANCE = 3e-4


def get_quadratic_solver(backend: Backend) -> AbstractQuadraticSolver:
    """Return the device's entry in ``QUADRATIC_SOLVERS``."""
    return create_module(QUADRATIC_SOLVERS["accelerator" if backend.is_accelerator else "cpu"])


class AbstractGEESolver(AbstractSolver):
    """Solves its penalized quadratics with ``get_quadratic_solver``."""

    inner_solver: AbstractQuadraticSolver = eqx.field(default=CoordinateDescent(), kw_only=True)

    def configure(self, backend: Backend) -> Self:
        inner_solver = get_quadratic_solver(backend)
        # This runs for every call, and constructing a module is slow.
        if type(self.inner_solver) is type(inner_solver):
            return self
        return dataclasses.replace(self, inner_solver=inner_solver)


class PathArguments(NamedTuple):
    """The last strength of a path, and the scale of a row's score, which scales tolerances."""

    equations: Equations
    strength: float
    score_scale: float


class PathSolution(NamedTuple):
    """The last state; its whitened columns, the rows' scores and Pearson residuals, and the
    penalty derivatives."""

    state: GEEState
    whitened_columns: Float[Array, "rows fixed+capacity+1"]
    row_scores: Float[Array, " rows"]
    pearson_residuals: Float[Array, " rows"]
    penalty_slopes: Float[Array, " capacity"]


class PenaltyPath(AbstractGEESolver):
    """Solves ``Equations`` with a working set of ``capacity`` markers, which a fallback doubles."""

    uses_all_cores: ClassVar[bool] = True
    capacity: int = eqx.field(static=True)

    def estimate_cost(self, item: SolverInput) -> Cost:
        marker_count, row_count = item.arguments.equations.markers.shape
        element_count = row_count * (marker_count + 3 * self.capacity) + 3 * self.capacity**2
        return Cost(marker_count * row_count, 16 * element_count)

    def get_fallback(self) -> "PenaltyPath | None":
        return PenaltyPath(2 * self.capacity) if self.capacity < MAX_MODEL_SIZE else None

    def solve(self, shared_data: None, arguments: PathArguments) -> tuple[PathSolution, Array]:
        data = arguments.equations
        strength, dtype = jnp.asarray(arguments.strength), data.response.dtype
        tolerances = [WARM_START_TOLERANCE] * (PATH_LENGTH - 1) + [TOLERANCE[dtype.name]]
        scaled_tolerances = arguments.score_scale * jnp.array(tolerances, dtype)
        path = solve_path(
            self.inner_solver,
            data,
            fractions=jnp.asarray(np.linspace(0, 1, 1 + PATH_LENGTH)[1:], dtype),
            strength=strength,
            tolerances=scaled_tolerances,
            capacity=min(self.capacity, len(data.markers)),
        )
        state = jax.tree.map(lambda x: x[-1], path)
        slopes = data.penalty.compute_derivative(abs(state.coef), strength)
        solution = PathSolution(
            state=state,
            whitened_columns=whiten_columns(data, state),
            row_scores=state.family.compute_score(data.response, state.predictor),
            pearson_residuals=compute_pearson_residual(
                state.family, data.response, state.predictor
            )[1],
            penalty_slopes=slopes + data.penalty.compute_ridge_weight(strength) * abs(state.coef),
        )
        needs_fallback = is_at_capacity(data, state)
        return solution, get_solver_status(
            state.kkt_residual, scaled_tolerances[-1], needs_fallback
        )


class PathScorer(AbstractGEESolver):
    """Scores the path of a training set. Its arguments are those of ``score_path``."""

    capacity: int = eqx.field(static=True)
    standardize: bool = eqx.field(static=True)

    def estimate_cost(self, item: SolverInput) -> Cost:
        marker_count, row_count = item.data.equations.markers.shape
        flip_count = item.data.is_flipped.shape[1]
        element_count = row_count * (2 * marker_count + 3 * self.capacity + 3 * flip_count)
        element_count += marker_count * flip_count + 3 * self.capacity**2
        return Cost(marker_count * row_count, 16 * element_count, description="Cross-validation")

    def solve(
        self, data: TuningData, arguments: tuple[Bool[Array, " rows"], Array]
    ) -> tuple[PathScores, Array]:
        capacity = min(self.capacity, len(data.equations.markers))
        scores = score_path(
            self.inner_solver, data, *arguments, capacity=capacity, standardize=self.standardize
        )
        residuals = jnp.where(jnp.isnan(scores.losses), 0, scores.kkt_residuals)
        return scores, get_solver_status(jnp.max(residuals), data.tolerance)
