import numpy as np
import pytest

import jaxsel
from tests.support.discrete_outcomes import ROLES, read_outcome
from tests.support.planted_markers import add_markers

pytestmark = pytest.mark.validation


def test_cv_error_is_not_below_the_baseline_on_2000_null_markers():
    ratios, counts = [], []
    for seed in range(20):
        table = jaxsel.simulate_repeated(n_markers=2000, n_effects=0, seed=seed)
        fit = jaxsel.fit_pgs(table, response="y", subject="id", time="visit")
        ratios.append(fit.cv_error / fit.baseline_error)
        counts.append(len(fit.selected))
    print(f"error ratio {np.mean(ratios):.4f} (minimum {min(ratios):.4f}); selected {counts}")
    assert np.mean(ratios) > 1 - 2 * np.std(ratios) / 20**0.5
    assert np.mean(counts) < 1


@pytest.mark.parametrize(
    ("name", "family", "replicate_count"),
    [("seizure", "negative_binomial", 12), ("respiratory", "binomial", 8), ("ohio", "binomial", 2)],
)
def test_real_events_and_counts_give_few_false_selections(name, family, replicate_count):
    outcome, covariates = read_outcome(name)
    options = ROLES | {"covariates": covariates, "markers": "m*", "family": family}
    tables = (add_markers(outcome, np.random.default_rng(seed)) for seed in range(replicate_count))
    counts = [len(jaxsel.fit_pgs(table, **options).selected) for table in tables]
    print(f"{name}: selected {counts}")
    assert np.mean(counts) <= 0.25
