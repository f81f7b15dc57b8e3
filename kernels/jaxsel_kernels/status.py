"""The status that every sampler and solver reports."""

import enum

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int


class Status(enum.IntEnum):
    """How an algorithm ended on one problem. Compiled code returns these as integers."""

    CONVERGED = 0
    MAX_STEPS = 1
    NON_FINITE = 2
    # The algorithm's fallback must solve the problem: another sampler, or a larger capacity.
    NEEDS_FALLBACK = 3


def get_solver_status(
    residual: Array, tolerance: ArrayLike, needs_fallback: ArrayLike = False
) -> Int[Array, ""]:
    """Return the status of a solver that stopped with the given optimality residual."""
    status = jnp.where(residual <= tolerance, Status.CONVERGED.value, Status.MAX_STEPS.value)
    status = jnp.where(jnp.isnan(residual), Status.NON_FINITE.value, status)
    return jnp.where(needs_fallback, Status.NEEDS_FALLBACK.value, status)
