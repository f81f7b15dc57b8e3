"""The functions, commands and estimators that `bench.py` omits, at the three sizes of `jobs.py`.

A function's cell has the seconds of its first call and of a later one. A command runs once, from
starting Python. An estimator's cell is the time that it adds to its function, whose result is
reused: `bench.py` times the functions.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from bench import measure_call
from benchmarking import in_fresh_process, print_header, print_row, timed
from jobs import JOBS, SIZES

import jaxsel
from jaxsel.data.formats import MAX_ROWS
from jaxsel.sweeps.registry import METHODS

SIMULATORS = {
    "simulate_cohort": "lmm",
    "simulate_outcomes": "lmm, binomial",
    "simulate_pairs": "paired",
    "simulate_repeated": "screen",
    "simulate_expression": "differential",
    "simulate_network": "network_gls",
}
# The options that shorten each fit, which is not what is timed.
ESTIMATORS = {
    "LMMRegressor": ("lmm", {"draws": 50}),
    "LMMClassifier": ("lmm, binomial", {"draws": 50}),
    "PairedClassifier": ("paired", {"draws": 100}),
    "ScreenSelector": ("screen", {}),
    "PGEERegressor": ("pgee", {}),
    "PGEEClassifier": ("pgee, binomial", {"strength": 0.05}),
    "PGSRegressor": ("pgs", {"nested": False, "repeats": 1}),
    "PGSClassifier": ("pgee, binomial", {"nested": False, "repeats": 1}),
    "NetworkGLSRegressor": ("network_gls", {}),
}
PATHWAY_COUNT, PATHWAY_SIZE, PEAKS_PER_CLUSTER = 300, 40, 4
POWER_DESIGN = {"effects": {"marker1": 1.0}, "n_subjects": [37, 73], "replicates": 10}

Cells = Iterator[tuple[str, str]]


def time_function(function: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    """Return the cell of a function."""
    _, cold, warm, _ = measure_call(partial(function, *arguments, **options), max_repeat_seconds=5)
    return f"{cold:.2f}, then {warm:.2g}"


def time_command(directory: Path, line: str) -> tuple[str, str]:
    """Return the name and the cell of a command that runs in ``directory``."""
    words = line.split()
    command = [sys.executable, "-m", "jaxsel", *words, "--out", words[0]]
    process, seconds = timed(subprocess.run, command, cwd=directory, capture_output=True)
    # Status 3 only says that so few draws have not converged.
    assert process.returncode in (0, 3), process.stderr
    return f"jaxsel {words[0]}", f"{seconds:.1f}"


def time_data_functions(size: str, directory: Path) -> Cells:
    """Simulating, reshaping and joining tables."""
    for name, job in SIMULATORS.items():
        yield name, time_function(getattr(jaxsel, name), **JOBS[job].get_parameters(size))
    table = JOBS["differential"].simulate_table(size).rename_axis("sample").reset_index()
    markers = table.set_index("sample").filter(like="marker")
    long_table = markers.iloc[:, : MAX_ROWS // len(markers)].melt(ignore_index=False).reset_index()
    roles = {"sample": "sample", "marker": "variable", "value": "value"}
    yield "pivot_markers", time_function(jaxsel.pivot_markers, long_table, **roles)
    clinical = table[["sample", "id", "arm", "time"]]
    yield (
        "join_tables",
        time_function(jaxsel.join_tables, clinical, markers.reset_index(), on="sample"),
    )

    parameters = JOBS["paired"].get_parameters(size)
    shape = parameters["n_subjects"], parameters["n_pairs"]
    shape += (min(PEAKS_PER_CLUSTER, MAX_ROWS // math.prod(shape)),)
    roles = {name: name for name in ("sample", "cluster", "peak")}
    peaks = pd.DataFrame(dict(zip(roles, np.indices(shape).reshape(3, -1), strict=True)))
    peaks["height"] = np.random.default_rng(0).lognormal(size=len(peaks))
    roles["intensity"] = "height"
    yield "summarize_isotopes", time_function(jaxsel.summarize_isotopes, peaks, **roles)


def time_differential_functions(size: str, directory: Path) -> Cells:
    """Pathways and power, from a differential analysis."""
    job, rng = JOBS["differential"], np.random.default_rng(0)
    fit = job.fit(table := job.simulate_table(size))
    fit.save(directory / "fit.nc")
    markers = table.filter(like="marker").columns
    pathways = {f"set{index}": rng.choice(markers, PATHWAY_SIZE) for index in range(PATHWAY_COUNT)}
    lines = ("\t".join([name, "", *genes]) for name, genes in pathways.items())
    (directory / "sets.gmt").write_text("\n".join(lines))
    yield "enrich", time_function(jaxsel.enrich, fit, pathways)
    yield "plot_enrichment", time_function(jaxsel.plot_enrichment, jaxsel.enrich(fit, pathways))
    yield time_command(directory, "enrich fit.nc --pathways sets.gmt")
    yield "estimate_power, 20 studies", time_function(jaxsel.estimate_power, fit, **POWER_DESIGN)
    options = "--effects marker1=1 --n-subjects 37,73 --replicates 10"
    yield time_command(directory, f"power fit.nc {options}")


def time_lmm_functions(size: str, directory: Path) -> Cells:
    """What follows a longitudinal fit."""
    job = JOBS["lmm"]
    fit = job.fit(table := job.simulate_table(size))
    fit.save(directory / "fit.nc")
    table.head(1000).to_csv(directory / "rows.csv", index=False)
    yield "credible_sets", time_function(fit.credible_sets, 0.1)
    yield "sensitivity, one refit", time_function(jaxsel.sensitivity, fit, expected_signals=2)
    yield "estimate_power of fit_lmm", time_function(jaxsel.estimate_power, fit, **POWER_DESIGN)
    for line in (
        "predict fit.nc rows.csv",
        "rates fit.nc --threshold 0",
        "credible-sets fit.nc",
        "compare fit.nc --folds 0",
        "sensitivity fit.nc --expected-signals 2",
    ):
        yield time_command(directory, line)
    study = jaxsel.Study(
        generator=job.generator,
        parameters=job.get_parameters(size),
        methods={"lmm": METHODS["lmm"](**job.options)},
        replicates=1000,
    )
    yield "plan_sweep", time_function(jaxsel.plan_sweep, study)
    yield "rebuild", time_function(jaxsel.rebuild, study, replicate=0)


def time_estimators(size: str, directory: Path) -> Cells:
    """``fit`` without its function, and ``transform``."""
    for name, (job_name, changes) in ESTIMATORS.items():
        job, estimator_type = JOBS[job_name], getattr(jaxsel, name)
        table, options = job.simulate_table(size), job.roles | job.options | changes
        target = table["y"] if "y" in table else table.filter(like="y")
        features = table.drop(columns=pd.DataFrame(target).columns)
        estimator = estimator_type(
            **{key: x for key, x in options.items() if key in estimator_type.defaults}
        )
        result = estimator.fit(features, target).result_
        with patch.object(estimator_type, "function", return_value=result):
            yield name, f"{timed(estimator.fit_transform, features, target).seconds:.2g}"


GROUPS = {
    "data": time_data_functions,
    "differential": time_differential_functions,
    "lmm": time_lmm_functions,
    "estimators": time_estimators,
}


def run_group(name: str, size: str) -> dict[str, str]:
    """Return a group's cells by row."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        return dict(GROUPS[name](size, Path(directory)))


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", default=list(GROUPS), choices=GROUPS)
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    arguments = parser.parse_args()
    print_header(["Seconds", *arguments.sizes])
    for name in arguments.groups:
        columns = [in_fresh_process(run_group, name, size) for size in arguments.sizes]
        for row in columns[0]:
            print_row([row, *(column[row] for column in columns)])


if __name__ == "__main__":
    main()
