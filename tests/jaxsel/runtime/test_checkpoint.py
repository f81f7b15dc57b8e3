import shutil
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxsel
from jaxsel.runtime import backend, checkpoint, stopping
from jaxsel.runtime.callback import RunState
from jaxsel.runtime.progress import ProgressCallback
from tests.support.cohorts import FIT_OPTIONS


def record_chunks(monkeypatch, stop_after=None):
    iterations = []

    def on_chunk(self, run, planned):
        iterations.append(run.iteration)
        if len(iterations) == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressCallback, "on_chunk", on_chunk)
    return iterations


@pytest.mark.parametrize("stop_after", [2, 7])
def test_a_resumed_fit_equals_an_unbroken_one(cohort, fit, tmp_path, monkeypatch, stop_after):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    before = record_chunks(monkeypatch, stop_after)
    with pytest.raises(KeyboardInterrupt):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=tmp_path / "chains")
    monkeypatch.setattr(backend, "count_cores", lambda: 1)
    after = record_chunks(monkeypatch)
    resumed = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=tmp_path / "chains")
    assert after[0] > before[-1]
    np.testing.assert_array_equal(resumed.posterior.draws, fit.posterior.draws)

    again = record_chunks(monkeypatch)
    finished = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=tmp_path / "chains")
    assert again == []
    np.testing.assert_array_equal(finished.posterior.draws, fit.posterior.draws)


@pytest.mark.validation
@pytest.mark.filterwarnings("ignore::jaxsel.ConvergenceWarning")
@pytest.mark.parametrize("prior", ["normal_gamma", "elastic_net", "group_lasso"])
def test_a_resumed_binomial_fit_equals_an_unbroken_one(tmp_path, monkeypatch, prior):
    table, effects = jaxsel.simulate_outcomes(n_subjects=60, n_markers=10, n_effects=1, effect=1.5)
    options = {"response": "y", "subject": "id", "time": "time", "family": "binomial"}
    options |= {"process": "none", "trend": "linear", "prior": prior, "chains": 2, "draws": 200}
    if prior == "group_lasso":
        options["groups"] = {"a": ["marker1", "marker2"]}
    expected = jaxsel.fit_lmm(table, **options)
    assert effects.abs().idxmax() in expected.selected
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    record_chunks(monkeypatch, stop_after=3)
    with pytest.raises(KeyboardInterrupt):
        jaxsel.fit_lmm(table, **options, checkpoint=tmp_path / "chains")
    record_chunks(monkeypatch)
    with pytest.raises(jaxsel.InputError, match="other data, other options"):
        jaxsel.fit_lmm(table.eval("y = 1 - y"), **options, checkpoint=tmp_path / "chains")
    resumed = jaxsel.fit_lmm(table, **options, checkpoint=tmp_path / "chains")
    np.testing.assert_array_equal(resumed.posterior.draws, expected.posterior.draws)


def test_a_fit_that_gave_up_can_be_extended_but_not_changed(cohort, tmp_path):
    options = FIT_OPTIONS | {"checkpoint": tmp_path / "chains"}
    with pytest.warns(jaxsel.ConvergenceWarning):
        short = jaxsel.fit_lmm(cohort, **options, max_iterations=100)
    for changed in ({"seed": 1}, {"prior": "lasso"}, {"data": cohort.assign(twin=-cohort["twin"])}):
        with pytest.raises(jaxsel.InputError, match="other data, other options"):
            jaxsel.fit_lmm(**{"data": cohort} | options | changed)
    extended = jaxsel.fit_lmm(cohort, **options)
    assert extended.converged
    np.testing.assert_array_equal(extended.posterior.draws[..., :100], short.posterior.draws)


def test_another_file_is_never_taken_for_a_checkpoint(cohort, tmp_path):
    (tmp_path / "data.csv").write_text("precious")
    with pytest.raises(jaxsel.InputError, match="not a checkpoint"):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=tmp_path / "data.csv")
    assert (tmp_path / "data.csv").read_text() == "precious"


def test_a_long_run_is_thinned_evenly_within_its_capacity(cohort, monkeypatch):
    whole = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, draws=4000).posterior
    monkeypatch.setattr(stopping, "MAX_STORED_VALUES", 1)
    monkeypatch.setattr(stopping, "MAX_R_HAT", 0.5)
    with pytest.warns(jaxsel.ConvergenceWarning):
        thinned = jaxsel.fit_lmm(cohort, **FIT_OPTIONS, max_iterations=4000).posterior
    assert (thinned.thin, thinned.iterations) == (4, 4000)
    np.testing.assert_array_equal(thinned.draws, whole.draws[..., 3::4])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_is_still_recognized(cohort, tmp_path, version):
    """It is of another fit, so it is refused as that, and not as a damaged file."""
    sample = Path(__file__).parents[2] / "samples" / f"checkpoint-format-{version}.npz"
    with pytest.raises(jaxsel.InputError, match="other data, other options"):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=shutil.copy(sample, tmp_path))


@pytest.fixture
def interrupted_checkpoint(cohort, tmp_path, monkeypatch):
    record_chunks(monkeypatch, stop_after=1)
    with pytest.raises(KeyboardInterrupt):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=tmp_path / "chains")
    return tmp_path / "chains"


def test_a_changed_bit_is_detected(cohort, interrupted_checkpoint):
    content = bytearray(interrupted_checkpoint.read_bytes())
    with np.load(interrupted_checkpoint) as saved:
        content[content.index(saved["leaf0"].tobytes())] ^= 1
    interrupted_checkpoint.write_bytes(content)
    with pytest.raises(jaxsel.InputError, match=r"damaged.*checksum"):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=interrupted_checkpoint)


def test_renamed_markers_are_refused(cohort, interrupted_checkpoint):
    renamed = cohort.rename(columns={"twin": "noise", "noise": "twin"})
    with pytest.raises(jaxsel.InputError, match="other data"):
        jaxsel.fit_lmm(renamed, **FIT_OPTIONS, checkpoint=interrupted_checkpoint)


def test_a_state_of_another_shape_is_refused(cohort, interrupted_checkpoint):
    with np.load(interrupted_checkpoint) as saved:
        arrays = {name: x if name == "header" else np.repeat(x, 2, 0) for name, x in saved.items()}
    with interrupted_checkpoint.open("wb") as file:
        np.savez(file, **arrays)
    with pytest.raises(jaxsel.InputError, match="another kind of device"):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS, checkpoint=interrupted_checkpoint)


@pytest.mark.parametrize("changed_value", ["update", "init", "weights", "covariance", "parameters"])
def test_a_changed_prior_or_process_is_refused(cohort, tmp_path, monkeypatch, changed_value):
    values = dict.fromkeys(["update", "init", "weights", "covariance", "parameters"], 1.0)

    class WeightedPrior(jaxsel.AbstractShrinkagePrior):
        name, reported = "weighted", ()
        weights: Any = 1.0

        def for_markers(self, names):
            return WeightedPrior(np.full(len(names), values["weights"]))

        def init(self, *arguments):
            return super().init(*arguments)._replace(extra=values["init"])

        def update(self, key, scales, coef):
            return scales._replace(local=self.weights * np.full(coef.size, values["update"]))

        def report(self, scales):
            return ()

    class ScaledProcess(jaxsel.AbstractProcess):
        name, parameter_names = "scaled", ("scale",)

        def covariance(self, s, t, parameters):
            return jax.jit(lambda x: values["covariance"] * x)(s * t) * parameters[0]

        def parameters(self, standard_normal, typical_lag):
            return values["parameters"] + standard_normal**2

    class Opened(Exception):
        pass

    def open_checkpoint(preprocessed, rule, level, seed, create_callback):
        create_callback(0).on_end(RunState([np.zeros((1, 4))], [np.zeros((1, 4))], []))
        raise Opened

    monkeypatch.setattr("jaxsel.lmm.fit.fit_preprocessed_data", open_checkpoint)
    monkeypatch.setattr(jax, "clear_caches", clear_caches := Mock())
    options = {"prior": WeightedPrior(), "process": ScaledProcess(), "checkpoint": tmp_path / "a"}
    for _ in range(2):
        with pytest.raises(Opened):
            jaxsel.fit_lmm(cohort, **FIT_OPTIONS | options)
    assert not clear_caches.called
    values[changed_value] = 1.000001
    with pytest.raises(jaxsel.InputError, match="your prior or process"):
        jaxsel.fit_lmm(cohort, **FIT_OPTIONS | options)
    # Weights are arguments of a kernel. The other values are compiled into it.
    assert clear_caches.called == (changed_value != "weights")
