"""A digest of a user's code and of the values that it refers to.

It detects an edit to a branch that few replicates take, which ``verification`` could miss. It
ignores comments, layout, the directories of paths, library internals, and state that the code
itself changes, so that it is the same on another machine.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
from collections.abc import Mapping, Set
from pathlib import PurePath
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxsel.sweeps.function_source import FunctionSource, parse_function

_JAX_PACKAGES = frozenset({"jax", "jaxlib", "jaxsel", "jaxsel_kernels"})
# A long chain of references would exceed Python's recursion limit.
_MAX_DEPTH = 60
# It bounds the time that a large code base takes.
_MAX_FUNCTION_COUNT = 500
_PACKAGE_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


class Fingerprint(NamedTuple):
    """A digest, and whether the code calls JAX, whose results depend on the device."""

    digest: str
    uses_jax: bool


def compute_fingerprint(code: Any) -> Fingerprint:
    """Digest a function, a callable object, a scikit-learn model or a list of model parts."""
    walker = _Walker(_get_package(code) if isinstance(code, FunctionType) else "__main__")
    # Which attributes count depends on the functions reached, and those on the attributes.
    while True:
        name_count = len(walker.used_names) + len(walker.mutated_names)
        walker.visited, walker.function_count = {}, 0
        description = walker.describe(code)
        if name_count == len(walker.used_names) + len(walker.mutated_names):
            digest = hashlib.sha256(repr(description).encode()).hexdigest()[:16]
            return Fingerprint(digest, not _JAX_PACKAGES.isdisjoint(walker.libraries))


class _Walker:
    """Describes a value, and all that it reaches in the user's modules, as nested lists."""

    def __init__(self, root_package: str) -> None:
        self.root_package = root_package
        self.used_names: set[str] = set()
        self.mutated_names: set[str] = set()
        self.libraries: set[str] = set()
        self.depth, self.function_count = 0, 0
        self.visited: dict[int, Any] = {}
        self._parse_function = functools.cache(parse_function)

    def describe(self, value: Any) -> Any:
        if isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):  # noqa: PTH117
            return PurePath(value).name if PurePath(value).suffix else "directory"
        if isinstance(value, float | np.floating):
            return f"{value:.12g}"
        if value is None or isinstance(value, str | bytes | numbers.Number | np.generic):
            return str(value)
        if isinstance(value, range | slice | datetime.date | datetime.timedelta):
            return str(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted(repr(self.describe(item)) for item in value)
        if id(value) in self.visited or self.depth >= _MAX_DEPTH:
            return "visited"
        # The reference keeps a temporary value's id from being reused.
        self.visited[id(value)] = value
        self.depth += 1
        description = self._describe_object(value)
        self.depth -= 1
        return description

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, dict | MappingProxyType):
            items = sorted(value.items(), key=lambda item: str(item[0]))
            return [self.describe(item) for item in items]
        if isinstance(value, pd.Series | pd.DataFrame):
            table = pd.DataFrame(value)
            arrays = [table.index, table.columns, *(column for _, column in table.items())]
            return [self._describe_array(np.asarray(array)) for array in arrays]
        if isinstance(value, np.ndarray | pd.Index | jax.Array):
            is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
                value.dtype, jax.dtypes.prng_key
            )
            return self._describe_array(np.asarray(jax.random.key_data(value) if is_key else value))
        if isinstance(value, enum.Enum):
            return [value.name, self.describe(value.value)]
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if self._is_user_code(value):
            return self._describe_user_code(value)
        return self._describe_library_object(value)

    def _describe_user_code(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, ModuleType):
            return self._describe_attributes(vars(value))
        if isinstance(value, type):
            bases = [base for base in value.__bases__ if self._is_user_code(base)]
            # Libraries call methods by name, and generate some that have no source.
            methods = {
                name: member
                for name, member in sorted(vars(value).items())
                if isinstance(getattr(member, "__wrapped__", member), FunctionType)
                and self._has_source(inspect.unwrap(member), is_special=name.startswith("__"))
            }
            return [
                self.describe((*bases, *methods.items())),
                self._describe_attributes(vars(value)),
            ]
        return [self.describe(type(value)), self._describe_state(value)]

    def _describe_function(self, function: FunctionType) -> Any:
        self.function_count += 1
        if self.function_count > _MAX_FUNCTION_COUNT:
            return function.__name__
        source: FunctionSource = self._parse_function(function.__code__)
        self.used_names |= source.names
        self.mutated_names |= source.mutated_names
        references = {
            x: function.__globals__[x] for x in source.global_names & function.__globals__.keys()
        }
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                references[name] = cell.cell_contents
            except ValueError:  # The enclosing function has not assigned it.
                continue
        parameter_names = function.__code__.co_varnames[: function.__code__.co_argcount]
        references |= dict(
            zip(parameter_names[::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        references |= function.__kwdefaults__ or {}
        return [
            source.description,
            self._describe_variables(references),
            self._describe_attributes(vars(function)),
        ]

    def _describe_library_object(self, value: Any) -> Any:
        self.libraries.add(_get_package(value))
        if isinstance(value, ModuleType | type):
            return value.__name__
        name = getattr(value, "__name__", None) or getattr(value, "name", None)
        name = name if isinstance(name, str) and callable(value) else type(value).__name__
        # Wrappers such as functools.cache, staticmethod, np.vectorize and jitted functions.
        wrapped = getattr(value, "__wrapped__", None) or getattr(value, "pyfunc", None)
        if wrapped is not None and self._is_user_code(inspect.unwrap(wrapped)):
            return self.describe(wrapped)
        if _get_package(value) == "scipy" and hasattr(value, "kwds"):  # A frozen distribution.
            return self.describe((value.dist, value.args, value.kwds))
        has_state = hasattr(type(value), "get_params") or dataclasses.is_dataclass(value)
        if has_state or isinstance(value, SimpleNamespace | argparse.Namespace):
            return [name, self._describe_state(value)]
        return name

    def _describe_state(self, value: Any) -> Any:
        if hasattr(type(value), "get_params"):
            return self._describe_variables(value.get_params(deep=False))
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        attributes = {
            name: getattr(value, name, None)
            for name in names
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
        }
        # Unused attributes, such as the number of replicates in an argparse namespace, may change.
        if self.used_names.isdisjoint({"asdict", "vars", "__dict__"}):
            return self._describe_attributes(attributes)
        return self._describe_variables(attributes)

    def _describe_attributes(self, attributes: Mapping[str, Any]) -> Any:
        names = [name for name in attributes.keys() & self.used_names if not name.startswith("__")]
        return self._describe_variables({name: attributes[name] for name in names})

    def _describe_variables(self, variables: Mapping[str, Any]) -> Any:
        names = sorted(variables.keys() - self.mutated_names - {"__name__"})
        return [[name, self.describe(variables[name])] for name in names]

    def _describe_array(self, array: np.ndarray) -> Any:
        if array.dtype.kind not in "biuf":
            return [array.shape, self.describe(tuple(array.ravel().tolist()))]
        if array.dtype.kind == "f":
            # A matrix that the module computes differs in its last bits between machines.
            scale = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
            array = np.append(np.round(array.astype(float) / scale, 7), float(f"{scale:.7g}"))
        canonical_values = np.nan_to_num(array.astype("<f8") + 0.0, nan=np.pi)
        return [array.shape, hashlib.sha256(canonical_values.tobytes()).hexdigest()]

    def _has_source(self, function: Any, *, is_special: bool) -> bool:
        if not isinstance(function, FunctionType) or not self._is_user_code(function):
            return False
        return (
            not is_special
            or function.__name__ == "__call__"
            or self._parse_function(function.__code__).has_source
        )

    def _is_user_code(self, value: Any) -> bool:
        package = _get_package(value)
        if package in sys.stdlib_module_names or package in _JAX_PACKAGES:
            return False
        module = sys.modules.get(package)
        path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        # A library may also be installed from a checkout, or by `pip install --target`.
        is_installed = not _PACKAGE_DIRECTORIES.isdisjoint(PurePath(path).parts)
        is_library = is_installed or hasattr(module, "__version__")
        return package in ("__main__", self.root_package) or not is_library


def _get_package(value: Any) -> str:
    """Return the top-level package that defines a module, function, class or instance."""
    if isinstance(value, FunctionType):
        # functools.wraps copies __module__ from the wrapped function.
        module = value.__globals__.get("__name__", "")
    elif isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]
