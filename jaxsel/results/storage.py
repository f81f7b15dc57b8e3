"""The saved form of a fit: a netCDF-4 tree of arrays, with plain JSON for the rest."""

import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

import jaxsel
from jaxsel.errors import InputError
from jaxsel.files import PathLike, check_writable
from jaxsel.results.migrations import migrate_arrays, migrate_metadata
from jaxsel.results.netcdf import read_netcdf, write_netcdf

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 5
FIT_FILE = "fit.nc"


def build_tree(
    kind: str, groups: dict[str, "xr.Dataset"], metadata: dict[str, Any]
) -> "xr.DataTree":
    """Return a tree of a fit's groups, with its kind and the format version as attributes."""
    import xarray as xr

    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {
        "jaxsel_format": FORMAT_VERSION,
        "jaxsel_version": jaxsel.__version__,
        "jaxsel_kind": kind,
        "jaxsel_metadata": json.dumps(metadata),
    }
    tree.attrs["jaxsel_checksum"] = _compute_checksum(tree)
    return tree


def write_tree(tree: "xr.DataTree", path: PathLike, *, overwrite: bool) -> None:
    """Write a tree, atomically."""
    path = Path(path).expanduser()
    check_writable(path, overwrite=overwrite, remedy="pass overwrite=True")
    write_netcdf(tree, path)


def read_tree(path: Path) -> tuple[str, "xr.DataTree", dict[str, Any]]:
    """Return a saved fit's kind, arrays and metadata, migrated to the current format."""
    try:
        tree = read_netcdf(path)
        version, kind = tree.attrs["jaxsel_format"], tree.attrs["jaxsel_kind"]
        has_checksum = 3 <= version <= FORMAT_VERSION
        if has_checksum and tree.attrs["jaxsel_checksum"] != _compute_checksum(tree):
            raise ValueError("the checksum of its metadata does not match")
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # h5py maps HDF5's errors to many built-in types.
        raise InputError(
            f"{path} is not a fit saved by jaxsel, or is damaged ({error}). Give the fit.nc "
            "that a command wrote, or a file from `fit.save`."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this jaxsel reads up to {FORMAT_VERSION}. "
            "Upgrade jaxsel."
        )
    metadata = json.loads(tree.attrs["jaxsel_metadata"])
    migrate_metadata(metadata, version)
    migrate_arrays(tree)
    return kind, tree, metadata


def _compute_checksum(tree: "xr.DataTree") -> int:
    """Return a CRC-32 of the text attributes, for which HDF5 has no checksum."""
    return zlib.crc32((tree.attrs["jaxsel_kind"] + tree.attrs["jaxsel_metadata"]).encode())


def convert_to_arviz(tree: "xr.DataTree") -> Any:
    """Return a tree as it is under ArviZ 1, and as ``InferenceData`` before that."""
    import arviz

    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def table_to_group(table: pd.DataFrame) -> "xr.Dataset":
    """Return a table of numbers, indexed by term, as a group to save."""
    import xarray as xr

    variables = {name: ("term", column.to_numpy()) for name, column in table.items()}
    return xr.Dataset(variables, {"term": table.index.tolist()})


def table_from_group(group: "xr.Dataset") -> pd.DataFrame:
    """Invert ``table_to_group``."""
    index = pd.Index(group["term"].values.tolist(), name="term")
    return pd.DataFrame({name: column.values for name, column in group.items()}, index)


def arrays_to_group(arrays: dict[str, Any]) -> "xr.Dataset":
    """Return named arrays of any shapes as a group to save."""
    import xarray as xr

    return xr.Dataset(
        {name: ([f"{name}_{axis}" for axis in range(x.ndim)], x) for name, x in arrays.items()}
    )


def arrays_from_group(group: "xr.Dataset") -> dict[str, Any]:
    """Invert ``arrays_to_group``."""
    return {str(name): variable.values for name, variable in group.items()}
