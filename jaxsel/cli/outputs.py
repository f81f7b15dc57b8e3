"""The files that a fitting command writes to its output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxsel.differential.result import DifferentialFit
from jaxsel.errors import InputError
from jaxsel.files import PathLike, write_csv
from jaxsel.output_files import OutputFiles
from jaxsel.results.base import Result
from jaxsel.results.credible_sets import CredibleSetResult
from jaxsel.results.storage import FIT_FILE
from jaxsel.sweeps.layout import is_sweep_directory

SUMMARY_FILE = "summary.csv"
REPORT_FILE = "report.html"
RESULT_FILES = (FIT_FILE, SUMMARY_FILE, REPORT_FILE)
SETS_FILE = "credible_sets.csv"
TESTS_FILE = "differential_tests.csv"
PROPORTIONS_FILE = "variance_proportions.csv"
# The files that only some fits have.
OPTIONAL_FILES = (SETS_FILE, TESTS_FILE, PROPORTIONS_FILE)


def check_output_directory(
    directory: Path,
    *,
    overwrite: bool,
    inputs: Sequence[PathLike | None] = (),
    table_names: Sequence[str] = (),
) -> None:
    """Raise now if the results, and the further files ``table_names``, could not be written."""
    if is_sweep_directory(directory):
        raise InputError(f"{directory} holds a sweep. Give this fit another --out.")
    OutputFiles(
        directory, (*RESULT_FILES, *OPTIONAL_FILES, *table_names), overwrite, inputs
    ).check()


def write_results(
    fit: Result,
    directory: Path,
    *,
    overwrite: bool,
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> None:
    """Write the saved fit, its summary, sets and report, and further ``tables``: all or none."""
    tables = dict(tables or {})
    if isinstance(fit, CredibleSetResult) and fit.has_credible_sets:
        tables[SETS_FILE] = tabulate_sets(fit.get_reported_sets())
    if isinstance(fit, DifferentialFit):
        tables[TESTS_FILE] = fit.tests().reset_index()
        tables[PROPORTIONS_FILE] = fit.variance_proportions().reset_index(allow_duplicates=True)
    with OutputFiles(directory, (*RESULT_FILES, *tables), overwrite).stage() as staging_directory:
        fit.save(staging_directory / FIT_FILE)
        fit.write_report(staging_directory / REPORT_FILE)
        for name, table in {SUMMARY_FILE: fit.summary().reset_index(), **tables}.items():
            write_csv(table, staging_directory / name)
    if overwrite:
        # An earlier fit's tables would be taken for this one's.
        for name in set(OPTIONAL_FILES).difference(tables):
            (directory / name).unlink(missing_ok=True)


def tabulate_sets(sets: pd.DataFrame) -> pd.DataFrame:
    """Return one row per marker of each credible set, so that no cell holds a list."""
    return sets.explode("markers").rename(columns={"markers": "marker"}).reset_index()
