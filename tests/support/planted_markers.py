"""Simulated markers for real outcomes, with and without effects."""

import numpy as np
import pandas as pd


def add_markers(table, rng, count=500):
    """Add normal markers ``m0``, ``m1``, ... The even ones are constant within subject."""
    subjects, labels = pd.factorize(table["id"])
    values = rng.normal(size=(len(table), count))
    values[:, ::2] = rng.normal(size=(labels.size, count))[subjects, ::2]
    return pd.concat([table, pd.DataFrame(values).add_prefix("m")], axis=1)


def plant_effects(table, rng, family, effects):
    """Give the first markers these effects on the real outcome, which keeps its dependence.

    Counts are thinned. For a binary outcome the markers are shifted, by the subject's mean response
    for those that are constant within subject.
    """
    table, names = table.copy(), [f"m{index}" for index in range(len(effects))]
    if family == "binomial":
        shifts = table.groupby("id")["y"].transform("mean"), table["y"]
        for index, (name, effect) in enumerate(zip(names, effects, strict=True)):
            table[name] += effect * shifts[index % 2]
        return table
    predictor = table[names].to_numpy() @ effects
    rates = np.exp(predictor)
    extra_counts = rng.poisson(table["y"] * np.maximum(rates - 1, 0))
    return table.assign(y=rng.binomial(table["y"], np.minimum(rates, 1)) + extra_counts)
