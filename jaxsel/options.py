"""The base class of every method's options."""

import dataclasses
from typing import Any

import numpy as np

from jaxsel.errors import check_choice
from jaxsel_kernels.processes import PROCESSES, AbstractProcess


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of a fitting function that are neither column roles nor the device.

    Each is saved under its public keyword. A field with another name gives that keyword as
    ``field(metadata={"key": ...})``.
    """

    def describe(self) -> dict[str, Any]:
        """Return the options as JSON values. A model part is given by its name and fields."""
        return _describe_fields(self)


def resolve_process(process: str | AbstractProcess | None) -> AbstractProcess | None:
    """Return the longitudinal process that an option names."""
    if process is None or isinstance(process, AbstractProcess):
        return process
    check_choice("process", process, (*PROCESSES, "none"))
    return None if process == "none" else PROCESSES[process]()


def _describe_fields(record: Any) -> dict[str, Any]:
    return {
        field.metadata.get("key", field.name): _to_json_value(getattr(record, field.name))
        for field in dataclasses.fields(record)
    }


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {"name": getattr(value, "name", type(value).__name__)} | _describe_fields(value)
    converted = np.asarray(value).tolist()
    return converted if isinstance(converted, str | int | float | list | None) else str(converted)
