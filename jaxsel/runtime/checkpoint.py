"""Saving a single fit's chains periodically, so that a killed fit can resume."""

import hashlib
import json
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

import jaxsel
from jaxsel.errors import InputError
from jaxsel.files import PathLike, check_writable, write_atomically
from jaxsel.runtime.batch_means import BatchMeansAccumulator
from jaxsel.runtime.callback import RunState, SamplingCallback

SECONDS_BETWEEN_SAVES = 30.0
FORMAT_VERSION = 3
# From each counter of a RunState to its key in the header.
_COUNTER_KEYS = {
    "window": "window",
    "iteration": "iteration",
    "thin": "thin",
    "draw_count": "draw_count",
    "check_at": "check_at",
}


def compute_fingerprint(settings: Any, arrays: PyTree) -> str:
    """Digest what determines a fit's draws, including the release of jaxsel."""
    digest = hashlib.sha256(json.dumps([jaxsel.__version__, settings], sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        digest.update(repr(np.shape(array)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint(SamplingCallback):
    """Keeps a run's state in a file of plain arrays, and passes events on to ``inner``."""

    def __init__(self, path: PathLike, fingerprint: str, inner: SamplingCallback) -> None:
        self._path, self._fingerprint, self._inner = Path(path).expanduser(), fingerprint, inner
        check_writable(self._path, overwrite=True, remedy="")
        self._header, self._arrays = self._read() if self._path.exists() else ({}, {})
        self._attempt, self._saved_at = -1, -np.inf

    def begin_attempt(self) -> bool:
        self._attempt += 1
        return self._attempt >= self._header.get("attempt", 0)

    def resume(self, initial: RunState) -> RunState:
        if self._header.get("attempt", -1) < self._attempt:
            return initial
        # Chains are stored ungrouped, because the next machine may have other cores.
        structure: Any
        initial_leaves, structure = jax.tree.flatten((initial.states[0], initial.totals[0]))
        leaves = [x for name, x in self._arrays.items() if name.startswith("leaf")]
        shapes = [(len(x), x.shape[1] * len(initial.states), *x.shape[2:]) for x in initial_leaves]
        if self._header["attempt"] > self._attempt or [x.shape for x in leaves] != shapes:
            raise InputError(
                f"The checkpoint {self._path} was written on another kind of device, or on an "
                "accelerator with a smaller `max_iterations`, where this fit is sampled "
                "differently. Give the same options, or delete the checkpoint."
            )
        pieces = [np.split(leaf, len(initial.states), axis=1) for leaf in leaves]
        groups = [structure.unflatten(group) for group in zip(*pieces, strict=True)]
        states, totals = map(list, zip(*groups, strict=True))
        chunks = [self._arrays.pop("draws")] if "draws" in self._arrays else []
        batches = BatchMeansAccumulator(
            self._arrays["batch_lengths"], self._arrays.get("batch_sums")
        )
        counters = {field: self._header[key] for field, key in _COUNTER_KEYS.items()}
        return RunState(states, totals, chunks, batches=batches, **counters)

    def on_chunk(self, run: RunState, planned_iterations: int) -> None:
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self._save(run)
        self._inner.on_chunk(run, planned_iterations)

    def on_end(self, run: RunState) -> None:
        self._save(run)

    def _save(self, run: RunState) -> None:
        pairs = jax.device_get(list(zip(run.states, run.totals, strict=True)))
        groups = [jax.tree.leaves(pair) for pair in pairs]
        arrays: dict[str, Any] = {
            f"leaf{index}": np.concatenate(leaf, axis=1)
            for index, leaf in enumerate(zip(*groups, strict=True))
        }
        if run.chunks:
            arrays["draws"] = np.concatenate(run.chunks, axis=-1)
        arrays["batch_lengths"] = run.batches.lengths
        if run.batches.sums is not None:
            arrays["batch_sums"] = run.batches.sums
        header = {"format": FORMAT_VERSION, "fit": self._fingerprint, "attempt": self._attempt}
        header |= {key: getattr(run, field) for field, key in _COUNTER_KEYS.items()}
        header["arrays"] = sorted(arrays)
        with write_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, header=json.dumps(header), **arrays)
        self._saved_at = time.monotonic()

    def _read(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        if not zipfile.is_zipfile(self._path):
            raise InputError(f"{self._path} exists and is not a checkpoint. Give another path.")
        try:
            with np.load(self._path, allow_pickle=False) as saved:
                # NumPy can stop reading before the end of a member, where its CRC is verified.
                if member_name := saved.zip.testzip():
                    raise zipfile.BadZipFile(f"the checksum of {member_name} does not match")
                arrays = dict(saved)
            header = json.loads(str(arrays.pop("header")))
            if missing_names := set(header.get("arrays", ())) - arrays.keys():
                raise KeyError(min(missing_names))
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # zipfile raises many built-in types for a damaged header.
            raise InputError(
                f"{self._path} is not a checkpoint, or is damaged ({error}). Give another path, or "
                "delete it to restart."
            ) from error
        if (header.get("format"), header.get("fit")) != (FORMAT_VERSION, self._fingerprint):
            raise InputError(
                f"The checkpoint {self._path} is from other data, other options, another version "
                "of your prior or process, or another release of jaxsel. Give another path, or "
                "delete it to restart."
            )
        return header, arrays
