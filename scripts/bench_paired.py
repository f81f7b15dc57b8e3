"""Paired selection at the paper's size: against its own moves, against millipede, and by default.

`millipede` needs `pip install millipede-regression`.
"""

import argparse
import resource
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from benchmarking import print_header, print_row, timed
from paper_moves import sample_inclusion
from scipy.special import expit
from threadpoolctl import threadpool_limits

import jaxsel
import jaxsel.paired.options

ROLES: dict[str, Any] = {"response": "y", "primary": "u*", "secondary": "v*"}
# The correlation of each cluster with the one before, in turn.
NEIGHBOURS = (0, 0.95, 0.9, 0.6, 0.3)
EFFECTS = {76: 2, 1196: -1.5, 151: 1.3, 1047: 1.2, 455: -1, 1258: 1}


def simulate(seed: int, pairs: int = 1289, rows: int = 254) -> pd.DataFrame:
    """Imitate the pancreatic cancer data: a third are cases, and six clusters matter."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(pairs, 2, rows))
    for pair in range(1, pairs):
        rho = NEIGHBOURS[pair % len(NEIGHBOURS)]
        values[pair] = rho * values[pair - 1] + (1 - rho**2) ** 0.5 * values[pair]
    values -= values.mean(axis=-1, keepdims=True)
    values /= values.std(axis=-1, ddof=1, keepdims=True)
    log_odds = -1.5 + list(EFFECTS.values()) @ values[list(EFFECTS), 0] + 0.8 * values[76, 1]
    names = [f"{letter}{pair + 1}" for pair in range(pairs) for letter in "uv"]
    table = pd.DataFrame(values.reshape(-1, rows).T, columns=names)
    return pd.concat(
        [pd.Series(rng.random(rows) < expit(log_odds), name="y", dtype=int), table], axis=1
    )


def run_jaxsel_chain(table: pd.DataFrame, draws: int, seed: int, **options: Any) -> np.ndarray:
    """Return the inclusion probabilities of one chain."""
    with warnings.catch_warnings(action="ignore", category=jaxsel.ConvergenceWarning):
        fit = jaxsel.fit_paired(table, **ROLES | options, chains=1, draws=draws, seed=seed)
    return fit.inclusion()["any"].to_numpy()


def run_millipede_chain(table: pd.DataFrame, draws: int, seed: int) -> np.ndarray:
    """Return the same under a uniform size and N(0, 1) effects."""
    import torch
    from millipede import BernoulliLikelihoodVariableSelector

    torch.set_num_threads(1)
    priors = {"S": (1.0, 1.0), "tau": 1.0, "tau_intercept": 0.01}
    selector = BernoulliLikelihoodVariableSelector(table.filter(regex="y|u"), "y", **priors)
    selector.run(T=draws, T_burnin=draws // 5, verbosity=None, seed=seed)
    return selector.pip.to_numpy()


def calibrate_chain(
    chain: Callable[[int, int], np.ndarray], seconds: float
) -> Callable[[int], np.ndarray]:
    """Compile a sampler, and give it the number of draws that takes about this long."""
    chain(100, 0)
    short, long = (timed(chain, draws, 0).seconds for draws in (200, 2200))
    return partial(chain, int(200 + (seconds - short) / (long - short) * 2000))


def compare(samplers: dict[str, Callable[[int], np.ndarray]], runs: int, data_seed: int) -> None:
    """Print the summed variance between runs, alternating samplers so that both see any noise."""
    results = [[timed(sampler, seed) for sampler in samplers.values()] for seed in range(runs)]
    costs, means = [], []
    for name, timings in zip(samplers, zip(*results, strict=True), strict=True):
        estimates, seconds = (np.array(x) for x in zip(*timings, strict=True))
        variance = estimates.var(axis=0, ddof=1).sum()
        costs.append(variance * seconds.mean())
        means.append(estimates.mean(axis=0))
        distance = np.abs(means[-1] - means[0]).max()
        print_row([data_seed, name, seconds.mean(), variance, costs[-1] / costs[0], distance])


def run_default_fit(table: pd.DataFrame, label: Any, **options: Any) -> None:
    """Time a whole fit with its summary."""
    fit, seconds = timed(jaxsel.fit_paired, table, **ROLES, **options)
    seconds += timed(fit.summary).seconds
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    error = fit.inclusion().filter(like="mcse").max(axis=None)
    print_row([label, seconds, fit.posterior.iterations, error, fit.converged, memory])


def main() -> None:
    """Print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["paper", "millipede", "default", "lasso"])
    parser.add_argument("--data-seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--pairs", type=int, default=1289)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--draws", type=int)
    arguments = parser.parse_args()
    tables = {seed: simulate(seed, arguments.pairs) for seed in arguments.data_seeds}
    if arguments.job == "default":
        print_header(["Data", "Seconds", "Iterations", "Largest error", "Converged", "Peak GB"])
        for seed, table in tables.items():
            run_default_fit(table, seed, draws=arguments.draws)
    elif arguments.job == "lasso":
        print_header(["Data", "Seconds", "Selected", "Converged"])
        for seed, table in tables.items():
            fit, seconds = timed(jaxsel.fit_sparse_group_lasso, table, **ROLES)
            print_row([seed, seconds, len(fit.selected), fit.converged])
    else:
        print_header(["Data", "Sampler", "Seconds", "Variance", "Ratio", "Largest difference"])
        threadpool_limits(1)
        # The short runs that calibrate a chain must make the moves of a default fit.
        jaxsel.paired.options.MIN_LONG_RUN_DRAWS = 0
        for seed, table in tables.items():
            options: dict[str, Any] = {}
            if arguments.job == "paper":
                values = np.ascontiguousarray(table.to_numpy()[:, 1:].T)
                peer = partial(sample_inclusion, table["y"].to_numpy(), values, arguments.seconds)
                sample_inclusion(table["y"].to_numpy(), values, 0.5, 0)
            else:
                peer = calibrate_chain(partial(run_millipede_chain, table), arguments.seconds)
                options = {"secondary": None, "scale_shape": 1e6}
            jaxsel_sampler = calibrate_chain(
                partial(run_jaxsel_chain, table, **options), arguments.seconds
            )
            compare({"jaxsel": jaxsel_sampler, arguments.job: peer}, arguments.runs, seed)


if __name__ == "__main__":
    main()
