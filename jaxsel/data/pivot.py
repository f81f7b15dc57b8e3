"""From one row per measurement to one row per sample."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import check_column, describe_row, parse_numbers
from jaxsel.data.formats import check_size
from jaxsel.data.identifiers import find_near_duplicates, normalize_labels
from jaxsel.data.names import is_unnamed
from jaxsel.data.options import ANNOTATIONS, LAYOUT, NOTES, format_option
from jaxsel.errors import InputError, format_name_list


class LongLayout(NamedTuple):
    """The columns of a long table that identify the sample, name the marker and hold the value."""

    sample: list[str]
    marker: str
    value: str


def resolve_layout(table: pd.DataFrame, options: Mapping[str, Any], **defaults: Any) -> LongLayout:
    """Return the columns that ``options`` name, or else a platform's ``defaults``."""
    columns = {role: options.get(role, defaults.get(role)) for role in LongLayout._fields}
    if absent := [role for role, name in columns.items() if not name]:
        raise InputError(
            f"A table with one row per measurement needs {' and '.join(absent)}. Name its columns "
            "as in pivot_markers(data, sample='id', marker='protein', value='level'), or "
            f"--pivot id,protein,level. It has {format_name_list(table.columns, 12)}."
        )
    sample, marker, value = columns.values()
    layout = LongLayout([sample] if isinstance(sample, str) else sample, marker, value)
    roles = [*(("sample", x) for x in layout.sample), ("marker", marker), ("value", value)]
    for role, name in roles:
        check_column(table, name, f"the {role} of a long table")
    if len({name for _, name in roles}) < len(roles):
        raise InputError(f"One column has two roles in {columns}. Give each a separate column.")
    return layout


def pivot_long_table(
    table: pd.DataFrame,
    layout: LongLayout,
    options: Mapping[str, Any],
    required: Collection[str] = (),
) -> pd.DataFrame:
    """Return the samples and markers in order of appearance, with NaN for an absent measurement.

    Other columns are kept as annotations if they are constant within each sample. One that is
    ``required`` must be.
    """
    samples = _encode_labels(table, layout.sample[0], options)[0]
    for name in layout.sample[1:]:
        codes, labels = _encode_labels(table, name, options)
        samples = pd.factorize(samples * len(labels) + codes)[0]
    markers, marker_names = _encode_labels(table, layout.marker, {"identifiers": "exact"})
    first_rows = np.unique(samples, return_index=True)[1]
    check_size(first_rows.size, len(marker_names))

    values = parse_numbers(table, [layout.value])[:, 0]
    rows = np.flatnonzero(~np.isnan(values))
    cells = samples[rows] * len(marker_names) + markers[rows]
    matrix = np.full(first_rows.size * len(marker_names), np.nan)
    matrix[cells] = values[rows]
    notes = []
    if (is_conflict := matrix[cells] != values[rows]).any():
        if "repeats" not in options:
            cell = cells[is_conflict][0]
            _raise_repeat_error(table, layout, rows[cells == cell], values)
        counts = np.bincount(cells, minlength=matrix.size)
        np.divide(np.bincount(cells, values[rows], matrix.size), counts, matrix, where=counts > 0)
        notes.append(f"Averaged the repeats of {(counts > 1).sum():,} measurement(s).")

    annotations = {name: table[name].array.take(first_rows) for name in layout.sample}
    assigned = [*layout.sample, layout.marker, layout.value, *filter(is_unnamed, table.columns)]
    others = table.columns.difference(assigned, sort=False)
    for name in others:
        if (source_rows := _find_sample_rows(table[name], samples, name in required)) is not None:
            annotations[name] = table[name].array.take(source_rows)
    if dropped := format_name_list(others.difference(list(annotations), sort=False)):
        notes.append(f"Left out, because they vary within a sample: {dropped}.")
    by_sample = matrix.reshape(first_rows.size, -1)
    return assemble_samples(table, layout, annotations, by_sample, marker_names, notes)


def assemble_samples(
    source: pd.DataFrame,
    layout: LongLayout,
    annotations: Mapping[str, Any],
    matrix: np.ndarray,
    marker_names: Sequence[str],
    notes: Sequence[str] = (),
) -> pd.DataFrame:
    """Put the samples' annotations, which are not default markers, beside their ``matrix``."""
    markers = pd.DataFrame(matrix, columns=list(marker_names), copy=False)
    table = pd.concat([pd.DataFrame(annotations), markers], axis=1)
    table.attrs = source.attrs | {
        ANNOTATIONS: list(annotations),
        LAYOUT: layout._asdict(),
        NOTES: [*source.attrs.get(NOTES, ()), *notes],
    }
    return table


def name_markers(labels: pd.Series, identifiers: pd.Series) -> pd.Series:
    """Return each row's label, with its identifier if the label is empty or names several."""
    labels, identifiers = normalize_labels(labels), normalize_labels(identifiers)
    is_shared = identifiers.groupby(labels.to_numpy()).transform("nunique").gt(1).to_numpy()
    names = np.where(labels.notna(), labels, identifiers)
    names[is_shared] = [
        x if y is None else f"{x}_{y}"
        for x, y in zip(labels[is_shared], identifiers[is_shared], strict=True)
    ]
    return pd.Series(names, labels.index, object, labels.name)


def exclude_rows(table: pd.DataFrame, mask: Any, description: str) -> pd.DataFrame:
    """Drop the rows in ``mask``, and count them in a note that ends with ``description``."""
    if not (mask := np.asarray(mask, bool)).any():
        return table
    if mask.all():
        raise InputError(f"The table has only rows {description}. Check that it is the right one.")
    return add_note(table[~mask], f"Excluded {mask.sum():,} row(s) {description}.")


def add_note(table: pd.DataFrame, note: str) -> pd.DataFrame:
    """Append a note to the table's own, in place, and return the table."""
    table.attrs = table.attrs | {NOTES: [*table.attrs.get(NOTES, ()), note]}
    return table


def _encode_labels(
    table: pd.DataFrame, name: str, options: Mapping[str, Any]
) -> tuple[np.ndarray, list[str]]:
    codes, labels = pd.factorize(normalize_labels(table[name]))
    if (codes < 0).any():
        raise InputError(
            f"Column {name!r} is empty in {describe_row(table.index, codes < 0)}, so that "
            "measurement cannot be assigned. Fill it in, or drop the row."
        )
    if "identifiers" not in options and (duplicates := find_near_duplicates(labels)):
        raise InputError(
            f"Column {name!r} has the labels {format_name_list(duplicates)}. Spell them alike or, "
            f"if they differ, set {format_option('identifiers')}."
        )
    return codes.astype(np.int64), labels.tolist()


def _raise_repeat_error(
    table: pd.DataFrame, layout: LongLayout, rows: np.ndarray, values: np.ndarray
) -> None:
    first, second = rows[0], rows[np.argmax(values[rows] != values[rows[0]])]
    sample = ", ".join(str(table[name].iloc[first]) for name in layout.sample)
    locations = [f"{values[x]:g} in {describe_row(table.index[x:], True)}" for x in (first, second)]
    raise InputError(
        f"Sample {sample!r} has two values of {table[layout.marker].iloc[first]!r}: "
        f"{' and '.join(locations)}. If they are of different samples, add the visit or the plate "
        f"to `sample`; if they are replicates, set {format_option('repeats')}."
    )


def _find_sample_rows(
    column: pd.Series, samples: np.ndarray, is_required: bool
) -> np.ndarray | None:
    """Return a row that holds each sample's value, or None if the column varies within one."""
    codes = pd.factorize(column)[0]
    source_rows, observed = np.empty(samples.max() + 1, int), np.flatnonzero(codes >= 0)
    source_rows[samples] = np.arange(samples.size)
    source_rows[samples[observed]] = observed
    if not (differs := (codes >= 0) & (codes != codes[source_rows][samples])).any():
        return source_rows
    if is_required:
        raise InputError(
            f"Column {column.name!r} has two values for the sample in "
            f"{describe_row(column.index, differs)}. Correct it or, if those are different "
            "samples, add the column to `sample`."
        )
    return None
