"""Terms: a column name, or names joined by ``:``. Nothing in them is ever evaluated."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import TimeAxis, describe_row, is_numeric_column, parse_numbers
from jaxsel.data.identifiers import (
    find_near_duplicates,
    normalize_label,
    normalize_labels,
    sort_levels,
)
from jaxsel.data.options import NUMERIC_TEXT, format_option
from jaxsel.errors import InputError, format_name_list

# Text with more distinct numbers than this is a numeric column, not a factor.
MAX_NUMERIC_LEVELS = 10
MAX_FACTOR_COLUMNS = 5000

Levels = dict[str, list[str]]
Part = tuple[str, str | None]


class Feature(NamedTuple):
    """One column of a design: a product of numeric columns and indicators of factor levels."""

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        """The label in results, such as ``age:sex[male]``."""
        return ":".join([x if level is None else f"{x}[{level}]" for x, level in self.parts])


def is_factor(column: pd.Series) -> bool:
    """Tell whether a covariate holds categories."""
    if column.dtype.kind in "Mm":
        raise InputError(f"Covariate {column.name!r} holds dates or durations. Make it numeric.")
    if not pd.api.types.is_string_dtype(column.infer_objects().dtype):
        return not is_numeric_column(column)
    if not any(map(str.isdigit, "".join(map(str, column.unique())))):
        return True
    levels = normalize_labels(column).dropna().drop_duplicates()
    if is_numeric_column(levels) and len(levels) > MAX_NUMERIC_LEVELS:
        return False
    # Numbers beside other text are left for `parse_numbers` to refuse, unless it is like "3+".
    words = levels[pd.to_numeric(levels.str.replace(",", "."), "coerce").isna()]
    if words.empty:
        return column.name not in column.attrs.get(NUMERIC_TEXT, ()) and "," not in "".join(levels)
    return len(levels) - len(words) < 2 or words.str.fullmatch(r"\d+([+a-c]|-\d+)").all()


def convert_to_factor(column: pd.Series) -> pd.Series:
    """Return a column as a Categorical, whose text levels are in the order of ``sort_levels``."""
    if column.dtype.kind in "fiub" or isinstance(column.dtype, pd.CategoricalDtype):
        return column.astype("category")
    labels = normalize_labels(column)
    return labels.astype(pd.CategoricalDtype(sort_levels(set(labels.dropna()))))


def find_factor_levels(column: pd.Series) -> list[str]:
    """Return the levels present, reference first: a Categorical's order, else ``sort_levels``."""
    present = set(normalize_labels(column).dropna())
    if len(present) < 2:
        raise InputError(
            f"Covariate {column.name!r} has the single level {format_name_list(present)} in the "
            "rows used, so it is collinear with the intercept. Remove it from the covariates."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        ordered = dict.fromkeys(normalize_labels(column.cat.categories.to_series()))
        return [level for level in ordered if level in present]
    if duplicates := find_near_duplicates(sorted(present)):
        raise InputError(
            f"Covariate {column.name!r} has the levels {format_name_list(duplicates)}. Spell them "
            f"alike or, if they differ, set {format_option('factors', str(column.name))}."
        )
    return sort_levels(present)


def expand_terms(
    terms: Sequence[Sequence[str]], levels: Levels, markers: Sequence[Sequence[str]] | None = None
) -> tuple[Feature, ...]:
    """Give each term one feature for every combination of its factors' non-baseline levels.

    Covariates, given with the model's ``markers``, are coded as in R: a factor keeps its
    baseline level if no earlier or shorter term contains the rest of the product.
    """
    features, model = list[Feature](), [*terms, *(markers or ())]
    for index, term in enumerate(terms):
        if len(term) == 1 and term[0] not in levels:
            features.append(Feature(((term[0], None),)))
            continue
        choices: list[Any] = [levels[name][1:] if name in levels else [None] for name in term]
        if markers is not None and len(term) > 1:
            earlier = [x for i, x in enumerate(model) if (len(x), i) < (len(term), index)]
            for position, name in enumerate(term):
                if name in levels and not any({*term} - {name} <= {*x} for x in earlier):
                    choices[position] = levels[name]
        if (count := math.prod(map(len, choices))) > MAX_FACTOR_COLUMNS:
            raise InputError(
                f"{':'.join(term)!r} has {count:,} levels, above the limit of "
                f"{MAX_FACTOR_COLUMNS:,}. Remove it if it identifies rows, or merge levels."
            )
        # Indicators of every cell sum to the intercept, so R drops the last.
        is_aliased = choices == [levels.get(name) for name in term]
        for combination in list(itertools.product(*choices))[: count - is_aliased]:
            features.append(Feature(tuple(zip(term, combination, strict=True))))
    return tuple(features)


def encode(
    table: pd.DataFrame,
    features: Sequence[Feature],
    levels: Levels,
    time: TimeAxis | None,
    *,
    finite: bool = True,
    logged: Collection[str] = (),
) -> np.ndarray:
    """Return the features' values, one column each, with NaN where a cell is missing.

    The ``logged`` columns enter as their logarithms to base 2.
    """
    non_numeric = {*levels, *([] if time is None else [time.column])}
    parts = dict.fromkeys(part for feature in features for part in feature.parts)
    numeric = [name for name, _ in parts if name not in non_numeric]
    block = parse_numbers(table, numeric, finite=finite)
    if logged:
        block = _apply_log2(block, numeric, set(logged), table.index)
    if [feature.name for feature in features] == numeric:
        return block

    values: dict[Part, np.ndarray] = {(name, None): block[:, i] for i, name in enumerate(numeric)}
    if time is not None:
        values[time.column, None] = time.read(table)
    for name in {name for name, _ in parts} & set(levels):
        values.update(_encode_factor(table[name], levels[name]))
    encoded = np.ones((len(table), len(features)), order="F")
    for index, feature in enumerate(features):
        for part in feature.parts:
            encoded[:, index] *= values[part]
    return encoded


def _apply_log2(block: np.ndarray, names: list, logged: set[str], index: pd.Index) -> np.ndarray:
    is_logged = np.array([name in logged for name in names], bool)
    if (mask := (block <= 0) & is_logged).any():
        column = int(np.argmax(mask.any(axis=0)))
        raise InputError(
            f"Column {names[column]!r} is {block[mask[:, column], column][0]:g} in "
            f"{describe_row(index, mask[:, column])}, which has no logarithm. Mark undetected "
            "values as missing, or leave out log2 if the values are logarithms already."
        )
    return np.log2(block, out=block.copy(order="K"), where=is_logged)


def _encode_factor(column: pd.Series, levels: list[str]) -> dict[Part, np.ndarray]:
    cells = normalize_labels(column)
    unseen = (cells.notna() & ~cells.isin(list(map(normalize_label, levels)))).to_numpy()
    if unseen.any():
        raise InputError(
            f"Column {column.name!r} holds {cells[unseen].iloc[0]!r} in "
            f"{describe_row(column.index, unseen)}, a level that is not in the fit. "
            f"Use one of {format_name_list(levels)}."
        )
    name, missing = str(column.name), cells.isna().to_numpy()
    return {(name, x): np.where(missing, np.nan, cells == normalize_label(x)) for x in levels}
