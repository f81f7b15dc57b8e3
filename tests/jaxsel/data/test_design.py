import numpy as np
import pandas as pd
import pytest

from jaxsel import InputError
from jaxsel.data.design import build_design
from jaxsel.data.reading import read_table
from jaxsel.data.roles import assign_roles
from tests.support.cohorts import ROLES, design_matrix, marker_names


def build_test_design(data, origin=None, **roles):
    table = read_table(data, text=["id"])
    roles = assign_roles(table, **{"markers": None} | ROLES | roles)
    return build_design(table, roles, time_zero=origin)


def replace_cell(table, row, column, value):
    changed = table.astype({column: object}) if isinstance(value, str) else table.copy()
    changed.loc[row, column] = value
    return changed


def test_design_is_the_sorted_table(cohort):
    design = build_test_design(cohort.sample(frac=1, random_state=1))
    ordered = cohort.sort_values(["id", "t", "y"])
    assert design.schema.terms == ["Intercept", "t", "sex[male]", *marker_names(cohort)]
    np.testing.assert_array_equal(design.response, ordered["y"])
    np.testing.assert_array_equal(
        np.hstack([design.covariates, design.markers]), design_matrix(ordered)[:, 1:]
    )


def test_the_users_table_is_not_mutated(cohort):
    table = replace_cell(cohort, 3, "y", np.nan)
    before = table.copy()
    build_test_design(table)
    pd.testing.assert_frame_equal(table, before)


def test_incomplete_rows_are_dropped_and_counted(cohort):
    table = replace_cell(
        replace_cell(replace_cell(cohort, 0, "y", np.nan), 5, "sex", None), 5, "t", np.nan
    )
    design = build_test_design(replace_cell(table, 0, "noise", np.nan))
    assert design.omissions.dropped_rows == 2
    assert design.omissions.missing_by_column == {"y": 1, "t": 1, "sex": 1}
    assert len(design.response) == len(cohort) - 2
    assert "p00" not in design.subject_labels


def test_constant_markers_and_unused_columns_are_named(cohort):
    design = build_test_design(
        cohort.assign(flat=0.1, site="a", **{"Unnamed: 0": range(len(cohort))})
    )
    assert design.omissions.constant_markers == ["flat"]
    assert design.omissions.unused_columns == ["site", "Unnamed: 0"]
    assert design.schema.marker_names == marker_names(cohort)


def test_terms_globs_and_special_characters(cohort):
    table = cohort.rename(columns={"noise": "chr1:123", "twin": "a[1]"})
    design = build_test_design(
        table, markers=["level_*", "chr1:123:t", "a[1]"], covariates=["sex", "t:sex"]
    )
    assert design.schema.terms[2:] == [
        *("sex[male]", "t:sex[male]", "level_a", "level_b", "chr1:123:t", "a[1]")
    ]
    ordered = cohort.sort_values(["id", "t", "y"])
    np.testing.assert_allclose(design.markers[:, 2], ordered["noise"] * ordered["t"])
    np.testing.assert_allclose(design.covariates[:, 2], (ordered["sex"] == "male") * ordered["t"])


def test_a_categorical_sets_the_baseline(cohort):
    table = cohort.assign(sex=pd.Categorical(cohort["sex"], ["other", "male", "female"]))
    assert build_test_design(table).schema.terms[2] == "sex[female]"


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_count_in_years_from_the_origin(cohort, as_text):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(cohort["t"] * 365.25, "D")
    design = build_test_design(
        cohort.assign(t=dates.astype(str) if as_text else dates), origin="2019-01-01"
    )
    np.testing.assert_allclose(
        design.covariates[:, 0], build_test_design(cohort).covariates[:, 0] + 365 / 365.25
    )


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.tsv", "a.parquet"])
def test_files_read_like_the_table(cohort, tmp_path, name):
    table = cohort.assign(id=cohort["id"].replace({"p01": "007", "p02": "7"}).str.lstrip("p"))
    if name.endswith("parquet"):
        table.to_parquet(tmp_path / name)
    else:
        table.to_csv(tmp_path / name, sep="\t" if "tsv" in name else ",", encoding="utf-8-sig")
    design = build_test_design(tmp_path / name)
    assert {"007", "7", "07"} <= set(design.subject_labels)
    np.testing.assert_allclose(design.markers, build_test_design(table).markers)


@pytest.mark.parametrize(
    ("change", "roles", "message"),
    [
        (None, {"response": "yy"}, "no column 'yy'.*Did you mean 'y'"),
        (None, {"markers": ["hsa-miR-21"]}, "no column 'hsa-miR-21'.*'hsa-miR-21-5p'"),
        (None, {"covariates": ["t:age"]}, "no column 'age'"),
        (None, {"covariates": ["age:t"]}, "no column 'age'"),
        (None, {"covariates": ["__import__('os')"]}, "no column"),
        (None, {"markers": "gene*"}, "No free column matches"),
        (None, {"markers": []}, "no markers"),
        (None, {"markers": ["y"]}, "'y' is the response"),
        (None, {"markers": ["t"]}, "both a marker and a covariate"),
        (None, {"markers": ["sex"], "covariates": []}, "'sex' must hold numbers"),
        (None, {"time": "y"}, "two roles"),
        (None, {"origin": 1}, "'t' is 0 in the row with index 1, before the origin 1"),
        (None, {"origin": "2020-01-01"}, "must be a number"),
        ((7, "twin", np.nan), {}, "missing in 'twin'.*index 7.*Impute"),
        ((7, "twin", "<LOD"), {}, "'twin'.*index 7 holds '<LOD'"),
        ((7, "twin", -np.inf), {}, "'twin' is infinite.*index 7"),
        ((7, "noise", "?"), {"covariates": ["noise"]}, "'noise'.*index 7 holds '\\?'"),
        ((7, "y", "dead"), {}, "'y'.*index 7 holds 'dead'"),
        ((7, "id", None), {}, "'id' is empty.*index 7"),
        (lambda d: d.assign(t="03/04/2020"), {}, "'03/04/2020'.*year-month-day"),
        (
            lambda d: d.assign(months=12 * d["t"] + 3),
            {"covariates": "months"},
            "'months' is collinear with 't'",
        ),
        (lambda d: d.assign(one=1), {"covariates": "one"}, "'one' is constant"),
        (lambda d: d.assign(sex="male"), {}, "'sex' has the single level"),
        ((7, "sex", "Male"), {}, "levels 'Male', 'male'. Spell them alike"),
        (lambda d: d.assign(dose=["?", *"12" * 24, "2"]), {"covariates": "dose"}, r"holds '\?'"),
        (lambda d: d.assign(y=2.0), {}, "'y' is constant"),
        (lambda d: d.assign(y=np.nan), {}, "Every row is missing"),
        (lambda d: d.assign(one=1), {"markers": "one"}, "Every marker is constant"),
        (
            lambda d: d.rename(columns={"twin": "noise"}),
            {},
            "More than one column is named 'noise'",
        ),
        (lambda d: d.rename(columns={"twin": "Intercept"}), {}, "named 'Intercept'"),
        (lambda d: d.head(3), {}, "too few"),
        (lambda d: d.head(0), {}, "no rows"),
        (lambda d: d.to_numpy(), {}, "must be a pandas DataFrame"),
    ],
)
def test_bad_input_is_named(cohort, change, roles, message):
    table = (
        cohort
        if change is None
        else change(cohort)
        if callable(change)
        else replace_cell(cohort, *change)
    )
    with pytest.raises(InputError, match=message):
        build_test_design(table, **roles)
