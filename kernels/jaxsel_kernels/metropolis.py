"""Metropolis-Hastings for a few parameters, around a fitted Student-t reference.

The proposal is the t-preconditioned Crank-Nicolson step (Grumitt, Karamanis and Seljak,
2024). At step size 1 it draws independently from the reference, which is worth about five
random-walk steps; as the step shrinks it becomes a random walk, so a poor reference is safe.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.random import sample_noise

DEGREES_OF_FREEDOM = 4
TARGET_ACCEPTANCE = 0.3

Aux = TypeVar("Aux")
Position = Float[Array, " d"]


class StudentTProposal(NamedTuple):
    """Centre, scale factor and inverse factor of the Student-t reference."""

    centre: Position
    factor: Float[Array, "d d"]
    inverse_factor: Float[Array, "d d"]


class MetropolisResult(NamedTuple, Generic[Aux]):
    """The final position, its evaluation, and whether the first proposal was accepted."""

    position: Position
    aux: Aux
    acceptance: Float[Array, ""]


def fit_reference(mean: Position, second_moment: Float[Array, "d d"]) -> StudentTProposal:
    """Match the reference to moments from warm-up."""
    identity = jnp.eye(mean.size, dtype=mean.dtype)
    # The jitter keeps the matrix positive definite if the chains did not move in a window.
    jitter = 1e-5 + 100 * jnp.finfo(mean.dtype).eps * jnp.trace(second_moment)
    factor = cholesky(second_moment - jnp.outer(mean, mean) + jitter * identity)
    return StudentTProposal(mean, factor, solve_lower(factor, identity))


def adapt_step_size(log_step: Float[Array, ""], acceptance: Float[Array, ""]) -> Float[Array, ""]:
    """Move the log step size towards the target acceptance.

    It may rise above 0, where it has no effect, so that a few rejections do not shrink it.
    """
    return jnp.minimum(log_step + 0.4 * (acceptance - TARGET_ACCEPTANCE), 1.0)


def run_metropolis_steps(
    key: PRNGKeyArray,
    evaluate: Callable[[Position], Aux],
    compare: Callable[[Aux, Aux], Float[Array, ""]],
    position: Position,
    reference: StudentTProposal,
    log_step: Float[Array, ""],
    start: Aux | None = None,
) -> MetropolisResult[Aux]:
    """Take a Crank-Nicolson step, a random-walk step and a Crank-Nicolson step from ``position``.

    That symmetric order is reversible, so a run on a surrogate density can be corrected at once.
    ``compare`` gives the log ratio of two evaluations' densities; NaN rejects a proposal. Where
    the target's tail is heavier than the reference's, only the random walk mixes. The
    acceptance returned is that of the first step. ``start`` is the evaluation at ``position``.
    """
    size, dtype = position.size, position.dtype
    if size == 0:
        return MetropolisResult(position, evaluate(position), jnp.ones((), dtype))
    degrees_of_freedom, step = DEGREES_OF_FREEDOM, jnp.exp(jnp.minimum(log_step, 0))
    # Pass 0 has step size 0 and only evaluates an unknown start, so the density is compiled once.
    steps = step * jnp.array([0, 1, 2 / size**0.5, 1], dtype)
    random_walk_mask = jnp.array([True, False, True, False])
    normals, uniforms = sample_noise(
        key, dtype, normal=(4, 2 * size + degrees_of_freedom), uniform=(4,)
    )

    def run_step(carry: tuple, inputs: tuple[Array, ...]) -> tuple[tuple, Array]:
        current, old = carry
        normal, uniform, step, is_random_walk = inputs
        whitened = reference.inverse_factor @ (current - reference.centre)
        scale = jnp.sqrt((degrees_of_freedom + whitened @ whitened) / jnp.sum(normal[size:] ** 2))
        persistence = jnp.where(is_random_walk, 1, jnp.sqrt(jnp.maximum(1 - step**2, 0)))
        whitened_proposal = (
            persistence * whitened + step * jnp.where(is_random_walk, 1, scale) * normal[:size]
        )
        proposal = current + reference.factor @ (whitened_proposal - whitened)
        new = evaluate(proposal)
        log_hastings_ratio = (
            (degrees_of_freedom + size)
            / 2
            * jnp.log(
                (degrees_of_freedom + whitened_proposal @ whitened_proposal)
                / (degrees_of_freedom + whitened @ whitened)
            )
        )
        log_ratio = compare(new, old) + jnp.where(is_random_walk, 0, log_hastings_ratio)
        is_accepted = (step == 0) | (jnp.log(uniform) < log_ratio)
        return jax.tree.map(
            lambda a, b: jnp.where(is_accepted, a, b), (proposal, new), carry
        ), is_accepted

    inputs, skipped_count = (normals, uniforms, steps, random_walk_mask), int(start is not None)
    if start is None:
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, position))
    (position, aux), accepted = jax.lax.scan(
        run_step, (position, start), tuple(x[skipped_count:] for x in inputs)
    )
    return MetropolisResult(position, aux, accepted[1 - skipped_count].astype(dtype))


def sample_scalar_random_walk(
    log_ratio: Callable[[Array], Array], steps: Float[Array, " n"], uniforms: Float[Array, " n"]
) -> Float[Array, ""]:
    """Run random-walk Metropolis from 0. ``log_ratio`` is the log density minus that at 0."""

    def run_step(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        shift, current = carry
        proposal = shift + inputs[0]
        proposed = log_ratio(proposal)
        is_accepted = jnp.log(inputs[1]) < proposed - current
        return (
            jnp.where(is_accepted, proposal, shift),
            jnp.where(is_accepted, proposed, current),
        ), None

    zero = jnp.zeros((), steps.dtype)
    return jax.lax.scan(run_step, (zero, zero), (steps, uniforms))[0][0]
