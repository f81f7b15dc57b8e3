"""Data frames and matrices in R's serialization. Only the requested object is converted."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import rdata
from rdata.parser import RObject
from rdata.parser._xdr import ParserXDR

from jaxsel.errors import InputError, format_name_list
from jaxsel.memory import check_memory

# Classes whose stored values are the values that R prints.
PLAIN_CLASSES = {"AsIs", "labelled", "difftime", "units", "ts", "table", "matrix", "array"}
PLAIN_CLASSES |= {"numeric", "integer", "logical", "character", "glue"}
# Types that rdata cannot parse, mapped to types with the same layout: raw vectors to strings,
# packages to namespaces, and the base namespace and unbound values to the global environment.
SUBSTITUTE_TYPES = {24: 9, 248: 249, 250: 253, 252: 253}


class WorkspaceParser(ParserXDR):
    """A parser that unrelated objects do not stop, and that sizes sequences before expanding."""

    def parse_R_object(self, *references: Any, info_int: int | None = None) -> RObject:
        if info_int is None:
            with self.file.getbuffer() as buffer:
                index = self.file.tell() + 3
                buffer[index] = SUBSTITUTE_TYPES.get(buffer[index], buffer[index])
        return super().parse_R_object(*references, info_int=info_int)  # type: ignore[misc]

    def expand_altrep_to_object(self, info: RObject, state: RObject) -> Any:
        if _convert(info.value[0]).startswith("compact_"):
            check_memory("An R sequence", 32 * state.value[0], "Save a smaller table")
        return super().expand_altrep_to_object(info, state)


def find_r_tables(content: bytes, default_name: str) -> dict[str, RObject]:
    """Return the data frames and matrices of a workspace, a named list or a single object."""
    stream = memoryview(content)[5 * content.startswith(b"RDX") :]
    if stream[:2] == b"X\n":
        options: Any = {"altrep_constructor_dict": rdata.parser.DEFAULT_ALTREP_MAP}
        value = WorkspaceParser(stream[2:], expand_altrep=True, **options).parse_all().object
    else:
        value = rdata.parser.parse_data(content, extension=".rds").object
    objects = dict(_iterate_pairlist(value)) or {default_name: value}
    if value.info.type.name == "VEC" and not _is_table(value):
        objects = dict(zip(_get_attribute(value, "names"), value.value, strict=False))
    return {name: x for name, x in objects.items() if _is_table(x)}


def convert_r_table(value: RObject) -> pd.DataFrame:
    """Return a data frame or a matrix, with its row names as the index."""
    if "data.frame" not in _get_attribute(value, "class"):
        columns = _convert_columns(value, "")
        row_names = (_get_attribute(value, "dimnames") or [None])[0]
    else:
        pairs = zip(_get_attribute(value, "names"), value.value, strict=True)
        columns = [column for name, x in pairs for column in _convert_columns(x, str(name))]
        row_names = _get_attribute(value, "row.names")
        # Automatic row names are stored as NA and their count.
        if None in row_names or set(row_names) <= set(range(len(row_names) + 1)):
            row_names = None
    table = pd.DataFrame({index: cells for index, (_, cells) in enumerate(columns)}, row_names)
    return table.set_axis([name for name, _ in columns], axis=1)


def _convert_columns(value: RObject, name: str) -> list[tuple[str, Any]]:
    """Decode a vector, or split a matrix into columns that are named as by write.csv."""
    classes, kind = set(_get_attribute(value, "class")), value.info.type.name
    cells = _convert(value).ravel() if kind == "STR" else value.value
    if "factor" in classes:
        levels = ["NA" if x is None else x for x in _get_attribute(value, "levels")]
        cells = pd.Categorical.from_codes(np.ma.filled(cells, 0) - 1, levels)
    elif "integer64" in classes:
        cells = pd.arrays.IntegerArray(cells.view("i8"), cells.view("i8") == -(2**63))
    elif classes & {"Date", "POSIXct"}:
        unit = "D" if "Date" in classes else "s"
        cells = pd.to_datetime(np.ma.filled(cells.astype(float), np.nan), unit=unit).array
    elif classes - PLAIN_CLASSES or kind not in ("LGL", "INT", "REAL", "STR"):
        names = sorted(classes) or [{"VEC": "list", "CHAR": "raw"}.get(kind, kind)]
        raise InputError(
            f"Column {name!r} has the R class {format_name_list(names)}, which cannot be decoded. "
            "Drop it, or convert it in R, as by as.numeric(), as.Date() or as_factor()."
        )
    elif np.ma.is_masked(cells):
        array_type = pd.arrays.BooleanArray if kind == "LGL" else pd.arrays.IntegerArray
        cells = array_type(cells.data, cells.mask)
    row_count = (_get_attribute(value, "dim") or [len(cells)])[0]
    if name and row_count == len(cells):
        return [(name, cells)]
    suffixes = (_get_attribute(value, "dimnames") or [None])[-1]
    suffixes = range(1, len(cells) // row_count + 1) if suffixes is None else suffixes
    names = [f"{name}.{suffix}" if name else str(suffix) for suffix in suffixes]
    return [(x, cells[index * row_count :][:row_count]) for index, x in enumerate(names)]


def _is_table(value: RObject) -> bool:
    return "data.frame" in _get_attribute(value, "class") or len(_get_attribute(value, "dim")) == 2


def _get_attribute(value: RObject, name: str) -> list[Any]:
    attribute = dict(_iterate_pairlist(value.attributes)).get(name)
    if attribute is not None and attribute.info.type.name == "VEC":
        return list(map(_convert, attribute.value))
    return [] if attribute is None else np.ma.asarray(_convert(attribute)).tolist()


def _iterate_pairlist(node: RObject | None) -> Iterator[tuple[str, RObject]]:
    while node is not None and node.info.type.name == "LIST":
        yield str(_convert(node.tag)), node.value[0]
        node = node.value[1]


def _convert(value: Any) -> Any:
    # rdata warns of each class that it has no constructor for.
    with warnings.catch_warnings(action="ignore"):
        return rdata.conversion.convert(value, {}, default_encoding="utf-8")
