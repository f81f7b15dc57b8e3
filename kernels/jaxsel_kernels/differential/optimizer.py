"""Minimizing the REML criterion over positive semidefinite covariance matrices.

Fisher scoring on the variances, which is exact for balanced data, comes first. Newton's method then
works on the symmetric square root of their matrix, for which the boundary is an ordinary minimum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.differential.algebra import (
    embed_diagonal,
    invert,
    multiply,
    multiply_vector,
    transpose,
)
from jaxsel_kernels.differential.likelihood import Evaluation, Problem, evaluate_criterion
from jaxsel_kernels.linalg import eigh
from jaxsel_kernels.loops import iterate_while

SCORING_STEPS = 2
MAX_STEPS = 200
# Newton's decrement, twice the predicted fall of the criterion, at which a marker stops, and the
# largest that counts as converged if rounding error keeps it from stopping.
TOLERANCE = 1e-9
MAX_CONVERGED_DECREMENT = 1e-5
CRITERION_NOISE = 1e-6
# A root of 0 is always a stationary point, so scoring stays this far from it.
MIN_START_VARIANCE = 1e-4
# Beyond this ratio to the residual variance, the residual variance is at its bound of 0.
MAX_VARIANCE = 1e8
MIN_SCALE_RATIO = 0.01
MIN_TRUST_RADIUS = 0.3
# A variance that the data do not identify gets a huge sampling variance instead of a NaN.
RIDGE = 1e-10


class Optimum(NamedTuple):
    """The estimated variances, their covariance by the observed information, and the decrement."""

    variances: Float[Array, "r markers"]
    covariance: Float[Array, "r r markers"]
    decrement: Float[Array, " markers"]
    point: Evaluation


class _State(NamedTuple):
    step_count: Array
    is_done: Array
    roots: Array
    accepted_roots: Array
    accepted_criterion: Array
    optimum: Optimum


def get_regular_information(point: Evaluation) -> Float[Array, "r r markers"]:
    """Return the expected second derivatives, with the ridge that makes them invertible."""
    return point.information + embed_diagonal(RIDGE * point.magnitudes)


def minimize_criterion(problem: Problem, block_steps: int) -> Optimum:
    """Return each marker's REML estimate. ``block_steps`` is as for ``iterate_while``."""
    basis, marker_count = problem.model.matrix_basis, problem.sums.values.shape[-1]
    dual_basis = basis / (basis**2).sum((1, 2), keepdims=True)
    # The second derivatives of the variances, which are a quadratic function of the roots.
    curvature = 2 * jnp.einsum("kij,ajl,bli->kab", dual_basis, basis, basis)[..., None]
    evaluate = jax.jit(evaluate_criterion, inline=True)

    def compute_start_roots(variances: Array) -> Array:
        if basis.shape[0] == basis.shape[1]:
            return jnp.sqrt(jnp.clip(variances, MIN_START_VARIANCE, MAX_VARIANCE))
        values, vectors = jax.vmap(eigh)(jnp.einsum("kij,km->mij", basis, variances))
        roots = jnp.sqrt(jnp.clip(values, MIN_START_VARIANCE, MAX_VARIANCE))
        return jnp.einsum("kij,mia,ma,mja->km", dual_basis, vectors, roots, vectors)

    def take_step(state: _State) -> _State:
        roots, is_scoring = state.roots, state.step_count < SCORING_STEPS
        jacobian = multiply_vector(curvature, roots)
        variances = multiply_vector(jacobian, roots) / 2
        point = evaluate(problem, variances)
        gradient = point.traces - point.quadratics
        hessian = point.hessian + embed_diagonal(RIDGE * point.magnitudes)
        hessian = multiply(transpose(jacobian), multiply(hessian, jacobian))
        hessian += (curvature * gradient[:, None, None]).sum(0)
        inverse = invert(jnp.where(is_scoring, get_regular_information(point), hessian)).matrix
        gradient = jnp.where(is_scoring, gradient, multiply_vector(transpose(jacobian), gradient))
        step = -multiply_vector(inverse, gradient)
        decrement = -(step * gradient).sum(0)

        def score() -> Array:
            scale_ratio = 1 - (point.traces * step).sum(0) / problem.residual_df
            return compute_start_roots(variances + step / jnp.maximum(scale_ratio, MIN_SCALE_RATIO))

        def descend() -> Array:
            radius = jnp.maximum(jnp.abs(roots).max(0), MIN_TRUST_RADIUS)
            return roots + step * jnp.minimum(1, radius / jnp.abs(step).max(0))

        is_accepted = (state.step_count <= SCORING_STEPS) | (
            point.criterion <= state.accepted_criterion + CRITERION_NOISE
        )
        is_stationary = (decrement < TOLERANCE) | (variances.max(0) > MAX_VARIANCE)
        is_done = is_accepted & ((is_stationary & ~is_scoring) | ~jnp.isfinite(point.criterion))
        proposal = jnp.where(
            is_accepted,
            jax.lax.cond(is_scoring, score, descend),
            (3 * state.accepted_roots + roots) / 4,
        )
        covariance = 2 * multiply(jacobian, multiply(inverse, transpose(jacobian)))
        # A marker that is done is evaluated at the same point again, so the last point is the fit.
        return _State(
            state.step_count + 1,
            state.is_done | is_done,
            jnp.where(state.is_done | is_done, roots, proposal),
            jnp.where(is_accepted, roots, state.accepted_roots),
            jnp.where(is_accepted, point.criterion, state.accepted_criterion),
            Optimum(variances, covariance, decrement, point),
        )

    zeros = jnp.zeros(marker_count)
    roots = 0.7 * jnp.trace(basis, axis1=1, axis2=2)[:, None] + zeros
    point = jax.tree.map(jnp.zeros_like, evaluate.eval_shape(problem, roots))
    optimum = Optimum(roots, point.hessian, zeros, point)
    return iterate_while(
        lambda state: (state.step_count < MAX_STEPS) & ~state.is_done.all(),
        take_step,
        _State(jnp.array(0), zeros > 0, roots, roots, zeros, optimum),
        block_steps,
    ).optimum
