"""Responses of each family, offsets, and imputation by the training mean."""

import json

import numpy as np
import pytest

import jaxsel
from jaxsel.data.design import build_design
from jaxsel.data.imputation import impute_markers, prepare_imputation
from jaxsel.data.roles import assign_roles
from jaxsel.results.saved_keys import deserialize_design, serialize_design
from tests.support.tables import make_table

RNG = np.random.default_rng(0)
TABLE = make_table().assign(y=RNG.poisson(3, 48), days=RNG.integers(5, 60, 48)).iloc[::-1]
EVENTS = np.arange(48) % 3 == 0


def build(table, offset=None, markers=None, subject="id", **options):
    columns = {"response": "y", "subject": subject, "time": "t", "covariates": ()}
    roles = assign_roles(table, **columns, markers=markers, offset=offset)
    return build_design(table, roles, **options)


def reload_schema(design):
    saved = json.dumps(serialize_design(design.schema, design.omissions))
    return deserialize_design(json.loads(saved))[0]


@pytest.mark.parametrize(
    "values", [EVENTS, 1.0 * EVENTS, 1 + EVENTS, np.where(EVENTS, "relapse", "stable")]
)
def test_a_two_valued_response_needs_a_family(values):
    table = TABLE.assign(y=values)
    with pytest.raises(jaxsel.InputError, match=r"two values.*family='binomial'"):
        build(table, family=None)
    design = build(table, family="binomial", case=values[0])
    np.testing.assert_array_equal(design.response, EVENTS[design.rows])


def test_an_explicit_gaussian_family_is_obeyed():
    design = build(TABLE.assign(y=1 + EVENTS), family="gaussian")
    np.testing.assert_array_equal(design.response, 1 + EVENTS[design.rows])
    assert design.schema.classes is None and build(TABLE, family=None).offset is None


@pytest.mark.parametrize(
    ("column", "value", "options", "message"),
    [
        ("y", -1, {"family": "poisson"}, r"negative in the row with index 7 \(-1\)"),
        ("y", 2.5, {"family": "negative_binomial"}, r"fractional in the row with index 7 \(2.5\)"),
        ("y", 99, {"family": "binomial"}, "exactly two classes.*rarest"),
        ("y", 1, {"family": "poisson", "case": 1}, "family='binomial'"),
        ("y", 1, {"family": "poison"}, "Did you mean 'poisson'"),
        ("days", 0, {"offset": "log(days)"}, "0 in the row with index 7, which has no logarithm"),
        ("days", 9, {"offset": "days", "family": "poisson"}, r"offset='log\(days\)'"),
        ("days", 0.5, {"offset": "days", "family": "poisson"}, r"offset='log\(days\)'"),
        ("days", 9, {"offset": "days", "markers": ["m0", "days"]}, "is the offset"),
        ("days", 9, {"offset": "log(day)"}, "no column 'day', given as the offset"),
    ],
)
def test_an_unsuitable_response_or_offset_is_refused(column, value, options, message):
    table = TABLE.astype({column: float})
    table.loc[7, column] = value
    with pytest.raises(jaxsel.InputError, match=message):
        build(table, **options)


@pytest.mark.parametrize(("family", "message"), [("poisson", "0 in every"), ("binomial", "has 1")])
def test_a_constant_response_is_refused(family, message):
    with pytest.raises(jaxsel.InputError, match=message):
        build(TABLE.assign(y=0), family=family)


@pytest.mark.parametrize("subject", ["id", None])
@pytest.mark.parametrize("offset", ["log(days)", "days"])
def test_an_offset_follows_its_row_and_is_no_marker(offset, subject):
    expected = np.log(TABLE["days"].to_numpy())
    table = TABLE.assign(days=expected) if offset == "days" else TABLE.astype({"days": float})
    table.loc[7, "days"] = np.nan
    design = build(table, offset, subject=subject, family="poisson")
    np.testing.assert_allclose(design.offset, expected[design.rows])
    assert design.schema.marker_names == ["m0", "m1", "m2"]
    assert design.omissions.missing_by_column == {"days": 1}
    schema = reload_schema(design)
    np.testing.assert_allclose(schema.read_offset(table.iloc[:5]), expected[:5])
    with pytest.raises(jaxsel.InputError, match="missing in the row with index 7"):
        schema.read_offset(table)


def test_imputed_values_come_from_the_training_rows_only():
    rng = np.random.default_rng(1)
    markers = np.where(rng.random((30, 5)) < 0.3, np.nan, rng.normal(size=(30, 5)))
    for mask in rng.random((4, 30)) < 0.7:
        expected = np.where(np.isnan(markers), np.nanmean(markers[mask], axis=0), markers)
        np.testing.assert_allclose(impute_markers(markers, mask), expected)
    is_unobserved = np.isnan(markers[:, 0])
    assert not impute_markers(markers, is_unobserved)[is_unobserved, 0].any()


def test_a_saved_schema_imputes_new_rows_by_the_fitted_means():
    table = TABLE.assign(m0=TABLE["m0"].mask(EVENTS), m2=np.nan)
    design = prepare_imputation(build(table, markers="m*", complete=False, log2=True))
    assert design.omissions.constant_markers == ["m2"] and np.isnan(design.markers).sum() == 16
    assert "Imputed 16 missing value(s) of 1 marker(s)" in design.omissions.notes[0]
    schema = reload_schema(design)
    encoded = schema.encode(table.iloc[:2].assign(m1=[8, np.nan]), schema.markers)
    means = np.log2(table[["m0", "m1"]]).mean()
    np.testing.assert_allclose(
        encoded, [[means["m0"], 3], [np.log2(table["m0"].iloc[1]), means["m1"]]]
    )
