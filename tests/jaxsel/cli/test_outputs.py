"""No command replaces its own input, a sweep, or a part of earlier results."""

import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel.cli import app
from jaxsel.cli.outputs import write_results
from tests.support.studies import COHORT_TOML

SAMPLES = Path(__file__).parents[2] / "samples"


def run_command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("predictions.csv", "predict fit.nc {}"),
        ("predictions.csv", "predict fit.nc a.csv --history {}"),
        ("predictions.csv", "predict fit.nc a.csv --marker-file {} --on id"),
        ("summary.csv", "screen {} --response y"),
        ("summary.csv", "graph a.csv --marker-file {} --on id"),
        ("report.html", "lmm a.csv --response y --subject id --time t --groups {}"),
        ("fit.nc", "paired a.csv --response y --checkpoint {}"),
        ("enrichment.csv", "enrich fit.nc --pathways a.gmt --targets {}"),
        ("rates.csv", "rates fit.nc --rows {}"),
        ("comparison.csv", "compare fit.nc {}"),
        ("sensitivity.png", "sensitivity {}"),
        ("summary.csv", "sweep {} --rebuild 0"),
    ],
)
def test_an_input_is_never_overwritten(tmp_path, monkeypatch, name, line):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(COHORT_TOML)
    with pytest.raises(jaxsel.InputError, match=f"{name} is also an input"):
        run_command(f"{line.format(name)} --out {tmp_path} --overwrite")
    assert read_files(tmp_path) == {name: COHORT_TOML.encode()}


def test_a_fit_is_never_written_into_a_sweep(tmp_path):
    shutil.copytree(SAMPLES / "sweep-format-1", tmp_path, dirs_exist_ok=True)
    with pytest.raises(jaxsel.InputError, match="holds a sweep"):
        run_command(f"screen a.csv --response y --out {tmp_path} --overwrite")


def test_overwriting_removes_the_tables_of_another_kind_of_fit(tmp_path):
    for name in ("credible_sets.csv", "differential_tests.csv", "tests.csv"):
        (tmp_path / name).write_text("old")
    write_results(jaxsel.load(SAMPLES / "screen-format-1.nc"), tmp_path, overwrite=True)
    assert set(read_files(tmp_path)) == {"fit.nc", "summary.csv", "report.html", "tests.csv"}


def test_a_failed_report_keeps_all_earlier_results(tmp_path, monkeypatch):
    for name in ("fit.nc", "summary.csv", "report.html", "notes.txt"):
        (tmp_path / name).write_text("old")
    before = read_files(tmp_path)
    write_page = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr("jaxsel.results.base.write_page", write_page)
    with pytest.raises(OSError, match="No space"):
        write_results(jaxsel.load(SAMPLES / "screen-format-1.nc"), tmp_path, overwrite=True)
    assert read_files(tmp_path) == before
