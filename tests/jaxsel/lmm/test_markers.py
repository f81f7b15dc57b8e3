"""What happens to markers before a fit: logs, imputation, products with time, and screening."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from jaxsel.lmm.options import MarkerOptions, ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from tests.support.cohorts import ROLES, marker_names

MINIMAL_ROLES = {"response": "y", "subject": "id", "time": "t"}


def preprocess(table, roles=ROLES, seed=0, **options):
    return preprocess_table(
        table, ModelOptions.resolve(process="none"), MarkerOptions(**options), seed, **roles
    )


def get_marker_values(visits):
    design = visits.build_design_matrix(np.arange(visits.response.size))
    return pd.DataFrame(design[:, visits.n_fixed :], columns=visits.marker_names)


def create_two_visit_table(markers, response):
    """Rows in the order that the fit keeps them."""
    ids = np.repeat(np.arange(len(markers)), 2)
    table = pd.DataFrame(markers[ids]).add_prefix("m")
    noise = 0.1 * np.random.default_rng(0).normal(size=ids.size)
    return table.assign(id=ids + 10_000, t=np.arange(ids.size) % 2, y=response[ids] + noise)


def test_time_terms_are_centred_products_of_the_logs(cohort):
    names, ordered = marker_names(cohort), cohort.sort_values(["id", "t", "y"])
    raw = cohort.assign(**2 ** (cohort[names] + 20))
    preprocessed = preprocess(raw, log2=True, time_interactions=True)
    actual, centres = get_marker_values(preprocessed.visits), preprocessed.settings["centres"]
    assert list(actual) == [*names, *(f"{name}:t" for name in names)]
    np.testing.assert_allclose(actual[names], ordered[names] + 20)
    expected = (ordered[names] + 20 - centres).mul(ordered["t"], axis=0)
    np.testing.assert_allclose(actual.drop(columns=names), expected, atol=1e-10)
    assert preprocessed.visits.markers.counts == (2, 3, 7)
    np.testing.assert_allclose(
        preprocessed.visits.markers.compute_standard_deviations(preprocessed.visits.subjects),
        actual.std(),
    )


def test_missing_values_are_counted_and_imputed_by_subject(cohort):
    ids = cohort["id"]
    incomplete = cohort.assign(
        # Two subjects of 14, and also all but the first visit of every other.
        level_a=cohort["level_a"].mask(ids.isin(["p12", "p03"]) | ids.duplicated()),
        level_b=cohort["level_b"].mask(ids.isin(["p00", "p01", "p02"])),
        twin=cohort["twin"].mask(cohort.index % 10 == 0),
        empty=np.nan,
    )
    preprocessed = preprocess(incomplete, imputations=4)
    assert preprocessed.settings["sparse_markers"] == ["level_b"]
    assert "empty" in preprocessed.omissions.unused_columns
    ordered = incomplete.sort_values(["id", "t", "y"]).reset_index(drop=True)
    completed = [get_marker_values(visits) for visits in preprocessed.visits.imputed_datasets]
    for table in completed:
        is_observed = ordered[table.columns].notna()
        np.testing.assert_allclose(table.where(is_observed), ordered[table.columns], atol=1e-12)
        assert (table.groupby(ordered["id"])["level_a"].nunique() == 1).all()
        assert all(table[name].isin(incomplete[name]).all() for name in ("level_a", "twin"))
    assert not completed[0].equals(completed[1])
    with pytest.raises(jaxsel.InputError, match=r"Values are missing.*imputations"):
        preprocess(incomplete)


def test_imputation_keeps_correlations_among_many_markers_and_with_the_response():
    rng, n, p = np.random.default_rng(0), 88, 600
    markers = rng.normal(size=(n, 2)) @ rng.normal(size=(2, p)) / 2 + rng.normal(size=(n, p))
    markers[:, 1:100:2] = markers[:, :100:2] + 0.3 * rng.normal(size=(n, 50))
    response = rng.normal(size=n)
    markers[:, 100:130] += 0.7 * response[:, None]
    is_missing = rng.random((n, p)) < 0.15
    preprocessed = preprocess(
        create_two_visit_table(np.where(is_missing, np.nan, markers), response),
        MINIMAL_ROLES,
        imputations=8,
        max_missing=0.5,
    )
    filled = np.array([dataset.markers.levels for dataset in preprocessed.visits.imputed_datasets])

    def compute_correlation(first, second):
        return np.mean(stats.zscore(first, axis=-2) * stats.zscore(second, axis=-2))

    for select_columns, tolerance in (
        (lambda x: (x[..., :100:2], x[..., 1:100:2]), 0.04),
        (lambda x: (x[..., 100:130], response[:, None]), 0.02),
    ):
        # Filling at random would lose 0.26 and 0.07.
        assert (
            abs(
                compute_correlation(*select_columns(filled))
                - compute_correlation(*select_columns(markers))
            )
            < tolerance
        )
    # A calibrated imputation is as far from the truth as from another imputation.
    errors = [np.mean((filled[0] - other)[is_missing] ** 2) for other in (markers, filled[1])]
    assert errors[0] / errors[1] == pytest.approx(1, abs=0.12)


@pytest.mark.validation
def test_screening_splits_by_matched_set_and_does_not_bias_null_markers():
    rng, sizes = np.random.default_rng(0), {False: [], True: []}
    for seed in range(5):
        markers, response = rng.normal(size=(60, 400)), rng.normal(size=60)
        markers[:, 7] += 2 * response
        table = create_two_visit_table(markers, response).assign(pair=lambda t: t["id"] // 2)
        for exploratory, actual in sizes.items():
            preprocessed = preprocess(
                table, MINIMAL_ROLES | {"matched": "pair"}, seed, top=8, exploratory=exploratory
            )
            selected_values, visits = (
                get_marker_values(preprocessed.visits)[::2],
                preprocessed.visits,
            )
            assert (
                "m7" in selected_values
                and preprocessed.screening["fitted"].sum() == selected_values.shape[1] == 8
            )
            actual += list(
                selected_values.drop(columns="m7").corrwith(pd.Series(visits.response)) ** 2
                * len(selected_values)
            )
        fitted = preprocess(table, MINIMAL_ROLES | {"matched": "pair"}, seed, top=8)
        parts = fitted.visits.subject_labels, fitted.settings["screened_subjects"]
        first, second = ({int(label) // 2 for label in part} for part in parts)
        assert len(first) == len(second) == 15 and first.isdisjoint(second)
    # These are χ²₁ without selection bias.
    assert np.mean(sizes[False]) < 1 + 4 * (2 / 35) ** 0.5 < np.mean(sizes[True])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t, {"log2": True}, "'hsa-miR-21-5p' is -.* no logarithm"),
        (lambda t: t, {"exploratory": True}, "Give `top`"),
        (lambda t: t, {"top": 2, "screen_share": 0.1}, "each needs 4"),
        (lambda t: t, {"time_interactions": True, "markers": ["twin", "twin:t"]}, "product with"),
        (lambda t: t, {"prior": "spike_and_slab", "markers": "twin"}, "at least two markers"),
        (lambda t: t, {"process": type("Mine", (jaxsel.Brownian,), {})()}, "inherits the name"),
        (lambda t: t.assign(pair=t.index % 2), {"matched": "pair"}, "'p01' is in more than one"),
        (lambda t: t.assign(pair=t["id"]), {"matched": "pair"}, "set alone"),
        (
            lambda t: t.assign(twin=np.nan),
            {"markers": "twin", "imputations": 2},
            "Every marker misses",
        ),
    ],
)
def test_invalid_options_raise_input_error(cohort, change, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_lmm(change(cohort), **ROLES, **options)
