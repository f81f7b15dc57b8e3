"""Every row of a file is used, counted or refused, and no cell changes its column."""

import csv

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import InputError
from jaxsel.data.derived_values import check_no_summary_row
from tests.support.tables import load_design, make_table, write_table

TABLE = make_table()
NUMERIC = TABLE.iloc[:, 1:]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("cells", [('"felt ill', 'needle 1.5"'), ('"felt ill', "ok")])
@pytest.mark.parametrize("second_row", [6, 30])
def test_stray_quotes_delete_no_row(tmp_path, separator, cells, second_row):
    table = TABLE.assign(note="ok")
    table.loc[[5, second_row], "note"] = cells
    lines = [separator.join(map(str, row)) for row in [table.columns, *table.values]]
    path = write_table(tmp_path, "\n".join(lines))
    with pytest.raises(InputError, match=r"quote in line 7.*quotes=literal"):
        jaxsel.read_table(path)
    assert jaxsel.read_table(f"{path}::quotes=literal").values.tolist() == table.values.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_quoted_text_survives_a_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pieces = np.array(['"', ",", ";", "\t", "\n", " ", '""', "a"])
    table = TABLE.copy()
    for position in (0, 3, 8):
        cells = ["".join(rng.choice(pieces, 3)) + "x" + rng.choice(pieces) for _ in range(48)]
        table.insert(position, f"note {position}", cells)
    quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC][seed % 3]
    path = write_table(tmp_path, table, sep=",;\t|"[seed % 4], quoting=quoting)
    expected = table.map(lambda cell: cell.strip() if isinstance(cell, str) else cell)
    assert jaxsel.read_table(path, quotes="multiline").values.tolist() == expected.values.tolist()


def test_a_header_one_name_short_needs_the_unnamed_column_stated(tmp_path):
    table = TABLE.assign(id=[f"P{row}" for row in range(48)])
    text = table.to_csv(index=False, sep="\t")
    for position, missing_name in (("last", "\tm2"), ("first", "id\t")):
        path = write_table(tmp_path, text.replace(missing_name, "", 1))
        with pytest.raises(InputError, match=r"names 5 columns, but line 2 has 6.*unnamed_column"):
            jaxsel.read_table(path)
        assert list(jaxsel.read_table(path, unnamed_column=position)["y"]) == list(table["y"])


def test_a_short_row_is_padded_only_on_request(tmp_path):
    path = write_table(tmp_path, "id,y,a\nP1,1,2\nP2,4\nP3,5,6\n")
    with pytest.raises(InputError, match=r"line 3 has 2.*short_rows=pad"):
        jaxsel.read_table(path)
    np.testing.assert_array_equal(jaxsel.read_table(path, short_rows="pad")["a"], [2, np.nan, 6])


def test_skipped_lines_are_counted_and_never_quoted(tmp_path):
    header, *rows = TABLE.to_csv(index=False).splitlines()
    lines = ["Study of MRN-1", header, ",years,l,mg,mg,mg", *rows[:9], ",,,,,", "NA," * 5 + "NA"]
    path = write_table(tmp_path, "\n".join([*lines, *rows[9:], "Note: MRN-2 withdrew", "end"]))
    design = load_design(path)
    assert design.rows.size == 48
    assert design.omissions.notes == [
        "Skipped 1 line(s) above the header.",
        "Skipped 1 line(s) of units or annotations below the header.",
        "Skipped 1 empty row(s).",
        "Skipped 2 line(s) below the table.",
        "Skipped 1 row(s) with no values.",
    ]


def test_the_header_can_be_stated(tmp_path):
    path = write_table(tmp_path, "a,b,c\nid,y,z\nP1,1,2\nP2,3,5\n")
    assert list(jaxsel.read_table(f"{path}::header=2")) == ["id", "y", "z"]
    for suffix, message in {"header=x": "whole number", "decimals=comma": "Did you mean"}.items():
        with pytest.raises(InputError, match=message):
            jaxsel.read_table(f"{path}::{suffix}")


SUMMARIES = {
    "sums": [NUMERIC.sum()],
    "rounded sums": [NUMERIC.sum().round()],
    "some sums": [NUMERIC[["y", "m1"]].sum()],
    "means": [NUMERIC.mean()],
    "rounded means": [NUMERIC.mean().round(1)],
    "medians": [NUMERIC.median()],
    "several": [NUMERIC.mean().round(2), NUMERIC.std().round(2), NUMERIC.count()],
}


@pytest.mark.parametrize("kind", SUMMARIES)
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_summary_row_is_recognized_by_its_values(tmp_path, kind, name):
    summary = pd.DataFrame(SUMMARIES[kind]).assign(id="Gesamt")
    path = write_table(tmp_path, pd.concat([TABLE, summary], ignore_index=True), name)
    with pytest.raises(InputError, match=r"row 49, 'Gesamt', sums up.*summary_rows=keep"):
        jaxsel.read_table(path)
    assert len(jaxsel.read_table(path, summary_rows="keep")) == 48 + len(summary)


@pytest.mark.parametrize("position", [0, 20])
def test_a_total_is_recognized_anywhere(position):
    total = pd.DataFrame([NUMERIC.sum()]).assign(id="all")
    table = pd.concat([TABLE[:position], total, TABLE[position:]], ignore_index=True)
    with pytest.raises(InputError, match=f"index {position}, 'all'"):
        jaxsel.read_table(table)


def test_subtotals_are_recognized():
    subtotals = TABLE.groupby("id", as_index=False).sum()
    table = pd.concat([TABLE, subtotals]).sort_values("id", kind="stable", ignore_index=True)
    with pytest.raises(InputError, match="index 4, 'P000', sums up"):
        jaxsel.read_table(table)


def test_observations_are_not_classified_as_summaries():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = rng.integers(4, 60), rng.integers(2, 12)
        values = rng.normal(size=shape) + rng.integers(4) * rng.normal(size=(shape[0], 1))
        for cells in (values - values.mean(axis=0), values.round(1), np.exp(values).round()):
            check_no_summary_row(table := pd.DataFrame(cells), table)
    imputed = pd.DataFrame([NUMERIC.mean()]).assign(id="P012", t=0, y=13.37)
    assert len(jaxsel.read_table(pd.concat([TABLE, imputed]))) == 49


@pytest.mark.parametrize(
    "counter",
    [np.arange(48), np.arange(1001.0, 1049), np.arange(48)[::-1], np.delete(np.arange(50), [3, 9])],
)
def test_a_row_counter_is_a_marker_only_if_named(tmp_path, counter):
    path = write_table(tmp_path, TABLE.assign(Nr=counter))
    design = load_design(path)
    assert design.schema.marker_names == ["m0", "m1", "m2"]
    assert design.omissions.unused_columns == ["Nr"]
    assert load_design(path, markers=["Nr"]).schema.marker_names == ["Nr"]


def test_ranks_and_counts_are_markers():
    for markers in (TABLE.filter(like="m").rank(method="first"), TABLE.filter(like="m") * 100):
        table = TABLE.assign(**markers.round())
        assert load_design(table).schema.marker_names == ["m0", "m1", "m2"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_an_empty_named_column_is_unused(tmp_path, name):
    design = load_design(write_table(tmp_path, TABLE.assign(Comments=np.nan), name))
    assert design.omissions.unused_columns == ["Comments"]


def test_a_parquet_index_reads_as_in_a_csv_file(tmp_path):
    matrix = pd.DataFrame([[1.5, 2.5], [3.5, 0.5]], ["TP53", "EGFR"], ["S1", "S2"])
    clinical = pd.DataFrame({"id": ["S2", "S1"]})
    joined = jaxsel.join_tables(clinical, write_table(tmp_path, matrix, "a.parquet"), on="id")
    assert list(joined["TP53"]) == [2.5, 1.5]
    for table in (TABLE.set_index("id", drop=False), pd.concat({"site": TABLE})):
        design = load_design(write_table(tmp_path, table, "a.parquet"))
        assert design.schema.marker_names == ["m0", "m1", "m2"]


def test_an_export_with_several_header_rows_joins_on_the_row_with_the_key(tmp_path):
    values = NUMERIC.to_numpy()[:12, 2:]
    rows = [
        ["NPX data"],
        ["Panel", *["Inflammation"] * 4],
        ["Assay", "IL8", "TNF", "IL6", "Plate ID"],
        ["Uniprot ID", "P10145", "P01375", "P05231"],
        ["OlinkID", "OID1", "OID2", "OID3"],
        [],
        *([f"S{index}", *row, "plate1"] for index, row in enumerate(values)),
        *[["CONTROL", 5.0, 6.0, 7.0, "plate1"]] * 2,
        [],
        ["LOD", 1.1, 0.9, 1.3],
        ["Missing Data freq.", "0%", "5%", "0%"],
    ]
    path = write_table(tmp_path, pd.DataFrame(rows), "a.xlsx", header=False)
    clinical = pd.DataFrame({"id": [f"S{index}" for index in range(12)], "t": np.arange(12) % 3})
    joined = jaxsel.join_tables(clinical.assign(y=TABLE["y"]), path, on={"id": "Assay"})
    design = load_design(joined)
    assert design.schema.marker_names == ["IL8", "TNF", "IL6"]
    np.testing.assert_array_equal(design.markers, values[design.rows])


def test_a_visit_is_not_a_summary_because_its_subjects_markers_are_constant():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(np.repeat(rng.normal(size=(40, 12)), 4, axis=0)).add_prefix("m")
    # The sum of the first subject's other responses makes this row a candidate.
    table.insert(0, "y", [1.0, 2.0, -3.0, 0.0, *rng.normal(size=156)])
    assert len(jaxsel.read_table(table)) == 160
