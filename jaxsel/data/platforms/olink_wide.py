"""Olink's wide export, whose rows above and below the samples describe the assays."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd

from jaxsel.data.columns import FILE_ROW
from jaxsel.data.platforms.headers import to_key
from jaxsel.data.value_parsing import MISSING, find_decimal_mark, parse_text_columns
from jaxsel.errors import InputError

HEADER_KEYS = {"panel", "assay", "uniprotid", "olinkid", "unit"}
LIMIT_KEYS = {"lod", "maxlod", "platelod"}
FOOTER_KEYS = LIMIT_KEYS | {
    *("missingdatafreq", "normalization", "assaywarning", "lloq", "uloq"),
    "lowestquantifiablelevel",
}
# The columns of each panel that describe a sample, by key.
SAMPLE_COLUMNS = {"plateid": "Plate ID", "qcwarning": "QC Warning"}
SAMPLE_SIZE = 100


def is_olink_wide(rows: Sequence[Sequence[str]]) -> bool:
    """Tell from a file's first rows whether it is a wide export."""
    return {"assay", "olinkid"} <= {to_key(row[0]) for row in rows}


def melt_olink_wide(rows: list[list[str]], separator: str, options: dict) -> pd.DataFrame:
    """Return the cells of a wide export as Olink's long table."""
    grid = np.array(list(zip_longest(*rows, fillvalue="")), object).T
    keys = pd.Series(list(map(to_key, grid[:, 0])))
    start = 1 + max(keys.tolist().index(key) for key in ("assay", "olinkid"))
    header = {key: grid[row, 1:] for row, key in keys[: start + 2].items() if key in HEADER_KEYS}
    is_sample = ~keys.isin(HEADER_KEYS | FOOTER_KEYS) & (keys.index >= start)
    # Text below the table has no values.
    body = grid[is_sample.to_numpy() & (grid[:, 1:] != "").any(axis=1)]
    is_assay = ~np.isin(header["olinkid"], MISSING)
    if not len(body) or not is_assay.any():
        raise InputError("The Olink export has no samples or no assays. Export it again.")

    values = body[:, 1:][:, is_assay]
    columns = {
        "SampleID": body[:, :1],
        "OlinkID": header["olinkid"][is_assay],
        "UniProt": header.get("uniprotid", header["olinkid"])[is_assay],
        "Assay": header["assay"][is_assay],
        "Quantified_value" if "unit" in header else "NPX": values,
    }
    panels = header.get("panel", np.full(is_assay.size, ""))
    for key, name in SAMPLE_COLUMNS.items():
        if indices := [i for i, cell in enumerate(header["assay"]) if to_key(cell) == key]:
            by_panel = dict(zip(panels[indices], indices, strict=True))
            columns[name] = body[:, 1:][:, [by_panel.get(x, indices[0]) for x in panels[is_assay]]]
    mark = find_decimal_mark(list(map(tuple, values[:SAMPLE_SIZE].T)), separator, options)
    cells = {name: np.broadcast_to(x, values.shape).ravel() for name, x in columns.items()}
    as_text = [name for name, x in columns.items() if x is not values]
    table = parse_text_columns(pd.DataFrame(cells), as_text, options, mark)
    if (limits := grid[keys.isin(LIMIT_KEYS).to_numpy(), 1:][:, is_assay]).size:
        # Of limits by plate the largest is taken, as in Olink's own "Max LOD".
        parsed = parse_text_columns(pd.DataFrame(limits.T), (), options, mark)
        largest = parsed.apply(pd.to_numeric, errors="coerce").max(axis=1)
        table["MaxLOD" if "NPX" in table else "LODQuant"] = np.tile(largest, len(body))
    sample_rows = np.repeat(1 + np.arange(len(body)), values.shape[1])
    return table.set_axis(pd.Index(sample_rows, name=FILE_ROW))
