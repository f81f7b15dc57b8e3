"""Binary and count responses: fit_lmm's smallest bulk ESS per CPU second, beside blackjax's NUTS.

The cohorts have 200 subjects with 6 visits, and five effects under the horseshoe. Both samplers
run in float64, one thread for each chain, and ArviZ measures both over all coefficients, the
variances and the global scale. Times are of sampling alone.

NUTS has the same posterior with a noncentred horseshoe, markers stored by subject where they can
be, and each distinct count's gamma function evaluated once. Its random intercepts are centred as
far as each subject's information warrants. It starts at jaxsel's estimates and adapts a diagonal
mass matrix. `--wide` instead times default fits of 5,000 subject-level markers.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from benchmarking import print_header, print_row, timed
from jax.scipy.special import gammaln
from nuts_peer import smallest_ess

import jaxsel
from jaxsel.runtime.cpu_chains import CPUChains
from jaxsel_kernels.cpu import FUSION_OPTIONS, ONE_THREAD, WIDEST_VECTORS
from jaxsel_kernels.glmm.model import INTERCEPT_SD, SLAB_SD

SUBJECTS, VISITS, EFFECTS = 200, 6, 5
DESIGNS = {
    "binomial": {"family": "binomial"},
    "rare": {"family": "binomial", "mean_response": 0.05},
    "poisson": {"family": "poisson", "effect": 0.3, "omega2": 0.5},
    "negative_binomial": {"family": "negative_binomial", "effect": 0.3, "omega2": 0.5},
}
ROLES = {"response": "y", "subject": "id", "time": "time"}


def build_log_density(table: pd.DataFrame, fit: jaxsel.GLMMFit) -> tuple[Callable, dict, dict]:
    """Return a function that gives the log density and tracked values, its data, and a start."""
    likelihood, names = fit.options.likelihood, fit.schema.marker_names
    response = table["y"].to_numpy(float).reshape(SUBJECTS, VISITS)
    columns = table[["time", *names]]
    design = ((columns - columns.mean()) / columns.std()).to_numpy()
    by_subject = not fit.visits.marker_counts.varying
    counts, multiplicities = np.unique(response, return_counts=True)
    totals, omega2 = response.sum(axis=1), np.median(fit.posterior.get_other_draws("omega2"))
    information = totals / (1 + likelihood.has_dispersion * 0.5 * totals / VISITS)
    if likelihood.is_binary:
        information = totals * (1 - totals / VISITS)
    data = {
        "response": response.T.copy(),
        "times": design[:VISITS, :1],
        "markers": design.reshape(SUBJECTS, VISITS, -1).T[1:, : 1 if by_subject else None].copy(),
        "centring": omega2 * information / (1 + omega2 * information),
    }
    global_scale = EFFECTS / len(names) / SUBJECTS**0.5

    def evaluate(point: dict, data: dict) -> tuple[jax.Array, jax.Array]:
        intercept, slope, log_omega2, log_dispersion, log_global = point["scalars"]
        coef = global_scale * jnp.exp(log_global + point["log_local"]) * point["normals"]
        marker_part = jnp.tensordot(coef, data["markers"], 1)
        # The part of a subject's mean that is centred, and the log SD of what is sampled.
        level, log_sd = intercept + by_subject * marker_part[0], log_omega2 / 2
        centring = data["centring"]
        latents = (point["subjects"] - centring * level) * jnp.exp(-centring * log_sd)
        predictor = intercept + slope * data["times"] + marker_part + jnp.exp(log_sd) * latents
        density = jnp.sum(data["response"] * predictor)
        if likelihood.has_dispersion:
            size, inflation = jnp.exp(-log_dispersion), 1 + jnp.exp(predictor + log_dispersion)
            density -= jnp.sum((data["response"] + size) * jnp.log(inflation))
            rising = gammaln(counts + size) - gammaln(size) + counts * log_dispersion
            density += rising @ multiplicities
        elif likelihood.is_binary:
            density -= jnp.sum(jnp.log(1 + jnp.exp(predictor)))
        else:
            density -= jnp.sum(jnp.exp(predictor))
        logs = jnp.append(point["log_local"], log_global)
        density += jnp.sum(logs - jnp.log(1 + jnp.exp(2 * logs))) - centring.sum() * log_sd
        density += sum(x - 2 * jax.nn.softplus(x) for x in (log_omega2, log_dispersion))
        squares = latents @ latents + point["normals"] @ point["normals"]
        squares += (intercept / INTERCEPT_SD) ** 2 + (slope**2 + coef @ coef) / SLAB_SD**2
        tracked = [intercept, slope, log_omega2, log_global, coef]
        tracked += [log_dispersion] * likelihood.has_dispersion
        return density - squares / 2, jnp.hstack(tracked)

    estimates = fit.summary()["estimate"].to_numpy()
    coef, intercept = estimates[2:] * columns.std().to_numpy()[1:], estimates[0]
    local = np.maximum(np.abs(coef) / global_scale, 1)
    start = {
        "scalars": np.array([intercept, 0, np.log(omega2), -0.7, 0]),
        "log_local": np.log(local),
        "normals": coef / local / global_scale,
        "subjects": data["centring"] * intercept,
    }
    return evaluate, data, start


def run_nuts(table: pd.DataFrame, fit: jaxsel.GLMMFit, arguments: argparse.Namespace) -> list:
    """Return the ESS per second, and the mean gradients and the divergent fraction of a draw."""
    evaluate, data, start = build_log_density(table, fit)
    compile_function = partial(
        jax.jit, compiler_options=FUSION_OPTIONS | ONE_THREAD | WIDEST_VECTORS
    )

    @compile_function
    def adapt(key: jax.Array, data: dict) -> tuple:
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            lambda x: evaluate(x, data)[0],
            target_acceptance_rate=arguments.acceptance,
        )
        return adaptation.run(key, start, arguments.warmup)[0]

    def sample(key: jax.Array, data: dict, adapted: tuple) -> tuple:
        kernel = blackjax.nuts(lambda x: evaluate(x, data)[0], **adapted[1])

        def step(state: tuple, key: jax.Array) -> tuple:
            state, info = kernel.step(key, state)
            tracked = evaluate(state.position, data)[1]
            return state, (tracked, info.num_integration_steps, info.is_divergent)

        return jax.lax.scan(step, adapted[0], jax.random.split(key, arguments.draws))[1]

    data, keys = jax.device_put(data), jax.random.split(jax.random.key(0), arguments.chains)
    states = jax.block_until_ready([adapt(jax.random.fold_in(key, 1), data) for key in keys])
    compiled = compile_function(sample).lower(keys[0], data, states[0]).compile()
    start_time = time.process_time()
    runs = [jax.device_get(compiled(key, data, x)) for key, x in zip(keys, states, strict=True)]
    seconds = time.process_time() - start_time
    draws, gradients, divergences = map(np.array, zip(*runs, strict=True))
    return [smallest_ess(draws.transpose(2, 0, 1)) / seconds, gradients.mean(), divergences.mean()]


def run_jaxsel(table: pd.DataFrame, family: str) -> tuple[jaxsel.GLMMFit, float]:
    """Return the fit and its ESS per second."""
    seconds, sample_chunk = [], CPUChains.sample_chunk

    def time_chunk(*inputs: object) -> None:
        start_time = time.process_time()
        sample_chunk(*inputs)
        seconds.append(time.process_time() - start_time)

    with patch.object(CPUChains, "sample_chunk", time_chunk):
        options = {"family": family, "process": "none", "trend": "linear", "draws": 1000}
        fit = jaxsel.fit_lmm(table, **ROLES, **options)
    return fit, smallest_ess(fit.posterior.draws) / sum(seconds)


def time_wide_fits(names: list[str]) -> None:
    """Print the time of a default fit until convergence, with compilation."""
    print_header(["Response", "Seconds", "CPU seconds", "Iterations", "Converged", "Found"])
    for name in names:
        design = DESIGNS[name] | {"n_markers": 5000, "marker_level": "subject", "effect": 1.0}
        table, truth = jaxsel.simulate_outcomes(**design)
        start_time = time.process_time()
        fit, seconds = timed(jaxsel.fit_lmm, table, **ROLES, family=design["family"])
        found = f"{np.count_nonzero(truth[fit.selected])} of 3, in {len(fit.selected)}"
        cpu_seconds = time.process_time() - start_time
        print_row([name, seconds, cpu_seconds, fit.posterior.iterations, fit.converged, found])


def main() -> None:
    """Print one row for each response, number of markers and level of the markers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", nargs="+", default=list(DESIGNS), choices=DESIGNS)
    parser.add_argument("--markers", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--levels", nargs="+", default=["visit", "subject"])
    parser.add_argument("--chains", type=int, default=1, help="of NUTS")
    parser.add_argument("--warmup", type=int, default=300, help="of NUTS")
    parser.add_argument("--draws", type=int, default=1500, help="of NUTS, for each chain")
    parser.add_argument("--acceptance", type=float, default=0.9, help="the target of NUTS")
    parser.add_argument("--wide", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxsel.ConvergenceWarning)
    if arguments.wide:
        time_wide_fits(arguments.responses)
        return
    jax.config.update("jax_enable_x64", True)
    labels = ["jaxsel", "NUTS", "jaxsel is", "NUTS's gradients per draw", "Divergent"]
    print_header(["Response", "Markers", "Level", *labels])
    for count, level, name in itertools.product(
        arguments.markers, arguments.levels, arguments.responses
    ):
        design = DESIGNS[name] | {"n_markers": count, "marker_level": level, "n_effects": EFFECTS}
        table, _ = jaxsel.simulate_outcomes(**design)
        fit, rate = run_jaxsel(table, design["family"])
        nuts_rate, *details = run_nuts(table, fit, arguments)
        print_row([name, count, level, rate, nuts_rate, f"{rate / nuts_rate:.1f}×", *details])


if __name__ == "__main__":
    main()
