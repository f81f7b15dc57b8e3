"""An exclusive lock between processes, also on file systems that have no ``flock``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from jaxsel.errors import InputError

# Without flock, a lock that its holder has not renewed for this long is stale.
LEASE_SECONDS = 15.0


@contextmanager
def hold_lock(path: Path, *, timeout: float, holder: str) -> Iterator[Callable[[], None]]:
    """Hold the lock file ``path``, and yield a function that raises if the lock has been lost.

    The lock of a killed process is released. If another ``holder``, such as ``"sweep"``, still has
    it after ``timeout`` seconds, raise ``InputError``.
    """
    conflict = (
        f"Another {holder} is writing to {path.parent} and holds its {path.name} file. Wait for it "
        "to finish, or use another output directory."
    )
    try:
        lock = _acquire_lock(path, timeout)
    except filelock.Timeout as error:
        raise InputError(conflict) from error

    def check_lock() -> None:
        if isinstance(lock, filelock.SoftFileLease) and lock.compromise is not None:
            raise InputError(conflict)

    try:
        yield check_lock
    finally:
        # Unlinking before the release is safe: filelock retries if it locked an unlinked inode.
        with suppress(OSError):
            path.unlink()
        lock.release()


def _acquire_lock(path: Path, timeout: float) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout)
    except OSError as error:
        # An error that names the file is from opening it, as when it is another user's.
        if isinstance(error, filelock.Timeout) or error.filename is not None:
            raise
        # NFS without lockd, Lustre without `-o flock` and Cray DVS each fail with another errno.
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=timeout + 1.5 * LEASE_SECONDS)
    return lock
