"""Smallest bulk ESS per second over α, β, φ₁, φ₂ and τ²: fit_lmm beside NumPyro's NUTS.

Both run 4 chains in float64 on all cores, and ArviZ measures both. NUTS's time is sampling alone.
jaxsel has one row for that, and one for the whole call with rotation, warm-up and diagnostics.

NUTS starts at the GLS solution. Under the lasso it is handed mass matrices that no warm-up could
better, the diagonal and the whole of the posterior covariance; under the horseshoe it adapts.
Dense blocks give the same trajectories as the rotated likelihood at a higher price, so their
row is the rotated run's ESS a gradient, times their own measured gradients a second.
"""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from benchmarking import print_header, print_row, timed
from nuts_peer import (
    Problem,
    dense_terms,
    prepare,
    rotated_terms,
    smallest_ess,
    tuned_nuts,
    unconstrained_covariance,
)

import jaxsel
from jaxsel.runtime.backend import count_cores, limit_blas_threads
from jaxsel.runtime.cpu_chains import CPUChains
from jaxsel_kernels.cpu import FUSION_OPTIONS, ONE_THREAD, WIDEST_VECTORS

CHAINS = 4
# Markers, and NUTS's warm-up and draws per chain. Its ESS is unreliable in much shorter runs.
RUNS = {
    "lasso": [(20, 100, 1000), (100, 100, 1000), (500, 50, 300)],
    "horseshoe": [(20, 200, 500), (100, 200, 500)],
}


def run_nuts(
    table: pd.DataFrame, prior: str, covariance: np.ndarray | None, warmup: int, draws: int
) -> Iterator[tuple]:
    """Yield a name, ESS per second, and seconds of sampling, warm-up and compilation."""
    data = prepare(table)
    p = data.design.shape[1] - 2
    name = "adapted mass"
    if covariance is not None:
        name = "exact dense mass" if covariance.ndim == 2 else "exact diagonal mass"
    data = jax.device_put(data)

    def build(terms: Callable) -> tuple[list, Callable, float]:
        kernel = tuned_nuts(data, prior, terms, covariance)
        first = kernel.init(jax.random.key(0), warmup, model_args=(data,), model_kwargs={})
        states = [first._replace(rng_key=jax.random.key(chain)) for chain in range(CHAINS)]

        @partial(jax.jit, compiler_options=FUSION_OPTIONS | ONE_THREAD | WIDEST_VECTORS)
        def advance(state: tuple, data: Problem, count: int) -> tuple:
            def step(index: jax.Array, carry: tuple) -> tuple:
                state = kernel.sample(carry[0], (data,), {})
                tracked = kernel.postprocess_fn((data,), {})(state.z)["tracked"]
                return state, carry[1].at[index % draws].set(tracked), carry[2] + state.num_steps

            return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((draws, p + 5)), 0))

        def map_chains(states: list, count: int) -> tuple:
            with limit_blas_threads(), ThreadPoolExecutor(count_cores()) as pool:
                runs = pool.map(lambda s: jax.block_until_ready(advance(s, data, count)), states)
                return tuple(zip(*runs, strict=True))

        compiling = timed(map_chains, states, 0)
        map_chains(compiling.result[0], 0)
        return states, map_chains, compiling.seconds

    states, map_chains, compiling = build(rotated_terms)
    (states, _, _), warming = timed(map_chains, states, warmup)
    (states, retained, gradients), seconds = timed(map_chains, states, draws)
    ess = smallest_ess(np.stack(retained).transpose(2, 0, 1))
    yield name, ess / seconds, seconds, warming, compiling
    if name == "exact diagonal mass":
        _, map_chains, compiling = build(dense_terms)
        (_, _, dense_gradients), seconds = timed(map_chains, states, 1)
        rate = float(ess / sum(gradients) * sum(dense_gradients) / seconds)
        yield "dense blocks", rate, seconds, "", compiling


def run_jaxsel(table: pd.DataFrame, prior: str) -> tuple:
    """Return the fit, its ESS, and seconds of sampling, of the rest and of compilation."""
    options = {"response": "y", "subject": "id", "time": "age", "prior": prior}
    options |= {"process": "integrated_brownian", "trend": "linear"}
    compiling = timed(jaxsel.fit_lmm, table, **options, draws=10).seconds
    compiling -= timed(jaxsel.fit_lmm, table, **options, draws=10).seconds
    chunks, sample = [], CPUChains.sample_chunk
    with patch.object(
        CPUChains, "sample_chunk", lambda *x: chunks.append(timed(sample, *x).seconds)
    ):
        fit, seconds = timed(jaxsel.fit_lmm, table, **options, draws=2000)
    other = fit.posterior.get_other_draws
    variances = [other("omega2") / other("tau2"), other("sigma2") / other("tau2"), other("tau2")]
    ess = smallest_ess(np.concatenate([fit.posterior.coefficients, variances]))
    return fit, ess, sum(chunks), seconds - sum(chunks), compiling


def main() -> None:
    """Print one row for each prior, number of markers and sampler."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markers", type=int, nargs="+", help="run only these of RUNS")
    parser.add_argument("--priors", nargs="+", default=list(RUNS), choices=RUNS)
    parser.add_argument("--rho", type=float, default=0.1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxsel.ConvergenceWarning)
    jax.config.update("jax_enable_x64", True)
    if "OPENBLAS_CORETYPE" in os.environ:
        print("Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE: they slow both samplers.")

    print_header(
        ["Prior", "p", "Sampler", "ESS/s", "jaxsel is", "Timed s", "Set-up s", "Compile s"]
    )
    for prior in arguments.priors:
        for p, *lengths in RUNS[prior]:
            if arguments.markers and p not in arguments.markers:
                continue
            table = jaxsel.simulate_cohort(n_markers=p, rho=arguments.rho, seed=p)
            fit, ess, seconds, rest, compiling = run_jaxsel(table, prior)
            jaxsel_result, whole = ess / seconds, ess / (seconds + rest)
            print_row([prior, p, "jaxsel", jaxsel_result, "", seconds, rest, compiling])
            print_row([prior, p, "jaxsel, the whole call", whole, "", seconds + rest, "", ""])
            masses = [None]
            if prior == "lasso":
                exact = unconstrained_covariance(fit, table)
                masses = [np.diag(exact), exact]
            for covariance in masses:
                runs = run_nuts(table, prior, covariance, *lengths)
                for name, nuts_result, *times in runs:
                    print_row(
                        [
                            prior,
                            p,
                            f"NUTS, {name}",
                            nuts_result,
                            f"{jaxsel_result / nuts_result:.1f}×",
                            *times,
                        ]
                    )


if __name__ == "__main__":
    main()
