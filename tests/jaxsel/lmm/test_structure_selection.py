"""The choice of the covariance and of the spline's size, which needs no sampling."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag
from scipy.optimize import minimize

import jaxsel
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.reml import CovarianceModel, fit_reml
from jaxsel.lmm.subsample import Subsample
from jaxsel_kernels.processes import Exponential
from tests.support.cohorts import dense_kernel

ROLES = {"response": "y", "subject": "id", "time": "t"}


def simulate(process="none", slope_sd=0.0, entry_spread=0.0, shape=(150, 6)):
    """Return a cohort with five null markers, whose covariance counts from each entry."""
    rng, (subject_count, length) = np.random.default_rng(0), shape
    ids, elapsed = np.repeat(np.arange(subject_count), length), np.arange(float(length))
    values, vectors = np.linalg.eigh(dense_kernel(process, elapsed, elapsed, 1.5))
    y = 2 * rng.normal(size=shape) @ (vectors * np.sqrt(values.clip(0))).T
    y += rng.normal(size=(subject_count, 2)) @ [np.ones(length), slope_sd * elapsed]
    table = pd.DataFrame(rng.normal(size=(subject_count, 5))[ids]).add_prefix("m")
    times = rng.uniform(0, entry_spread, (subject_count, 1)) + elapsed
    return table.assign(id=ids, t=times.ravel(), y=(y + rng.normal(0, 0.5, shape)).ravel())


def preprocess(table, **options):
    return preprocess_table(table, ModelOptions.resolve(**options), **ROLES)


def get_choice(table, **options):
    settings = preprocess(table, **options).options.describe()
    return "random_slopes" in settings, settings["process"], settings["from_first_visit"]


def test_reml_minimizes_the_dense_restricted_deviance():
    rng, mask = np.random.default_rng(0), np.arange(5) < np.resize([5, 5, 3, 1, 4], 30)[:, None]
    times = np.sort(rng.uniform(0, 4, mask.shape)) * mask
    design, kernels = (
        np.dstack([mask, times]),
        [dense_kernel("exponential", t, t, 1) for t in times],
    )
    response = mask * np.array([rng.multivariate_normal(np.zeros(5), 2 * k) for k in kernels])
    response += np.sum(design * rng.normal(size=(30, 1, 2)), -1) + mask * rng.normal(
        size=mask.shape
    )

    def compute_deviance(parameters):
        lower, ratios = np.array([[1, 0], [parameters[4], 1]]), np.exp(parameters[:4])
        blocks = [
            (z @ lower * ratios[:2] @ lower.T @ z.T)
            + ratios[2] * dense_kernel("exponential", z[:, 1], z[:, 1], ratios[3])
            for z in (z[rows] for z, rows in zip(design, mask, strict=True))
        ]
        covariance, x, y = block_diag(*blocks) + np.eye(mask.sum()), design[mask], response[mask]
        weighted = np.linalg.solve(covariance, np.column_stack([x, y]))
        gram = x.T @ weighted[:, :2]
        residual = y - x @ np.linalg.solve(gram, x.T @ weighted[:, 2])
        log_dets = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(gram)[1]
        return log_dets + (y.size - 2) * np.log(residual @ weighted[:, 2])

    fit = fit_reml(
        CovarianceModel(mask, design, Exponential(), times), design, response, np.zeros(5)
    )
    assert fit.deviance == pytest.approx(compute_deviance(fit.parameters), abs=1e-8)
    # The choice between structures turns on differences of 3 or more.
    assert fit.deviance < minimize(compute_deviance, fit.parameters, tol=0.01).fun + 0.5


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        ({}, (False, "none", False)),
        ({"entry_spread": 40}, (False, "none", False)),
        ({"slope_sd": 0.5}, (True, "none", False)),
        ({"slope_sd": 0.5, "entry_spread": 40}, (True, "none", True)),
        ({"process": "brownian", "entry_spread": 40}, (False, "brownian", True)),
        ({"process": "integrated_brownian"}, (False, "integrated_brownian", False)),
        ({"process": "exponential", "shape": (30, 40)}, (False, "exponential", False)),
        # Two times cannot tell a slope from the noise, and one row has nothing to choose.
        ({"slope_sd": 2, "shape": (150, 2)}, (False, "brownian", False)),
        ({"entry_spread": 40, "shape": (150, 1)}, (False, "none", False)),
    ],
)
def test_the_true_structure_is_chosen(truth, expected):
    assert get_choice(simulate(**truth)) == expected


def test_noise_at_irregular_times_is_rarely_taken_for_a_process():
    ids, choices = np.repeat(np.arange(100), 7), []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.normal(size=(700, 10))).add_prefix("m")
        table = table.assign(id=ids, t=rng.uniform(-3, 5, 700))
        table["y"] = -2 * np.tanh(2 * table["t"]) + rng.normal(size=100)[ids] + rng.normal(size=700)
        choices.append(get_choice(table)[1])
    assert "exponential" not in choices and choices.count("none") >= 8


def test_explicit_options_restrict_the_choice():
    table = simulate(slope_sd=0.5, entry_spread=40)
    assert get_choice(table, process="none") == (False, "none", False)
    assert not get_choice(table, origin=0)[2]
    assert get_choice(simulate(), random_slopes="t") == (True, "none", False)


def test_strong_markers_and_plates_are_not_mistaken_for_covariance():
    table = simulate()
    products = table.assign(y=table["y"] + table["m0"] * table["t"], m5=table["m0"] * table["t"])
    assert get_choice(products) == (False, "none", False) != get_choice(products.drop(columns="m5"))
    plates = table["id"] % 10 + 10 * (table["t"] > 2)
    table["y"] += 2 * np.random.default_rng(1).normal(size=20)[plates]
    table["plate"] = "P" + plates.astype(str)
    assert get_choice(table, random_groups="plate") == (False, "none", False) != get_choice(table)


def test_the_criteria_are_invariant_to_labels_order_and_units():
    table = simulate("brownian", 0.3, entry_spread=3, shape=(320, 3))
    changed = table.assign(id=-table["id"], t=7 * table["t"] + 1990, y=1e-4 * table["y"] + 5)
    first, second = (
        pd.DataFrame(preprocess(x).settings["covariance_selection"])
        for x in (table, changed.sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(first, second, atol=0.011)


@pytest.mark.parametrize(("periods", "expected"), [(0, 10), (2, 10), (7, 20), (14, 38)])
def test_the_spline_has_as_many_columns_as_the_trend_needs(periods, expected):
    table = simulate(shape=(20, 60))
    table["y"] += np.sin(2 * np.pi * periods * table["t"] / 60)
    assert preprocess(table, process="none").visits.term_sizes == [expected]


def test_a_subsample_has_distinct_rows_of_each_subject_in_order():
    table = simulate(shape=(60, 30))
    visits = preprocess(table[table["t"] <= table["id"] / 2], trend="linear", process="none").visits
    sample = Subsample.from_visits(visits)
    rows, subjects = sample.pad(sample.rows), sample.pad(visits.subjects[sample.rows])
    assert sample.mask.shape == (60, 12) and (np.diff(rows)[sample.mask[:, 1:]] > 0).all()
    assert (subjects == subjects[:, :1])[sample.mask].all()


def test_a_sweeps_description_changes_with_the_defaults_only():
    pinned = jaxsel.LMM(process="integrated_brownian", trend="linear").describe()
    assert not pinned.keys() & {"trend", "random_slopes", "random_groups"}
    assert jaxsel.LMM().describe() == pinned | {"process": "auto", "trend": "spline"}


def test_the_simulators_extra_terms_leave_the_rest_of_the_cohort_unchanged():
    shape = {
        "n_subjects": 12,
        "min_visits": 3,
        "max_visits": 4,
        "n_markers": 3,
        "effects": [30, 20],
    }
    plain = jaxsel.simulate_cohort(**shape)

    def get_change(**terms):
        table = jaxsel.simulate_cohort(**shape, **terms)
        pd.testing.assert_frame_equal(table[plain.columns].assign(y=0), plain.assign(y=0))
        return table.assign(y=table["y"] - plain["y"], elapsed=table["age"] - 6)

    curved, sloped = get_change(curvature=2), get_change(omega2_slope=1)
    np.testing.assert_allclose(curved["y"], 2 * np.sin(np.pi * curved["elapsed"] / 6), atol=1e-10)
    assert (sloped["y"] / sloped["elapsed"]).round(6).nunique() == 12
    grouped = get_change(n_sites=3, omega2_site=1, n_plates=2, omega2_plate=1)
    assert grouped["y"].round(6).nunique() == len(grouped.groupby(["site", "plate"])) == 6
    assert len(grouped.groupby(["id", "site"])) == 12
