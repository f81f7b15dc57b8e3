"""Every method through Python, the command line and a sweep, and every step around a fit.

Each job runs in a fresh process. The command's times run from starting Python to the report.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import pyarrow.csv
from benchmarking import format_cell, in_fresh_process, print_header, print_row, timed
from jobs import JOBS, SEED, SIZES, Job, get_standardized_values
from references import REFERENCES, time_best_of_three

import jaxsel
from jaxsel.runtime.backend import count_cores
from jaxsel.sweeps.registry import METHODS
from jaxsel_kernels.diagnostics import compute_diagnostics

# Jobs whose later steps are those of another job.
WITHOUT_STEPS = ("lmm, lasso", "sparse_group_lasso", "screen, binomial", "pgee", "pgee, binomial")
SWEEP_SECONDS = 3


class Measurement(NamedTuple):
    """Seconds of a first call and of a later one, and the process's peak GB meanwhile."""

    result: Any
    cold: float
    warm: float
    peak: float


def measure_call(call: Callable[[], Any], max_repeat_seconds: float = 10) -> Measurement:
    """Call again, unless the first call was so long that compiling is no part of it."""
    process, done, sizes = psutil.Process(), threading.Event(), [0]

    def sample_memory() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    result, cold = timed(call)
    done.set()
    warm = timed(call).seconds if cold < max_repeat_seconds else cold
    warm = min(warm, time_best_of_three(call)) if warm < 0.2 else warm
    return Measurement(result, cold, warm, max(*sizes, process.memory_info().rss) / 2**30)


def time_command(job: Job, path: Path) -> list[float]:
    """Return seconds with an empty cache of compiled code, and with a full one."""
    command = [sys.executable, "-m", "jaxsel", job.method.replace("_", "-"), str(path)]
    options = job.roles | job.options | {"out": path.parent / "out"}
    command += ["--overwrite", *(f"--{name}={value}" for name, value in options.items())]
    environment = os.environ | {"XDG_CACHE_HOME": str(path.parent)}
    runs = [timed(subprocess.run, command, env=environment, capture_output=True) for _ in range(2)]
    # Status 3 only says that so few draws have not converged.
    assert runs[1].result.returncode in (0, 3), runs[1].result.stderr
    return [run.seconds for run in runs]


def time_sweep_fit(job: Job, size: str, directory: Path, seconds_each: float) -> float:
    """Return seconds per replicate, with its simulation, its metrics and its part of the report."""
    study = jaxsel.Study(
        generator=job.generator,
        parameters=job.get_parameters(size),
        methods={job.method: METHODS[job.method](**job.options)},
        metrics=["true_positive_rate"],
        replicates=1,
        seed=SEED,
    )
    count = count_cores() * min(100, max(1, round(SWEEP_SECONDS / seconds_each / count_cores())))
    # A long fit hides what is left to compile.
    if seconds_each < 5:
        jaxsel.sweep(study, out=directory / "first")
    result, seconds = timed(jaxsel.sweep, study, out=directory / "sweep", replicates=count)
    assert not result.summary()["failed"].any(), result.notes()
    return seconds / count


def get_steps(job: Job, table: pd.DataFrame, fit: Any, path: Path) -> dict[str, tuple]:
    """Return each step around a fit, and its peer or baseline."""
    from matplotlib.figure import Figure

    saved, page, values = (
        path.with_name("fit.nc"),
        path.with_name("fit.html"),
        get_standardized_values(table),
    )
    fit.save(saved)
    contents, n_figures = saved.read_bytes(), len(fit.figures())

    def draw(figure: Figure) -> None:
        figure.savefig(io.BytesIO(), format="png")

    def draw_blanks(count: int) -> None:
        for _ in range(count):
            draw(Figure(layout="constrained").subplots().figure)

    steps = {
        "read": (lambda: jaxsel.read_table(path), lambda: pd.read_csv(path)),
        "plot": (lambda: draw(fit.plot()), lambda: draw_blanks(1)),
        "report": (lambda: fit.write_report(page, overwrite=True), lambda: draw_blanks(n_figures)),
        "save": (lambda: fit.save(saved, overwrite=True), lambda: page.write_bytes(contents)),
        "load": (lambda: jaxsel.load(saved), saved.read_bytes),
    }
    if job.method not in ("screen", "graph", "differential"):
        draws = np.ones((values.shape[1], 400 if hasattr(fit, "posterior") else 1))
        steps["predict"] = (
            lambda: fit.predict(table),
            lambda: get_standardized_values(table) @ draws,
        )
    if job.method == "lmm":
        import arviz

        chains = fit.posterior.draws[:200]
        steps |= {
            "diagnostics": (
                lambda: compute_diagnostics(chains),
                lambda: [(arviz.rhat(x), arviz.ess(x)) for x in chains],
            ),
            "rates": (lambda: fit.rates(threshold=0), lambda: values @ draws),
            "compare": (
                lambda: jaxsel.compare({"": fit}, folds=None),
                lambda: values @ np.ones((len(draws), min(1000, chains[0].size))),
            ),
        }
    return steps


def run_job(name: str, size: str, parts: list[str]) -> tuple[list, dict[str, tuple]]:
    """Return a job's row, and its steps' figures."""
    warnings.simplefilter("ignore")
    job, (kind, reference) = JOBS[name], REFERENCES[name]
    table = job.simulate_table(size)
    fit, cold, warm, peak = measure_call(lambda: job.fit(table), max_repeat_seconds=np.inf)
    reference_seconds, figures = reference(table, fit), {}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table.round(4)), path)
        command = time_command(job, path) if "command" in parts else ["", ""]
        if "steps" in parts and name not in WITHOUT_STEPS:
            for step, (jaxsel_call, reference_call) in get_steps(job, table, fit, path).items():
                figures[step] = (*measure_call(jaxsel_call)[1:], measure_call(reference_call).warm)
        sweep = time_sweep_fit(job, size, path.parent, warm) if "sweep" in parts else ""
    ratio = (
        f"{format_cell(reference_seconds / warm)}× faster"
        if kind == "peer"
        else f"{warm / reference_seconds:.1f}× baseline"
    )
    shape = "{:,} × {:,}".format(*table.shape)
    return [name, shape, cold, warm, *command, sweep, peak, reference_seconds, ratio], figures


def main() -> None:
    """Print a table of the methods, and one of the steps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    parts = ["command", "sweep", "steps"]
    parser.add_argument("--parts", nargs="*", default=parts, choices=parts)
    arguments, cells = parser.parse_args(), {}
    times = ["Python, cold", "Warm", "Command, cold", "Cached", "Sweep, per fit"]
    print_header(["Job", "Table", *times, "Peak GB", "Peer or baseline", "Warm is"])
    for name in arguments.jobs:
        for size in arguments.sizes:
            row, figures = in_fresh_process(run_job, name, size, arguments.parts)
            print_row(row)
            for step, figure in figures.items():
                cells.setdefault((step, name), []).append(figure)
    print()
    print_header(["Step", "Of", *arguments.sizes, "Peak GB"])
    for key, figures in sorted(cells.items()):
        texts = [
            f"{cold:.2f} / {warm:.2f} / {reference:.2g}" for cold, warm, _, reference in figures
        ]
        print_row([*key, *texts, figures[-1][2]])


if __name__ == "__main__":
    main()
