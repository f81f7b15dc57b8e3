"""Files as people save them."""

import gzip
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import InputError, memory
from jaxsel.data.columns import TimeAxis, parse_numbers
from jaxsel.data.roles import find_numeric_columns

SAMPLES = Path(__file__).parents[2] / "samples"
CLEAN = "id,y,µg,sex\n007,1.5,-0.25,male\n7,2,,female\n8,1234.5,3e-05,male\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "quoted commas": "\n".join('"' + x.replace(";", '","') + '"' for x in SEMICOLONS.split()),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Study 7, second wave\n\n" + CLEAN,
    "padded title": "Exported:,2020-01-01,,\n,,,\n" + CLEAN + ",,,\nSource: the lab,,,\n",
    "group row": "Subject,,Markers,Other\n" + CLEAN,
    "comments": CLEAN.replace("sex\n", "sex,,,\n").replace("-0.25,male", "-0.25,male,a,b,c"),
    "footnote": CLEAN + "Note: in mg/l, on a log scale\n",
    "write.table": '"id" "y" "µg" "sex"\n"1" "007" 1.5 -0.25 "male"\n'
    '"2" "7" 2 NA "female"\n"3" "8" 1234.5 3e-05 "male"\n',
    "units": CLEAN.replace("sex\n", "sex\n-,l,mg/l,\n"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "trailing separator": CLEAN.replace("male\n", "male,\n"),
    "headers": CLEAN.replace("id,y,µg,sex", " ID ,Y\xa0,µg , Sex"),
    "padding": CLEAN.replace(",", " , ").replace("-0", "−0"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "german thousands": SEMICOLONS.replace("1234", "1.234"),
    "write.csv": "".join(f'"{n or ""}",{x}\n' for n, x in enumerate(CLEAN.split())),
    "read.csv again": "".join(f"{n or 'X'},{x}\n" for n, x in enumerate(CLEAN.split())),
    **{gap: CLEAN.replace(",,", f",{gap},") for gap in ("NA", "#N/A", ".", " NA ")},
}


def read_content(directory, content, name="a.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jaxsel.read_table(directory / name, text=["id"], names=["y", "sex"])


def assert_clean(table):
    assert [label.strip() for label in table["id"]] == ["007", "7", "8"]
    assert list(table["sex"]) == ["male", "female", "male"]
    assert [name for name in find_numeric_columns(table) if name != "id"] == ["y", "µg"]
    expected = [[1.5, -0.25], [2, np.nan], [1234.5, 3e-5]]
    np.testing.assert_allclose(parse_numbers(table, ["y", "µg"]), expected)


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_read_like_the_clean_file(tmp_path, form):
    assert_clean(read_content(tmp_path, FORMS[form]))


@pytest.mark.parametrize(
    "content",
    [
        ",y\nP1,1.5\nP2,2.5\nP3,3.5\n",
        "name,y,a\nP1,NA,ND\nP2,1,2\nP3,3,4\n",
        "name,y,a\nP1,1,2\nP2,3,4\nP3,,\n",
        'name,y,seen\nP1,1.234,"1,2"\nP2,2.345,"1,3"\nP3,3.456,"2,3"\n',
        "name,y,genes; aliases\nP1,1,a;b\nP2,2,c;d\nP3,3,e;f\n",
        "name,y,a\nSD,1,2\nPR,2,3\nSD,3,4\n",
    ],
)
def test_real_rows_are_kept(tmp_path, content):
    table = read_content(tmp_path, content)
    assert len(table) == 3 and table.columns[1] == "y" and table["y"].max() < 4


def test_other_formats_read_like_the_clean_file(tmp_path):
    assert_clean(table := read_content(tmp_path, gzip.compress(SEMICOLONS.encode()), "a.csv.gz"))
    table.reset_index(drop=True).to_parquet(tmp_path / "a.parquet")
    assert_clean(jaxsel.read_table(tmp_path / "a.parquet"))
    assert_clean(jaxsel.read_table(table.set_index("id"), text=["id"]))
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        table.to_excel(book, sheet_name="visits", index=False, startrow=2, startcol=1)
        book.sheets["visits"]["A1"] = "Table S1"
        table.to_excel(book, sheet_name="copy")
    with pytest.raises(InputError, match=r"sheets 'visits', 'copy'.*a.xlsx::visits"):
        jaxsel.read_table(tmp_path / "a.xlsx")
    assert_clean(jaxsel.read_table(f"{tmp_path}/a.xlsx::visits", text=["id"]))


def test_r_files():
    for path in (SAMPLES / "visits.rds", f"{SAMPLES}/study.rda::visits"):
        table = jaxsel.read_table(path)
        assert list(table["id"]) == ["007", "7", "08"]
        assert list(table["sex"].cat.categories) == ["m", "f"]
        assert str(table["day"].iloc[2].date()) == "2021-03-01"
        np.testing.assert_array_equal(
            parse_numbers(table, ["n", "miR-21"]), [[1, 0.5], [np.nan] * 2, [3, 2]]
        )
    assert list(jaxsel.join_tables(table, f"{SAMPLES}/study.rda::proteins", on="id")["b"]) == [
        2,
        1,
        3,
    ]


def test_anndata_offers_its_variables_as_markers(tmp_path):
    obs = pd.DataFrame({"y": [1.0, 2.0], "depth": [5, 6]}, pd.Index(["a", "b"], object))
    data = anndata.AnnData(np.eye(2), obs, pd.DataFrame(index=pd.Index(["g1", "g2"], object)))
    data.layers["twice"] = 2 * data.X
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        pd.option_context("future.infer_string", False),
    ):
        data.write_h5ad(tmp_path / "a.h5ad")
    assert find_numeric_columns(jaxsel.read_table(data)) == ["g1", "g2"]
    assert list(jaxsel.read_table(f"{tmp_path}/a.h5ad::twice")["g2"]) == [0, 2]


@pytest.mark.parametrize(
    "dates",
    [
        "31/01/2020 01/02/2020",
        "1/31/2020 2/1/2020",
        "31.01.20 01.02.20",
        "2020/01/31 2020/02/01",
        "31-Jan-2020 1-Feb-2020",
        "31JAN2020 01FEB2020",
        "20200131 20200201",
    ],
)
def test_unambiguous_dates_are_parsed(tmp_path, dates):
    table = read_content(tmp_path, "y,day\n1,{}\n2,{}\n".format(*dates.split()))
    axis = TimeAxis.from_column(table["day"])
    assert [axis.describe(time) for time in axis.read(table)] == ["2020-01-31", "2020-02-01"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\3\4\0\0", "Cannot read.*not text"),
        ("id y\n1 2\n", "single column"),
        ("id,y,a,a\n1,2,3,4\n", "More than one column is named 'a'"),
        ("id,y,a\n1,2,3,4\n", "names 3 columns, but line 2 has 4"),
        ("id,y,a\n1,2,3\n2,3,4\nTotal,5,7\n", "'Total', sums up"),
        ("id,y,a\n1,2,3\n2,3,4\nMean,5,7\nN,2,2\n", "'Mean', sums up"),
        ("id,y,a\n1,1,ND\n2,1,ND\n3,2,ND\n4,2,1\n5,3,2\n6,3,4\n", "'a' must hold numbers.*'ND'"),
        ('id,y,a\n1,2,0.9\n2,3,"1,234"\n3,4,1.4\n', "'a' must hold numbers.*'1,234'"),
        ("id,y,day\n1,2,21/03/15\n2,3,22/09/14\n", "'21/03/15'.*ambiguous"),
        ("id;y;a\n1;0,5;1.234\n", "'1.234'.*thousands or decimals"),
        ("id\ty\ta\n1\t2\t1,234\n", "'a' must hold numbers.*data row 1 holds '1,234'"),
        ("id,y,a\n1,2,3\n\n2,3,4\n3,4,<LOD\n", "'a' must hold numbers.*data row 3 holds '<LOD'"),
        ("id,y,a\n1,2,3%\n2,3,4%\n", "'a' must hold numbers.*'3%'"),
        ("id,y,day\n1,2,01/02/2020\n2,3,03/04/2020\n", "'01/02/2020'.*order of day and month"),
    ],
)
def test_ambiguous_or_malformed_input_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        table = read_content(tmp_path, content)
        parse_numbers(table, find_numeric_columns(table))
        TimeAxis.from_column(table["day"]).read(table)


def test_a_job_too_large_for_memory_is_refused_with_its_size(cohort, monkeypatch):
    roles = {"response": "y", "subject": "id", "time": "t"}
    with pytest.raises(InputError, match=r"needs about [\d,.]+ GB.*keep fewer draws"):
        jaxsel.fit_lmm(cohort, **roles, draws=10**11)
    monkeypatch.setattr(memory, "get_free_bytes", lambda: 1000)
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    with pytest.raises(InputError, match=r"50 rows of 6 markers needs about"):
        jaxsel.fit_pgs(cohort, **roles)
