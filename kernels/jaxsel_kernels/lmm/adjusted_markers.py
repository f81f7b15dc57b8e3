"""The markers after whitening and adjusting for the covariates, the trend and the groups."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.linalg import factor_gram, solve_lower
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.prediction import VarianceComponents


def adjust_markers(
    model: Model, components: VarianceComponents, markers: Int[Array, " k"]
) -> tuple[Float[Array, " markers"], Float[Array, "k rows"]]:
    """Return every adjusted marker's squared norm in the user's unit, and some adjusted markers.

    The squared norm is τ² over the sampling variance of the marker's coefficient, were it the only
    marker. The prior of each effect of the trend and the groups adds a row to the markers.
    """
    whitening = model.covariance.factorize(components.to_ratios(model.covariance))
    size = model.first_marker
    fixed = model.columns[:size]
    precision = model.compute_prior_precision(jnp.zeros(0), components.to_effect_position())
    whitened = whitening.whiten(jnp.concatenate([fixed, model.get_marker_columns(markers)]))
    whitened_fixed = jnp.hstack([whitened[:size], jnp.diag(precision**0.5)[:, model.n_fixed :]])
    columns = jnp.pad(whitened[size:], [(0, 0), (0, size - model.n_fixed)])
    factor = factor_gram(whitened_fixed @ whitened_fixed.T)
    scores = jax.vmap(lambda column: model.compute_score(whitening, column))(fixed)
    projections = solve_lower(factor, scores[:, size:])
    squares = model.compute_marker_information(whitening) - jnp.sum(projections**2, axis=0)
    columns -= projections[:, markers].T @ solve_lower(factor, whitened_fixed)
    return jnp.maximum(squares, 0) * model.scaling.scales[size:] ** 2, columns
