"""The residuals' variogram, mean and variance by time, beside what the model implies."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxsel.errors import check_integer
from jaxsel.lmm.draws import LMMPosterior, compute_median_components, select_draws
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels.processes import AbstractProcess

# With more pairs of visits than this, an even sample of them is used.
MAX_PAIRS = 1_000_000


class MarginalResiduals:
    """The response less the posterior mean of its fixed part, trend and sampled groups' effects."""

    def __init__(
        self, posterior: LMMPosterior, visits: LongitudinalData, process: AbstractProcess | None
    ) -> None:
        self.visits, self.process = visits, process
        fitted = [
            x.visits.compute_fitted_values(x.mean_coef[:, None])
            + x.visits.compute_effect_values(x.mean_effects[:, None])
            for x in select_draws(posterior, visits, 1)
        ]
        self.fitted = np.mean(fitted, axis=0)[:, 0] + visits.get_offset()
        self.values = visits.response - self.fitted
        self.components = compute_median_components(posterior, visits, process)
        design = np.column_stack([np.ones(self.values.size), visits.slope_design])
        factor = self.components.slope_factor
        # The covariance that random slopes give two rows is the product of their loadings.
        self.loadings = design[:, :0] if factor is None else design @ factor.T

    def compute_variogram(self, bins: int) -> pd.DataFrame:
        """Return half the mean squared difference of one subject's residuals, by lag."""
        subjects = self.visits.subjects
        earlier_counts = np.arange(subjects.size) - np.searchsorted(subjects, subjects)
        ends = np.cumsum(earlier_counts)
        pairs = np.linspace(0, ends[-1] - 1, min(ends[-1], MAX_PAIRS)).round().astype(int)
        second_rows = np.searchsorted(ends, pairs, side="right")
        first_rows, times = second_rows - (ends[second_rows] - pairs), self.visits.process_times
        variances = self._compute_process_term(times, times)
        process_semivariance = (
            variances[first_rows] + variances[second_rows]
        ) / 2 - self._compute_process_term(times[first_rows], times[second_rows])
        differences = self.loadings[second_rows] - self.loadings[first_rows]
        semivariances = (self.values[second_rows] - self.values[first_rows]) ** 2 / 2
        table = _average_in_bins(
            times[second_rows] - times[first_rows],
            semivariances,
            self.components.noise + process_semivariance + np.sum(differences**2, axis=1) / 2,
            bins,
        )
        return table.rename(columns={"at": "lag", "count": "pairs"})

    def compute_effect_sds(self) -> np.ndarray:
        """Return, at each row, the SD of a subject's effects, their process and their set's."""
        components, times = self.components, self.visits.process_times
        variances = np.sum(self.loadings**2, axis=1) + self._compute_process_term(times, times)
        return np.sqrt(components.intercept + components.sets + variances)

    def compute_variance_by_time(self, bins: int) -> pd.DataFrame:
        """Return the mean squared residual, by time since the origin."""
        fitted = self.components.noise + self.compute_effect_sds() ** 2
        table = _average_in_bins(self.visits.times, self.values**2, fitted, bins)
        return table.rename(columns={"at": "time", "count": "visits"})

    def compute_mean_by_time(self, bins: int) -> pd.DataFrame:
        """Return the mean residual by time, with a standard error clustered by subject."""
        times, subjects = self.visits.times, self.visits.subjects
        table = summarize_by_bin(_assign_bins(times, bins), times, self.values, subjects)
        return table.rename(columns={"at": "time"})

    def _compute_process_term(self, first: np.ndarray, second: np.ndarray) -> Any:
        if self.process is None:
            return np.zeros_like(first)
        values = compute_process_covariance(
            Backend.choose("cpu"), self.process, first, second, self.components.parameters
        )
        return self.components.process * np.asarray(values)


@CompiledFunction
def compute_process_covariance(
    process: AbstractProcess, first_times: jax.Array, second_times: jax.Array, parameters: jax.Array
) -> jax.Array:
    """Return the process's covariance, in units of σ², at each pair of times."""
    return process.covariance(first_times, second_times, parameters)


def summarize_by_bin(
    labels: np.ndarray, positions: np.ndarray, values: np.ndarray, subjects: np.ndarray
) -> pd.DataFrame:
    """Return each bin's mean position and value, and a standard error clustered by subject."""
    table = pd.DataFrame({"at": positions, "mean": values})
    groups = table.groupby(labels)
    deviations = table["mean"] - groups["mean"].transform("mean")
    sums = deviations.groupby([labels, subjects]).sum().groupby(level=0)
    std_errors = sums.std() * np.sqrt(sums.size()) / groups.size()
    return groups.mean().assign(std_error=std_errors, visits=groups.size()).reset_index(drop=True)


def _assign_bins(positions: np.ndarray, bins: int) -> np.ndarray:
    check_integer("bins", bins, 1)
    return np.digitize(positions, np.histogram_bin_edges(positions, bins)[1:-1])


def _average_in_bins(
    positions: np.ndarray, empirical: np.ndarray, fitted: Any, bins: int
) -> pd.DataFrame:
    """Average over the same points in each bin, as a process that is not stationary needs."""
    labels = _assign_bins(positions, bins)
    groups = pd.DataFrame({"at": positions, "empirical": empirical, "fitted": fitted}).groupby(
        labels
    )
    return groups.mean().assign(count=groups.size()).reset_index(drop=True)
