from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxsel import InputError
from jaxsel.cli import app
from jaxsel.cli.sweep import parse_where

STUDY = Path(__file__).parents[3] / "experiments" / "lmm_table1.toml"


def test_dry_run_counts_fits_and_writes_nothing(tmp_path):
    options = f"--out {tmp_path}/out --replicates 5 --where rho=0.6 --where method=ridge --dry-run"
    process = CliRunner().invoke(app, ["sweep", str(STUDY), *options.split()])
    assert process.exit_code == 0
    assert "15 fits to run" in process.output and "GB" in process.output
    assert not any(tmp_path.iterdir())


def test_where_groups_values_by_name():
    conditions = ["rho=0.1", "rho = 0.6", "marker_level=visit", "effects=[1, 2]", "method=1"]
    assert parse_where(conditions) == {
        "rho": [0.1, 0.6],
        "marker_level": ["visit"],
        "effects": [[1, 2]],
        "method": ["1"],
    }
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse_where(["rho"])
