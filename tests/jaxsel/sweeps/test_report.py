"""A sweep's report and plot, as a reader who has not seen the study gets them."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import jaxsel
from jaxsel.sweeps.description import tabulate_methods, tabulate_metrics
from jaxsel.sweeps.metrics import METRICS
from jaxsel.sweeps.plots import plot_metrics
from tests.support.studies import create_linear_study, least_squares, linear

SAMPLES = Path(__file__).parents[2] / "samples"


def read_report(directory):
    """Return the page, and the cells of each table by row."""
    page = BeautifulSoup((directory / "report.html").read_text("utf-8"), "html.parser")
    tables = [[[x.text for x in row(["th", "td"])] for row in t("tr")] for t in page("table")]
    return page, tables


def simulate_trial(rng, effect, n=30):
    """A trial with <four> markers.

    This paragraph is for programmers.
    """
    return linear(rng, n, effect)


def first_is_found(trial):
    """Whether the first marker was selected."""
    return trial.is_selected[0] if trial.has_effect[0] else np.nan


@pytest.mark.filterwarnings("error::jaxsel.ConvergenceWarning")
def test_a_null_scenario_gives_a_report_in_words_and_no_warning(tmp_path):
    study = create_linear_study(
        generator=simulate_trial,
        grid={"effect": [1.0, 0.0]},
        methods={"ols": least_squares},
        metrics=["true_positive_rate", "mean_set_size", first_is_found],
    )
    summary = jaxsel.sweep(study, out=tmp_path).summary()
    page, (results, metrics, _, parameters) = read_report(tmp_path)
    assert not page.select(".alert") and not re.search(r"[{}]|programmers", page.body.text)
    assert "effect is 1 or 0" in page.text
    assert "A trial with <four> markers." in page.text
    assert metrics[3] == ["first is found", "Whether the first marker was selected."]
    assert parameters[1:] == [["effect", "1; 0"], ["n", "30"]]
    assert results[0][2] == "true positive rate" and results[2][2] == "undefined"
    count = 10 - summary.loc[1, "mean_set_size_undefined"]
    mean, error = re.fullmatch(rf"(\S+) \((\S+)\) in {count} fits", results[2][3]).groups()
    expected = summary.loc[1, ["mean_set_size", "mean_set_size_mcse"]].tolist()
    assert [float(mean), float(error)] == pytest.approx(expected, abs=0.005)


def test_a_saved_sweep_describes_its_built_in_parts(tmp_path):
    shutil.copytree(SAMPLES / "sweep-format-1", tmp_path, dirs_exist_ok=True)
    jaxsel.load(tmp_path).write_outputs()
    page, (_, _, methods, parameters) = read_report(tmp_path)
    assert "A cohort with irregular visits" in page.text and "prior = ridge" in methods[1][2]
    assert ["rho", "0.5", "Correlation of any two markers"] in parameters
    assert ["tau2", "77", "Residual variance"] in parameters


def test_every_metric_is_defined_and_a_method_lists_only_its_changed_options():
    methods = {"a": jaxsel.Screen(alpha=0.1), "b": jaxsel.Paired()}
    saved = create_linear_study(methods=methods, metrics=list(METRICS)).describe()
    assert not tabulate_metrics(saved, None)["Definition"].str.contains("own function|`").any()
    assert list(tabulate_methods(saved, None)["Options"]) == ["alpha = 0.1", "Defaults"]


@pytest.mark.parametrize(("sizes", "scale"), [([90, 20, 30], "linear"), ([10, 1000, 100], "log")])
def test_curves_follow_the_numeric_axis_in_its_own_units(sizes, scale):
    summary = pd.MultiIndex.from_product([sizes, ["x", "y"]], names=["n", "kind"]).to_frame(False)
    summary = summary.assign(method="a", power=summary["n"] / 1000, power_mcse=0.01)
    panels = plot_metrics(summary, ["n", "kind"], ["power"]).axes
    assert [panel.get_title() for panel in panels] == ["kind = x", "kind = y"]
    for panel in panels:
        expected = [[size, size / 1000] for size in sorted(sizes)]
        np.testing.assert_allclose(panel.lines[0].get_xydata(), expected)
        assert panel.get_xscale() == scale and panel.get_xlabel() == "n"
