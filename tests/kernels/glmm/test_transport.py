"""The change of variables, against the dense Gaussian model that it is exact for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxsel.lmm.glmm_sampling import create_algorithm
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampling import LMMSamplingInput
from jaxsel.runtime.stopping import StoppingRule
from jaxsel_kernels.glmm.model import GLMMConfig, prepare_glmm
from jaxsel_kernels.glmm.transport import Noise, Transport
from jaxsel_kernels.processes import AbstractProcess
from tests.support.cohorts import ROLES, dense_kernel, mixed_cohort

pytestmark = pytest.mark.usefixtures("x64")


class DenseExponential(AbstractProcess):
    """The exponential process, without the knowledge that it is Markov."""

    name = "dense_exponential"
    parameter_names = ("range",)

    def covariance(self, s, t, parameters):
        return jnp.exp(-jnp.abs(s - t) / parameters[0])

    def parameters(self, standard_normal, typical_lag):
        return typical_lag * jnp.exp(standard_normal)


@pytest.mark.parametrize(
    ("process", "kernel"),
    [
        pytest.param("exponential", "exponential", marks=pytest.mark.validation),
        pytest.param("integrated_brownian", "integrated_brownian", marks=pytest.mark.validation),
        pytest.param(DenseExponential(), "exponential", marks=pytest.mark.validation, id="dense"),
    ],
)
def test_standard_normal_noise_gives_the_gaussian_posterior(process, kernel):
    table = mixed_cohort((1, 2, 3, 4, 4, 2, 4, 3)).eval("y = y // 1")
    table = table.assign(set=table["id"].factorize()[0] // 3, plate=table.index % 3)
    options = ModelOptions.resolve(
        family="poisson", process=process, trend="linear", random_slopes="t", random_groups="plate"
    )
    data = preprocess_table(table, options, **ROLES, matched="set", markers=[])
    visits, options = data.visits, data.options.for_schema(data.schema)
    algorithm = create_algorithm(StoppingRule(), options, visits)
    cohort = algorithm.build_cohort(LMMSamplingInput(visits, None))
    rng, mask = np.random.default_rng(0), cohort.cohort.layout.mask
    weights, values = rng.lognormal(size=mask.size), rng.normal(size=mask.size)

    @jax.jit
    def linearize(cohort, normals):
        model = prepare_glmm(GLMMConfig(options.likelihood, options.covariance, True), cohort)
        position = normals[: model.dimension]
        working = model.build_working_response(weights, weights * values)
        transport = Transport.build(model, working, position)
        zeros, unravel = ravel_pytree(Noise.create_zeros(model))

        def apply(noise):
            effects = transport.apply(model, position, 0 * model.offset, unravel(noise))
            return (effects.predictor, ravel_pytree(effects.latents)[0]), effects

        jacobians, effects = jax.jacfwd(apply, has_aux=True)(zeros)
        ratios = model.covariance.compute_ratios(position[: model.covariance.dimension])
        return jacobians, effects, ratios, model.get_term_variances(position), model

    (root, jacobian), effects, ratios, variances, model = jax.device_get(
        linearize(cohort, rng.normal(size=10))
    )
    ids = np.asarray(model.covariance.layout.broadcast_to_rows(jnp.arange(8)))[mask]
    times, design = cohort.cohort.times[mask], model.effect_design[:, mask]
    loaded = ratios.slope_factor @ design
    within = ratios.process * dense_kernel(kernel, times, times, *ratios.parameters)
    prior = (ids[:, None] == ids) * (ratios.intercept + loaded.T @ loaded + within)
    prior += ratios.sets * (visits.sets[ids, None] == visits.sets[ids])
    prior += sum(v * x[:, mask].T @ x[:, mask] for v, x in zip(variances, model.terms, strict=True))
    gain = np.linalg.solve(prior + np.diag(1 / weights[mask]), prior).T

    np.testing.assert_allclose(effects.predictor[mask], gain @ values[mask], atol=1e-7)
    np.testing.assert_allclose(root[mask] @ root[mask].T, prior - gain @ prior, atol=1e-7)
    np.testing.assert_allclose(effects.log_det, -2 * np.linalg.slogdet(jacobian)[1])
    # The latents' prior and the likelihood together make the noise standard normal.
    precision = jacobian.T @ jacobian + root[mask].T * weights[mask] @ root[mask]
    np.testing.assert_allclose(precision, np.eye(len(precision)), atol=1e-7)
