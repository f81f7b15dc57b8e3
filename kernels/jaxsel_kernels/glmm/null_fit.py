"""The regression on the covariates and the offset alone, from which the chains start."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsel_kernels.glmm.model import GLMM, Rows

# The columns are standardized, and warm-up removes the error that remains.
STEP_COUNT, MEMORY_SIZE, MAX_BACKTRACKING_STEPS = 12, 4, 10


def fit_null_predictor(model: GLMM) -> Rows:
    """Return the linear predictor near that regression's posterior mode, by L-BFGS."""
    # Gaussian fits import this module too, and optax takes 0.1 s to import.
    import optax

    likelihood, mask, fixed = model.likelihood, model.covariance.layout.mask, model.terms[0]
    dtype, mean = fixed.dtype, jnp.mean(model.response, where=mask)
    intercept = likelihood.apply_link(mean)
    if likelihood.is_count:
        intercept -= jax.nn.logsumexp(model.offset, b=mask / jnp.sum(mask, dtype=dtype))
    # In these units the loss has about unit curvature at the start.
    units = jax.lax.rsqrt(1 + likelihood.compute_information(intercept) * jnp.sum(fixed**2, axis=1))

    def compute_predictor(point: Float[Array, " fixed"]) -> Rows:
        return mask * (intercept + model.offset + (units * point) @ fixed)

    def compute_loss(point: Float[Array, " fixed"]) -> Float[Array, ""]:
        log_kernels = likelihood.compute_log_kernel(model.response, compute_predictor(point))
        return jnp.sum((units * point) ** 2) / 2 - jnp.sum(log_kernels, where=mask)

    linesearch = optax.scale_by_backtracking_linesearch(MAX_BACKTRACKING_STEPS, decrease_factor=0.3)
    optimizer = optax.lbfgs(memory_size=MEMORY_SIZE, linesearch=linesearch)

    def step(_: Array, carry: tuple) -> tuple:
        point, state = carry
        value, gradient = jax.value_and_grad(compute_loss)(point)
        update, state = optimizer.update(
            gradient, state, point, value=value, grad=gradient, value_fn=compute_loss
        )
        return point + update, state

    start = jnp.zeros_like(units)
    point, _ = jax.lax.fori_loop(0, STEP_COUNT, step, (start, optimizer.init(start)))
    return compute_predictor(jnp.where(compute_loss(point) < compute_loss(start), point, start))
