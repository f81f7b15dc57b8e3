"""Writing single files atomically, so that a crash or a full disk never leaves a partial one."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsel.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]

# Arrow writes numbers several times as fast as pandas, but quotes all text.
MAX_PANDAS_CSV_CELLS = 100_000
# A spreadsheet that splits on another separator ignores the quotes around a field, so a cell can
# also start after any separator or line break inside the text.
_FORMULA_START = re.compile(r'(?:^|(?<=[;|\t\n]))(?=[\s"]*[-=+@－＝＋＠])')


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to ``path`` once it is flushed to disk.

    An existing file's permissions are kept, and a symbolic link is followed.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        # The new contents of a private file must not be readable while they are written.
        temporary_path.touch(0o600 if path.exists() else 0o666)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_permissions(source: Path, target: Path) -> None:
    """Give ``target`` the owner, group, mode and ACL of ``source``, where the system allows it."""
    if hasattr(os, "chown"):
        status = source.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group)
    with suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)


def check_writable(path: PathLike, *, overwrite: bool, remedy: str) -> None:
    """Raise if ``path`` cannot be written, or exists and may not be replaced."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another path, or {remedy}.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(
            f"Cannot write {path}: {directory} is not a writable directory. Choose another path."
        )


def write_csv(table: "pd.DataFrame", path: PathLike) -> None:
    """Write a table, without its index, so that no spreadsheet reads text as a formula."""
    escaped, escape_text = table.rename(columns=_escape_formulas), cache(_escape_formulas)

    def escape(cell: Any) -> Any:
        # Arrow would decode bytes, which have not been escaped.
        return escape_text(str(cell)) if isinstance(cell, str | bytes) else cell

    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biufmM":
            escaped.isetitem(index, table.iloc[:, index].astype(object).map(escape))
    with write_atomically(path) as temporary_path:
        if escaped.size > MAX_PANDAS_CSV_CELLS:
            _write_csv_with_arrow(escaped, temporary_path)
        else:
            escaped.to_csv(temporary_path, index=False)


def _write_csv_with_arrow(table: "pd.DataFrame", path: Path) -> None:
    import pyarrow.csv

    arrays = [
        pyarrow.array(x if x.dtype.kind in "iuf" else x.astype("string"), from_pandas=True)
        for _, x in table.items()
    ]
    pyarrow.csv.write_csv(pyarrow.table(arrays, names=list(map(str, table.columns))), str(path))


def write_png(figure: "Figure", path: PathLike) -> None:
    """Write a figure."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=150)


def _escape_formulas(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    # The csv module does not quote a lone carriage return, which would end the row.
    return _FORMULA_START.sub("'", cell.replace("\r\n", "\n").replace("\r", "\n"))
