"""Simulation-based calibration (Talts et al., 2018) of the longitudinal model.

The priors on α and τ are improper, but they are the invariant ones, so ranks are uniform for
data simulated with α = 0 and τ = 1. The elastic net's density cannot be simulated from.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import jaxsel
from tests.support.cohorts import dense_covariance, dense_kernel

pytestmark = [pytest.mark.validation, pytest.mark.filterwarnings("ignore::UserWarning")]

N_SIMULATIONS = 200
# By sampler: subjects, visits each, markers, whether they vary by visit, and the process.
DESIGNS = {
    "frozen": (60, 12, 30, True, "integrated_brownian"),
    "direct": (20, 4, 5, False, "exponential"),
    "collapsed": (15, 4, 40, False, "brownian"),
}


def simulate_prior(rng, prior, p, subjects):
    """Return the coefficients, and the hyperparameter by the name that a fit gives it."""
    if prior == "horseshoe":
        scale = abs(rng.standard_cauchy()) * min(5, p / 2) / p / subjects**0.5
        return scale * rng.standard_cauchy(p) * rng.normal(size=p), {"global_scale": scale}
    if prior == "ridge":
        precision = rng.exponential()
        return rng.normal(size=p) / precision**0.5, {"lambda": precision}
    if prior == "lasso":
        rate = rng.exponential() ** 0.5
        return rng.laplace(size=p) / rate, {"lambda": rate}
    rates = rng.exponential(size=p) ** 0.5
    return rng.laplace(size=p) / rates, {"lambda_mean": rates.mean()}


@pytest.mark.parametrize("coefficient_sampler", DESIGNS)
@pytest.mark.parametrize("prior", ["horseshoe", "lasso", "adaptive_lasso", "ridge"])
def test_ranks_are_uniform(prior, coefficient_sampler):
    subjects, visits, p, varying, process = DESIGNS[coefficient_sampler]
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(subjects), visits)
    times = np.sort(rng.uniform(0, 2, (subjects, visits))).ravel()
    lag = np.median(np.diff(times.reshape(subjects, visits)))
    markers = rng.normal(size=(ids.size, p)) if varying else rng.normal(size=(subjects, p))[ids]
    markers[:, 1] += 2 * markers[:, 0]
    markers /= markers.std(axis=0, ddof=1)
    table = pd.DataFrame(markers).add_prefix("m").assign(id=ids, t=times)
    mean_variance = np.diag(dense_kernel(process, times, times, 1.0)).mean()

    ranks, sampler_names = [], []
    for seed in range(N_SIMULATIONS):
        coef, truth = simulate_prior(rng, prior, p, subjects)
        phi1, phi2 = 1 / rng.uniform(size=2) - 1
        span = lag * np.exp(1.5 * rng.normal())
        truth |= {"omega2": phi1, "sigma2": phi2 / mean_variance, "tau2": 1, "range": span}
        truth |= {"Intercept": 0, "t": 0, "m0": coef[0], "m1": coef[1], "m2": coef[2]}
        covariance = dense_covariance(process, ids, times, phi1, truth["sigma2"], 1, span)
        table["y"] = markers @ coef + np.linalg.cholesky(covariance) @ rng.normal(size=ids.size)
        fit = jaxsel.fit_lmm(
            table,
            response="y",
            subject="id",
            time="t",
            prior=prior,
            process=process,
            trend="linear",
            origin=0,
            chains=2,
            draws=200,
            seed=seed,
        )
        names = fit.posterior.terms + fit.posterior.others
        draws = dict(zip(names, fit.posterior.draws, strict=True))
        ranks.append({name: np.mean(draws[name] < x) for name, x in truth.items() if name in draws})
        sampler_names.append(fit.settings["route"])

    assert sampler_names.count(coefficient_sampler) > 0.9 * N_SIMULATIONS
    for name, values in pd.DataFrame(ranks).items():
        counts = np.histogram(values, bins=10, range=(0, 1))[0]
        # Over about 110 such checks, 1 run in 100 fails by chance.
        assert chisquare(counts).pvalue > 1e-4, f"{name}: {counts}"
