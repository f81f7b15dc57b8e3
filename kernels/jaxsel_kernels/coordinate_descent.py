"""Solvers of a penalized quadratic, given its Gram matrix.

Coordinate descent updates the coordinate with the largest KKT residual. Finding it costs no more
than updating the gradient, and no step is wasted on a coefficient that stays zero. FISTA updates
all coordinates at once. In both, the order of the columns does not matter, and a concave penalty
is replaced by its tangent, so a step descends whatever the curvature.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.fista import MAX_STEPS, Momentum, run_fista, run_fista_steps
from jaxsel_kernels.linalg import factor_gram, solve_lower
from jaxsel_kernels.loops import STEPS_PER_SYNCHRONIZATION
from jaxsel_kernels.penalties import AbstractPenalty, soft_threshold

# Problems are padded to a multiple of this many coordinates.
SIMD_WIDTH = 16
MAX_NEWTON_STEPS = 30
# Over-relaxation rises linearly to its maximum during the first passes.
MAX_OVER_RELAXATION = 0.7
OVER_RELAXATION_PASSES = 2
# FISTA's steps between checks on a path, which also cover the synchronizations of a pilot fit.
PATH_BLOCK_STEPS = STEPS_PER_SYNCHRONIZATION + 4

Vector = Float[Array, " k"]
Scalar = Float[Array, ""]


class SolverState(NamedTuple):
    """Coefficients, and the score there: the unpenalized objective's negative gradient."""

    coef: Vector
    score: Vector


class QuadraticProblem(NamedTuple):
    """It is solved when no KKT residual times its weight exceeds ``tolerance``.

    A coordinate of weight 0 is never updated.
    """

    gram: Float[Array, "k k"]
    weights: Vector
    penalty: AbstractPenalty
    strength: Scalar
    tolerance: Scalar

    def compute_residuals(self, state: SolverState) -> Vector:
        """Return the weighted KKT residuals."""
        return self.weights * compute_kkt_residuals(state, self.penalty, self.strength)

    def compute_max_residual(self, state: SolverState) -> Scalar:
        """Return the largest weighted KKT residual."""
        return jnp.max(self.compute_residuals(state))


class AbstractQuadraticSolver(eqx.Module):
    """The inner solver of penalized GEE and of the PGS grid."""

    # Slow convergence after this many passes indicates collinearity, and prompts a Newton step.
    passes_per_newton_step: ClassVar[int] = 200

    @abc.abstractmethod
    def run_passes(
        self, problem: QuadraticProblem, start: SolverState, max_passes: int = MAX_STEPS
    ) -> tuple[SolverState, Scalar]:
        """Return the solution, or the state after ``max_passes``, and its largest residual."""

    def solve(
        self, problem: QuadraticProblem, start: SolverState, max_passes: int = MAX_STEPS
    ) -> tuple[SolverState, Scalar]:
        """Call ``run_passes`` for a single problem."""
        return self.run_passes(problem, start, max_passes)

    def run_path(
        self, problems: QuadraticProblem, start: SolverState
    ) -> tuple[Float[Array, "path k"], Float[Array, " path"]]:
        """Return the coefficients and the largest residual at each strength, with warm starts.

        The ``strength`` and ``tolerance`` of ``problems`` are vectors.
        """

        def solve_point(state: SolverState, index: Array) -> tuple[SolverState, tuple]:
            state, residual = self.run_passes(_get_path_point(problems, index), state)
            return state, (state.coef, residual)

        return jax.lax.scan(solve_point, start, jnp.arange(problems.strength.size))[1]

    def run_round(
        self, problem: QuadraticProblem, start: SolverState, is_slow: Array
    ) -> tuple[SolverState, Scalar]:
        """Take a Newton step if ``is_slow``, and then up to ``passes_per_newton_step`` passes."""
        take_step = functools.partial(_take_newton_step, problem)
        start = jax.lax.cond(is_slow, take_step, lambda state: state, start)
        return self.solve(problem, start, self.passes_per_newton_step)

    def map_problems(self, function: Callable[[Array], Any], values: Array) -> Any:
        """Apply ``function``, which calls ``run_path``, to each of ``values``."""
        return jax.vmap(function)(values)


class CoordinateDescent(AbstractQuadraticSolver):
    """Greedy coordinate descent with over-relaxation. Its scalar loop suits a CPU."""

    passes_per_newton_step: ClassVar[int] = 20

    def run_passes(
        self, problem: QuadraticProblem, start: SolverState, max_passes: int = MAX_STEPS
    ) -> tuple[SolverState, Scalar]:
        gram = problem.gram

        def step(carry: tuple) -> tuple:
            count, (coef, score), index, _ = carry
            old = coef[index]
            new = _apply_coordinate_update(problem, old, score[index], gram[index, index])
            # Many steps indicate collinear columns, where over-relaxation converges faster.
            progress = count.astype(new.dtype) / (OVER_RELAXATION_PASSES * len(gram))
            relaxed = new + MAX_OVER_RELAXATION * jnp.minimum(progress, 1) * (new - old)
            new = jnp.where((relaxed * new > 0) & (old * new > 0), relaxed, new)
            coef = jnp.where(jnp.arange(coef.size) == index, new, coef)
            state = SolverState(coef, score - (new - old) * gram[index])
            return count + 1, state, *_find_maximum(problem.compute_residuals(state))

        def is_unfinished(carry: tuple) -> Bool[Array, ""]:
            return (carry[0] < max_passes * len(gram)) & (carry[3] > problem.tolerance)

        initial = jnp.array(0), start, *_find_maximum(problem.compute_residuals(start))
        _, state, _, max_residual = jax.lax.while_loop(is_unfinished, step, initial)
        return state, max_residual

    def solve(
        self, problem: QuadraticProblem, start: SolverState, max_passes: int = MAX_STEPS
    ) -> tuple[SolverState, Scalar]:
        return fuse_on_cpu(self.run_passes, problem, start, max_passes)

    def map_problems(self, function: Callable[[Array], Any], values: Array) -> Any:
        return fuse_on_cpu(jax.lax.map, function, values)


class FISTA(AbstractQuadraticSolver):
    """For problems that share a Gram matrix a step is one product, which suits an accelerator."""

    # A scoring step of one round synchronizes up to four times, in the loops that enclose it.
    passes_per_newton_step: ClassVar[int] = 4 * STEPS_PER_SYNCHRONIZATION

    def run_passes(
        self, problem: QuadraticProblem, start: SolverState, max_passes: int = MAX_STEPS
    ) -> tuple[SolverState, Scalar]:
        return run_fista(
            functools.partial(_try_fista_step, problem, jnp.diag(problem.gram), start),
            problem.compute_max_residual,
            start,
            problem.tolerance,
            max_passes,
            steps_per_check=STEPS_PER_SYNCHRONIZATION,
        )

    def run_path(
        self, problems: QuadraticProblem, start: SolverState
    ) -> tuple[Float[Array, "path k"], Float[Array, " path"]]:
        """One loop covers the path, so under ``vmap`` no problem waits at any strength.

        Last points with an infinite tolerance are padding, and get coefficients of 0.
        """
        length, diagonal = problems.strength.size, jnp.diag(problems.gram)
        point_count = jnp.sum(problems.tolerance < jnp.inf)

        def run_block(carry: tuple) -> tuple:
            index, step_count, momentum, path = carry
            problem, step_count = _get_path_point(problems, index), step_count + PATH_BLOCK_STEPS
            try_step = functools.partial(_try_fista_step, problem, diagonal, start)
            momentum = run_fista_steps(try_step, momentum, PATH_BLOCK_STEPS)
            residual = problem.compute_max_residual(momentum.current)
            is_current = jnp.arange(length) == index
            path = (
                jnp.where(is_current[:, None], momentum.current.coef, path[0]),
                jnp.where(is_current, residual, path[1]),
            )
            is_running = (residual > problem.tolerance) & (step_count < MAX_STEPS)
            restarted = Momentum.start(momentum.current, momentum.step_length)
            momentum = jax.tree.map(functools.partial(jnp.where, is_running), momentum, restarted)
            return index + ~is_running, step_count * is_running, momentum, path

        zero, residuals = jnp.zeros((), jnp.int32), jnp.zeros_like(problems.tolerance)
        path = jnp.outer(residuals, start.coef), residuals
        initial = zero, zero, Momentum.start(start, residuals[0] + 1), path
        return jax.lax.while_loop(lambda carry: carry[0] < point_count, run_block, initial)[3]

    def run_round(
        self, problem: QuadraticProblem, start: SolverState, is_slow: Array
    ) -> tuple[SolverState, Scalar]:
        """A branch or a check would synchronize, so every round does the same work."""
        stepped = _take_newton_step(problem, start)
        start = jax.tree.map(functools.partial(jnp.where, is_slow), stepped, start)
        momentum = run_fista_steps(
            functools.partial(_try_fista_step, problem, jnp.diag(problem.gram), start),
            Momentum.start(start, jnp.ones_like(problem.tolerance)),
            self.passes_per_newton_step,
        )
        return momentum.current, problem.compute_max_residual(momentum.current)


# The solver for each kind of device.
QUADRATIC_SOLVERS: dict[str, type[AbstractQuadraticSolver]] = {
    "cpu": CoordinateDescent,
    "accelerator": FISTA,
}


def solve_with_newton_steps(
    solver: AbstractQuadraticSolver, problem: QuadraticProblem, start: SolverState
) -> SolverState:
    """Run ``solver``, with a Newton step whenever collinear columns make it converge slowly."""

    def run_round(carry: tuple) -> tuple:
        return carry[0] + 1, *solver.run_round(problem, carry[1], is_slow=carry[0] > 0)

    def is_unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < MAX_NEWTON_STEPS) & (carry[2] > problem.tolerance)

    return jax.lax.while_loop(is_unfinished, run_round, (0, start, problem.tolerance + jnp.inf))[1]


def compute_kkt_residuals(state: SolverState, penalty: AbstractPenalty, strength: Array) -> Vector:
    """Return each coordinate's distance from its KKT condition; below 0, its slack."""
    gradient = _compute_penalty_gradient(state.coef, penalty, strength)
    return jnp.where(
        state.coef == 0, jnp.abs(state.score) - gradient, jnp.abs(state.score - gradient)
    )


def _get_path_point(problems: QuadraticProblem, index: Array) -> QuadraticProblem:
    return problems._replace(strength=problems.strength[index], tolerance=problems.tolerance[index])


def _try_fista_step(
    problem: QuadraticProblem,
    diagonal: Vector,
    start: SolverState,
    point: SolverState,
    step_length: Array,
) -> tuple[SolverState, Array]:
    gram = problem.gram
    # A step of length 1 is each coordinate's own optimum, so none need be longer.
    curvature = diagonal / step_length
    coef = _apply_coordinate_update(problem, point.coef, point.score, curvature)
    coef = jnp.where((problem.weights > 0) & (diagonal > 0), coef, start.coef)
    # Computed from `start`, the score accumulates no rounding error from step to step.
    new = SolverState(coef, start.score - (coef - start.coef) @ gram)
    change = coef - point.coef
    exceeds_curvature = change @ (point.score - new.score) > change @ (curvature * change)
    return new, (exceeds_curvature & (step_length * len(gram) > 1)) | (step_length > 1)


def _take_newton_step(problem: QuadraticProblem, state: SolverState) -> SolverState:
    """Step with the signs fixed, as far as the first coefficient that reaches zero."""
    gram, penalty, strength = problem.gram, problem.penalty, problem.strength
    is_active = state.coef != 0
    ridge = penalty.compute_ridge_weight(strength) * jnp.eye(len(gram), dtype=gram.dtype)
    factor = factor_gram(jnp.where(is_active & is_active[:, None], gram + ridge, 0))
    residuals = state.score - _compute_penalty_gradient(state.coef, penalty, strength)
    residuals = jnp.where(is_active, residuals, 0)
    direction = solve_lower(factor, solve_lower(factor, residuals), transpose=True)
    limits = jnp.where(direction * state.coef < 0, -state.coef / direction, jnp.inf)
    step_length = jnp.minimum(jnp.min(limits), 1)
    coef = jnp.where(limits <= step_length, 0, state.coef + step_length * direction)
    coef = jnp.where(jnp.all(jnp.isfinite(direction)), coef, state.coef)
    return SolverState(coef, state.score - (coef - state.coef) @ gram)


def _compute_penalty_gradient(coef: Vector, penalty: AbstractPenalty, strength: Array) -> Vector:
    """Return the penalty's derivative, which at zero is that from the right."""
    slope = penalty.compute_derivative(jnp.abs(coef), strength)
    return jnp.where(coef < 0, -slope, slope) + penalty.compute_ridge_weight(strength) * coef


def _apply_coordinate_update(
    problem: QuadraticProblem, coef: Array, score: Array, curvature: Array
) -> Array:
    """Return each coefficient's optimum with the others fixed."""
    threshold = problem.penalty.compute_derivative(jnp.abs(coef), problem.strength)
    ridge_weight = problem.penalty.compute_ridge_weight(problem.strength)
    return soft_threshold(curvature * coef + score, threshold) / (curvature + ridge_weight)


def _find_maximum(values: Vector) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """Return the index of about the largest value, and that value to two digits or more.

    A positive float's bits sort as an integer, so with the index in the last of them one
    vectorized maximum does the work of XLA's scalar argmax.
    """
    mask = (1 << (values.size - 1).bit_length()) - 1
    bits = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    packed = (bits & ~mask) | jnp.arange(values.size, dtype=jnp.int32)
    while packed.size > SIMD_WIDTH:
        packed = jnp.pad(packed, (0, -packed.size % SIMD_WIDTH))
        parts = next(
            n
            for n in (8, 7, 6, 5, 4, 3, 2, packed.size // SIMD_WIDTH)
            if packed.size // SIMD_WIDTH % n == 0
        )
        packed = functools.reduce(jnp.maximum, jnp.split(packed, parts))
    best = jnp.maximum(jnp.max(packed), 0)
    return best & mask, jax.lax.bitcast_convert_type(best & ~mask, jnp.float32).astype(values.dtype)
