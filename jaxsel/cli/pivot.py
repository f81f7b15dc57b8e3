"""The option ``--pivot`` of every command that reads a table of markers."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxsel.cli.common import split_names
from jaxsel.errors import InputError

# The parameters that may name the table of markers, in order of precedence.
TABLE_PARAMETERS = ("marker_file", "file", "rows")
Pivot = Annotated[
    str | None,
    Option(
        metavar="SAMPLE,MARKER,VALUE",
        help="The columns of a table with one row per measurement: --marker-file, or else the "
        "only table. The files of Olink, DIA-NN and MaxQuant need no option.",
    ),
]


def add_pivot_option(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that has ``marker_file`` an option, which becomes read options of a path."""
    signature = inspect.signature(command)
    if "marker_file" not in signature.parameters:
        return command

    @functools.wraps(command)
    def run_with_pivot(pivot: str | None = None, **arguments: Any) -> None:
        if pivot is not None:
            name = next((x for x in TABLE_PARAMETERS if arguments.get(x) is not None), None)
            if name is None or len(columns := split_names([pivot]) or []) < 3:
                raise InputError(
                    f"--pivot needs a table and three of its columns, not {pivot!r}: the sample "
                    "(or several columns that identify it), the marker and the value."
                )
            *sample, marker, value = columns
            options = f"::sample={','.join(sample)}::marker={marker}::value={value}"
            arguments[name] = Path(f"{arguments[name]}{options}")
        command(**arguments)

    parameters = list(signature.parameters.values())
    index = list(signature.parameters).index("marker_file")
    option = parameters[index].replace(name="pivot", annotation=Pivot, default=None)
    parameters.insert(index + 1, option)
    run_with_pivot.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_with_pivot.__annotations__ = command.__annotations__ | {"pivot": Pivot}
    return run_with_pivot
