"""The analysis of Kakourou and Mertens on simulated spectra: Tables 1 and 2, and cross-validation.

82 cases and 172 controls have 1,289 isotope clusters of 3 to 6 peaks. Clusters share ten factors,
as peptides of one protein do. Disease shifts the log abundance of seven clusters, numbered as in
the paper's Table 2, and tilts the isotope pattern of the first.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsel

CASE_COUNT, CONTROL_COUNT, CLUSTER_COUNT, FACTOR_COUNT = 82, 172, 1289, 10
# The differences between cases and controls, in SDs of a cluster's own log abundance.
SHIFTS = {77: 1.4, 1196: -1.0, 151: 0.9, 1047: 0.8, 455: -0.8, 1258: 0.7, 639: 0.6}
TILTED_CLUSTER, TILT = 77, 0.04
ABUNDANCE_SD, PEAK_SD = 0.4, 0.1
ROLES: dict[str, Any] = {"response": "cancer", "primary": "intensity_*", "secondary": "shape_*"}


def simulate_peaks(rng: np.random.Generator, is_case: np.ndarray) -> pd.DataFrame:
    """Return one row for each peak in each sample."""
    factors = rng.standard_normal((is_case.size, FACTOR_COUNT))
    abundances = factors @ rng.normal(0, 0.5 / FACTOR_COUNT**0.5, (FACTOR_COUNT, CLUSTER_COUNT))
    abundances += rng.standard_normal(abundances.shape)
    abundances[:, np.subtract(list(SHIFTS), 1)] += np.outer(is_case, list(SHIFTS.values()))

    peak_counts = rng.integers(3, 7, CLUSTER_COUNT)
    clusters = np.repeat(np.arange(CLUSTER_COUNT), peak_counts)
    isotopes = np.concatenate([np.arange(count) for count in peak_counts])
    log_heights = rng.uniform(8, 14, CLUSTER_COUNT)[clusters] - 0.2 * (isotopes - 1) ** 2
    log_heights = log_heights + ABUNDANCE_SD * abundances[:, clusters]
    log_heights += TILT * np.outer(is_case, isotopes * (clusters + 1 == TILTED_CLUSTER))
    log_heights += rng.normal(0, PEAK_SD, log_heights.shape)
    columns = pd.MultiIndex.from_arrays([clusters + 1, isotopes], names=["cluster", "isotope"])
    heights = pd.DataFrame(np.exp(log_heights), columns=columns).rename_axis("sample")
    return heights.melt(value_name="height", ignore_index=False).reset_index()


def main() -> None:
    """Print the tables, and write both fits' reports."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/spectra"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 3)

    is_case = np.arange(CASE_COUNT + CONTROL_COUNT) < CASE_COUNT
    peaks = simulate_peaks(np.random.default_rng(arguments.seed), is_case)
    table = jaxsel.summarize_isotopes(
        peaks, sample="sample", cluster="cluster", peak="isotope", intensity="height"
    ).assign(cancer=is_case)

    lasso = jaxsel.fit_sparse_group_lasso(table, **ROLES)
    bayesian = jaxsel.fit_paired(table, **ROLES, folds=10)
    print("Table 1", lasso.size_percentiles(bayesian), sep="\n")
    print("Table 2", bayesian.rank_stability(top=7), sep="\n")
    for name, fit in {"bayesian": bayesian, "lasso": lasso}.items():
        print(f"Cross-validation: {name}", fit.cross_validation.metrics(), sep="\n")
        fit.write_report(arguments.out / f"{name}.html", overwrite=True)
    lasso.plot(bayesian).savefig(arguments.out / "figure_7.png")


if __name__ == "__main__":
    main()
