"""A sweep resumes if and only if the user's code, values and files are unchanged."""

import importlib
import json
import os
import shutil
import sys

import jax
import numpy as np
import pytest

import jaxsel
from jaxsel.sweeps.fingerprint import compute_fingerprint
from jaxsel.sweeps.probes import are_close, sketch_dataset
from jaxsel.sweeps.result import SweepResult
from tests.support.studies import create_linear_study, guess, linear

# Each kind of change is a definition, and an expression whose value follows from VALUE.
VISIBLE_CHANGES = {
    "literal": ("", "VALUE"),
    "global": ("X = VALUE", "X"),
    "dict": ("X = {'a': [VALUE]}", "X['a'][0]"),
    "set": ("X = {VALUE}", "min(X)"),
    "bytes": ("X = b'VALUE'", "float(X)"),
    "fraction": ("X = fractions.Fraction('VALUE')", "float(X)"),
    "array": ("X = np.array([VALUE, np.nan])", "X[0]"),
    "jax_array": ("X = jax.device_put(np.float32(VALUE))", "float(X)"),
    "table": ("X = pd.DataFrame({'a': [VALUE]})", "X.iloc[0, 0]"),
    "column_name": ("X = pd.DataFrame({'VALUE': [1]})", "float(X.columns[0])"),
    "namespace": ("X = types.SimpleNamespace(a=VALUE)", "X.a"),
    "vars": ("X = types.SimpleNamespace(a=VALUE)", "vars(X)['a']"),
    "instance": ("class C:\n def __init__(self, a): self.a = a\nX = C(VALUE)", "X.a"),
    "slots": ("class C:\n __slots__ = ('a',)\nX = C()\nX.a = VALUE", "X.a"),
    "class_attribute": ("class C:\n a = VALUE", "C.a"),
    "inherited_method": ("class B:\n def get(self): return VALUE\nclass C(B): pass", "C().get()"),
    "static_method": ("class C:\n @staticmethod\n def get(): return VALUE", "C.get()"),
    "property": ("class C:\n @property\n def a(self): return VALUE\nX = C()", "X.a"),
    "dataclass_default": ("@dataclasses.dataclass\nclass C:\n a: float = VALUE", "C().a"),
    "enum": ("class C(enum.Enum):\n A = VALUE\nX = C.A", "X.value"),
    "helper": ("def get(): return VALUE", "get()"),
    "default": ("def get(a=VALUE): return a", "get()"),
    "keyword_default": ("def get(*, a=VALUE): return a", "get()"),
    "closure": ("def make(a): return lambda: a\nget = make(VALUE)", "get()"),
    "partial": ("get = functools.partial(float, VALUE)", "get()"),
    "cached": ("@functools.cache\ndef get(): return VALUE", "get()"),
    "vectorized": ("get = np.vectorize(lambda a: VALUE)", "float(get(0))"),
    "function_attribute": ("def get(): return get.a\nget.a = VALUE", "get()"),
    "distribution": ("X = scipy.stats.norm(VALUE)", "X.args[0]"),
    "library_function": ("get = np.exp if VALUE > 0.5 else np.sin", "get(0)"),
    "module_attribute": ("import user_helpers", "user_helpers.X"),
    "imported_helper": ("from user_helpers import get", "get()"),
}
# No digest of the code can see these.
HIDDEN_CHANGES = {
    "file": ("X = pathlib.Path(__file__).with_name('value.txt')", "float(X.read_text())"),
    "environment": ("", "float(os.environ['USER_SETTING'])"),
    "late_import": ("def get():\n import user_helpers\n return user_helpers.X", "get()"),
    "cache": ("X = {'a': VALUE}\ndef get():\n X['calls'] = 1\n return X['a']", "get()"),
}
MODULE = """
import dataclasses, enum, fractions, functools, os, pathlib, types
import jax, jaxsel, numpy as np, pandas as pd, scipy.stats
from tests.support.studies import linear
{definition}
def generator(rng, n):
    return linear(rng, n, {generator})
def method(dataset, rng):
    correlations = dataset.table[dataset.markers].corrwith(dataset.table["y"])
    selected = correlations.abs() > {method}
    return pd.DataFrame({{"selected": selected, "estimate": correlations, "extra": 1.0}})
def metric(trial):
    return trial.selected.sum() + {metric}
def metric_of_extra_column(trial):
    return trial.summary["extra"].sum() + {metric_of_extra_column}
"""
PARTS = ("generator", "method", "metric", "metric_of_extra_column")


@pytest.fixture(autouse=True)
def skip_outputs(monkeypatch):
    monkeypatch.setattr(SweepResult, "write_outputs", lambda self: None)


@pytest.fixture
def import_user_module(tmp_path, monkeypatch):
    """Return a function that writes the user's files to a new directory, and imports them."""

    def import_module(change, part, value):
        (directory := tmp_path / f"checkout{len(list(tmp_path.iterdir()))}").mkdir()
        definition, expression = change
        source = MODULE.format(
            definition=definition, **dict.fromkeys(PARTS, 0.3) | {part: expression}
        )
        (directory / "user_study.py").write_text(source.replace("VALUE", str(value)))
        (directory / "user_helpers.py").write_text(f"X = {value}\ndef get(): return X")
        (directory / "value.txt").write_text(str(value))
        monkeypatch.setitem(os.environ, "USER_SETTING", str(value))
        monkeypatch.syspath_prepend(directory)
        for name in ("user_study", "user_helpers"):
            sys.modules.pop(name, None)
        return importlib.import_module("user_study")

    yield import_module
    for name in ("user_study", "user_helpers"):
        sys.modules.pop(name, None)


def run_sweep(module, directory, **changes):
    fields = {
        "generator": module.generator,
        "methods": {"m": module.method},
        "metrics": [module.metric, module.metric_of_extra_column],
        "grid": {"n": [20]},
        "replicates": 2,
    }
    return jaxsel.sweep(jaxsel.Study(**fields | changes), out=directory / "out")


@pytest.mark.parametrize("kind", VISIBLE_CHANGES)
def test_the_digest_follows_every_value_that_the_code_reaches(import_user_module, kind):
    digests = [
        compute_fingerprint(import_user_module(VISIBLE_CHANGES[kind], "method", value).method)
        for value in (0.25, 0.25, 0.75)
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("kind", "part"),
    [("file", part) for part in PARTS]
    + [(kind, "method") for kind in HIDDEN_CHANGES if kind != "file"],
)
def test_a_change_outside_the_source_is_refused(import_user_module, tmp_path, kind, part):
    run_sweep(import_user_module(HIDDEN_CHANGES[kind], part, 0.01), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    with pytest.raises(jaxsel.InputError, match=f"different study: .*{part}"):
        run_sweep(import_user_module(HIDDEN_CHANGES[kind], part, 0.9), tmp_path, replicates=3)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out/**/*.*")}
    resumed = run_sweep(
        import_user_module(HIDDEN_CHANGES[kind], part, 0.01), tmp_path, replicates=3
    )
    assert len(resumed.replicates()) == 3


def test_a_small_change_is_refused_even_in_a_scenario_that_is_not_run(import_user_module, tmp_path):
    run_sweep(import_user_module(HIDDEN_CHANGES["file"], "generator", 0.3), tmp_path)
    module = import_user_module(HIDDEN_CHANGES["file"], "generator", 0.3001)
    with pytest.raises(jaxsel.InputError, match=r'generator gives other results for {"n": 20}'):
        run_sweep(module, tmp_path, grid={"n": [30]})


def test_a_change_in_a_branch_that_no_stored_replicate_took_is_refused(
    import_user_module, tmp_path
):
    change = ("X = types.SimpleNamespace(a=VALUE)", "X.a if n > 1000 else 1")
    run_sweep(import_user_module(change, "generator", 1), tmp_path)
    with pytest.raises(jaxsel.InputError, match="code of the generator has changed"):
        run_sweep(import_user_module(change, "generator", 2), tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        ("X = types.SimpleNamespace(a=0.3, replicates=VALUE)", "X.a"),
        ("X = '/home/VALUE/effects.csv'", "len(X[-3:])"),
        ("X = [VALUE]\ndef get():\n X.append(1)\n return 1", "get()"),
        ("class C:\n calls = VALUE\n def get(self):\n  self.calls += 1\nX = C()", "X.get() or 1"),
        ("X = VALUE\ndef get():\n global X\n X += 1", "get() or 1"),
        ("def get():\n 'VALUE'\n return 1  # VALUE", "get()"),
        ("import unittest.mock\nX = unittest.mock.Mock(a=VALUE)", "X() and 1"),
        ("X = [VALUE]\nfor _ in range(2000): X = [X]", "len(X)"),
        ("import user_helpers\nuser_helpers.__version__ = '1.0'", "user_helpers.X"),
        ("get, unused = (lambda: 1), VALUE", "get()"),
        ("X = np.array([0.3, VALUE * 1e-17]) * (1 + VALUE * 1e-15)", "X[0]"),
    ],
)
def test_the_digest_ignores_unused_values_state_and_libraries(import_user_module, change):
    modules = (import_user_module(change, "generator", value) for value in (1, 2))
    assert len({compute_fingerprint(module.generator) for module in modules}) == 1


def test_a_sweep_resumes_on_another_machine(tmp_path):
    def generate(rng, n):
        dataset = linear(rng, n)
        dataset.table["y"] *= 1 + float(os.environ.get("ROUNDING_ERROR", 0))
        return dataset

    study = create_linear_study(generator=generate, replicates=2)
    jaxsel.sweep(study, out=tmp_path / "first")
    path = shutil.copytree(tmp_path / "first", tmp_path / "second") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["runs"][0]["workers"] = [{"host": "node7", "pid": 1, "kind": "H100"}]
    path.write_text(json.dumps(manifest))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDING_ERROR", "1e-7")
        assert len(jaxsel.sweep(study, out=path.parent, replicates=3).replicates()) == 12


def test_a_method_that_calls_jax_may_differ_only_on_another_device(tmp_path, monkeypatch):
    def sample_markers(dataset, rng):
        return jax.tree.leaves([os.environ["SAMPLED_MARKER"]])

    study = create_linear_study(methods={"m": sample_markers}, replicates=1)
    monkeypatch.setenv("SAMPLED_MARKER", "a")
    jaxsel.sweep(study, out=tmp_path)
    monkeypatch.setenv("SAMPLED_MARKER", "b")
    with pytest.raises(jaxsel.InputError, match="another value of 'selected'"):
        jaxsel.sweep(study, out=tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace('"kind": "cpu"', '"kind": "H100"'))
    assert len(jaxsel.sweep(study, out=tmp_path, replicates=2).replicates()) == 4


def test_the_sketch_of_a_wide_table_ignores_rounding_and_sees_one_cell():
    table = jaxsel.simulate_repeated(n_subjects=20, n_markers=2000)
    truth = dict.fromkeys(table.columns[3:], 0.0)
    sketch = sketch_dataset(jaxsel.Dataset(table, truth))
    rounded = table.astype(dict.fromkeys(truth, np.float32))
    assert are_close(sketch, sketch_dataset(jaxsel.Dataset(rounded, truth)))
    table.iloc[7, 1000] += 0.01
    assert not are_close(sketch, sketch_dataset(jaxsel.Dataset(table, truth)))


def test_a_generator_that_ignores_rng_is_refused_before_any_fit(tmp_path):
    shared_rng = np.random.default_rng(0)
    with pytest.raises(jaxsel.InputError, match=r"two different data sets.*`rng`"):
        jaxsel.sweep(
            create_linear_study(generator=lambda rng, n: linear(shared_rng, n)), out=tmp_path
        )
    assert not any(tmp_path.iterdir())


def test_a_method_that_ignores_rng_resumes_with_a_warning(tmp_path):
    shared_rng = np.random.default_rng(0)
    study = create_linear_study(methods={"m": lambda dataset, rng: guess(dataset, shared_rng)})
    jaxsel.sweep(study, out=tmp_path)
    with pytest.warns(UserWarning, match="only its source code was verified"):
        assert len(jaxsel.sweep(study, out=tmp_path, replicates=11).replicates()) == 22


def test_the_number_of_refits_is_bounded(tmp_path):
    calls = []

    def count_calls(dataset, rng):
        calls.append(len(dataset.table))
        return []

    study = create_linear_study(methods={"m": count_calls}, replicates=40)
    jaxsel.sweep(study, out=tmp_path)
    assert len(calls) == 80
    jaxsel.sweep(study, out=tmp_path)
    assert 1 <= len(calls) - 80 <= 32


def test_a_changed_process_of_a_built_in_method_is_refused(tmp_path):
    (path := tmp_path / "power.txt").write_text("1")

    class PowerProcess(jaxsel.AbstractProcess):
        name = "power"

        def covariance(self, s, t, parameters):
            return (s * t) ** float(path.read_text())

    methods = {"guess": guess, "lmm": jaxsel.LMM(process=PowerProcess())}
    study, options = (
        create_linear_study(methods=methods, replicates=1),
        {"where": {"method": "guess"}},
    )
    for replicates in (1, 2):
        jaxsel.sweep(study, out=tmp_path / "out", replicates=replicates, **options)
    path.write_text("2")
    with pytest.raises(jaxsel.InputError, match=r"method 'lmm' under JAX .* gives other results"):
        jaxsel.sweep(study, out=tmp_path / "out", **options)
