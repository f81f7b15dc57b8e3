"""Joining a clinical table to a table of markers."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxsel.data.columns import check_column, describe_row, is_numeric_column
from jaxsel.data.formats import check_size
from jaxsel.data.identifiers import get_fuzzy_key, match_identifiers, normalize_labels
from jaxsel.data.names import is_unnamed
from jaxsel.data.options import (
    ANNOTATIONS,
    LAYOUT,
    LAYOUT_OPTIONS,
    LIMITS,
    NOTES,
    NUMERIC_TEXT,
    OPTIONS,
    DetectionLimits,
)
from jaxsel.data.reading import Data, read_samples, read_table
from jaxsel.data.roles import Names, as_list
from jaxsel.data.value_parsing import parse_text_columns
from jaxsel.errors import InputError, format_name_list


def join_tables(
    clinical: Data, markers: Data, *, on: Names | Mapping[str, str], **options: Any
) -> pd.DataFrame:
    """Give each clinical row the markers that have its keys: a subject, or a subject and a visit.

    ``on`` names the key columns, or maps the clinical table's names for them to the marker
    table's. That table may instead have one row per marker, with one key's values as its header.
    Rows without a match are left out: a warning names them, and the fit's notes count them.
    ``options`` are those of ``read_table``, for both tables; those of a long table or a platform
    apply to ``markers`` alone.
    """
    return join_with_marker_names(clinical, markers, on, **options)[0]


def join_with_marker_names(
    clinical: Data, markers: Data, on: Any, text: Any = (), names: Any = (), **options: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the joined table, and its markers. ``text`` and ``names`` are ``read_table``'s."""
    spellings = dict(on) if isinstance(on, Mapping) else {key: key for key in as_list(on)}
    if not (keys := list(spellings)):
        raise InputError("Name the columns that the two tables share, with `on`.")
    shared_options = {name: x for name, x in options.items() if name not in LAYOUT_OPTIONS}
    left = read_table(clinical, text=[*keys, *text, "*"], names=names, **shared_options)
    samples = normalize_labels(_get_key(left, keys[0], "clinical")).unique().tolist()
    as_text = [*spellings.values(), *text, "Unnamed: 0", "*"]
    right = read_samples(markers, as_text, names, options, samples)
    attrs = {OPTIONS: right.attrs[OPTIONS] | left.attrs[OPTIONS]}
    for name in (NOTES, ANNOTATIONS, NUMERIC_TEXT):
        attrs[name] = [*left.attrs.get(name, ()), *right.attrs.get(name, ())]
    if limits := left.attrs.get(LIMITS, {}) | right.attrs.get(LIMITS, {}):
        attrs[LIMITS] = DetectionLimits(limits)
    right_annotations = right.attrs[ANNOTATIONS]
    sample_columns = [x for x in right.attrs.get(LAYOUT, {}).get("sample", ()) if x in right]
    new_names = {old_name: name for name, old_name in spellings.items()}
    right.columns = [new_names.get(name, name) for name in right.columns.tolist()]
    if len(keys) == 1 and not sample_columns:
        right = _orient_by_sample(right, keys[0], samples)
    elif len(keys) == 1 == len(sample_columns) and keys[0] not in right:
        right = right.rename(columns={sample_columns[0]: keys[0]})
    left, right = left.copy(deep=False), right.copy(deep=False)
    left.attrs = right.attrs = attrs
    pairs = [_match_keys(_get_key(left, x, "clinical"), _get_key(right, x, "marker")) for x in keys]
    left_keys, right_keys = map(pd.MultiIndex.from_arrays, zip(*pairs, strict=True))
    right = right.drop(columns=[*keys, *filter(is_unnamed, right.columns)])
    shared = right.columns.intersection(left.columns)
    if ambiguous := format_name_list(shared.difference(right_annotations, sort=False)):
        raise InputError(f"Both tables have {ambiguous}. Add that to `on`, or drop one.")
    is_matched, is_used = left_keys.isin(right_keys), right_keys.isin(left_keys)
    if not is_matched.any():
        raise InputError(
            f"No keys match: the clinical table has {_describe_keys(left_keys)}, and the marker "
            f"table {_describe_keys(right_keys)}. Write them the same way in both."
        )
    if (is_repeated := right_keys.duplicated() & is_used).any():
        raise InputError(
            f"In the marker table, {describe_row(right.index, is_repeated)} repeats "
            f"{_describe_keys(right_keys[is_repeated])}. Keep one row, or add the visit to `on`."
        )
    is_shared = left_keys.duplicated() & (len(keys) > 1)
    for problem, affected in {
        "clinical table have no match and are left out": left_keys[~is_matched],
        "marker table have no match and are left out": right_keys[~is_used],
        "clinical table repeat another's keys, and get the same markers": left_keys[is_shared],
    }.items():
        if len(affected):
            note = f"{len(affected):,} row(s) of the {problem}"
            warnings.warn(f"{note}: {_describe_keys(affected.unique())}.", stacklevel=3)
            attrs[NOTES].append(f"{note}.")

    # Keys that were read as text may be times or covariates too.
    parsed = [name for name in keys if name in attrs[NUMERIC_TEXT] and name not in text]
    left = left.assign(**parse_text_columns(left[parsed], (), attrs[OPTIONS]))[is_matched]
    check_size(len(left), right.shape[1])
    indices = is_used.nonzero()[0][right_keys[is_used].get_indexer(left_keys[is_matched])]
    right = right.iloc[indices].set_axis(left.index)
    for name in shared:
        _check_agreement(left[name], right[name])
    right = right.drop(columns=shared) if len(shared) else right
    table = pd.concat([left, right], axis=1)
    table.attrs = attrs
    return table, right


def _orient_by_sample(table: pd.DataFrame, key: str, samples: list[str]) -> pd.DataFrame:
    """Return the table with one row per sample, if its key is in its row labels or its header."""
    # Row numbers, as R writes them, are neither keys nor markers' names.
    numbers = list(map(str, range(1, len(table) + 1)))
    unnamed = [x for x in table.columns if is_unnamed(x)]
    table = table.drop(columns=[x for x in unnamed if list(normalize_labels(table[x])) == numbers])
    first, known = table.columns[0], set(map(get_fuzzy_key, samples))
    row_labels = normalize_labels(table[key if key in table else first])
    in_header = table.columns.map(get_fuzzy_key).isin(known)
    header_hits = in_header.sum()
    row_hits = row_labels.dropna().map(get_fuzzy_key).isin(known).sum()
    if key not in table and 2 * min(header_hits, row_hits) > max(header_hits, row_hits):
        raise InputError(
            f"Both the header and the first column of the marker table hold values of {key!r}. If "
            f"the samples are its rows, head that column {key!r}; if not, prefix the markers."
        )
    if header_hits <= row_hits:
        return table.rename(columns={first: key} if key not in table and is_unnamed(first) else {})
    is_invalid = (row_labels.isna() | row_labels.duplicated() | in_header[0]).to_numpy()
    if is_invalid.any():
        raise InputError(
            f"In the marker table, {describe_row(table.index, is_invalid)} has no name or repeats "
            f"the marker {row_labels[is_invalid].iloc[0]!r}. Name each row in the first column."
        )
    columns = zip(table.columns[1:], in_header[1:], strict=True)
    samples = [x for x, is_key in columns if is_key or is_numeric_column(table[x].dropna())]
    transposed = table[samples].set_axis(row_labels.tolist()).T.infer_objects()
    return transposed.reset_index(names=key).set_axis(samples)


def _check_agreement(clinical: pd.Series, annotation: pd.Series) -> None:
    """A platform's file may repeat a clinical column, such as the visit."""
    expected, actual = normalize_labels(clinical), normalize_labels(annotation)
    if (differs := actual.notna() & (expected != actual)).any():
        raise InputError(
            f"Both tables have {clinical.name!r}, and disagree in the clinical table's "
            f"{describe_row(clinical.index, differs)}. Correct it, add it to `on`, or drop one."
        )


def _get_key(table: pd.DataFrame, name: str, kind: str) -> pd.Series:
    check_column(table, name, f"a key of the {kind} table")
    if (is_empty := normalize_labels(table[name]).isna()).any():
        row = describe_row(table.index, is_empty)
        raise InputError(f"In the {kind} table, {row} has an empty key. Fill it in.")
    return table[name]


def _match_keys(left: pd.Series, right: pd.Series) -> tuple[pd.Series, pd.Series]:
    if left.dtype.kind in "fiu":
        return match_identifiers(left, normalize_labels(right)), normalize_labels(right)
    return normalize_labels(left), match_identifiers(right, normalize_labels(left))


def _describe_keys(keys: pd.MultiIndex) -> str:
    return f"{', '.join(map(str, keys.names))} = {format_name_list(map(', '.join, keys), 4)}"
