"""The file formats of tables. None of their readers runs code from the file."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from jaxsel.data.delimited import parse_table
from jaxsel.data.options import ANNOTATIONS
from jaxsel.errors import InputError, check_choice, format_name_list
from jaxsel.memory import check_memory

MAX_ROWS = 10_000_000
MAX_COLUMNS = 2_000_000
PEAK_BYTES_PER_FILE_BYTE = 6
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
    b"\x28\xb5\x2f": partial(pyarrow.input_stream, compression="zstd"),
}


def read_file(
    path: Path, part: str | None, as_text: Sequence[str], names: Sequence[str], options: dict
) -> pd.DataFrame:
    """Read a file by its suffix. ``part`` names a sheet, an R object or an AnnData layer."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(metadata.num_rows, metadata.num_columns)
        return _reset_index(pd.read_parquet(path))
    if suffix in (".rds", ".rda", ".rdata"):
        from jaxsel.data.r_objects import convert_r_table, find_r_tables

        tables = find_r_tables(_read_bytes(path), path.stem)
        return _reset_index(convert_r_table(_choose_part(tables, part, path, "data frame")))
    if suffix == ".h5ad":
        return convert_anndata(_read_h5ad(path, part), part)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        text = _read_sheet(path, part, options)
        return parse_table(text, as_text, names, {**options, "quotes": "multiline"}, "\t")
    return parse_table(_read_text(path), as_text, names, options)


def check_size(row_count: int, column_count: int, bytes_per_cell: int = 16) -> None:
    """Raise if a table exceeds the limits or the free memory."""
    table = f"A table of {row_count:,} rows and {column_count:,} columns"
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        raise InputError(f"{table} exceeds the limits, {MAX_ROWS:,} and {MAX_COLUMNS:,}. Split it.")
    if required_bytes := bytes_per_cell * row_count * column_count:
        check_memory(table, required_bytes, "Save a smaller table")


def convert_anndata(data: Any, layer: str | None = None) -> pd.DataFrame:
    """Put the observations' annotations beside the variables, which are the default markers."""
    check_size(data.n_obs, data.n_vars)
    if layer is not None:
        check_choice("layer", layer, list(data.layers))
    annotations = _reset_index(data.obs)
    values = (data.to_memory() if data.isbacked else data).to_df(layer)
    table = pd.concat([annotations, values.reset_index(drop=True)], axis=1)
    table.attrs[ANNOTATIONS] = list(map(str, annotations.columns))
    return table


def _reset_index(table: pd.DataFrame) -> pd.DataFrame:
    """Make row labels columns, as a CSV file has them."""
    if isinstance(table.index, pd.RangeIndex) and table.index.name is None:
        return table
    reserved = {None, *table.columns}
    names = [f"Unnamed: {i}" if x in reserved else x for i, x in enumerate(table.index.names)]
    return table.reset_index(names=names, allow_duplicates=True)


def _read_h5ad(path: Path, layer: str | None) -> Any:
    try:
        import anndata
        import h5py
    except ImportError as error:
        raise InputError("An .h5ad file needs the package anndata: pip install anndata.") from error
    with h5py.File(path, locking=False) as file:
        if (matrix := file.get(f"layers/{layer}", file.get("X"))) is not None:
            check_size(*map(int, matrix.attrs.get("shape", getattr(matrix, "shape", (0, 0)))))
    return anndata.read_h5ad(path)


def _read_bytes(path: Path) -> bytes:
    """Return a file's decompressed content, after measuring it without keeping it."""
    with path.open("rb") as file:
        decompressor = _DECOMPRESSORS.get(file.read(3))
    _check_file_size(path, path.stat().st_size)
    if decompressor is None:
        return path.read_bytes()
    with decompressor(path) as first_pass, decompressor(path) as second_pass:
        for size in accumulate(map(len, iter(partial(first_pass.read, 2**24), b""))):
            _check_file_size(path, size)
        return second_pass.read()


def _check_file_size(path: Path, size: int) -> None:
    check_memory(f"Reading {path.name}", PEAK_BYTES_PER_FILE_BYTE * size, "Save a smaller table")


def _read_text(path: Path) -> str:
    from bs4 import UnicodeDammit

    content = _read_bytes(path)
    check_size(content.count(b"\n") - 1, 1)
    encodings = ["utf-8", "windows-1252"]
    text = (content and UnicodeDammit(content, user_encodings=encodings).unicode_markup) or ""
    if "\0" in text:
        raise ValueError("it is not text, or has a NUL character")
    return text


def _read_sheet(path: Path, sheet: str | None, options: dict) -> str:
    """A sheet has titles, gaps and numbers stored as text just as its TSV would."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_file_size(path, sum(member.file_size for member in archive.infolist()))
            # A sheet is read as a dense grid, however few of its cells are filled.
            for start in (archive.open(member).read(4096) for member in archive.namelist()):
                for letters, rows in re.findall(rb'dimension ref="\w+:([A-Z]+)(\d+)', start):
                    columns = sum((x - 64) * 26**i for i, x in enumerate(reversed(letters)))
                    check_size(int(rows), columns, bytes_per_cell=64)
    grids = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    tables = {name: grid for name, grid in grids.items() if min(grid.shape) > 1}
    grid = _choose_part(tables or grids, sheet, path, "sheet")
    if options.get("decimal") == "comma":
        grid = grid.map(lambda cell: str(cell).replace(".", ",") if type(cell) is float else cell)
    return grid.to_csv(sep="\t", header=False, index=False)


def _choose_part(tables: Mapping[str, Any], name: str | None, path: Path, kind: str) -> Any:
    if (first := next(iter(tables), None)) is None:
        raise InputError(f"{path} holds no {kind}. Save the table as one.")
    if name is None and len(tables) > 1:
        names, example = format_name_list(tables), f"'{path.name}::{first}'"
        raise InputError(f"{path} has the {kind}s {names}. Name one, as in {example}.")
    check_choice(kind, name or first, list(tables))
    return tables[name or first]
