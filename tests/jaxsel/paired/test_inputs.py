import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.paired.pairs import read_pairs
from tests.support.pairs import ROLES

COLUMNS = {"response": "y", "primary": "u*", "secondary": "v*"}
PEAKS = {"sample": "id", "cluster": "mz", "peak": "isotope", "intensity": "height"}


@pytest.mark.parametrize(
    ("control", "case"),
    [
        (0, 1),
        (0.0, 1.0),
        (False, True),
        ("control", "case"),
        ("No", "YES"),
    ],
)
def test_the_case_is_inferred_from_unmistakable_labels(study, tmp_path, control, case):
    cases = study["y"] == "case"
    table = study.assign(y=[case if x else control for x in cases])
    table.to_csv(tmp_path / "a.csv", index=False)
    for data in (table, tmp_path / "a.csv"):
        schema, _, pairs = read_pairs(data, **COLUMNS)
        assert schema.case == str(case).removesuffix(".0")
        assert pairs.cases.sum() == cases.sum()
        assert read_pairs(data, **COLUMNS, case=control)[2].cases.sum() == (~cases).sum()


@pytest.mark.parametrize(
    ("control", "case"),
    [(1, 2), ("benign", "non-small cell lung cancer"), ("control", "PDAC"), ("alive", "dead")],
)
def test_other_labels_require_the_case(study, control, case):
    is_case = study["y"] == "case"
    table = study.assign(y=pd.Categorical([case if x else control for x in is_case]))
    with pytest.raises(jaxsel.InputError, match=r"No `case` is given.*--case"):
        read_pairs(table, **COLUMNS)
    assert read_pairs(table, **COLUMNS, case=case)[2].cases.sum() == is_case.sum()


def test_a_missing_outcome_drops_its_row(study):
    _, omissions, pairs = read_pairs(
        study.assign(y=study["y"].mask(study.index == 7, " ")), **COLUMNS
    )
    assert omissions.missing_by_column == {"y": 1}
    assert 7 not in pairs.index


def test_globs_pair_by_name_and_lists_by_position(study):
    shuffled = study[["v3", "u1", "u2", "v1", "u3", "v2", "u4", "v4", "y"]]
    assert read_pairs(shuffled, **COLUMNS)[2].names.tolist() == [[f"u{i}", f"v{i}"] for i in "1234"]
    *_, pairs = read_pairs(study, response="y", primary=["u2", "u1"], secondary=["v1", "v3"])
    np.testing.assert_array_equal(pairs.sample.markers[1].T, study.loc[pairs.index, ["u1", "v3"]])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": "case"}, {}, r"exactly two classes.*has 1 .*'case' in 60"),
        ({"y": ["a", "b", "c"] * 20}, {}, r"exactly two classes.*has 3 .*Recode"),
        ({}, {"case": "sick"}, "case='sick' is no class"),
        ({}, {"primary": ["u1", "u2"]}, "2 distinct primary markers and 4 secondary"),
        ({}, {"primary": ["u1", "u2"], "secondary": ["v1", "u1"]}, "'u1' is both"),
        ({"u5": np.arange(60), "v6": np.arange(60)}, {}, "goes with 'u5'"),
        ({}, {"primary": None}, "Give `primary`"),
        ({"v2": np.arange(60)}, {"log2": True}, "which has no logarithm"),
        ({}, {"folds": 40}, "too few for one in each of 40 folds"),
        ({}, {"secondary_prior": 0.5}, "two parameters of a Beta"),
        ({}, {"max_size": 0}, "max_size must be"),
        ({}, {"fdr": 5}, "fdr must be"),
    ],
)
def test_invalid_input_raises_input_error(study, columns, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_paired(study.assign(**columns), **ROLES | options)


@pytest.fixture
def peaks():
    heights = {"s1": [1, 4, 2, 5], "s2": [4, 4, 8, 7]}
    peak_keys = [("2021", 0), ("2021", 1), ("2021", 2), ("77", 0)]
    rows = [
        (s, *peak_key, x)
        for s in heights
        for peak_key, x in zip(peak_keys, heights[s], strict=True)
    ]
    return pd.DataFrame(rows, columns=list(PEAKS.values()))


def test_isotope_summaries_by_hand(peaks):
    table = jaxsel.summarize_isotopes(peaks.iloc[[2, 0, 1, 3, 7, 6, 5, 4]], **PEAKS)
    np.testing.assert_allclose(table["intensity_2021"], np.log([8, 128]))
    # The typical peaks are 2, 4 and 4, so the residuals are (½, 1, ½) and (2, 1, 2).
    np.testing.assert_allclose(table["shape_2021"], [2, 2])
    np.testing.assert_allclose(table["shape_77"], [1, 1])
    new = peaks[:4].assign(height=[20, 40, 80, 1])
    shape = jaxsel.summarize_isotopes(new, **PEAKS, reference=peaks)["shape_2021"]
    np.testing.assert_allclose(shape, [(1 + 2 + 3 * 2) / 4])
    logs = peaks.assign(height=np.log(peaks["height"]))
    pd.testing.assert_frame_equal(jaxsel.summarize_isotopes(logs, **PEAKS, logged=True), table)


def test_invalid_peaks_raise_input_error(peaks):
    cases = {
        "Sample 's2' lacks peak 1 of cluster '2021'": peaks.drop(5),
        "index 3 has a 'height' with no logarithm": peaks.replace({"height": {5: 0}}),
        "index 0 repeats": peaks.iloc[[0, 1, 0]],
    }
    for message, table in cases.items():
        with pytest.raises(jaxsel.InputError, match=message):
            jaxsel.summarize_isotopes(table, **PEAKS)
