"""Time ``estimate_power`` on five sample sizes, and compare it with a loop over lme4.

python scripts/bench_power.py [time] [lme4]

``lme4`` needs R with lmerTest. tests/validation/test_power.py holds the power that it prints.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import in_fresh_process, print_header, print_row, timed

import jaxsel

MODEL = {"terms": "arm * time", "subject": "id"}
SIZES, REPLICATES = [20, 40, 60, 90, 140], 1000
# Its arguments are the replicates, the subjects, the dropout, and the pilot's variance components.
LME4_LOOP = """
suppressMessages(library(lmerTest))
set.seed(1)
x <- as.numeric(commandArgs(TRUE))
n <- x[2]
has_slope <- length(x) == 7
table <- data.frame(id = rep(1:n, each = 4), arm = rep(0:1, each = 2 * n), time = 0:3 / 3)
root <- if (has_slope) chol(matrix(x[c(4, 5, 5, 6)], 2)) else diag(c(sqrt(x[4]), 0))
formula <- if (has_slope) y ~ arm * time + (time | id) else y ~ arm * time + (1 | id)
test <- function() {
  b <- (matrix(rnorm(2 * n), n) %*% root)[table$id, ]
  table$y <- b[, 1] + (b[, 2] + 2 * table$arm) * table$time + rnorm(4 * n, 0, sqrt(x[length(x)]))
  rows <- table[runif(n)[table$id] < (1 - x[3])^table$time, ]
  coef(summary(suppressMessages(suppressWarnings(lmer(formula, rows)))))[4, 5] < 0.05
}
invisible(replicate(3, test()))
seconds <- sum(system.time(power <- mean(replicate(x[1], test())))[1:2])
cat(power, seconds / x[1])
"""


def fit_pilot(slope_sd: float = 0) -> jaxsel.DifferentialFit:
    """Fit one marker of 20 subjects."""
    table = jaxsel.simulate_expression(n_subjects=20, n_markers=1, n_effects=0, slope_sd=slope_sd)
    slopes = ["time"] if slope_sd else []
    return jaxsel.fit_differential(table, **MODEL, random_slopes=slopes, moderate=False)


def run_lme4(pilot: jaxsel.DifferentialFit, *design: float) -> list[float]:
    """Return the power and the CPU seconds per replicate."""
    variances = pilot.variance_components().iloc[0, :-2]
    command = ["Rscript", "-e", LME4_LOOP, *map(str, [*design, *variances])]
    return list(map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()))


def time_power(path: Path) -> list[list[float]]:
    """Return the seconds and the CPU seconds of a first call and of a second."""
    rows = []
    for seed in range(2):
        start = time.process_time()
        call = timed(
            jaxsel.estimate_power, path, {"marker1": 1}, SIZES, None, REPLICATES, seed=seed
        )
        rows.append([call.seconds, time.process_time() - start])
    return rows


def main() -> None:
    """Run the parts that the arguments name, or both."""
    parts = sys.argv[1:] or ["time", "lme4"]
    if "time" in parts:
        with tempfile.TemporaryDirectory() as directory:
            fit_pilot().save(path := Path(directory) / "pilot.nc")
            os.environ["JAX_COMPILATION_CACHE_DIR"] = directory
            rows = in_fresh_process(time_power, path)
        print_header(["5 sizes × 1,000 replicates", "Seconds", "CPU seconds"])
        for name, row in zip(("First call", "Once compiled"), rows, strict=True):
            print_row([name, *row])
    if "lme4" in parts:
        seconds = run_lme4(fit_pilot(), 30, SIZES[2], 0)[1] * len(SIZES) * REPLICATES
        print(f"\nThe lme4 loop, extrapolated from 30 replicates: {seconds:,.0f} CPU seconds\n")
        pilot = fit_pilot(slope_sd=2)
        result = jaxsel.estimate_power(pilot, {"marker1": 2}, 24, replicates=4000, dropout=0.3)
        print_header(["Random slopes and 30% dropout", "Replicates", "Power"])
        print_row(["jaxsel", 4000, result.summary()["power"].item()])
        print_row(["lme4", 400, run_lme4(pilot, 400, 24, 0.3)[0]])


if __name__ == "__main__":
    main()
