"""Seconds for the default fit to the yeast data: by command, cold and cached, and from Python."""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarking import print_header, print_row, timed

import jaxsel


def main() -> None:
    """Print one row for each prior."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="the yeastG1 data of the R package PGEE, as CSV")
    parser.add_argument("--priors", nargs="+", default=["horseshoe", "elastic_net"])
    arguments = parser.parse_args()
    print_header(["Prior", "Command, cold", "Command, again", "Python, cold", "Python, again"])
    for prior in arguments.priors:
        options = {"response": "y", "subject": "id", "time": "time", "prior": prior}
        options |= {"process": "integrated_brownian", "trend": "linear"}
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, "-m", "jaxsel", "lmm", arguments.file, "--overwrite"]
            command += [
                f"--{name}={value}" for name, value in (options | {"out": output_directory}).items()
            ]
            process = {
                "env": os.environ | {"XDG_CACHE_HOME": output_directory},
                "capture_output": True,
            }
            runs = [timed(subprocess.run, command, check=True, **process) for _ in range(2)]
        jaxsel.fit_lmm  # noqa: B018  (imports, which the Python figures leave out)
        runs += [timed(jaxsel.fit_lmm, arguments.file, **options) for _ in range(2)]
        print_row([prior, *(run.seconds for run in runs)])


if __name__ == "__main__":
    main()
