"""Agreement with lmerTest, pbkrtest, limma, voom and exact tests."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from tests.support.differential import ROLES, read_sample

COLUMNS = ["estimate", "std_error", "statistic", "df", "p_value"]
MODELS = {
    "intercept": {},
    "slope": {"random_slopes": "time"},
    "crossed": {"random_groups": "plate"},
    "nested": {"random_slopes": "time", "random_groups": ["family", "plate"]},
}
METHODS = {"satterthwaite": "Satterthwaite", "kenward_roger": "Kenward-Roger"}
QUICK_CASES = [("intercept", "satterthwaite")]


def assert_agreement(fit, model, method, tolerance):
    references = read_sample("references").query("model == @model and method == @method")
    expected = references.set_index(["marker", "name"])[COLUMNS]
    tables = [fit.summary().drop("time", level=1, errors="ignore"), fit.tests()]
    actual = pd.concat(tables).loc[expected.index, COLUMNS].to_numpy()
    is_known = expected.notna().to_numpy()
    assert len(expected) >= 12
    np.testing.assert_allclose(actual[is_known], expected.to_numpy()[is_known], rtol=tolerance)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        pytest.param(x, y, marks=[] if (x, y) in QUICK_CASES else pytest.mark.validation)
        for x in MODELS
        for y in METHODS
    ],
)
def test_unmoderated_tests_agree_with_lmertest(model, method):
    options = MODELS[model] | {"df_method": None if method == "satterthwaite" else method}
    fit = jaxsel.fit_differential(read_sample("visits"), **ROLES, **options, moderate=False)
    assert_agreement(fit, model, METHODS[method], 5e-4)
    expected = read_sample("references").query("model == @model and name == 'Residual'")
    components = fit.variance_components().loc[expected["marker"]]
    np.testing.assert_allclose(components["Residual"], expected["estimate"], rtol=1e-4)
    assert components["at_bound"].tolist() == (expected["method"] == "singular").tolist()
    assert components["at_bound"].any()


def test_moderated_tests_agree_with_limma():
    fit = jaxsel.fit_differential(read_sample("visits"), "m*", terms="group", covariates="age")
    assert_agreement(fit, "missing", "limma", 1e-5)
    table = read_sample("counts").set_index("group") ** 0.5
    assert_agreement(jaxsel.fit_differential(table, terms="group"), "complete", "limma", 1e-5)


@pytest.mark.parametrize("normalization", ["total", "tmm"])
def test_counts_agree_with_voom(normalization):
    table = read_sample("counts")
    fit = jaxsel.fit_differential(
        table, terms="group", counts=True, normalization=normalization, min_count=0
    )
    assert_agreement(fit, normalization, "limma", 1e-5)


def test_a_change_of_composition_is_normalized_by_default():
    table = read_sample("counts")
    fit = jaxsel.fit_differential(table, terms="group", counts=True)
    assert fit.settings["normalization"] == "total"
    table.loc[table["group"] == "C", "g1"] = 30_000
    shifted = jaxsel.fit_differential(table, terms="group", counts=True)
    assert shifted.settings["normalization"] == "tmm"
    assert len(shifted.get_selected("group[C]")) < 5


def test_low_counts_are_not_tested_if_depth_differs_by_group():
    table, rng = read_sample("counts"), np.random.default_rng(0)
    depths = np.where(table["group"] == "A", 8, 1)[:, None]
    table.iloc[:, 1:] = rng.poisson(depths * np.repeat([0.1, 200], 60))
    default, unfiltered = (
        jaxsel.fit_differential(table, terms="group", counts=True, min_count=x) for x in (None, 0)
    )
    assert not default.selected and len(unfiltered.selected) > 20
    assert default.tests()["status"].iloc[:60].isin(["too few counts", "constant"]).all()


def test_balanced_tests_are_those_of_the_analysis_of_variance():
    """A test between subjects is limma's on their means, even where the subject variance is 0."""
    table = jaxsel.simulate_expression(n_subjects=10, n_markers=120, subject_sd=0.3)
    table = pd.concat([table, table.assign(id=table["id"] + 10, **table.iloc[:, 3:] ** 1.1)])
    table["time"] -= 0.5
    fit = jaxsel.fit_differential(table, terms="arm * time", subject="id", auto_slopes=False)
    means = table.drop(columns="time").groupby(["id", "arm"]).mean().reset_index("arm")
    expected = jaxsel.fit_differential(means, terms="arm")
    actual, expected = (x.summary().xs("arm[treated]", level=1) for x in (fit, expected))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)
