import jax
import numpy as np
import pytest

import jaxsel
from jaxsel.lmm.simulate import CohortSimulator
from jaxsel.lmm.simulate_outcomes import OutcomeSimulator
from jaxsel.paired.simulate import PairsSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import Executor
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate
from jaxsel.sweeps.metrics import METRICS, Trial

MODEL = {"process": "none", "trend": "linear", "prior": "ridge", "chains": 2, "draws": 60}
CASES = {
    "lmm": (
        CohortSimulator(n_subjects=40, max_visits=4, min_visits=3, n_markers=7, sigma2=0, tau2=1),
        jaxsel.LMM(**MODEL),
    ),
    "binomial": (
        OutcomeSimulator(n_subjects=60, n_markers=7),
        jaxsel.LMM(**MODEL, family="binomial"),
    ),
    "paired": (
        PairsSimulator(n_subjects=80, n_pairs=5, effects=[[2, 2, 1], [4, 1, 0], [5, 0.05, 0.05]]),
        jaxsel.Paired(max_size=4, draws=1000, fdr=0.1),
    ),
}


@pytest.mark.validation
@pytest.mark.parametrize("is_accelerator", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_fit_is_scored_where_it_ends_as_from_its_table(
    case, is_accelerator, emulate_accelerator, monkeypatch
):
    if is_accelerator:
        emulate_accelerator()
    (simulator, method), executor = CASES[case], Executor(Backend.choose())
    replicate = Replicate(simulator, derive_key(0), executor.backend)
    transferred, device_get = [], jax.device_get

    def record_transfer(tree):
        transferred.extend(x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", record_transfer)
    result = executor.run_fit(method.estimate(replicate, 1, keep_draws=False))
    if is_accelerator:
        # One number per fit, and no column of numbers by marker.
        assert {x.size for x in transferred if x.dtype.kind == "f"} == {1}

    table = result.summary.to_frame()
    if case != "paired":
        is_selected = (table["lower"] > 0) | (table["upper"] < 0)
        assert table["selected"].iloc[-7:].equals(is_selected.iloc[-7:])
    trial = Trial(table, replicate.get_truth(), {}, replicate.get_dataset)
    assert len(result.metrics) == 10 and result.metrics["true_discoveries"] > 0
    expected = [METRICS[name](trial) for name in result.metrics]
    np.testing.assert_allclose(list(result.metrics.values()), expected, rtol=1e-12)
