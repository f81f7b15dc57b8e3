"""Coefficients that have no finite maximum-likelihood estimate, and so rest on their prior."""

import numpy as np

from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.separation import find_separating_directions, flag_undetermined
from jaxsel_kernels.likelihoods import AbstractLikelihood

MARKERS_PER_BLOCK = 512


def flag_separating_terms(
    likelihood: AbstractLikelihood,
    visits: LongitudinalData,
    selected_markers: np.ndarray,
    residuals: np.ndarray,
) -> np.ndarray:
    """Flag the terms that separate the responses, completely or quasi-completely.

    The covariates and the ``selected_markers`` are examined jointly, and other markers singly.
    """
    flags = np.zeros(visits.n_fixed + len(visits.marker_names), bool)
    for start in range(0, len(visits.marker_names), MARKERS_PER_BLOCK):
        block = slice(start, start + MARKERS_PER_BLOCK)
        columns = visits.markers.get_column_block(visits.subjects, block)
        flags[visits.n_fixed :][block] = _flag_single_columns(likelihood, columns, visits.response)
    selected = visits.markers.get_column_block(visits.subjects, selected_markers)
    columns = np.hstack([visits.covariates, selected])
    means, sds = columns.mean(axis=0), columns.std(axis=0)
    design = np.column_stack([np.ones(len(columns)), (columns - means) / sds])
    directions = find_separating_directions(design, visits.response, residuals, likelihood)
    if len(directions):
        terms = np.append(np.arange(visits.n_fixed), visits.n_fixed + selected_markers)
        flags[terms] |= flag_undetermined(directions, np.append(0, means / sds))
    return flags


def _flag_single_columns(
    likelihood: AbstractLikelihood, columns: np.ndarray, response: np.ndarray
) -> np.ndarray:
    # A positive count bounds its predictor on both sides, and so belongs to both sets.
    upper, lower = columns[response > 0], columns[response < likelihood.response_range[1]]
    return (upper.min(axis=0) >= lower.max(axis=0)) | (upper.max(axis=0) <= lower.min(axis=0))
