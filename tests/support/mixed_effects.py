"""Random slopes, groups and the spline, written out densely."""

import numpy as np
import pandas as pd

from tests.support.cohorts import ROLES, dense_kernel, mixed_cohort

MIXED_ROLES = ROLES | {"random_slopes": ["t", "mg/dL"], "random_groups": ["site", "plate"]}


def create_grouped_cohort():
    """``mixed_cohort`` with a second slope, numbered sites of subjects, and crossed plates."""
    table, rng = mixed_cohort(), np.random.default_rng(1)
    ids, plates = pd.factorize(table["id"])[0], rng.permutation(len(table)) % 4
    dose = 5 + 2 * rng.normal(size=len(table))
    table["y"] += rng.normal(size=14)[ids] * (dose - 5) / 4 + np.sin(2 * table["t"])
    table["y"] += np.array([1, -1, 0])[ids % 3] + np.array([0.5, 0, -0.8, 0.2])[plates]
    return table.assign(site=10 + ids % 3, plate=[f"P{x}" for x in plates], **{"mg/dL": dose})


def build_design(table, terms):
    """Return the columns of a fit's ``terms``."""
    columns = {"Intercept": np.ones(len(table)), "sex[male]": table["sex"] == "male"}
    return np.column_stack([columns[x] if x in columns else table[x] for x in terms]).astype(float)


def match_labels(column):
    """Return the matrix that is true where two rows have the same label."""
    codes = pd.factorize(column)[0]
    return codes[:, None] == codes


def build_subject_covariance(table, draw, process="brownian", times=None):
    """Return the covariance of the rows given the shared effects, for one draw by name."""
    times = table["t"].to_numpy() if times is None else times
    names = ["Intercept", "t", "mg/dL"]
    sds = np.sqrt([draw["omega2"], *(draw[f"omega2_slope[{x}]"] for x in names[1:])])
    correlations = np.eye(3)
    for i, j in zip(*np.triu_indices(3, 1), strict=True):
        correlations[i, j] = correlations[j, i] = draw[f"correlation[{names[i]}, {names[j]}]"]
    design = np.column_stack([np.ones(len(table)), times, table["mg/dL"]]) * sds
    within = design @ correlations @ design.T + draw["sigma2"] * dense_kernel(process, times, times)
    return match_labels(table["id"]) * within + draw["tau2"] * np.eye(len(table))
