"""Upgrading a saved fit from each earlier format version, at load."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

_SKIPPED_LINE = "Skipped a line outside the table: "
_NOTE_WITH_KEYS = re.compile(r"([\d,]+ row\(s\) of the \w+ table [^:]*): \S.* = .*", re.DOTALL)


def migrate_metadata(metadata: dict[str, Any], version: int) -> None:
    """Upgrade ``metadata`` in place. Versions 2, 4 and 5 only added kinds and optional keys."""
    if version < 3:
        _remove_input_text_from_notes(metadata)


def migrate_arrays(tree: "xr.DataTree") -> None:
    """Upgrade ``tree`` in place. A tail ESS that was never computed is NaN, and fails no check."""
    if "diagnostics" in tree.children and "ess_tail" not in tree["diagnostics"]:
        tree["diagnostics/ess_tail"] = tree["diagnostics/ess"] * np.nan


def _remove_input_text_from_notes(metadata: dict[str, Any]) -> None:
    """Notes quoted skipped lines and unmatched keys. The originals move to the settings."""
    original_notes = metadata["omissions"].get("notes", [])
    notes = [
        _NOTE_WITH_KEYS.sub(r"\1.", note)
        for note in original_notes
        if not note.startswith(_SKIPPED_LINE)
    ]
    if skipped_count := len(original_notes) - len(notes):
        notes.insert(0, f"Skipped {skipped_count:,} line(s) outside the table.")
    if notes != original_notes:
        metadata["omissions"]["notes"] = notes
        metadata["settings"]["original_notes"] = original_notes
