"""Markers of several kinds that, given time, are independent of an outcome."""

import numpy as np
import pandas as pd
from scipy import stats

import jaxsel

NULL_KINDS = [
    "constant",
    "slope",
    "trend",
    "shared",
    "step",
    "curved",
    "skewed",
    "missing",
    "product",
    "shared product",
]


def draw_null_markers(table, kind, count, seed=0):
    """Return ``count`` markers for a table with the columns ``id``, ``t`` and ``y``."""
    rng, ids = np.random.default_rng(seed), table["id"].factorize()[0]
    levels, slopes = rng.normal(size=(2, ids.max() + 1, count))[:, ids]
    time = ((table["t"] - table["t"].mean()) / table["t"].std()).to_numpy()[:, None]
    noise = rng.normal(size=levels.shape)
    noisy = levels + 0.7 * noise
    # The outcome's mean curve has its means at the visits or, if those are irregular, by decile.
    visits = table["t"] if table["t"].nunique() < 30 else pd.qcut(table["t"], 10, duplicates="drop")
    groups = table[["t", "y"]].groupby(visits.rename("visit"), observed=True)
    means = groups.mean()

    def add_curve(curve):
        return noisy + stats.zscore(np.asarray(curve))[:, None]

    def draw_serial():
        positions = table.groupby("id")["t"].rank(method="first").to_numpy(int) - 1
        series = rng.normal(size=(positions.max() + 1, ids.max() + 1, count))
        for index in range(1, len(series)):
            series[index] = 0.8 * series[index - 1] + 0.6 * series[index]
        return series[positions, ids]

    generators = {
        "constant": lambda: levels,
        "product": lambda: levels,
        "independent": lambda: noise,
        "shared": lambda: add_curve(np.interp(table["t"], means["t"], means["y"])),
        "shared product": lambda: add_curve(np.interp(table["t"], means["t"], means["y"])),
        "step": lambda: add_curve(groups["y"].transform("mean")),
        "curved": lambda: noisy + rng.normal(size=count) * stats.zscore(time**2),
        "slope": lambda: noisy + 0.5 * slopes * time,
        "trend": lambda: noisy + rng.normal(size=count) * time,
        "serial": draw_serial,
        "skewed": lambda: np.exp(noisy),
        "genotype": lambda: rng.binomial(2, 0.05, (ids.max() + 1, count))[ids],
        "missing": lambda: np.where(
            rng.random(noisy.shape) < 0.1, np.nan, noisy + 0.5 * slopes * time
        ),
    }
    return pd.DataFrame(generators[kind](), table.index).add_prefix("m")


def screen_null_markers(table, kind, count=2000, seed=0, **options):
    """Return the p-values of such markers, or of their products with time."""
    markers = draw_null_markers(table, kind, count, seed)
    terms = [f"{name}:t" if "product" in kind else name for name in markers]
    roles = {"response": "y", "subject": "id", "time": "t", "markers": terms}
    return jaxsel.screen(table.join(markers), **roles, **options).summary()["p_value"]
