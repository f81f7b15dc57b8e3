"""What fit_lmm's defaults cost when a random intercept and a linear trend are the truth.

The defaults are compared with the true model in power, and with the paper's model in CPU time.
"""

import argparse
import time
import warnings

import numpy as np
from benchmarking import print_header, print_row

import jaxsel

MODELS = {
    "default": {},
    "true": {"process": "none", "trend": "linear"},
    "paper's": {"process": "integrated_brownian", "trend": "linear"},
}
# The effects give the true model a power near one half.
DESIGNS = {
    "100 × 5, 50 markers by subject": {"n_subjects": 100, "min_visits": 5, "max_visits": 5}
    | {"n_markers": 50, "marker_level": "subject", "effects": [4.0] * 5},
    "88 × 59, 100 markers by visit": {"n_markers": 100, "effects": [0.4] * 5},
}


def main() -> None:
    """Print one row for each design and model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=12)
    replicates = parser.parse_args().replicates
    warnings.simplefilter("ignore", jaxsel.ConvergenceWarning)
    print_header(["Design", "Model", "Power", "Median CPU s", "First call", "Median iterations"])
    for name, design in DESIGNS.items():
        tables = [jaxsel.simulate_cohort(**design, sigma2=0, seed=x) for x in range(replicates)]
        for model, options in MODELS.items():
            rows = []
            for table in tables:
                start = time.process_time()
                fit = jaxsel.fit_lmm(table, response="y", subject="id", time="age", **options)
                seconds = time.process_time() - start
                power = fit.summary()["selected"].iloc[2:7].mean()
                rows.append((power, seconds, fit.posterior.iterations))
            powers, times, iterations = np.transpose(rows)
            medians = np.median(times[1:]), times[0], np.median(iterations)
            print_row([name, model, powers.mean(), *medians])


if __name__ == "__main__":
    main()
