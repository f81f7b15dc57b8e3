"""Named sets of genes or markers, from a mapping or a GMT file."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxsel.errors import InputError
from jaxsel.files import PathLike


def read_sets(source: PathLike | Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    """Return each set's members. A GMT line is a name, a description and members, between tabs."""
    if isinstance(source, Mapping):
        return {str(k): {x} if isinstance(x, str) else set(map(str, x)) for k, x in source.items()}
    path, sets = Path(source).expanduser(), dict[str, set[str]]()
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give a GMT file in UTF-8.") from error
    for number, line in enumerate(lines, 1):
        name, *cells = (cell.strip().strip('"') for cell in line.split("\t"))
        if not name and not any(cells):
            continue
        if len(cells) < 2 or name in sets:
            raise InputError(
                f"Line {number} of {path} "
                f"{'repeats a name' if name in sets else 'has no members'}. Give each set one "
                "line: its name, a description and its members, between tabs."
            )
        sets[name] = set(filter(None, cells[1:]))
    return sets
