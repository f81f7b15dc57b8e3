import pytest

import jaxsel
from jaxsel.lmm.simulate import CohortSimulator
from jaxsel.paired.simulate import PairsSimulator
from jaxsel.runtime.backend import MIN_ACCELERATOR_WORKLOAD, Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Replicate

LMM = jaxsel.LMM(process="integrated_brownian", trend="linear")
SMALL_COHORT = CohortSimulator(n_subjects=31, n_markers=23, min_visits=4, max_visits=11)


@pytest.mark.parametrize(
    ("method", "simulator", "fit_count", "is_accelerator"),
    [
        (LMM, CohortSimulator(n_markers=100), 1, False),
        (LMM, CohortSimulator(n_markers=4700, marker_level="subject"), 1, True),
        (LMM, SMALL_COHORT, 1, False),
        (LMM, SMALL_COHORT, 100, True),
        (jaxsel.Paired(), PairsSimulator(n_pairs=1289), 1, False),
        (jaxsel.Paired(), PairsSimulator(), 10, True),
    ],
)
def test_slow_fits_and_batches_of_small_ones_default_to_an_accelerator(
    method, simulator, fit_count, is_accelerator
):
    replicate = Replicate(simulator, derive_key(0), Backend.choose())
    request = next(method.estimate(replicate, 0, keep_draws=False))
    workload = fit_count * request.algorithm.estimate_cost(request.items[0]).workload
    assert (workload >= MIN_ACCELERATOR_WORKLOAD) == is_accelerator
