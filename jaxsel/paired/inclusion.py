"""Posterior probabilities of model sizes and of clusters, and selections made from them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxsel.errors import check_between
from jaxsel.paired.models import ModelDraws
from jaxsel.paired.pairs import Pairs
from jaxsel.results.saved_keys import deserialize_fields, serialize_fields
from jaxsel.results.storage import arrays_from_group
from jaxsel.runtime.batch_means import MonteCarloEstimate

if TYPE_CHECKING:
    import xarray as xr

# Clusters with a lower inclusion probability are not grouped.
MIN_GROUP_INCLUSION = 0.01
# From each field to its key in a saved fit.
AVERAGE_KEYS = {"mean": "mean", "error": "error", "by_chain": "by_chain"}


@dataclass(frozen=True)
class PosteriorProbabilities:
    """The sampler's averages: of each size, then by cluster of any level and of each level.

    All but the tables and the saved form run in the library of the averages, NumPy or JAX.
    """

    averages: MonteCarloEstimate
    shape: tuple[int, ...]

    def extract_sizes(self, values: np.ndarray) -> np.ndarray:
        """Return the sizes from the last axis of one of the averages' arrays."""
        return values[..., : -self.shape[0] * (1 + self.shape[1])]

    def extract_clusters(self, values: np.ndarray) -> np.ndarray:
        """Return ``(..., 3, clusters)``: any level, the primary alone, and both."""
        cluster_count, markers_per_cluster = self.shape
        by_level = values[..., -cluster_count * (1 + markers_per_cluster) :].reshape(
            *values.shape[:-1], -1, cluster_count
        )
        xp = values.__array_namespace__()
        return xp.concatenate(
            [by_level, xp.zeros_like(by_level[..., : 2 - markers_per_cluster, :])], axis=-2
        )

    def extract_markers(self, values: np.ndarray) -> np.ndarray:
        """Return ``(clusters, width)``: any level for a primary, and both for a secondary."""
        return self.extract_clusters(values)[: 2 * self.shape[1] : 2].T

    @property
    def mass_at_max_size(self) -> float:
        """The probability of the largest size."""
        return self.extract_sizes(self.averages.mean)[-1]

    @property
    def marker_inclusion(self) -> np.ndarray:
        """Each marker's probability of being in the model, as ``(clusters, width)``."""
        return self.extract_markers(self.averages.mean).clip(0, 1)

    def select_markers(self, fdr: float | None) -> np.ndarray:
        """Return a mask ``(clusters, width)``. A secondary is selected only with its primary."""
        is_selected = self.averages.mean.__array_namespace__().column_stack(
            [select_by_probability(family, fdr) for family in self.marker_inclusion.T]
        )
        return is_selected & is_selected[:, :1]

    def get_run_details(self) -> dict[str, float]:
        """Return the numbers that a sweep records."""
        return {"max_mcse": self.averages.error.max(), "mass_at_max_size": self.mass_at_max_size}

    def to_table(self, pairs: Pairs, secondary_fraction: float) -> pd.DataFrame:
        """Return the table that ``PairedFit.inclusion`` describes."""
        mean, error, by_chain = map(self.extract_clusters, self.averages)
        names = ("any", "primary_only", "both")
        columns = dict(zip(names, mean.clip(0, 1), strict=True))
        columns |= {f"{name}_mcse": x for name, x in zip(names, error, strict=True)}
        columns["chain_range"] = np.ptp(by_chain[:, 0], axis=0)
        if pairs.is_paired:
            with np.errstate(divide="ignore", invalid="ignore"):
                factor = mean[2] / mean[1] * (1 - secondary_fraction) / secondary_fraction
            columns["bayes_factor"] = np.where(pairs.names[:, 1] == "", np.nan, factor)
        return pd.DataFrame(columns, pairs.clusters)

    def to_group(self) -> "xr.Dataset":
        """Return the arrays to save."""
        import xarray as xr

        arrays = serialize_fields(self.averages, AVERAGE_KEYS)
        return xr.Dataset(
            {key: (("chain", "probability")[-x.ndim :], x) for key, x in arrays.items()}
        )

    @classmethod
    def from_group(cls, group: "xr.Dataset", shape: tuple[int, ...]) -> "PosteriorProbabilities":
        """Invert ``to_group``."""
        return cls(
            MonteCarloEstimate(**deserialize_fields(arrays_from_group(group), AVERAGE_KEYS)), shape
        )


def select_by_probability(probabilities: np.ndarray, fdr: float | None) -> np.ndarray:
    """Return a mask of the largest probabilities above ½ whose expected FDR is within ``fdr``."""
    is_selected = probabilities > 0.5
    if fdr is not None:
        check_between("fdr", fdr, 0, 1)
        order = (-probabilities).argsort(stable=True)
        is_within = (1 - probabilities[order]).cumsum() <= fdr * np.arange(1, order.size + 1)
        is_selected &= is_within[order.argsort()]
    return is_selected


def find_groups(
    pairs: Pairs, models: ModelDraws, inclusion: np.ndarray, min_correlation: float
) -> pd.DataFrame:
    """Group the clusters whose primaries correlate, greedily by decreasing ``inclusion``."""
    check_between("min_correlation", min_correlation, 0, 1)
    ungrouped = np.argsort(-inclusion, kind="stable")[: (inclusion >= MIN_GROUP_INCLUSION).sum()]
    rows = []
    primaries = pairs.sample.markers[ungrouped, 0]
    primaries = primaries - primaries.mean(axis=1, keepdims=True)
    primaries /= np.linalg.norm(primaries, axis=1, keepdims=True)
    while ungrouped.size:
        correlations = np.abs(primaries @ primaries[0])
        is_correlated = correlations >= min_correlation
        is_correlated[0] = True
        if is_correlated.sum() > 1:
            names = pairs.clusters[ungrouped[is_correlated]].tolist()
            present = models.matrix[:, ungrouped[is_correlated] * pairs.names.shape[1]] != 0
            counts = present.sum(axis=1)
            probabilities = (counts > 0).mean(), (counts > 1).mean()
            rows.append(
                (names[0], ", ".join(names), *probabilities, correlations[is_correlated].min())
            )
        ungrouped, primaries = ungrouped[~is_correlated], primaries[~is_correlated]
    table = pd.DataFrame(rows, columns=["lead", "clusters", "any", "several", "min_correlation"])
    return table.set_index("lead").sort_values("any", ascending=False)
