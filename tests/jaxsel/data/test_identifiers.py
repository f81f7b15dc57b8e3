"""Identifiers have one normalization, in every format and every use."""

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import InputError
from jaxsel.data.identifiers import match_identifiers, normalize_labels
from tests.support.tables import load_design, make_table, write_table

TABLE = make_table()


@pytest.mark.parametrize(
    ("expected", "cells"),
    [
        ("7", [7, 7.0, "7", "7.0", " 7.00 ", b"7"]),
        ("100000", [1e5, "1e+05"]),
        ("12000000", [12_000_000, "1.2e+07"]),
        ("007", ["007"]),
        ("1.10", ["1.10"]),
        ("1.1", [1.1, np.float32(1.1)]),
        ("é", ["é", "e\u0301"]),
        ("2020-01-31", [pd.Timestamp("2020-01-31"), "2020-01-31"]),
    ],
)
def test_equivalent_cells_have_one_label(expected, cells):
    assert {normalize_labels(pd.Series([cell]))[0] for cell in cells} == {expected}


def test_subjects_7_and_7_0_are_one(tmp_path):
    table = TABLE.assign(id=[f"{row // 4}{'.0' * (row % 2)}" for row in range(48)])
    assert len(load_design(write_table(tmp_path, table)).subject_labels) == 12


@pytest.mark.parametrize("label", ["p001", "1.23457E+11"])
def test_an_ambiguous_subject_needs_the_identifiers_option(label):
    table = TABLE.assign(id=TABLE["id"].mask(TABLE.index == 5, label))
    with pytest.raises(InputError, match="identifiers=exact"):
        load_design(table)
    assert len(load_design(jaxsel.read_table(table, identifiers="exact")).subject_labels) == 13


@pytest.mark.parametrize("pattern", ["1.{}", "{:03}", "123456789012345678901{:02}"])
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_subjects_are_preserved_by_a_read_without_roles(tmp_path, pattern, name):
    subjects = [pattern.format(index) for index in range(1, 13)]
    table = TABLE.assign(id=np.repeat(subjects, 4), sample=[f"S{row}" for row in range(48)])
    table["month"] = np.repeat(["00", "06", "12"], 16)
    path = write_table(tmp_path, table, name)
    other = table[["sample"]].assign(m3=TABLE["y"] ** 2)
    for data in (
        jaxsel.read_table(path),
        jaxsel.join_tables(path, other, on="sample"),
        jaxsel.join_tables(other, path, on="sample"),
    ):
        design = load_design(data, ["month"])
        assert design.subject_labels == sorted(subjects)
        assert design.schema.terms[2] == "month"


def test_a_number_denotes_the_only_label_that_it_can():
    assert list(match_identifiers(pd.Series([7, 1.1, 9]), ["007", "1.10"])) == ["007", "1.10", "9"]
    assert list(match_identifiers(pd.Series(["7"]), ["7.0"])) == ["7.0"]
    assert list(match_identifiers(pd.Series(["7", "007"]), ["007"])) == ["7", "007"]
    for cells, known in (([7], ["7", "007"]), (["7"], ["007"]), (["p1"], ["P1"])):
        with pytest.raises(InputError, match="may or may not be"):
            match_identifiers(pd.Series(cells), known)


def test_join_keys_match_across_types_and_near_misses_are_refused():
    text = pd.DataFrame({"id": ["007", "010", "100"], "y": [1.5, 2.5, 3.5]})
    numeric = pd.DataFrame({"id": [100.0, 7.0, 10.0], "m": [3.5, 1.5, 2.5]})
    for tables in ((text, numeric), (numeric, text)):
        joined = jaxsel.join_tables(*tables, on="id")
        assert len(joined) == 3 and joined["y"].equals(joined["m"])
    stripped = numeric.assign(id=["100", "7", "10"])
    with pytest.raises(InputError, match="identifiers=exact"):
        jaxsel.join_tables(text, stripped, on="id")
    with pytest.warns(UserWarning, match="no match"):
        joined = jaxsel.join_tables(text, stripped, on="id", identifiers="exact")
    assert joined.attrs["jaxsel_notes"] == [
        f"2 row(s) of the {kind} table have no match and are left out."
        for kind in ("clinical", "marker")
    ]


def test_predictions_match_subjects_and_flag_new_ones(cohort, fit):
    rows = cohort[cohort["id"] == "p03"]
    stranger = rows.assign(id="q03")
    predicted = fit.predict(pd.concat([rows, stranger]))
    assert list(predicted["new_subject"]) == [False] * len(rows) + [True] * len(rows)
    assert not fit.predict(stranger, history=stranger)["new_subject"].any()
    assert fit.predict(rows.drop(columns="id"))["new_subject"].all()
    with pytest.raises(InputError, match=r"'P03'.*'p03'.*identifiers=exact"):
        fit.predict(rows.assign(id="P03"))
    exact = jaxsel.read_table(rows.assign(id="P03"), identifiers="exact")
    pd.testing.assert_frame_equal(fit.predict(exact), fit.predict(stranger))
    with_zeros = fit.predict(rows.assign(id=7), history=rows.assign(id="007"))
    pd.testing.assert_frame_equal(with_zeros, fit.predict(stranger, history=stranger))
