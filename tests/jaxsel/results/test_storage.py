"""The saved form of a fit: keys, checksums and failed writes."""

import dataclasses
import gc
import inspect
import resource
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxsel
from jaxsel.data.columns import TimeAxis
from jaxsel.data.design import ExcludedData, Schema
from jaxsel.lmm.markers import MarkerTable
from jaxsel.lmm.serialization import MARKER_KEYS
from jaxsel.network.pca import Components
from jaxsel.network.result import COMPONENT_KEYS, ESTIMATE_KEYS, Estimates
from jaxsel.options import Options
from jaxsel.paired.inclusion import AVERAGE_KEYS
from jaxsel.results.saved_keys import OMISSION_KEYS, SCHEMA_KEYS, TIME_AXIS_KEYS
from jaxsel.runtime.batch_means import MonteCarloEstimate

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="module")
def screen():
    return jaxsel.load(SAMPLES / "screen-format-1.nc")


@pytest.mark.parametrize(
    ("record_type", "keys"),
    [
        (Schema, SCHEMA_KEYS),
        (TimeAxis, TIME_AXIS_KEYS),
        (ExcludedData, OMISSION_KEYS),
        (MarkerTable, MARKER_KEYS),
        (Components, COMPONENT_KEYS),
        (Estimates, ESTIMATE_KEYS),
        (MonteCarloEstimate, AVERAGE_KEYS),
    ],
)
def test_every_field_has_a_saved_key(record_type, keys):
    assert set(inspect.signature(record_type).parameters) == set(keys)
    assert len(set(keys.values())) == len(keys)


def test_a_renamed_option_keeps_its_key():
    @dataclasses.dataclass(frozen=True)
    class RenamedOptions(Options):
        one_standard_error_rule: bool = dataclasses.field(metadata={"key": "cautious"})

    assert RenamedOptions(one_standard_error_rule=True).describe() == {"cautious": 1}


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.nc")), ids=lambda path: path.stem)
def test_every_sample_is_saved_again_with_its_keys_and_with_checksums(path, tmp_path):
    fit = jaxsel.load(path)
    fit.save(tmp_path / "fit.nc")
    xr.testing.assert_identical(jaxsel.load(tmp_path).to_tree(), fit.to_tree())
    with h5py.File(path) as sample, h5py.File(tmp_path / "fit.nc") as saved:
        for group_name, group in sample.items():
            assert set(group) - {x for x in group if x.startswith("string")} <= set(
                saved[group_name]
            )
            arrays = [x for x in saved[group_name].values() if x.id.get_storage_size()]
            assert all(array.fletcher32 for array in arrays)


def test_format_3_still_opens():
    fit = jaxsel.load(SAMPLES / "screen-format-3.nc")
    expected = pd.read_csv(SAMPLES / "screen-format-3.csv", index_col="term")
    pd.testing.assert_frame_equal(fit.summary()[expected.columns], expected)


@pytest.mark.parametrize("part", ["number", "name", "metadata"])
def test_a_changed_bit_is_detected(screen, tmp_path, part):
    screen.save(path := tmp_path / "fit.nc")
    content = bytearray(path.read_bytes())
    pattern = {
        "number": np.float64(screen.summary()["estimate"].iloc[0]).tobytes(),
        "name": "".join(screen.summary().index[:2]).encode(),
        "metadata": b'5, "level"',
    }[part]
    content[content.index(pattern)] ^= 1
    path.write_bytes(content)
    with pytest.raises(jaxsel.InputError, match="damaged"):
        jaxsel.load(path)


def test_a_failed_write_raises_and_keeps_the_old_file(screen, tmp_path):
    (path := tmp_path / "fit.nc").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            screen.save(path, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_hdf5_is_never_given_a_path_to_lock(screen, tmp_path, monkeypatch):
    initialize, sources = h5py.File.__init__, []

    def record_source(self, source, *arguments, **keywords):
        sources.append(source)
        initialize(self, source, *arguments, **keywords)

    monkeypatch.setattr(h5py.File, "__init__", record_source)
    screen.save(tmp_path / "fit.nc")
    jaxsel.load(tmp_path)
    assert sources and not any(isinstance(source, str | bytes | Path) for source in sources)
