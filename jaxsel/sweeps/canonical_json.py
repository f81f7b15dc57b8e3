"""The canonical JSON form of parameter values, which identifies a scenario."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsel.errors import InputError


def to_json_value(value: Any) -> Any:
    """Return a parameter as JSON values. 1.0 becomes 1, so that both name one scenario."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"A scenario's values must be numbers, text or lists of them, not {value!r}. Pass a name, "
        "and look the object up in your generator."
    )


def to_canonical_json(value: Any) -> str:
    """Return the JSON text that equal parameter values share."""
    return json.dumps(to_json_value(value), sort_keys=True)
