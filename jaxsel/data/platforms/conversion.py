"""Choosing how a table becomes one row per sample."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from jaxsel.data.options import LAYOUT_OPTIONS
from jaxsel.data.pivot import pivot_long_table, resolve_layout
from jaxsel.data.platforms.headers import find_platform
from jaxsel.data.platforms.mass_spectrometry import (
    convert_diann_matrix,
    convert_diann_report,
    convert_maxquant,
)
from jaxsel.data.platforms.olink import convert_olink
from jaxsel.errors import InputError


def convert_to_samples(
    table: pd.DataFrame,
    options: Mapping[str, Any],
    requested: Collection[str],
    samples: Collection[str],
) -> pd.DataFrame:
    """Convert a platform's table, or a long one that ``options`` describe. Return others as is.

    ``requested`` are the columns that the caller will use, and ``samples`` the labels that a
    join will look for.
    """
    platform = None if "platform" in options else find_platform(table.columns.tolist())
    if platform == "olink":
        return convert_olink(table, options, requested)
    if "below_lod" in options:
        raise InputError("below_lod applies to Olink's files, and this is none. Leave it out.")
    if platform == "diann_report":
        return convert_diann_report(table, options, requested)
    if platform is not None and "sample" not in options:
        convert = convert_maxquant if platform == "maxquant" else convert_diann_matrix
        return convert(table, options, samples)
    if options.keys() & LAYOUT_OPTIONS - {"platform"}:
        return pivot_long_table(table, resolve_layout(table, options), options, requested)
    return table
