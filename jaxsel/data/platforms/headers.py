"""Recognizing a platform's table by its header.

Columns are looked up by key, since versions and R's ``read.csv`` spell one name in several ways.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

# A platform's own columns come first or, after a merge with clinical data, last.
SEARCHED_COLUMN_COUNT = 100
RAW_FILE_SUFFIX = re.compile(r"(?i)(\.(raw|d|mzml|wiff2?|dia))+$")
_SEPARATORS = re.compile(r"[^\w\n]|_")


def to_key(name: str) -> str:
    """Return a name's letters and digits, in lower case."""
    return _SEPARATORS.sub("", name).lower()


def index_by_key(header: Iterable[str]) -> dict[str, str]:
    """Return the first column that has each key."""
    return {to_key(name): name for name in reversed(list(header))}


def find_column(columns: Mapping[str, str], *keys: str) -> str | None:
    """Return the column of the first of ``keys`` that ``columns`` has."""
    return next((columns[key] for key in keys if key in columns), None)


def find_platform(header: Sequence[str]) -> str | None:
    """Return ``olink``, ``diann_report``, ``diann_matrix``, ``maxquant`` or None."""
    searched = {*header[:SEARCHED_COLUMN_COUNT], *header[-SEARCHED_COLUMN_COUNT:]}
    # One substitution for all names is faster than one for each.
    keys = set(_SEPARATORS.sub("", "\n".join(searched)).lower().split("\n"))
    if keys & {"assay", "olinkid"} and keys & {"npx", "quantifiedvalue"}:
        return "olink"
    if "proteingroup" in keys and keys & {"run", "filename"}:
        return "diann_report"
    if keys & {"proteingroup", "genes"} and (
        keys >= {"proteingroup", "genes"} or any(map(RAW_FILE_SUFFIX.search, searched))
    ):
        return "diann_matrix"
    return "maxquant" if keys & {"proteinids", "majorityproteinids"} else None
