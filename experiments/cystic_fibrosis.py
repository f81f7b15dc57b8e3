"""A simulated cohort like the cystic fibrosis study of Gecili et al., and its whole analysis.

88 children in 44 matched pairs have 6,718 measurements of lung function. Of 6,000 proteins that
were measured once, 5,011 are missing in at most a fifth of them. P1 lowers lung function by 8 for
each doubling, P2 speeds its decline by 0.8 a year, and so does MRSA by 0.4.

Each step prints its time. Tables and plots go to the directory that --out names.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsel

N_ROWS, N_SUBJECTS, N_PROTEINS, N_USABLE = 6718, 88, 6000, 5011
RAPID_DECLINE = -1.5
ROLES: dict[str, Any] = {"response": "fev1", "subject": "id", "time": "age", "matched": "pair"}
CLINICAL = ["male", "homozygous", "MRSA", "age:MRSA"]
# The paper's model. The default would choose its own covariance, and a spline.
MODEL: dict[str, Any] = ROLES | {"process": "integrated_brownian", "trend": "linear"}
PROTEINS: dict[str, Any] = {"markers": "P*", "covariates": CLINICAL, "log2": True, "imputations": 2}


def simulate(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the visits, and the proteins' raw intensities by subject."""
    rng = np.random.default_rng(seed)
    lengths = {"min_visits": 31, "max_visits": 122, "first_age": 0, "last_age": 12}
    variances = {"omega2": 50, "sigma2": 0.15, "tau2": 77}
    base = jaxsel.simulate_cohort(
        n_markers=1, effects=[], slope=-1, seed=seed, **lengths, **variances
    ).head(N_ROWS)
    subjects, labels = pd.factorize(base["id"])
    years, pairs = base["age"].to_numpy(), subjects // 2

    factors = rng.standard_normal((N_SUBJECTS, 4)) @ rng.standard_normal((4, N_PROTEINS)) / 4
    logs = factors + 0.75**0.5 * rng.standard_normal((N_SUBJECTS, N_PROTEINS))
    infected = years > rng.uniform(0, 24, N_SUBJECTS)[subjects]
    effects = -8 * logs[subjects, 0] - years * (0.8 * logs[subjects, 1] + 0.4 * infected)
    visits = pd.DataFrame(
        {
            "id": base["id"],
            "pair": pairs + 1,
            "age": 6 + years,
            "fev1": base["y"] + effects + rng.normal(0, 30**0.5, N_SUBJECTS)[pairs],
            "male": rng.integers(2, size=N_SUBJECTS)[pairs],
            "homozygous": rng.integers(2, size=N_SUBJECTS)[pairs],
            "MRSA": infected.astype(int),
        }
    )

    n_gaps = np.append(rng.integers(0, 18, N_USABLE), rng.integers(18, 45, N_PROTEINS - N_USABLE))
    n_gaps[:2] = 4
    is_missing = rng.random(logs.shape).argsort(axis=0) < n_gaps
    intensities = np.where(is_missing, np.nan, 2 ** (logs + rng.uniform(14, 26, N_PROTEINS)))
    proteins = pd.DataFrame(intensities, labels, [f"P{index + 1}" for index in range(N_PROTEINS)])
    return visits, proteins.rename_axis("id").reset_index()


@contextmanager
def time_step(title: str) -> Iterator[None]:
    """Print a heading, and afterwards the time taken."""
    print(f"\n## {title}", flush=True)
    start = time.perf_counter()
    yield
    print(f"[{time.perf_counter() - start:.1f} s] {title}", flush=True)


def analyse_all_proteins(table: pd.DataFrame, output_directory: Path) -> None:
    """Fit every protein's effect on the level and on the rate, and predict from that fit."""
    with time_step("Fit all proteins and their products with age"):
        fit = jaxsel.fit_lmm(table, **MODEL, **PROTEINS, time_interactions=True)
        print(fit, fit.variance_components(), fit.imputations(), sep="\n")
    with time_step("Variogram"):
        fit.plot_variogram().savefig(output_directory / "variogram.png")
    with time_step("Predict every visit"):
        fit.predict(table).to_csv(output_directory / "predictions.csv")
    with time_step("Risk of rapid decline"):
        risks = fit.rates(threshold=RAPID_DECLINE).sort_values("probability")
        print(risks.tail(3))
    with time_step("Trajectory"):
        fit.plot_trajectory(risks.index[-1], threshold=RAPID_DECLINE).savefig(
            output_directory / "subject.png"
        )
    with time_step("Leave one subject out, without refits"):
        print(jaxsel.compare({"all proteins": fit}, folds=None).T)


def analyse_screened(table: pd.DataFrame, output_directory: Path) -> None:
    """Screen on half the pairs, and compare models of the best proteins on the other half."""
    with time_step("Screen, then fit the best 7"):
        fit = jaxsel.fit_lmm(table, **MODEL, **PROTEINS, time_interactions=True, top=7)
        print(fit)
    with time_step("The same on all subjects twice, as the paper does"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        print(jaxsel.fit_lmm(table, **MODEL, **PROTEINS, top=7, exploratory=True).selected)

    rest = table[table["id"].isin(fit.visits.subject_labels)]
    screened_options = PROTEINS | {"markers": fit.schema.marker_names[:7], "max_missing": 0.5}
    with time_step("Fit priors × processes"):
        fits = {
            f"{prior}, {process}": jaxsel.fit_lmm(
                rest,
                **ROLES,
                trend="linear",
                **screened_options,
                time_interactions=True,
                prior=prior,
                process=process,
            )
            for prior in ("lasso", "elastic_net")
            for process in ("integrated_brownian", "brownian", "exponential")
        }
    with time_step("Compare them"):
        print(comparison := jaxsel.compare(fits))
        comparison.to_csv(output_directory / "comparison.csv")
    with time_step("Sensitivity to r and δ"):
        base = fits["elastic_net, integrated_brownian"]
        print(result := jaxsel.sensitivity(base, r=[1, 2], delta=[1, 2, 4, 8]))
        result.plot().savefig(output_directory / "sensitivity.png")


def analyse_clinical(visits: pd.DataFrame) -> None:
    """Select among clinical variables and their products with age, as in the paper's Figure 2."""
    with time_step("Select clinical variables"):
        names = ["male", "homozygous", "MRSA"]
        print(jaxsel.fit_lmm(visits, **MODEL, markers=names, time_interactions=True))


def main() -> None:
    """Run the parts that are asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/cystic-fibrosis"))
    parser.add_argument("--parts", nargs="+", default=["all", "shortlist", "clinical"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 3)
    visits, proteins = simulate(arguments.seed)
    table = jaxsel.join_tables(visits, proteins, on="id")
    if "all" in arguments.parts:
        analyse_all_proteins(table, arguments.out)
    if "shortlist" in arguments.parts:
        analyse_screened(table, arguments.out)
    if "clinical" in arguments.parts:
        analyse_clinical(visits)


if __name__ == "__main__":
    main()
