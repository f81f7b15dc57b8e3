import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import ElasticNet

import jaxsel
from jaxsel.gee import pgee
from tests.support.cohorts import shared_file
from tests.support.repeated import ROLES, fixed_columns, gappy_visits

SLOPES = {
    "scad": lambda size, x: np.where(size <= x, x, np.maximum(3.7 * x - size, 0) / 2.7),
    "mcp": lambda size, x: np.maximum(x - size / 3, 0),
    "lasso": lambda size, x: x + 0 * size,
    "elastic_net": lambda size, x: x * (0.5 + 0.5 * size),
}
# In float32, twice the tolerance that the solver states.
TOLERANCES = {"float64": 1e-6, "float32": 1e-4}
GEEPACK_TIMES = {"dietox": "Time", "ohio": "age", "seizure": "visit", "respiratory": "visit"}


@pytest.fixture(scope="module")
def visits():
    return gappy_visits()


def check_geepack(index, dtype="float64"):
    expected = json.loads(shared_file("reference/gee_geepack.json").read_text())["fits"][index]
    table = pd.read_csv(shared_file(f"data/{expected['data']}"))
    if "center" in table:
        table["id"] += 1000 * table["center"]
    response, terms = expected["formula"].split(" ~ ")
    terms = terms.split(" + ")
    marker = next(name for name in terms if name in table and table[name].dtype.kind in "if")
    fit = jaxsel.fit_pgee(
        table.sample(frac=1, random_state=0),
        response=response,
        subject=expected["id"] if expected["id"] in table else "id",
        time=GEEPACK_TIMES[expected["data"].removesuffix(".csv").split("_")[0]],
        trend="none",
        markers=marker,
        covariates=[name for name in terms if name != marker],
        strength=0,
        family=expected["family"],
        correlation=expected["corstr"],
        dtype=dtype,
    )
    summary = fit.summary().rename(lambda name: name.replace("[", "").replace("]", ""))
    summary = summary.loc[["Intercept", *expected["terms"][1:]]]
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(
        summary["estimate"], expected["coef"], rtol=10 * tolerance, atol=tolerance
    )
    np.testing.assert_allclose(summary["std_error"], expected["robust_se"], rtol=10 * tolerance)
    assert fit.working_correlation == pytest.approx(expected["alpha"] or 0, abs=tolerance)


@pytest.mark.parametrize("index", [2, 13])
def test_unpenalized_fit_matches_geepack(index, dtype):
    check_geepack(index, dtype)


@pytest.mark.validation
@pytest.mark.parametrize("index", [x for x in range(15) if x not in (2, 13)])
def test_remaining_unpenalized_fits_match_geepack(index):
    check_geepack(index)


def test_the_yeast_fits_match_the_r_package(dtype):
    reference = json.loads(shared_file("reference/pgee_yeast.json").read_text())
    table = pd.read_csv(shared_file("data/yeast_g1.csv"))
    options = {"covariates": "time", "correlation": "independence", "standardize": False}
    expected_fits = [
        x for x in reference["fits"] if x["corstr"] == "independence" and x["lambda"] > 0.05
    ]
    assert len(expected_fits) == 4
    for expected in expected_fits:
        fit = jaxsel.fit_pgee(
            table, response="y", subject="id", strength=expected["lambda"], **options, dtype=dtype
        )
        summary = fit.summary()
        np.testing.assert_allclose(summary["estimate"], expected["coef"], atol=1e-3)
        large = np.abs(expected["coef"]) > 0.01
        np.testing.assert_allclose(
            summary["std_error"][large], np.array(expected["robust_se"])[large], rtol=0.02
        )


def build_dense_correlation(fit, table, name):
    ids, time_indices, estimate = (
        table["id"].to_numpy(),
        table["month"].to_numpy() // 6,
        fit.working_correlation,
    )
    lags = np.abs(time_indices[:, None] - time_indices)
    if name == "unstructured":
        return estimate.to_numpy()[np.ix_(time_indices, time_indices)] * (ids[:, None] == ids)
    return estimate ** (lags if name == "ar1" else lags > 0) * (ids[:, None] == ids)


@pytest.mark.parametrize(
    ("penalty", "family", "correlation", "markers"),
    [
        ("scad", "gaussian", "exchangeable", 300),
        ("scad", "gaussian", "exchangeable", 60),
        pytest.param("mcp", "poisson", "ar1", 12, marks=pytest.mark.validation),
        ("elastic_net", "binomial", "unstructured", 12),
    ],
)
def test_solutions_meet_the_dense_estimating_equations(
    monkeypatch, penalty, family, correlation, markers, dtype
):
    if markers > 128:
        if dtype == "float32":
            pytest.skip("104 markers on 128 rows are past float32's stated limit")
        monkeypatch.setattr(pgee, "INITIAL_CAPACITY", 64)
    table, strength = gappy_visits(markers=markers), 0.08 if family == "gaussian" else 0.3
    outcomes = {"binomial": 1 * (table["y"] > 10), "poisson": np.exp((table["y"] - 9) / 2).round()}
    table["y"] = outcomes.get(family, table["y"])
    options = {"penalty": penalty, "family": family, "correlation": correlation}
    # With almost as many markers as rows, the residuals' correlation leaves its valid range.
    with (
        pytest.warns(jaxsel.ConvergenceWarning, match="clipped") if markers > 128 else nullcontext()
    ):
        fit = jaxsel.fit_pgee(
            table.sample(frac=1, random_state=0), **ROLES, **options, strength=strength, dtype=dtype
        )

    values, estimate = table.filter(regex=r"^m\d"), fit.summary()["estimate"].to_numpy()
    columns = np.column_stack([fixed_columns(table), values])
    mean = {"gaussian": np.asarray, "binomial": expit, "poisson": np.exp}[family](
        columns @ estimate
    )
    np.testing.assert_allclose(fit.predict(table)["estimate"], mean)
    standard_deviations = np.sqrt(
        {"gaussian": 1 + 0 * mean, "binomial": mean * (1 - mean), "poisson": mean}[family]
    )
    unit = table["y"].std() if family == "gaussian" else 1
    matrix = build_dense_correlation(fit, table, correlation)
    assert np.linalg.eigvalsh(matrix).min() > 0
    score = (
        columns.T
        * standard_deviations
        @ np.linalg.solve(matrix, (table["y"] - mean) / standard_deviations)
        / 40
        / unit
    )
    coef, score = (
        estimate[4:] * values.std().to_numpy() / unit,
        score / [1, table["month"].std(), 1, 1, *values.std()],
    )
    np.testing.assert_allclose(score[:4], 0, atol=TOLERANCES[dtype])
    slopes, active = SLOPES[penalty](np.abs(coef), strength), coef != 0
    np.testing.assert_allclose(
        score[4:][active], (slopes * np.sign(coef))[active], atol=TOLERANCES[dtype]
    )
    assert (np.abs(score[4:][~active]) <= slopes[~active] + TOLERANCES[dtype]).all()
    assert {"m0", "m1"} <= set(fit.selected) and not active.all()


def test_the_elastic_net_matches_scikit_learn(visits):
    roles = ROLES | {
        "covariates": (),
        "trend": "none",
        "markers": "m*",
        "correlation": "independence",
    }
    fit = jaxsel.fit_pgee(
        visits, **roles, strength=0.4, penalty=jaxsel.L1L2(mix=0.7), standardize=False
    )
    model = ElasticNet(0.4 * 40 / len(visits), l1_ratio=0.7, tol=1e-12)
    model.fit(visits.filter(regex=r"^m\d"), visits["y"])
    np.testing.assert_allclose(
        fit.summary()["estimate"], [model.intercept_, *model.coef_], atol=1e-7
    )


def test_fit_is_invariant_to_units_labels_and_time_origin(visits):
    options = ROLES | {"strength": 0.1, "correlation": "ar1"}
    changed = visits.assign(
        y=visits["y"] * 1e4, id=99 - visits["id"], month=2000 + visits["month"] / 12.5
    )
    first, second = (jaxsel.fit_pgee(table, **options) for table in (visits, changed))
    np.testing.assert_allclose(
        second.summary().iloc[2:, :4] / 1e4, first.summary().iloc[2:, :4], rtol=1e-5
    )
    assert second.working_correlation == pytest.approx(first.working_correlation, rel=1e-5)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"correlation": "ar1", "time": None}, "needs `time`"),
        ({"month": 0}, {"correlation": "ar1"}, "Subject '0' has two rows at month = 0"),
        ({"month": np.arange(128)}, {"correlation": "unstructured"}, "128 distinct times"),
        ({"y": np.arange(128) - 1}, {"family": "poisson"}, "negative in the row with index 0"),
        ({}, {"family": "binomial"}, "exactly two classes"),
        ({}, {"strength": -1}, "strength"),
        ({}, {"penalty": jaxsel.SCAD(a=1.5)}, "a must be a number above 2"),
    ],
)
def test_invalid_input_raises_input_error(visits, columns, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_pgee(visits.assign(**columns), **ROLES | {"strength": 0.1} | options)
