"""A report holds counts, and no subject identifier or line of the input."""

import base64
import dataclasses
import re
from pathlib import Path

import pytest
from matplotlib.text import Text

import jaxsel
from jaxsel.data.terms import Feature
from jaxsel.results import page
from jaxsel.results.saved_keys import serialize_design
from tests.support.studies import create_linear_study

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def get_report_text(tmp_path, monkeypatch):
    """Return a function that gives a fit's report, with the text of its figures for the images."""

    def encode_text(figure):
        text = " ".join(artist.get_text() for artist in figure.findobj(Text))
        return base64.b64encode(text.encode()).decode()

    def get_text(fit):
        fit.write_report(tmp_path / "report.html")
        text = (tmp_path / "report.html").read_text("utf-8")
        return re.sub(r'base64,([^"]*)', lambda match: base64.b64decode(match[1]).decode(), text)

    monkeypatch.setattr(page, "_encode_png", encode_text)
    return get_text


def add_identifiers(fit):
    """Return the fit as if its subjects, rows, an unused column and a factor had held MRNs."""
    schema, tree = fit.schema, fit.to_tree()
    names = {}
    if schema.covariates:
        feature = Feature((("patient", "MRN-01"),))
        names[schema.covariates[-1].name] = feature.name
        levels = {**schema.levels, "patient": [f"MRN-{index:02}" for index in range(30)]}
        covariates = (*schema.covariates[:-1], feature)
        schema = dataclasses.replace(schema, levels=levels, covariates=covariates)
    for node in tree.subtree:
        group = node.to_dataset(inherit=False)
        coordinates = {
            key: [f"MRN-{x}" if key in ("subject", "row") else names.get(x, x) for x in values]
            for key, values in group.indexes.items()
        }
        node.dataset = group.assign_coords(coordinates)
    omissions = fit.omissions._replace(unused_columns=["MRN-99"])
    metadata = fit._serialize_fields()[1] | serialize_design(schema, omissions)
    if screened := fit.settings.get("screened_subjects"):
        fit.settings["screened_subjects"] = [f"MRN-{label}" for label in screened]
    return fit.from_tree(tree, metadata | {"settings": fit.settings})


@pytest.mark.parametrize(
    "name",
    [path.stem for path in sorted(SAMPLES.glob("*-format-1.nc")) if path.stem != "lmm-format-1"]
    + ["lmm-format-2"],
)
def test_no_method_reports_an_identifier(get_report_text, name):
    fit = add_identifiers(jaxsel.load(SAMPLES / f"{name}.nc"))
    assert "MRN" in repr(fit)
    text = get_report_text(fit)
    assert "MRN" not in text and "1 column(s) were not used" in text
    assert ("patient[#2]" in text) == bool(fit.schema.covariates)


def test_the_levels_of_an_ordinary_factor_are_reported(get_report_text, fit):
    assert "sex[male]" in get_report_text(fit)


def test_the_notes_on_joined_files_hold_no_key_and_no_line(get_report_text, cohort, tmp_path):
    table = cohort.assign(id="MRN-" + cohort["id"], visit=cohort.groupby("id").cumcount())
    clinical = table[["id", "visit", "y"]].to_csv(index=False) + "Note: withdrew in 1961\n"
    (tmp_path / "clinical.csv").write_text(clinical)
    markers = table[["id", "visit", "twin", "noise"]].iloc[3:]
    with pytest.warns(UserWarning):
        joined = jaxsel.join_tables(tmp_path / "clinical.csv", markers, on=["id", "visit"])
    text = get_report_text(jaxsel.screen(joined, response="y", subject="id", markers=["twin"]))
    assert "3 row(s)" in text and not re.search("MRN|withdrew", text)


def test_the_notes_of_an_old_fit_become_counts(get_report_text):
    fit = jaxsel.load(SAMPLES / "screen-format-2-notes.nc")
    assert fit.omissions.notes == [
        "Skipped 1 line(s) outside the table.",
        "4 row(s) of the clinical table have no match and are left out.",
        "4 row(s) of the marker table have no match and are left out.",
        "1 row(s) of the clinical table repeat another's keys, and get the same markers.",
    ]
    assert "MRN-000" in fit.settings["original_notes"][1]
    assert not re.search("MRN|1961", get_report_text(fit))


def test_a_sweep_reports_no_error_message_and_no_list_of_names(tmp_path):
    def generate(rng, n, excluded):
        return create_linear_study().generator(rng, n)

    def fail(dataset, rng):
        raise KeyError("MRN-01")

    parameters = {"excluded": ["MRN-02", "MRN-03"]}
    study = create_linear_study(
        generator=generate, parameters=parameters, methods={"m": fail}, replicates=1
    )
    with pytest.warns(jaxsel.ConvergenceWarning, match="MRN-01"):
        jaxsel.sweep(study, out=tmp_path)
    text = re.sub(r'base64,[^"]*', "", (tmp_path / "report.html").read_text("utf-8"))
    assert "MRN" not in text and "2 fit(s) failed" in text and "KeyError" in text
    assert "MRN-01" in (tmp_path / "replicates.csv").read_text()
