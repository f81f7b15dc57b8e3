"""Errors and warnings, and checks of scalar options that raise them."""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any


class InputError(ValueError):
    """The data or an option cannot be used. The message gives the cause and a remedy."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged, so its results cannot be trusted."""


class ShrinkageWarning(UserWarning):
    """The chosen prior is likely to hide real effects in these data."""


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an exception reports that the host or a device ran out of memory."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def format_name_list(names: Iterable[Any], max_count: int = 6) -> str:
    """Quote the first ``max_count`` names, and count the others."""
    quoted = [repr(name) for name in names]
    remainder = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + remainder


def suggest_closest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of ``known``, or an empty string."""
    names_by_key = {option.strip().casefold(): option for option in known}
    matches = difflib.get_close_matches(name.strip().casefold(), names_by_key, n=1)
    return f" Did you mean {names_by_key[matches[0]]!r}?" if matches else ""


def check_choice(option: str, value: Any, choices: Collection[str]) -> None:
    """Raise unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"Unknown {option} {value!r}.{suggest_closest_name(str(value), choices)} "
            f"Choose from {format_name_list(choices, 20)}."
        )


def check_keywords(owner: str, keywords: Iterable[str], *functions: Callable[..., Any]) -> None:
    """Raise unless each of ``keywords`` is a parameter of one of ``functions``."""
    signatures = (inspect.signature(function).parameters.values() for function in functions)
    known = [x.name for signature in signatures for x in signature if x.kind != x.VAR_KEYWORD]
    for name in keywords:
        if name not in known:
            raise InputError(
                f"{owner} has no option {name!r}.{suggest_closest_name(name, known)} "
                f"It takes {format_name_list(known, 20)}."
            )


def check_integer(option: str, value: Any, minimum: int) -> None:
    """Raise unless ``value`` is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def check_between(option: str, value: Any, low: float, high: float = math.inf) -> None:
    """Raise unless ``value`` is a number strictly between the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low < value < high:  # type: ignore[operator]
        bounds = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{option} must be a number {bounds}, not {value!r}.")


def check_flag(option: str, value: Any) -> None:
    """Raise unless ``value`` is true or false. The text "false" would count as true."""
    if value not in (True, False):
        raise InputError(f"{option} must be True or False, not {value!r}.")
