"""The yeast cell-cycle analysis of Gecili et al.: selections, Table 2, and sensitivity to δ.

The data are `yeastG1` of the R package PGEE (Spellman et al., 1998; Wang, Chen and Li, 2007),
saved as a table with the columns id, y, time and one for each of 96 transcription factors.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

import jaxsel

# The paper's own origin, and its prior on the variance ratios.
MODEL: dict[str, Any] = {"trend": "linear", "origin": 0, "variance_prior": "uniform"}
ROLES: dict[str, Any] = {"response": "y", "subject": "id", "time": "time"}
PRIORS = ("lasso", "elastic_net", "adaptive_lasso", "ridge")
PROCESSES = ("integrated_brownian", "brownian", "exponential")


def compute_table_2(fits: dict[str, jaxsel.LMMFit]) -> pd.DataFrame:
    """Return -2 lppd and WAIC with the coefficients held at their draws, as in the paper."""
    with warnings.catch_warnings():
        # The warning is about leave-one-out, which this table does not report.
        warnings.simplefilter("ignore")
        scores = jaxsel.compare(fits, integrate=False, folds=None).loc[list(fits)]
    return pd.DataFrame({"-2 lppd": -2 * scores["lppd"], "WAIC": scores["waic"]})


def main() -> None:
    """Print the tables, and save them with the plots."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results/yeast"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 2)

    fits = {}
    for process in PROCESSES:
        for prior in PRIORS:
            fit = jaxsel.fit_lmm(arguments.data, **ROLES, **MODEL, prior=prior, process=process)
            print(f"{prior}, {process}: {', '.join(fit.selected)}", flush=True)
            fits[f"{prior}, {process}"] = fit
    print(comparison := jaxsel.compare(fits), flush=True)
    comparison.to_csv(arguments.out / "comparison.csv")
    print(table := compute_table_2(fits), flush=True)
    table.to_csv(arguments.out / "table_2.csv")

    papers = fits["elastic_net, integrated_brownian"]
    print(result := jaxsel.sensitivity(papers, delta=[1, 2, 4, 8]))
    result.plot().savefig(arguments.out / "sensitivity.png")
    papers.plot().savefig(arguments.out / "intervals.png")
    papers.plot_variogram().savefig(arguments.out / "variogram.png")


if __name__ == "__main__":
    main()
