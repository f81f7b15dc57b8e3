"""A sweep's manifest: its study, the probes of the user's code, and a record of each run."""

import datetime
import importlib
import json
import platform
import re
from pathlib import Path
from typing import Any

from jaxsel.errors import InputError
from jaxsel.limits import count_cores
from jaxsel.sweeps.canonical_json import to_canonical_json

FORMAT_VERSION = 2


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest, migrated to the current format. It is empty if there is no file."""
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_text("utf-8"))
        version, _ = manifest["format"], manifest["study"]["metrics"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a sweep's manifest. Use another directory.") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this jaxsel reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxsel."
        )
    if version < 2:
        _migrate_format_1(manifest)
    return manifest


def add_run(
    manifest: dict[str, Any], study: dict[str, Any], probes: dict[str, Any]
) -> dict[str, Any]:
    """Return the manifest with one more run, which may extend the study."""
    stored_probes = manifest.get("probes", {})
    return {
        "format": FORMAT_VERSION,
        "study": _merge_studies(manifest.get("study", study), study),
        "runs": [*manifest.get("runs", []), _describe_run()],
        "probes": stored_probes
        | {name: x | stored_probes.get(name, {}) for name, x in probes.items()},
    }


def find_difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe the first change that prevents ``new`` from extending ``old``, if there is one."""
    extensible = {"grid", "methods", "replicates", "code"}
    pairs = {name: (old[name], new[name]) for name in new.keys() - extensible}
    pairs["the grid's names"] = sorted(old["grid"]), sorted(new["grid"])
    for method in old["methods"].keys() & new["methods"].keys():
        old_options, new_options = old["methods"][method], new["methods"][method]
        for option in old_options.keys() | new_options.keys():
            pairs[f"{option} of method {method!r}"] = (
                old_options.get(option),
                new_options.get(option),
            )
    for name, values in sorted(pairs.items()):
        old_text, new_text = map(to_canonical_json, values)
        if old_text != new_text:
            return f"{name} was {old_text} and is now {new_text}"
    for label, digest in new["code"].items():
        if old["code"].get(label, digest) != digest:
            return f"code of {label} has changed, or a value that it uses"
    return ""


def _migrate_format_1(manifest: dict[str, Any]) -> None:
    """Format 1 followed each name of user code by a digest, which cannot be recomputed."""

    def remove_digest(name: str) -> str:
        return re.sub(r" [0-9a-f]{16}$", "", name)

    study = manifest["study"]
    study["generator"] = remove_digest(study["generator"])
    study["metrics"] = {name: remove_digest(code) for name, code in study["metrics"].items()}
    for method in study["methods"].values():
        if "code" in method:
            method["code"] = remove_digest(method["code"])
    study["code"], manifest["probes"] = {}, {}


def _merge_studies(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    grid = {
        name: list(
            {to_canonical_json(value): value for value in [*values, *new["grid"][name]]}.values()
        )
        for name, values in old["grid"].items()
    }
    replicates = max(old["replicates"], new["replicates"])
    return old | {
        "grid": grid,
        "methods": old["methods"] | new["methods"],
        "replicates": replicates,
        "code": old["code"] | new["code"],
    }


def _describe_run() -> dict[str, Any]:
    packages = ("jaxsel", "jax", "jaxlib", "numpy", "pandas", "pyarrow")
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()}
        | {name: importlib.import_module(name).__version__ for name in packages},
        "hardware": {"system": platform.platform(), "cores": count_cores()},
        "workers": [],
    }
