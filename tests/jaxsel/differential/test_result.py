"""Saved fits, plots, the report, the command and enrichment."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel import files
from jaxsel.cli import app, execution
from jaxsel.results import redaction
from tests.support.differential import ROLES, SAMPLES, read_sample

SAVED_FIT = SAMPLES.parent / "differential-format-5.nc"


@pytest.fixture(scope="module")
def fit():
    return jaxsel.fit_differential(read_sample("counts"), terms="group", counts=True)


def test_format_5_still_opens():
    fit = jaxsel.load(SAVED_FIT)
    expected = pd.read_csv(SAVED_FIT.with_suffix(".csv"), index_col=[0, 1])
    pd.testing.assert_frame_equal(fit.tests()[expected.columns], expected)
    assert "(1 + time | id) + (1 | plate)" in fit.describe_method()
    assert np.allclose(fit.variance_proportions().sum(axis=1), 1)
    assert len(fit.plot("trajectories", markers=["m1", "m2"]).axes) == 2


def test_the_command_writes_what_the_function_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "set_up_jax", lambda device: None)
    # This takes the writer of large tables.
    monkeypatch.setattr(files, "MAX_PANDAS_CSV_CELLS", 0)
    table = read_sample("visits").rename(columns={"m1": "=m1,<b>"})
    table.iloc[:, :6].to_csv(tmp_path / "samples.csv", index_label="sample")
    table.iloc[:, 6:].to_csv(tmp_path / "markers.csv", index_label="sample")
    line = (
        f"differential {tmp_path}/samples.csv --marker-file {tmp_path}/markers.csv --on sample "
        f"--terms group*time --covariates age --subject id --no-moderate --out {tmp_path}/out"
    )
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    expected = jaxsel.fit_differential(table, **ROLES, moderate=False)
    pd.testing.assert_frame_equal(jaxsel.load(tmp_path / "out").summary(), expected.summary())
    written = pd.read_csv(tmp_path / "out/differential_tests.csv", index_col=[0, 1])
    assert written.index[0] == ("'=m1,<b>", "group") and written["selected"].dtype == bool
    np.testing.assert_allclose(written["p_detection"], expected.tests()["p_detection"])
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<img") == 4 and "m1,<b>" not in page


def test_any_marker_is_drawn_given_the_data(fit):
    name = fit.markers.difference(fit.markers[fit.samples["kept_markers"]])[0]
    with pytest.raises(jaxsel.InputError, match="Give the fitted table"):
        fit.plot("trajectories", markers=name)
    table = read_sample("counts")
    with pytest.raises(jaxsel.InputError, match="other rows"):
        fit.plot("trajectories", markers=name, data=table[::-1])
    points = fit.plot("trajectories", markers=name, data=table).axes[0].lines[0]
    expected = np.log2((table[name] + 0.5) / (table.iloc[:, 1:].sum(axis=1) + 1) * 1e6)
    np.testing.assert_allclose(np.sort(points.get_ydata()), np.sort(expected))


def test_enrichment_takes_a_terms_selection(fit):
    pathways = {"changed": [f"g{i}" for i in range(1, 16)], "all": fit.markers.tolist()}
    for term in (None, "group[B]"):
        expected = jaxsel.enrich(fit.get_selected(term), pathways, background=fit.markers)
        pd.testing.assert_frame_equal(jaxsel.enrich(fit, pathways, term=term), expected)
        assert expected["p_value"]["changed"] < 0.05
    with pytest.raises(jaxsel.InputError, match="Unknown term 'time'"):
        jaxsel.enrich(fit, pathways, term="time")


def test_a_report_hides_levels_that_may_identify_subjects(tmp_path, monkeypatch):
    table = read_sample("counts").replace({"A": "MRN1", "B": "MRN2", "C": "MRN3"})
    contrasts = ["group[MRN3] - group[MRN2]", "group[MRN2]"]
    fit = jaxsel.fit_differential(table, terms="group", counts=True, contrasts=contrasts)
    monkeypatch.setattr(redaction, "MAX_NAMED_LEVELS", 2)
    monkeypatch.setattr(jaxsel.DifferentialFit, "figures", lambda fit: {})
    fit.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "MRN" not in page and "contrast 1" in page and "group[#2]" in page
