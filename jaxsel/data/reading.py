"""Reading a table, with distinct text column names, from a file or an object."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from jaxsel.data.columns import FILE_ROW, check_column
from jaxsel.data.derived_values import (
    check_no_summary_row,
    find_row_counters,
    sample_numeric_columns,
)
from jaxsel.data.formats import check_size, convert_anndata, read_file
from jaxsel.data.names import check_distinct, flatten_names, match_column_names
from jaxsel.data.options import (
    ANNOTATIONS,
    LAYOUT,
    LAYOUT_OPTIONS,
    LIMITS,
    NOTES,
    OPTIONS,
    DetectionLimits,
    parse_option,
)
from jaxsel.data.platforms.conversion import convert_to_samples
from jaxsel.data.roles import Names, as_list
from jaxsel.data.terms import convert_to_factor
from jaxsel.data.value_parsing import parse_text_columns
from jaxsel.errors import InputError
from jaxsel.files import PathLike

# An AnnData is accepted too.
Data: TypeAlias = pd.DataFrame | PathLike
MAX_COPIED_CELLS = 10_000_000


def read_table(
    data: Data, *, text: Sequence[str | None] = (), names: Any = (), **options: Any
) -> pd.DataFrame:
    """Read a table as every jaxsel function does.

    The files of Olink, DIA-NN and MaxQuant become one row per sample; see docs/platforms.md.

    Parameters
    ----------
    data
        A DataFrame, an AnnData, or the path of a CSV, TSV, Excel, Parquet, R or .h5ad file.
        ``"book.xlsx::visits"`` names a sheet, an R object or an AnnData layer.
    text
        Columns to read as written, so that 007 is not 7.
    names
        Other columns that the caller will use. A header that differs from one of these or of
        ``text`` only in case or spacing takes that spelling.
    options
        Options that resolve ambiguous input; see docs/data.md. A path can carry them too, as in
        ``"visits.csv::decimal=comma::date_format=dmy"``.
    """
    return read_samples(data, text, names, options)


def pivot_markers(
    data: Data,
    *,
    sample: Names | None = None,
    marker: str | None = None,
    value: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Convert a table with one row per measurement to one with a row per sample.

    Each marker becomes a column, in which an absent measurement is missing. Other columns are kept
    if they are constant within each sample, and are not default markers.

    Parameters
    ----------
    data, options
        As for ``read_table``. ``repeats="mean"`` averages repeated measurements that differ,
        which are otherwise refused.
    sample
        The column that identifies a sample, or several, such as the subject and the visit.
    marker, value
        The columns of the marker's name and of its value. For the files of Olink and DIA-NN, all
        three have defaults.
    """
    columns = {"sample": as_list(sample), "marker": marker, "value": value}
    options |= {role: name for role, name in columns.items() if name}
    if isinstance(data, pd.DataFrame) and LAYOUT in data.attrs and marker not in data:
        if any(data.attrs[LAYOUT].get(name) != x for name, x in options.items()):
            raise InputError(
                "The table has one row per sample already, since jaxsel converts a platform's "
                "file as it reads it. Use it as it is, or give pivot_markers the file's path."
            )
        options = {}
    if LAYOUT not in (table := read_table(data, **options)).attrs:
        raise InputError("Name the long table's columns, with `sample`, `marker` and `value`.")
    return table


def read_samples(
    data: Data, text: Any, names: Any, options: dict[str, Any], samples: Sequence[str] = ()
) -> pd.DataFrame:
    """Do the work of ``read_table``. ``samples`` are labels that the header may hold."""
    options = {name: parse_option(name, value) for name, value in options.items()}
    if is_file := isinstance(data, str | os.PathLike):
        path, part, options = _parse_location(os.fspath(data), options)
    as_text = list(flatten_names([options.get("marker"), text]))
    requested = list(flatten_names([text, names]))
    layout = [options.get(role) for role in ("sample", "marker", "value")]
    names = [*flatten_names(layout), *requested, *samples]
    if is_file:
        data = _read_path(path, part, as_text, names, options)
    elif hasattr(data, "obs") and hasattr(data, "to_df"):
        data = convert_anndata(data)
    if not isinstance(data, pd.DataFrame):
        kind = type(data).__name__
        raise InputError(f"data must be a pandas DataFrame, an AnnData or a path, not {kind}.")
    check_size(len(data), data.shape[1], bytes_per_cell=0)
    for level in set(data.index.names).intersection(names).difference(data.columns):
        data = data.assign(**{level: data.index.get_level_values(level)})
        data = data.rename_axis(index={level: None})
    # A deep copy merges the columns into blocks, which are faster, but it doubles the memory.
    table = data if is_file else data.copy(deep=data.size <= MAX_COPIED_CELLS)
    table.columns = header = match_column_names(list(map(str, data.columns.tolist())), names)
    check_distinct(header)
    lasting_options = {name: x for name, x in options.items() if name not in LAYOUT_OPTIONS}
    table.attrs = data.attrs | {OPTIONS: data.attrs.get(OPTIONS, {}) | lasting_options}
    if options.keys() & {"decimal", "missing"}:
        table = table.mask(table.isin(pd.to_numeric(options.get("missing", []), "coerce")))
        table = parse_text_columns(table, as_text, options)
    if is_file:
        if table.index.name != FILE_ROW:
            table.index = pd.RangeIndex(1, len(table) + 1, name=FILE_ROW)
        has_blank_start = table.iloc[:, :1].isna().any(axis=None)
        if has_blank_start and (is_empty := table.isna().all(axis=1)).any():
            table, note = table[~is_empty], f"Skipped {is_empty.sum():,} row(s) with no values."
            table.attrs[NOTES] = [*table.attrs.get(NOTES, ()), note]
    if table.empty:
        raise InputError("The table has no rows. Check that it is the right one.")
    options = table.attrs[OPTIONS] | options
    converted = convert_to_samples(table, options, requested, set(samples))
    if converted is not table:
        table = _respell_converted(converted, names)
    for name in lasting_options.get("factors", ()):
        check_column(table, name, "one of `factors`")
        table = table.assign(**{name: convert_to_factor(table[name])})
    sample = sample_numeric_columns(table)
    if "summary_rows" not in table.attrs[OPTIONS]:
        check_no_summary_row(table, sample)
    table.attrs[ANNOTATIONS] = [*table.attrs.get(ANNOTATIONS, ()), *find_row_counters(sample)]
    return table


def _respell_converted(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Spell the markers, which are now columns, as in ``names``."""
    header = match_column_names(old_header := table.columns.tolist(), names)
    check_distinct(header)
    if LIMITS in table.attrs and header != old_header:
        spellings = dict(zip(old_header, header, strict=True))
        limits = table.attrs[LIMITS].items()
        table.attrs[LIMITS] = DetectionLimits({spellings[name]: x for name, x in limits})
    table.columns = header
    return table


def _parse_location(
    location: str, options: dict[str, Any]
) -> tuple[Path, str | None, dict[str, Any]]:
    """Split ``file::part::option=value``, and add those options to ``options``."""
    name, *suffixes = [location] if Path(location).exists() else location.split("::")
    pairs = [suffix.split("=", 1) for suffix in suffixes if "=" in suffix]
    options = {**options, **{key: parse_option(key, value) for key, value in pairs}}
    part = next((suffix for suffix in suffixes if "=" not in suffix), None)
    if not (path := Path(name).expanduser()).is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    return path, part or None, options


def _read_path(
    path: Path, part: str | None, as_text: list[str], names: list[str], options: dict[str, Any]
) -> pd.DataFrame:
    try:
        return read_file(path, part, as_text, names, options)
    except (InputError, MemoryError):
        raise
    # The formats' libraries raise errors of many kinds for a damaged file.
    except Exception as error:
        raise InputError(
            f"Cannot read {path}: {str(error).strip().rstrip('.') or type(error).__name__}. Check "
            "that its suffix matches its contents, or save it again as CSV."
        ) from error
