"""The null model of counts and the saddlepoint tail, against dense and exact formulas."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxsel.data.design import build_frame
from jaxsel.data.roles import assign_roles
from jaxsel.screening.discrete import build_discrete_columns
from jaxsel_kernels.screening.saddlepoint import compute_deviate
from jaxsel_kernels.screening.score import fit_null_model
from tests.support.discrete_outcomes import ROLES, simulate_outcome


def test_null_model_of_counts_solves_its_equations(x64):
    table = simulate_outcome("negative_binomial", shape=(30, 4))[np.arange(120) % 7 > 0]
    roles = assign_roles(table, **ROLES, markers="x", covariates="c", offset="log(days)")
    frame, plates = build_frame(table, roles, family="poisson"), np.arange(len(table)) % 5
    data = build_discrete_columns(frame, "poisson", {"plate": plates})
    null = jax.device_get(jax.jit(fit_null_model, static_argnums=2)(data, 1.0 + 0 * plates, 1))
    dispersion, subject_variance, plate_variance = null.state.variances
    same_subject, identity = frame.subjects[:, None] == frame.subjects, np.eye(len(table))
    covariates = np.column_stack([np.ones(len(table)), frame.covariates])

    def compute_covariance(predictor):
        covariance = np.diag(np.exp(-predictor) + dispersion) + subject_variance * same_subject
        return covariance + plate_variance * (plates[:, None] == plates)

    def compute_projection(predictor):
        precision = np.linalg.inv(compute_covariance(predictor))
        weighted = precision @ covariates
        return precision - weighted @ np.linalg.solve(covariates.T @ weighted, weighted.T)

    # The weighted residuals are the negative binomial scores, without the pull of the prior.
    predictor, projection = null.state.predictor, compute_projection(null.marginal_state.predictor)
    scores, conditional = projection @ null.response, compute_projection(predictor)
    expected = (frame.response - np.exp(predictor)) / (1 + dispersion * np.exp(predictor))
    expected = conditional @ compute_covariance(predictor) @ expected
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    for kernel in (identity, same_subject):
        assert scores @ kernel @ scores == pytest.approx(np.sum(conditional * kernel), rel=1e-3)

    times = data.times
    lags = abs(np.subtract.outer(*[np.arange(len(table))] * 2))
    kernels = [identity, np.outer(times, times), 1, np.add.outer(times, times)]
    kernels += [np.diag(times), np.diag(times**2), lags == 1, lags == 2]
    kernels = np.array([same_subject * kernel for kernel in kernels])
    variance, slope = (
        projection + projection @ np.tensordot(coefficients, kernels, 1) @ projection
        for coefficients in null.calibration[:2]
    )
    # For markers with each covariance, these are the mean square of the score and its mean slope.
    for actual, expected in ((variance, np.outer(scores, scores)), (slope, conditional)):
        np.testing.assert_allclose(np.tensordot(kernels, actual - expected), 0, atol=0.02)


def test_deviate_matches_the_tail_of_a_sum_of_poisson_variables(x64):
    # Jumps of size 1 at rate 2, and of size -1 at rate 1.
    cumulants, counts = np.array([3.0, 1.0, 3.0, 1.0]), np.arange(4, 20, 5)
    deviates = jax.jit(jax.vmap(compute_deviate, (0, None)))(counts / 3**0.5, cumulants)
    distribution = stats.skellam(2, 1)
    # A continuous approximation falls between the exact tails with and without the observed value.
    lower, upper = (distribution.sf(1 + counts - x) + distribution.cdf(x - counts) for x in (0, 1))
    probabilities = 2 * stats.norm.sf(deviates)
    assert ((lower < probabilities) & (probabilities < upper)).all()
