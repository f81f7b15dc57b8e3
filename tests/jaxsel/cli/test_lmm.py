import os
import subprocess
import sys

import pandas as pd
import pytest

import jaxsel
from jaxsel.cli.common import split_names
from tests.support.cohorts import shared_file

ROLES = ["--response", "y", "--subject", "id", "--time", "t", "--covariates", "sex"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}

    def run(*arguments):
        command = [sys.executable, "-m", "jaxsel", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


def test_yeast_selects_the_papers_three_factors(run, tmp_path):
    options = "--response y --subject id --time time --prior lasso --variance-prior uniform"
    options += " --process integrated_brownian --trend linear --origin 0 --draws 5000"
    process = run("lmm", shared_file("data/yeast_g1.csv"), *options.split(), "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert list(summary["term"][summary["selected"]]) == ["MBP1", "NDD1", "STB1"]


def test_results_are_written_once_with_names_as_text(run, cohort, tmp_path):
    special_names = {"level_a": "<script>$\\x$</script>", "noise": "=1+1"}
    cohort.rename(columns=special_names).to_csv(tmp_path / "a.csv", index=False)
    out = tmp_path / "out"
    command = ["lmm", tmp_path / "a.csv", *ROLES, "--prior", "ridge", "--out", out]
    process = run(*command)
    assert (process.returncode, process.stderr) == (0, "")
    assert sorted(path.name for path in out.iterdir()) == ["fit.nc", "report.html", "summary.csv"]
    assert "'=1+1" in list(pd.read_csv(out / "summary.csv").iloc[:, 0])
    fit = jaxsel.load(out)
    assert special_names["level_a"] in fit.selected
    for page in ((out / "report.html").read_text(), fit._repr_html_()):
        assert "&lt;script&gt;" in page and "<script" not in page

    refused = run(*command)
    assert refused.returncode == 1 and "--overwrite" in refused.stderr
    unconverged = run(*command, "--overwrite", "--draws", 20)
    assert (
        unconverged.returncode == 3 and "Warning: The fit has not converged" in unconverged.stderr
    )
    assert "Not converged" in (out / "report.html").read_text()


def test_an_error_is_one_message_and_writes_nothing(run, cohort, tmp_path):
    cohort.assign(twin=cohort["twin"].mask(cohort.index == 6)).to_csv(tmp_path / "a.csv")
    process = run("lmm", tmp_path / "a.csv", *ROLES, "--out", tmp_path / "out")
    assert process.returncode == 1
    (message,) = process.stderr.splitlines()
    assert "'twin'" in message and "data row 7" in message
    assert not (tmp_path / "out").exists()


def test_help_does_not_import_jax():
    code = "import sys, jaxsel.cli; print(sorted({'jax', 'pandas', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_names_split_on_commas_outside_quotes():
    assert split_names(["a, b", '"1,25-OH",c']) == ["a", "b", "1,25-OH", "c"]
