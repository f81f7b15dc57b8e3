"""Oversized input is refused before its values are loaded or encoded."""

import gzip
import zipfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxsel
from jaxsel import InputError, memory
from jaxsel.data import design, formats
from tests.support.tables import load_design, make_table, write_table


@pytest.fixture
def forbid_call(monkeypatch):
    """Return a function that makes a call fail the test."""
    return lambda module, name: monkeypatch.setattr(
        module, name, lambda *_, **__: pytest.fail(f"{name} was called")
    )


def test_parquet(tmp_path, monkeypatch, forbid_call):
    path = write_table(tmp_path, make_table(), "a.parquet")
    monkeypatch.setattr(formats, "MAX_ROWS", 47)
    forbid_call(pd, "read_parquet")
    with pytest.raises(InputError, match="48 rows and 6 columns exceeds"):
        jaxsel.read_table(path)


def test_h5ad(tmp_path, forbid_call):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file.create_dataset("X", (10**6, 10**6), "f4", chunks=(10, 10))
    forbid_call(anndata, "read_h5ad")
    with pytest.raises(InputError, match="1,000,000 columns needs about"):
        jaxsel.read_table(tmp_path / "a.h5ad")


def test_a_backed_sparse_anndata_is_loaded(tmp_path):
    with pd.option_context("future.infer_string", False):
        anndata.AnnData(scipy.sparse.csr_matrix(np.eye(3))).write_h5ad(tmp_path / "a.h5ad")
    table = jaxsel.read_table(anndata.read_h5ad(tmp_path / "a.h5ad", backed="r"))
    np.testing.assert_array_equal(table[["0", "1", "2"]], np.eye(3))


def test_excel(tmp_path, forbid_call):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", '<dimension ref="A1:XFD1048576"/>')
    forbid_call(pd, "read_excel")
    with pytest.raises(InputError, match="1,048,576 rows and 16,384 columns needs about"):
        jaxsel.read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("name", ["a.rds", "a.csv.gz"])
def test_a_compressed_file_is_measured_by_its_content(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(gzip.compress(bytes(10**6)))
    monkeypatch.setattr(memory, "get_free_bytes", lambda: 10**6)
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    with pytest.raises(InputError, match=f"Reading {name} needs about"):
        jaxsel.read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("copy_count", "covariate", "message"),
    [(1, "row", "48 complete rows are too few"), (2, "row:other", "9,216 levels, above the limit")],
)
def test_a_factor_with_a_level_per_row(forbid_call, copy_count, covariate, message):
    table = pd.concat([make_table()] * copy_count, ignore_index=True)
    cells = [f"s{row}" for row in table.index]
    forbid_call(design, "encode")
    with pytest.raises(InputError, match=message):
        load_design(table.assign(row=cells, other=cells), [covariate])
