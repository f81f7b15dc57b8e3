"""The screens and PGS take the same calls for 32 replicates as for 4, with other options too."""

import pytest

import jaxsel
from jaxsel.gee import pgee
from jaxsel.gee.simulate import RepeatedSimulator
from jaxsel.runtime.method_protocol import Dataset
from tests.jaxsel.sweeps.test_batching import (  # noqa: F401
    assert_batches_are_equivalent,
    run_counted_sweep,
)
from tests.support.four_devices import STUDIES

pytestmark = pytest.mark.validation

PARAMETERS = STUDIES["repeated"][0]
METHODS = {
    "default_screen": jaxsel.Screen(),
    "lmm_screen": jaxsel.Screen(method="lmm"),
    "process_screen": jaxsel.Screen(process="brownian"),
    "pgs_with_lmm_ranking": jaxsel.PGS(
        sizes=[2], strengths=[0.3], folds=3, repeats=1, nested=False
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_32_replicates_take_the_calls_of_4(name, run_counted_sweep):  # noqa: F811
    assert_batches_are_equivalent(run_counted_sweep, "repeated", PARAMETERS, METHODS[name])


def test_markers_with_missing_cells_are_batched(run_counted_sweep):  # noqa: F811
    def generate(rng):
        dataset = RepeatedSimulator(**PARAMETERS).dataset(rng.integers(2**32, size=2))
        table = dataset.table.copy()
        table.iloc[rng.integers(len(table)), 3 : rng.integers(4, 10)] = float("nan")
        return Dataset(table, dataset.truth, dataset.roles)

    assert_batches_are_equivalent(run_counted_sweep, generate, {}, jaxsel.Screen())


def test_capacity_doubling_is_batched(run_counted_sweep, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pgee, "INITIAL_CAPACITY", 8)
    parameters = PARAMETERS | {"n_effects": 10}
    assert_batches_are_equivalent(
        run_counted_sweep, "repeated", parameters, jaxsel.PGEE(strength=0.1)
    )
