"""Repeated measures with skipped visits, and the Beijing data."""

import numpy as np
import pandas as pd

import jaxsel
from tests.support.cohorts import shared_file

COLUMNS = {"response": "y", "subject": "id", "time": "month", "covariates": ["sex", "dose"]}
# The model of `fixed_columns`.
ROLES = COLUMNS | {"trend": "linear"}
CONFOUNDERS = [
    "pm25",
    "gender",
    "age",
    "bmi",
    "heat",
    "cigwear",
    "waytime",
    "workhr",
    "dewp",
    "temp",
]
# The reference analyses do not adjust for the visit.
BEIJING = {
    "response": "FEV1",
    "subject": "SID",
    "time": "WD",
    "trend": "none",
    "covariates": CONFOUNDERS,
}


def beijing():
    files = (shared_file(f"data/beijing_{name}.csv") for name in ("lung", "mirna"))
    return jaxsel.join_tables(*files, on=["SID", "WD"])


def gappy_visits(seed=0, subjects=40, markers=12):
    """Every seed gives the same visits, and so shares one compilation."""
    ids, time_indices = np.indices((subjects, 4)).reshape(2, -1)
    is_observed = (ids * 7 + time_indices * 3) % 5 > 0
    ids, time_indices, rng = (
        ids[is_observed],
        time_indices[is_observed],
        np.random.default_rng(seed),
    )
    values = rng.normal(size=(ids.size, markers)) + 0.7 * rng.normal(size=(subjects, markers))[ids]
    values[:, 2] = rng.normal(size=subjects)[ids]
    table = pd.DataFrame(3 + values * rng.uniform(0.5, 20, markers)).add_prefix("m")
    dose, sex = rng.normal(size=ids.size), np.where(ids % 2, "m", "f")
    noise = 0.8 * rng.normal(size=subjects)[ids] + 0.6 * rng.normal(size=ids.size)
    response = 10 + 0.7 * values[:, 0] - 0.5 * values[:, 1] + 0.3 * dose + noise
    return table.assign(id=ids, month=6 * time_indices, sex=sex, dose=dose, y=response)


def fixed_columns(table):
    columns = [np.ones(len(table)), table["month"], table["sex"] == "m", table["dose"]]
    return np.column_stack(columns)


def mask_markers(table):
    """Remove a tenth of the values of every marker but m2, which is constant within subject."""
    markers = table.filter(regex=r"^m(arker)?\d").drop(columns="m2", errors="ignore")
    return table.assign(**markers.mask(np.random.default_rng(0).random(markers.shape) < 0.1))
