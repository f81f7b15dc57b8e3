"""A small longitudinal table, and the design that the fitting functions build from one."""

import numpy as np
import pandas as pd

from jaxsel.data.design import build_design
from jaxsel.data.reading import read_table
from jaxsel.data.roles import assign_roles


def make_table(seed=0):
    """Return 12 subjects with 4 visits each: id, t, y and the markers m0 to m2."""
    values = np.random.default_rng(seed).normal(20, 4, (48, 4)).round(2)
    table = pd.DataFrame(values, columns=["y", "m0", "m1", "m2"])
    keys = {"id": [f"P{row // 4:03}" for row in range(48)], "t": np.arange(48) % 4}
    return pd.concat([pd.DataFrame(keys), table], axis=1)


def load_design(data, covariates=(), markers=None):
    table = read_table(data, text=["id"], names=["y", "t", covariates])
    columns = {"response": "y", "subject": "id", "time": "t"}
    roles = assign_roles(table, **columns, markers=markers, covariates=covariates)
    return build_design(table, roles)


def write_table(directory, content, name="a.csv", **options):
    """Write text, or a table by the name's suffix, and return the path as text."""
    path = directory / name
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    elif path.suffix == ".xlsx":
        content.to_excel(path, index=False, **options)
    elif path.suffix == ".parquet":
        content.to_parquet(path, **options)
    else:
        content.to_csv(path, index=False, **options)
    return str(path)
