"""A sweep's directory: a manifest, and one Parquet file for each finished batch."""

import io
import json
import re
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from jaxsel.errors import InputError
from jaxsel.files import check_writable, write_atomically
from jaxsel.locking import hold_lock
from jaxsel.runtime.method_protocol import FitStatus
from jaxsel.sweeps.layout import BATCH_DIRECTORY, LOCK_FILE, MANIFEST_FILE, OUTPUT_FILES
from jaxsel.sweeps.manifest import add_run, find_difference, read_manifest

KEY_COLUMNS = ["scenario", "replicate", "method"]
_READ_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)
_PARQUET_FORMAT = pyarrow.dataset.ParquetFileFormat(page_checksum_verification=True)


class Store:
    """Reads a directory at any time, and writes to it inside ``hold_lock``."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = read_manifest(directory / MANIFEST_FILE)
        self._check_lock: Callable[[], None] = lambda: None

    def check_study(self, study: dict[str, Any]) -> None:
        """Raise unless the directory has no results, or holds this study or a part of it."""
        if not self.manifest:
            remedy = "move the file: the directory holds no sweep to resume"
            for name in (*OUTPUT_FILES, f"{BATCH_DIRECTORY}/x"):
                check_writable(self.directory / name, overwrite=False, remedy=remedy)
            if self._list_batches():
                raise InputError(
                    f"{self.directory} has batches but no manifest. Use another directory."
                )
        elif difference := find_difference(self.manifest["study"], study):
            raise InputError(
                f"{self.directory} holds a different study: {difference}. Use another "
                "directory. This one can only gain replicates, values in the grid, and methods."
            )

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other sweeps, and read the manifest again, which one of them may have changed."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with hold_lock(self.directory / LOCK_FILE, timeout=0, holder="sweep") as self._check_lock:
            self.manifest = read_manifest(self.directory / MANIFEST_FILE)
            yield

    def begin_run(self, study: dict[str, Any], probes: dict[str, Any]) -> None:
        """Record this run, and the probes of its scenarios, in the manifest."""
        (self.directory / BATCH_DIRECTORY).mkdir(exist_ok=True)
        for temporary_path in (self.directory / BATCH_DIRECTORY).glob(".*.tmp"):
            temporary_path.unlink()
        self.manifest = add_run(self.manifest, study, probes)
        self._write_manifest()

    def write_batch(
        self, rows: Sequence[dict[str, Any]], task_workers: list[dict[str, Any]]
    ) -> None:
        """Write a batch's rows, atomically."""
        workers = self.manifest["runs"][-1]["workers"]
        for worker in task_workers:
            if worker not in workers:
                workers.append(worker)
                self._write_manifest()
        self._check_lock()
        table = pa.Table.from_pylist(list(rows), self._build_schema())
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(table, buffer, write_page_checksum=True, write_statistics=False)
        # Parquet's checksums exclude its page headers and footer, so the name has one of the
        # whole file. A file with draws has none, because a summary would have to read them all.
        suffix = (
            ""
            if self.manifest["study"]["keep_draws"]
            else f"-{_compute_checksum(buffer.getvalue())}"
        )
        with write_atomically(
            self.directory / BATCH_DIRECTORY / f"{uuid.uuid4().hex}{suffix}.parquet"
        ) as path:
            path.write_bytes(buffer.getbuffer())

    def read_rows(
        self, columns: Sequence[str] | None = None, **required_values: Any
    ) -> pd.DataFrame:
        """Return one row per fit, by default without its draws. A success replaces a failure."""
        if not self.manifest:
            return pd.DataFrame(columns=[*KEY_COLUMNS, "status"])
        schema = self._build_schema()
        names = [name for name in schema.names if name != "draws"] if columns is None else columns
        condition = pyarrow.dataset.scalar(True)
        for name, value in required_values.items():
            condition &= pyarrow.dataset.field(name) == value
        names = [*dict.fromkeys([*KEY_COLUMNS, "status", *names])]
        paths = self._list_batches()
        try:
            table = _read_batches(paths, schema, names, condition)
        except _READ_ERRORS:
            # A checksum error does not name its file.
            for path in paths:
                try:
                    _read_batches([path], schema, names, condition)
                except _READ_ERRORS as error:
                    raise InputError(
                        f"The batch {path} is damaged ({error}). Delete that file and run the "
                        "sweep again, which recomputes it."
                    ) from error
            raise
        rows = table.to_pandas(maps_as_pydicts="strict")
        rows = rows.sort_values(
            "status", key=lambda status: status == FitStatus.FAILED, kind="stable"
        )
        return rows.drop_duplicates(KEY_COLUMNS)

    def _list_batches(self) -> list[Path]:
        return sorted((self.directory / BATCH_DIRECTORY).glob("[!.]*.parquet"))

    def _build_schema(self) -> pa.Schema:
        return pa.schema(
            {
                "scenario": pa.string(),
                "replicate": pa.int64(),
                "method": pa.string(),
                "status": pa.string(),
                **dict.fromkeys(self.manifest["study"]["metrics"], pa.float64()),
                "selected": pa.list_(pa.string()),
                "seconds": pa.float64(),
                "message": pa.string(),
                "details": pa.map_(pa.string(), pa.float64()),
                "draws": pa.map_(pa.string(), pa.list_(pa.list_(pa.float64()))),
            }
        )

    def _write_manifest(self) -> None:
        self._check_lock()
        with write_atomically(self.directory / MANIFEST_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(self.manifest, indent=2), "utf-8")


def _compute_checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _read_batches(
    paths: list[Path], schema: pa.Schema, names: list[str], condition: Any
) -> pa.Table:
    for path in paths:
        checksum = re.fullmatch(r"\w+-(\w{8})", path.stem)
        if checksum and checksum[1] != _compute_checksum(path.read_bytes()):
            raise pa.ArrowInvalid("its checksum does not match")
    batches = pyarrow.dataset.dataset(list(map(str, paths)), schema, _PARQUET_FORMAT)
    table = batches.to_table(names, condition)
    # The footer has no checksum, and a column whose name is damaged would be read as nulls.
    if any(batch.physical_schema.names != schema.names for batch in batches.get_fragments()):
        raise pa.ArrowInvalid("its columns are not those of this study")
    return table
