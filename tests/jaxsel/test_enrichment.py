import pandas as pd
import pytest
from scipy.stats import fisher_exact

import jaxsel

GENES = [f"G{index}" for index in range(60)]
PATHWAYS = {"lung": GENES[:10], "single": GENES[5:6], "rest": GENES[10:]}


def test_p_values_are_fishers_with_one_hit_subtracted(tmp_path):
    lines = ["\t".join([name, "about", *genes, ""]) for name, genes in PATHWAYS.items()]
    (tmp_path / "a.gmt").write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    selected = [*GENES[:6], "G40", "G41", "unannotated"]
    table, fisher_table = (
        jaxsel.enrich(selected, tmp_path / "a.gmt", ease=x) for x in (True, False)
    )
    assert fisher_table.loc["lung", "p_value"] == pytest.approx(
        fisher_exact([[6, 2], [4, 48]], "greater")[1]
    )
    assert table.loc["lung", "p_value"] == pytest.approx(
        fisher_exact([[5, 2], [5, 48]], "greater")[1]
    )
    assert table.loc["single", "p_value"] == 1
    assert table.loc["lung", "fdr"] == pytest.approx(3 * table.loc["lung", "p_value"])
    assert len(jaxsel.plot_enrichment({"EASE": table, "Fisher": fisher_table}).axes[0].patches) == 6


def test_the_background_is_what_the_tested_markers_target():
    targets = pd.DataFrame({"mirna": [f"r{index // 3}" for index in range(60)], "gene": GENES})
    table = jaxsel.enrich(
        ["r0", "r1"], PATHWAYS, targets=targets, background=[f"r{i}" for i in range(10)]
    )
    assert table.loc["rest", "genes"] == 20
    assert table.loc["lung", "p_value"] == pytest.approx(
        fisher_exact([[5, 0], [5, 20]], "greater")[1]
    )
    assert (jaxsel.enrich([], PATHWAYS)["p_value"] == 1).all()


def test_names_that_match_nothing_and_broken_files_are_refused(tmp_path):
    with pytest.raises(jaxsel.InputError, match="named like 'hsa_miR_1'"):
        jaxsel.enrich(["hsa_miR_1"], PATHWAYS)
    (tmp_path / "a.gmt").write_text("lung,about,G1,G2")
    with pytest.raises(jaxsel.InputError, match=r"Line 1 .* has no members"):
        jaxsel.enrich(["G1"], tmp_path / "a.gmt")


@pytest.mark.parametrize("convert", [int, float, str, "{}.0".format])
def test_numeric_identifiers_match_in_any_type(convert):
    pathways = {"A": pd.Series([*range(20), None]), "B": list(range(20, 100))}
    table = jaxsel.enrich(map(convert, [*range(10), 50, 51]), pathways, ease=False)
    assert table.loc["A", "p_value"] == pytest.approx(
        fisher_exact([[10, 2], [10, 78]], "greater")[1]
    )


def test_letter_case_is_ignored_and_unmatched_markers_are_counted():
    table = jaxsel.enrich(["g0", "G1", " g2", "other"], PATHWAYS)
    assert table.loc["lung", "hit_genes"] == "G0, G1, G2"
    assert set(table["unmatched"]) == {1} and table.attrs["unmatched"] == ["other"]
    table = jaxsel.enrich(["dl"], {"A": ["dl", "x"], "B": ["Dl", "y"], "C": ["dl", "Dl"]})
    assert table["hits"].to_dict() == {"A": 1, "B": 0, "C": 1}


def test_a_targets_file_without_a_header_keeps_its_first_link(tmp_path):
    (tmp_path / "a.csv").write_text("miR-1,g0\nmiR-1,g1\nmiR-2,g30\n")
    table = jaxsel.enrich(["mir-1", "mir-9"], PATHWAYS, targets=tmp_path / "a.csv")
    assert table.loc["lung", ["hits", "unmatched"]].tolist() == [2, 1]
