"""The longitudinal model in sweeps: batching, devices, compilation and rebuilding."""

import dataclasses
import os
import subprocess
import sys
from contextlib import contextmanager

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import LMMAlgorithm
from jaxsel.lmm.simulate import ROLES, CohortRecipe, CohortSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.keys import derive_key
from jaxsel.sweeps.study_file import read_study
from jaxsel_kernels.lmm.simulate import rebase_times
from tests.support.cohorts import PAPER_MODEL, dense_covariance
from tests.support.studies import COHORT_TOML, get_reproducible_columns

FIT = {"replicate": 2, "where": {"rho": 0.5, "method": "weak"}}


@pytest.fixture(scope="module")
def study_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(COHORT_TOML)
    return path


@pytest.fixture(scope="module")
def result(study_file):
    return jaxsel.sweep(study_file, out=study_file.parent / "out")


@contextmanager
def record_compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_same_streams(other, result):
    """Rounding differs between compiled shapes; other random numbers would differ entirely."""
    pd.testing.assert_frame_equal(
        get_reproducible_columns(other), get_reproducible_columns(result), rtol=1e-3
    )
    np.testing.assert_allclose(
        other.draws(**FIT)["marker1"], result.draws(**FIT)["marker1"], rtol=1e-5
    )


def test_summary_has_a_row_for_each_scenario_and_method(result):
    summary = pd.read_csv(result.directory / "summary.csv")
    assert list(summary.columns[:7]) == [
        *("rho", "method", "replicates", "unconverged", "failed"),
        *("true_discoveries", "true_discoveries_mcse"),
    ]
    assert list(summary["method"]) == ["weak", "strong"] * 2
    assert set(summary["true_discoveries"]) == {2}
    assert result.converged and result.replicates()["min_ess"].min() >= 400


def test_a_replicate_is_rebuilt_alone_with_the_same_draws(study_file, result):
    fit, draws = jaxsel.rebuild(study_file, **FIT), result.draws(**FIT)
    assert list(draws) == fit.posterior.terms + fit.posterior.others
    np.testing.assert_allclose(fit.posterior.draws, list(draws.values()), rtol=1e-6)
    row = result.replicates().query("rho == 0.5 and method == 'weak' and replicate == 2").iloc[0]
    errors = fit.summary()["estimate"].iloc[2:] - [30, 20, 0]
    assert row["mean_squared_error"] == pytest.approx(np.mean(errors**2))
    assert row["selected"] == fit.selected


@pytest.mark.validation
def test_priors_and_scenarios_share_a_batch_and_keep_their_own_draws(
    tmp_path, emulate_accelerator, monkeypatch
):
    model = {"process": "none", "trend": "linear", "chains": 2, "draws": 60}
    study = jaxsel.Study(
        generator="cohort",
        parameters={"n_subjects": 12, "min_visits": 3, "max_visits": 4, "n_markers": 5},
        grid={"rho": [0.1, 0.5]},
        methods={prior: jaxsel.LMM(prior=prior, **model) for prior in ("ridge", "elastic_net")},
        metrics=["mean_squared_error"],
        replicates=2,
        keep_draws=True,
    )
    shapes, prepare_problems = [], LMMAlgorithm.prepare_problems

    def record_shape(algorithm, batch):
        sampler, problems = prepare_problems(algorithm, batch)
        shapes.append((len(batch.items), len(set(problems.data_indices))))
        return sampler, problems

    with pytest.warns(jaxsel.ConvergenceWarning):
        expected = jaxsel.sweep(study, out=tmp_path / "cpu")
        emulate_accelerator()
        monkeypatch.setattr(LMMAlgorithm, "prepare_problems", record_shape)
        actual = jaxsel.sweep(study, out=tmp_path / "batched", batch_size=5)
    # Four data sets, each under two priors, are padded to five.
    assert shapes == [(10, 4)]
    errors, expected_errors = (x.replicates()["mean_squared_error"] for x in (actual, expected))
    np.testing.assert_allclose(errors, expected_errors, rtol=1e-6)
    for method in study.methods:
        fit = {"replicate": 1, "where": {"rho": 0.5, "method": method}}
        draws, expected_draws = actual.draws(**fit), expected.draws(**fit)
        assert list(draws) == list(expected_draws)
        np.testing.assert_allclose(list(draws.values()), list(expected_draws.values()), rtol=1e-5)


@pytest.mark.validation
def test_four_devices_share_the_work_and_give_the_same_fits(study_file, result, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "jaxsel", "sweep", study_file, "--out", tmp_path / "out"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    other = jaxsel.load(tmp_path / "out")
    assert len({worker["device"] for worker in other.manifest["runs"][0]["workers"]}) == 4
    assert_same_streams(other, result)


def test_more_replicates_and_scenarios_compile_nothing(study_file, result, tmp_path):
    study = dataclasses.replace(read_study(study_file), grid={"rho": [0.2]}, keep_draws=False)
    with record_compilations() as seen:
        assert len(jaxsel.sweep(study, out=tmp_path, replicates=12).replicates()) == 24
        assert seen == []
        jax.jit(lambda x: x + 1)(0)
    assert len(seen) == 1


def test_unconverged_fits_stay_in_the_means_and_are_counted(study_file, result, tmp_path):
    method = jaxsel.LMM(prior="ridge", chains=2, draws=20, **PAPER_MODEL)
    study = dataclasses.replace(read_study(study_file), methods={"short": method})
    with pytest.warns(jaxsel.ConvergenceWarning, match="6 fit.s. did not converge"):
        summary = jaxsel.sweep(study, out=tmp_path).summary()
    assert list(summary["unconverged"]) == [3, 3] and summary["true_discoveries"].notna().all()


def generate_cohort(rng, rho):
    shape = {"n_subjects": 12, "min_visits": 3, "max_visits": 4, "n_markers": 3}
    table = jaxsel.simulate_cohort(seed=int(rng.integers(1000)), rho=rho, effects=[30], **shape)
    return jaxsel.Dataset(table, {"marker1": 30, "marker2": 0, "marker3": 0}, ROLES)


def test_the_model_runs_on_a_users_generator(result, tmp_path):
    methods = {"ridge": jaxsel.LMM(prior="ridge", chains=2, **PAPER_MODEL)}
    study = jaxsel.Study(
        generator=generate_cohort, parameters={"rho": 0.3}, methods=methods, replicates=2
    )
    summary = jaxsel.sweep(study, out=tmp_path).summary()
    assert summary[["failed", "true_positive_rate"]].values.tolist() == [[0, 1]]


@pytest.mark.parametrize("origin", [None, 0, "first_visit"])
def test_times_on_the_device_are_those_of_the_table(origin, x64):
    design = CohortSimulator(n_subjects=12, min_visits=3, max_visits=4, n_markers=3, effects=[1])
    key, options = derive_key(0), ModelOptions.resolve(origin=origin, **PAPER_MODEL)
    table = design.dataset(key, Backend.choose()).table
    expected = preprocess_table(table, options, **ROLES)[2].to_cohort(SamplerConfig(None))
    cohort = CompiledFunction(CohortRecipe.simulate, uses_all_cores=True)(
        Backend.choose(), design.build_recipe(key)
    )
    first = origin == "first_visit"
    times, covariates = rebase_times(cohort.layout, cohort.times, None if first else origin, first)
    np.testing.assert_allclose(times, expected.times, atol=1e-12)
    np.testing.assert_allclose(covariates, expected.covariates, atol=1e-12)


@pytest.mark.parametrize("level", ["visit", "subject"])
def test_simulated_cohorts_follow_the_model(level):
    shape = {"n_subjects": 1500, "min_visits": 2, "max_visits": 8, "n_markers": 6, "first_age": 0}
    table = jaxsel.simulate_cohort(rho=0.6, slope=-2, marker_level=level, **shape)
    markers = table.filter(like="marker").to_numpy()
    np.testing.assert_allclose(np.cov(markers.T), 0.6 + 0.4 * np.eye(6), atol=4 * np.sqrt(2 / 1500))
    table["error"] = table["y"] - 90 + 2 * table["age"] - markers @ [3, 2, 2, 1, 1, 0]
    white = []
    for _, rows in table.groupby("id"):
        covariance = dense_covariance(
            "integrated_brownian", np.zeros(len(rows)), rows["age"].values, 125, 6, 77
        )
        white.extend(np.linalg.solve(np.linalg.cholesky(covariance), rows["error"]))
    assert abs(np.mean(white)) < 4 / np.sqrt(len(white))
    assert abs(np.var(white) - 1) < 4 * np.sqrt(2 / len(white))
