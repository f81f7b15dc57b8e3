"""Replacing a missing marker value by the marker's mean in the training rows.

Neither the response nor a held-out row enters an imputed value, so cross-validation stays valid.
"""

import dataclasses
from itertools import compress

import numpy as np

from jaxsel.data.design import Design
from jaxsel.errors import InputError, format_name_list
from jaxsel_kernels.scaling import impute_row_means


def impute_markers(markers: np.ndarray, is_training: np.ndarray | None = None) -> np.ndarray:
    """Complete ``markers (rows, p)`` from the training rows, which by default are all.

    Complete markers are returned as they are. Inside a kernel, call ``impute_row_means``.
    """
    if not np.isnan(markers).any():
        return markers
    row_mask = np.ones(len(markers), bool) if is_training is None else is_training
    return impute_row_means(markers.T, row_mask).T


def prepare_imputation(design: Design) -> Design:
    """Exclude the markers that have no value, and record the others' means for prediction.

    The returned markers keep their missing values, so that each fold can impute its own.
    """
    schema, omissions, markers = design.schema, design.omissions, design.markers
    missing_counts = np.isnan(markers).sum(axis=0)
    if not (has_values := missing_counts < len(markers)).all():
        empty = list(compress(schema.marker_names, ~has_values))
        if not has_values.any():
            raise InputError(f"No marker has a value: {format_name_list(empty)}. Give others.")
        schema = dataclasses.replace(schema, markers=tuple(compress(schema.markers, has_values)))
        omissions = omissions._replace(constant_markers=omissions.constant_markers + empty)
        markers, missing_counts = markers[:, has_values], missing_counts[has_values]
    means = markers.mean(axis=0)
    if (is_incomplete := missing_counts > 0).any():
        means[is_incomplete] = np.nanmean(markers[:, is_incomplete], axis=0)
        note = (
            f"Imputed {missing_counts.sum():,} missing value(s) of {is_incomplete.sum():,} "
            f"marker(s), up to {missing_counts.max() / len(markers):.0%} of a marker, by the "
            "marker's mean in the training rows."
        )
        omissions = omissions._replace(notes=[*omissions.notes, note])
    marker_means = dict(zip(schema.marker_names, means.tolist(), strict=True))
    schema = dataclasses.replace(schema, marker_means=marker_means)
    return dataclasses.replace(design, schema=schema, omissions=omissions, markers=markers)
