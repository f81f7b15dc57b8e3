"""Time ``fit_differential`` against an lmerTest loop, by command, and on 850,000 markers.

python scripts/bench_differential.py [peer] [command] [scale]

``peer`` needs R with lmerTest. It reports CPU time per marker, with both sides on one core.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.csv
from benchmarking import in_fresh_process, print_header, print_row, timed

import jaxsel

MODEL = {"terms": "arm * time", "subject": "id"}
SUBJECT_COUNT = 150
PEER_MARKERS = 20
# The generator's parameters, jaxsel's options, and lme4's random terms.
CASES = {
    "Intercept": ({}, {}, "(1 | id)"),
    "Intercept, 20% missing": ({"missing": 0.2}, {}, "(1 | id)"),
    "Slope": ({"slope_sd": 1}, {"random_slopes": "time"}, "(time | id)"),
    "Slope, 20% missing": (
        {"slope_sd": 1, "missing": 0.2},
        {"random_slopes": "time"},
        "(time | id)",
    ),
    "Crossed plates": ({}, {"random_groups": "plate"}, "(1 | id) + (1 | plate)"),
}
PEER_LOOP = """
suppressMessages(library(lmerTest))
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[1])
test <- function(marker) suppressMessages(suppressWarnings(
  coef(summary(lmer(as.formula(paste(marker, "~ arm * time +", arguments[2])), table)))))
markers <- grep("^marker", names(table), value = TRUE)
for (marker in markers[1:3]) test(marker)
cat(sum(system.time(for (marker in markers) test(marker))[1:2]) / length(markers))
"""


def compare_with_peer(directory: Path) -> None:
    """Print the time per marker of the whole call and its summary, once compiled."""
    print_header(["Model, 600 samples", "jaxsel, µs", "lmerTest, ms", "Ratio"])
    for name, (parameters, options, random_terms) in CASES.items():
        table = jaxsel.simulate_expression(n_subjects=SUBJECT_COUNT, n_markers=8192, **parameters)
        table.insert(0, "plate", [f"p{row % 7}" for row in range(len(table))])
        jaxsel.fit_differential(table.iloc[:, :2052], **MODEL, **options)
        start = time.process_time()
        jaxsel.fit_differential(table, **MODEL, **options).summary()
        seconds = (time.process_time() - start) / 8192
        table.iloc[:, : 4 + PEER_MARKERS].to_csv(path := directory / "peer.csv", index=False)
        command = ["Rscript", "-e", PEER_LOOP, str(path), random_terms]
        peer_seconds = float(subprocess.run(command, capture_output=True, check=True).stdout)
        print_row([name, 1e6 * seconds, 1e3 * peer_seconds, peer_seconds / seconds])


def time_command(directory: Path) -> None:
    """Print the command's time on a CSV file, without and with cached compiled code."""
    table = jaxsel.simulate_expression(n_subjects=SUBJECT_COUNT, n_markers=20_000).round(4)
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table), path := directory / "table.csv")
    command = [sys.executable, "-m", "jaxsel", "differential", str(path), "--overwrite"]
    command += [f"--{name}={value}" for name, value in (MODEL | {"out": directory / "out"}).items()]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    print_header(["20,000 markers × 600 samples", "Seconds", "CPU seconds"])
    for name in ("First run", "Second run"):
        start = sum(os.times()[2:4])
        run = timed(subprocess.run, command, env=environment, capture_output=True, check=True)
        print_row([name, run.seconds, sum(os.times()[2:4]) - start])


def measure_scale(marker_count: int) -> list:
    """Return the seconds, the CPU seconds and the peak gigabytes beyond the input."""
    samples = jaxsel.simulate_expression(n_subjects=SUBJECT_COUNT, n_markers=1, n_effects=0)
    rng = np.random.default_rng(0)
    values = rng.standard_normal((marker_count, SUBJECT_COUNT, 4))
    for block in np.array_split(values, 100):
        block += rng.standard_normal((len(block), SUBJECT_COUNT, 1))
    names = [f"m{index}" for index in range(marker_count)]
    table = pd.DataFrame(values.reshape(marker_count, -1).T, columns=names, copy=False)
    table[["id", "arm", "time"]] = samples[["id", "arm", "time"]]
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def record_sizes() -> None:
        while not is_done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=record_sizes, daemon=True).start()
    start = time.process_time()
    seconds = timed(lambda: jaxsel.fit_differential(table, **MODEL).summary()).seconds
    is_done.set()
    return [seconds, time.process_time() - start, (max(sizes) - sizes[0]) / 1e9]


def main() -> None:
    """Run the parts that the arguments name, or all."""
    parts = sys.argv[1:] or ["command", "scale", "peer"]
    with tempfile.TemporaryDirectory() as directory:
        if "command" in parts:
            time_command(Path(directory))
        if "scale" in parts:
            print_header(["Markers × 600 samples", "Seconds", "CPU seconds", "GB beyond the input"])
            for marker_count in (212_500, 850_000):
                print_row([f"{marker_count:,}", *in_fresh_process(measure_scale, marker_count)])
        if "peer" in parts:
            # The new process inherits one core, and sizes its thread pools for it.
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            in_fresh_process(compare_with_peer, Path(directory))


if __name__ == "__main__":
    main()
