"""The screens against lme4, in CPU time, and their peak memory.

lme4 needs `Rscript` with that package, from Debian or conda-forge.
"""

import argparse
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from benchmarking import print_header, print_row
from scipy.special import expit

import jaxsel

COVARIATES = [f"c{index}" for index in range(10)]
GROUPS = ("site", "plate")
MISSING_FRACTION = 0.02
# The same model in lme4, with its checks and derivatives off. It fits markers for a number of CPU
# seconds, and prints the seconds for each, then each slope's Wald statistic.
PEER = """
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE); d <- read.csv(arguments[1]); family <- arguments[3]
names <- grep("^m", names(d), value = TRUE); small <- d[setdiff(names(d), names)]
model <- reformulate(c("x", strsplit(arguments[2], ",")[[1]]), "y")
quick <- list(calc.derivs = FALSE, check.rankX = "ignore", check.scaleX = "ignore")
test <- function(name) {
  small$x <- d[[name]]
  fit <- if (family == "gaussian") lmer(model, small, control = do.call(lmerControl, quick))
         else glmer(model, small, family, control = do.call(glmerControl, quick))
  fixef(fit)[2] / sqrt(fit@pp$unsc()[2, 2]) / sigma(fit)
}
invisible(test(names[1])); start <- proc.time(); t <- c(); seconds <- 0
while (length(t) < length(names) && seconds < as.numeric(arguments[4])) {
  t <- c(t, test(names[length(t) + 1])); seconds <- sum((proc.time() - start)[1:2])
}
cat(seconds / length(t), format(t, digits = 12))
"""


class Case(NamedTuple):
    """A screen, and the numbers of subjects, visits and covariates of its table."""

    family: str = "gaussian"
    shape: tuple[int, int, int] = (120, 2, 10)
    method: str | None = None
    random_groups: tuple[str, ...] = ()
    level_counts: tuple[int, int] = (10, 8)
    has_missing: bool = False


# The small Gaussian tables have the Beijing study's shape, and the others the respiratory trial's.
CASES = {
    "default": Case(),
    "lmm": Case(method="lmm"),
    "missing": Case(has_missing=True),
    "groups": Case(random_groups=GROUPS),
    "groups_missing": Case(random_groups=GROUPS, has_missing=True),
    "groups_large": Case(shape=(2000, 3, 3), random_groups=GROUPS, level_counts=(30, 50)),
    "binomial": Case("binomial", (111, 4, 3)),
    "binomial_missing": Case("binomial", (111, 4, 3), has_missing=True),
    "poisson": Case("poisson", (111, 4, 3)),
}


def simulate(case: Case, marker_count: int) -> pd.DataFrame:
    """Simulate a table in which the first marker has an effect."""
    subject_count, visit_count, covariate_count = case.shape
    rng, ids = np.random.default_rng(marker_count), np.repeat(np.arange(subject_count), visit_count)
    names = ["y", "id", *case.random_groups, *COVARIATES[:covariate_count]]
    values = rng.standard_normal((len(names) + marker_count, ids.size))
    (site_count, plate_count), markers = case.level_counts, values[len(names) :]
    sites, plates = ids % site_count, rng.permutation(ids.size) % plate_count
    predictor = rng.standard_normal(subject_count)[ids] + markers[0] / 4
    if case.random_groups:
        values[2:4] = sites, plates
        predictor += rng.normal(0, 0.3, site_count)[sites]
        predictor += rng.normal(0, 0.3, plate_count)[plates]
    responses: dict[str, Any] = {
        "gaussian": 2 * predictor + values[0],
        "binomial": rng.binomial(1, expit(predictor - 1)),
        "poisson": rng.poisson(np.exp(predictor)),
    }
    values[:2] = responses[case.family], ids
    if case.has_missing:
        markers[rng.random(markers.shape) < MISSING_FRACTION] = np.nan
    names += [f"m{index}" for index in range(marker_count)]
    return pd.DataFrame(values.T, columns=names, copy=False)


def time_lme4(
    case: Case, table: pd.DataFrame, rscript: str, seconds: float
) -> tuple[float, np.ndarray]:
    """Return lme4's CPU seconds per marker, and the statistics of the first markers."""
    terms = [*COVARIATES[: case.shape[2]], *(f"(1|{x})" for x in ("id", *case.random_groups))]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        table.iloc[:, :200].to_csv(path, index=False)
        arguments = [str(path), ",".join(terms), case.family, str(seconds)]
        output = subprocess.check_output([rscript, "-e", PEER, *arguments], text=True)
    seconds, *statistics = map(float, output.split())
    return seconds, np.array(statistics)


def time_screen(case: Case, table: pd.DataFrame) -> tuple[float, pd.Series]:
    """Return the CPU seconds of one whole call, and its statistics."""
    start = time.process_time()
    result = jaxsel.screen(
        table,
        response="y",
        subject="id",
        covariates=COVARIATES[: case.shape[2]],
        random_groups=case.random_groups,
        family=case.family,
        method=case.method,
    )
    return time.process_time() - start, result.summary()["statistic"]


def main() -> None:
    """Print a row per size and screen. Run it under `taskset -c 0` for equal cores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markers", type=int, nargs="+", default=[166, 20_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--peer-seconds", type=float, default=2)
    arguments = parser.parse_args()
    columns = ["Screen", "Markers", "First s", "Warm s", "µs per marker", "lme4 µs", "Ratio"]
    print_header([*columns, "Largest gap in t", "Peak GB"])
    for count in arguments.markers:
        for name in arguments.cases:
            case = CASES[name]
            table = simulate(case, count)
            peer, expected = time_lme4(case, table, arguments.rscript, arguments.peer_seconds)
            first, statistics = time_screen(case, table)
            run_count = int(np.clip(1e7 // table.size, 1, 25))
            seconds = np.median([time_screen(case, table)[0] for _ in range(run_count)])
            gap = np.abs(statistics[: expected.size] - expected).max()
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            times = [first, seconds, 1e6 * seconds / count, 1e6 * peer]
            print_row([name, count, *times, peer * count / seconds, gap, memory])


if __name__ == "__main__":
    main()
