"""Studies in TOML. A file can only name built-in parts, so reading one never runs code."""

import tomllib
from pathlib import Path
from typing import Any

from jaxsel.errors import InputError, check_choice
from jaxsel.files import PathLike
from jaxsel.sweeps.registry import METHODS
from jaxsel.sweeps.study import Study

REQUIRED_KEYS = ("generator", "methods", "replicates")
OPTIONAL_KEYS = ("grid", "parameters", "metrics", "seed", "keep_draws", "method_defaults")


def read_study(path: PathLike) -> Study:
    """Read a study file."""
    return _read_study_file(path)[0]


def list_input_files(path: PathLike) -> list[Path]:
    """Return a study file's path, and the paths of the files that it names."""
    return [Path(path), *_read_study_file(path)[1]]


def _read_study_file(path: PathLike) -> tuple[Study, list[Path]]:
    path = Path(path).expanduser()
    try:
        return _build_study(tomllib.loads(path.read_text("utf-8-sig")), path.parent)
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}. Check the path.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not TOML in UTF-8: {error}. Correct it; a study written in Python is run "
            "from Python, by jaxsel.sweep."
        ) from error
    except InputError as error:
        raise InputError(f"In {path}: {error}") from error


def _build_study(fields: dict[str, Any], directory: Path) -> tuple[Study, list[Path]]:
    for name in fields:
        check_choice("key", name, REQUIRED_KEYS + OPTIONAL_KEYS)
    for name in REQUIRED_KEYS:
        if name not in fields:
            raise InputError(f"The key {name!r} is missing. Add it above the first [table].")
    defaults, tables = fields.pop("method_defaults", {}), fields.pop("methods")
    if not isinstance(tables, dict) or not all(
        isinstance(table, dict) for table in (defaults, *tables.values())
    ):
        raise InputError('Give each method a table, such as [methods.lasso] with fit = "lmm".')
    methods, group_files = {}, []
    for name, table in tables.items():
        options = defaults | table
        fit = options.pop("fit", None)
        check_choice(f"fit in [methods.{name}]", fit, METHODS)
        if isinstance(options.get("groups"), str):
            options["groups"] = directory / Path(options["groups"]).expanduser()
            group_files.append(options["groups"])
        methods[name] = METHODS[fit](**options)
    return Study(methods=methods, **fields), group_files
