"""A simulation that cannot fit in memory is refused from its parameters."""

import tracemalloc
from contextlib import contextmanager

import pytest

import jaxsel
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.sweeps import sizing
from jaxsel.sweeps.registry import SIMULATORS
from tests.support.cohorts import PAPER_MODEL
from tests.support.four_devices import STUDIES

# So large that an allocation fails at once if a check is missing.
HUGE = 10**14
SIZE_PARAMETERS = [
    *[("cohort", name) for name in ("n_subjects", "max_visits", "n_markers")],
    *[("pairs", name) for name in ("n_subjects", "n_pairs")],
    *[("repeated", name) for name in ("n_subjects", "n_visits", "n_markers")],
    ("graph", "n_subjects"),
    ("network", "n_subjects"),
]
SIMULATION_FUNCTIONS = {
    "cohort": jaxsel.simulate_cohort,
    "pairs": jaxsel.simulate_pairs,
    "repeated": jaxsel.simulate_repeated,
    "network": jaxsel.simulate_network,
}


@contextmanager
def trace_allocations():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("generator", "parameter"), SIZE_PARAMETERS)
def test_an_oversized_sweep_is_refused_before_writing(generator, parameter, tmp_path):
    for method in [*STUDIES[generator][1].values(), lambda dataset, rng: []]:
        study = jaxsel.Study(
            generator=generator, parameters={parameter: HUGE}, methods={"a": method}, replicates=1
        )
        with pytest.raises(jaxsel.InputError, match=f"'{parameter}': {HUGE}.* needs about"):
            jaxsel.sweep(study, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("generator", "parameter"),
    [pair for pair in SIZE_PARAMETERS if pair[0] in SIMULATION_FUNCTIONS],
)
def test_an_oversized_simulation_is_refused(generator, parameter):
    with pytest.raises(jaxsel.InputError, match=r"Simulating .* rows of .* columns needs about"):
        SIMULATION_FUNCTIONS[generator](**{parameter: HUGE})


@pytest.mark.parametrize(
    ("generator", "parameters"),
    [
        ("pairs", {"n_subjects": 4, "n_pairs": 20_000}),
        ("pairs", {"n_subjects": 5000}),
        ("repeated", {"n_markers": 2000}),
        ("graph", {"shape": (5, 300)}),
        ("network", {"shape": (5, 300)}),
        ("network", {"shape": (10_000, 50)}),
    ],
)
def test_the_estimate_bounds_a_simulations_peak_memory(generator, parameters):
    simulator = SIMULATORS[generator](**parameters)
    with trace_allocations() as get_peak_bytes:
        table = simulator.dataset(derive_key(0), Backend.choose("cpu")).table
        assert get_peak_bytes() < simulator.estimate_bytes() < 3 * get_peak_bytes()
    assert table.shape == simulator.table_shape


def test_batch_size_is_capped_by_the_free_memory():
    study = jaxsel.Study(generator="pairs", methods={"a": jaxsel.SparseGroupLasso()}, replicates=9)
    resources = sizing.Resources(1, 2**30, False, "float64")
    size = sizing.choose_batch_size(study, study.scenarios[0], ["a"], resources, batch_size=HUGE)
    assert size.batch_size == 2**30 // size.bytes_per_replicate


def test_subject_level_markers_are_not_counted_per_visit_on_the_device():
    methods = {"on_device": jaxsel.LMM(**PAPER_MODEL), "on_table": jaxsel.Screen()}
    parameters = {"marker_level": "subject", "n_markers": 50_000}
    study = jaxsel.Study(generator="cohort", parameters=parameters, methods=methods, replicates=1)
    scenario, resources = study.scenarios[0], sizing.Resources(1, 2**33, False, "float64")
    assert sizing.choose_batch_size(study, scenario, ["on_device"], resources, None).batch_size == 1
    with pytest.raises(jaxsel.InputError, match="needs about"):
        sizing.choose_batch_size(study, scenario, ["on_table"], resources, None)
