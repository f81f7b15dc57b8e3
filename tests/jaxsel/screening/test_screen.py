import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from jaxsel.screening import blocks
from tests.support.cohorts import dense_covariance, shared_file
from tests.support.dense_screens import fit_dense_mixed_model
from tests.support.repeated import BEIJING, ROLES, beijing, fixed_columns, gappy_visits


@pytest.fixture(scope="module")
def visits():
    return gappy_visits()


@pytest.mark.parametrize(
    ("options", "prefix", "test"),
    [
        ({"method": "lmm"}, "reml", ("reml_wald_p", "reml_bh")),
        ({"test": "lrt"}, "ml", ("ml_lrt_p", "ml_lrt_bh")),
        ({"method": "gee"}, "gee_exch", ("gee_exch_p", "gee_exch_bh")),
        (
            {"method": "gee", "correlation": "independence"},
            "gee_indep",
            ("gee_indep_p", "gee_indep_bh"),
        ),
    ],
)
def test_the_beijing_screens_match_lme4_and_geepack(options, prefix, test, dtype):
    reference = pd.read_csv(shared_file("reference/beijing_screen.csv"), index_col="mirna")
    summary = jaxsel.screen(
        beijing(), **BEIJING, **options, small_sample=False, dtype=dtype
    ).summary()
    expected = reference.loc[summary.index, [f"{prefix}_estimate", f"{prefix}_se", *test]]
    np.testing.assert_allclose(
        summary[["estimate", "std_error", "p_value", "p_bh"]],
        expected,
        atol={"float64": 1e-5, "float32": 1e-3}[dtype],
    )


def test_reml_with_unequal_visits_matches_a_dense_fit(visits, dtype):
    summary = jaxsel.screen(visits, **ROLES, method="lmm", dtype=dtype).summary()
    for name in ("m0", "m2", "m5"):
        expected = fit_dense_mixed_model(
            visits, np.column_stack([fixed_columns(visits), visits[name]]), "none", True
        )
        np.testing.assert_allclose(
            summary.loc[name, ["estimate", "std_error"]].astype(float), expected[:2], rtol=1e-4
        )


@pytest.mark.parametrize(
    "process",
    ["none", "integrated_brownian", pytest.param("exponential", marks=pytest.mark.validation)],
)
def test_likelihood_ratios_match_dense_fits(visits, process):
    covariance = dense_covariance(
        process,
        visits["id"].to_numpy(),
        visits["month"].to_numpy(float),
        0.1,
        0.002 if "brown" in process else 3,
        2,
        12,
    )
    table = visits.assign(
        y=visits["y"]
        + np.linalg.cholesky(covariance) @ np.random.default_rng(1).normal(size=len(visits))
    )
    summary = jaxsel.screen(
        table, **ROLES, test="lrt", process=process, small_sample=False
    ).summary()
    null = fit_dense_mixed_model(table, fixed_columns(table), process)[2]
    for name in ("m0", "m2"):
        slope, error, deviance = fit_dense_mixed_model(
            table, np.column_stack([fixed_columns(table), table[name]]), process
        )
        row = summary.loc[name]
        np.testing.assert_allclose([row["estimate"], row["std_error"]], [slope, error], rtol=2e-3)
        assert row["statistic"] ** 2 == pytest.approx(null - deviance, abs=1e-4)


def test_ols_matches_scipy(visits):
    row = jaxsel.screen(visits, response="y", markers="m0", method="ols").summary().iloc[0]
    expected = stats.linregress(visits["m0"], visits["y"])
    np.testing.assert_allclose(
        row[["estimate", "std_error", "p_value"]].astype(float),
        [expected.slope, expected.stderr, expected.pvalue],
    )


@pytest.mark.parametrize("test", ["wald", "lrt"])
def test_a_subject_level_marker_in_balanced_data_gets_the_exact_t_test(test):
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(8), 3)
    table = pd.DataFrame({"id": ids, "m": rng.normal(size=8)[ids]})
    table["y"] = table["m"] + 2 * rng.normal(size=8)[ids] + rng.normal(size=24)
    row = jaxsel.screen(table, response="y", subject="id", test=test).summary().iloc[0]
    means = table.groupby("id").mean()
    assert row["df"] == pytest.approx(6)
    assert row["p_value"] == pytest.approx(
        stats.linregress(means["m"], means["y"]).pvalue, rel=1e-5
    )


@pytest.mark.parametrize("method", ["lmm", pytest.param("gee", marks=pytest.mark.validation)])
def test_small_sample_corrections_keep_the_size_with_ten_subjects(method):
    rng, rates = np.random.default_rng(0), []
    for seed in range(25):
        table = gappy_visits(seed, subjects=10, markers=3).drop(columns=["m0", "m1", "m2"])
        noise = np.hstack(
            [rng.normal(size=(10, 200))[table["id"]], rng.normal(size=(len(table), 200))]
        )
        table = pd.concat([table, pd.DataFrame(noise).add_prefix("m")], axis=1)
        fits = (jaxsel.screen(table, **ROLES, method=method, small_sample=x) for x in (True, False))
        rates.append(
            [(fit.summary()["p_value"] < 0.05).to_numpy().reshape(2, -1).mean(1) for fit in fits]
        )
    (corrected, plain), errors = np.mean(rates, axis=0), np.std(rates, axis=0)[0] / 5
    assert (corrected < 0.05 + 3 * errors).all(), corrected
    assert (corrected > 0.025).all(), corrected
    assert plain.max() > 0.075


@pytest.mark.parametrize("method", ["robust", "lmm", "gee"])
def test_untestable_markers_are_flagged_and_do_not_affect_others(visits, method):
    faults = {
        "m3": visits["m3"].mask(visits["id"] > 1),
        "m4": -np.inf,
        "m5": 2.5,
        "m6": 1 - 2 * visits["dose"],
    }
    result, clean = (
        jaxsel.screen(x, **ROLES, method=method) for x in (visits.assign(**faults), visits)
    )
    summary = result.summary()
    assert list(summary["status"][3:7]) == [
        "missing values",
        "infinite values",
        "constant",
        "collinear",
    ]
    assert summary.iloc[3:7][["estimate", "p_value", "p_bh"]].isna().all(axis=None)
    np.testing.assert_allclose(summary["p_value"][7:], clean.summary()["p_value"][7:])
    assert summary.loc["m0", "p_bonferroni"] == pytest.approx(8 * summary.loc["m0", "p_value"])
    assert jaxsel.enrich(result, {"all": summary.index}).loc["all", "genes"] == 8
    assert "Not tested (missing values): 'm3'" in repr(result)


def test_screen_is_invariant_to_blocks_row_order_labels_and_units(visits, monkeypatch):
    expected = jaxsel.screen(visits, **ROLES).summary()
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 5 * len(visits))
    changed = visits.sample(frac=1, random_state=0).assign(
        id=lambda x: 100 - x["id"], y=lambda x: 1e-6 * x["y"], m0=lambda x: 1e5 + x["m0"]
    )
    summary = jaxsel.screen(changed, **ROLES).summary()
    np.testing.assert_allclose(summary["statistic"], expected["statistic"], rtol=1e-6)
    np.testing.assert_allclose(1e6 * summary["estimate"], expected["estimate"], rtol=1e-6)


def test_prediction_is_least_squares_on_the_selection(visits):
    result = jaxsel.screen(visits, **ROLES)
    assert result.selected == ["m0", "m1"]
    columns = np.column_stack([fixed_columns(visits), visits[result.selected]])
    np.testing.assert_allclose(
        result.predict(visits)["estimate"], columns @ np.linalg.lstsq(columns, visits["y"])[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject": None}, "needs `subject`"),
        ({"subject": "m0", "method": "lmm"}, "No subject in 'm0' has two rows"),
        ({"method": "ols"}, "would count as independent"),
        ({"process": "brownian", "time": None}, "Give `time`"),
        ({"process": "brownian", "method": "gee"}, "need method='lmm'"),
        ({"method": "robust", "test": "wald"}, "has one test"),
        ({"markers": ["m0", "month"]}, "both a marker and `time`"),
        ({"trend": "cubic"}, "Unknown trend"),
        ({"adjust": "fdr"}, "Unknown adjust"),
    ],
)
def test_invalid_options_raise_input_error(visits, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.screen(visits, **ROLES | options)
