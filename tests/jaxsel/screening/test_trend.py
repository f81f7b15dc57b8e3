"""The adjustment for time, which the screen shares with penalized GEE and PGS."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.interpolate import CubicSpline

import jaxsel
from jaxsel.gee.clusters import choose_finite_spline, read_repeated
from jaxsel.screening.trend import choose_spline
from jaxsel_kernels.likelihoods import Binomial
from tests.support.repeated import COLUMNS, ROLES, gappy_visits

SAMPLES = Path(__file__).parents[2] / "samples"
# What the manifest of a sweep held before there was a default adjustment for time.
EARLIER_KEYS = {
    "Screen": "fit method test process origin correlation small_sample adjust alpha level",
    "PGEE": "fit strength penalty correlation family standardize level",
    "PGS": "fit sizes strengths screen_method correlation penalty folds repeats nested screen_once "
    "cautious level",
}


@pytest.mark.parametrize("function", [jaxsel.screen, partial(jaxsel.fit_pgee, strength=0.1)])
def test_linear_trend_equals_naming_time_as_a_covariate(function):
    table, named = gappy_visits(), COLUMNS | {"covariates": ["month", "sex", "dose"]}
    fit = function(table, **ROLES)
    assert "adjusted for month, sex[m], dose." in fit.describe_method()
    for trend in ("linear", "none"):
        pd.testing.assert_frame_equal(
            function(table, **named, trend=trend).summary(), fit.summary()
        )


@pytest.mark.parametrize(
    "function",
    [
        jaxsel.screen,
        partial(jaxsel.fit_pgee, strength=0.1),
        pytest.param(partial(jaxsel.fit_pgs, folds=4, repeats=2), marks=pytest.mark.validation),
    ],
)
def test_default_spline_on_four_times_equals_a_factor_for_the_visit(function, tmp_path):
    table = gappy_visits().eval("y = y + 3 * sin(month / 5)")
    table["visit"] = table["month"].map({0: "a", 6: "b", 12: "c", 18: "d"})
    fit = function(table, **COLUMNS)
    expected = function(table, **COLUMNS | {"covariates": ["sex", "dose", "visit"]})
    assert "spline in month with 2 nonlinear" in fit.describe_method()
    assert "spline" not in expected.describe_method()
    markers = fit.schema.marker_names
    pd.testing.assert_frame_equal(
        fit.summary().loc[markers], expected.summary().loc[markers], rtol=1e-5
    )
    pd.testing.assert_frame_equal(fit.predict(table), expected.predict(table), rtol=1e-5)

    fit.save(tmp_path / "fit.nc")
    months = np.arange(-6, 31)
    new_rows = table.iloc[[0] * months.size].assign(month=months)
    predicted = jaxsel.load(tmp_path / "fit.nc").predict(new_rows)["estimate"]
    at_visits = fit.predict(new_rows.query("month in [0, 6, 12, 18]"))["estimate"]
    curve, clipped = CubicSpline([0, 6, 12, 18], at_visits, bc_type="natural"), months.clip(0, 18)
    np.testing.assert_allclose(predicted, curve(clipped) + (months - clipped) * curve(clipped, 1))


def count_spline_columns(subject_count, times, curve=np.abs, seed=0, **options):
    ids, times = (
        np.repeat(np.arange(subject_count), np.shape(times)[-1]),
        np.resize(times, subject_count * np.shape(times)[-1]),
    )
    noise = np.random.default_rng(seed).normal(size=(2, ids.size))
    table = pd.DataFrame({"id": ids, "t": times, "y": curve(times) + noise[0], "m": noise[1]})
    roles = {"response": "y", "subject": "id", "time": "t", "markers": "m"}
    design = read_repeated(table.eval("square = t**2"), "gaussian", "spline", **roles | options)
    return choose_spline(design, "spline").variances.size


def test_spline_has_the_columns_that_the_times_and_the_subjects_support():
    assert count_spline_columns(30, [0, 1]) == 0
    assert count_spline_columns(30, [0, 1, 5]) == 1
    assert count_spline_columns(3, [0, 1, 2, 3]) == 1
    assert count_spline_columns(30, [0, 1, 2, 3], covariates="square") == 1
    assert count_spline_columns(30, [0, 1, 2, 3], markers=["m", "t"]) == 0
    # Staggered entry makes each column cost one of only 20 subjects' degrees of freedom.
    assert count_spline_columns(20, 20 * np.arange(20)[:, None] + np.arange(10)) == 1


def test_spline_grows_only_for_a_response_that_needs_it():
    times = np.random.default_rng(0).uniform(0, 10, (40, 6))
    counts = [count_spline_columns(40, times, seed=seed) for seed in range(30)]
    # AIC prefers 4 further null columns with a probability of under 0.1.
    assert min(counts) == 4 and sum(count > 4 for count in counts) <= stats.binom.isf(
        1e-3, 30, 0.12
    )
    assert count_spline_columns(40, times, lambda t: 3 * np.sin(4 * t)) >= 16


def test_spline_does_not_separate_a_binary_response():
    table = gappy_visits().eval("y = (y > 10) * (month > 0) * 1")
    design = read_repeated(table, "binomial", "spline", **COLUMNS)
    assert choose_spline(design, "spline").variances.size == 2
    assert choose_finite_spline(design, "spline", Binomial()).variances.size == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["month", "dose"]),
        ({"trend": "none"}, ["dose"]),
        ({"time": None}, ["dose"]),
        ({"time": "zero"}, ["dose"]),
        ({"covariates": ["dose", "month"]}, ["dose", "month"]),
        ({"covariates": ["visit"]}, ["visit[b]", "visit[c]", "visit[d]"]),
        ({"covariates": ["m2", "age"]}, ["m2", "age"]),
        ({"markers": ["m0", "month"]}, ["dose"]),
    ],
)
def test_time_is_added_unless_the_model_contains_it(changes, expected):
    table = gappy_visits().assign(zero=0).eval("age = m2 + month / 12")
    table["visit"] = table["month"].map({0: "a", 6: "b", 12: "c", 18: "d"})
    options = ROLES | {"covariates": ["dose"], "markers": "m0"} | changes
    schema = read_repeated(table, "gaussian", **options).schema
    assert [feature.name for feature in schema.covariates] == expected


def test_response_that_is_a_function_of_time_is_refused():
    with pytest.raises(jaxsel.InputError, match="'y' is collinear with 'month'"):
        jaxsel.screen(gappy_visits().eval("y = 2 * month"), **ROLES)
    with pytest.raises(jaxsel.InputError, match=r"'y' is collinear with 'month', 'spline\(month"):
        jaxsel.screen(gappy_visits().eval("y = month**2"), **COLUMNS)


@pytest.mark.parametrize(
    "method", [jaxsel.Screen(), jaxsel.Screen(method="lmm"), jaxsel.PGEE(strength=1), jaxsel.PGS()]
)
@pytest.mark.parametrize("earlier_trend", [{}, {"trend": "linear"}])
def test_sweep_begun_under_earlier_defaults_is_not_resumed(method, earlier_trend, tmp_path):
    study = jaxsel.Study(generator="repeated", methods={"a": method}, replicates=1)
    earlier = {key: method.describe()[key] for key in EARLIER_KEYS[type(method).__name__].split()}
    manifest = json.loads((SAMPLES / "sweep-format-1" / "manifest.json").read_text())
    manifest["study"] = study.describe() | {
        "methods": {"a": earlier | earlier_trend},
        "dtype": "float64",
    }
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(jaxsel.InputError, match="trend"):
        jaxsel.sweep(study, out=tmp_path)


@pytest.mark.parametrize("kind", ["screen", "pgee", "pgs"])
def test_fit_saved_under_earlier_defaults_describes_its_own_model(kind):
    fit = jaxsel.load(SAMPLES / f"{kind}-format-1.nc")
    assert fit.converged and "adjusted for sex[m], dose." in fit.describe_method()
    if kind == "screen":
        assert "a linear mixed model with a random intercept" in fit.describe_method()


def test_sweep_that_pins_the_linear_trend_keeps_its_description():
    described = jaxsel.Screen(trend="linear").describe()
    assert set(described) == {*EARLIER_KEYS["Screen"].split(), "trend"}
    assert jaxsel.Screen(random_groups="site").describe()["random_groups"] == ["site"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("screen", [8.11004095, 9.7455657, 11.69337097, 10.83992981, 4.95092918]),
        ("pgee", [7.91539829, 9.61961567, 11.65955969, 10.91667876, 4.58745687]),
    ],
)
def test_saved_spline_predicts_as_when_it_was_saved(kind, expected):
    rows = gappy_visits().iloc[[0] * 5].assign(month=[-3, 0, 4, 13, 24])
    predicted = jaxsel.load(SAMPLES / f"{kind}-format-4.nc").predict(rows)["estimate"]
    np.testing.assert_allclose(predicted, expected)
