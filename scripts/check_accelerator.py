"""Check every method on the accelerator against CPU float64, and time studies and large fits there.

Each stage is a fresh process with a timeout, and the whole takes under 9 minutes. "Cold" starts
with an empty compilation cache, and "warm" with the cold run's. It prints a Markdown table, and
fails if a check does. NumPyro must be installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import accelerator_stages as stages
from benchmarking import describe_machine, print_row

TOTAL_SECONDS = 530
# For starting Python and for reporting, around a study's own timeout.
STARTUP_SECONDS = 12
STUDY_TIMEOUTS = {"cold": 60, "warm": 35, "cpu": 20}
TIMEOUTS = {"checks": 130, "fit": 50, "nuts": 70}


class Stage(NamedTuple):
    """A kind of measurement, the study or job that it is of, and "cold", "warm" or "cpu"."""

    kind: str
    name: str = ""
    mode: str = "cold"

    @property
    def label(self) -> str:
        """The first cell of its row."""
        if not self.name:
            return self.kind
        return f"{'one ' * (self.kind == 'fit')}{self.name}, {self.mode.replace('cpu', 'CPU')}"


def list_steps(kinds: list[str], is_smoke_test: bool) -> list[list[Stage]]:
    """Return the stages in order. A CPU's run is beside another that leaves most cores idle."""
    studies, fits = list(stages.STUDIES), list(stages.LARGE_FITS)
    steps = [[Stage("checks")]]
    if is_smoke_test:
        steps += [[Stage("study", studies[-1], mode)] for mode in STUDY_TIMEOUTS]
        steps += [[Stage("fit", fits[-1], "cold"), Stage("fit", fits[-1], "cpu")]]
    else:
        steps += [[Stage("study", name, mode)] for name in studies for mode in ("cold", "warm")]
        steps += [[Stage("fit", name, "cold"), Stage("fit", name, "cpu")] for name in fits]
        steps += [[Stage("study", name, "cpu")] for name in studies]
    return [step for step in (*steps, [Stage("nuts")]) if step[0].kind in kinds]


def run_stage(stage: Stage, directory: Path, is_smoke_test: bool) -> None:
    """Print a stage's rows."""
    warnings.simplefilter("ignore")
    if stage.kind == "checks":
        print_row(["Machine", describe_machine() + ", as a rehearsal" * is_smoke_test])
        rows = stages.check_methods(is_smoke_test)
    elif stage.kind == "nuts":
        rows = stages.benchmark_nuts(directory, is_smoke_test)
    elif stage.kind == "fit":
        rows = [[stage.label, stages.time_large_fit(stage.name, stage.mode, is_smoke_test)]]
    else:
        timeout = threading.TIMEOUT_MAX if is_smoke_test else STUDY_TIMEOUTS[stage.mode]
        text = stages.time_study(stage.name, directory, stage.mode, timeout, is_smoke_test)
        rows = [[stage.label, text]]
    for row in rows:
        print_row(row)
    # Exiting normally would wait for the threads of a sweep that was stopped.
    os._exit(0)


def run_process(stage: Stage, directory: Path, deadline: float, is_smoke_test: bool) -> str:
    """Return what a stage printed within its time, and how it ended if that was badly."""
    timeout = TIMEOUTS.get(stage.kind, STUDY_TIMEOUTS[stage.mode] + STARTUP_SECONDS)
    timeout = min(timeout, deadline - time.monotonic())
    if timeout < STARTUP_SECONDS and not is_smoke_test:
        return f"| {stage.label} | skipped, for lack of time; use --only {stage.kind} |\n"
    output_directory = tempfile.mkdtemp(dir=directory)
    command = [sys.executable, __file__, "--stage", *stage, output_directory]
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / f"{stage.kind} {stage.name}")}
    if not is_smoke_test:
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if stage.mode == "cpu":
        environment["JAX_PLATFORMS"] = "cpu"
    try:
        process = subprocess.run(
            command + ["--rehearse"] * is_smoke_test,
            stdout=subprocess.PIPE,
            env=environment,
            timeout=None if is_smoke_test else timeout,
        )
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode() + f"| {stage.label} | stopped at {timeout:.0f} s |\n"
    failure = f"| {stage.label} | FAILED with an error |\n"
    return process.stdout.decode() + failure * (process.returncode != 0)


def main() -> None:
    """Run the stages in turn. This process leaves the accelerator's memory to them."""
    kinds = ["checks", "study", "fit", "nuts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a file to write the table to as well")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds, help="these stages")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny inputs")
    parser.add_argument("--stage", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        *stage, directory = arguments.stage
        return run_stage(Stage(*stage), Path(directory), arguments.rehearse)
    deadline = time.monotonic() + TOTAL_SECONDS
    probe = [sys.executable, "-c", "import jax; exit(jax.default_backend() == 'cpu')"]
    if not arguments.rehearse and subprocess.run(probe).returncode:
        sys.exit("JAX finds no accelerator. Install the `cuda` or `tpu` extra, or --rehearse.")
    print(table := "| What | Result |\n| --- | --- |\n", end="", flush=True)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        for step in list_steps(arguments.only, arguments.rehearse):
            rows = "".join(
                pool.map(
                    lambda x: run_process(x, Path(directory), deadline, arguments.rehearse), step
                )
            )
            print(rows, end="", flush=True)
            table += rows
            if arguments.out:
                arguments.out.write_text(table, "utf-8")
    sys.exit("FAILED" in table or "| checks |" in table)


if __name__ == "__main__":
    main()
