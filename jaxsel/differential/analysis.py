"""Fitting and testing all markers of a design, block by block."""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxsel.differential.contrasts import BlockContrasts, Contrasts
from jaxsel.differential.design import DifferentialDesign
from jaxsel.differential.detection import DetectionTest, build_indicators
from jaxsel.differential.hypotheses import Hypotheses
from jaxsel.differential.layout import build_arrays, compute_random_columns
from jaxsel.differential.markers import MarkerBlock, MarkerReader, MarkerStatus
from jaxsel.differential.options import DifferentialOptions
from jaxsel.differential.solver import BlockInput, DifferentialSolver, choose_block_size
from jaxsel.differential.tabulation import Table, tabulate_coefficients, tabulate_terms
from jaxsel.differential.variances import VarianceTables
from jaxsel.runtime.algorithm import Solution
from jaxsel.runtime.executor import FitCoroutine, Request
from jaxsel_kernels.differential.fit import Estimates
from jaxsel_kernels.differential.optimizer import MAX_CONVERGED_DECREMENT, MAX_VARIANCE

# A residual sum of squares below this fraction of the total is rounding error.
MIN_RESIDUAL_FRACTION = 1e-13
# At the bound of a variance ratio, a larger decrement shows a likelihood without a maximum.
MAX_BOUNDED_DECREMENT = 0.1
# As the residual variance tends to 0, rounding error can stop the optimizer from this ratio on.
MIN_STALLED_VARIANCE = 1e4


class Analysis(NamedTuple):
    """The tests of the coefficients and of the terms, and arrays that have the markers last."""

    coefficients: Table
    terms: Table
    markers: dict[str, np.ndarray]


class _BlockResult(NamedTuple):
    contrasts: list[Contrasts]
    detection: np.ndarray
    markers: dict[str, np.ndarray]


def split_markers(marker_count: int, size: int) -> list[np.ndarray]:
    """Return the indices of each block of at most ``size`` markers."""
    return np.split(np.arange(marker_count), range(size, marker_count, size))


def analyze_markers(
    design: DifferentialDesign,
    reader: MarkerReader,
    hypotheses: Hypotheses,
    options: DifferentialOptions,
) -> FitCoroutine[Analysis]:
    """Test ``hypotheses``, which are on the design's orthogonal basis, for every marker."""
    arrays = build_arrays(design, pads_coarsely=options.is_replicated)
    variances, is_pooled = VarianceTables(design), options.moderate and not options.is_replicated
    detection = DetectionTest(design, hypotheses)
    if options.moderate:
        terms = {name: _separate_strata(design, x) for name, x in hypotheses.terms.items()}
        hypotheses = hypotheses._replace(terms=terms)
    uses_kenward_roger = options.choose_df_method(design.rows.size) == "kenward_roger"

    def summarize(solution: Solution, _: BlockInput) -> _BlockResult:
        block, fit = solution.value
        statuses = _find_statuses(block, fit)
        invalid = np.where(statuses == MarkerStatus.OK, 0, np.nan)
        fit = fit._replace(scale=fit.scale + invalid)
        contrasts = BlockContrasts(
            fit, is_moderated=options.moderate, uses_kenward_roger=uses_kenward_roger
        )
        markers = {
            "status": statuses,
            "n_rows": block.detected_counts,
            "at_bound": variances.flag_boundary(fit) & (statuses == MarkerStatus.OK),
            "components": variances.compute_components(fit),
            "proportions": variances.compute_proportions(fit)
            + np.where(contrasts.is_deficient, np.nan, 0),
        }
        p_values = detection.compute_p_values(block.is_undetected, block.is_missing)
        return _BlockResult(contrasts.compute_all(hypotheses), p_values, markers)

    size, data = choose_block_size(arrays, len(reader.names)), (arrays.layout, arrays.model)
    items = [
        BlockInput(data, arrays.row_indices, size, partial(reader.read_block, indices))
        for indices in split_markers(len(reader.names), size)
    ]
    blocks = yield Request(DifferentialSolver(uses_kenward_roger), items, reduce_solution=summarize)
    rows, *term_contrasts = (
        Contrasts(*map(np.hstack, zip(*parts, strict=True)))
        for parts in zip(*(block.contrasts for block in blocks), strict=True)
    )
    markers = {
        name: np.concatenate([block.markers[name] for block in blocks], axis=-1)
        for name in blocks[0].markers
    }
    is_untested = np.isnan(rows.estimate[hypotheses.is_tested]).all(axis=0)
    markers["status"][is_untested & (markers["status"] == MarkerStatus.OK)] = (
        MarkerStatus.NOT_ESTIMABLE
    )
    p_values = np.hstack([block.detection for block in blocks])
    row_detection, term_detection = (
        (None, None) if np.isnan(p_values).all() else np.split(p_values, [len(hypotheses.names)])
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        return Analysis(
            tabulate_coefficients(rows, row_detection, is_pooled),
            tabulate_terms(term_contrasts, term_detection, is_pooled),
            markers,
        )


def _find_statuses(block: MarkerBlock, fit: Estimates) -> np.ndarray:
    is_converged, largest = (
        fit.decrement <= MAX_CONVERGED_DECREMENT,
        fit.variances.max(0, initial=0),
    )
    is_at_bound = largest > np.where(is_converged, MAX_VARIANCE, MIN_STALLED_VARIANCE)
    has_residuals = fit.scale * fit.residual_df > MIN_RESIDUAL_FRACTION * fit.total_squares
    conditions = {
        MarkerStatus.TOO_FEW_VALUES: fit.residual_df < 1,
        MarkerStatus.NO_RESIDUAL_VARIANCE: ~has_residuals
        | (is_at_bound & (fit.decrement > MAX_BOUNDED_DECREMENT)),
        MarkerStatus.NOT_CONVERGED: ~(is_at_bound | is_converged),
    }
    statuses = np.select(list(conditions.values()), list(conditions))
    return np.where(block.statuses == MarkerStatus.OK, statuses, block.statuses).astype(np.int8)


def _separate_strata(design: DifferentialDesign, weights: np.ndarray) -> np.ndarray:
    """Return a basis of a joint hypothesis whose rows go from least to most affected by the random
    effects, so that each row's variance has one source and one prior.
    """
    if len(weights) == 1:
        return weights
    weights = np.linalg.solve(np.linalg.cholesky(weights @ weights.T), weights)
    contrasts = design.orthogonal_basis[0] @ weights.T / np.sqrt(design.rows.size)
    # The diagonal breaks ties, which rounding error would otherwise do.
    covariance = np.diag(1e-6 * np.arange(len(weights)))
    for term in design.random_terms:
        for column in compute_random_columns(term).T:
            loadings = build_indicators(term.codes) @ (column[:, None] * contrasts)
            covariance += loadings.T @ loadings
    return np.linalg.eigh(covariance)[1].T @ weights
