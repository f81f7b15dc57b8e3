"""A sweep's paired fits, which select from running sums, against whole fits."""

import numpy as np
import pandas as pd
import pytest

from jaxsel.paired import method
from jaxsel.paired.pairs import read_pairs
from jaxsel.paired.simulate import PairsSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset, Replicate
from tests.support.pairs import ROLES


class FixedTable(AbstractSimulator):
    def __init__(self, table):
        self.table = table

    def dataset(self, key, backend):
        roles = {name: value for name, value in ROLES.items() if name != "max_size"}
        return Dataset(self.table, dict.fromkeys(self.table.filter(regex="^[uv]"), 0.0), roles)


@pytest.mark.parametrize("pair_count", [3, 40])
def test_simulated_arrays_equal_the_table_as_read(pair_count):
    simulator = PairsSimulator(n_subjects=25, n_pairs=pair_count, effects=[[2, 1, -1]], rho=0.3)
    replicate = Replicate(simulator, derive_key(pair_count), Backend.choose())
    dataset, (_, pairs) = replicate.get_dataset(), method._get_pairs(replicate)
    *_, expected = read_pairs(dataset.table, **dataset.roles)
    np.testing.assert_equal(tuple(pairs.sample), tuple(expected.sample))
    np.testing.assert_equal(pairs.names, expected.names)


@pytest.mark.parametrize("is_separated", [False, True])
@pytest.mark.parametrize(
    "is_accelerator", [False, pytest.param(True, marks=pytest.mark.validation)]
)
def test_an_estimate_equals_the_whole_fit(
    study, monkeypatch, emulate_accelerator, is_separated, is_accelerator
):
    if is_accelerator:
        emulate_accelerator()
    table = study.assign(y=study["sex"] == "m") if is_separated else study
    executor, paired = Executor(Backend.choose()), method.Paired(max_size=3, draws=1000)
    replicate = Replicate(FixedTable(table), derive_key(0), executor.backend)
    expected = paired.summarize_fit(executor.run_fit(paired.fit(replicate, 1)), keep_draws=False)
    with monkeypatch.context() as patch:
        # Selecting must not read the draws.
        patch.delattr(method, "assemble_fit")
        result = executor.run_fit(paired.estimate(replicate, 1, keep_draws=False))
        assert list(result.summary.columns["selected"]) == list(expected.summary["selected"])
    assert result.converged == expected.converged == (not is_separated)
    assert result.details == expected.details
    assert result.summary.terms == list(expected.summary.index)
    np.testing.assert_equal(result.summary.columns["lower"], expected.summary["lower"].to_numpy())
    pd.testing.assert_frame_equal(result.summary.to_frame(), expected.summary)
