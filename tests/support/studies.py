"""Fast studies. They are in a module so that subprocesses and Dask workers can import them."""

import os
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

import jaxsel
from jaxsel.runtime.algorithm import AbstractAlgorithm, Cost
from jaxsel.runtime.executor import Request
from jaxsel.sweeps.custom import UserMethodAdapter
from jaxsel_kernels.status import Status

COHORT_TOML = """
generator = "cohort"
replicates = 3
keep_draws = true
metrics = ["true_discoveries", "mean_squared_error", "signal_coverage"]

[parameters]
n_subjects = 12
min_visits = 3
max_visits = 4
n_markers = 3
effects = [30, 20]

[grid]
rho = [0, 0.5]

[method_defaults]
fit = "lmm"
process = "integrated_brownian"
trend = "linear"
prior = "ridge"
chains = 2

[methods]
weak = { delta = 10 }
strong = { delta = 0.1 }
"""


def linear(rng, n, effect=1.0):
    markers = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd"))
    table = markers.assign(y=effect * markers["a"] + rng.normal(size=n))
    return jaxsel.Dataset(table, {"a": effect, "b": 0, "c": 0, "d": 0})


def least_squares(dataset, rng):
    time.sleep(float(os.environ.get("SECONDS_PER_FIT", 0)))
    coef = np.linalg.lstsq(dataset.table[dataset.markers], dataset.table["y"])[0]
    return pd.DataFrame({"estimate": coef, "selected": abs(coef) > 0.3}, dataset.markers)


def guess(dataset, rng):
    return [name for name in dataset.markers if rng.uniform() < 0.5]


def create_linear_study(**changes):
    fields = {
        "generator": linear,
        "grid": {"n": [20, 40]},
        "methods": {"ols": least_squares, "guess": guess},
        "metrics": ["true_discoveries", "false_discoveries"],
        "replicates": 10,
    }
    return jaxsel.Study(**fields | changes)


def get_reproducible_columns(result):
    """Return the columns of the fits that must not depend on how they were run."""
    return result.replicates().drop(columns="seconds")


def wait_until_batches_exist(directory, count, is_running):
    deadline = time.monotonic() + 120
    while len(list(directory.glob("batches/[!.]*.parquet"))) < count:
        assert is_running() and time.monotonic() < deadline
        time.sleep(0.02)


class HostAlgorithm(AbstractAlgorithm):
    """Passes each batch's size to ``on_batch``, and solves nothing."""

    on_batch: Callable[[int], None]

    def estimate_cost(self, item):
        return Cost(workload=1, peak_bytes=1)

    def run_chunks(self, batch):
        self.on_batch(len(batch.items))
        yield dict.fromkeys(np.flatnonzero(batch.is_requested), (Status.CONVERGED, None))


class BatchedGuess(UserMethodAdapter):
    """``guess``, after a request to a ``HostAlgorithm``."""

    def __init__(self, on_batch):
        super().__init__(guess)
        self.algorithm = HostAlgorithm(on_batch)

    def fit(self, replicate, seed):
        yield Request(self.algorithm, [0])
        return (yield from super().fit(replicate, seed))
