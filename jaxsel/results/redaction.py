"""Removing from a fit the names that may identify subjects, for its report."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jaxsel.data.design import Schema
from jaxsel.data.terms import Feature
from jaxsel.results.saved_keys import serialize_design

if TYPE_CHECKING:
    from jaxsel.results.base import Result

ResultType = TypeVar("ResultType", bound="Result")

# A covariate such as a patient or a family has many levels, or few subjects per level.
MAX_NAMED_LEVELS = 10
MIN_SUBJECTS_PER_LEVEL = 3


def redact_factor_levels(fit: ResultType) -> ResultType:
    """Return the fit with terms such as ``patient[MRN17]`` renamed to ``patient[#2]``.

    The renaming is applied to the saved form, so it reaches every table, plot and paragraph.
    """
    schema = fit.schema
    aliases = {
        column: {level: f"#{index + 1}" for index, level in enumerate(levels)}
        for column, levels in schema.levels.items()
        if _may_identify_subjects(fit, column)
    }
    if not aliases:
        return fit
    redacted_schema = _rename_levels(schema, aliases)
    names = dict(zip(schema.terms, redacted_schema.terms, strict=True))
    tree = fit.to_tree()
    for node in tree.subtree:
        group = node.to_dataset(inherit=False)
        node.dataset = group.assign(
            {
                key: (
                    variable.dims,
                    np.array(_rename_terms(variable.values.tolist(), names), object),
                )
                for key, variable in group.variables.items()
                if variable.dtype.kind in "OUT" and variable.size
            }
        )
    # A product with a level that is constant is listed under its name, but has no term.
    constant_markers = [
        next((f"{column}[#]" for column in aliases if f"{column}[" in name), name)
        for name in fit.omissions.constant_markers
    ]
    omissions = fit.omissions._replace(constant_markers=constant_markers)
    metadata = _rename_terms(json.loads(tree.attrs["jaxsel_metadata"]), names)
    return fit.from_tree(tree, metadata | serialize_design(redacted_schema, omissions))


def redact_unused_columns(fit: ResultType) -> ResultType:
    """Return the fit with a count of its unused columns, whose names may be those of samples."""
    if not (unused_count := len(fit.omissions.unused_columns)):
        return fit
    notes = [*fit.omissions.notes, f"{unused_count:,} column(s) were not used."]
    omissions = fit.omissions._replace(unused_columns=[], notes=notes)
    return dataclasses.replace(fit, omissions=omissions)


def _may_identify_subjects(fit: "Result", column: str) -> bool:
    level_count = len(fit.schema.levels[column])
    return (
        column in (fit.schema.subject, fit.schema.matched)
        or level_count > MAX_NAMED_LEVELS
        or _count_subjects(fit) < MIN_SUBJECTS_PER_LEVEL * level_count
    )


def _count_subjects(fit: Any) -> int:
    """Return the number of subjects, or of rows if the method has no subject column."""
    if hasattr(fit, "pairs"):
        return fit.pairs.cases.size
    return getattr(fit, "n_subjects", 0) or fit.settings.get("n_subjects") or fit.settings["n_rows"]


def _rename_levels(schema: Schema, aliases: dict[str, Any]) -> Schema:
    def rename_feature(feature: Feature) -> Feature:
        return Feature(
            tuple((name, aliases.get(name, {}).get(level, level)) for name, level in feature.parts)
        )

    return dataclasses.replace(
        schema,
        levels=dict(schema.levels) | {name: list(x.values()) for name, x in aliases.items()},
        covariates=tuple(map(rename_feature, schema.covariates)),
        markers=tuple(map(rename_feature, schema.markers)),
    )


def _rename_terms(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _rename_terms(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_rename_terms(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value
