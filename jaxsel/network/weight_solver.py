"""Network GLS for a sweep: from residual rows to the chosen weights, in one compiled call.

Only the final weights leave the device. They are chosen by every criterion and in both units, which
costs little beside the paths, so that all the methods that fit a replicate share one call.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxsel.network.correlations import (
    DEFAULT_STRENGTH_COUNT,
    build_problem,
    compute_column_sds,
    compute_correlations,
    compute_default_strengths,
)
from jaxsel.network.criteria import compute_information_criteria, find_first_minimum
from jaxsel.network.options import NetworkOptions
from jaxsel.network.paths import MAX_WHOLE_PATH_NODES, PathContext, estimate_path_cost
from jaxsel.network.responses import Regressions, assign_row_folds
from jaxsel.network.solvers import AbstractPathSolver, create_solver
from jaxsel.network.weights import (
    WeightEstimates,
    compute_candidate_sds,
    cross_fit_weights,
    normalize_weights,
)
from jaxsel.runtime.algorithm import Cost
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.graph.path import GraphSolution, PathProblem
from jaxsel_kernels.status import Status, get_solver_status

CRITERIA = ("aic", "bic", "variance", "cv")
# All of a replicate's paths are in memory at once. Past this size they are solved separately.
MAX_REPLICATE_BYTES = 2**30


class Residuals(NamedTuple):
    """``Regressions.rows`` and the responses' SDs, divided by a number that suits float32."""

    rows: Any
    response_sds: Any


class Choices(NamedTuple):
    """Results by unit, the responses' own and then SDs, and by each of ``CRITERIA``.

    ``fold_weights`` are those of the cross-fitted choice in SDs.
    """

    weights: Any
    variances: Any
    strengths: Any
    edge_counts: Any
    fold_weights: Any


class Choice(NamedTuple):
    """One method's result. ``weights`` has one strength, and ``fold_labels`` index its folds."""

    weights: WeightEstimates
    fold_labels: np.ndarray
    strength: float
    edge_count: int


class WeightSolver(AbstractSolver):
    """Solves ``Residuals`` into ``Choices``. With 0 ``folds`` there is no cross-fitted choice."""

    path_solver: AbstractPathSolver
    l1_ratio: float
    strengths: tuple[float, ...] | None = eqx.field(static=True)
    folds: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    is_accelerator: bool = eqx.field(static=True, default=False)

    def estimate_cost(self, item: SolverInput) -> Cost:
        rows, strength_count = item.arguments.rows, len(self.strengths or ())
        cost = estimate_path_cost(rows.shape[1], max(strength_count, DEFAULT_STRENGTH_COUNT))
        path_count = 1 + min(self.folds, len(rows))
        return cost._replace(
            workload=path_count * cost.workload,
            peak_bytes=path_count * (cost.peak_bytes + 2 * rows.nbytes),
        )

    def configure(self, backend: Backend) -> Self:
        return dataclasses.replace(self, is_accelerator=True) if backend.is_accelerator else self

    def solve(self, data: None, arguments: Residuals) -> tuple[Choices, Array]:
        rows, response_sds = arguments
        if self.strengths is None:
            strengths = compute_default_strengths(rows, self.l1_ratio)
        else:
            strengths = jnp.array(self.strengths, rows.dtype)
        fold_labels = assign_row_folds(len(rows), self.folds or 1, self.seed)
        is_training = fold_labels != np.arange(-1, min(self.folds, len(rows)))[:, None]
        samples, row_counts = is_training[:, :, None] * rows, is_training.sum(axis=1)
        # The order is static, since the default strengths decrease.
        ranks = np.array(self.strengths or -np.arange(strengths.size))
        order = np.argsort(-ranks, kind="stable")
        paths = jax.vmap(self._solve_path, (0, None))(samples, strengths[order])
        if (order[1:] < order[:-1]).any():
            paths = jax.tree.map(lambda x: x[:, order.argsort()], paths)

        precisions = paths.precision[0]
        edge_counts = jnp.count_nonzero(jnp.triu(precisions, 1), axis=(1, 2))
        deviances = jnp.sum(precisions * compute_correlations(rows), (1, 2)) - paths.log_det[0]
        criteria = compute_information_criteria(deviances, edge_counts, len(rows))
        is_connected = _find_connected_pairs(precisions[ranks.argsort()[ranks.size // 2]] != 0)

        def choose(rows: Array, sds: Array) -> Choices:
            row_sums = jnp.einsum("klij,kcj->kcli", paths.precision, 1 / sds) / sds[:, :, None]
            weights = normalize_weights(row_sums[0, 0])
            covariance = jnp.where(is_connected, rows.T @ rows / len(rows), 0)
            variances = jnp.sum(weights @ covariance * weights, axis=1)
            plug_in = WeightEstimates(weights, variances, weights[:, None])
            cross_fit = cross_fit_weights(rows, fold_labels, row_sums) if self.folds else plug_in
            scores = criteria | {"variance": variances, "cv": cross_fit.variances}
            indices = jax.vmap(find_first_minimum)(jnp.stack([scores[x] for x in CRITERIA]))
            return Choices(
                weights=jnp.vstack([weights[indices[:-1]], cross_fit.weights[indices[-1]]]),
                variances=jnp.append(variances[indices[:-1]], cross_fit.variances[indices[-1]]),
                strengths=strengths[indices],
                edge_counts=edge_counts[indices],
                fold_weights=cross_fit.fold_weights[indices[-1]],
            )

        sds = jax.vmap(compute_column_sds)(samples) * np.sqrt(len(rows) / row_counts)[:, None]
        candidates = [compute_candidate_sds(sds, row_counts, x) for x in (None, response_sds)]
        choices = jax.vmap(choose)(jnp.stack([rows, rows / response_sds]), jnp.stack(candidates))
        residual = jnp.where((choices.variances > 0).all(), paths.residual.max(), jnp.nan)
        status = get_solver_status(residual, self.path_solver.get_tolerance(rows.dtype))
        return choices._replace(fold_weights=choices.fold_weights[1]), status

    def _solve_path(self, rows: Array, strengths: Array) -> GraphSolution:
        """Return the path of ``rows``, without padding and in the nodes' original order."""

        def solve(solver: AbstractPathSolver, problem: PathProblem) -> GraphSolution:
            start = solver.init_state(problem.sample)
            return solver.solve_path(problem, start, self.is_accelerator)[1]

        tolerance = self.path_solver.get_tolerance(rows.dtype)
        problem, order = build_problem(rows, strengths, tolerance, rows.dtype)
        # The CPU's methods skip zeros, so they cannot be vmapped.
        solve_problem = solve if self.is_accelerator else sequential_vmap(solve)
        path, inverse_order = solve_problem(self.path_solver, problem), order.argsort()
        padding = jnp.diagonal(path.precision, axis1=1, axis2=2)[:, order.size :]
        return path._replace(
            precision=path.precision[:, inverse_order[:, None], inverse_order],
            log_det=path.log_det - jnp.log(padding).sum(axis=1),
        )


def request_chosen_weights(
    regressions: Regressions, options: NetworkOptions, seed: int, context: PathContext
) -> FitCoroutine[Choice | None]:
    """Return the choice of ``estimate_network``, or None where only that can make or refuse it."""
    rows, is_cross_fitted = regressions.rows, options.variance == "cross_fit"
    if (options.power, options.components) != (None, None) or not regressions.slopes.size:
        return None
    strengths = None if options.strengths is None else tuple(np.ravel(options.strengths).tolist())
    key = create_solver(options), float(options.l1_ratio), strengths
    solutions = context.cache.setdefault(key, {})
    # The plug-in needs only the path of all rows, which every solution has.
    folds = options.folds if is_cross_fitted else next(iter(solutions), 0)
    scale = regressions.response_sds.max()
    if folds not in solutions:
        solver = _get_solver(*key, folds, seed)
        item = SolverInput(None, Residuals(rows / scale, regressions.response_sds / scale))
        is_large = solver.estimate_cost(item).peak_bytes > MAX_REPLICATE_BYTES
        if is_large or rows.shape[1] > MAX_WHOLE_PATH_NODES:
            return None
        (solutions[folds],) = yield Request(solver, [item])
    if solutions[folds].status != Status.CONVERGED:
        return None

    choices = solutions[folds].value
    criterion = "cv" if is_cross_fitted else options.criterion or "bic"
    index = int(options.standardize), CRITERIA.index(criterion)
    weights = choices.weights[index].astype(float)[None]
    variance = float(choices.variances[index]) * (1 if options.standardize else scale**2)
    fold_weights, fold_labels = weights, np.zeros(len(rows), int)
    if is_cross_fitted and options.standardize:
        fold_weights, fold_labels = choices.fold_weights, assign_row_folds(len(rows), folds, seed)
    return Choice(
        weights=WeightEstimates(weights, np.array([variance]), fold_weights[None]),
        fold_labels=fold_labels,
        strength=choices.strengths[index],
        edge_count=choices.edge_counts[index],
    )


# The executor compares identical algorithms faster than equal ones.
_get_solver = functools.lru_cache(WeightSolver)


def _find_connected_pairs(is_adjacent: Array) -> Array:
    """Tell which nodes a path joins. Each product doubles the length of the paths considered."""

    def square(_: int, is_joined: Array) -> Array:
        return is_joined.astype(jnp.float32) @ is_joined.astype(jnp.float32) > 0

    return jax.lax.fori_loop(0, len(is_adjacent).bit_length(), square, is_adjacent)
