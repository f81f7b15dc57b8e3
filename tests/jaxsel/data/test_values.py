"""Numbers, dates and factors have one reading, or an option that chooses it."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel import InputError
from jaxsel.cli import app, execution
from jaxsel.data.columns import TimeAxis
from tests.support.tables import load_design, make_table, write_table

TABLE = make_table()
COUNTS = TABLE.assign(**(TABLE.iloc[:, 2:] * [1, 1, 55, 1]).round().astype(int))
GROUPED = COUNTS["m1"].map("{:,}".format)


def get_column(design, name):
    return design.markers[np.argsort(design.rows), design.schema.marker_names.index(name)]


@pytest.mark.parametrize("table", [TABLE, TABLE.assign(m1=COUNTS["m0"])])
@pytest.mark.parametrize("rows", [[3], [3, 9]])
def test_a_comma_among_small_values_is_not_a_thousands_separator(tmp_path, table, rows):
    table = table.astype({"m1": object})
    table.loc[rows, "m1"] = ["21,341", "19,002"][: len(rows)]
    for data in (table, write_table(tmp_path, table)):
        with pytest.raises(InputError, match=r"'21,341'.*decimal=point or comma"):
            load_design(data)
        for decimal, expected in {"point": 21341, "comma": 21.341}.items():
            design = load_design(jaxsel.read_table(data, decimal=decimal))
            if decimal == "comma" or table["m1"].map(type).eq(int).any():
                assert get_column(design, "m1")[3] == expected
            np.testing.assert_array_equal(get_column(design, "m0"), TABLE["m0"])


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize(("group_mark", "decimal"), [(".", "comma"), (",", "point")])
def test_grouped_counts_need_evidence_or_the_option(tmp_path, separator, group_mark, decimal):
    table = COUNTS.assign(m1=GROUPED.str.replace(",", group_mark))
    path = write_table(tmp_path, table, sep=separator)
    with pytest.raises(InputError, match="decimal=point or comma"):
        load_design(path)
    design = load_design(f"{path}::decimal={decimal}")
    np.testing.assert_array_equal(get_column(design, "m1"), COUNTS["m1"])
    mark = {"comma": ",", "point": "."}[decimal]
    write_table(tmp_path, table.assign(y=TABLE["y"]), sep=separator, decimal=mark)
    np.testing.assert_array_equal(get_column(load_design(path), "m1"), COUNTS["m1"])


def test_a_grouped_count_beyond_the_sample_is_detected(tmp_path):
    lines = ["id;y;a", *(f"P{row};{row % 7};{row % 900}" for row in range(999)), "Q;1;1.277"]
    with pytest.raises(InputError, match=r"'1\.277'"):
        jaxsel.read_table(write_table(tmp_path, "\n".join(lines)))


def test_three_fixed_decimals_are_decimals(tmp_path):
    path = write_table(tmp_path, TABLE, sep="\t", float_format="%.3f")
    np.testing.assert_array_equal(get_column(load_design(path), "m1"), TABLE["m1"])


def test_a_stated_comma_does_not_change_a_sheets_numeric_cells(tmp_path):
    table = pd.DataFrame({"id": ["a", "b"], "y": [5.123, 6.789], "m": ["1.277", "987"]})
    table = jaxsel.read_table(write_table(tmp_path, table, "a.xlsx"), decimal="comma")
    assert table[["y", "m"]].values.tolist() == [[5.123, 1277], [6.789, 987]]


@pytest.mark.parametrize("names", [(), ["m"]])
def test_tiny_values_in_fixed_notation_keep_their_digits(tmp_path, names):
    cells = ["0.000000000000000012345678", "0.0000000000000034567", "0.5"]
    path = write_table(tmp_path, "id,m\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert list(jaxsel.read_table(path, names=names)["m"]) == list(map(float, cells))


@pytest.mark.parametrize("cell", ["-", "unknown", "5 mg"])
def test_text_among_doses_is_missing_or_a_level_as_stated(tmp_path, cell):
    table = TABLE.assign(dose=[cell] * 12 + ["0", "1", "2", "5"] * 9).sample(frac=1, random_state=0)
    table["t"] = TABLE["t"].to_numpy()
    path = write_table(tmp_path, table)
    with pytest.raises(InputError, match=f"missing={cell}.*factors=dose"):
        load_design(path, ["dose"])
    for data in (f"{path}::missing={cell}", jaxsel.read_table(table, missing=[cell])):
        design = load_design(data, ["dose"])
        assert design.schema.terms[2] == "dose" and design.omissions.dropped_rows == 12
    assert len(load_design(f"{path}::factors=dose", ["dose"]).schema.levels["dose"]) == 5


def test_a_numeric_code_can_be_missing(tmp_path):
    table = TABLE.assign(y=TABLE["y"].mask(TABLE.index < 3, -99))
    for name in ("a.csv", "a.parquet"):
        design = load_design(write_table(tmp_path, table, name) + "::missing=-99")
        assert design.omissions.missing_by_column == {"y": 3}


DATES = pd.to_datetime(["2019-12-01", "2020-01-06", "2020-02-03", "2020-03-02"])
LATE_DATES = DATES + pd.Timedelta(days=20)


def read_dates(data):
    table = jaxsel.read_table(data)
    axis = TimeAxis.from_column(table["t"])
    return list(pd.to_datetime([axis.describe(time) for time in axis.read(table)[:4]]))


@pytest.mark.parametrize("pattern", ["%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%m%d%H%M", "%m/%d/%Y %H:%M"])
def test_dates_with_one_reading_need_no_option(tmp_path, pattern):
    path = write_table(tmp_path, TABLE.assign(t=np.tile(LATE_DATES.strftime(pattern), 12)))
    assert read_dates(path) == list(LATE_DATES)
    assert load_design(path).times.max() == pytest.approx(92 / 365.25)


@pytest.mark.parametrize(
    ("cells", "date_format", "expected"),
    [
        (DATES.strftime("%d%m%Y").astype(int), "dmy", DATES),
        (DATES.strftime("%m/%d/%Y"), "mdy", DATES),
        (LATE_DATES.strftime("%y%m%d").astype(int), "ymd", LATE_DATES),
        (DATES.strftime("%Y%m").astype(int), "ym", DATES.to_period("M").to_timestamp()),
        ([201948, 202002, 202006, 202010], "yw", DATES.to_period("W").start_time),
        ((DATES - pd.Timestamp("1899-12-30")).days, "excel", DATES),
    ],
)
def test_dates_with_two_readings_need_a_format(tmp_path, cells, date_format, expected):
    table = TABLE.assign(t=np.tile(cells, 12))
    with pytest.raises(InputError, match=f"ambiguous.*date_format=[a-z ]*{date_format}"):
        load_design(table)
    assert read_dates(jaxsel.read_table(table, date_format=date_format)) == list(expected)
    assert read_dates(f"{write_table(tmp_path, table)}::date_format={date_format}") == list(
        expected
    )


@pytest.mark.parametrize("cell", [20200230, 2020023, 0, 99999999])
def test_an_invalid_date_is_named(cell):
    table = TABLE.assign(t=np.tile(DATES.strftime("%Y%m%d").astype(int), 12))
    table.loc[6, "t"] = cell
    with pytest.raises(InputError, match=f"'{cell}' in the row with index 6"):
        load_design(table)
    assert not load_design(jaxsel.read_table(table, date_format="number")).schema.time.dates


def test_large_times_are_numbers():
    assert load_design(TABLE.assign(t=TABLE["t"] * 86400)).times.max() == 3 * 86400


def test_an_older_fit_still_reads_six_digits_as_months():
    years = TimeAxis("t", True).read(pd.DataFrame({"t": [197001, 197101]}))
    np.testing.assert_allclose(years, [0, 365 / 365.25])


def test_a_command_takes_each_files_options_and_its_fit_remembers_the_format(tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "set_up_jax", lambda device: None)
    table = COUNTS.assign(t=202401 + 3 * TABLE["t"], m1=GROUPED.str.replace(",", "."))
    clinical = write_table(tmp_path, table[["id", "t", "y"]])
    markers = write_table(tmp_path, table.drop(columns="y"), "m.csv", sep=";")
    arguments = (
        f"screen {clinical}::date_format=yw --marker-file {markers}::decimal=comma --on id,t "
        f"--response y --time t --trend linear --method ols --out {tmp_path}/out"
    )
    assert CliRunner().invoke(app, arguments.split(), catch_exceptions=False).exit_code == 0
    fit = jaxsel.load(tmp_path / "out")
    design = np.column_stack([COUNTS["m1"], np.ones(48), TABLE["t"]])
    expected = np.linalg.lstsq(design, COUNTS["y"])[0][0]
    assert fit.summary().loc["m1", "estimate"] == pytest.approx(expected)
    np.testing.assert_allclose(fit.schema.time.read(table), TABLE["t"] * 21 / 365.25, atol=1e-12)


FACTORS = TABLE.assign(
    a=np.resize(["a1", "a2"], 48)[np.random.default_rng(1).permutation(48)],
    b=np.repeat(["b1", "b2", "b3"], 16),
    x=make_table(1)["y"],
)


# The expected columns follow the rule of R's terms.formula, less those that lm reports as aliased.
@pytest.mark.parametrize(
    ("covariates", "expected"),
    [
        ("a x:a", "a[a2] x:a[a1] x:a[a2]"),
        ("x:a x", "x:a[a2] x"),
        ("x:a x:b", "x:a[a1] x:a[a2] x:b[b2] x:b[b3]"),
        ("a a:b", "a[a2] a[a1]:b[b2] a[a1]:b[b3] a[a2]:b[b2] a[a2]:b[b3]"),
        ("a:b", "a[a1]:b[b1] a[a1]:b[b2] a[a1]:b[b3] a[a2]:b[b1] a[a2]:b[b2]"),
        ("t:a", "t:a[a2]"),
        ("m0:a", "m0:a[a2]"),
    ],
)
def test_products_are_coded_as_in_r(covariates, expected):
    design = load_design(FACTORS, covariates.split(), markers=["m0", "m1"])
    assert design.schema.terms[2:-2] == expected.split()
    if covariates == "a x:a":
        expected_values = FACTORS["x"] * (FACTORS["a"] == "a1")
        np.testing.assert_array_equal(design.covariates[:, 2], expected_values[design.rows])
