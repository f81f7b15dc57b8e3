"""The keys under which saved fits store the schema and the omissions.

Each map goes from a Python field to its key in the file. Renaming a field changes the left side
only. A field whose key is absent from an older file takes its default.
"""

from collections.abc import Mapping
from typing import Any

from jaxsel.data.columns import TimeAxis
from jaxsel.data.design import ExcludedData, Schema
from jaxsel.data.terms import Feature

SCHEMA_KEYS = {
    "response": "response",
    "subject": "subject",
    "time": "time",
    "levels": "levels",
    "covariates": "covariates",
    "markers": "markers",
    "classes": "classes",
    "matched": "matched",
    "logged": "logged",
    "random_groups": "random_groups",
    "offset": "offset",
    "offset_takes_log": "offset_takes_log",
    "marker_means": "marker_means",
}
TIME_AXIS_KEYS = {"column": "column", "dates": "dates", "zero": "zero"}
OMISSION_KEYS = {
    "dropped_rows": "dropped_rows",
    "missing_by_column": "missing_by_column",
    "constant_markers": "constant_markers",
    "unused_columns": "unused_columns",
    "notes": "notes",
}


def serialize_fields(record: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of a record's fields, by saved key."""
    return {key: getattr(record, field) for field, key in keys.items()}


def deserialize_fields(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return saved values by field name, as keywords for the record's constructor."""
    return {field: saved[key] for field, key in keys.items() if key in saved}


def serialize_design(schema: Schema, omissions: ExcludedData) -> dict[str, Any]:
    """Return the entries ``schema`` and ``omissions`` of a saved fit's metadata."""
    saved = serialize_fields(schema, SCHEMA_KEYS)
    saved["time"] = schema.time and serialize_fields(schema.time, TIME_AXIS_KEYS)
    for key in ("covariates", "markers"):
        saved[key] = [[feature.parts] for feature in saved[key]]
    return {"schema": saved, "omissions": serialize_fields(omissions, OMISSION_KEYS)}


def deserialize_design(metadata: Mapping[str, Any]) -> tuple[Schema, ExcludedData]:
    """Invert ``serialize_design``, after a round trip through JSON."""
    saved = dict(metadata["schema"])
    saved["time"] = saved["time"] and TimeAxis(**deserialize_fields(saved["time"], TIME_AXIS_KEYS))
    for key in ("covariates", "markers"):
        saved[key] = tuple(Feature(tuple(map(tuple, parts))) for (parts,) in saved[key])
    omissions = ExcludedData(**deserialize_fields(metadata["omissions"], OMISSION_KEYS))
    return Schema(**deserialize_fields(saved, SCHEMA_KEYS)), omissions
