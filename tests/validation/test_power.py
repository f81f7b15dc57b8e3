"""Estimated power against the noncentral t and against lme4, and the command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit
from typer.testing import CliRunner

import jaxsel
from jaxsel.cli import app

pytestmark = pytest.mark.validation

SAMPLES = Path(__file__).parents[1] / "samples"
# From `python scripts/bench_power.py lme4`, with lmerTest 3.1-3.
LME4_POWER, LME4_REPLICATES = 0.5175, 400


def compute_t_power(noncentrality, df):
    limit = stats.t.ppf(0.975, df)
    return stats.nct.sf(limit, df, noncentrality) + stats.nct.sf(limit, df, -noncentrality)


def assert_power(result, expected):
    summary = result.summary()
    assert (np.abs(summary["power"] - expected) < 4 * summary["power_mcse"]).all(), summary


def simulate_trial(**parameters):
    return jaxsel.simulate_expression(n_subjects=20, n_effects=0, **{"n_markers": 1} | parameters)


@pytest.fixture(scope="module")
def lmm_pilot():
    table = simulate_trial().assign(m=lambda x: (x["arm"] == "treated") * 2.0)
    options = {"process": "none", "trend": "linear", "prior": "ridge"}
    return jaxsel.fit_lmm(table, response="marker1", subject="id", time="time", **options)


def test_a_differential_pilot_agrees_with_the_noncentral_t():
    pilot = jaxsel.fit_differential(
        simulate_trial(), terms="arm * time", subject="id", auto_slopes=False
    )
    result = jaxsel.estimate_power(
        pilot, {"marker1": 1}, [10, 60], replicates=2000, n_visits=[3, 6]
    )
    sizes, visits = result.summary()[["n_subjects", "n_visits"]].to_numpy().T
    spread = np.array([np.linspace(0, 1, count).var() * count for count in visits])
    errors = np.sqrt(pilot.variance_components()["Residual"].item() * 4 / sizes / spread)
    assert_power(result, compute_t_power(1 / errors, sizes * (visits - 1) - 2))
    assert_power(jaxsel.estimate_power(pilot, {"marker1": 0}, 10, replicates=2000), 0.05)


@pytest.mark.parametrize(
    ("method", "replicates"), [(None, 2000), (jaxsel.Screen(method="gee", trend="linear"), 100)]
)
def test_an_lmm_pilot_agrees_with_the_noncentral_t(lmm_pilot, method, replicates):
    sizes = np.array([90, 40])
    result = jaxsel.estimate_power(lmm_pilot, {"m": 0.3}, sizes, method, replicates)
    subject, noise = (np.median(lmm_pilot.posterior.get_other_draws(x)) for x in ("omega2", "tau2"))
    assert_power(result, compute_t_power(0.3 * np.sqrt(sizes / (subject + noise / 4)), sizes - 2))


def test_slopes_and_dropout_agree_with_lme4():
    pilot = jaxsel.fit_differential(
        simulate_trial(slope_sd=2),
        terms="arm * time",
        subject="id",
        random_slopes="time",
        moderate=False,
    )
    result = jaxsel.estimate_power(pilot, {"marker1": 2}, 24, replicates=1000, dropout=0.3)
    row = result.summary().iloc[0]
    error = np.sqrt(row["power_mcse"] ** 2 + LME4_POWER * (1 - LME4_POWER) / LME4_REPLICATES)
    assert abs(row["power"] - LME4_POWER) < 3 * error


def test_the_command_controls_the_fdr_of_many_markers_and_resumes(tmp_path):
    pilot = jaxsel.fit_differential(simulate_trial(n_markers=100), terms="arm * time", subject="id")
    pilot.save(tmp_path / "pilot.nc")
    effects = ",".join(f"marker{index}=2" for index in range(1, 21))
    line = f"power {tmp_path}/pilot.nc --effects {effects} --out {tmp_path}/out --replicates 40"
    tables = []
    for sizes in ("20", "20,40"):
        process = CliRunner().invoke(
            app, [*line.split(), "--n-subjects", sizes], catch_exceptions=False
        )
        assert process.exit_code == 0, process.output
        tables.append(pd.read_csv(tmp_path / "out/power.csv"))
    pd.testing.assert_frame_equal(tables[0], tables[1][:1])
    assert tables[1]["power"].is_monotonic_increasing and "requires" in process.output
    assert (tables[1]["fdr"] < 0.05 + 3 * tables[1]["fdr_mcse"]).all()
    with pytest.raises(jaxsel.InputError, match="holds a different study"):
        jaxsel.estimate_power(pilot, {"marker1": 3}, 20, replicates=40, out=tmp_path / "out/sweep")


@pytest.mark.parametrize("name", ["lmm-format-1", "lmm-format-4"])
def test_a_saved_model_with_a_process_groups_or_products_is_simulated(name):
    pilot = jaxsel.load(SAMPLES / f"{name}.nc")
    marker = pilot.schema.marker_names[0]
    effect = (
        20
        * pilot.visits.response.std()
        * (pilot.visits.markers.compute_standard_deviations(pilot.visits.subjects)[0]) ** -1
    )
    summary = jaxsel.estimate_power(pilot, {marker: effect}, 40, replicates=4).summary()
    assert summary["power"].item() == 1 and not summary["failed"].any()


def test_a_binary_pilot_agrees_with_the_comparison_of_two_proportions():
    table = pd.DataFrame({"id": range(200), "m": [0, 1] * 100, "y": np.arange(200) % 10 < 4})
    pilot = jaxsel.fit_lmm(table, response="y", subject="id", family="binomial", prior="ridge")
    result = jaxsel.estimate_power(pilot, {"m": 0.6}, 200, replicates=150)
    rates = expit(logit(0.4) + np.array([-0.3, 0.3]))
    z = np.ptp(rates) / np.sqrt((rates * (1 - rates)).sum() / 100)
    assert_power(result, stats.norm.cdf(z - 1.96))
