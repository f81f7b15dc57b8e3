"""The protein tables of MaxQuant and DIA-NN. In both, a quantity of 0 means not detected."""

import re
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.columns import check_column, describe_row, parse_numbers
from jaxsel.data.derived_values import check_no_summary_row, sample_numeric_columns
from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.names import is_unnamed
from jaxsel.data.options import ANNOTATIONS, LIMITS, DetectionLimits, format_option
from jaxsel.data.pivot import (
    LongLayout,
    add_note,
    assemble_samples,
    exclude_rows,
    name_markers,
    pivot_long_table,
    resolve_layout,
)
from jaxsel.data.platforms.headers import RAW_FILE_SUFFIX, find_column, index_by_key, to_key
from jaxsel.errors import InputError, format_name_list

# The prefixes of MaxQuant's columns by sample, in order of preference.
MAXQUANT_QUANTITIES = (
    "Reporter intensity corrected",
    "Reporter intensity",
    "LFQ intensity",
    "Intensity",
    "iBAQ",
    "Top3",
)
# The keys of the columns that flag a row, and the prefix of its leading identifier.
EXCLUDED_PROTEINS = {
    "of decoys": (("reverse", "decoy"), "REV__"),
    "of contaminants": (("potentialcontaminant", "contaminant"), "CON__|Cont_|contam_|cRAP-"),
    "identified only by site": (("onlyidentifiedbysite",), None),
}
# DIA-NN's own report is not filtered at the protein level. These are its recommended thresholds.
DIANN_MAX_Q_VALUES = dict.fromkeys(
    ("qvalue", "globalqvalue", "globalpgqvalue", "libqvalue", "libpgqvalue"), 0.01
) | {"pgqvalue": 0.05}
DIANN_ANNOTATION_KEYS = {
    *("proteingroup", "proteinids", "proteinnames", "genes", "firstproteindescription"),
    *("nsequences", "nproteotypicsequences", "proteotypic", "strippedsequence"),
    *("modifiedsequence", "precursorcharge", "precursorid"),
}


def convert_maxquant(
    table: pd.DataFrame, options: Mapping[str, Any], samples: Collection[str]
) -> pd.DataFrame:
    """Transpose one quantity of ``proteinGroups.txt``.

    Columns whose whole names are among ``samples`` choose that quantity, and keep those names.
    """
    quantities, columns = _group_maxquant_columns(table.columns.tolist()), index_by_key(table)
    has_flags = any(key in columns for keys, _ in EXCLUDED_PROTEINS.values() for key in keys)
    named = [x for x in table.columns if x in samples]
    quantity = next((name for name, x in quantities.items() if x.keys() & named), None)
    if "value" in options:
        matches = (x for x in quantities if to_key(x).startswith(to_key(options["value"])))
        exact = index_by_key(quantities).get(to_key(options["value"]))
        if (quantity := exact or next(matches, None)) is None:
            raise InputError(
                f"The MaxQuant table has no columns of {options['value']!r} by sample. Set value "
                f"to one of {format_name_list(quantities)}."
            )
    elif quantity is None and named and (has_flags or quantities):
        # The user has renamed the columns. Without MaxQuant's own, the table may be any matrix.
        quantities, quantity = {"intensity": dict(zip(named, named, strict=True))}, "intensity"
    if (quantity := quantity or next(iter(quantities), None)) is None:
        return table
    labels = quantities[quantity]
    labels = {x: x for x in labels} if labels.keys() & named else labels
    identifier = find_column(columns, "proteinids", "majorityproteinids")
    return _transpose(table, identifier, labels, options, f"MaxQuant's {quantity}")


def convert_diann_matrix(
    table: pd.DataFrame, options: Mapping[str, Any], samples: Collection[str]
) -> pd.DataFrame:
    """Transpose a matrix. A sample is named as its run, unless ``samples`` has its file's path."""
    paths = [x for x in table.columns if to_key(x) not in DIANN_ANNOTATION_KEYS]
    paths = [x for x in paths if RAW_FILE_SUFFIX.search(x)] or [
        x for x in paths if table[x].dtype.kind in "fiu" and not is_unnamed(x)
    ]
    runs = [RAW_FILE_SUFFIX.sub("", PureWindowsPath(path).name) for path in paths]
    if any(path in samples for path in paths) or len(set(runs)) < len(runs):
        runs = paths
    identifier = find_column(index_by_key(table.columns), "precursorid", "proteingroup", "genes")
    labels = dict(zip(paths, runs, strict=True))
    return _transpose(table, identifier, labels, options, "DIA-NN's quantity") if paths else table


def convert_diann_report(
    table: pd.DataFrame, options: Mapping[str, Any], requested: Collection[str]
) -> pd.DataFrame:
    """Pivot the main report, in which each precursor's row repeats its protein group's quantity."""
    columns = index_by_key(table.columns)
    sample = [find_column(columns, "run", "filename")]
    sample += [x for x in [columns.get("channel")] if x and table[x].nunique() > 1]
    value = find_column(columns, "pgmaxlfq", "pgnormalised", "pgquantity")
    marker = columns["proteingroup"]
    layout = resolve_layout(table, options, sample=sample, marker=marker, value=value)
    limits = {columns[key]: x for key, x in DIANN_MAX_Q_VALUES.items() if key in columns}
    is_uncertain = (parse_numbers(table, list(limits)) > list(limits.values())).any(axis=1)
    table = exclude_rows(table, is_uncertain, "with a q-value above DIA-NN's recommended limits")
    is_blank = normalize_labels(table[layout.marker]).isna()
    table = exclude_rows(table, is_blank, f"with no {layout.marker}")
    table = _exclude_proteins(table, marker)
    values = parse_numbers(table, [layout.value])[:, 0]
    table = table.assign(**{layout.value: np.where(values == 0, np.nan, values)})
    wide = pivot_long_table(table, layout, options, requested)
    return _add_summary(wide, f"DIA-NN's {layout.value}")


def _group_maxquant_columns(header: list[str]) -> dict[str, dict[str, str]]:
    """Return, for each quantity that the table has, the sample of each of its columns."""
    quantities = {}
    for quantity in MAXQUANT_QUANTITIES:
        prefix = quantity.replace(" ", "[ ._]")
        pattern = re.compile(rf"(?i){prefix}[ ._](?!(?:corrected|count|peptides)(?:$|[ ._]))(.+)")
        labels = {name: match[1] for name in header if (match := pattern.fullmatch(name))}
        # "Intensity L" is the sum of a label over experiments, if there is an "Intensity L A".
        channel = r"\d+" if quantity.startswith("Reporter") else "[LMH]"
        summed = {m[1] for x in labels.values() if (m := re.match(rf"({channel})[ .]", x))}
        if labels := {name: label for name, label in labels.items() if label not in summed}:
            quantities[quantity] = labels
    return quantities


def _exclude_proteins(table: pd.DataFrame, identifier: str) -> pd.DataFrame:
    columns = index_by_key(table.columns)
    for description, (keys, prefix) in EXCLUDED_PROTEINS.items():
        mask = np.zeros(len(table), bool)
        for name in filter(None, map(columns.get, keys)):
            mask |= normalize_labels(table[name]).isin(["+", "1", "True"]).to_numpy()
        if prefix is not None:
            codes, labels = pd.factorize(table[identifier])
            mask |= np.array([*(bool(re.match(prefix, str(x))) for x in labels), False])[codes]
        table = exclude_rows(table, mask, description)
    return table


def _transpose(
    table: pd.DataFrame,
    identifier: Any,
    labels: Mapping[str, str],
    options: Mapping[str, Any],
    quantity: str,
) -> pd.DataFrame:
    """Return a row for each column in ``labels``, from a table with one row per marker."""
    check_column(table, marker := options.get("marker", identifier), "the marker")
    if "summary_rows" not in options:
        check_no_summary_row(table, sample_numeric_columns(table[list(labels)]))
    table = _exclude_proteins(table, index_by_key(table.columns).get("proteingroup", identifier))
    is_blank = normalize_labels(table[identifier]).isna()
    table = exclude_rows(table, is_blank, f"with no {identifier}")
    if (is_repeat := table[identifier].duplicated().to_numpy()).any():
        raise InputError(
            f"Column {identifier!r} repeats {table[identifier][is_repeat].iloc[0]!r} in "
            f"{describe_row(table.index, is_repeat)}. Keep one row; use pivot_markers if there is "
            f"a row per measurement; or set {format_option('platform')}."
        )
    names = name_markers(table[marker], table[identifier]).tolist()
    values = parse_numbers(table, list(labels)).T
    matrix, annotations = np.where(values == 0, np.nan, values), {"sample": list(labels.values())}
    layout = LongLayout(list(annotations), marker, quantity)
    return _add_summary(assemble_samples(table, layout, annotations, matrix, names), quantity)


def _add_summary(table: pd.DataFrame, quantity: str) -> pd.DataFrame:
    """Note what was read, and that a missing value means not detected."""
    markers = table.iloc[:, len(table.attrs[ANNOTATIONS]) :]
    table.attrs[LIMITS] = DetectionLimits.fromkeys(markers.columns, np.nan)
    values = markers.to_numpy()
    return add_note(
        table,
        f"Read {quantity} of {values.shape[1]:,} markers in {len(table):,} samples. "
        f"{np.isnan(values).mean():.0%} of the values were not detected, and are missing.",
    )
