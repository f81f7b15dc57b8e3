"""The step function of time that the markers share."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsel
from jaxsel.data.design import build_design
from jaxsel.data.roles import assign_roles
from jaxsel.screening.shared_curve import estimate_shared_curve
from jaxsel.screening.trend import append_spline, choose_spline

ROLES = {"response": "y", "subject": "id", "time": "t"}


def simulate_table(seed, compute_common, marker_count=40):
    """Irregular visits. Each marker has its own sign and unit, and a common part plus noise."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(30), 6)
    times = rng.uniform(0, 10, ids.size)
    values = compute_common(rng, ids, times)[:, None] + rng.normal(size=(ids.size, marker_count))
    values *= rng.choice([-1e3, -1, 1e-3, 1], marker_count)
    table = pd.DataFrame({"id": ids, "t": times, "y": rng.normal(size=ids.size) + ids % 3})
    return table.join(pd.DataFrame(values).add_prefix("m"))


def compute_steps(rng, ids, times):
    return 3.0 * (times > 2) - 2 * (times > 2.5) + 2 * (times > 7)


def estimate_curve(table):
    design = build_design(
        table, assign_roles(table, **ROLES, markers=None, covariates=()), keep_zero=True
    )
    design = append_spline(design, choose_spline(design, "spline"))
    return design, estimate_shared_curve(design, lambda indices: design.markers[:, indices])


@pytest.mark.parametrize("seed", range(3))
def test_curve_spans_the_steps_that_the_spline_misses(seed):
    design, curve = estimate_curve(simulate_table(seed, compute_steps))
    steps, spline = compute_steps(None, None, design.times), design.covariates
    without_curve, with_curve = (
        np.linalg.lstsq(np.column_stack([np.ones(len(x)), x]), steps)[1]
        for x in (spline, np.column_stack([spline, curve]))
    )
    assert with_curve < 0.02 * without_curve


def test_factor_of_the_subjects_or_rows_is_not_taken_for_a_curve():
    def compute_factor(rng, ids, times):
        return 3 * rng.normal(size=30)[ids] + rng.normal(size=ids.size) + times / 3

    tables = (simulate_table(seed, compute_factor) for seed in range(20))
    # A step passes with a probability of under 180 times that of χ² above 3 log(180).
    limit = stats.binom.isf(1e-3, 20, 180 * stats.chi2.sf(3 * np.log(180), 1))
    assert sum(estimate_curve(table)[1] is not None for table in tables) <= limit


@pytest.mark.validation
def test_markers_that_share_steps_keep_the_size_in_every_study():
    for seed in range(10):
        result = jaxsel.screen(simulate_table(seed, compute_steps, 2000), **ROLES)
        assert "step function of time" in result.describe_method()
        assert 0.03 <= (result.summary()["p_value"] < 0.05).mean() <= 0.07
