"""The sparse-group lasso's path as a solver whose capacity doubles until the solution fits."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.fista import STEPS_PER_CHECK
from jaxsel_kernels.loops import STEPS_PER_SYNCHRONIZATION
from jaxsel_kernels.paired.prepare import PairedSample, prepare
from jaxsel_kernels.paired.sparse_group import PathSolution, solve_path
from jaxsel_kernels.scaling import impute_row_means
from jaxsel_kernels.status import get_solver_status

# The maximum KKT residual, as a fraction of the strength.
TOLERANCE = {"float64": 1e-3, "float32": 3e-3}
# Copies of the markers at a path's peak memory.
MARKER_COPIES = 4
# A strength that takes one block of steps synchronizes four times: to enter and to exit the loop
# of rounds, and the loop of blocks.
ACCELERATOR_STEPS_PER_CHECK = 4 * STEPS_PER_SYNCHRONIZATION


class PathArguments(NamedTuple):
    """The rows and the strengths of one path, whose tolerance is multiplied by a factor.

    The path needs a larger capacity if its nonzero clusters exceed ``max_load_factor`` of the
    present one, or fill it without converging.
    """

    training_mask: Any
    strengths: Any
    tolerance_factor: Any = 1.0
    max_load_factor: Any = 1.0


class SparseGroupSolver(AbstractSolver):
    """Solves a path with at most ``capacity`` of the ``cluster_count`` clusters nonzero.

    With ``has_missing``, markers may be NaN, and are imputed from the path's training rows.
    """

    mix: float
    standardize: bool = eqx.field(static=True)
    capacity: int = eqx.field(static=True)
    cluster_count: int = eqx.field(static=True)
    has_missing: bool = eqx.field(static=True, default=False)
    tolerance: float = TOLERANCE["float64"]
    steps_per_check: int = eqx.field(static=True, default=STEPS_PER_CHECK)

    def estimate_cost(self, item: SolverInput) -> Cost:
        markers = item.data.markers
        return Cost(markers.size / 2, MARKER_COPIES * markers.nbytes)

    def configure(self, backend: Backend) -> Self:
        steps = ACCELERATOR_STEPS_PER_CHECK if backend.is_accelerator else STEPS_PER_CHECK
        return dataclasses.replace(self, tolerance=TOLERANCE[backend.dtype], steps_per_check=steps)

    def get_fallback(self) -> "SparseGroupSolver | None":
        capacity = min(2 * self.capacity, self.cluster_count)
        return dataclasses.replace(self, capacity=capacity) if capacity > self.capacity else None

    def solve(self, data: PairedSample, arguments: PathArguments) -> tuple[PathSolution, jax.Array]:
        if self.has_missing:
            data = data._replace(markers=impute_row_means(data.markers, arguments.training_mask))
        problem = prepare(data, arguments.training_mask, self.standardize)
        tolerance = self.tolerance * arguments.tolerance_factor
        path = solve_path(
            problem,
            arguments.strengths,
            jnp.asarray(self.mix),
            tolerance,
            self.capacity,
            self.steps_per_check,
        )
        nonzero_counts = path.coef.any(axis=-1).sum(axis=-1)
        is_too_small = (nonzero_counts > arguments.max_load_factor * self.capacity) | (
            (nonzero_counts == self.capacity) & (path.violation > tolerance)
        )
        needs_fallback = is_too_small.any() & (self.capacity < self.cluster_count)
        status = get_solver_status(path.violation.max(), tolerance, needs_fallback)
        fixed, coef = jax.vmap(problem.to_user_units)(path.fixed, path.members, path.coef)
        return path._replace(fixed=fixed, coef=coef), status
