"""R's classes are decoded or refused by name. The files follow R Internals, section 1.8."""

import struct

import numpy as np
import pandas as pd
import pyarrow
import pytest

import jaxsel
from jaxsel import InputError

NA = -(2**31)


def pack_integers(*integers):
    return struct.pack(f">{len(integers)}i", *integers)


def serialize_string(text):
    return (
        pack_integers(9, -1)
        if text is None
        else pack_integers(9 | 64 << 12, len(text)) + text.encode()
    )


def serialize_pairlist(items):
    nodes = (pack_integers(2 | 1 << 10, 1) + serialize_string(key) + x for key, x in items.items())
    return b"".join(nodes) + pack_integers(254)


def serialize(kind, values, classes=(), **attributes):
    """Return a vector of one of R's types."""
    code, serialize_item = {
        "logical": (10, pack_integers),
        "integer": (13, pack_integers),
        "double": (14, lambda x: struct.pack(">d" if isinstance(x, float) else ">q", x)),
        "character": (16, serialize_string),
        "list": (19, bytes),
        "raw": (24, lambda x: bytes([x])),
    }[kind]
    attributes |= {"class": serialize("character", classes)} if classes else {}
    header = pack_integers(code | bool(classes) << 8 | bool(attributes) << 9, len(values))
    suffix = serialize_pairlist(attributes) if attributes else b""
    return header + b"".join(map(serialize_item, values)) + suffix


def serialize_frame(**columns):
    attributes = {
        "names": serialize("character", list(columns)),
        "row.names": serialize("integer", [NA, -3]),
    }
    return serialize("list", list(columns.values()), ["data.frame"], **attributes)


def read_r_object(directory, value, suffix=".rds", compression=None):
    prefix = b"RDX2\n" if suffix != ".rds" else b""
    with pyarrow.output_stream(directory / f"a{suffix}", compression=compression) as file:
        file.write(prefix + b"X\n" + pack_integers(2, 0x40503, 0x20300) + value)
    return jaxsel.read_table(directory / f"a{suffix}")


IDS = serialize("character", ["a", "b", "c"])
LEVELS = serialize("character", ["low", "high", None])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (serialize("double", [3 * 10**9, -(2**63), -5], ["integer64"]), [3 * 10**9, None, -5]),
        (serialize("integer", [2, NA, 3], ["factor"], levels=LEVELS), ["high", None, "NA"]),
        (serialize("logical", [1, NA, 0]), [True, None, False]),
        (serialize("character", ["x", None, "z"], ["AsIs"]), ["x", None, "z"]),
        (serialize("double", [1.5, 2.0, 7.0], ["difftime"]), [1.5, 2, 7]),
        (
            serialize("integer", [0, NA, 31], ["IDate", "Date"]),
            [pd.Timestamp("1970-01-01"), None, pd.Timestamp("1970-02-01")],
        ),
    ],
)
def test_classes_are_decoded(tmp_path, column, expected):
    cells = read_r_object(tmp_path, serialize_frame(id=IDS, x=column))["x"]
    assert [None if pd.isna(cell) else cell for cell in cells] == expected


@pytest.mark.parametrize("name", ["haven_labelled", "yearmon", "Surv", "ITime", "list", "raw"])
def test_other_classes_are_refused_by_name(tmp_path, name):
    columns = {"list": serialize("list", [IDS] * 3), "raw": serialize("raw", [1, 2, 3])}
    column = columns.get(name) or serialize("double", [1.0, 2.0, 3.0], [name])
    with pytest.raises(InputError, match=f"Column 'x' has the R class '{name}'"):
        read_r_object(tmp_path, serialize_frame(id=IDS, x=column))


@pytest.mark.parametrize("compression", [None, "gzip", "bz2", "zstd"])
def test_a_matrix_column_is_split(tmp_path, compression):
    matrix = serialize("integer", [1, 2, 4, 8, NA, 32], dim=serialize("integer", [3, 2]))
    table = read_r_object(tmp_path, serialize_frame(id=IDS, x=matrix), compression=compression)
    np.testing.assert_array_equal(
        table[["x.1", "x.2"]].astype(float).T, [[1, 2, 4], [8, np.nan, 32]]
    )


def test_unrelated_objects_do_not_block_the_table(tmp_path):
    objects = {
        "bytes": serialize("raw", [0, 255, 7], names=IDS),
        "closure": pack_integers(3 | 1 << 10, 250, 254, 254),
        "visits": serialize_frame(id=IDS),
        "broken_factor": serialize("integer", [9], ["factor"]),
    }
    assert list(read_r_object(tmp_path, serialize_pairlist(objects), ".RData")["id"]) == [
        "a",
        "b",
        "c",
    ]


def test_a_huge_compact_sequence_is_refused_before_it_is_expanded(tmp_path):
    class_name = pack_integers(2, 1) + serialize_string("compact_realseq") + pack_integers(254)
    sequence = (
        pack_integers(238) + class_name + serialize("double", [1e13, 1.0, 1.0]) + pack_integers(254)
    )
    with pytest.raises(InputError, match="R sequence needs about"):
        read_r_object(tmp_path, serialize_frame(id=sequence))
