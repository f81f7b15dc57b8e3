"""Binary and count outcomes, simulated and real, with the columns ``id``, ``t`` and ``y``."""

import numpy as np
import pandas as pd
from scipy import special

from tests.support.cohorts import shared_file

ROLES = {"response": "y", "subject": "id", "time": "t"}


def simulate_outcome(family, seed=0, shape=(60, 4), intercept=-0.5, sd=1.0, slope=0.0):
    """A random-intercept model with a covariate ``c``, a marker ``x`` and, for counts, ``days``."""
    rng = np.random.default_rng(seed)
    ids, times = np.indices(shape).reshape(2, -1)
    covariate, level, effect = rng.normal(size=(3, shape[0]))[:, ids]
    marker = (level + rng.normal(size=ids.size)) / 2**0.5
    predictor = intercept + 0.4 * covariate + sd * effect + slope * marker
    table = pd.DataFrame({"id": ids, "t": times, "c": covariate, "x": marker})
    if family == "binomial":
        return table.assign(y=rng.binomial(1, special.expit(predictor)))
    days = rng.uniform(2, 14, ids.size)
    means = days * np.exp(predictor)
    if family == "negative_binomial":
        means *= rng.gamma(2, 1 / 2, ids.size)
    return table.assign(days=days, y=rng.poisson(means))


def read_outcome(name):
    """Return one of geepack's data sets, and its covariates."""
    table = pd.read_csv(shared_file(f"data/{name}.csv"))
    if name == "ohio":
        return table.rename(columns={"resp": "y", "age": "t"}), ["smoke"]
    if name == "respiratory":
        table = table.eval("id = id + 1000 * center").rename(columns={"outcome": "y", "visit": "t"})
        return table, ["treat", "baseline", "center"]
    table = pd.wide_to_long(table.reset_index(names="id"), "y", "id", "t").reset_index()
    return table.assign(base=np.log(table["base"])), ["trt", "base"]
