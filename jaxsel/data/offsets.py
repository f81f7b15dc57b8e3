"""The offset: a known term of the linear predictor, such as the logarithm of an exposure."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel.data.columns import check_column, describe_row, parse_numbers
from jaxsel.errors import InputError

# Logarithms that differ by this much belong to exposures that differ by a factor of 10^13.
MAX_LOG_EXPOSURE_RANGE = 30


class OffsetTerm(NamedTuple):
    """The offset's column, and whether the offset is that column's natural logarithm."""

    column: str
    takes_log: bool = False


def parse_offset(table: pd.DataFrame, name: str) -> OffsetTerm:
    """Resolve a column's name, or ``log(name)`` if no column is called that."""
    match = None if name in table.columns else re.fullmatch(r"log\((.+)\)", name)
    term = OffsetTerm(match[1].strip(), takes_log=True) if match else OffsetTerm(name)
    check_column(table, term.column, "the offset")
    return term


def read_offset(table: pd.DataFrame, term: OffsetTerm) -> np.ndarray:
    """Return each row's offset, or raise if one is missing or infinite."""
    check_column(table, term.column, "the offset")
    values = parse_numbers(table, [term.column])[:, 0]
    if (is_missing := np.isnan(values)).any():
        raise InputError(
            f"The offset {term.column!r} is missing in {describe_row(table.index, is_missing)}. "
            f"Fill it in: {int(term.takes_log)} gives the rate per unit of exposure."
        )
    if term.takes_log and (is_invalid := values <= 0).any():
        raise InputError(
            f"The exposure {term.column!r} is {values[is_invalid][0]:g} in "
            f"{describe_row(table.index, is_invalid)}, which has no logarithm. Drop that row."
        )
    return np.log(values) if term.takes_log else values


def check_log_exposure(offset: np.ndarray, term: OffsetTerm) -> None:
    """Raise if the offset of a count model is evidently an exposure, and not its logarithm."""
    low, high = offset.min(), offset.max()
    is_whole = 0 < low < high and not (offset % 1).any()
    if not term.takes_log and (is_whole or high - low > MAX_LOG_EXPOSURE_RANGE):
        raise InputError(
            f"The offset {term.column!r} has {'whole numbers' if is_whole else 'values'} from "
            f"{low:g} to {high:g}, as an exposure would, but an offset is the exposure's "
            f"logarithm. Give offset='log({term.column})'."
        )
