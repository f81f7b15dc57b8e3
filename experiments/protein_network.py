"""Figure 1 of Zeng and Lumley, and an analysis of the shape of their third case study.

Both use simulated data. In the case study, 50 tumours have 200 abundances as responses, and 100
genes as predictors. One factor holds 30% of the genes' variance, and shifts every response.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsel

RESPONSE_COUNT = 200
FIGURE_ROW_COUNT, FIGURE_EDGE_COUNT, EDGE_PRECISION = 100, 31, 0.4
TUMOUR_COUNT, GENE_COUNT, FACTOR_FRACTION, FACTOR_EFFECT = 50, 100, 0.3, 0.25


def profile_variance(rng: np.random.Generator, output_directory: Path) -> None:
    """Compare estimates of the slopes' variance with the true one, along the path."""
    precision = np.eye(RESPONSE_COUNT)
    first = np.arange(FIGURE_EDGE_COUNT)
    precision[first, first + 1] = precision[first + 1, first] = EDGE_PRECISION
    covariance = np.linalg.inv(precision)
    errors = rng.standard_normal((FIGURE_ROW_COUNT, RESPONSE_COUNT))
    covariates = pd.DataFrame(rng.standard_normal((FIGURE_ROW_COUNT, 5))).add_prefix("x")
    responses = errors @ np.linalg.cholesky(covariance).T + 0.5 * covariates[["x0"]].to_numpy()
    table = covariates.join(pd.DataFrame(responses).add_prefix("y"))
    for variance in ("cross_fit", "plug_in"):
        fit = jaxsel.fit_network_gls(table, responses="y*", covariates="x*", variance=variance)
        print("Estimated over true variance", fit.variance_profile(covariance), sep="\n")
    fit.plot("variance", covariance=covariance).savefig(output_directory / "figure_1.png", dpi=70)


def analyse_case_study(rng: np.random.Generator, output_directory: Path) -> None:
    """Regress the network on 20 principal components, by the default and the paper's solutions."""
    factor = rng.standard_normal((TUMOUR_COUNT, 1))
    noise = rng.standard_normal((TUMOUR_COUNT, GENE_COUNT))
    genes = FACTOR_FRACTION**0.5 * factor + (1 - FACTOR_FRACTION) ** 0.5 * noise
    design = {"n_subjects": TUMOUR_COUNT, "n_responses": RESPONSE_COUNT, "graph": "cluster"}
    errors, _ = jaxsel.simulate_network(**design, slopes=[0], seed=int(rng.integers(2**31)))
    responses = errors.filter(like="y") + FACTOR_EFFECT * factor
    table = responses.join(pd.DataFrame(genes).add_prefix("gene"))

    model = {"responses": "y*", "predictors": "gene*", "components": 20}
    fit = jaxsel.fit_network_gls(table, **model)
    print(fit, f"PC1 holds {fit.loadings().attrs['shares'][0]:.0%} of the variance.", sep="\n")
    fit.write_report(output_directory / "case_study.html", overwrite=True)
    solutions = jaxsel.fit_network_gls(table, **model, variance="plug_in").solutions()
    print(solutions.xs("PC1", level="term"))
    is_selected = solutions["lower"] * solutions["upper"] > 0
    print("Components selected", is_selected.groupby("criterion").sum(), sep="\n")


def main() -> None:
    """Print the tables, and save the figure and the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/protein-network"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    pd.set_option("display.width", 160, "display.max_columns", 20, "display.precision", 3)
    figure_rng, case_rng = np.random.default_rng(arguments.seed).spawn(2)
    profile_variance(figure_rng, arguments.out)
    analyse_case_study(case_rng, arguments.out)


if __name__ == "__main__":
    main()
