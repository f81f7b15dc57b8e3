"""A fit whose prior or bound determines a parameter is never reported as converged."""

import dataclasses
import math
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm import comparison
from jaxsel.lmm.identification import find_estimation_problems
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from tests.support.cohorts import FIT_OPTIONS, PAPER_MODEL, ROLES

SUBJECT_COUNT = 12
DRAWS = {"omega2": 1.0, "omega2_set": 1.0, "sigma2": 1.0, "tau2": 1.0, "range": 2.0}


def create_table(times):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(SUBJECT_COUNT), len(times))
    table = pd.DataFrame(rng.normal(size=(ids.size, 3)), columns=["y", "m1", "m2"])
    if len(times) == 1:
        times = rng.uniform(size=SUBJECT_COUNT)
    return table.assign(id=ids, t=np.resize(times, ids.size))


def find_problems(table, draws=(), covariates=(), matched=None, **model):
    """Check a table against constant draws, so that no sampler is compiled."""
    options = ModelOptions.resolve(**PAPER_MODEL | model)
    roles = ROLES | {"markers": "m*", "covariates": covariates, "matched": matched}
    schema, _, visits, *_ = preprocess_table(table, options, **roles)
    values = DRAWS | dict(draws)
    posterior = SimpleNamespace(
        others=list(values), get_other_draws=lambda name: np.array(values[name])
    )
    options = options.for_schema(schema)
    return " ".join(find_estimation_problems(posterior, visits, options, schema.marker_names))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("times", "model", "expected"),
    [
        ([0], {"process": "none"}, "'omega2', 'tau2' cannot be identified.*one row"),
        ([0], {}, "'omega2', 'tau2' cannot be identified.*one row"),
        ([0], {"process": "none", "random_intercept": False}, ""),
        ([0], {"random_intercept": False}, ""),
        # Two common times give three moments, or two if the process is stationary.
        ([0, 1], {}, ""),
        ([0, 1], {"process": "brownian"}, ""),
        ([0, 1], {"process": "exponential", "random_intercept": False}, "too few distinct times"),
        ([0, 1, 2], {"process": "exponential", "random_intercept": False}, ""),
        ([0, 1, 2], {"process": "exponential"}, "'range', 'tau2' cannot.*too few distinct times"),
        ([0, 1, 3], {"process": "exponential"}, ""),
        ([0, 1, 2, 3], {"process": "exponential"}, ""),
        (np.arange(100), {"process": "exponential"}, ""),
        ([1990, 1991, 1992], {"origin": 0}, ""),
    ],
)
def test_variances_are_identified_if_the_visits_give_enough_moments(times, model, expected, unit):
    table = create_table(times)
    problems = find_problems(table.assign(t=unit * table["t"]), {"range": 2 * unit}, **model)
    assert re.search(expected or "^$", problems), problems


def test_a_covariate_that_absorbs_the_matched_sets_leaves_their_variance_unidentified():
    table = create_table([0, 1, 2])
    table = table.assign(pair=table["id"] // 2, site="s" + (table["id"] // 2).astype(str))
    assert find_problems(table, matched="pair") == ""
    problems = find_problems(table, matched="pair", covariates=["site"])
    assert problems.startswith("'omega2_set' cannot be identified")


def test_covariates_that_absorb_the_subjects_leave_omega2_unidentified():
    table = create_table([0, 1, 2])
    problems = find_problems(table.assign(site="s" + table["id"].astype(str)), covariates=["site"])
    assert problems.startswith("'omega2' cannot be identified")


def test_a_marker_that_copies_a_covariate_is_named():
    table = create_table([0, 1, 2])
    table = table.assign(dose=table["id"] ** 2, noise=table["m1"], m_months=12 * table["t"] + 5)
    table = table.assign(m_dose=1 - table["dose"], m_sum=table["t"] + table["noise"])
    table = table.assign(m1=table["m1"] + 1e-3 * table["m2"], m_level=table["id"])
    problems = find_problems(table, covariates=["dose", "noise"])
    assert problems.startswith("Marker(s) 'm_months', 'm_dose', 'm_sum' are linear functions")


@pytest.mark.parametrize(
    ("draws", "model", "expected"),
    [
        ({"tau2": 1e-20}, {}, "'tau2' is at its bound of 0"),
        ({"omega2": np.linspace(0, 100, 100)}, {"variance_prior": "uniform"}, "omega2 / tau2 is"),
        ({"sigma2": 99.0}, {"variance_prior": "uniform"}, "sigma2 / tau2 is"),
        ({"omega2": np.linspace(0, 90, 100)}, {"variance_prior": "uniform"}, ""),
        ({"omega2": 99.0}, {}, ""),
        ({"range": 100.0}, {"process": "exponential"}, "'range' is far longer"),
        ({"range": 0.3}, {"process": "exponential"}, "'range' is far shorter"),
        ({"range": np.geomspace(0.1, 100, 100)}, {"process": "exponential"}, ""),
    ],
)
def test_a_posterior_at_a_bound_is_named(draws, model, expected):
    problems = find_problems(create_table([0, 1, 2, 3]), draws, **model)
    assert problems.startswith(expected) and bool(problems) == bool(expected)


def test_an_unidentified_fit_is_not_converged_even_after_loading(cohort, tmp_path):
    # Each marker keeps its kind, so that the sampler's compilation is shared.
    table = cohort.assign(level_b=2.0 * (cohort["sex"] == "male"))
    with pytest.warns(jaxsel.ConvergenceWarning, match="'level_b' are linear functions"):
        fit = jaxsel.fit_lmm(table, **FIT_OPTIONS, draws=50)
    fit.save(tmp_path / "fit.nc")
    assert "NOT CONVERGED. Marker(s) 'level_b'" in jaxsel.load(tmp_path / "fit.nc").notes()[-1]


def test_passing_r_hat_is_not_enough(fit):
    settings = fit.settings | {"variance_prior": "uniform"}
    draws = fit.posterior.draws.copy()
    index = len(fit.posterior.terms) + fit.posterior.others.index("omega2")
    draws[index] = 99 * fit.posterior.get_other_draws("tau2")
    posterior = dataclasses.replace(fit.posterior, draws=draws)
    bounded = dataclasses.replace(fit, settings=settings, posterior=posterior)
    assert fit.converged and bounded.posterior.converged and not bounded.converged


def test_a_response_that_is_constant_within_subjects_is_refused(cohort):
    table = cohort.assign(y=cohort.groupby("id")["y"].transform("mean"))
    with pytest.raises(jaxsel.InputError, match="varies within subjects"):
        jaxsel.fit_lmm(table, **FIT_OPTIONS)


@pytest.mark.parametrize(("draw_count", "expected"), [(100, 0.5), (1000, 2 / 3), (10_000, 0.7)])
def test_the_pareto_k_threshold_depends_on_the_number_of_draws(draw_count, expected):
    assert math.isclose(comparison.compute_max_pareto_k(draw_count), expected)


@pytest.mark.parametrize(("draw_count", "pareto_k"), [(100, 0.55), (1000, 0.68)])
def test_compare_is_unreliable_above_the_pareto_k_threshold(fit, monkeypatch, draw_count, pareto_k):
    zeros = np.zeros(fit.n_subjects)
    densities = np.zeros((4, draw_count // 4, fit.n_subjects))
    monkeypatch.setattr(
        jaxsel.LMMFit, "compute_log_densities", lambda *arguments, **options: densities
    )
    monkeypatch.setattr(comparison, "_compute_psis_loo", lambda values: (zeros, zeros + pareto_k))
    with pytest.warns(jaxsel.ConvergenceWarning, match="unreliable"):
        assert not jaxsel.compare({"a": fit}, folds=None)["reliable"].any()
