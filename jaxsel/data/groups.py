"""Grouping factors with random intercepts, such as sites, plates and families."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.identifiers import find_near_duplicates, normalize_labels
from jaxsel.data.options import OPTIONS, format_option
from jaxsel.data.roles import Names, as_list
from jaxsel.errors import InputError, format_name_list


class EncodedGroups(NamedTuple):
    """Each row's index among the sorted ``levels``. A level has one label for each column."""

    codes: np.ndarray
    levels: list[list[str]]


def list_group_columns(random_groups: Names | None) -> list[str]:
    """Return every column that ``random_groups`` may name, to be read as text."""
    return [part for name in as_list(random_groups) for part in {name, *name.split(":")}]


def encode_groups(table: pd.DataFrame, term: Sequence[str], rows: np.ndarray) -> EncodedGroups:
    """Number the combinations of the columns in ``term``, at ``rows`` that have no missing label.

    Raises
    ------
    InputError
        If a label has two spellings, or if there is one level, or one for each row.
    """
    name, columns = ":".join(term), [normalize_labels(table[x].iloc[rows]) for x in term]
    for column in columns:
        duplicates = find_near_duplicates(sorted(set(column)))
        if duplicates and "identifiers" not in table.attrs.get(OPTIONS, ()):
            raise InputError(
                f"Group column {column.name!r} has the labels {format_name_list(duplicates)}. "
                f"Spell them alike or, if they differ, set {format_option('identifiers')}."
            )
    codes = np.zeros(rows.size, int)
    for column in columns:
        column_codes, labels = pd.factorize(column.to_numpy(), sort=True)
        _, first_rows, codes = np.unique(codes * len(labels) + column_codes, True, True)
    levels = list(zip(*(column.to_numpy()[first_rows] for column in columns), strict=True))
    if not 1 < len(levels) < rows.size:
        cause = "a single level" if len(levels) == 1 else "a different level in every row"
        raise InputError(
            f"The random group {name!r} has {cause}, so its variance cannot be estimated. Remove "
            "it from random_groups."
        )
    return EncodedGroups(codes, [list(level) for level in levels])
