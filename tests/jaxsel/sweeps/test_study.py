"""Users' own generators, competitors and metrics; failures; study files."""

import json
import os
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Lasso
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsel
from jaxsel.sweeps import sizing
from jaxsel.sweeps.study_file import read_study
from tests.support import studies
from tests.support.studies import COHORT_TOML, create_linear_study

EXPERIMENTS = Path(__file__).parents[3] / "experiments"


def test_means_and_errors_match_theory(tmp_path):
    study = create_linear_study(grid={"n": [30]}, replicates=400, metrics=["false_discoveries"])
    guess = jaxsel.sweep(study, out=tmp_path, where={"method": "guess"}).summary().iloc[0]
    error = np.sqrt(3 / 4 / 400)
    assert abs(guess["false_discoveries"] - 1.5) < 4 * error
    assert guess["false_discoveries_mcse"] == pytest.approx(error, rel=0.12)
    run = json.loads((tmp_path / "manifest.json").read_text())["runs"][0]
    assert run["versions"]["jaxsel"] == jaxsel.__version__ and run["workers"][0]["kind"]


def test_scikit_learn_models_and_user_metrics(tmp_path):
    def rows(trial):
        return len(trial.dataset().table) - trial.scenario["n"]

    def mutate_table(dataset, rng):
        dataset.table["y"] = 0
        return []

    methods = {
        "=mutating": mutate_table,
        "lasso": Lasso(alpha=1.5, selection="random"),
        "best": SelectKBest(f_regression, k=1),
        "$\\pipe$": make_pipeline(StandardScaler(), SelectKBest(f_regression, k=2), Lasso(1.5)),
    }
    metrics = ["true_discoveries", "false_discoveries", rows]
    study = create_linear_study(
        grid={"n": [400]}, parameters={"effect": 3}, methods=methods, metrics=metrics
    )
    jaxsel.sweep(study, out=tmp_path)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert list(summary["method"]) == ["'=mutating", *list(methods)[1:]]
    assert list(summary["true_discoveries"]) == [0, 1, 1, 1]
    assert not summary[["false_discoveries", "rows", "failed"]].any(axis=None)
    assert jaxsel.rebuild(study, replicate=2, where={"method": "lasso"}).coef_[0] > 1


def test_failures_are_recorded_counted_and_can_be_retried(tmp_path, monkeypatch):
    def fail_on_positive_value(dataset, rng):
        if os.environ.get("RAISE_ERROR") and dataset.table["a"].iloc[0] > 0:
            raise ZeroDivisionError("positive value")
        return ["a"]

    study = create_linear_study(methods={"failing": fail_on_positive_value, "guess": studies.guess})
    monkeypatch.setenv("RAISE_ERROR", "1")
    with pytest.warns(
        jaxsel.ConvergenceWarning, match="failed and are not in the means.*positive value"
    ):
        result = jaxsel.sweep(study, out=tmp_path, batch_size=4)
    expected_failure_count = sum(
        scenario.simulator.dataset(study.derive_data_key(scenario, replicate), None)
        .table["a"]
        .iloc[0]
        > 0
        for scenario in study.scenarios
        for replicate in range(10)
    )
    summary = result.summary()
    assert summary.groupby("method")["failed"].sum().to_dict() == {
        "failing": expected_failure_count,
        "guess": 0,
    }
    assert set(summary["replicates"]) == {10} and not result.converged
    assert "ZeroDivisionError" in (tmp_path / "report.html").read_text()

    monkeypatch.delenv("RAISE_ERROR")
    assert (
        jaxsel.plan_sweep(study, out=tmp_path, retry_failed=True)["fits"].sum()
        == expected_failure_count
    )
    assert jaxsel.sweep(study, out=tmp_path, retry_failed=True).converged


def test_an_undefined_metric_is_counted(tmp_path):
    with pytest.warns(jaxsel.ConvergenceWarning, match="'mean_squared_error' is undefined"):
        result = jaxsel.sweep(create_linear_study(metrics=["mean_squared_error"]), out=tmp_path)
    assert list(result.summary()["mean_squared_error_undefined"]) == [0, 10, 0, 10]


def test_running_out_of_memory_halves_the_batch(tmp_path):
    batch_sizes, references = [], []

    def allocate(batch_size):
        batch_sizes.append(batch_size)
        assert not any(reference() is not None for reference in references)
        references.append(weakref.ref(_array := np.zeros(1)))
        if batch_size > 2:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1GiB")

    methods = {"guess": studies.BatchedGuess(allocate)}
    study = create_linear_study(grid={"n": [20]}, methods=methods, replicates=8)
    result = jaxsel.sweep(study, out=tmp_path, batch_size=8)
    assert batch_sizes == [8, 4, 2, 2, 2, 2]
    assert result.converged and len(result.replicates()) == 8


def test_batch_size_follows_free_memory():
    study = read_study(EXPERIMENTS / "lmm_table1.toml")

    def choose_size(gigabytes, is_accelerator=True, device_count=1):
        free_bytes = int(gigabytes * 2**30)
        resources = sizing.Resources(device_count, free_bytes, is_accelerator, "float64")
        return sizing.choose_batch_size(study, study.scenarios[-1], ["lasso"], resources, None)

    cpu_size = choose_size(2, is_accelerator=False)
    assert choose_size(80, is_accelerator=False).batch_size == 1
    assert 1 < choose_size(4).batch_size < choose_size(16).batch_size < 100
    assert choose_size(800).batch_size == 100
    assert choose_size(16).batch_bytes < 16 * 2**30
    assert choose_size(800, device_count=4).batch_size == 25
    assert sizing.choose_thread_count(sizing.Resources(64, 2**31, False, "float64"), [cpu_size]) < 8
    with pytest.raises(jaxsel.InputError, match=r"needs about 0\.\d GB"):
        choose_size(0.1)


@pytest.mark.parametrize("name", ["lmm_table1.toml", "lmm_table1_short.toml"])
def test_the_papers_studies_have_3600_fits(name):
    plan = jaxsel.plan_sweep(EXPERIMENTS / name)
    assert plan["fits"].sum() == 3600 and len(plan) == 9 and (plan["memory_gb"] > 0).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates = 3", "replicate = 3", "Unknown key 'replicate'.*'replicates'"),
        ("replicates = 3", "", "'replicates' is missing"),
        ("replicates = 3", "replicates = 3000000", "exceeds the limit"),
        ("replicates = 3", "replicates = ", "not TOML.*line 3"),
        ('"cohort"', '"os.system"', "Unknown generator"),
        ("n_markers", "n_marker", "Did you mean 'n_markers'"),
        ("rho = [0, 0.5]", "rho = 0.5", "must be a list"),
        ("rho = [0, 0.5]", "rho = [1.5]", "rho must be a number between"),
        ("rho = [0, 0.5]", "n_markers = [5]", "both fixed and in the grid"),
        ("signal_coverage", "coverage", "Unknown metric.*'signal_coverage'"),
        ('fit = "lmm"', "", r"fit in \[methods.weak\]"),
        ("chains", "chain", "no option 'chain'"),
        ("delta = 10", "delta = -1", "delta must be"),
        ("{ delta = 10 }", '"lasso"', "Give each method a table"),
    ],
)
def test_errors_in_a_study_file_name_the_cause(tmp_path, old, new, message):
    (tmp_path / "study.toml").write_text(COHORT_TOML.replace(old, new))
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.sweep(tmp_path / "study.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_where_refuses_unknown_and_ambiguous_values(tmp_path):
    with pytest.raises(jaxsel.InputError, match=r"no n = 30\. It has 20, 40"):
        jaxsel.sweep(create_linear_study(), out=tmp_path, where={"n": 30})
    with pytest.raises(jaxsel.InputError, match="2 scenario"):
        jaxsel.rebuild(create_linear_study(), replicate=0, where={"method": "ols"})


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_the_papers_studies_can_be_planned(path):
    assert jaxsel.plan_sweep(path)["fits"].sum() >= 100
