"""Table 1 of Zheng et al.: the error in predicting lung function from miRNAs, on the paper's grid.

The data are `BJlung` and `BJmirna` of the R package PGS (Baccarelli et al., 2014), as two tables.
The paper's errors are about the sum of squares of one of ten folds, so these are too.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsel

CONFOUNDERS = [
    "pm25",
    "gender",
    "age",
    "bmi",
    "heat",
    "cigwear",
    "waytime",
    "workhr",
    "dewp",
    "temp",
]
MODEL: dict[str, Any] = {
    "response": "FEV1",
    "subject": "SID",
    "time": "WD",
    "covariates": CONFOUNDERS,
    "trend": "none",
    "sizes": [*range(10, 151, 20), 166],
    "strengths": np.linspace(0.06, 0.24, 10),
    "cautious": False,
}
FOLD_COUNT = 10


def main() -> None:
    """Print the table, with the markers ranked on all subjects and within each fold."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lung", type=Path)
    parser.add_argument("mirna", type=Path)
    parser.add_argument("--repeats", type=int, default=50)
    arguments = parser.parse_args()
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 3)
    table = jaxsel.join_tables(arguments.lung, arguments.mirna, on=["SID", "WD"])

    errors = {}
    for scope in ("all subjects", "each fold"):
        for screen_method in ("gee", "lmm"):
            fit = jaxsel.fit_pgs(
                table,
                **MODEL,
                screen_method=screen_method,
                screen_once=scope == "all subjects",
                folds=FOLD_COUNT,
                repeats=arguments.repeats,
            )
            print(f"{scope}, {screen_method}: top {fit.size}, λ = {fit.strength:g}:", *fit.selected)
            column = fit.comparison()["error"]
            column["PGS, at the grid's minimum"] = fit.grid().min(axis=None)
            errors[scope, screen_method] = column**2 * len(table) / FOLD_COUNT
    print(pd.DataFrame(errors))


if __name__ == "__main__":
    main()
