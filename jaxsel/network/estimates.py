"""The shared slopes with their intervals, given weights for the responses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from jaxsel.data.design import INTERCEPT
from jaxsel.errors import check_between
from jaxsel.network.correlations import compute_column_sds
from jaxsel.network.responses import Regressions
from jaxsel.network.variances import HeldOutRows, compute_standardized_covariance
from jaxsel.network.weights import WeightEstimates
from jaxsel.runtime.method_protocol import SummaryTable


@dataclass
class LazyArray:
    """An array that is computed when NumPy first converts it."""

    compute_values: Callable[[], np.ndarray]

    @cached_property
    def _values(self) -> np.ndarray:
        return self.compute_values()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype)

    def __iter__(self) -> Iterator[Any]:
        # Without this, pandas takes the object for a scalar.
        return iter(self._values)


class Estimates(NamedTuple):
    """A covariate is reported as ``(x - centres) / scales``, and a response in its ``units``.

    ``means``, ``slopes`` and ``residual_sds`` are by response. By strength there are the
    ``weights``, the shared slopes' ``covariances`` and ``degrees_of_freedom``, and the weighted
    mean's variance: ``model_variances`` if the graph were true, and ``plug_in_variances`` by power.
    """

    centres: np.ndarray
    scales: np.ndarray
    means: np.ndarray
    units: np.ndarray
    slopes: np.ndarray
    residual_sds: np.ndarray
    inverse_gram: np.ndarray
    p_differ: np.ndarray | LazyArray
    weights: np.ndarray
    covariances: np.ndarray
    degrees_of_freedom: np.ndarray
    model_variances: np.ndarray = np.empty(0)
    plug_in_variances: np.ndarray = np.empty((0, 0))


class ChosenEstimates(NamedTuple):
    """The ``estimates`` at ``strength_index``, where the weighted mean has ``variance``."""

    estimates: Estimates
    strength_index: int
    variance: float
    row_count: int
    standardize: bool

    def build_summary_table(self, covariates: Sequence[str], level: float) -> SummaryTable:
        """Return the intercept and the shared slopes."""
        estimates = self.estimates
        points = np.eye(len(covariates) + 1, len(covariates), k=-1)
        points[0] = -estimates.centres / estimates.scales * (not self.standardize)
        is_intercept = np.arange(len(points)) == 0
        columns = self.summarize_linear(points, is_intercept, level)
        columns["selected"] = (columns["p_value"] < 1 - level) & ~is_intercept
        columns["p_slopes_differ"] = LazyArray(lambda: np.append(np.nan, estimates.p_differ))
        return SummaryTable([INTERCEPT, *covariates], columns)

    def summarize_linear(
        self, points: np.ndarray, intercepts: np.ndarray, level: float
    ) -> dict[str, Any]:
        """Summarize ``points @ slopes``, plus ``intercepts`` times the weighted mean response."""
        estimates, index = self.estimates, self.strength_index
        weights, mean_variance = estimates.weights[index], self.variance / self.row_count
        variances = (points @ estimates.covariances[index] * points).sum(axis=1)
        mean = 0 if self.standardize else estimates.means @ weights
        by_term = np.where(points != 0, estimates.degrees_of_freedom[index], np.inf)
        return compute_t_intervals(
            values=points @ (estimates.slopes @ weights) + intercepts * mean,
            errors=np.sqrt(variances + intercepts * mean_variance),
            degrees_of_freedom=by_term.min(axis=1, initial=self.row_count - points.shape[1] - 1),
            level=level,
        )


def build_estimates(
    regressions: Regressions,
    weights: WeightEstimates,
    fold_labels: np.ndarray,
    standardize: bool,
    p_differ: np.ndarray | LazyArray,
) -> Estimates:
    """``fold_labels`` gives each residual row's index in ``weights.fold_weights``."""
    slopes, rows = regressions.slopes, regressions.rows
    units, scales = np.ones(1), np.ones(len(slopes))
    if standardize:
        units, scales = regressions.response_sds, regressions.design.std(axis=0, ddof=1)
        slopes, rows = regressions.standardized_slopes, rows / units
    inverse_gram = regressions.inverse_gram * scales * scales[:, None]
    covariances = weights.variances[:, None, None] * inverse_gram
    degrees_of_freedom = np.full(covariances.shape[:2], len(rows), float if standardize else int)
    for index, variance in enumerate(weights.variances if standardize else ()):
        # The scale adds the inflation of a cross-fitted variance, or the mask of a plug-in one.
        row_weights = weights.fold_weights[index, fold_labels]
        scale = np.sqrt(variance / np.mean((rows * row_weights).sum(axis=1) ** 2))
        covariances[index], degrees_of_freedom[index] = compute_standardized_covariance(
            regressions, weights.weights[index], HeldOutRows(rows, scale * row_weights)
        )
    return Estimates(
        centres=regressions.covariate_means,
        scales=scales,
        means=regressions.response_means,
        units=units,
        slopes=slopes,
        residual_sds=compute_column_sds(rows),
        inverse_gram=inverse_gram,
        p_differ=p_differ,
        weights=weights.weights,
        covariances=covariances,
        degrees_of_freedom=degrees_of_freedom,
    )


def compute_t_intervals(
    values: np.ndarray, errors: np.ndarray, degrees_of_freedom: Any, level: float
) -> dict[str, Any]:
    """Return columns of estimates, standard errors, intervals and p-values."""
    check_between("level", level, 0, 1)
    half_widths = stdtrit(degrees_of_freedom, (1 + level) / 2) * errors
    return {
        "estimate": values,
        "std_error": errors,
        "lower": values - half_widths,
        "upper": values + half_widths,
        "p_value": 2 * stdtr(degrees_of_freedom, -np.abs(values / errors)),
    }
