"""Reading columns as numbers, labels or times, with errors that name the cell."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jaxsel.data.identifiers import normalize_labels, sort_levels
from jaxsel.data.options import CHOICES, OPTIONS, format_option
from jaxsel.errors import InputError, format_name_list, suggest_closest_name

YEAR = pd.Timedelta(days=365.25)
EPOCH = pd.Timestamp(0, tz="UTC")
FILE_ROW = "data row"  # The index name of a table from a file, for error messages.
_DAY = r"\d{1,4}[-/. ]+\d\d?[-/. ]+\d{1,4}|\d{5,8}"
_PATTERNS = {"ymd": "%Y%m%d", "dmy": "%d%m%Y", "mdy": "%m%d%Y", "ym": "%Y%m", "yw": "%G%V%u"}
# Cells that state their own order: pandas' name of the format, and what they start with.
_EXPLICIT = {
    "ISO8601": r"\d{4}(?:[-/]\d|\.\d+\.)",
    "mixed": r"\d{1,4}[-/. ]*[A-Za-z]{3,9}[-/., ]*\d\d|[A-Za-z]{3,9}\.? \d\d?,? \d{4}",
}


def check_column(table: pd.DataFrame, name: str, role: str) -> None:
    """Raise unless the table has the column."""
    if name not in table.columns:
        raise InputError(
            f"The table has no column {name!r}, given as {role}."
            f"{suggest_closest_name(name, table.columns)} Use one of {format_name_list(table)}."
        )


def describe_row(index: pd.Index, mask: Any) -> str:
    """Describe the first row in ``mask`` by its row number in the file, or by its index."""
    (label,) = index[[np.argmax(mask)]].tolist()
    return f"{FILE_ROW} {label}" if index.name == FILE_ROW else f"the row with index {label!r}"


def is_numeric_column(column: pd.Series) -> bool:
    """Tell whether a column is numeric, or is text that was clearly meant to be."""
    if not types.is_string_dtype(dtype := column.infer_objects().dtype):
        return types.is_numeric_dtype(dtype)
    # "0,5", "12%", "(3)" and "<0.1" count as numeric, so that `parse_numbers` refuses them.
    cells = column.dropna().astype(str).str.replace(r"[,%<>≤≥$€£()\s]|-$", "", regex=True)
    parsed = pd.to_numeric(cells, errors="coerce")
    # Most values of a low-abundance marker may be "<LOD".
    is_censored = parsed.nunique() > 2 >= cells[parsed.isna()].nunique()
    return 2 * parsed.count() > len(cells) or is_censored


def parse_numbers(table: pd.DataFrame, names: Sequence[str], *, finite: bool = True) -> np.ndarray:
    """Return columns as floats, with NaN where a cell is missing. ``finite`` refuses infinity."""
    if len(names) == 1 and (column := table[names[0]]).dtype.kind in "fiub":
        values = column.to_numpy(float, copy=True, na_value=np.nan)[:, None]
    else:
        block = table[list(names)]
        text_names = [name for name, dtype in block.dtypes.items() if dtype.kind not in "fiub"]
        parsed = {name: _parse_column(block[name]) for name in text_names}
        values = (block.assign(**parsed) if parsed else block).to_numpy(float, na_value=np.nan)
    if finite and (is_inf := np.isinf(values)).any():
        index = int(np.argmax(is_inf.any(axis=0)))
        raise InputError(
            f"Column {names[index]!r} is infinite in {describe_row(table.index, is_inf[:, index])}"
            ", as the log of 0 would be. Replace it with a finite value, or drop the row."
        )
    return values


def _parse_column(column: pd.Series) -> pd.Series:
    parsed = pd.to_numeric(column.astype(str), "coerce")
    is_text = (parsed.isna() & column.notna()).to_numpy()
    for cell in column[is_text][:1]:
        is_number = re.fullmatch(r"[-\d.]*\d,[\d.,]+", str(cell))
        remedy = format_option("decimal") if is_number else format_option("missing", str(cell))
        raise InputError(
            f"Column {column.name!r} must hold numbers, but {describe_row(column.index, is_text)} "
            f"holds {cell!r}. Correct it, or set {remedy}; for a factor, set factors={column.name}."
        )
    return parsed


@dataclass(frozen=True)
class TimeAxis:
    """How a time column becomes numbers: dates count in years, and ``zero`` is subtracted.

    ``dates`` is their format, or False. In older saved fits it is True, and 202401 is a month.
    """

    column: str
    dates: str | bool
    zero: float = 0.0

    @classmethod
    def from_column(cls, column: pd.Series) -> "TimeAxis":
        """Tell from a column's cells, or the stated ``date_format``, whether it holds dates."""
        stated = column.attrs.get(OPTIONS, {}).get("date_format")
        is_small = not stated and types.is_numeric_dtype(column) and not (column > 9999).any()
        is_number = is_small or stated == "number" or types.is_timedelta64_dtype(column)
        return cls(str(column.name), not is_number and _read_dates(column)[0])

    def read(self, table: pd.DataFrame) -> np.ndarray:
        """Return the times, with NaN where missing."""
        column = table[self.column]
        if types.is_timedelta64_dtype(column):
            return (column / YEAR).to_numpy(float) - self.zero
        if self.dates:
            return _read_dates(column, "ym" if self.dates is True else self.dates)[1] - self.zero
        return parse_numbers(table, [self.column])[:, 0] - self.zero

    def locate(self, time: Any, option: str) -> float:
        """Return the time of one number or date, which must be of the column's kind."""
        value = pd.to_numeric(str(time), errors="coerce")
        if self.dates:
            date = pd.to_datetime(str(time), "coerce", format="ISO8601", utc=True)
            is_date = isinstance(time, str | datetime.date | np.datetime64)
            value = (date - EPOCH) / YEAR if is_date else np.nan
        if not np.isfinite(value):
            kind = "a date written year-month-day" if self.dates else "a number"
            raise InputError(f"{option}={time!r} must be {kind}, like column {self.column!r}.")
        return float(value) - self.zero

    def on_axis(self, times: Any) -> Any:
        """Return times in the column's own numbers or, for dates, in decimal years."""
        return times + self.zero + EPOCH.year * bool(self.dates)

    def describe(self, time: float) -> str:
        """Format a time as a date or a number, like the column."""
        time += self.zero
        return str((EPOCH + time * YEAR).round("s").date()) if self.dates else f"{time:.10g}"


def _read_dates(column: pd.Series, fitted_format: str = "") -> tuple[str | bool, np.ndarray]:
    """Return the column's date format and its years, or False if it holds other numbers."""
    stated = column.attrs.get(OPTIONS, {}).get("date_format")
    codes, distinct = pd.factorize(normalize_labels(column))
    cells = pd.Series(distinct, dtype=object)
    expected = stated if stated not in (None, "number") else fitted_format or "ISO8601"
    if not (dates := _parse_dates(cells, expected)).hasnans:
        return expected, np.append(dates, np.nan)[codes]
    formats = [*_EXPLICIT, *([expected] if stated else [*_PATTERNS, "excel"])]
    formats = ["dmy"] if not stated and cells.str.match(r"\d\d?\. ?\d\d?\.").all() else formats
    years = pd.DataFrame({name: _parse_dates(cells, name) for name in formats})
    if not stated and "excel" in years:
        # Serial numbers are suspected only from 1990 to 2040, which few times in days reach.
        years["excel"] = years["excel"].where(years["excel"].between(20, 70))
    _check_no_visit_labels(column, cells[years.isna().all(axis=1)])
    fractions = years.notna().iloc[codes[codes >= 0]].mean()
    best, is_numeric = fractions.idxmax(), int(pd.to_numeric(cells, "coerce").count()) > 0
    if is_numeric and not (stated or fitted_format) and fractions[best] <= 0.5:
        return False, np.empty(0)
    if (is_invalid := years[best].isna().to_numpy()).any():
        raise InputError(
            f"Time column {column.name!r} holds {cells[is_invalid].iloc[0]!r} in "
            f"{describe_row(column.index, codes == is_invalid.argmax())}, which is not a date in "
            f"the column's format. Correct the cell, or set {format_option('date_format')}."
        )
    years = years.dropna(axis=1)
    is_short = is_numeric and (cells.str.len() < 7).all()
    if not stated and (is_short or years.ne(years[best], axis=0).any(axis=None)):
        choices = [x for x in years if x in CHOICES["date_format"]] + ["number"] * is_numeric
        option = format_option("date_format", *choices)
        raise InputError(
            f"Time column {column.name!r} holds {cells.iloc[0]!r}, whose unit or order of day and "
            f"month is ambiguous. Write year-month-day, or set {option}."
        )
    return best, np.append(years[best], np.nan)[codes]


def _check_no_visit_labels(column: pd.Series, undated_cells: pd.Series) -> None:
    """Raise if words such as ``Baseline`` fill too many rows to be typing errors."""
    is_word = (
        undated_cells.str.contains(r"[^\W\d_]") & pd.to_numeric(undated_cells, "coerce").isna()
    )
    labels = sort_levels(undated_cells[is_word])
    if labels and normalize_labels(column).isin(labels).sum() > max(1, len(column) / 20):
        raise InputError(
            f"Time column {column.name!r} holds labels ({format_name_list(labels, 3)}), but a time "
            "is a number or a date. To compare the visits, give the column as a factor instead, "
            "in `covariates` or in fit_differential's `terms`. For a trend, add a numeric column, "
            "such as weeks since baseline, and give that as `time`. If a label means that the time "
            f"is unknown, set {format_option('missing', labels[0])}."
        )


def _parse_dates(cells: pd.Series, date_format: str) -> pd.Series:
    """Return years since 1970, or NaN for a cell that is not a date in this format."""
    if date_format == "excel":
        return (pd.to_numeric(cells.where(cells.str.match(r"\d{5}\b")), "coerce") - 25569) / 365.25
    if date_format in _EXPLICIT:
        return _convert_to_years(cells.where(cells.str.match(_EXPLICIT[date_format])), date_format)
    pattern, shape = _PATTERNS[date_format], _DAY if len(date_format) == 3 else r"\d{4}[-W]*\d\d"
    cells = cells.str.replace(r"^(\d{8})(\d\d)(\d\d)(\d\d)?$", r"\1 \2:\3:\4", regex=True)
    parts = cells.str.rstrip(":").str.extract(rf"^({shape})((?:[ T]+\d\d?:\d\d.*)?)$").fillna("")
    digits = parts[0].str.replace(r"\b(\d|\d{5}|\d{7})\b", r"0\1", regex=True)
    digits = digits.str.replace(r"\D", "", regex=True) + "1" * (date_format == "yw")
    if shape == _DAY:
        width = max(8, 6, key=digits.str.len().tolist().count)
        digits = digits.where(digits.str.len() == width)
        pattern = pattern.replace("%Y", "%y") if width == 6 else pattern
    return _convert_to_years(digits, pattern) + _convert_to_years("1970-01-01" + parts[1], "mixed")


def _convert_to_years(cells: pd.Series, pattern: str) -> pd.Series:
    dates = pd.to_datetime(cells, "coerce", format=pattern, utc=True)
    return (dates.where(dates.dt.year.between(1900, 2100)) - EPOCH) / YEAR
