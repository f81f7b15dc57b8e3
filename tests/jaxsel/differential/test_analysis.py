"""Terms, contrasts, missing values, invariance and bad input."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from jaxsel.differential.design import build_design
from jaxsel.differential.limits import is_left_censored
from jaxsel.differential.markers import MarkerReader
from jaxsel.differential.options import DifferentialOptions
from jaxsel.differential.slopes import add_needed_slopes
from tests.support.differential import ROLES, read_sample

# These share their compiled code with the comparisons with lmerTest and limma.
MIXED = ROLES | {"moderate": False}
INDEPENDENT = {"markers": "m*", "terms": "group", "covariates": "age"}


def test_results_depend_on_no_order_label_unit_or_origin():
    table = read_sample("visits")
    markers = table.filter(regex=r"^m\d").columns
    changed = table.assign(id=table["id"].str[::-1], time=2020 + 12 * table["time"])
    changed[markers] = 1e6 + 1e-2 * table[markers]
    expected, actual = (
        jaxsel.fit_differential(x, **MIXED) for x in (table, changed.sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(
        *(x.tests().drop("group", level=1) for x in (actual, expected)), rtol=1e-4
    )
    pd.testing.assert_frame_equal(
        actual.variance_proportions(), expected.variance_proportions(), atol=1e-5
    )


def test_a_marker_that_cannot_be_estimated_is_flagged_and_changes_no_other():
    table = read_sample("visits")
    expected = jaxsel.fit_differential(table, **MIXED).summary().loc[["m1", "m2"]]
    table = table.assign(
        m3=np.nan,
        m4=7.0,
        m5=table["m5"].mask(table.index == 3, -np.inf),
        m6=table.groupby("id")["m1"].transform("mean"),
        m7=table["m1"].where(table.index < 2),
        m8=table["m1"].where(table["group"] == "A"),
        m9=table["m1"].where(table["group"] != "C"),
    )
    fit = jaxsel.fit_differential(table, **MIXED)
    columns = ["estimate", "df", "p_value"]
    pd.testing.assert_frame_equal(fit.summary().loc[["m1", "m2"], columns], expected[columns])
    rows = fit.summary().xs("group[B]:time", level=1).iloc[2:9]
    assert rows["status"].tolist() == [
        "too few values",
        "constant",
        "infinite values",
        "no residual variance",
        "too few values",
        "not estimable",
        "ok",
    ]
    assert rows["p_value"].isna().tolist() == [True] * 6 + [False]
    assert fit.converged and fit.constant_markers == ["m4"] and "'m6'" in fit.notes()[-1]
    # Without one level, the other two are still compared.
    joint = fit.tests().loc["m9", "group:time"]
    assert joint["num_df"] == 1 and joint["p_value"] == pytest.approx(rows["p_value"]["m9"])


def test_contrasts_are_pairwise_or_given():
    table = read_sample("visits")
    default = jaxsel.fit_differential(table, **INDEPENDENT).summary()
    relevelled = table.assign(group=pd.Categorical(table["group"], ["B", "A", "C"]))
    expected = jaxsel.fit_differential(relevelled, **INDEPENDENT).summary().xs("group[C]", level=1)
    pd.testing.assert_frame_equal(default.xs("group[C] - group[B]", level=1), expected)

    contrasts = {
        "text": "1/2 * group[B] + .5*group[C] - group[A]",
        "weights": {"group[B]": 0.5, "group[C]": 0.5},
    }
    estimates = jaxsel.fit_differential(table, **INDEPENDENT, contrasts=contrasts).summary()
    estimates = estimates["estimate"].unstack()
    assert "group[C] - group[B]" not in estimates
    for name in contrasts:
        np.testing.assert_allclose(
            estimates[name], estimates[["group[B]", "group[C]"]].mean(axis=1)
        )


def test_intervals_and_proportions_of_least_squares():
    table = read_sample("visits")
    fit = jaxsel.fit_differential(table, **INDEPENDENT, moderate=False, level=0.9)
    row, line = fit.summary().loc["m1", "age"], stats.linregress(table["age"], table["m1"])
    assert row["df"] == pytest.approx(len(table) - 4) and not row["selected"]
    assert row["upper"] == pytest.approx(stats.t.ppf(0.95, row["df"], *row[:2]))
    fixed = pd.get_dummies(table[["age", "group"]], dtype=float)
    fitted = fixed @ np.linalg.lstsq(fixed, table["m1"])[0]
    residual = ((table["m1"] - fitted) ** 2).sum() / row["df"]
    age = line.slope**2 * table["age"].var(ddof=0)
    expected = np.array([age, fitted.var(ddof=0) - age, residual])
    np.testing.assert_allclose(fit.variance_proportions().loc["m1"], expected / expected.sum())


def test_a_marker_that_is_absent_from_one_group_is_selected_by_detection():
    table = read_sample("visits")
    before = jaxsel.fit_differential(table, **INDEPENDENT).tests()
    np.testing.assert_allclose(before["p_bh"], stats.false_discovery_control(before["p_value"]))
    table["m1"] = table["m1"].where(table["group"] == "A")
    fit = jaxsel.fit_differential(table, **INDEPENDENT)
    row = fit.tests().loc["m1", "group"]
    assert np.isnan(row["p_value"]) and row["p_detection"] < 1e-4 and "m1" in fit.selected


@pytest.mark.parametrize("marker_count", [11, 5])
def test_samples_or_panels_that_were_not_measured_select_nothing(marker_count):
    table = read_sample("visits")
    names = [f"m{index + 1}" for index in range(marker_count)]
    table[names] = table[["m1"]].to_numpy() + np.random.default_rng(0).normal(
        size=(len(table), marker_count)
    )
    table.loc[table.index[table["group"] == "B"][2:], names] = np.nan
    fit = jaxsel.fit_differential(table, **INDEPENDENT)
    assert fit.tests().loc[names, "p_detection"].isna().all()
    assert "count as not measured" in str(fit.notes())


def test_only_gaps_near_the_limit_are_censored():
    table = jaxsel.simulate_expression(n_subjects=12, n_markers=2, n_effects=0)
    table["marker1"] += 100
    table["marker2"] -= table["marker2"].quantile(0.2)
    table.loc[[3, 4], "marker1"] = table.loc[[5, 6], "marker2"] = np.nan
    design = build_design(table, terms="arm * time", subject="id")
    reader = MarkerReader(table, design, DifferentialOptions(detection_limit=0))
    block = reader.read_sample()
    assert block.is_missing.sum(axis=1).tolist() == [2, 0] and np.nanmin(block.values) == 0


def read_design(table):
    design = build_design(table, terms="arm * time", subject="id")
    return design, MarkerReader(table, design, DifferentialOptions())


@pytest.mark.parametrize("is_factor", [False, True])
@pytest.mark.parametrize("slope_sd", [0, 2])
def test_a_slope_is_added_if_subjects_differ_in_it(slope_sd, is_factor):
    table = jaxsel.simulate_expression(n_subjects=12, n_markers=200, slope_sd=slope_sd, missing=0.1)
    times = table["time"].to_numpy()
    if is_factor:
        table["time"] = np.tile(list("cadb"), 12)
    design = add_needed_slopes(*read_design(table))
    assert design.subject_term.slope_names == ("time",) * bool(slope_sd)
    if slope_sd:
        assert abs(np.corrcoef(design.subject_term.slopes[:, 0], times[design.rows])[0, 1]) > 0.97


@pytest.mark.parametrize(
    ("parameters", "is_skewed", "expected"),
    [
        ({"censored": 0.3}, False, True),
        ({"missing": 0.3}, False, False),
        ({"missing": 0.3}, True, False),
    ],
)
def test_censoring_is_told_from_values_missing_at_random(parameters, is_skewed, expected):
    table = jaxsel.simulate_expression(n_subjects=12, n_markers=200, **parameters)
    if is_skewed:
        table.iloc[:, 3:] = 2 ** table.iloc[:, 3:]
    design, reader = read_design(table)
    assert is_left_censored(design, reader.read_sample()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": []}, "nothing to test"),
        ({"terms": "group * tme"}, "no column 'tme'.*Did you mean 'time'"),
        ({"terms": "m1 ~ group + (1 | id)"}, "is a formula"),
        ({"terms": "group * family"}, "No row has group 'A' and family 'f2'"),
        ({"terms": "id"}, "'id' is the subject"),
        ({"markers": ["m1", "age"]}, "'age' is in the model"),
        ({"markers": "m1:m2"}, "is a product"),
        ({"random_slopes": "age"}, "'age' is constant within each subject"),
        ({"random_slopes": "time", "subject": None}, "Give `subject`"),
        ({"random_slopes": "plate"}, "70 random effects"),
        ({"contrasts": "group[D] - group[B]"}, r"Cannot read .* from 'group\[D\]"),
        ({"contrasts": {"x": {"grop[B]": 1}}}, r"Did you mean 'group\[B\]'"),
        ({"contrasts": "group[A]"}, "is 0 for any data"),
        ({"counts": True, "log2": True}, "raw counts"),
        ({"counts": True, "markers": "negative"}, "'negative' is -1 in the row with index 0"),
        ({"log2": True, "markers": "negative"}, "'negative' is -1 .* no logarithm"),
        ({"detection_limit": "lowest"}, "must be a number"),
        ({"normalization": "tmm"}, "applies to counts"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_differential(read_sample("visits").assign(negative=-1.0), **ROLES | options)
