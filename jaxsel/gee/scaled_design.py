"""A design on the scale on which its estimating equations are solved."""

from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.design import Design
from jaxsel.data.imputation import impute_markers
from jaxsel.gee.clusters import build_working_correlation, centre_offset
from jaxsel.gee.options import PGEEOptions, resolve_penalty
from jaxsel_kernels.gee.solve import Equations
from jaxsel_kernels.likelihoods import NegativeBinomial
from jaxsel_kernels.scaling import standardize_rows

# A score's SD counts as the median's within the first of these log ratios, and in full from the
# second on. The first exceeds what chance gives markers of one kind.
SCALE_DEAD_ZONE = 0.15, 0.3
# Bounds the correlation in those SDs, and so their ratios.
MAX_SCALE_CORRELATION = 0.95


class ScaledDesign(NamedTuple):
    """``(column - mean) * unit`` for each term, and their ``equations``.

    The user's linear predictor is ``shift`` plus ``scale`` times that of the equations.
    ``score_scale`` is about the SD of one row's score, and so scales tolerances.
    """

    equations: Equations
    columns: np.ndarray
    means: np.ndarray
    units: np.ndarray
    shift: float
    scale: float
    score_scale: float


def compute_marker_scales(design: Design, residuals: np.ndarray, correlation: str) -> np.ndarray:
    """Return the SDs that make the markers' scores equally noisy, given null ``residuals``.

    If the response is correlated within subject, the score of a marker that varies only between
    subjects can be a fraction of that of one that varies within them. One penalty would then admit
    noise of one kind before any effect of the other.
    """
    subjects, visit_counts = design.subjects, np.bincount(design.subjects)
    squares, pair_count = residuals @ residuals, visit_counts @ (visit_counts - 1)
    products = np.sum(np.bincount(subjects, residuals) ** 2) - squares
    rho = np.clip(products / max(pair_count, 1) * subjects.size / squares, 0, MAX_SCALE_CORRELATION)
    markers = standardize_rows(impute_markers(design.markers).T, subjects >= 0).values
    sums = np.add.reduceat(markers, np.cumsum(visit_counts) - visit_counts, axis=1)
    between = sums**2 / visit_counts
    within = subjects.size - 1 - between.sum(axis=1)
    # Whitening divides by the eigenvalues of the residuals' correlation matrix.
    power = 1 if correlation == "independence" else -1
    variances = within * (1 - rho) ** power + between @ (1 + (visit_counts - 1) * rho) ** power
    log_ratios = np.log(np.quantile(variances, 0.5, method="lower") / variances) / 2
    return np.exp(log_ratios * np.interp(np.abs(log_ratios), SCALE_DEAD_ZONE, [0, 1]))


def scale_design(
    design: Design,
    candidates: np.ndarray,
    padded_count: int,
    options: PGEEOptions,
    marker_scales: np.ndarray | None = None,
) -> ScaledDesign:
    """Impute and scale the markers at ``candidates``, and pad them to ``padded_count``.

    ``marker_scales`` are the SDs that standardized markers get instead of 1.
    """
    fixed_count, response, family = (
        1 + design.covariates.shape[1],
        design.response,
        options.likelihood,
    )
    table = np.zeros((fixed_count + candidates.size, response.size))
    table[1:fixed_count] = design.covariates.T
    table[fixed_count:] = impute_markers(design.markers.T[candidates].T).T
    columns = np.zeros((fixed_count + padded_count, response.size))
    columns[: len(table)], means, units = standardize_rows(table, np.ones(response.size, bool))
    columns[0] = units[0] = 1
    # These convert the markers' KKT residuals to those of markers of SD 1.
    weights = 1.0 * (units[fixed_count:] > 0)
    if not options.standardize:
        columns[fixed_count : len(table)] = table[fixed_count:] - means[fixed_count:, None]
        weights, units[fixed_count:] = units[fixed_count:].copy(), weights
    elif marker_scales is not None:
        columns[fixed_count : len(table)] *= marker_scales[:, None]
        units[fixed_count:] *= marker_scales
        weights /= marker_scales

    offset, offset_mean = centre_offset(design)
    shift, scale, score_scale = -offset_mean, 1.0, response.std(ddof=1)
    if family.is_linear:
        shift, scale = response.mean(), score_scale**options.standardize
        response, score_scale = (response - shift) / scale, score_scale / scale
    elif isinstance(family, NegativeBinomial):
        score_scale = min(score_scale, response.mean() / score_scale)
    arrays: dict[str, Any] = {
        "response": response,
        "fixed": columns[:fixed_count],
        "markers": columns[fixed_count:],
        "weights": np.append(weights, np.zeros(padded_count - candidates.size)),
        "subject_count": float(len(design.subject_labels)),
    }
    if not family.is_linear:
        arrays |= {"offset": offset, "prior_precision": 0.0}
    equations = Equations(
        **arrays,
        family=family,
        correlation=build_working_correlation(design, options.correlation),
        penalty=resolve_penalty(options.penalty),
    )
    return ScaledDesign(equations, columns, means, units, shift, scale, float(score_scale))
