"""The one normalization of subjects, join keys, factor levels and gene names."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.names import normalize_name
from jaxsel.data.options import OPTIONS, format_option
from jaxsel.errors import InputError, format_name_list

# What writers append to an integer or a date. In 1.000 the point may separate thousands.
_SUFFIXED = re.compile(r"(-?\d+)\.(?:00?|0{4,})|(\d{4}-\d\d-\d\d) 00:00:00|(\d(\.\d\d?)?e\+\d\d)")
# In AA, Aa and aa, case does matter.
_GENOTYPE = re.compile(r"(([a-z])[/|]?\2)+")
# A hyphen is a minus sign in "Day -7", but not in "Day-7".
_NUMBER = re.compile(r"((?:(?<![^ ])-)?[0-9]+(?:\.[0-9]+)?)")


def normalize_label(cell: Any) -> str:
    """Return a cell as stripped NFC text. 7.0 is 7, and R's 1e+05 is 100000; 007 stays."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    if match := _SUFFIXED.fullmatch(text := unicodedata.normalize("NFC", text).strip()):
        return match[1] or match[2] or str(int(float(text)))
    return text


def normalize_labels(column: pd.Series) -> pd.Series:
    """Return the normalized label of each cell, or None where it is missing."""
    codes, cells = pd.factorize(column)
    values = cells.to_numpy() if cells.dtype == np.float32 else cells.tolist()
    text = np.array([*(normalize_label(cell) or None for cell in values), None], object)
    return pd.Series(text[codes], column.index, object, column.name)


def sort_levels(levels: Iterable[str]) -> list[str]:
    """Sort alphabetically, but with numbers by value and Baseline first: Week.6, then Week.12."""

    def get_sort_key(level: str) -> tuple:
        parts = _NUMBER.split(key := level.casefold())
        return key != "baseline", [float(x) if i % 2 else x for i, x in enumerate(parts)], level

    return sorted(levels, key=get_sort_key)


def find_near_duplicates(names: Iterable[str]) -> list[str]:
    """Return two labels that differ only in case, spacing or a final period, or none."""
    labels: dict[str, str] = {}
    for label in names:
        key = normalize_name(label).rstrip(".")
        if labels.setdefault(key, label) != label and not _GENOTYPE.fullmatch(key):
            return [labels[key], label]
    return []


def get_fuzzy_key(label: str) -> str:
    """Return a key that ignores letter case, spacing and the zeros that a number would lose."""
    return re.sub(r"^0+(?=\d+$)|(?<=\.)(\d+?)0+$", r"\1", normalize_name(label))


def match_identifiers(column: pd.Series, known: Iterable[str] = ()) -> pd.Series:
    """Return a column's labels, spelled as the ``known`` labels that they denote.

    The number 7 denotes '007' if no other label fits. Text that nearly matches is ambiguous.
    """
    cells, is_numeric = normalize_labels(column), column.dtype.kind in "fiu"
    spellings = {normalize_label(label): label for label in known}
    present = set(cells.dropna())
    if "identifiers" not in column.attrs.get(OPTIONS, ()):
        similar: dict[str, list[str]] = {}
        for label in spellings.keys() - (() if is_numeric else present):
            similar.setdefault(get_fuzzy_key(label), []).append(spellings[label])
        for label in sorted(present - (set() if is_numeric else spellings.keys())):
            candidates = similar.get(get_fuzzy_key(label), [])
            if len(candidates) > is_numeric:
                raise InputError(
                    f"{label!r} in column {column.name!r} may or may not be "
                    f"{format_name_list(candidates)}. Spell identifiers alike and read them as "
                    f"text, or, if they do differ, set {format_option('identifiers')}."
                )
            spellings[label] = candidates[0] if candidates else label
    return pd.Series([spellings.get(x, x) for x in cells], column.index, object, column.name)
