"""A precision matrix from each node's penalized regression on the others."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxsel_kernels.coordinate_descent import (
    FISTA,
    QuadraticProblem,
    SolverState,
    compute_kkt_residuals,
)
from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.graph.neighbours import (
    MIN_LARGE_NODES,
    Index,
    Matrix,
    Scalar,
    limit_tolerance,
    regress_node,
    set_at_index,
)
from jaxsel_kernels.graph.path import MAX_ROUNDS, GraphSolution, PathProblem, tighten_tolerance
from jaxsel_kernels.linalg import cholesky
from jaxsel_kernels.penalties import L1L2

MAX_PASSES = 2000
# The regressions are solved to this fraction of the tolerance.
INNER_TOLERANCE_FRACTION = 0.25
MIN_INFLATION = 0.02
MAX_INFLATIONS = 30


def regress_sequentially(
    sample: Matrix, coefs: Matrix, mix: Scalar, strength: Scalar, tolerance: Scalar
) -> SolverState:
    """Solve one regression at a time by coordinate descent, which suits a CPU."""
    ridge = L1L2(mix).compute_ridge_weight(strength)
    # A large problem is first solved in float32, which leaves few passes to run in float64.
    grams = [sample]
    if len(sample) >= MIN_LARGE_NODES and sample.dtype != jnp.float32:
        grams.insert(0, sample.astype(jnp.float32))

    def update_node(node: Index, fits: SolverState) -> SolverState:
        fit = SolverState(coefs[node], sample[node])
        for gram in grams:
            fit = regress_node(
                gram=gram,
                target=gram[node],
                coef=fit.coef.astype(gram.dtype),
                node=node,
                strength=jnp.asarray(mix * strength, gram.dtype),
                ridge=jnp.asarray(ridge, gram.dtype),
                tolerance=limit_tolerance(tolerance, gram.dtype),
                max_passes=MAX_PASSES,
                stride_index=0,
                uses_line_search=gram is not sample,
            )
        return jax.tree.map(lambda matrix, row: set_at_index(matrix, node, row), fits, fit)

    node_count, initial = jnp.uint32(len(sample)), SolverState(coefs, sample)
    return fuse_on_cpu(lambda: jax.lax.fori_loop(jnp.uint32(0), node_count, update_node, initial))


def solve_path_in_one_loop(
    problem: PathProblem, start: Matrix, mix: ArrayLike, uses_or_rule: ArrayLike
) -> tuple[Matrix, GraphSolution]:
    """Apply ``solve`` along the path by FISTA, whose matrix products suit an accelerator."""
    sample = problem.sample
    strengths = problem.get_strength(jnp.arange(problem.strengths.size - 1))
    penalty = L1L2(jnp.asarray(mix, sample.dtype))
    tolerances = jnp.full_like(strengths, INNER_TOLERANCE_FRACTION * problem.tolerance)

    def solve_node(state: SolverState, is_other_node: Array) -> tuple[Array, Array]:
        problems = QuadraticProblem(sample, is_other_node, penalty, strengths, tolerances)
        return FISTA().run_path(problems, state)

    coefs, residuals = jax.vmap(solve_node, out_axes=1)(
        SolverState(start, sample - start @ sample), 1 - jnp.eye(len(sample), dtype=sample.dtype)
    )
    build_solution = jax.vmap(_build_solution, (None, 0, 0, None))
    return coefs[-1], build_solution(sample, coefs, residuals.max(axis=1), uses_or_rule)


def solve(
    problem: PathProblem, start: Matrix, mix: ArrayLike, uses_or_rule: ArrayLike
) -> tuple[Matrix, GraphSolution]:
    """Solve the problem's second strength. The residual is that of the regressions.

    The state is the coefficients, with one row per node. An edge needs one of its two coefficients
    if ``uses_or_rule``, and otherwise both.
    """
    sample, strength, tolerance = problem.sample, problem.strengths[1], problem.tolerance
    mix = jnp.asarray(mix, sample.dtype)

    def run_round(carry: tuple) -> tuple:
        count, coefs, _, inner_tolerance = carry
        fits = regress_sequentially(sample, coefs, mix, strength, inner_tolerance)
        violations = compute_kkt_residuals(fits, L1L2(mix), strength)
        residual = jnp.max((1 - jnp.eye(len(sample), dtype=sample.dtype)) * violations)
        inner_tolerance = tighten_tolerance(inner_tolerance, residual, tolerance)
        return count + 1, fits.coef, residual, inner_tolerance

    initial = 0, start, tolerance + jnp.inf, INNER_TOLERANCE_FRACTION * tolerance
    _, coefs, residual, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < MAX_ROUNDS) & (carry[2] > tolerance), run_round, initial
    )
    return coefs, _build_solution(sample, coefs, residual, uses_or_rule)


def _build_solution(
    sample: Matrix, coefs: Matrix, residual: Scalar, uses_or_rule: ArrayLike
) -> GraphSolution:
    """Return the precision matrix that the regressions imply, with their KKT ``residual``."""
    # At the solution this is the residual variance plus the penalty (van de Geer et al., 2014).
    sds = jnp.sqrt(1 - jnp.sum(sample * coefs, axis=1))
    directed = -coefs * sds / sds[:, None]
    product = directed * directed.T
    geometric_mean = jnp.where(product > 0, jnp.sign(directed) * jnp.sqrt(product), 0)
    off_diagonal = jnp.where(uses_or_rule, (directed + directed.T) / 2, geometric_mean)
    scaled_precision, log_det = _make_definite(off_diagonal)
    log_det -= 2 * jnp.sum(jnp.log(sds))
    residual = jnp.where(jnp.isfinite(log_det), residual, jnp.nan)
    return GraphSolution(scaled_precision / jnp.outer(sds, sds), residual, log_det)


def _make_definite(off_diagonal: Matrix) -> tuple[Matrix, Scalar]:
    """Return ``I + off_diagonal``, shrunk until safely definite, and its log determinant.

    Separate regressions need not agree with any one distribution. Shrinking keeps their graph.
    """
    identity = jnp.eye(len(off_diagonal), dtype=off_diagonal.dtype)

    def try_inflation(carry: tuple) -> tuple:
        count, _, previous_log_det, _ = carry
        inflation = jnp.where(count > 0, MIN_INFLATION * 2 ** (count - 1), 0)
        factor = cholesky(identity + off_diagonal / (1 + inflation))
        log_det = 2 * jnp.sum(jnp.log(jnp.diag(factor)))
        # The first inflation that works may leave the matrix nearly singular, so take one more.
        is_safe = jnp.isfinite(jnp.where(count > 0, previous_log_det, log_det))
        return count + 1, inflation, log_det, is_safe

    zero = jnp.zeros((), off_diagonal.dtype)
    _, inflation, log_det, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < MAX_INFLATIONS) & ~carry[3],
        try_inflation,
        (zero, zero, zero, jnp.bool_(False)),
    )
    return identity + off_diagonal / (1 + inflation), log_det
