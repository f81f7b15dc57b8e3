"""Olink's long tables: Target, Flex, Explore and Reveal, in NPX or quantified."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.columns import parse_numbers
from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.options import ANNOTATIONS, LIMITS, DetectionLimits, format_option
from jaxsel.data.pivot import (
    LongLayout,
    add_note,
    exclude_rows,
    name_markers,
    pivot_long_table,
    resolve_layout,
)
from jaxsel.data.platforms.headers import find_column, index_by_key, to_key
from jaxsel.errors import InputError

# The columns that may hold the detection limit, for each column of values.
LIMIT_KEYS = {
    "npx": ("lod", "lodnpx", "maxlod", "platelod"),
    "quantifiedvalue": ("lodquant", "platelod"),
    "pcnormalizednpx": ("pcnormalizedlod",),
}
# Columns that describe an assay or a measurement, or number the wells, and so no sample.
TECHNICAL_KEY = (
    r"index|olinkid|uniprot(id)?|assay(type|qc|warning)?|panel.*|block|missingfreq|unit|count"
    r"|normalization|(max|plate|below|nc|fixed)?(pcnormalized)?lod(npx|quant)?|[lu]loq|(plate)?lql"
    r"|(ext|pcnormalized)?npx|quantifiedvalue|qcdeviation.*|adjfactor|.*version"
)
# Samples such as "Control 1" may be a study's own, unless they repeat on each plate.
_CONTROL_NAME = r"CONTROL_SAMPLE|(?:NEG|NEGATIVE|PLATE|SAMPLE)_(?:CTRL|CONTROL)|IPC(?![A-Z])"
_POSSIBLE_CONTROL_NAME = r"(?i).*(?:control|ctrl)"
_CONTROL_ASSAY = r"(?i)(?:inc|det|ext|amp)[a-z]* (?:ctrl|control)"
_NO_VALUE = r"(?i)<.*|no data"


def convert_olink(
    table: pd.DataFrame, options: Mapping[str, Any], requested: Collection[str]
) -> pd.DataFrame:
    """Return one row per study sample, and one column per assay."""
    columns = index_by_key(table.columns)
    assay, identifier = (find_column(columns, *x) for x in (("assay", "olinkid"), ("olinkid",)))
    value = find_column(columns, *LIMIT_KEYS)
    is_technical = pd.Series(list(map(to_key, table.columns))).str.fullmatch(TECHNICAL_KEY)
    technical = table.columns[is_technical.to_numpy(bool)].tolist()
    if value in requested and "value" not in options:
        return _keep_single_assay(table, identifier or assay, value, technical)
    sample = find_column(columns, "sampleid")
    layout = resolve_layout(table, options, sample=sample, marker=assay, value=value)

    table = exclude_rows(table, _find_control_assays(table, columns), "of Olink's control assays")
    is_control = _find_control_samples(table, columns, layout, options)
    control_count = table.loc[is_control, layout.sample[0]].nunique()
    table = exclude_rows(table, is_control, f"of Olink's {control_count:,} control sample(s)")
    names = table[layout.marker]
    names = names if identifier is None else name_markers(names, table[identifier])
    values, limits, notes = _read_measurements(table, columns, layout.value, options)
    replaced = {layout.marker: names, layout.value: values}
    if (plate := columns.get("plateid")) and plate not in layout.sample:
        replaced[plate] = _combine_plates(table, plate, layout)
    unneeded = set(technical).difference(layout.sample, replaced, requested)
    long_table = table.drop(columns=list(unneeded)).assign(**replaced)
    wide = pivot_long_table(long_table, layout, options, requested)
    if "below_lod" in options:
        # An assay with no value below its limit has none, so that its failures are not censored.
        largest = pd.Series(limits).groupby(normalize_labels(names).to_numpy()).max().dropna()
        wide.attrs[LIMITS] = DetectionLimits(largest.to_dict())
    marker_count = wide.shape[1] - len(wide.attrs[ANNOTATIONS])
    summary = f"Read Olink's {layout.value} of {marker_count:,} assays in {len(wide):,} samples."
    return add_note(wide, " ".join([summary, *notes]))


def _keep_single_assay(
    table: pd.DataFrame, assay: Any, value: Any, technical: list[str]
) -> pd.DataFrame:
    """With one assay, the long table has one row per sample, and its value may have a role."""
    if (count := table[assay].nunique()) > 1:
        raise InputError(
            f"Column {value!r} holds Olink's values of {count:,} assays, which become one column "
            "each. Name assays instead or, to analyse the rows as they are, set "
            f"{format_option('platform')}."
        )
    table.attrs[ANNOTATIONS] = [*table.attrs.get(ANNOTATIONS, ()), *technical]
    return table


def _match_labels(table: pd.DataFrame, name: str | None, pattern: str) -> np.ndarray:
    """Tell which cells of a column, if the table has it, start with ``pattern``."""
    if name is None:
        return np.zeros(len(table), bool)
    codes, labels = pd.factorize(normalize_labels(table[name]))
    return np.append(pd.Series(labels, dtype=object).str.match(pattern).astype(bool), False)[codes]


def _find_control_assays(table: pd.DataFrame, columns: Mapping[str, str]) -> np.ndarray:
    is_typed = _match_labels(table, columns.get("assaytype"), r"(?i).*ctrl")
    return is_typed | _match_labels(table, columns.get("assay"), _CONTROL_ASSAY)


def _find_control_samples(
    table: pd.DataFrame, columns: Mapping[str, str], layout: LongLayout, options: Mapping[str, Any]
) -> np.ndarray:
    sample, sample_type = columns.get("sampleid"), columns.get("sampletype")
    # A column of that name may instead be the user's own, with values such as "Plasma".
    if _match_labels(table, sample_type, r"SAMPLE$").any():
        return _match_labels(table, sample_type, r".*CONTROL")
    is_control = _match_labels(table, sample, _POSSIBLE_CONTROL_NAME)
    if is_control.any():
        is_repeat = table.duplicated([*layout.sample, columns.get("olinkid", layout.marker)])
        is_named = is_control | _match_labels(table, sample, _CONTROL_NAME)
        # If other samples repeat too, these may be the replicates of a study's control group.
        repeated = [] if is_repeat[~is_named].any() else table.loc[is_repeat, sample].unique()
        is_control = table[sample].isin(repeated).to_numpy() & ("repeats" not in options)
    return is_control | _match_labels(table, sample, _CONTROL_NAME)


def _read_numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """Quantified exports write cells such as ``< LLOQ`` and ``No Data``, which are missing."""
    column = table[name]
    if column.dtype.kind not in "fiu":
        column = column.mask(_match_labels(table, name, _NO_VALUE))
    return parse_numbers(column.to_frame(), [name])[:, 0]


def _read_measurements(
    table: pd.DataFrame, columns: Mapping[str, str], value: str, options: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return each row's value, its detection limit if it is below that, and notes on quality."""
    values, limit = (
        _read_numbers(table, value),
        find_column(columns, *LIMIT_KEYS.get(to_key(value), ())),
    )
    if limit is None and "below_lod" in options:
        raise InputError(
            f"below_lod=missing needs a column LOD with the detection limits of {value!r}. Add "
            "it, as OlinkAnalyze's olink_lod does, or leave out the option."
        )
    limits = np.full(len(table), np.nan) if limit is None else _read_numbers(table, limit)
    flags = [columns.get(key) for key in ("qcwarning", "sampleqc", "assayqc", "assaywarning")]
    has_failed, has_warning = (
        np.any([_match_labels(table, name, pattern) for name in flags], axis=0) & ~np.isnan(values)
        for pattern in (r"(?i)fail|excluded", r"(?i).*warn")
    )
    is_below, is_masked = (values < limits) & ~has_failed, "below_lod" in options
    counts = {
        "failed quality control and are taken as missing": has_failed.sum(),
        "have a quality warning and are kept": (has_warning & ~has_failed).sum(),
        f"are below the detection limit and are {'taken as missing' if is_masked else 'kept'}": (
            is_below.sum()
        ),
    }
    notes = [f"{count:,} value(s) {outcome}." for outcome, count in counts.items() if count]
    text_column = None if table[value].dtype.kind in "fiu" else value
    limits = np.where(is_below | _match_labels(table, text_column, "<"), limits, np.nan)
    return np.where(has_failed | (is_below & is_masked), np.nan, values), limits, notes


def _combine_plates(table: pd.DataFrame, plate: str, layout: LongLayout) -> Any:
    """Each panel has its own plates, so a sample's batch is the combination of its plates."""
    samples = table.groupby(layout.sample, dropna=False, observed=True).ngroup().to_numpy()
    pairs = pd.DataFrame({"sample": samples, "plate": normalize_labels(table[plate]).array})
    plates = pairs.dropna().drop_duplicates().sort_values("plate").groupby("sample")["plate"]
    return plates.agg(" + ".join).reindex(samples).array
