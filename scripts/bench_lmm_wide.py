"""88 subjects, 6,718 rows and 5,011 subject-level markers: time and memory to convergence.

Each fit runs in a fresh process, so its time includes compilation and its peak memory includes
the table. One marker has an effect of 1, about nine standard errors.
"""

import argparse
import resource
import warnings

import numpy as np
import pandas as pd
from benchmarking import in_fresh_process, print_header, print_row, timed

import jaxsel
from jaxsel_kernels.priors import PRIORS

ROWS = 6718


def simulate_wide_cohort(n_covariates: int, seed: int) -> pd.DataFrame:
    """Simulate the cohort, with covariates that change at every visit."""
    table = jaxsel.simulate_cohort(
        n_markers=5011,
        marker_level="subject",
        min_visits=31,
        max_visits=122,
        effects=[1.0],
        omega2=1,
        sigma2=0.01,
        tau2=1,
        first_age=0,
        last_age=12,
        seed=seed,
    ).head(ROWS)
    values = np.random.default_rng(seed).normal(size=(ROWS, n_covariates))
    covariates = pd.DataFrame(values).add_prefix("covariate")
    return pd.concat([table.assign(y=table["y"] + 0.5 * values.sum(axis=1)), covariates], axis=1)


def run(prior: str, n_covariates: int, matched: bool, seed: int) -> list:
    """Fit once and return a row of the table."""
    warnings.simplefilter("ignore", jaxsel.ShrinkageWarning)
    table = simulate_wide_cohort(n_covariates, seed)
    covariates = [name for name in table.columns if name.startswith("covariate")]
    options: dict = {"matched": "pair"} if matched else {}
    if matched:
        table["pair"] = pd.factorize(table["id"])[0] // 2
    if prior == "group_lasso":
        options["groups"] = {
            k: [f"marker{j}" for j in range(k, k + 20)] for k in range(1, 5011, 20)
        }
    fit, seconds = timed(
        jaxsel.fit_lmm,
        table,
        response="y",
        subject="id",
        time="age",
        covariates=covariates,
        prior=prior,
        process="integrated_brownian",
        trend="linear",
        **options,
    )
    planted, posterior = fit.summary().loc["marker1"], fit.posterior
    return [
        prior + ", matched pairs" * matched,
        n_covariates,
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        posterior.iterations,
        f"{posterior.diagnostics.r_hat.max():.3f}",
        float(posterior.diagnostics.ess.min()),
        float(fit.hyperparameters()["ess"].min()),
        "{estimate:.2f} ({lower:.2f}, {upper:.2f})".format(**planted),
        ", ".join(fit.selected) or "none",
    ]


def main() -> None:
    """Print one row for each prior and number of covariates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--priors", nargs="+", default=list(PRIORS))
    parser.add_argument("--covariates", type=int, nargs="+", default=[0, 10])
    parser.add_argument("--matched", action="store_true", help="Fit an effect for pairs.")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    columns = ["Prior", "Covariates", "Seconds", "Peak GB", "Iterations", "Largest R-hat"]
    print_header([*columns, "Smallest ESS", "ESS of λ", "Planted effect", "Selected"])
    for n_covariates in arguments.covariates:
        for prior in arguments.priors:
            print_row(in_fresh_process(run, prior, n_covariates, arguments.matched, arguments.seed))


if __name__ == "__main__":
    main()
