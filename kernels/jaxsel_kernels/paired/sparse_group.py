"""The logistic sparse-group lasso (Simon et al., 2013) along a path of strengths.

It minimizes the mean negative log-likelihood plus, for each cluster of m markers,
``strength * (mix * |β|₁ + (1 - mix) * √m * |β|₂)``. Each round checks the KKT conditions of all
clusters, then runs accelerated proximal gradient steps on those with the largest violations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.fista import run_fista
from jaxsel_kernels.paired.model import CaseControl, Problem
from jaxsel_kernels.penalties import soft_threshold

MAX_ROUNDS = 30

Coefficients = Float[Array, "clusters width"]


class Penalty(NamedTuple):
    """The weight on each marker's absolute value, and on each cluster's norm."""

    lasso: Float[Array, ""]
    group: Float[Array, "clusters 1"]

    def apply_proximal(self, coef: Coefficients, step: Array) -> Coefficients:
        """Apply the proximal operator."""
        coef = soft_threshold(coef, step * self.lasso)
        norm = _compute_norms(coef)
        return coef * jnp.where(norm > step * self.group, 1 - step * self.group / norm, 0)

    def compute_violations(
        self, coef: Coefficients, score: Coefficients
    ) -> Float[Array, " clusters"]:
        """Return each cluster's distance from its KKT conditions; below 0, its slack."""
        norm, excess = _compute_norms(coef), soft_threshold(score, self.lasso)
        subgradient_residual = score - self.lasso * jnp.sign(coef) - self.group * coef / norm
        active_violation = _compute_norms(jnp.where(coef == 0, excess, subgradient_residual))
        slack = jnp.minimum(jnp.max(jnp.abs(score), axis=1, keepdims=True) - self.lasso, 0)
        return jnp.where(norm > 0, active_violation, _compute_norms(excess) - self.group + slack)[
            :, 0
        ]


class PathSolution(NamedTuple):
    """Scaled coefficients, which are zero except for ``members``, and every row's log odds.

    ``violation`` is the largest distance from a KKT condition, as a fraction of the strength.
    """

    fixed: Float[Array, " fixed"]
    members: Int[Array, " capacity"]
    coef: Float[Array, "capacity width"]
    predictor: Float[Array, " rows"]
    violation: Float[Array, ""]
    largest_score: Float[Array, ""]


class _ScoredSolution(NamedTuple):
    solution: PathSolution
    score: Coefficients
    fixed_score: Float[Array, " fixed"]


def solve_path(
    problem: Problem,
    strengths: Float[Array, " path"],
    mix: Array,
    tolerance: Array,
    capacity: int,
    steps_per_check: int,
) -> PathSolution:
    """Solve at each strength, starting from the last, with at most ``capacity`` clusters in."""
    data, dtype = problem.data, problem.data.signs.dtype
    sizes = jnp.sum(problem.marker_units > 0, axis=1, keepdims=True).astype(dtype)
    # Reading all markers is most of a wide path's time. For non-members, float32 suffices.
    markers_float32 = data.markers.reshape(-1, data.signs.size).astype(jnp.float32).T

    def attach_scores(solution: PathSolution) -> _ScoredSolution:
        residual = _compute_residual(data, solution.predictor)
        score = (residual.astype(jnp.float32) @ markers_float32).astype(dtype)
        exact = data.markers[solution.members] @ residual
        score = score.reshape(sizes.size, -1).at[solution.members].set(exact)
        return _ScoredSolution(solution, score, data.fixed @ residual)

    def solve_at_strength(
        start: _ScoredSolution, strength: Array
    ) -> tuple[_ScoredSolution, PathSolution]:
        penalty = Penalty(strength * mix, strength * (1 - mix) * jnp.sqrt(sizes))

        def check_optimality(current: _ScoredSolution) -> _ScoredSolution:
            """Measure the violation, and choose the members for another round."""
            solution, score, fixed_score = current
            coef = jnp.zeros_like(score).at[solution.members].set(solution.coef)
            violations = penalty.compute_violations(coef, score)
            max_violation = jnp.maximum(jnp.max(violations), jnp.max(jnp.abs(fixed_score)))
            priority = jnp.where(jnp.any(coef != 0, axis=1), jnp.inf, violations)
            members = jax.lax.top_k(priority.astype(jnp.float32), capacity)[1]
            solution = solution._replace(
                members=members,
                coef=coef[members],
                violation=max_violation / strength,
                largest_score=jnp.max(jnp.abs(score)),
            )
            return current._replace(solution=solution)

        def run_round(carry: tuple[int, _ScoredSolution]) -> tuple[int, _ScoredSolution]:
            count, (solution, *_) = carry
            member_penalty = penalty._replace(group=penalty.group[solution.members])
            columns = jnp.concatenate([data.fixed, data.get_columns(solution.members)])
            solution = _solve_fista(
                columns, data, member_penalty, solution, tolerance * strength / 2, steps_per_check
            )
            return count + 1, check_optimality(attach_scores(solution))

        def is_unfinished(carry: tuple[int, _ScoredSolution]) -> Bool[Array, ""]:
            solution = carry[1].solution
            # At capacity, further rounds would change nothing.
            is_at_capacity = jnp.all(jnp.any(solution.coef != 0, axis=1)) & (capacity < sizes.size)
            return (carry[0] < jnp.where(is_at_capacity, 1, MAX_ROUNDS)) & (
                solution.violation > tolerance
            )

        last = jax.lax.while_loop(is_unfinished, run_round, (0, check_optimality(start)))[1]
        return last, last.solution

    zero = jnp.zeros((), dtype)
    coef = jnp.zeros((capacity, data.markers.shape[1]), dtype)
    members, fixed = jnp.arange(capacity, dtype=jnp.int32), jnp.zeros_like(problem.fixed_units)
    empty = PathSolution(
        fixed, members, coef, jnp.zeros_like(data.signs), violation=zero, largest_score=zero
    )
    return jax.lax.scan(solve_at_strength, attach_scores(empty), strengths)[1]


class _Iterate(NamedTuple):
    coef: Float[Array, " columns"]
    predictor: Float[Array, " rows"]


def _solve_fista(
    columns: Float[Array, "columns rows"],
    data: CaseControl,
    penalty: Penalty,
    start: PathSolution,
    tolerance: Array,
    steps_per_check: int,
) -> PathSolution:
    n_fixed, transposed = start.fixed.size, columns.T

    def split_coefficients(values: Array) -> tuple[Array, Coefficients]:
        return values[:n_fixed], values[n_fixed:].reshape(start.coef.shape)

    def try_step(extrapolated: _Iterate, step_size: Array) -> tuple[_Iterate, Array]:
        residual = _compute_residual(data, extrapolated.predictor)
        fixed, markers = split_coefficients(extrapolated.coef + step_size * (residual @ transposed))
        coef = jnp.append(fixed, penalty.apply_proximal(markers, step_size))
        new, change = _Iterate(coef, coef @ columns), coef - extrapolated.coef
        curvature = (residual - _compute_residual(data, new.predictor)) @ (
            new.predictor - extrapolated.predictor
        )
        return new, step_size * curvature > change @ change

    def compute_violation(point: _Iterate) -> Array:
        fixed_score, score = split_coefficients(
            _compute_residual(data, point.predictor) @ transposed
        )
        max_violation = jnp.max(
            penalty.compute_violations(split_coefficients(point.coef)[1], score)
        )
        return jnp.maximum(max_violation, jnp.max(jnp.abs(fixed_score)))

    first = _Iterate(jnp.append(start.fixed, start.coef), start.predictor)
    point, _ = run_fista(
        try_step, compute_violation, first, tolerance, steps_per_check=steps_per_check
    )
    fixed, coef = split_coefficients(point.coef)
    return start._replace(fixed=fixed, coef=coef, predictor=point.predictor)


def _compute_residual(data: CaseControl, predictor: Array) -> Float[Array, " rows"]:
    """Return the gradient in ``predictor`` of the mean log likelihood of the training rows."""
    residual = data.likelihood.compute_residual(data.response, predictor)
    return data.row_mask * residual / jnp.sum(data.row_mask)


def _compute_norms(coef: Coefficients) -> Float[Array, "clusters 1"]:
    return jnp.sqrt(jnp.sum(coef**2, axis=1, keepdims=True))
