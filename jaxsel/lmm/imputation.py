"""Predictive mean matching, for far more markers than subjects.

Each marker is regressed on the auxiliary variables, on factors that many markers share, and on
its closest partners. A missing value then takes the value of a donor whose prediction is near its
own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from jaxsel.data.spline import build_spline_basis
from jaxsel.lmm.markers import MarkerTable
from jaxsel.lmm.visits import LongitudinalData

DONOR_COUNT = 5
CYCLE_COUNT = 3
PARTNER_COUNT = 3
MAX_FACTORS = 10
# With fewer markers than this there are no factors, and more partners instead.
MIN_MARKERS_FOR_FACTORS = 40
MAX_TREND_COLUMNS = 6
ELEMENTS_PER_BLOCK = 2_000_000


def impute_markers(
    visits: LongitudinalData,
    count: int,
    rng: np.random.Generator,
    *,
    use_response: bool = True,
    has_curved_trend: bool = False,
) -> list[MarkerTable]:
    """Return ``count`` imputations, by subject for markers that are constant within each.

    Without the response as a predictor, a marker's effect on it would be diluted.
    """
    markers, subjects, times = visits.markers, visits.subjects, visits.markers.slope_basis
    visit_counts, constant = np.bincount(subjects), markers.counts.constant

    def average_by_subject(values: np.ndarray) -> np.ndarray:
        return (
            np.add.reduceat(values, np.cumsum(visit_counts) - visit_counts) / visit_counts[:, None]
        )

    per_visit, per_subject = visits.covariates, average_by_subject(visits.covariates)
    if has_curved_trend:
        basis = build_spline_basis(visits.times, min(MAX_TREND_COLUMNS, subjects.size // 20))
        per_visit = np.hstack([per_visit, basis.evaluate(visits.times)])
    groupings = [group.codes for group in visits.groups]
    groupings += [visits.sets[subjects]] if visits.set_group and visits.sets is not None else []
    if use_response:
        fixed = np.column_stack([np.ones(subjects.size), _standardize(per_visit)])
        residuals = visits.response - fixed @ np.linalg.lstsq(fixed, visits.response)[0]
        for codes in groupings:
            residuals = (
                residuals
                - _average_other_rows(residuals[None], np.ones((1, codes.size), bool), codes)[0]
            )
        trends = average_by_subject(np.column_stack([residuals, residuals * times]))
        per_subject = np.hstack([per_subject, trends])
        per_visit = np.column_stack([per_visit, residuals, trends[subjects, 0]])

    constant_matcher = PredictiveMeanMatcher(
        markers.levels[:, :constant], per_subject, [x[visits.first_rows] for x in groupings]
    )
    varying_matcher = PredictiveMeanMatcher(markers.varying, per_visit, [subjects, *groupings])
    return [
        dataclasses.replace(
            markers,
            levels=np.hstack([constant_matcher.impute(rng), markers.levels[:, constant:]]),
            varying=varying_matcher.impute(rng),
        )
        for _ in range(count)
    ]


class PredictiveMeanMatcher:
    """Imputes the columns of one matrix. Rows in one level of a grouping inform each other."""

    def __init__(
        self, values: np.ndarray, auxiliary: np.ndarray, groupings: Sequence[np.ndarray] = ()
    ) -> None:
        self.values, self.is_observed = values.T, ~np.isnan(values.T)
        self.targets = np.flatnonzero(~self.is_observed.all(axis=1))
        if not self.targets.size:
            return
        self.z_scores = np.nan_to_num(_standardize(values)).T
        self.shared = [np.column_stack([np.ones(len(values)), _standardize(auxiliary)])] * 2
        residuals = self.z_scores
        if len(residuals) >= MIN_MARKERS_FOR_FACTORS:
            # Odd markers get the even ones' factors, so that none helps to predict itself.
            factors = [_find_factors(self.z_scores[1 - parity :: 2]) for parity in range(2)]
            self.shared = [
                np.hstack([self.shared[0], parity_factors]) for parity_factors in factors
            ]
            residuals = residuals - residuals @ factors[0] @ factors[0].T / len(values)
        self.partners = _find_partners(residuals, self.targets)
        self.other_row_means = [
            _average_other_rows(self.z_scores, self.is_observed, codes) for codes in groupings
        ]

    def impute(self, rng: np.random.Generator) -> np.ndarray:
        """Return one completed matrix."""
        if not self.targets.size:
            return self.values.T
        values, z_scores = self.values.copy(), np.pad(self.z_scores, [(0, 1), (0, 0)])
        block_size = max(
            1, ELEMENTS_PER_BLOCK // (values.shape[1] * (self.shared[0].shape[1] + 12))
        )
        has_partners = (self.partners < len(values)).any(axis=1)
        for cycle in range(CYCLE_COUNT):
            for parity, shared in enumerate(self.shared):
                # Only partners change between cycles.
                pending_indices = np.flatnonzero(
                    (self.targets % 2 == parity) & (has_partners | (cycle == 0))
                )
                for block in (
                    pending_indices[start : start + block_size]
                    for start in range(0, pending_indices.size, block_size)
                ):
                    markers = self.targets[block]
                    marker_predictors = [z_scores[self.partners[block]]]
                    marker_predictors += [x[markers, None] for x in self.other_row_means]
                    common = np.broadcast_to(shared.T, (block.size, *shared.T.shape))
                    predictors = np.concatenate([common, *marker_predictors], axis=1)
                    marker_indices, missing_rows, donors = _match_donors(
                        predictors, z_scores[markers], self.is_observed[markers], rng
                    )
                    for array in (values, z_scores):
                        array[markers[marker_indices], missing_rows] = array[
                            markers[marker_indices], donors
                        ]
        return values.T


def _match_donors(
    predictors: np.ndarray, values: np.ndarray, is_observed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each missing value's marker and row, and its donor's row.

    Donors are predicted by the estimated coefficients and recipients by a posterior draw of them,
    so that imputations vary as much as the regression is uncertain (Little, 1988).
    """
    observed_predictors, row_count = predictors * is_observed[:, None], is_observed.shape[1]
    cholesky_factor = np.linalg.cholesky(
        observed_predictors @ observed_predictors.mT + np.eye(observed_predictors.shape[1])
    )
    whitened = np.linalg.solve(cholesky_factor, observed_predictors @ values[..., None])
    noise = rng.standard_normal(whitened.shape)
    fitted, perturbation = np.moveaxis(
        predictors.mT @ np.linalg.solve(cholesky_factor.mT, np.dstack([whitened, noise])), 2, 0
    )
    degrees_of_freedom = np.maximum(
        is_observed.sum(axis=1) - observed_predictors.any(axis=2).sum(axis=1), 2
    )
    standard_deviations = np.sqrt(
        np.sum((values - fitted) ** 2, axis=1, where=is_observed)
        / rng.chisquare(degrees_of_freedom)
    )
    marker_indices, missing_rows = np.nonzero(~is_observed)
    target_predictions = (
        fitted[marker_indices, missing_rows]
        + standard_deviations[marker_indices] * perturbation[marker_indices, missing_rows]
    )

    # Predictions tie where predictors are discrete, and the first rows would always win.
    fitted = np.where(is_observed, fitted + 1e-9 * rng.standard_normal(fitted.shape), np.inf)
    order = np.argsort(fitted, axis=1)
    ranked = np.take_along_axis(fitted, order, axis=1)
    # Each marker's predictions are mapped to a disjoint interval, so that one search suffices.
    search_keys = (np.arctan(ranked) + 4 * np.arange(len(ranked))[:, None]).ravel()
    insertion_indices = (
        np.searchsorted(search_keys, np.arctan(target_predictions) + 4 * marker_indices)
        - marker_indices * row_count
    )
    candidate_indices = insertion_indices[:, None] + np.arange(-DONOR_COUNT, DONOR_COUNT)
    distances = np.abs(
        ranked[marker_indices[:, None], candidate_indices % row_count] - target_predictions[:, None]
    )
    distances[(candidate_indices < 0) | (candidate_indices >= row_count)] = np.inf
    donor_ranks = rng.integers(np.minimum(DONOR_COUNT, is_observed.sum(axis=1))[marker_indices])
    missing_indices = np.arange(marker_indices.size)
    return (
        marker_indices,
        missing_rows,
        order[
            marker_indices,
            candidate_indices[
                missing_indices, np.argsort(distances, axis=1)[missing_indices, donor_ranks]
            ],
        ],
    )


def _standardize(values: np.ndarray) -> np.ndarray:
    centred = values - np.nanmean(values, axis=0)
    standard_deviations = np.sqrt(np.nanmean(centred**2, axis=0))
    return centred / np.where(
        standard_deviations > 1e-12 * np.nanmax(np.abs(values), axis=0), standard_deviations, np.inf
    )


def _find_factors(z_scores: np.ndarray) -> np.ndarray:
    """Return the principal components, of variance 1, above the Marchenko-Pastur edge."""
    marker_count, row_count = z_scores.shape
    if marker_count < row_count:
        values, vectors = np.linalg.eigh(z_scores @ z_scores.T)
        vectors = z_scores.T @ vectors[:, -MAX_FACTORS:]
    else:
        values, vectors = np.linalg.eigh(z_scores.T @ z_scores)
    count = min(
        MAX_FACTORS, row_count // 8, np.sum(values > (marker_count**0.5 + row_count**0.5) ** 2)
    )
    return _standardize(vectors[:, ::-1][:, :count])


def _find_partners(z_scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each target's most correlated markers; ``marker_count`` for a nonsignificant one."""
    marker_count, row_count = z_scores.shape
    has_few_markers = marker_count < MIN_MARKERS_FOR_FACTORS
    count = min(
        marker_count - 1, max(PARTNER_COUNT, has_few_markers * min(MAX_FACTORS, row_count // 8))
    )
    z_scores = (z_scores / np.maximum(np.linalg.norm(z_scores, axis=1), 1e-12)[:, None]).astype(
        np.float32
    )
    min_correlation = np.tanh(
        (np.sqrt(2 * np.log(marker_count)) + 0.5 * (not has_few_markers)) / np.sqrt(row_count)
    )
    partners = np.full((targets.size, count), marker_count)
    for start in range(0, targets.size, 512):
        correlations = np.abs(z_scores[targets[start : start + 512]] @ z_scores.T)
        rows = np.arange(len(correlations))
        correlations[rows, targets[start : start + 512]] = 0
        for slot in range(count):
            best = correlations.argmax(axis=1)
            partners[start + rows, slot] = np.where(
                correlations[rows, best] > min_correlation, best, marker_count
            )
            correlations[rows, best] = 0
    return partners


def _average_other_rows(
    z_scores: np.ndarray, is_observed: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return, for each cell, the mean of the other values in its level, shrunk towards zero."""
    indicators = scipy.sparse.csr_array((np.ones(codes.size), (np.arange(codes.size), codes)))
    totals, counts = ((x @ indicators)[:, codes] - x for x in (z_scores, 1.0 * is_observed))
    return totals / (counts + 0.5)
