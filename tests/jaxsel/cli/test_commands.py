import inspect
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel import cli
from jaxsel.cli import app, execution
from tests.support.pairs import small_study
from tests.support.repeated import gappy_visits

FITTING_COMMANDS = [
    inspect.unwrap(x.callback)
    for x in app.registered_commands
    if "file" in inspect.signature(x.callback).parameters
]


@pytest.fixture
def run(monkeypatch):
    for name in ("analysis", "devices", "execution"):
        monkeypatch.setattr(sys.modules[f"jaxsel.cli.{name}"], "set_up_jax", lambda device: None)

    def run(line):
        process = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert process.exit_code == 0, process.output
        return process.output

    return run


@pytest.mark.parametrize("command", FITTING_COMMANDS)
def test_a_command_has_its_functions_options_and_defaults(command):
    function = getattr(jaxsel, f"fit_{command.__name__}", None) or getattr(jaxsel, command.__name__)
    command_parameters, function_parameters = (
        inspect.signature(f).parameters for f in (command, function)
    )
    assert set(command_parameters) - {"file", "marker_file", "on", "out", "overwrite"} == set(
        function_parameters
    ) - {"data"}
    for name in set(command_parameters) & set(function_parameters):
        assert command_parameters[name].default in (None, function_parameters[name].default)


@pytest.mark.parametrize("command", FITTING_COMMANDS)
def test_a_command_passes_each_option_to_its_function(command, monkeypatch):
    name = "screen" if command.__name__ == "screen" else f"fit_{command.__name__}"
    monkeypatch.setattr(jaxsel, name, function := Mock())
    monkeypatch.setattr(execution, "fit_and_write", lambda fit, *arguments, **options: fit())
    names = inspect.signature(command).parameters.keys() - {"file", "marker_file", "on"}
    options = {name: f"value of {name}" for name in names}
    expected = {name: options[name] for name in names - {"out", "overwrite"}}
    for name in names & {*execution.LIST_ROLES, "sizes", "strengths"}:
        options[name] = ["1,2", "3"]
        expected[name] = ["1", "2", "3"] if name in execution.LIST_ROLES else [1, 2, 3]
    command(file=Path("a.csv"), **options)
    function.assert_called_once_with(Path("a.csv"), **expected)


@pytest.mark.filterwarnings("ignore::jaxsel.errors.ShrinkageWarning")
@pytest.mark.validation
def test_paired(run, tmp_path):
    small_study().to_csv(tmp_path / "a.csv", index=False)
    output = run(
        f"paired {tmp_path}/a.csv --response y --primary u* --secondary v1,v2,v3,v4 --covariates "
        f"sex --case control --max-size 3 --secondary-prior 1 2 --draws 3000 --out {tmp_path}/out"
    )
    assert "Cases have y = 'control'" in output
    assert pd.read_csv(tmp_path / "out/summary.csv", index_col="term").loc["u1", "estimate"] < 0
    assert jaxsel.load(tmp_path / "out").settings["secondary_prior"] == [1, 2]


@pytest.mark.validation
def test_pgs_from_two_files_and_its_enrichment(run, tmp_path):
    table, keys = gappy_visits(markers=30), ["id", "month"]
    table.filter(regex=r"^[^m]|month").assign(unused=np.arange(len(table))).to_csv(
        tmp_path / "a.csv", index=False
    )
    table.filter(regex=r"^m|id").sample(frac=1, random_state=0).to_csv(tmp_path / "m.csv")
    output = run(
        f"pgs {tmp_path}/a.csv --marker-file {tmp_path}/m.csv --on {','.join(keys)} --response y "
        "--subject id --time month --covariates sex,dose --folds 4 --repeats 2 --out "
        f"{tmp_path}/out"
    )
    assert "of 30 markers: 'm0', 'm1'" in output
    (tmp_path / "a.gmt").write_text("planted\t\tm0\tm1\nrest\t\t" + "\t".join(table.columns[2:30]))
    run(f"enrich {tmp_path}/out --pathways {tmp_path}/a.gmt --out {tmp_path}/out")
    assert pd.read_csv(tmp_path / "out/enrichment.csv").loc[0, "hit_genes"] == "m0, m1"


@pytest.mark.validation
def test_graph_and_network_gls(run, tmp_path):
    table, _ = jaxsel.simulate_network(shape=(60, 20))
    table.rename(columns={"y1": "$<b>"}).rename_axis("id").to_csv(tmp_path / "a.csv")
    run(f"graph {tmp_path}/a.csv --markers y*,$<b> --covariates x* --out {tmp_path}/graph")
    assert pd.read_csv(tmp_path / "graph/summary.csv").columns[0] == "term"
    assert "<b>" not in (tmp_path / "graph/report.html").read_text()
    for name in "xy":
        table.filter(like=name).rename_axis("id").to_csv(tmp_path / f"{name}.csv")
    output = run(
        f"network-gls {tmp_path}/x.csv --marker-file {tmp_path}/y.csv --on id --covariates x1 "
        f"--predictors x2,x3,x4 --components 2 --variance plug_in --out {tmp_path}/gls"
    )
    assert "shared by 20 responses" in output
    assert list(jaxsel.load(tmp_path / "gls").summary().index) == ["Intercept", "x1", "PC1", "PC2"]


def test_commands_on_a_saved_fit(run, cohort, fit, tmp_path):
    fit.save(path := tmp_path / "fit.nc")
    cohort.to_csv(tmp_path / "a.csv", index=False)
    run(f"predict {path} {tmp_path}/a.csv --out {tmp_path}")
    predicted = pd.read_csv(tmp_path / "predictions.csv")
    assert list(predicted) == ["row", "id", "t", "estimate", "lower", "upper", "new_subject"]
    np.testing.assert_allclose(predicted["estimate"], fit.predict(cohort)["estimate"])
    run(f"rates {path} --threshold -0.5 --out {tmp_path}")
    rates = pd.read_csv(tmp_path / "rates.csv", index_col="id")
    np.testing.assert_allclose(rates, fit.rates(threshold=-0.5))
    assert "elpd_loo" in run(f"compare {path} --out {tmp_path}")
    run(f"sensitivity {path} --expected-signals 1,3 --out {tmp_path}")
    assert list(pd.read_csv(tmp_path / "sensitivity.csv")["expected_signals"]) == [1, 3]
    with pytest.raises(jaxsel.InputError, match="already exists"):
        run(f"rates {path} --out {tmp_path}")


def test_an_unexpected_failure_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda **_: 1 / 0)
    for name in ("signal", "warnings", "gc"):
        monkeypatch.setattr(cli, name, Mock())
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    (message,) = capsys.readouterr().err.splitlines()
    assert "ZeroDivisionError" in message and "JAXSEL_TRACEBACK" in message


def test_devices_reports_the_backend(run, emulate_accelerator):
    assert "CPU core(s), in float32" in run("devices --device cpu --dtype float32")
    emulate_accelerator()
    assert "A small job stays on the CPU, in float64" in run("devices")
