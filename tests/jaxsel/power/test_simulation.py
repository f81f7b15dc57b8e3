"""Simulated studies, and the sample size, without fitting anything."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import PoissonRegressor

import jaxsel
from jaxsel.power.differential_pilot import DifferentialPilot
from jaxsel.power.lmm_pilot import LMMPilot
from jaxsel.power.marker_model import MarkerModel
from jaxsel.power.schedule import Schedule

SAMPLES = Path(__file__).parents[2] / "samples"
DIFFERENTIAL_PILOT = SAMPLES / "differential-format-5.nc"


def test_a_study_keeps_the_allocation_and_gets_its_visits_and_dropout():
    subjects, times = np.repeat(np.arange(9), 3), np.tile([4.0, 0, 1], 9) + np.repeat(range(9), 3)
    is_treated, rng = subjects % 3 == 0, np.random.default_rng(0)
    schedule = Schedule(subjects, times, [is_treated])
    rows = schedule.draw_rows(rng, 6, 5, 0)
    assert rows.take(is_treated).mean() == pytest.approx(1 / 3)
    np.testing.assert_allclose(rows.interpolate(times) - rows.take(subjects), np.tile(range(5), 6))
    counts = np.bincount(schedule.draw_rows(rng, 9000, None, 0.3).subjects)
    assert counts.size == 9000 and abs((counts < 3).mean() - 0.3) < 4 * (0.21 / 9000) ** 0.5


def test_a_differential_study_has_the_effects_and_the_pilots_variances():
    fit = jaxsel.load(DIFFERENTIAL_PILOT)
    pilot = DifferentialPilot(fit, {"m5": 2.0}, None, "group[B]", None)
    table = pilot(np.random.default_rng(0), 14_000).table.query("time == 2 and `random plate` >= 0")
    components = fit.variance_components().loc["m5"]
    variance = components[["id", "plate", "Residual"]].sum()
    variance += 4 * (components["time | id"] + components["cov(id, time | id)"])
    groups = table.groupby("group", observed=True)["m5"]
    assert (np.abs(groups.mean() - [0, 2, 0]) < 4 * groups.sem()).all()
    assert groups.var().mean() == pytest.approx(variance, rel=4 * (2 / len(table)) ** 0.5)


def test_drawn_markers_keep_real_correlations_and_not_those_by_chance():
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(40), 2)
    values = rng.normal(size=(40, 200))
    values[:, :50] += rng.normal(size=(40, 1))
    model = MarkerModel(values[subjects], np.ones((80, 1)), subjects)
    new_subjects = np.repeat(np.arange(2000), 2)
    drawn = model.draw(rng, np.ones((4000, 1)), new_subjects)
    np.testing.assert_array_equal(drawn[::2], drawn[1::2])
    np.testing.assert_allclose(drawn.std(axis=0), values.std(axis=0, ddof=1), rtol=0.07)
    new, old = (np.corrcoef(x.T) - np.eye(200) for x in (drawn, values))
    assert new[:50, :50].mean() == pytest.approx(old[:50, :50].mean(), abs=0.1)
    assert new[50:, 50:].std() < old[50:, 50:].std() / 3


def test_two_markers_keep_a_strong_correlation():
    rng, subjects = np.random.default_rng(0), np.arange(40)
    values = rng.normal(size=(40, 1)) + 0.3 * rng.normal(size=(40, 2))
    model = MarkerModel(values, np.ones((40, 1)), subjects)
    drawn = model.draw(rng, np.ones((4000, 1)), np.arange(4000))
    assert np.corrcoef(drawn.T)[0, 1] == pytest.approx(np.corrcoef(values.T)[0, 1], abs=0.02)


def test_a_study_has_the_pilots_process():
    fit = jaxsel.load(SAMPLES / "lmm-format-1.nc")
    pilot, rng = (
        LMMPilot(fit, {fit.schema.marker_names[0]: 0}, None, None),
        np.random.default_rng(0),
    )
    rows = pilot.schedule.draw_rows(rng, 4000, None, 0)
    response = pilot.simulate(rng, rows).table[fit.schema.response] - rows.take(pilot.baseline)
    medians = {x: np.median(fit.posterior.get_other_draws(x)) for x in fit.posterior.others}
    times = rows.take(fit.visits.process_times)
    expected = medians["sigma2"] * pilot.process.covariance(
        times, times, pilot.components.parameters
    )
    expected += sum(x for name, x in medians.items() if name.startswith(("omega2", "tau2")))
    ratios = (response**2 / expected).groupby(rows.subjects).mean()
    assert abs(ratios.mean() - 1) < 4 * ratios.sem()


def test_a_count_study_has_the_effect_and_the_pilots_dispersion():
    pilot = LMMPilot(jaxsel.load(SAMPLES / "glmm-format-5.nc"), {"m0": 0.4}, None, None)
    table = pilot(np.random.default_rng(0), 40_000).table.query("t == 0")
    exposures, markers = np.exp(table["pilot offset"]), table[["m0", "m1"]]
    model = PoissonRegressor(alpha=0).fit(markers, table["y"] / exposures, exposures)
    np.testing.assert_allclose(model.coef_, [0.4, 0], atol=0.04)
    # The second factorial moment is that of the subject's effect times that of the gamma.
    ratios = table["y"] * (table["y"] - 1) / (exposures * model.predict(markers)) ** 2
    expected = np.exp(pilot.components.intercept) * (1 + pilot.dispersion)
    assert pilot.dispersion > 0 and abs(ratios.mean() - expected) < 4 * ratios.sem()


def create_result(sizes, error=0.01):
    powers = stats.norm.cdf(0.25 * np.sqrt(sizes) - 1.96)
    columns = {"n_subjects": sizes, "power": powers, "power_mcse": error, "replicates": 1000}
    table = pd.DataFrame(columns).assign(failed=0, unconverged=0)
    return jaxsel.PowerResult(table, {"m": 0.25}, 1, 20, "coefficient", "a z test", True)


def test_the_sample_size_is_that_of_the_normal_formula():
    expected = int(np.ceil(((1.96 + stats.norm.ppf(0.8)) / 0.25) ** 2))
    size = create_result([200, 40, 90]).solve_sample_size(0.8)
    assert size == expected and size.lower < size < size.upper and not size.is_extrapolated
    assert create_result([200, 40, 90], 0.03).solve_sample_size(0.8).upper > size.upper
    assert create_result([40, 90]).solve_sample_size(0.8).is_extrapolated
    assert f"requires {expected} subjects" in create_result([90, 200]).describe_protocol()
    with pytest.raises(jaxsel.InputError, match="on both sides"):
        create_result([10, 20]).solve_sample_size(0.8)


def test_the_plotted_curve_reaches_the_target_at_the_sample_size():
    result = create_result([240, 60])
    sizes, powers = result.plot().axes[0].lines[0].get_data()
    assert np.ceil(np.interp(0.8, powers, sizes)) == result.solve_sample_size(0.8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effects": {"m55": 1}}, "not a marker of the pilot. Did you mean 'm5'"),
        ({"effects": {"m5": "big"}}, "must be a number"),
        ({"effects": {}}, "must map markers"),
        ({"n_subjects": [40, 2]}, "n_subjects must be a whole number of at least 4"),
        ({"n_subjects": []}, "must be a list"),
        ({"dropout": 30}, "between 0 and 1"),
        ({"coefficient": "age"}, "Unknown coefficient 'age'"),
        ({"pilot_fit": SAMPLES / "screen-format-4.nc"}, "is a ScreenResult"),
    ],
)
def test_bad_input_is_refused(options, message):
    defaults = {"pilot_fit": DIFFERENTIAL_PILOT, "effects": {"m5": 1}, "n_subjects": 40}
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.estimate_power(**defaults | options)
