"""Each step of a longitudinal analysis at the size of Gecili et al.'s, beside one fit.

The cohort is that of experiments/cystic_fibrosis.py. Times include compilation.
"""

import argparse
import runpy
import warnings
from pathlib import Path

from benchmarking import print_header, print_row, timed

import jaxsel
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table

STUDY = runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "cystic_fibrosis.py"))


def main() -> None:
    """Print one row per step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prior", default="horseshoe")
    prior = parser.parse_args().prior
    warnings.simplefilter("ignore")
    table = jaxsel.join_tables(*STUDY["simulate"](0), on="id")
    roles = STUDY["ROLES"] | {"markers": "P*", "covariates": STUDY["CLINICAL"]}
    model = {"process": "integrated_brownian", "trend": "linear"}

    def prepare(**options: int) -> None:
        preprocess_table(
            table, ModelOptions.resolve(**model), MarkerOptions(log2=True, **options), **roles
        )  # type: ignore[arg-type]

    print_header(["Step", "Seconds"])
    fit, seconds = timed(
        jaxsel.fit_lmm, table, **roles, log2=True, imputations=1, prior=prior, **model
    )
    print_row([f"One fit, {fit.posterior.iterations:,} iterations", seconds])
    steps = {
        "Filter, log2 and five imputations": lambda: prepare(imputations=5),
        "The same with products with time": lambda: prepare(imputations=5, time_interactions=True),
        "The same with a screen instead": lambda: prepare(imputations=5, top=7),
        "Variogram": fit.plot_variogram,
        "Compare, without refits": lambda: jaxsel.compare({"": fit}, folds=None),
        "Predict all 6,718 visits": lambda: fit.predict(table),
        "Every subject's rate and risk": lambda: fit.rates(threshold=-1.5),
        "One trajectory": lambda: fit.plot_trajectory("S01", threshold=-1.5),
    }
    for name, step in steps.items():
        print_row([name, timed(step).seconds])


if __name__ == "__main__":
    main()
