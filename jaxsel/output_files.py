"""Replacing a set of files in a directory as one transaction.

The directory itself cannot be swapped, because it may hold the user's other files or be the working
directory. So the new files are staged, the old ones are all moved out, and the new ones are moved
in. A journal lists the files meanwhile, so that an interrupted replacement can be rolled back.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxsel.errors import InputError
from jaxsel.files import (
    PathLike,
    check_writable,
    copy_permissions,
    write_atomically,
    write_csv,
    write_png,
)
from jaxsel.locking import hold_lock

LOCK_TIMEOUT_SECONDS = 30.0
_LOCK_FILE = ".jaxsel.lock"
_TRANSACTION_DIRECTORY = ".jaxsel-transaction"
_NEW, _OLD, _JOURNAL = (f"{_TRANSACTION_DIRECTORY}/{x}" for x in ("new", "old", "journal.json"))


@dataclass(frozen=True)
class OutputFiles:
    """The files ``names`` in ``directory``, none of which may be one of the ``inputs``."""

    directory: Path
    names: Sequence[str]
    overwrite: bool
    inputs: Sequence[PathLike | None] = ()

    def check(self) -> None:
        """Raise now if the files could not be written later."""
        recover_directory(self.directory)
        self._check_targets()

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield a directory in which to write every file. On exit, all of them replace the old."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(self.directory) as check_lock:
            _roll_back(self.directory)
            self._check_targets()
            try:
                (self.directory / _OLD).mkdir(parents=True)
                # Staged files are private until they have the permissions of those they replace.
                (self.directory / _NEW).mkdir(0o700)
                yield self.directory / _NEW
                check_lock()
                self._commit()
            finally:
                # After the lock is lost, the transaction directory belongs to the next writer.
                check_lock()
                _roll_back(self.directory)

    def write(self, *contents: Any) -> None:
        """Replace the files by one DataFrame or figure each, in the order of ``names``."""
        with self.stage() as staging_directory:
            for name, content in zip(self.names, contents, strict=True):
                if name.endswith(".png"):
                    write_png(content, staging_directory / name)
                else:
                    write_csv(content, staging_directory / name)

    def _check_targets(self) -> None:
        # A table's path may be followed by a sheet or options, as in "a.csv::header=3".
        locations = [str(path) for path in self.inputs if path is not None]
        file_names = {*locations, *(location.partition("::")[0] for location in locations)}
        input_paths = [Path(name).expanduser() for name in file_names]
        targets = [self.directory / name for name in self.names]
        for target in targets:
            if any(_is_same_file(target, path) for path in input_paths):
                raise InputError(
                    f"The output file {target} is also an input of this command. Choose another "
                    "--out, or rename the input."
                )
        for target in targets:
            check_writable(target, overwrite=self.overwrite, remedy="add --overwrite")

    def _commit(self) -> None:
        directory = self.directory
        existing_names = [name for name in self.names if (directory / name).exists()]
        for name in existing_names:
            copy_permissions(directory / name, directory / _NEW / name)
        with write_atomically(directory / _JOURNAL) as temporary_path:
            temporary_path.write_text(json.dumps(list(self.names)), "utf-8")
        for name in existing_names:
            (directory / name).replace(directory / _OLD / name)
        for name in self.names:
            (directory / _NEW / name).replace(directory / name)
        (directory / _JOURNAL).unlink()


def recover_directory(directory: Path) -> None:
    """Restore the previous files, if a process was killed while it replaced them."""
    if (directory / _JOURNAL).exists():
        with _lock_directory(directory):
            _roll_back(directory)


def _lock_directory(directory: Path) -> AbstractContextManager[Any]:
    return hold_lock(directory / _LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS, holder="command")


def _roll_back(directory: Path) -> None:
    """Undo the journal's renames, if any, and delete the transaction. It is idempotent."""
    if (journal := directory / _JOURNAL).exists():
        names = [Path(name).name for name in json.loads(journal.read_text("utf-8"))]
        for name in names:
            if not (directory / _NEW / name).exists() and (directory / name).exists():
                (directory / name).replace(directory / _NEW / name)
        for old_path in (directory / _OLD).iterdir():
            old_path.replace(directory / old_path.name)
        journal.unlink()
    shutil.rmtree(directory / _TRANSACTION_DIRECTORY, ignore_errors=True)


def _is_same_file(first: Path, second: Path) -> bool:
    # A checkpoint may not exist yet. samefile also sees hard links and case-insensitive names.
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
