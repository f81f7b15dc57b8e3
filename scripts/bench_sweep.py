"""Seconds and peak memory for some replicates of a study, on one core and on all (Linux).

Compiled code is cached by a first run of one replicate, whose time is shown apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarking import print_header, print_row, timed

import jaxsel


def run_sweep(command: list[str], cores: set[int], cache: str) -> float:
    """Run a sweep on the given cores, and return its peak memory in GB."""
    process = subprocess.Popen(
        ["taskset", "--cpu-list", ",".join(map(str, cores)), *command],
        env=os.environ | {"XDG_CACHE_HOME": cache},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The sweep ended with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_maxrss / 2**20


def main() -> None:
    """Print one row a run. Further arguments, such as --where, go to `jaxsel sweep`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--replicates", type=int, default=5)
    arguments, rest = parser.parse_known_args()
    all_cores = os.sched_getaffinity(0)
    runs = [("compiling", all_cores, 1)]
    runs += [("cached", cores, arguments.replicates) for cores in (all_cores, {min(all_cores)})]
    print_header(["Run", "Cores", "Fits", "Seconds", "Peak GB"])
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, cores, replicates) in enumerate(runs):
            out = f"{directory}/{index}"
            command = [sys.executable, "-m", "jaxsel", "sweep", arguments.study, *rest]
            command += [f"--out={out}", f"--replicates={replicates}"]
            memory, seconds = timed(run_sweep, command, cores, directory)
            print_row([name, len(cores), len(jaxsel.load(out).replicates()), seconds, memory])


if __name__ == "__main__":
    main()
