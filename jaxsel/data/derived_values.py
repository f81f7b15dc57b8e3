"""Recognizing the rows and columns that a spreadsheet or a program added to the data."""

import re

import numpy as np
import pandas as pd

from jaxsel.data.columns import describe_row
from jaxsel.data.options import format_option
from jaxsel.errors import InputError

MAX_SUMMARY_ROWS = 6
# A row is a summary if an observation would match as closely with less than this probability.
MAX_MATCH_PROBABILITY = 1e-5
# A summary's values may be out of date.
_SUMMARY_LABEL = r"(?i)(grand )?(totals?|sum|mean|average|median|sd|stdev|std|sem)( ?\(.*\))?:?"


def find_row_counters(sample: pd.DataFrame) -> list[str]:
    """Return the columns that number the rows, which may since have been filtered or sorted.

    ``sample`` is the result of ``sample_numeric_columns``.
    """
    counters = []
    for name, cells in zip(sample.columns, sample.to_numpy().T, strict=True):
        if np.isfinite(cells).all() and not (cells % 1).any():
            max_span = len(cells) * (5 if (np.diff(cells) >= 0).all() else 1)
            is_dense = len(cells) >= 10 and np.ptp(cells) < max_span
            if is_dense or re.fullmatch(r"X(\.\d+)?|index|level_0", name):
                counters += [name] * pd.Index(cells).is_unique
    # Ranks are permutations too, but then most columns are.
    return counters if len(counters) <= max(2, sample.shape[1] / 2) else []


def check_no_summary_row(table: pd.DataFrame, sample: pd.DataFrame) -> None:
    """Raise if a row holds the totals, means or medians of other rows."""
    first = table.iloc[:, 0]
    labels = {row: str(first.array[row]) for row in range(len(first))[-MAX_SUMMARY_ROWS:]}
    rows = [
        row
        for row, label in labels.items()
        if re.fullmatch(_SUMMARY_LABEL, label) and first.eq(label).sum() == 1
    ]
    values = sample.to_numpy()
    # A median of no values would warn, and filtering warnings is not safe in a sweep's threads.
    values = values[:, np.isfinite(values[:1000]).any(axis=0)]
    with np.errstate(all="ignore"):
        rows += _find_summary_rows(values) if values.size else []
    for row in rows[:1]:
        raise InputError(
            f"{describe_row(table.index[row:], True).capitalize()}, {str(first.iloc[row])!r}, sums "
            "up or averages the other rows. Delete it or, if it is an observation, set "
            f"{format_option('summary_rows')}."
        )


def _find_summary_rows(values: np.ndarray) -> list[int]:
    """Compare a few candidate rows with the rows above them, and with all others."""
    sums, counts = np.nancumsum(values, axis=0), np.isfinite(values).cumsum(axis=0)
    sums[counts < 3] = np.nan
    first_subtotal = np.isclose(2 * values[:10_000], sums[:10_000], 1e-3).sum(axis=1).argmax()
    largest = np.nansum(np.abs(values), axis=1).argmax()
    rows = np.unique([0, first_subtotal, largest, *range(len(values))[-MAX_SUMMARY_ROWS:]])
    # On short columns, `nanmedian` takes ten times as long.
    compute_median = np.median if np.isfinite(values).all() else np.nanmedian
    cells, median = values[rows], compute_median(values, axis=0)
    scale = compute_median(np.abs(values[:1000] - median), axis=0)
    tie_fraction = ((values[:1000, None] == cells).sum(axis=0) - 1) / len(values[:1000])
    # A subject's constant columns equal their own mean, and repeat the row above.
    tie_fraction[cells == values[rows - 1]] = 1
    rounding_error = 0.51 * 10.0 ** -sum(cells.round(digits) != cells for digits in range(9))
    # A total may skip a few columns. A mean may not, since a mean-imputed row skips the response.
    statistics = [(sums[stop] - cells, 0.7) for stop in (rows, -1)] + [(median, 1.0)]
    statistics += [((sums[stop] - cells) / (counts[stop] - 1), 1.0) for stop in (rows, -1)]
    is_summary = np.zeros(len(rows), bool)
    for statistic, min_fraction in statistics:
        distance = np.abs(statistic - median)
        tolerance = np.maximum(rounding_error, 1e-3 * distance)
        probability = np.maximum(tolerance / (scale + distance), tie_fraction).clip(1e-4)
        is_match = (probability < 0.25) & (np.abs(cells - statistic) <= tolerance)
        is_unlikely = probability.prod(axis=1, where=is_match) < MAX_MATCH_PROBABILITY
        is_summary |= is_unlikely & (is_match.sum(1) >= min_fraction * (probability < 0.25).sum(1))
    return rows[is_summary].tolist()


def sample_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the first and the last few numeric columns, as floats."""
    indices = np.flatnonzero([dtype.kind in "fiu" for dtype in table.dtypes.tolist()])
    count = 10 if len(table) < 10_000 else 3
    return table.take(np.union1d(indices[:count], indices[-count:]), axis=1).astype(float)
