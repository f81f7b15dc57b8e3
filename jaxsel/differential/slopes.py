"""Finding, from many markers together, the tested variables in whose slope subjects differ.

A random intercept alone then gives tests that reject too often. One marker shows this with little
power, and choosing the model marker by marker would distort its own test.
"""

import dataclasses
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, fdtrc

from jaxsel.differential.design import DifferentialDesign, RandomTerm, varies_within
from jaxsel.differential.detection import build_indicators
from jaxsel.differential.markers import MarkerReader, MarkerStatus

# The level of the test for one marker, which falls with the square root of the sample's size.
SINGLE_MARKER_LEVEL = 0.25
# With fewer markers, a factor's levels are taken as equally spaced.
MIN_MARKERS_FOR_SCORES = 20


def add_needed_slopes(design: DifferentialDesign, reader: MarkerReader) -> DifferentialDesign:
    """Return the design with a random slope on each variable of ``terms`` that needs one."""
    if (term := design.subject_term) is None:
        return design
    names = [
        name
        for name in dict.fromkeys(chain(*design.terms))
        if varies_within(design.variables[name].astype(float), term.codes)
        and not any(x == name or x.startswith(f"{name}[") for x in term.slope_names)
    ]
    if not names:
        return design
    basis, block = design.orthogonal_basis[0], reader.read_sample()
    values = block.values[block.statuses == MarkerStatus.OK].T
    for name in names:
        if not values.size or term.level_count * (2 + len(term.slope_names)) >= len(values):
            break
        column, sample = design.variables[name].astype(float), values
        if (
            len(design.schema.levels.get(name, ())) > 2
            and values.shape[1] >= MIN_MARKERS_FOR_SCORES
        ):
            codes = design.variables[name]
            column = _estimate_scores(basis, term, codes, values[:, ::2])[codes]
            sample = values[:, 1::2]
        p_values = _test_slopes(basis, term, column, sample)
        # Fisher's combination is sensitive both to a few large variances and to many small ones.
        statistic, count = -2 * np.log(np.maximum(p_values, 1e-300)).sum(), p_values.size
        if count and chdtrc(2 * count, statistic) < SINGLE_MARKER_LEVEL / count**0.5:
            term = term.append_slope(name, column)
    return dataclasses.replace(design, random_terms=[term, *design.random_terms[1:]])


def _project_out(
    columns: np.ndarray, direction: np.ndarray, indicators: sparse.csr_array
) -> np.ndarray:
    """Regress ``columns`` ``(k, rows, markers)`` on ``direction`` within each subject, in place.

    Returns each marker's number of subjects in which ``direction`` is not zero.
    """
    lengths = indicators @ direction**2
    is_used = lengths > 1e-12 * lengths.max()
    direction = direction * (indicators.T @ (is_used / np.sqrt(np.where(is_used, lengths, 1))))
    for column in columns:
        column -= direction * (indicators.T @ (indicators @ (direction * column)))
    return is_used.sum(axis=0)


def _test_slopes(
    basis: np.ndarray, term: RandomTerm, column: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the p-value of each testable marker's F test of a fixed slope for each subject."""
    mask, indicators = ~np.isnan(values), build_indicators(term.codes)
    centred = np.where(mask, values - np.nanmean(values, axis=0), 0)
    directions = np.column_stack([term.slopes, column])
    directions = (directions - directions.mean(axis=0)) / directions.std(axis=0)
    shared = np.column_stack([np.ones(len(basis)), directions, basis[:, 1:]])
    columns = np.concatenate([shared.T[:, :, None] * mask, centred[None]])
    df, fits = mask.sum(axis=0), []
    for index in range(1 + directions.shape[1]):
        df = df - _project_out(columns[index + 1 :], columns[index], indicators)
        if index >= directions.shape[1] - 1:
            rest = columns[1 + directions.shape[1] :].transpose(2, 0, 1)
            gram = (rest := np.ascontiguousarray(rest)) @ rest.mT
            eigenvalues, vectors = np.linalg.eigh(gram[:, :-1, :-1])
            is_kept = eigenvalues > 1e-9
            projections = (vectors.mT @ gram[:, :-1, -1:])[..., 0]
            explained = (is_kept * projections**2 / np.where(is_kept, eigenvalues, 1)).sum(axis=1)
            fits.append([gram[:, -1, -1] - explained, df - is_kept.sum(axis=1)])
    (squares, df), (slope_squares, slope_df) = fits
    with np.errstate(invalid="ignore", divide="ignore"):
        statistics = (squares / slope_squares - 1) * slope_df / (df - slope_df)
    p_values = fdtrc(df - slope_df, slope_df, statistics)
    return p_values[np.isfinite(p_values) & (slope_df > 0) & (df > slope_df)]


def _estimate_scores(
    basis: np.ndarray, term: RandomTerm, codes: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the scores of a factor's levels along which subjects differ most.

    For visits at which subjects follow their own straight lines, these are the visits' times.
    """
    mask, levels = ~np.isnan(values), build_indicators(codes)
    residuals = np.where(mask, values - np.nanmean(values, axis=0), 0)
    residuals = (residuals - basis @ (basis.T @ residuals / len(basis))) * mask
    _project_out(residuals[None], mask, build_indicators(term.codes))
    residuals /= np.maximum(residuals.std(axis=0), 1e-300)
    level_count = levels.shape[0]
    cells = sparse.csr_array(
        (
            levels.sum(axis=1)[codes] ** -0.5,
            (codes * term.level_count + term.codes, np.arange(codes.size)),
        ),
        (level_count * term.level_count, codes.size),
    )
    profiles = (cells @ residuals).reshape(level_count, -1)
    scores = np.linalg.eigh(profiles @ profiles.T)[1][:, -1] * levels.sum(axis=1) ** -0.5
    scores -= scores[0]
    return scores / scores[np.abs(scores).argmax()]
