"""Matching column names that are padded, in another letter case, or empty."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxsel.errors import InputError, format_name_list

# What pandas and the tidyverse call a column with an empty header, such as R's row labels.
_UNNAMED = re.compile(r"(Unnamed: \d+|\.\.\.\d+)?")


def is_unnamed(name: str) -> bool:
    """Tell whether a column had no header."""
    return bool(_UNNAMED.fullmatch(name))


def normalize_name(name: str) -> str:
    """Return a name casefolded, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def flatten_names(names: Any) -> Iterator[str]:
    """Yield the names in nested collections."""
    if isinstance(names, str):
        yield names
    elif isinstance(names, Collection):
        for item in names:
            yield from flatten_names(item)


def match_column_names(header: Sequence[str], requested: Sequence[str]) -> list[str]:
    """Spell as ``requested`` each column that alone matches it, ignoring case and spacing."""
    present = set(header)
    absent = [name for name in requested if name not in present]
    absent += [part for name in absent for part in name.split(":") if part not in present]
    if not absent:
        return list(header)
    spellings, exact = {normalize_name(name): name for name in absent}, set(requested)
    keys = {name: normalize_name(name) for name in header if name not in exact}
    counts = Counter(keys.values())
    matches = {name: spellings.get(key, name) for name, key in keys.items() if counts[key] == 1}
    return [matches.get(name, name) for name in header]


def check_distinct(names: Sequence[str]) -> None:
    """Raise if two columns have the same name."""
    if repeated := format_name_list(x for x, count in Counter(names).items() if count > 1):
        raise InputError(f"More than one column is named {repeated}. Rename or drop them.")
