"""Reading and writing a tree of arrays as netCDF-4, with HDF5's checksums.

HDF5 is given file objects, never paths: it would call ``flock``, which some network file systems
lack, and it crashes the interpreter when a write fails.
"""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsel.files import write_atomically

if TYPE_CHECKING:
    import xarray as xr


def write_netcdf(tree: "xr.DataTree", path: Path) -> None:
    """Write the tree atomically."""
    import h5netcdf
    from xarray.backends import H5NetCDFStore

    buffer = io.BytesIO()
    # From file format 1.10 on, HDF5 checksums its chunk indexes as well as its object headers.
    with h5netcdf.File(buffer, "w", libver=("v110", "v110"), decode_vlen_strings=True) as file:
        for node in tree.subtree:
            group = node.to_dataset(inherit=False)
            encoding = {name: _choose_encoding(x) for name, x in group.variables.items()}
            store = H5NetCDFStore(file, group=None if node.is_root else node.path, mode="w")
            group.dump_to_store(store, encoding=encoding)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_netcdf(path: Path) -> "xr.DataTree":
    """Load every array into memory, which verifies the checksums."""
    import xarray as xr

    with path.open("rb") as file, xr.open_datatree(file, engine="h5netcdf") as tree:
        return tree.load()


def _choose_encoding(variable: "xr.Variable") -> dict[str, Any]:
    # A checksum belongs to a chunk, and scalars and empty arrays have no chunks.
    if not variable.ndim or not variable.size:
        return {}
    # Variable-length strings are stored in a heap that has no checksum.
    return {"fletcher32": True} | ({"dtype": "S1"} if variable.dtype.kind in "OUT" else {})
