"""Table 2 of Zheng et al.: `pgs_scenario_1.toml`, with each effect's selections and mean estimate.

As in the paper, an effect's estimates are averaged over the replicates that select it, and the
RMSE is between those means and the true effects.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsel
from jaxsel.sweeps.metrics import Metric
from jaxsel.sweeps.study_file import read_study

EFFECTS = [0.1, -0.2, 0.3, -0.4, 0.5, -0.6, 0.7, -0.8, 0.9, -1.0]


def create_estimate_metric(effect: float) -> Metric:
    """Return the metric of the marker that has this effect."""

    def get_selected_estimate(trial: jaxsel.Trial) -> float:
        """One marker's estimate; undefined if it was not selected."""
        return trial.column("estimate")[trial.selected & np.isclose(trial.truth, effect)].mean()

    return get_selected_estimate


def main() -> None:
    """Run the study, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/pgs-table-2"))
    arguments = parser.parse_args()
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 3)

    study = read_study(Path(__file__).with_name("pgs_scenario_1.toml"))
    metrics = {f"effect {effect}": create_estimate_metric(effect) for effect in EFFECTS}
    study = dataclasses.replace(study, metrics=study.resolved_metrics | metrics)
    by_method = jaxsel.sweep(study, out=arguments.out).replicates().groupby("method")
    means = by_method[list(metrics)].mean()
    print("Selections", by_method[list(metrics)].count(), "Mean estimates", means, sep="\n")
    rates = by_method[["true_positive_rate", "specificity"]].mean()
    print(rates.assign(rmse=((means - EFFECTS) ** 2).mean(axis=1) ** 0.5))


if __name__ == "__main__":
    main()
