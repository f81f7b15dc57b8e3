"""Updates with every coefficient integrated out, for markers that outnumber their directions.

Given thousands of coefficients, the global scale and the variance ratios mix slowly.
Here they are updated on the marginal likelihood, which takes a Cholesky factor of the size
of the subspace. Coefficients are then drawn as by Bhattacharya, Chakraborty and Mallick (2016).
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.likelihoods import LogDensityTerms
from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.lmm.coefficient_samplers.base import AbstractCoefficientSampler
from jaxsel_kernels.lmm.model import Coefficients, Model
from jaxsel_kernels.lmm.state import LMMInfo, LMMState
from jaxsel_kernels.log_sum import Terms
from jaxsel_kernels.metropolis import StudentTProposal, run_metropolis_steps
from jaxsel_kernels.priors.base import AbstractShrinkagePrior, Scales
from jaxsel_kernels.random import sample_noise


class _Factors(NamedTuple):
    """Cholesky factors from the marginal likelihood, which the draw reuses.

    ``dense`` has the response as its last column, so its last element is the root of the
    residual sum of squares.
    """

    directions: Float[Array, "directions directions"]
    dense: Float[Array, "columns columns"]
    projected: Float[Array, "columns directions"]


_Evaluation = tuple[LogDensityTerms, _Factors]


class CollapsedSampler(AbstractCoefficientSampler):
    """For a subspace with about as many markers as directions, or more."""

    name: ClassVar[str] = "collapsed"
    is_collapsed: ClassVar[bool] = True

    def get_position(self, prior: AbstractShrinkagePrior, state: LMMState) -> Array:
        return jnp.append(state.position, prior.get_global_position(state.scales))

    def update(
        self,
        key: PRNGKeyArray,
        model: Model,
        prior: AbstractShrinkagePrior,
        reference: StudentTProposal,
        tuning: None,
        state: LMMState,
    ) -> tuple[LMMState, LMMInfo]:
        assert model.subspace is not None
        position_key, noise_key, coef_key = jax.random.split(key, 3)
        dimension, loadings = model.covariance.dimension, model.subspace.loadings
        # This product is most of an iteration's work, and no proposal below changes it.
        kernel = model.subspace.compute_kernel(state.scales.local[-len(loadings) :])
        degrees_of_freedom = model.n_visits - model.n_fixed

        def evaluate(joint: Array) -> _Evaluation:
            position = joint[:dimension]
            scales, log_prior = prior.apply_global_position(state.scales, joint[dimension:])
            log_dets, factors = _factorize(model, position, scales, state.effect_position, kernel)
            log_prior += model.covariance.compute_log_prior(position)
            return LogDensityTerms(log_prior, log_dets, (factors.dense[-1, -1:] ** 2,)), factors

        def compare(new: _Evaluation, old: _Evaluation) -> Array:
            return model.likelihood.compute_marginal_log_ratio(new[0], old[0], degrees_of_freedom)

        start = self.get_position(prior, state)
        result = run_metropolis_steps(
            position_key, evaluate, compare, start, reference, state.log_step
        )
        terms, factors = result.aux
        state = state._replace(
            position=result.position[:dimension],
            scales=prior.apply_global_position(state.scales, result.position[dimension:])[0],
            noise_var=model.likelihood.sample_noise_variance(noise_key, terms, degrees_of_freedom),
        )
        coef = _draw_coefficients(coef_key, model, state, factors)
        info = LMMInfo(
            position_acceptance=result.acceptance, coef_acceptance=jnp.ones((), coef.dtype)
        )
        return state._replace(
            coef=coef, residual=model.response - model.compute_predictor(coef)
        ), info


def _factorize(
    model: Model, position: Array, scales: Scales, effect_position: Array | None, kernel: Array
) -> tuple[Terms, _Factors]:
    """Return the log determinants in the marginal likelihood, and the Cholesky factors.

    The determinant of the effects' prior covariance is omitted, as no proposal here changes it.
    """
    assert model.subspace is not None
    whitening = model.covariance.factorize_at(position)
    transform, projected, gram = model.subspace.reduce(
        model.covariance.layout, whitening, model.stack_columns_and_response()
    )
    marginal = jnp.exp(scales.log_global) * transform(transform(kernel).T)
    identity = jnp.eye(len(kernel), dtype=kernel.dtype)
    directions = cholesky(identity + marginal)
    whitened = solve_lower(directions, projected.T)

    dense_variance = scales.variance[: model.n_dense - model.first_marker]
    precision = jnp.pad(model.compute_prior_precision(dense_variance, effect_position), (0, 1))
    gram = gram - projected @ projected.T + whitened.T @ whitened + jnp.diag(precision)
    dense = cholesky(gram)
    pivots = jnp.concatenate([jnp.diag(directions), jnp.diag(dense)[:-1]])
    log_dets = *whitening.log_dets, 2 * jnp.log(pivots), jnp.log(dense_variance)
    return log_dets, _Factors(directions, dense, projected)


def _draw_coefficients(
    key: PRNGKeyArray, model: Model, state: LMMState, factors: _Factors
) -> Coefficients:
    """Draw the dense coefficients marginally, and then the subspace's given them."""
    assert model.subspace is not None
    loadings, combine = model.subspace.loadings, model.subspace.combine_loadings
    noise, _ = sample_noise(key, state.coef.dtype, normal=(state.coef.size + loadings.shape[1],))
    dense_noise, prior_noise, data_noise = jnp.split(
        noise * jnp.sqrt(state.noise_var), [model.n_dense, state.coef.size]
    )
    whitened = factors.dense[-1, :-1] + dense_noise
    dense = solve_lower(factors.dense[:-1, :-1], whitened, transpose=True)

    reduction = model.subspace.reduce(
        model.covariance.layout, model.covariance.factorize_at(state.position), model.response[None]
    )
    variance = state.scales.variance[-len(loadings) :]
    prior_draw = jnp.sqrt(variance) * prior_noise
    fitted, transpose = jax.vjp(lambda coef: reduction.transform(combine(coef)), prior_draw)
    residual_coordinates = (
        factors.projected[-1] - dense @ factors.projected[:-1] - fitted - data_noise
    )
    whitened_residual = solve_lower(factors.directions, residual_coordinates)
    (correction,) = transpose(solve_lower(factors.directions, whitened_residual, transpose=True))
    return jnp.concatenate([dense, prior_draw + variance * correction])
