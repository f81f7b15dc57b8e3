"""``fit_lmm`` as users call it."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.lmm import fit as fit_module
from jaxsel.lmm.markers import MarkerCounts
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.sampler_selection import SamplerConfig, select_sampler_configs
from jaxsel.lmm.sampling import LMMAlgorithm
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime import checkpoint
from jaxsel.runtime.progress import ProgressCallback
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler
from tests.support.cohorts import FIT_OPTIONS, PAPER_MODEL, ROLES, mixed_cohort, shared_file
from tests.support.nuts import assert_same_distribution

SIMULATED = {"response": "y", "subject": "id", "time": "age"}


def test_default_fit_converges_and_selects_the_strong_marker(fit):
    assert fit.converged
    assert "level_a" in fit.selected
    assert "noise" not in fit.selected
    assert fit.posterior.diagnostics.r_hat.max() <= 1.01
    assert min(fit.posterior.diagnostics.ess.min(), fit.posterior.diagnostics.ess_tail.min()) >= 400


def test_draws_are_invariant_to_row_order(cohort, fit):
    shuffled = jaxsel.fit_lmm(cohort.sample(frac=1, random_state=0), **FIT_OPTIONS)
    np.testing.assert_array_equal(shuffled.posterior.draws, fit.posterior.draws)


@pytest.mark.parametrize(
    "process", ["integrated_brownian", pytest.param("exponential", marks=pytest.mark.validation)]
)
def test_posterior_is_invariant_to_labels_origin_and_units(cohort, process):
    days, milli, unit = 365.0, 1e-6, 1e7
    changed = cohort.assign(
        id=1000 - pd.factorize(cohort["id"])[0],
        t=days * (cohort["t"] + 2020),
        y=milli * cohort["y"],
        twin=unit * cohort["twin"],
        level_a=cohort["level_a"] / unit,
    )
    options = FIT_OPTIONS | {"process": process, "draws": 4000}
    first = jaxsel.fit_lmm(cohort, **options).posterior
    second = jaxsel.fit_lmm(changed, **options, seed=1).posterior
    factors = dict.fromkeys(first.terms, milli) | {
        "t": milli / days,
        "twin": milli / unit,
        "level_a": milli * unit,
        "omega2": milli**2,
        "tau2": milli**2,
        "sigma2": milli**2 / (days**3 if process == "integrated_brownian" else 1),
        "range": days,
        "global_scale": 1,
    }
    for name, a, b in zip(first.terms + first.others, first.draws, second.draws, strict=True):
        assert_same_distribution(name, a, b / factors[name])


def test_first_visit_origin_ignores_when_each_subject_joined(cohort):
    options = fit_module.ModelOptions.resolve(origin="first_visit")
    visits = fit_module.preprocess_table(cohort, options, **ROLES).visits
    ordered = cohort.sort_values(["id", "t"])
    elapsed_times = ordered["t"] - ordered.groupby("id")["t"].transform("min")
    np.testing.assert_allclose(visits.process_times, elapsed_times)
    np.testing.assert_allclose(visits.covariates[:, 0], ordered["t"])


def test_warns_when_sampling_ends_before_convergence(cohort):
    for options in ({"draws": 30}, {"max_iterations": 100}):
        with pytest.warns(jaxsel.ConvergenceWarning, match="R-hat.*max_iterations"):
            fit = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, **options)
        assert not fit.converged
        assert "NOT CONVERGED" in repr(fit)
        assert fit.posterior.draws.shape[1:] == (4, *options.values())


def test_no_global_setting_changes(cohort, capsys):
    before = dict(jax.config.values)
    jaxsel.fit_lmm(cohort, **FIT_OPTIONS, progress=True)
    assert dict(jax.config.values) == before
    assert jax.numpy.ones(1).dtype == "float32"
    assert "it/s" in capsys.readouterr().err


@pytest.mark.validation
def test_float32_agrees_with_float64(cohort, fit):
    single = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, dtype="float32", draws=4000).posterior
    assert single.draws.dtype == "float32"
    for name, a, b in zip(
        single.terms + single.others, single.draws, fit.posterior.draws, strict=True
    ):
        assert_same_distribution(name, a, b)


@pytest.mark.validation
def test_one_subject_with_2000_visits_among_short_ones():
    table = mixed_cohort(counts=(3, 3, 1, 2000, *[4] * 30))
    fit = jaxsel.fit_lmm(table, **ROLES, trend="linear", process="brownian", prior="ridge")
    assert fit.converged
    for name, truth in {"hsa-miR-21-5p": 0.45, "level_a": 2.0, "noise": 0.0}.items():
        row = fit.summary().loc[name]
        assert abs(row["estimate"] - truth) < 4 * row["std_error"]
    noise = fit.variance_components().loc["tau2"]
    assert abs(noise["estimate"] - 0.3) < 4 * noise["std_error"] < 0.06


@pytest.mark.validation
@pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")
def test_the_fixed_gram_sampler_falls_back_and_a_checkpoint_resumes(monkeypatch, tmp_path):
    table = jaxsel.simulate_cohort(n_subjects=30, min_visits=4, max_visits=4, n_markers=100, tau2=1)
    sampler_configs = [SamplerConfig(FixedGramSampler()), SamplerConfig(CholeskySampler())]
    monkeypatch.setattr(LongitudinalData, "select_sampler_configs", lambda visits: sampler_configs)
    with pytest.warns(jaxsel.ConvergenceWarning):
        fit = jaxsel.fit_lmm(table, **SIMULATED, **PAPER_MODEL, prior="ridge", draws=20)
    assert fit.settings["route"] == "direct"

    attempts, iterations, run_chunks = [], [], LMMAlgorithm.run_chunks

    def record_attempt(algorithm, batch):
        attempts.append(algorithm.sampler_configs[0].coefficient_sampler.name)
        return run_chunks(algorithm, batch)

    def interrupt_second_window(callback, run, planned_iterations):
        iterations.append(run.iteration)
        if run.window == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(LMMAlgorithm, "run_chunks", record_attempt)
    monkeypatch.setattr(ProgressCallback, "on_chunk", interrupt_second_window)
    options = (
        SIMULATED
        | PAPER_MODEL
        | {"prior": "ridge", "draws": 20, "checkpoint": tmp_path / "chains.npz"}
    )
    for _ in sampler_configs:
        with pytest.raises(KeyboardInterrupt):
            jaxsel.fit_lmm(table, **options)
    resumed = jaxsel.fit_lmm(table, **options)
    assert attempts == ["frozen", "frozen", "direct", "direct"]
    assert iterations == [20, 50, 100, 20, 50, 100, 120]
    assert resumed.settings == fit.settings
    np.testing.assert_array_equal(resumed.posterior.draws, fit.posterior.draws)


@pytest.mark.parametrize(
    ("rows", "subjects", "markers", "expected"),
    [
        (5200, 88, (0, 0, 500), [("frozen", 0, False), ("direct", 0, False)]),
        (600, 10, (0, 0, 50), [("direct", 0, False)]),
        (5200, 88, (0, 0, 3), [("direct", 0, False)]),
        (1132, 283, (96, 0, 0), [("direct", 1, False)]),
        (6718, 88, (5011, 0, 0), [("collapsed", 1, False)]),
        (6718, 88, (5011, 0, 10), [("collapsed", 1, False)]),
        (6718, 88, (5011, 5011, 0), [("collapsed", 2, False)]),
        (240, 60, (0, 0, 2000), [("collapsed", 0, True)]),
    ],
)
def test_sampler_configs_depend_on_the_data_shape(rows, subjects, markers, expected):
    sampler_configs = select_sampler_configs(rows, subjects, 2, MarkerCounts(*markers))
    assert [
        (sampler_config.coefficient_sampler.name, sampler_config.rank, sampler_config.row_space)
        for sampler_config in sampler_configs
    ] == expected


@pytest.mark.parametrize(("set_size", "coefficient_sampler"), [(2, "frozen"), (20, "direct")])
def test_few_matched_sets_exclude_the_fixed_gram_sampler(set_size, coefficient_sampler):
    table = jaxsel.simulate_cohort(n_subjects=60, max_visits=20, n_markers=50)
    table["set"] = pd.factorize(table["id"])[0] // set_size
    visits = preprocess_table(table, ModelOptions.resolve(), **SIMULATED, matched="set")[2]
    assert visits.select_sampler_configs()[0].coefficient_sampler.name == coefficient_sampler


@pytest.mark.validation
def test_the_papers_priors_warn_when_markers_outnumber_subjects():
    table = jaxsel.simulate_cohort(
        n_subjects=20, max_visits=20, n_markers=300, marker_level="subject"
    )
    with pytest.warns(jaxsel.ShrinkageWarning, match="300 markers and 20 subjects.*horseshoe"):
        assert jaxsel.fit_lmm(table, **SIMULATED, **PAPER_MODEL, prior="lasso").converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "elasticnet"}, "Did you mean 'elastic_net'"),
        ({"process": "ibm"}, "Choose from 'integrated_brownian'"),
        ({"variance_prior": "flat"}, "variance_prior"),
        ({"r": 2}, "horseshoe prior has no setting 'r'"),
        ({"prior": "lasso", "delta": 0}, "delta must be a number above 0"),
        ({"prior": jaxsel.ElasticNet(r2=-1)}, "r2 must be"),
        ({"level": 95}, "level must be a number between 0 and 1"),
        ({"chains": 0}, "chains"),
        ({"draws": 2.5}, "draws"),
        ({"seed": -1}, "seed"),
        ({"standardize": "false"}, "True or False"),
        ({"dtype": "float16"}, "dtype"),
        ({"device": "tpu"}, "no tpu"),
        ({"subject": None}, "needs a response and a subject"),
        ({"time": None}, "`process` needs a time column"),
        ({"trend": "cubic"}, "trend"),
    ],
)
def test_invalid_options_raise_input_error(cohort, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS | options)


def test_too_many_visits_are_refused_at_once(cohort):
    with pytest.raises(jaxsel.InputError, match=r"'p00' has 10,050 visits.*limit of 10,000"):
        jaxsel.fit_lmm(pd.concat([cohort] * 201).assign(id="p00"), **FIT_OPTIONS)


@pytest.mark.parametrize("prior", ["lasso", "adaptive_lasso", "ridge", "elastic_net"])
def test_yeast_posterior_matches_the_reference(prior, dtype):
    reference = json.loads(shared_file("reference/lmm_yeast_posterior.json").read_text())
    reference = reference["priors"][prior]
    fit = jaxsel.fit_lmm(
        shared_file("data/yeast_g1.csv"),
        **{"response": "y", "subject": "id", "time": "time"},
        **{"prior": prior, "variance_prior": "uniform", "origin": 0, "draws": 2500},
        **PAPER_MODEL,
        dtype=dtype,
    )
    summary = fit.summary()
    mean, sd = (pd.Series(reference[key])[summary.index] for key in ("mean", "sd"))
    # The reference's own Monte Carlo error is 0.01 SD.
    error = np.sqrt(1 / summary["ess"] + 0.01**2)
    assert ((summary["estimate"] - mean).abs() / sd < 4.5 * error).all()
    assert ((summary["std_error"] / sd - 1).abs() < 4.5 * error).all()
    assert set(fit.selected) ^ set(reference["selected"]) <= set(fit.borderline)

    get_draws = fit.posterior.get_other_draws
    error = np.sqrt(1 / fit.variance_components()["ess"].min() + 0.01**2)
    assert (
        abs(get_draws("tau2").mean() - reference["tau2_mean"])
        < 4.5 * error * get_draws("tau2").std()
    )
    for name, key in {"omega2": "phi1_median", "sigma2": "phi2_median"}.items():
        assert (
            abs(np.mean(get_draws(name) / get_draws("tau2") < reference[key]) - 0.5)
            < 4.5 * error / 2
        )


@pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")
def test_warns_about_duplicate_rows(cohort):
    table = cohort.copy()
    table.iloc[[4, 7]] = table.iloc[[3, 6]]
    with pytest.warns(UserWarning, match="2 rows repeat.*'p02'.*drop_duplicates"):
        jaxsel.fit_lmm(table, **FIT_OPTIONS, draws=10)


@pytest.mark.validation
def test_float32_is_finite_with_a_marker_collinear_with_time(cohort):
    with pytest.warns(jaxsel.ConvergenceWarning, match="'noise'"):
        fit = jaxsel.fit_lmm(
            cohort.assign(noise=cohort["t"] + 3), **FIT_OPTIONS, dtype="float32", draws=10_000
        )
    assert np.isfinite(fit.posterior.draws).all()
    assert "level_a" in fit.selected
