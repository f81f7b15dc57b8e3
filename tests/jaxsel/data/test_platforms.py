"""Long tables, and the files of Olink, DIA-NN and MaxQuant."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsel
from jaxsel import InputError
from jaxsel.cli import app, execution
from jaxsel.data.options import LIMITS, NOTES
from jaxsel.data.roles import find_numeric_columns
from tests.support.tables import load_design, make_table, write_table

pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error::UserWarning")

SAMPLES = ["007", "7", *(f"Control {index}" for index in range(10))]
ASSAYS = ["IL6", "TNF", "CXCL8"]
VALUES = np.random.default_rng(0).normal(5, 1, (12, 3)).round(5)
CLINICAL = pd.DataFrame({"sample": SAMPLES, "y": np.arange(12) ** 0.5}).iloc[::-1]
INTENSITIES = np.where(VALUES < 4.5, 0, (2**VALUES * 1e5).round())
DETECTED = np.where(INTENSITIES == 0, np.nan, INTENSITIES)
PROTEINS = ["P05231;B4DNV3", "P01375", "P10145"]


def make_long_table(values=VALUES, markers=ASSAYS):
    index = pd.MultiIndex.from_product([SAMPLES, markers], names=["sample", "marker"])
    return pd.DataFrame({"value": values.ravel()}, index).reset_index()


def make_npx_table():
    """Return an export of a Target panel, whose control sample is on two plates."""
    table = make_long_table().set_axis(["SampleID", "Assay", "NPX"], axis=1)
    table = table.assign(Index=np.arange(36) // 3 * 7, LOD=[4.5, 1.0, 2.0] * 12, PlateID="A")
    table = table.assign(OlinkID=["OID1", "OID2", "OID3"] * 12, MissingFreq="5%", QC_Warning="Pass")
    controls = [table[:3].assign(SampleID="Ctrl 1", NPX=x, PlateID=x) for x in (1.0, 2.0)]
    return pd.concat([table, *controls], ignore_index=True)


def assert_joins(source, expected, markers, clinical=CLINICAL, **options):
    """Assert that a table's only default markers are ``markers``, with the expected values."""
    joined = jaxsel.join_tables(clinical, source, on="sample", **options)
    assert sorted(find_numeric_columns(joined)) == sorted(["y", *markers])
    np.testing.assert_array_equal(joined[markers], expected[::-1])
    return joined


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_a_long_table_pivots_in_any_row_order(tmp_path, name):
    table = make_long_table().assign(age=np.arange(36) // 3 % 5, quality=np.arange(36))
    path = write_table(tmp_path, table.drop(index=4).sample(frac=1, random_state=0), name)
    wide = jaxsel.pivot_markers(path, sample="Sample", marker="marker", value="value")
    expected = VALUES.copy()
    expected[1, 1] = np.nan
    np.testing.assert_array_equal(wide.set_index("Sample").loc[SAMPLES, ASSAYS], expected)
    assert list(wide.set_index("Sample").loc[SAMPLES, "age"]) == list(np.arange(12) % 5)
    assert sorted(find_numeric_columns(wide)) == sorted(ASSAYS) and "quality" not in wide
    assert_joins(f"{path}::sample=sample::marker=marker::value=value", expected, ASSAYS)


def test_a_command_pivots_on_several_sample_columns(tmp_path, monkeypatch):
    table, tables = make_table(), []
    path = write_table(tmp_path, table.melt(["id", "t", "y"]))
    monkeypatch.setattr(jaxsel, "screen", lambda data, **_: tables.append(load_design(data)))
    monkeypatch.setattr(execution, "fit_and_write", lambda fit, *_, **__: fit())
    line = f"screen {path} --pivot id,t,variable,value --response y --subject id --out {tmp_path}"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    np.testing.assert_array_equal(tables[0].markers, load_design(table).markers)


def test_repeated_measurements_are_refused_or_averaged():
    table = pd.concat([make_long_table(), make_long_table()[:1].assign(value=1)], ignore_index=True)
    columns = {"sample": "sample", "marker": "marker", "value": "value"}
    with pytest.raises(InputError, match=r"'007' has two values of 'IL6'.*index 36.*repeats=mean"):
        jaxsel.pivot_markers(table, **columns)
    wide = jaxsel.pivot_markers(table, **columns, repeats="mean")
    assert wide.loc[0, "IL6"] == (VALUES[0, 0] + 1) / 2
    np.testing.assert_array_equal(wide[ASSAYS][1:], VALUES[1:])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"sample": None}, {}, "'sample' is empty in the row with index 5"),
        ({"value": "<LOD"}, {}, "index 5 holds '<LOD'.*missing=<LOD"),
        ({"sample": "control 1"}, {}, "Spell them alike"),
        ({"arm": "b"}, {"names": ["arm"]}, "'arm' has two values for the sample"),
        ({}, {"value": "marker"}, "two roles"),
        ({}, {"value": "valu"}, "Did you mean 'value'"),
        ({}, {"value": None}, "needs value"),
        ({}, {"below_lod": "missing"}, "applies to Olink"),
    ],
)
def test_a_faulty_long_table_is_refused(changes, options, message):
    table = make_long_table().assign(arm="a").astype(object)
    for name, cell in changes.items():
        table.loc[5, name] = cell
    with pytest.raises(InputError, match=message):
        jaxsel.pivot_markers(
            table, **{"sample": "sample", "marker": "marker", "value": "value"} | options
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.csv", {"sep": ";"}), ("a.csv", {"sep": ";", "decimal": ","}), ("a.parquet", {})],
)
def test_olink_long_file(tmp_path, name, options):
    path = write_table(tmp_path, make_npx_table().astype({"PlateID": str}), name, **options)
    joined = assert_joins(path, VALUES, ASSAYS)
    assert list(joined) == ["sample", "y", "PlateID", "QC_Warning", *ASSAYS]
    is_below = VALUES < [4.5, 1, 2]
    assert f"{is_below.sum()} value(s) are below" in joined.attrs[NOTES][-1]
    joined = assert_joins(path, np.where(is_below, np.nan, VALUES), ASSAYS, below_lod="missing")
    assert joined.attrs[LIMITS] == {"IL6": 4.5}
    wide = jaxsel.read_table(path, names=["il6", "TNF"])
    np.testing.assert_array_equal(wide[["il6", "TNF", "CXCL8"]], VALUES)
    again = jaxsel.pivot_markers(wide, sample="SampleID", marker="Assay", value="NPX")
    pd.testing.assert_frame_equal(again, wide)


def test_olink_explore_controls_failures_and_overlapping_panels():
    table = make_npx_table()[:36].assign(SampleType="SAMPLE", AssayType="assay", SampleQC="PASS")
    table = table.assign(Assay=["IL6", "TNF", "IL6"] * 12, PlateID=["A", "A", "B"] * 12)
    table.loc[1, "SampleQC"], table.loc[2, "SampleQC"] = "FAIL", "WARN"
    controls = table[:3].assign(SampleID="X", SampleType="PLATE_CONTROL")
    internal = table[::3].assign(Assay="Extension control 1", AssayType="ext_ctrl", OlinkID="OID9")
    expected = VALUES.copy()
    expected[0, 1] = np.nan
    source = pd.concat([controls, table, internal])
    joined = assert_joins(source, expected, ["IL6_OID1", "TNF", "IL6_OID3"])
    assert set(joined["PlateID"]) == {"A + B"}
    assert_joins(source, expected, ["OID1", "OID2", "OID3"], marker="OlinkID")


def test_olink_keeps_a_control_group_that_is_measured_in_duplicate():
    table = make_npx_table()[:36]
    assert_joins(pd.concat([table, table]), VALUES, ASSAYS)
    assert_joins(pd.concat([table, table[6:]]), VALUES, ASSAYS, repeats="mean")


def test_olink_values_have_a_role_only_if_there_is_one_assay():
    table = make_npx_table()
    with pytest.raises(InputError, match="values of 3 assays"):
        jaxsel.read_table(table, names=["NPX"])
    raw = jaxsel.read_table(table, platform="none")
    single = jaxsel.read_table(raw[:36:3].assign(age=VALUES[:, 1]), names=["NPX"])
    assert find_numeric_columns(single) == ["age"]


def test_a_column_in_both_tables_must_agree():
    table = make_npx_table().assign(arm=lambda x: x["SampleID"].str[0])
    assert_joins(table, VALUES, ASSAYS, CLINICAL.assign(arm=list("CCCCCCCCCC70")))
    with pytest.raises(InputError, match=r"'arm', and disagree.*index 1"):
        jaxsel.join_tables(CLINICAL.assign(arm="C"), table, on="sample")


@pytest.mark.parametrize(
    ("name", "options"), [("a.xlsx", {}), ("a.csv", {"sep": ";", "decimal": ","})]
)
def test_olink_wide_export_with_two_panels(tmp_path, name, options):
    def format_numbers(numbers):
        return [str(x).replace(".", ",") if options else x for x in numbers]

    rows = [
        ["Project", "NPX Signature 1.8"],
        ["NPX data"],
        ["Panel", "Inf", "Inf", "Onc", "Inf", "Onc", "Inf", "Onc", "Inf"],
        ["Assay", "IL6", "TNF", "IL6", *["Plate ID"] * 2, *["QC Deviation from median"] * 3],
        ["Uniprot ID", "P05231", "P01375", "P05231", "", "", "Inc Ctrl", "Inc Ctrl", "Det Ctrl"],
        ["OlinkID", "OID1", "OID2", "OID3"],
        [],
        *(
            [x, *format_numbers(row), "A", "B", *format_numbers(row / 99)]
            for x, row in zip(SAMPLES, VALUES, strict=True)
        ),
        [],
        ["Plate LOD", *format_numbers([4.5, 0.5, 2.5]), "A", "B"],
        ["Plate LOD", *format_numbers([3.5, 1.5, 0.5]), "C", "D"],
        ["Missing Data freq.", "0%", "5%", "0%"],
        ["Normalization", *["Intensity Normalized (v.2)"] * 3],
    ]
    grid = pd.DataFrame([[*row, *[""] * 9][:9] for row in rows])
    path = write_table(tmp_path, grid, name, header=False, **options)
    markers = ["IL6_OID1", "TNF", "IL6_OID3"]
    assert set(assert_joins(path, VALUES, markers)["Plate ID"]) == {"A + B"}
    expected = np.where(VALUES < [4.5, 1.5, 2.5], np.nan, VALUES)
    assert_joins(path, expected, markers, below_lod="missing")


def make_protein_groups(decoy="Reverse", contaminant="Potential contaminant"):
    values = np.vstack([INTENSITIES.T, np.full((3, 12), 1e6)])
    columns = {"Protein IDs": [*PROTEINS, "Q1", "Q2", "Q3"], "Gene names": [*"AA", "", *"BCD"]}
    columns |= {"Intensity": values.sum(axis=1), "iBAQ peptides": 9, "Score": 323.31}
    for prefix, factor in {"Peptides": 0, "Intensity": 2, "iBAQ": 4, "LFQ intensity": 1}.items():
        columns |= {f"{prefix} {x}": factor * values[:, i] for i, x in enumerate(SAMPLES)}
    for index, flag in enumerate([decoy, contaminant, "Only identified by site"], 3):
        columns[flag] = np.where(np.arange(6) == index, "+", "")
    return pd.DataFrame(columns).assign(id=range(6))


@pytest.mark.parametrize("flags", [(), ("Decoy", "Contaminant")])
def test_maxquant_protein_groups(tmp_path, flags):
    path = write_table(tmp_path, make_protein_groups(*flags), "proteinGroups.txt", sep="\t")
    joined = assert_joins(path, DETECTED, PROTEINS)
    assert sum("Excluded 1 row" in note for note in joined.attrs[NOTES]) == 3
    assert list(joined.attrs[LIMITS]) == PROTEINS
    assert_joins(f"{path}::value=ibaq", 4 * DETECTED, PROTEINS)
    genes = [f"A_{PROTEINS[0]}", "A_P01375", "P10145"]
    assert_joins(path, DETECTED, genes, marker="Gene names", value="LFQ")
    prefixed = CLINICAL.assign(sample="Intensity " + CLINICAL["sample"])
    assert_joins(path, 2 * DETECTED, PROTEINS, prefixed)
    with pytest.raises(InputError, match="one of 'LFQ intensity', 'Intensity', 'iBAQ'"):
        jaxsel.read_table(path, value="Top3")


def test_differential_analysis_refuses_raw_intensities():
    columns = {f"LFQ intensity {name}": x for name, x in zip(SAMPLES, INTENSITIES, strict=True)}
    proteins = pd.DataFrame({"Protein IDs": PROTEINS} | columns)
    table = jaxsel.join_tables(CLINICAL, proteins, on="sample")
    with pytest.raises(InputError, match=r"raw intensities.*log2=True"):
        jaxsel.fit_differential(table, terms="y")


def test_renamed_columns_are_maxquants_only_beside_its_flags():
    matrix = pd.DataFrame(INTENSITIES.T, pd.Index(PROTEINS, name="Protein IDs"), SAMPLES)
    assert_joins(matrix.reset_index(), INTENSITIES, PROTEINS)
    assert_joins(matrix.reset_index().assign(Reverse=""), DETECTED, PROTEINS)


def test_a_row_of_totals_is_no_protein():
    table = make_protein_groups()
    table.loc[6] = table.sum(numeric_only=True)
    with pytest.raises(InputError, match="sums up"):
        jaxsel.read_table(table.fillna({"Protein IDs": "All"}))


def test_maxquant_reporter_channels_as_r_names_them():
    columns = {"Majority.protein.IDs": ["P1", "REV__P2", "CON__P3"], "Intensity.A": 9}
    for label, value in {"1": 7, "corrected.1": 8, "corrected.1.A": 3, "count.1.A": 1}.items():
        columns[f"Reporter.intensity.{label}"] = value
    table = jaxsel.read_table(pd.DataFrame(columns))
    assert table.to_dict("list") == {"sample": ["1.A"], "P1": [3]}


@pytest.mark.parametrize("name", ["report.tsv", "report.parquet"])
def test_diann_report(tmp_path, name):
    table = make_long_table(INTENSITIES, PROTEINS)
    table = table.set_axis(["Run", "Protein.Group", "PG.MaxLFQ"], axis=1)
    table = table.assign(**{"Q.Value": 0.001, "Lib.PG.Q.Value": 0.002, "Precursor.Id": "PEP2"})
    others = [
        table.assign(**{"Precursor.Id": "PEP3"}),
        table[::3].assign(**{"Protein.Group": "Q1", "Lib.PG.Q.Value": 0.2}),
        table[::3].assign(**{"Protein.Group": "cRAP-P02768"}),
        table[::3].assign(**{"Protein.Group": ""}),
    ]
    options = {"sep": "\t"} if name.endswith("tsv") else {}
    path = write_table(tmp_path, pd.concat([table, *others], ignore_index=True), name, **options)
    assert_joins(path, DETECTED, PROTEINS)


def test_diann_matrix_joins_on_runs_or_paths(tmp_path):
    paths = [rf"D:\data\{sample}.raw" for sample in SAMPLES]
    annotations = pd.DataFrame({"Protein.Group": PROTEINS, "Genes": ASSAYS, "N.Sequences": 4})
    table = annotations.join(pd.DataFrame(DETECTED.T, columns=paths))
    path = write_table(tmp_path, table, "report.pg_matrix.tsv", sep="\t")
    assert_joins(path, DETECTED, PROTEINS)
    assert_joins(path, DETECTED, ASSAYS, CLINICAL.assign(sample=paths[::-1]), marker="Genes")


@pytest.mark.parametrize(
    "labels",
    [
        ["Baseline", "Week.6", "Week.12", "Week.24"],
        ["Baseline", "3 months", "6 months", "12 months"],
        ["Day -7", "Day 0.25", "Day 0.5", "Day 10"],
    ],
)
def test_visit_labels_are_an_ordered_factor_and_no_time(labels):
    table = make_table().assign(visit=np.random.default_rng(0).choice(labels, 48))
    for source in (table, jaxsel.read_table(table, factors=["visit"])):
        assert load_design(source, ["visit"]).schema.levels["visit"] == labels
    for times in (labels * 12, ["Baseline", "6", "12", "24"] * 12):
        with pytest.raises(InputError, match=r"holds labels.*as a factor.*numeric column"):
            load_design(table.assign(t=times))
