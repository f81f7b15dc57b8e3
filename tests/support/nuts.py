"""NumPyro's NUTS on the dense model, and a comparison of two sets of draws."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS

from tests.support.cohorts import dense_covariance, dense_kernel, design_matrix

N_FIXED = 3
R, DELTA, SHAPE = 2.0, 0.7, 0.15
GROUPS = {"a": ["hsa-miR-21-5p", "level_a", "noise"], "b": ["level_b", "slope_a", "absent"]}
GROUP_OF_MARKER = np.array([0, 0, 1, 2, 1, 0])


def sample_prior_variances(prior, p, n_subjects):
    gamma = dist.Gamma(R, DELTA)
    if prior == "horseshoe":
        unit = numpyro.sample("unit", dist.HalfCauchy(1))
        scale = numpyro.deterministic("global_scale", unit * min(5, p / 2) / p / n_subjects**0.5)
        return (scale * numpyro.sample("local", dist.HalfCauchy(jnp.ones(p)))) ** 2
    if prior == "normal_gamma":
        slab = numpyro.deterministic("slab_scale", numpyro.sample("rate", gamma) ** -0.5)
        # Gamma(a) is Gamma(a + 1) times U^(1/a), whose coordinates suit NUTS.
        larger = numpyro.sample("larger", dist.Gamma(jnp.full(p, SHAPE + 1), 1))
        uniform = numpyro.sample("uniform", dist.Uniform(jnp.zeros(p), 1))
        return jnp.maximum(slab**2 * larger * uniform ** (1 / SHAPE), 1e-8)
    if prior == "group_lasso":
        # Kyung et al. (2010): a group of m has the variance Gamma((m + 1) / 2, m λ² / 2).
        sizes = np.bincount(GROUP_OF_MARKER)
        rate = numpyro.deterministic("lambda", numpyro.sample("rate2", gamma) ** 0.5)
        unit = numpyro.sample("unit", dist.Gamma((sizes + 1) / 2, sizes / 2))
        return unit[GROUP_OF_MARKER] / rate**2
    if prior == "ridge":
        return jnp.ones(p) / numpyro.sample("lambda", gamma)
    rate2 = numpyro.sample("rate2", gamma.expand([p]) if prior == "adaptive_lasso" else gamma)
    name = {"lasso": "lambda", "adaptive_lasso": "lambda_mean", "elastic_net": "lambda1"}[prior]
    numpyro.deterministic(name, jnp.mean(jnp.sqrt(rate2)))
    a2 = numpyro.sample("unit", dist.Exponential(jnp.ones(p) / 2)) / rate2
    if prior != "elastic_net":
        return a2
    lambda2 = numpyro.sample("lambda2", gamma)
    variances = 1 / (1 / a2 + lambda2)
    # a⁻¹ √λ₂ exp(-β² / 2τ²v) is the normal density of β times this.
    numpyro.factor("unnormalized", jnp.sum(jnp.log(variances * lambda2 / a2)) / 2)
    return variances


def sample_dense(table, prior, process, random_intercept, variance_prior, draws, sets=None):
    """Return draws by name. NUTS sees the coefficients integrated out; they are drawn after."""
    ids, times, y = pd.factorize(table["id"])[0], table["t"].to_numpy(), table["y"].to_numpy()
    design = design_matrix(table)
    sds = design[:, N_FIXED:].std(axis=0, ddof=1)
    visit_lags = table.sort_values("t").groupby("id")["t"].diff()
    lag = visit_lags[visit_lags > 0].median()
    mean_variance = np.diag(dense_kernel(process, times, times, 1.0)).mean()

    def ratio(name, unit):
        if variance_prior == "uniform":
            return numpyro.sample(name, dist.Uniform(0, 100))
        fraction = numpyro.sample(name, dist.Uniform(0, 1))
        return fraction / (1 - fraction) / unit

    def model():
        tau2 = jnp.exp(numpyro.sample("log", dist.ImproperUniform(dist.constraints.real, (), ())))
        numpyro.deterministic("tau2", tau2)
        omega2, sigma2, span = 0.0, 0.0, None
        if random_intercept:
            omega2 = numpyro.deterministic("omega2", tau2 * ratio("phi1", 1))
        if process != "none":
            sigma2 = numpyro.deterministic("sigma2", tau2 * ratio("phi2", mean_variance))
        if process == "exponential":
            span = numpyro.sample("range", dist.LogNormal(np.log(lag), 1.5))
        variances = tau2 * sample_prior_variances(prior, sds.size, ids.max() + 1) / sds**2
        covariance = dense_covariance(process, ids, times, omega2, sigma2, tau2, span, jnp)
        if sets is not None:
            shared = numpyro.deterministic("omega2_set", tau2 * ratio("phi0", 1))
            covariance += shared * (sets[:, None] == sets)
        add_marginal_likelihood(covariance, design, y, variances)

    with jax.enable_x64(True):
        kernel = NUTS(model, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=400, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(0))
        samples = jax.device_get(mcmc.get_samples())
    return samples, draw_coefficients(samples["root"])


def add_marginal_likelihood(covariance, design, y, variances):
    """Integrate out the coefficients, of which the last have the prior ``variances``."""
    factor = jnp.linalg.cholesky(covariance)
    whitened = jax.scipy.linalg.solve_triangular(factor, np.column_stack([design, y]), lower=True)
    precision = jnp.pad(1 / variances, (design.shape[1] - variances.size, 1))
    root = jnp.linalg.cholesky(whitened.T @ whitened + jnp.diag(precision))
    numpyro.deterministic("root", root)
    log_dets = jnp.log(jnp.concatenate([jnp.diag(factor), jnp.diag(root)[:-1], variances**0.5]))
    numpyro.factor("likelihood", -jnp.sum(log_dets) - root[-1, -1] ** 2 / 2)


def draw_coefficients(roots):
    """Draw the coefficients once for each draw's "root"."""
    whitened = roots[:, -1, :-1] + np.random.default_rng(0).normal(size=roots[:, -1, :-1].shape)
    return np.linalg.solve(roots[:, :-1, :-1].mT, whitened[..., None])[..., 0].T


def assert_same_distribution(name, first, second):
    """Compare the distribution functions of two (chains, draws) arrays at three points.

    4.5 standard errors is passed by chance once in 150,000 comparisons.
    """
    for probability in (0.1, 0.5, 0.9):
        cut = np.quantile(np.concatenate([first.ravel(), second.ravel()]), probability)
        below = [(draws <= cut).astype(float) for draws in (first, second)]
        sizes = [float(az.ess(indicator, method="mean")) for indicator in below]
        error = np.sqrt(probability * (1 - probability) * sum(1 / size for size in sizes))
        gap = below[0].mean() - below[1].mean()
        assert min(sizes) > 200, f"{name}: too few effective draws to compare, {sizes}"
        assert abs(gap) < 4.5 * error, f"{name} at {probability}: {gap:.3f}, error {error:.3f}"
