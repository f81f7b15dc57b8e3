"""Markers that have their own rows, or their own main effects."""

import numpy as np
import pytest

import jaxsel
from tests.support.dense_screens import fit_dense_mixed_model, fit_dense_robust
from tests.support.repeated import ROLES, fixed_columns, gappy_visits

COLUMNS = ["estimate", "std_error", "df", "p_value"]
MODELS = [
    {},
    {"method": "lmm"},
    {"test": "lrt"},
    {"method": "gee"},
    {"method": "gee", "correlation": "independence"},
    {"method": "ols", "subject": None, "markers": "m*"},
    {"process": "integrated_brownian", "origin": 0},
    {"process": "exponential"},
]


@pytest.fixture(scope="module")
def incomplete():
    """m1 lacks a tenth of its cells, m2 one sex, and m3 every visit but the first."""
    table = gappy_visits()
    is_missing = np.random.default_rng(0).random(len(table)) < 0.1
    return table.assign(
        m1=table["m1"].mask(is_missing),
        m2=table["m2"].mask(table["sex"] == "m"),
        m3=table["m3"].mask(table["month"] > 0),
    )


def get_observed(table, name):
    """Return the marker's rows, and there the covariates that vary and the marker."""
    observed = table.dropna(subset=name)
    columns = np.column_stack([fixed_columns(observed), observed[name]])
    return observed, columns[:, np.append(True, np.ptp(columns[:, 1:], axis=0) > 0)]


def test_default_tests_each_marker_on_its_observed_rows(incomplete):
    result = jaxsel.screen(incomplete, **ROLES)
    summary = result.summary()
    assert (summary["status"] == "ok").all() and result.selected == ["m0", "m1"]
    assert list(summary["n_rows"]) == list(incomplete[summary.index].count())
    assert "3 marker(s) with missing values" in repr(result)
    assert np.isfinite(result.predict(gappy_visits())["estimate"]).all()
    for name in ("m0", "m1", "m2"):
        np.testing.assert_allclose(
            summary.loc[name, COLUMNS[:3]].astype(float),
            fit_dense_robust(*get_observed(incomplete, name)),
            rtol=1e-9,
        )


@pytest.mark.validation
def test_mixed_model_tests_each_marker_on_its_observed_rows(incomplete):
    summary = jaxsel.screen(incomplete, **ROLES, method="lmm").summary()
    for name in ("m1", "m2", "m3"):
        expected = fit_dense_mixed_model(*get_observed(incomplete, name), "none", True)
        np.testing.assert_allclose(summary.loc[name, COLUMNS[:2]].astype(float), expected[:2], 1e-4)
    assert summary.loc["m3", "df"] == incomplete["m3"].count() - 4


@pytest.mark.validation
@pytest.mark.parametrize("options", MODELS, ids=str)
def test_missing_cells_give_the_test_of_the_table_without_those_rows(incomplete, options, dtype):
    summary = jaxsel.screen(incomplete, **ROLES | options, dtype=dtype).summary()
    expected = jaxsel.screen(incomplete.dropna(subset="m1"), **ROLES | options | {"markers": "m1"})
    assert (summary["status"] == "ok").all()
    np.testing.assert_allclose(
        summary.loc[["m1"], COLUMNS],
        expected.summary()[COLUMNS],
        rtol=5e-3 if dtype == "float32" or "process" in options else 1e-6,
    )


@pytest.mark.validation
@pytest.mark.parametrize("options", MODELS, ids=str)
def test_product_is_the_test_of_its_column_with_the_main_effect_as_a_covariate(options):
    table = gappy_visits().eval("product = m1 * month")
    result = jaxsel.screen(table, **ROLES | options | {"markers": "m1:month"})
    roles = ROLES | {"covariates": ["sex", "dose", "m1"]}
    expected = jaxsel.screen(table, **roles | options | {"markers": "product"})
    np.testing.assert_allclose(
        result.summary()[COLUMNS],
        expected.summary()[COLUMNS],
        rtol=5e-3 if "process" in options else 1e-6,
    )


def test_product_is_tested_beside_its_main_effects_whatever_their_zeros(incomplete):
    table = incomplete.assign(y=incomplete["y"] + incomplete["m0"] * incomplete["month"] / 30)
    shifted = table.assign(month=table["month"] + 1e6, m0=table["m0"] - 1e5)
    roles = ROLES | {"markers": ["m0:month", "m1:month", "m0:sex"]}
    result, shifted_result = (jaxsel.screen(x, **roles) for x in (table, shifted))
    factors = table.assign(sex=table["sex"] == "m")
    for term, row in result.summary().iterrows():
        name, other = term.removesuffix("[m]").split(":")
        observed, columns = get_observed(table, name)
        columns = np.column_stack([columns, observed[name] * factors[other][observed.index]])
        expected = fit_dense_robust(observed, columns)
        np.testing.assert_allclose(row[COLUMNS[:3]].astype(float), expected, rtol=1e-8)
    np.testing.assert_allclose(shifted_result.summary()[COLUMNS], result.summary()[COLUMNS], 1e-6)

    assert result.selected == ["m0:month"]
    columns = np.column_stack([fixed_columns(table), table["m0"], table["m0"] * table["month"]])
    np.testing.assert_allclose(
        result.predict(table)["estimate"], columns @ np.linalg.lstsq(columns, table["y"])[0]
    )


@pytest.mark.validation
def test_product_with_a_factor_has_the_coefficients_of_the_full_interaction():
    table = gappy_visits()
    table["arm"] = np.array(["a", "b", "c"])[table["id"] % 3]
    summary = jaxsel.screen(table, response="y", markers="m0:arm", method="ols").summary()
    arms = np.column_stack([table["arm"] == level for level in "bc"])
    columns = np.column_stack([np.ones(len(table)), table["m0"], arms, arms * table[["m0"]].values])
    np.testing.assert_allclose(summary["estimate"], np.linalg.lstsq(columns, table["y"])[0][-2:])
