"""Each likelihood against SciPy's distributions."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxsel_kernels.likelihoods import LIKELIHOODS, Binomial, Gaussian, LogDensityTerms

pytestmark = pytest.mark.usefixtures("x64")

PREDICTOR = np.linspace(-6, 6, 8)
RESPONSE = np.arange(8.0) % 2
DISTRIBUTIONS = {
    "gaussian": stats.norm(PREDICTOR),
    "binomial": stats.bernoulli(special.expit(PREDICTOR)),
    "poisson": stats.poisson(np.exp(PREDICTOR)),
    "negative_binomial": stats.nbinom(4, 4 / (4 + np.exp(PREDICTOR))),
}
SETTINGS = {"negative_binomial": {"dispersion": 0.25}}


def create_likelihood(name):
    return LIKELIHOODS[name](**SETTINGS.get(name, {}))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_moments_and_link_match_scipy(name):
    likelihood, expected = create_likelihood(name), DISTRIBUTIONS[name]
    np.testing.assert_allclose(likelihood.compute_mean(PREDICTOR), expected.mean())
    np.testing.assert_allclose(likelihood.compute_standard_deviation(PREDICTOR), expected.std())
    np.testing.assert_allclose(likelihood.apply_link(expected.mean()), PREDICTOR)
    residual = likelihood.compute_residual(RESPONSE, PREDICTOR)
    np.testing.assert_allclose(residual, RESPONSE - expected.mean())


@pytest.mark.parametrize("name", ["binomial", "poisson", "negative_binomial"])
def test_log_density_and_its_derivatives_match_scipy(name):
    likelihood, expected = create_likelihood(name), DISTRIBUTIONS[name]
    response = RESPONSE if likelihood.is_binary else np.arange(8.0)

    def compute_density(predictor, response):
        return likelihood.compute_log_density(response, predictor)

    np.testing.assert_allclose(compute_density(PREDICTOR, response), expected.logpmf(response))
    scores = jax.jit(jax.vmap(jax.grad(compute_density)))(PREDICTOR, response)
    np.testing.assert_allclose(likelihood.compute_score(response, PREDICTOR), scores)
    # The score is linear in the response.
    slopes = likelihood.compute_score(1, PREDICTOR) - likelihood.compute_score(0, PREDICTOR)
    information = likelihood.compute_information(PREDICTOR)
    np.testing.assert_allclose(information, slopes**2 * expected.var())


def test_binomial_working_response_has_the_exact_score_on_average():
    response, predictor = np.tile(RESPONSE, 2000), np.tile(PREDICTOR, 2000)
    sample = jax.jit(Binomial().sample_working_response)
    values, weights = jax.device_get(sample(jax.random.key(0), response, predictor))
    scores = (weights * (values - predictor)).reshape(-1, PREDICTOR.size)
    errors = scores.mean(axis=0) - (RESPONSE - special.expit(PREDICTOR))
    assert (np.abs(errors) < 4 * stats.sem(scores)).all()


def build_terms(variances):
    return LogDensityTerms(np.float64(0), (np.log(variances),), (PREDICTOR**2 / variances,))


def test_gaussian_marginal_log_ratio_matches_quadrature():
    def integrate_density(variances):
        def compute_density(log_noise_variance):
            return stats.norm.pdf(
                PREDICTOR, 0, np.sqrt(variances * np.exp(log_noise_variance))
            ).prod()

        return integrate.quad(compute_density, -5, 15, epsabs=0)[0]

    new, old = np.linspace(1, 4, 8), np.ones(8)
    actual = Gaussian().compute_marginal_log_ratio(build_terms(new), build_terms(old), 8.0)
    np.testing.assert_allclose(actual, np.log(integrate_density(new) / integrate_density(old)))


def test_gaussian_noise_variance_is_inverse_gamma():
    def sample(key):
        return Gaussian().sample_noise_variance(key, build_terms(np.ones(8)), 8.0)

    draws = jax.jit(jax.vmap(sample))(jax.random.split(jax.random.key(0), 4000))
    assert stats.kstest(draws, stats.invgamma(4, scale=PREDICTOR @ PREDICTOR / 2).cdf).pvalue > 1e-3
