"""Every kernel, in the batched form that an accelerator gets, lowers for CUDA and for a TPU.

Nothing is compiled or run: a kernel is exported where it would be called, and returns constants.
"""

import inspect
import pkgutil
import re
from functools import partial
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsel
from jaxsel.lmm.credible_sets import AdjustedMarkers
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.preprocessing import preprocess_table
from jaxsel.lmm.simulate import CohortSimulator
from jaxsel.network.simulate import NetworkSimulator
from jaxsel.runtime.algorithm import AbstractAlgorithm
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate
from jaxsel.runtime.stopping import StoppingRule
from tests.support import cohorts, pairs, repeated
from tests.support.cohorts import PAPER_MODEL

SAVED_FIT = Path(__file__).parents[2] / "samples" / "lmm-format-1.nc"
HOST_TRANSFER = re.compile(r"callback|stablehlo\.(infeed|outfeed|send|recv)")


def sample_cohort(prior, process, config_name, dtype, matched=False):
    settings = {"groups": {"a": ["noise", "twin"]}} if prior == "group_lasso" else {}
    options = ModelOptions.resolve(prior=prior, process=process, trend="linear", **settings)
    table, roles = cohorts.mixed_cohort(), cohorts.ROLES
    if matched:
        table, roles = table.assign(set=table["id"].str[-1]), roles | {"matched": "set"}
    schema, _, visits, *_ = preprocess_table(table, options, **roles)
    options, backend = options.for_schema(schema), Backend.choose(dtype=dtype)
    cohorts.sample_with_config(
        visits, options, cohorts.SAMPLER_CONFIGS[config_name], StoppingRule(2), backend, 2
    )


def sample_mixed_effects(dtype):
    options = ModelOptions.resolve(process="none", random_slopes="t", random_groups="plate")
    table = cohorts.mixed_cohort()
    data = preprocess_table(table.assign(plate=table.index % 3), options, **cohorts.ROLES)
    config, backend = cohorts.SAMPLER_CONFIGS["frozen"], Backend.choose(dtype=dtype)
    cohorts.sample_with_config(data.visits, data.options, config, StoppingRule(2), backend, 2)


def sample_counts(dtype):
    table = cohorts.mixed_cohort().eval("y = y // 1")
    options = {"family": "negative_binomial", "process": "exponential", "trend": "linear"}
    jaxsel.fit_lmm(table, **cohorts.ROLES, **options, chains=2, dtype=dtype)


def estimate_simulated_cohorts(dtype):
    simulator = CohortSimulator(n_subjects=6, min_visits=3, max_visits=4, n_markers=5)
    backend, method = (
        Backend.choose(dtype=dtype),
        jaxsel.LMM(prior="ridge", draws=60, **PAPER_MODEL),
    )
    replicates = [Replicate(simulator, derive_key(seed), backend) for seed in range(2)]
    Executor(backend, 2).run_fits([method.estimate(x, 0, False) for x in replicates])


def estimate_simulated_networks(dtype):
    simulator, backend = NetworkSimulator(shape=(30, 8)), Backend.choose(dtype=dtype)
    replicates = [Replicate(simulator, derive_key(seed), backend) for seed in range(2)]
    Executor(backend, 2).run_fits([jaxsel.NetworkGLS().estimate(x, 0, False) for x in replicates])


def bind_visits(fit, **options):
    return partial(fit, repeated.gappy_visits(), **repeated.ROLES | options)


def bind_counts(fit, **options):
    table = repeated.mask_markers(repeated.gappy_visits().round())
    return partial(fit, table, **repeated.ROLES, family="negative_binomial", **options)


def bind_graph(**options):
    table = jaxsel.simulate_network(shape=(30, 8))[0]
    return partial(jaxsel.fit_graph, table, criterion="cv", folds=2, **options)


def bind_saved_fit(method, **options):
    return lambda dtype: getattr(jaxsel.load(SAVED_FIT), method)(**options)


def adjust_saved_markers(dtype):
    fit = jaxsel.load(SAVED_FIT.with_name("lmm-format-4.nc"))
    AdjustedMarkers(fit.posterior, fit.visits, fit.options).compute_norms()


def bind_pairs(fit, **options):
    roles = {name: x for name, x in pairs.ROLES.items() if name != "max_size"}
    return partial(fit, pairs.small_study(), **roles, folds=3, **options)


LONGITUDINAL_MODELS = {
    "horseshoe": ("brownian", "collapsed-levels"),
    "spike_and_slab": ("none", "direct"),
    "normal_gamma": ("none", "direct-slopes"),
    "lasso": ("integrated_brownian", "frozen"),
    "adaptive_lasso": ("exponential", "direct"),
    "elastic_net": ("none", "collapsed-rows"),
    "group_lasso": ("none", "direct-levels"),
}
SAMPLER_STEPS = ["start_chains", "tune_fits", "advance_slots"]
# A call, and the algorithms and compiled functions that it must run. It is stopped after the last.
CASES = {
    prior: (partial(sample_cohort, prior, *model), ["prepare_cohorts", *SAMPLER_STEPS])
    for prior, model in LONGITUDINAL_MODELS.items()
} | {
    "matched": (
        partial(sample_cohort, "ridge", "none", "collapsed-slopes", matched=True),
        SAMPLER_STEPS,
    ),
    "mixed_effects": (sample_mixed_effects, SAMPLER_STEPS),
    "counts": (sample_counts, ["GLMMAlgorithm", "prepare_glmms", *SAMPLER_STEPS]),
    "count_prediction": (
        lambda dtype: jaxsel.load(SAVED_FIT.with_name("glmm-format-5.nc")).rates(),
        ["condition_on_responses"],
    ),
    "simulated": (
        estimate_simulated_cohorts,
        ["LMMAlgorithm", "check_slots"],
    ),
    "likelihood": (bind_saved_fit("log_likelihood"), ["LogDensityAlgorithm", "_evaluate_block"]),
    "prediction": (bind_saved_fit("rates", window=1), ["condition_on_history"]),
    "credible_sets": (adjust_saved_markers, ["_adjust_markers"]),
    "variogram": (bind_saved_fit("variogram"), ["compute_process_covariance"]),
    "paired": (bind_pairs(jaxsel.fit_paired), ["PairedAlgorithm", "prepare", *SAMPLER_STEPS]),
    "sparse_group": (
        bind_pairs(jaxsel.fit_sparse_group_lasso, strength=0.1),
        ["SparseGroupSolver", "_solve_batch"],
    ),
    "screen_robust": (bind_visits(jaxsel.screen), ["CompleteScreen"]),
    "screen_lmm": (bind_visits(jaxsel.screen, method="lmm"), ["CompleteScreen"]),
    "screen_gee": (bind_visits(jaxsel.screen, method="gee"), ["CompleteScreen"]),
    "screen_ols": (
        bind_visits(jaxsel.screen, method="ols", subject=None, time=None),
        ["CompleteScreen"],
    ),
    "screen_between": (
        bind_visits(jaxsel.screen, response="m2", markers="m0"),
        ["CompleteScreen"],
    ),
    "screen_process": (
        bind_visits(jaxsel.screen, process="brownian"),
        ["NullModelSolver", "ProcessScreen"],
    ),
    "screen_groups": (
        bind_visits(jaxsel.screen, covariates="dose", random_groups="sex"),
        ["VarianceSolver", "GroupedScreen"],
    ),
    "screen_binomial": (
        bind_visits(jaxsel.screen, response="sex", covariates="dose", family="binomial", case="m"),
        ["DiscreteNullSolver", "ScoreScreen"],
    ),
    "product_robust": (bind_visits(jaxsel.screen, markers="m0:month"), ["TermScreen"]),
    "product_lmm": (bind_visits(jaxsel.screen, markers="m0:month", test="lrt"), ["TermScreen"]),
    "product_gee": (bind_visits(jaxsel.screen, markers="m0:month", method="gee"), ["TermScreen"]),
    "pgee": (
        bind_visits(jaxsel.fit_pgee, strength=0.1, correlation="unstructured"),
        ["PenaltyPath"],
    ),
    "pgee_tuned": (bind_counts(jaxsel.fit_pgee, cautious=False), ["PathScorer"]),
    "pgs_counts": (
        bind_counts(jaxsel.fit_pgs, folds=3, repeats=1, nested=False),
        ["TrainingSetScoreScreen", "GridSolver"],
    ),
    "pgs": (
        bind_visits(jaxsel.fit_pgs, folds=3, repeats=1, correlation="ar1", strengths=[0.1]),
        ["TrainingSetScreen", "_solve_grids", "GridSolver"],
    ),
    "differential": (
        partial(
            jaxsel.fit_differential,
            jaxsel.simulate_expression(n_subjects=6, n_markers=8, n_effects=0, missing=0.2),
            terms="arm * time",
            subject="id",
            random_slopes="time",
            random_groups="time",
            detection_limit="minimum",
        ),
        ["DifferentialSolver"],
    ),
    "glasso": (estimate_simulated_networks, ["WeightSolver"]),
    "nodewise": (bind_graph(method="mb"), ["RegularizationPath", "_solve_paths"]),
}
# These reach the kernels that run only in float64, and so never on a TPU.
FLOAT64_CASES = "lasso likelihood prediction variogram paired screen_process screen_groups"
FLOAT64_CASES += " differential"
# These share most kernels with another case.
SLOW_CASES = "spike_and_slab normal_gamma lasso adaptive_lasso group_lasso matched pgs_counts"
# A table is always simulated on the host, and a CPU has its own programs for chains and graphs.
HOST_ONLY_NAMES = {"simulate", "_init_chains", "_advance_chains", "glasso.solve", "nodewise.solve"}


class Lowered(BaseException):
    """Ends a call once its last kernel is exported."""


def get_name(definition):
    """Return a function's or a class's name, with its module's if that is needed to identify it."""
    name = definition.__name__
    return f"{definition.__module__.rpartition('.')[2]}.{name}" if name == "solve" else name


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(x, dtype, marks=[] if is_quick else pytest.mark.validation)
        for x in CASES
        for dtype, is_quick in [
            ("float32", x not in SLOW_CASES.split()),
            ("float64", x in FLOAT64_CASES.split()),
        ]
    ],
)
def test_kernels_lower(case, dtype, emulate_accelerator, monkeypatch):
    platforms = ["cuda", "tpu"] if dtype == "float32" else ["cuda"]
    call, expected_names = CASES[case]
    iterate_batch, algorithm_names, reached_names = Executor.iterate_batch, [], set()

    def record_algorithm(executor, requests):
        algorithm_names[:] = [get_name(type(requests[0].algorithm))]
        return iterate_batch(executor, requests)

    def export(compiled, backend, *arrays, **static):
        function = compiled.get_jitted(backend, **static)
        arrays = backend.transfer_to_device(arrays)
        with backend.activate_settings():
            # Under float32, what needs float64 stays on the host.
            if backend.dtype == dtype:
                text = jax.export.export(function, platforms=platforms)(*arrays).mlir_module()
                code = re.sub(r"loc\(.*", "", text)
                assert backend.is_accelerator and not HOST_TRANSFER.search(code)
                assert dtype == "float64" or not re.search(r"[<x]f64>", code)
            reached_names.update([get_name(compiled.function), *algorithm_names])
            if expected_names[-1] in reached_names:
                raise Lowered
            shapes = function.eval_shape(*arrays)
        results = jax.tree.map(lambda x: np.full(x.shape, x.dtype == bool, x.dtype), shapes)
        return backend.transfer_to_device(results)

    def trace_shapes(compiled, backend, *arrays, **static):
        if compiled.function.__name__ in ("advance_slots", "check_slots"):
            return None
        with backend.activate_settings():
            return compiled.get_jitted(backend, **static).eval_shape(*arrays)

    emulate_accelerator()
    monkeypatch.setattr(Executor, "iterate_batch", record_algorithm)
    monkeypatch.setattr(CompiledFunction, "__call__", export)
    monkeypatch.setattr(CompiledFunction, "compile_ahead", trace_shapes)
    with pytest.raises(Lowered):
        call(dtype=dtype)
    # In float64, `start_chains` prepares the cohorts.
    assert reached_names | {"prepare_cohorts", "prepare_glmms"} >= set(expected_names)


def test_no_kernel_is_left_out():
    """Every concrete algorithm and module-level compiled function is expected by some case."""
    definitions = set()
    for module in pkgutil.walk_packages(jaxsel.__path__, "jaxsel."):
        members = {} if module.name == "jaxsel.__main__" else vars(import_module(module.name))
        for value in members.values():
            if isinstance(value, CompiledFunction):
                definitions.add(value.function)
            elif inspect.isclass(value) and AbstractAlgorithm in value.__mro__:
                definitions |= set() if inspect.isabstract(value) else {value}
    names = set(map(get_name, definitions))
    assert len(names) == len(definitions) > 20
    expected_names = {name for _, case_names in CASES.values() for name in case_names}
    assert names - expected_names == HOST_ONLY_NAMES
