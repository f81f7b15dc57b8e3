"""Smallest bulk ESS per CPU second with a random slope and crossed groups: fit_lmm beside NUTS.

NUTS gets the subjects' effects integrated out, by 2 × 2 algebra in O(rows), and starts at a
posterior draw. Under the lasso it is handed the exact posterior covariance as its mass matrix.
Under the horseshoe, which is non-centred, it adapts a diagonal one. Only sampling is timed for
NUTS. For jaxsel it is the whole call, but for compilation.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from benchmarking import print_header, print_row
from numpyro.infer import NUTS
from nuts_peer import smallest_ess

import jaxsel
from jaxsel_kernels.cpu import get_cpu_compiler_options

GROUPS = {"site": 10, "plate": 20}
DESIGN: dict[str, Any] = {"n_markers": 100}
DESIGN |= {"sigma2": 0, "omega2_slope": 2, "omega2_site": 30, "omega2_plate": 15}
DESIGN |= {f"n_{name}s": count for name, count in GROUPS.items()}
SHAPES = {"paper": {}, "short": {"n_subjects": 200, "min_visits": 4, "max_visits": 12}}
# NUTS's position: these coefficients, the groups' effects, the variances, then the prior's scales.
COEFFICIENT_COUNT, VARIANCE_COUNT = 2 + DESIGN["n_markers"], 6


def split_position(position: Any, prior: str, subject_count: int) -> tuple:
    """Return the coefficients, the groups' effects, the log variances and the log scales."""
    sizes = np.cumsum([COEFFICIENT_COUNT, sum(GROUPS.values()), VARIANCE_COUNT])
    coef, effects, logs, scales = jnp.split(position, sizes)
    if prior == "horseshoe":
        base = 5 / DESIGN["n_markers"] / subject_count**0.5
        coef = coef.at[2:].multiply(base * jnp.exp(logs[0] / 2 + scales[0] + scales[1:]))
    return coef, effects, logs, scales


def build_potential(table: pd.DataFrame, prior: str) -> Callable:
    """The variances are log τ², the log ratios of intercept, slope, site and plate, and atanh ρ."""
    columns = table[["age", *table.filter(like="marker")]]
    design = np.column_stack([np.ones(len(table)), (columns - columns.mean()) / columns.std()])
    subjects, times, y = pd.factorize(table["id"])[0], design[:, 1], table["y"].to_numpy()
    sites, plates = (pd.factorize(table[name], sort=True)[0] for name in GROUPS)
    n, t, tt = (np.bincount(subjects, times**power) for power in range(3))

    def compute_potential(position: jax.Array) -> jax.Array:
        coef, effects, logs, scales = split_position(position, prior, n.size)
        residual = y - design @ coef - effects[sites] - effects[GROUPS["site"] + plates]
        products = jnp.stack([residual, residual * times], axis=1)
        r, rt = jax.ops.segment_sum(products, subjects, n.size, indices_are_sorted=True).T
        sds, unexplained = jnp.exp(logs[1:3] / 2), jnp.cosh(logs[5]) ** -2
        first, second = sds**-2 / unexplained
        cross = -jnp.tanh(logs[5]) / (sds.prod() * unexplained)
        a, b, c = first + n, cross + t, second + tt
        dets = a * c - b**2
        squares = residual @ residual - jnp.sum((c * r**2 - 2 * b * r * rt + a * rt**2) / dets)
        deviance = jnp.log(dets).sum() + n.size * (logs[1] + logs[2] + jnp.log(unexplained))
        deviance += y.size * logs[0] + squares * jnp.exp(-logs[0])
        effect_logs = logs[0] + jnp.repeat(logs[3:5], np.array(list(GROUPS.values())))
        deviance += jnp.sum(effect_logs + effects**2 * jnp.exp(-effect_logs))
        log_prior = jnp.sum(logs[1:5] - 2 * jax.nn.softplus(logs[1:5])) + jnp.log(unexplained)
        if prior == "lasso":
            log_rate = (scales[0] - logs[0]) / 2
            log_prior += jnp.sum(log_rate - jnp.exp(log_rate) * jnp.abs(coef[2:]))
            log_prior += scales[0] - jnp.exp(scales[0])
        else:
            log_prior -= jnp.sum(position[2 : coef.size] ** 2) / 2 + jnp.log(jnp.cosh(scales)).sum()
        return deviance / 2 - log_prior

    return compute_potential


def convert_draws(fit: jaxsel.LMMFit, table: pd.DataFrame) -> np.ndarray:
    """Return a fit's draws as NUTS's positions under the lasso, ``(quantities, chains, draws)``."""
    columns, times = table[fit.schema.terms[1:]], table["age"] - table["age"].min()
    coef = fit.posterior.coefficients.copy()
    coef[0] += np.tensordot(columns.assign(age=times).mean().to_numpy(), coef[1:], 1)
    coef[1:] *= columns.std().to_numpy()[:, None, None]
    omega2, slope, correlation, site, plate, tau2, scale = fit.posterior.draws[len(coef) :]
    covariance = correlation * np.sqrt(omega2 * slope) + times.mean() * slope
    omega2 = omega2 + 2 * times.mean() * covariance - times.mean() ** 2 * slope
    ratios = np.log(np.array([omega2, slope * times.var(), site, plate]) / tau2)
    others = [
        np.log(tau2),
        *ratios,
        np.arctanh(covariance / np.sqrt(omega2 * slope)),
        np.log(scale**2),
    ]
    return np.concatenate([coef, fit.posterior.effects, others])


def run_nuts(table: pd.DataFrame, prior: str, reference: np.ndarray, draws: int) -> tuple:
    """Return one chain's smallest ESS, its CPU seconds, and its draws of the coefficients."""
    subject_count = table["id"].nunique()
    start, mass, warmup = reference[:, 0, -1].copy(), {}, 300
    if prior == "lasso":
        covariance = np.cov(reference.reshape(len(reference), -1))
        mass = {"dense_mass": True, "inverse_mass_matrix": covariance, "adapt_mass_matrix": False}
    else:
        # Each local scale starts where the coefficient's standardized value is 1.
        start = np.concatenate([start[:-1], np.zeros(1 + DESIGN["n_markers"])])
        sizes = split_position(
            np.where(np.arange(start.size) < COEFFICIENT_COUNT, 1, start), prior, subject_count
        )
        ratios = start[2:COEFFICIENT_COUNT] / sizes[0][2:]
        start[2:COEFFICIENT_COUNT], start[-ratios.size :] = np.sign(ratios), np.log(abs(ratios))
    kernel = NUTS(potential_fn=build_potential(table, prior), **mass)

    @partial(jax.jit, compiler_options=get_cpu_compiler_options(uses_all_cores=False))
    def advance(state: Any, count: int) -> tuple:
        def step(index: jax.Array, carry: tuple) -> tuple:
            state = kernel.sample(carry[0], (), {})
            coef, _, logs, _ = split_position(state.z, prior, subject_count)
            return state, carry[1].at[index % draws].set(jnp.append(coef, logs))

        stored = jnp.zeros((draws, COEFFICIENT_COUNT + VARIANCE_COUNT))
        return jax.lax.fori_loop(0, count, step, (state, stored))

    state = kernel.init(jax.random.key(0), warmup, jnp.asarray(start))
    state, _ = jax.block_until_ready(advance(state, warmup))
    jax.block_until_ready(advance(state, 0))
    before = time.process_time()
    stored = np.asarray(advance(state, draws)[1]).T
    seconds = time.process_time() - before
    return smallest_ess(stored[:, None]), seconds, stored


def main() -> None:
    """Print one row for each prior."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--priors", nargs="+", default=["lasso", "horseshoe"])
    parser.add_argument("--draws", type=int, default=1000, help="of NUTS")
    parser.add_argument("--shape", default="paper", choices=SHAPES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxsel.ConvergenceWarning)
    jax.config.update("jax_enable_x64", True)
    table = jaxsel.simulate_cohort(**DESIGN, **SHAPES[arguments.shape])
    model: dict[str, Any] = {"response": "y", "subject": "id", "time": "age", "process": "none"}
    model |= {"trend": "linear", "random_slopes": "age", "random_groups": list(GROUPS)}
    print_header(["Prior", "Route", "jaxsel ESS/s", "NUTS ESS/s", "Ratio", "Largest gap, in SDs"])
    for prior in arguments.priors:
        jaxsel.fit_lmm(table, **model, prior=prior, draws=10)
        before = time.process_time()
        fit = jaxsel.fit_lmm(table, **model, prior=prior, draws=2000)
        seconds, reference = time.process_time() - before, convert_draws(fit, table)
        tracked = np.concatenate(
            [reference[:COEFFICIENT_COUNT], reference[-1 - VARIANCE_COUNT : -1]]
        )
        rate = smallest_ess(tracked) / seconds
        ess, seconds, stored = run_nuts(table, prior, reference, arguments.draws)
        gaps = abs(stored.mean(axis=1) - tracked.mean(axis=(1, 2))) / tracked.std(axis=(1, 2))
        print_row(
            [prior, fit.settings["route"], rate, ess / seconds, rate * seconds / ess, gaps.max()]
        )


if __name__ == "__main__":
    main()
