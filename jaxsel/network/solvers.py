"""The solvers of a regularization path: which kernel to call next, and from what state."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxsel.network.blocks import find_blocks
from jaxsel.network.options import PathOptions
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels.graph import glasso, nodewise
from jaxsel_kernels.graph.glasso import PrimalDualState
from jaxsel_kernels.graph.neighbours import MIN_LARGE_NODES
from jaxsel_kernels.graph.path import GraphSolution, PathProblem, solve_sequentially

# From this limit on the KKT residual, a large graph is tried in float32, which is twice as fast.
MIN_FLOAT32_TOLERANCE = 5e-4
# The fraction of that limit that is left for rounding errors.
ROUNDING_FRACTION = 0.1

_glasso_kernel = CompiledFunction(glasso.solve)
_nodewise_kernel = CompiledFunction(nodewise.solve)


@dataclass(frozen=True)
class AbstractPathSolver(abc.ABC):
    """Equal solvers give equal paths. The tolerances are limits on the KKT residual."""

    float64_tolerance: float
    float32_tolerance: float

    @abc.abstractmethod
    def init_state(self, sample: Any) -> Any:
        """Return the state at the empty graph, for one correlation matrix or a stack of them."""

    @abc.abstractmethod
    def solve_path(
        self, problem: PathProblem, start: Any, is_accelerator: bool
    ) -> tuple[Any, GraphSolution]:
        """Return the last state, and the solutions up to the first that fails. This is traced."""

    @abc.abstractmethod
    def solve_each_strength(
        self, problem: PathProblem, backend: Backend
    ) -> Iterator[GraphSolution]:
        """Yield each strength's solution as host arrays, from separate calls on a CPU."""

    def get_tolerance(self, dtype: Any) -> float:
        """Return the tolerance in ``dtype``."""
        return self.float64_tolerance if dtype == "float64" else self.float32_tolerance


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NodewiseSolver(AbstractPathSolver):
    """Each node's regression on the others. See ``nodewise.solve``."""

    mix: float
    uses_or_rule: bool

    def init_state(self, sample: Any) -> Any:
        return sample.__array_namespace__().zeros_like(sample)

    def solve_path(
        self, problem: PathProblem, start: Any, is_accelerator: bool
    ) -> tuple[Any, GraphSolution]:
        if is_accelerator:
            return nodewise.solve_path_in_one_loop(problem, start, self.mix, self.uses_or_rule)
        solve_strength = functools.partial(
            nodewise.solve, mix=self.mix, uses_or_rule=self.uses_or_rule
        )
        return solve_sequentially(solve_strength, problem, start)

    def solve_each_strength(
        self, problem: PathProblem, backend: Backend
    ) -> Iterator[GraphSolution]:
        state, sample = self.init_state(problem.sample), backend.transfer_to_device(problem.sample)
        for strengths in itertools.pairwise(problem.strengths):
            current = PathProblem(sample, np.array(strengths), problem.tolerance)
            state, solution = _nodewise_kernel(backend, current, state, self.mix, self.uses_or_rule)
            yield GraphSolution(*map(np.asarray, solution))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GlassoSolver(AbstractPathSolver):
    """The graphical lasso. See ``glasso.solve``."""

    penalize_diagonal: bool

    def init_state(self, sample: Any) -> PrimalDualState:
        xp = sample.__array_namespace__()
        identities = xp.broadcast_to(xp.eye(sample.shape[-1], dtype=sample.dtype), sample.shape)
        ratios = xp.full(sample.shape[:-2], np.inf, sample.dtype)
        return PrimalDualState(covariance=identities, precision=identities, tolerance_ratio=ratios)

    def solve_path(
        self, problem: PathProblem, start: PrimalDualState, is_accelerator: bool
    ) -> tuple[PrimalDualState, GraphSolution]:
        if is_accelerator:
            return glasso.solve_path_in_one_loop(problem, start, self.penalize_diagonal)
        solve_strength = functools.partial(glasso.solve, penalize_diagonal=self.penalize_diagonal)
        return solve_sequentially(solve_strength, problem, start)

    def solve_each_strength(
        self, problem: PathProblem, backend: Backend
    ) -> Iterator[GraphSolution]:
        state, can_split = self.init_state(problem.sample), True
        tries_float32 = (
            len(problem.sample) >= MIN_LARGE_NODES
            and backend.dtype == "float64"
            and problem.tolerance >= MIN_FLOAT32_TOLERANCE
        )
        for previous, strength in itertools.pairwise(problem.strengths):
            blocks = find_blocks(problem.sample, strength) if can_split else None
            can_split = blocks is not None
            solve = self._solve if blocks is None else functools.partial(self._solve_blocks, blocks)
            methods = [glasso.solve_block_coordinate_descent, glasso.solve_dual_projected_gradient]
            is_dense = glasso.is_dense(np.asarray(state.precision))
            method, other_method = reversed(methods) if is_dense else methods
            current = problem._replace(strengths=np.array([previous, strength]))
            if tries_float32:
                result = None if is_dense else _try_float32(solve, current, state, backend)
                if result is not None:
                    state, solution = result
                    yield solution
                    continue
                tries_float32, state = False, jax.tree.map(lambda x: np.asarray(x, float), state)
            state, solution = solve(current, state, method, backend)
            # Each method solves some ill-conditioned problems that the other does not.
            if not solution.residual <= problem.tolerance:
                current = problem._replace(strengths=np.array([problem.strengths[0], strength]))
                retry = solve(current, self.init_state(problem.sample), other_method, backend)
                if not np.nan_to_num(retry[1].residual, nan=np.inf) >= solution.residual:
                    state, solution = retry
            yield solution

    def _solve(
        self, problem: PathProblem, start: PrimalDualState, method: glasso.Method, backend: Backend
    ) -> tuple[PrimalDualState, GraphSolution]:
        state, solution = _glasso_kernel(
            backend, problem, start, self.penalize_diagonal, method=method
        )
        return state, GraphSolution(*map(np.asarray, solution))

    def _solve_blocks(
        self,
        blocks: list[tuple[np.ndarray, int]],
        problem: PathProblem,
        start: PrimalDualState,
        method: glasso.Method,
        backend: Backend,
    ) -> tuple[PrimalDualState, GraphSolution]:
        """Solve one group of connected components at a time."""
        sample, diagonal = problem.sample, 1 + self.penalize_diagonal * problem.strengths[1]
        identity = np.eye(len(sample), dtype=sample.dtype)
        state = start._replace(covariance=identity * diagonal, precision=identity / diagonal)
        residual, log_det = np.zeros(()), -len(sample) * np.log(diagonal)

        def extract_block(matrix: np.ndarray) -> np.ndarray:
            block = np.eye(size, dtype=sample.dtype)
            block[unpadded] = matrix[indices]
            return block

        for nodes, size in blocks:
            indices, unpadded = np.ix_(nodes, nodes), np.s_[: nodes.size, : nodes.size]
            block_problem = problem._replace(sample=extract_block(sample))
            block_start = start._replace(
                covariance=extract_block(start.covariance), precision=extract_block(start.precision)
            )
            block_state, solution = self._solve(block_problem, block_start, method, backend)
            state.covariance[indices] = np.asarray(block_state.covariance)[unpadded]
            state.precision[indices] = np.asarray(block_state.precision)[unpadded]
            residual = np.maximum(residual, solution.residual)
            log_det += solution.log_det + size * np.log(diagonal)
        return state, GraphSolution(state.precision, residual, log_det)


def _try_float32(
    solve: Callable[..., Any], problem: PathProblem, start: PrimalDualState, backend: Backend
) -> tuple[PrimalDualState, GraphSolution] | None:
    """Return a solution in float32 if it meets the tolerance despite the rounding of its check."""
    state, solution = solve(
        problem._replace(tolerance=(1 - ROUNDING_FRACTION) * problem.tolerance),
        start,
        glasso.solve_block_coordinate_descent,
        replace(backend, dtype="float32"),
    )
    # To first order, an error E in the precision P changes its inverse W by W E W.
    covariance = np.asarray(state.covariance)
    amplification = np.einsum("ij,ij->i", covariance, covariance).max()
    error = np.finfo(np.float32).eps * solution.precision.diagonal().max() * amplification
    solution = solution._replace(residual=np.asarray(solution.residual + error))
    return (state, solution) if solution.residual <= problem.tolerance else None


def create_solver(options: PathOptions) -> AbstractPathSolver:
    """Return the solver that ``options.method`` names."""
    tolerances = {f"{x}_tolerance": options.get_tolerance(x) for x in ("float64", "float32")}
    if options.method == "glasso":
        return GlassoSolver(**tolerances, penalize_diagonal=bool(options.penalize_diagonal))
    return NodewiseSolver(
        **tolerances, mix=float(options.l1_ratio), uses_or_rule=options.method == "mb"
    )
