"""Sequencing counts as log counts per million with precision weights (Law et al., 2014)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsel.differential.options import DifferentialOptions
from jaxsel.errors import InputError

TREND_SPAN = 0.5
ROBUSTNESS_STEPS = 3
# The trend is fitted at points at most this fraction of the range apart, and interpolated.
TREND_SPACING = 0.01
# The fractions of log ratios and of mean abundances that TMM trims at each end.
RATIO_TRIM, ABUNDANCE_TRIM = 0.3, 0.05
MAX_TMM_CELLS = 12_000_000
# By default TMM is used if leaving it out would shift a typical marker by this many SEs.
MAX_COMPOSITION_SHIFT = 1.0
# The logarithm of a count near 0 follows the library size. If that has a larger t statistic for a
# tested contrast, markers need this count by default.
MAX_DEPTH_STATISTIC, DEFAULT_MIN_COUNT = 2.0, 10

# Maps marker indices to their counts, ``(markers, rows)``.
CountReader = Callable[[np.ndarray], np.ndarray]


class CountModel(NamedTuple):
    """Each row's log2 library size in millions, and the square root of the SD by log count.

    ``basis`` is the design's orthogonal basis, from which the counts are predicted.
    """

    log_sizes: np.ndarray
    basis: np.ndarray
    trend: tuple[np.ndarray, np.ndarray]
    normalization: str
    min_count: float

    def compute_weights(self, values: np.ndarray) -> np.ndarray:
        """Return the precision weights of log counts per million, ``(markers, rows)``."""
        fitted = _fit_least_squares(values, self.basis)[0]
        return np.interp(fitted + self.log_sizes, *self.trend) ** -4


def flag_low_counts(counts: np.ndarray, basis: np.ndarray, min_count: float) -> np.ndarray:
    """Tell which markers have a fitted count below ``min_count`` in every row."""
    if not min_count:
        return np.zeros(len(counts), bool)
    return _fit_least_squares(counts, basis)[0].max(axis=1) < min_count


def compute_log_cpm(counts: np.ndarray, log_sizes: np.ndarray) -> np.ndarray:
    """Return the log2 counts per million."""
    return np.log2(counts + 0.5) - log_sizes


def fit_count_model(
    read: CountReader,
    blocks: Sequence[np.ndarray],
    basis: np.ndarray,
    tested_weights: np.ndarray,
    options: DifferentialOptions,
    describe_row: Callable[[np.ndarray], str],
) -> CountModel:
    """Estimate the library sizes and the mean-variance trend from all ``blocks`` of markers."""
    sizes = np.sum([np.nansum(read(block), axis=0) for block in blocks], axis=0)
    if not sizes.all():
        raise InputError(f"Every count is 0 in {describe_row(sizes == 0)}. Drop that sample.")
    normalization, min_count = options.normalization, options.min_count
    contrasts = tested_weights @ basis.T
    contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True)
    if min_count is None:
        deviation = _fit_least_squares(np.log2(sizes)[None], basis)[1]
        is_confounded = (
            np.abs(contrasts @ np.log2(sizes)).max() > MAX_DEPTH_STATISTIC * deviation + 1e-9
        )
        min_count = DEFAULT_MIN_COUNT if is_confounded else 0
    if normalization != "total":
        stride = -(-sum(map(len, blocks)) * sizes.size // MAX_TMM_CELLS)
        sample = np.nan_to_num(np.vstack([read(block[::stride]) for block in blocks]))
        sample = sample[sample.any(axis=1) & ~flag_low_counts(sample, basis, min_count)]
        _check_marker_count(len(sample), min_count)
        factors = compute_tmm_factors(sample, sizes)
        if normalization == "auto":
            deviations = _fit_least_squares(compute_log_cpm(sample, np.log2(sizes)), basis)[1]
            shifts = np.abs(contrasts @ np.log2(factors))
            is_shifted = shifts.max() > MAX_COMPOSITION_SHIFT * np.median(deviations)
            normalization = "tmm" if is_shifted else "total"
        if normalization == "tmm":
            sizes = sizes * factors
    log_sizes, points = np.log2((sizes + 1) / 1e6), []
    for block in blocks:
        counts = read(block)
        is_used = (counts > 0).any(axis=1) & ~flag_low_counts(counts, basis, min_count)
        values = compute_log_cpm(counts[is_used], log_sizes)
        fitted, deviations = _fit_least_squares(values, basis)
        points.append([fitted.mean(axis=1) + log_sizes.mean(), np.sqrt(deviations)])
    means, roots = np.hstack(points)
    _check_marker_count(int(np.count_nonzero(roots)), min_count)
    return CountModel(log_sizes, basis, fit_lowess(means, roots), normalization, min_count)


def _check_marker_count(count: int, min_count: float) -> None:
    if count < 2:
        raise InputError(
            f"Only {count} marker(s) have varying counts, with min_count={min_count:g}. Give the "
            "whole count matrix, or lower min_count."
        )


def _fit_least_squares(values: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted values and the residual SDs. A missing value counts as the mean."""
    is_observed = ~np.isnan(values)
    counts = is_observed.sum(axis=1)
    if not is_observed.all():
        means = np.nansum(values, axis=1) / np.maximum(counts, 1)
        values = np.where(is_observed, values, means[:, None])
    fitted = (values @ basis / len(basis)) @ basis.T
    squares = ((values - fitted) ** 2).sum(axis=1)
    return fitted, np.sqrt(squares / np.maximum(counts - basis.shape[1], 1))


def compute_tmm_factors(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each library's trimmed mean of log ratios (Robinson and Oshlack, 2010)."""
    fractions = np.ascontiguousarray((counts / sizes).T)
    quartiles = np.quantile(fractions, 0.75, axis=1)
    reference = np.abs(quartiles - quartiles.mean()).argmin()
    log_factors = np.zeros(sizes.size)
    for index, row in enumerate(fractions):
        is_positive = (row > 0) & (fractions[reference] > 0)
        own, other = row[is_positive], fractions[reference, is_positive]
        ratios = np.log(own / other)
        is_kept = _flag_central(ratios, RATIO_TRIM) & _flag_central(own * other, ABUNDANCE_TRIM)
        variances = (1 / own - 1) / sizes[index] + (1 / other - 1) / sizes[reference]
        if (is_kept := is_kept & (variances > 0)).any():
            log_factors[index] = np.average(ratios[is_kept], weights=1 / variances[is_kept])
    return np.exp(log_factors - log_factors.mean())


def _flag_central(values: np.ndarray, trim: float) -> np.ndarray:
    if not values.size:
        return values > 0
    ranks = [count := int(trim * values.size), values.size - 1 - count]
    low, high = np.partition(values, ranks)[ranks]
    return (values >= low) & (values <= high)


def fit_lowess(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and values of a robust local linear regression (Cleveland, 1979)."""
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    knots, spacing = [x[0]], TREND_SPACING * np.ptp(x)
    while knots[-1] < x[-1]:
        following, last = np.searchsorted(x, [knots[-1], knots[-1] + spacing], "right")
        knots.append(x[max(following, last - 1)])
    count = max(2, int(TREND_SPAN * x.size + 1e-7))
    radii = [
        np.maximum(x[count - 1 :] - knot, knot - x[: x.size - count + 1]).min() for knot in knots
    ]
    robustness, values = np.ones(x.size), np.zeros(len(knots))
    for _ in range(1 + ROBUSTNESS_STEPS):
        for index, (knot, radius) in enumerate(zip(knots, radii, strict=True)):
            window = slice(
                np.searchsorted(x, knot - radius), np.searchsorted(x, knot + radius, "right")
            )
            offsets = x[window] - knot
            distances = np.abs(offsets) / (radius or 1)
            kernel = 1 - distances * distances * distances
            weights = kernel * kernel * kernel * robustness[window]
            if weights.sum() > 0:
                weights /= weights.sum()
                offsets -= (centre := weights @ offsets)
                spread = weights @ offsets**2
                slope = weights @ (offsets * y[window]) / spread if spread > 1e-12 else 0
                values[index] = weights @ y[window] - slope * centre
        residuals = np.abs(y - np.interp(x, knots, values))
        if (scale := 6 * np.median(residuals)) < 1e-7 * y.mean():
            break
        robustness = np.maximum(1 - (residuals / scale) ** 2, 0) ** 2
    return np.array(knots), np.maximum(values, 1e-3 * y.mean())
