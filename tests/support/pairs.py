"""A small case-control study, and its exact posterior."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

ROLES = {"response": "y", "primary": "u*", "secondary": "v*", "covariates": "sex", "max_size": 3}


def small_study(seed=0, rows=60):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, 8))
    values[:, 1] = 0.95 * values[:, 0] + 0.3 * values[:, 1]
    male = rng.random(rows) < 0.5
    log_odds = 1.3 * values[:, 0] + 0.5 * values[:, 2] - 0.7 * values[:, 6] + 0.8 * male - 0.5
    names = [f"{letter}{pair}" for letter in "uv" for pair in (1, 2, 3, 4)]
    table = pd.DataFrame(5 + values * np.arange(1, 9), columns=names)
    cases = rng.random(rows) < special.expit(log_odds)
    return table.assign(sex=np.where(male, "m", "f"), y=np.where(cases, "case", "control"))


def enumerate_posterior(table, beta, scales, max_size=3):
    """Return every model's levels, probability and mean slopes, by importance sampling.

    Each position's scale is integrated out, which leaves a multivariate t with 2 degrees of
    freedom.
    """
    values = np.column_stack([table["sex"] == "m", table.filter(regex="^[uv]")]).astype(float)
    standard_deviations = values.std(axis=0, ddof=1)
    design = np.column_stack(
        [np.ones(len(table)), (values - values.mean(axis=0)) / standard_deviations]
    )
    signed = design * np.where(table["y"] == "case", 1, -1)[:, None]
    models = np.array(
        [m for m in itertools.product(range(3), repeat=4) if np.count_nonzero(m) <= max_size]
    )
    log_weights, means = np.zeros(len(models)), np.zeros((len(models), 10))
    for index, levels in enumerate(models):
        size, both = (levels > 0).sum(), (levels > 1).sum()
        used = np.concatenate([[True, True], levels > 0, levels > 1])
        columns = signed[:, used]

        def compute_log_density(coef, size=size, columns=columns):
            total = -np.logaddexp(0, -coef @ columns.T).sum(-1) - (coef[..., :2] ** 2).sum(-1) / 200
            for part, scale in zip(np.split(coef[..., 2:], [size], axis=-1), scales, strict=True):
                half = part.shape[-1] / 2
                total += special.gammaln(1 + half) - half * np.log(2 * np.pi * scale**2)
                total -= (1 + half) * np.log1p((part**2).sum(-1) / (2 * scale**2))
            return total

        mode = optimize.minimize(
            lambda coef, f=compute_log_density: -f(coef), np.zeros(used.sum())
        ).x
        weights = special.expit(columns @ mode) * special.expit(-columns @ mode)
        shape = np.linalg.inv(
            columns.T * weights @ columns + np.diag((np.arange(mode.size) > 1) * 0.7)
        )
        uniforms = stats.qmc.Sobol(mode.size, seed=0).random_base2(13)
        noise = stats.t.ppf(uniforms, 6)
        factor = np.linalg.cholesky(shape)
        coef = mode + noise @ factor.T
        ratios = (
            compute_log_density(coef)
            - stats.t.logpdf(noise, 6).sum(1)
            + np.log(np.diag(factor)).sum()
        )
        prior = special.betaln(beta[0] + both, beta[1] + size - both) - math.log(math.comb(4, size))
        log_weights[index] = special.logsumexp(ratios) + prior
        means[index, used] = special.softmax(ratios) @ coef
    return models, special.softmax(log_weights), means[:, 1:] / standard_deviations
