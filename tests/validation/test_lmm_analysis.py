"""Model choice, prediction and decline risks on simulated cohorts, and the yeast sensitivity."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from tests.support.cohorts import PAPER_MODEL, dense_kernel, shared_file

pytestmark = pytest.mark.validation

ROLES = {
    "response": "y",
    "subject": "id",
    "time": "t",
    "prior": "ridge",
    "origin": 0,
    "trend": "linear",
}
SCALES = {"integrated_brownian": 0.3, "brownian": 1.0, "exponential": 3.0}
STEP = 1e-3


def simulate(process, seed, n_subjects=80, n_visits=12):
    """Return visits, and each one's true rate of change if the process has one."""
    rng, parts = np.random.default_rng(seed), []
    for subject in range(n_subjects):
        times, markers = np.sort(rng.uniform(0, 8, n_visits)), rng.normal(size=3)
        both = np.append(times, times + STEP)
        values, vectors = np.linalg.eigh(SCALES[process] * dense_kernel(process, both, both, 1.0))
        path = vectors @ (np.sqrt(np.maximum(values, 0)) * rng.normal(size=both.size))
        path += markers[0] + (0.4 * markers[1] - 1) * both + 2 * rng.normal()
        visits = {"id": subject, "t": times, "y": path[:n_visits] + rng.normal(size=n_visits)}
        visits["rate"] = (path[n_visits:] - path[:n_visits]) / STEP
        parts.append(pd.DataFrame(visits | dict(zip("abc", markers, strict=True))))
    table = pd.concat(parts, ignore_index=True)
    return table, table.pop("rate")


@pytest.mark.parametrize("process", SCALES)
def test_compare_picks_the_generating_process(process):
    table, _ = simulate(process, 0)
    fits = {x: jaxsel.fit_lmm(table, **ROLES, process=x, time_interactions=True) for x in SCALES}
    print(comparison := jaxsel.compare(fits))
    assert comparison.index[0] == comparison["waic"].idxmin() == process


def test_intervals_cover_and_risks_are_calibrated():
    covered, risks = {"later visits": [], "new subjects": [], "new, with history": []}, []
    for seed in range(12):
        table, rates = simulate("integrated_brownian", seed, n_subjects=160)
        early, known = table.groupby("id").cumcount() < 8, table["id"] < 80
        fit = jaxsel.fit_lmm(
            table[early & known], **ROLES | PAPER_MODEL, time_interactions=True, seed=seed
        )
        history = table[early & ~known]
        cases = [(known, None), (~known, None), (~known, history)]
        for coverages, (subjects, past) in zip(covered.values(), cases, strict=True):
            rows = table[subjects & ~early]
            actual = fit.predict(rows, history=past)
            coverages.append(rows["y"].between(actual["lower"], actual["upper"]).mean())
        # One visit a subject, as often within their history as after it.
        rows = table.groupby("id").sample(random_state=seed)
        actual = fit.rates(rows, threshold=-1.5, history=history)
        risks.append(actual.assign(rapid=rates[rows.index] < -1.5))
    for name, coverages in covered.items():
        print(f"{name}: {np.mean(coverages):.3f} ± {stats.sem(coverages):.3f}")
        assert 0.93 < np.mean(coverages) < 0.97

    risks = pd.concat(risks)
    groups = risks.groupby(
        pd.cut(risks["probability"], [-1, 0.05, 0.25, 0.5, 0.75, 0.95, 1]), observed=True
    )
    print(table := groups[["probability", "rapid"]].mean().assign(n=groups.size()))
    errors = np.sqrt(table["probability"] * (1 - table["probability"]) / table["n"])
    assert ((table["rapid"] - table["probability"]).abs() < 4 * errors).all()


def test_yeast_sensitivity_is_near_the_papers():
    roles = {"response": "y", "subject": "id", "time": "time", "origin": 0}
    fit = jaxsel.fit_lmm(
        shared_file("data/yeast_g1.csv"),
        **roles,
        **PAPER_MODEL,
        prior="elastic_net",
        variance_prior="uniform",
    )
    print(summary := jaxsel.sensitivity(fit, delta=[1, 2, 4, 8]).summary())
    np.testing.assert_allclose(summary["lambda1"], [5.4, 3.9, 2.89, 2.1], rtol=0.05)
