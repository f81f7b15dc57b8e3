import pandas as pd
import pytest

import jaxsel

CLINICAL = pd.DataFrame({"id": ["007", "007", "7", "8"], "visit": [1, 2, 1, 1], "y": [1, 2, 3, 4]})


def test_a_subjects_markers_reach_all_their_visits_and_the_unmatched_are_named(tmp_path):
    (tmp_path / "m.csv").write_text("id,m\n7,0.5\n007,1.5\n9,2.5\n")
    with pytest.warns(UserWarning, match="no match") as caught:
        table = jaxsel.join_tables(CLINICAL, tmp_path / "m.csv", on="id")
    assert list(table["m"]) == [1.5, 1.5, 0.5]
    assert ["id = '8'" in str(caught[0].message), "id = '9'" in str(caught[1].message)] == [
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({"id": ["7", "7"], "m": [1, 2]}, "index 1 repeats id = '7'"),
        ({"id": ["7"], "visit": [1]}, "Both tables have 'visit'"),
        ({"id": ["S7"], "m": [1]}, "No keys match"),
        ({"id": ["7", None], "m": [1, 2]}, "empty key"),
        ({"ids": ["7"], "m": [1]}, "Did you mean 'ids'"),
        ({"gene": ["a", "a"], "7": [1, 2]}, "repeats the marker 'a'"),
    ],
)
def test_bad_keys_are_named(markers, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.join_tables(CLINICAL, pd.DataFrame(markers), on="id")


def test_a_numeric_key_stays_a_number(tmp_path):
    CLINICAL.assign(visit=[1, 2.5, 1, 10]).to_csv(tmp_path / "a.csv", index=False)
    CLINICAL.assign(visit=[1, 2.5, 1, 10]).rename(columns={"y": "m"}).to_csv(
        tmp_path / "m.csv", index=False
    )
    table = jaxsel.join_tables(tmp_path / "a.csv", tmp_path / "m.csv", on=["id", "visit"])
    assert list(table["visit"]) == [1, 2.5, 1, 10]
    assert list(table["id"]) == ["007", "007", "7", "8"]


@pytest.mark.parametrize(
    "content",
    [
        "gene,note,7,007,8\na,first,0.5,1.5,2\nb,second,3,4,5\n",
        '"7" \t"007"\t"8"\n"a"\t0.5\t1.5\t2\n"b"\t3\t4\t5\n',
        '"","gene",7,007,8\n"1",a,0.5,1.5,2\n"2",b,3,4,5\n',
        ",a,b\n7,0.5,3\n007,1.5,4\n8,2,5\n",
        "ID;a;b\n7;0,5;3\n007;1,5;4\n8;2;5\n",
    ],
)
def test_markers_may_be_rows_and_keys_may_be_row_labels(tmp_path, content):
    (tmp_path / "m.txt").write_text(content)
    table = jaxsel.join_tables(CLINICAL, tmp_path / "m.txt", on="id")
    assert table[["a", "b"]].to_numpy().tolist() == [[1.5, 4], [1.5, 4], [0.5, 3], [2, 5]]
    assert list(table) == ["id", "visit", "y", "a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (",patient,m\n1,3,5\n2,1,6\n3,2,7\n", "no column 'id'"),
        (",1,2\n2,5,5\n1,6,6\n9,7,7\n", "Both the header"),
    ],
)
def test_keys_are_not_guessed_from_numbers(tmp_path, content, message):
    (tmp_path / "m.csv").write_text(content)
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.join_tables(pd.DataFrame({"id": [1, 2, 3]}), tmp_path / "m.csv", on="id")


def test_rows_that_a_join_excludes_are_in_the_fits_notes():
    table = jaxsel.simulate_repeated(n_subjects=12, n_markers=3, n_effects=1)
    markers = table.drop(columns="y").rename(columns={"id": "sample"}).iloc[2:]
    with pytest.warns(UserWarning, match="no match"):
        table = jaxsel.join_tables(
            table[["id", "visit", "y"]], markers, on={"id": "sample", "visit": "visit"}
        )
    fit = jaxsel.screen(table, response="y", subject="id", time="visit")
    assert "2 row(s) of the clinical table have no match" in repr(fit)
