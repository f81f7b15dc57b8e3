"""The models that the chains visited, and what is averaged over them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse
from scipy.special import expit

from jaxsel_kernels.diagnostics import Diagnostics, compute_diagnostics

if TYPE_CHECKING:
    import xarray as xr

# Predictions are made for as many rows at once as fill this many values.
ELEMENTS_PER_BLOCK = 4_000_000


@dataclass(frozen=True)
class ModelDraws:
    """Each draw's clusters ``(chains, draws, slots)``, -1 for none, and their coefficients.

    ``coef`` has a last axis for the primary and the secondary, which is 0 when it is out.
    """

    members: np.ndarray
    coef: np.ndarray
    n_clusters: int

    @classmethod
    def from_draws(
        cls, draws: np.ndarray, n_clusters: int, markers_per_cluster: int
    ) -> "ModelDraws":
        """Take the undiagnosed part of the sampler's draws, less the slots never used."""
        capacity = len(draws) // (1 + markers_per_cluster)
        used_slot_count = max(1, int((draws[:capacity] >= 0).any(axis=(1, 2)).sum()))
        coef = draws[capacity:].reshape(capacity, markers_per_cluster, *draws.shape[1:])[
            :used_slot_count
        ]
        members = draws[:used_slot_count].transpose(1, 2, 0).astype(np.int32, order="C")
        return cls(members, coef.transpose(2, 3, 0, 1).astype(float, order="C"), n_clusters)

    @property
    def sizes(self) -> np.ndarray:
        """The number of primaries, and of secondaries, in each draw ``(chains, draws, width)``."""
        return (self.coef != 0).sum(axis=2)

    @cached_property
    def matrix(self) -> scipy.sparse.csc_array:
        """The coefficients, with one row per draw and one column per marker, by cluster."""
        chains, draws, _, markers_per_cluster = self.coef.shape
        chain, draw, slot, position = np.nonzero(self.coef)
        indices = (
            chain * draws + draw,
            self.members[chain, draw, slot] * markers_per_cluster + position,
        )
        shape = chains * draws, self.n_clusters * markers_per_cluster
        return scipy.sparse.csc_array((self.coef[chain, draw, slot, position], indices), shape)

    def get_dense_draws(self, cluster: int) -> np.ndarray:
        """Return one cluster's coefficients ``(width, chains, draws)``."""
        chains, draws, _, markers_per_cluster = self.coef.shape
        columns = self.matrix[
            :, cluster * markers_per_cluster : (cluster + 1) * markers_per_cluster
        ]
        return columns.toarray().T.reshape(markers_per_cluster, chains, draws)

    def summarize(self, level: float) -> np.ndarray:
        """Return the mean, SD and interval of every marker, as ``(4, clusters, width)``."""
        matrix, tail = self.matrix, (1 - level) / 2
        count, mean = matrix.shape[0], matrix.mean(axis=0)
        variance = np.maximum(matrix.power(2).mean(axis=0) - mean**2, 0) * count / (count - 1)
        bounds = np.zeros((2, mean.size))
        for column in np.flatnonzero(np.diff(matrix.indptr) > tail * (count - 1)):
            bounds[:, column] = np.quantile(matrix[:, [column]].toarray(), [tail, 1 - tail])
        return np.stack([mean, variance**0.5, *bounds]).reshape(4, self.n_clusters, -1)

    def diagnose(self, marker_mask: np.ndarray) -> Diagnostics:
        """Return diagnostics of shape ``(clusters, width)``, NaN outside ``marker_mask``."""
        values = np.full((len(Diagnostics._fields), *marker_mask.shape), np.nan)
        for cluster, position in np.argwhere(marker_mask):
            with np.errstate(invalid="ignore", divide="ignore"):
                values[:, cluster, position] = compute_diagnostics(
                    self.get_dense_draws(cluster)[position]
                )
        return Diagnostics(*values)

    def compute_combined_summary(self, marker_sds: np.ndarray) -> np.ndarray:
        """Return the paper's PS (equation 9), for coefficients multiplied by ``marker_sds``."""
        sizes = np.abs(self.coef) * marker_sds[self.members]
        totals = sizes.sum(axis=2, keepdims=True) * self.sizes[:, :, None]
        fractions = np.divide(sizes, totals, out=np.zeros_like(sizes), where=totals > 0)
        clusters, count = np.maximum(self.members, 0).ravel(), self.matrix.shape[0]
        by_position = np.moveaxis(fractions, -1, 0)
        sums = [np.bincount(clusters, x.ravel(), self.n_clusters) for x in by_position]
        return np.stack(sums, axis=1) / count

    def predict(
        self, fixed: np.ndarray, covariates: np.ndarray, markers: np.ndarray, level: float
    ) -> np.ndarray:
        """Return the mean and the interval of each row's probability, as ``(rows, 3)``.

        ``fixed`` holds the draws of the intercept and of the covariates' coefficients, and
        ``markers`` has the shape ``(clusters, width, rows)``.
        """
        fixed, markers = fixed.reshape(len(fixed), -1).T, markers.reshape(-1, markers.shape[-1])
        matrix, tail = self.matrix.tocsr(), (1 - level) / 2
        blocks, size = [], max(1, ELEMENTS_PER_BLOCK // len(fixed))
        for start in range(0, markers.shape[1], size):
            rows = slice(start, start + size)
            log_odds = fixed[:, :1] + fixed[:, 1:] @ covariates[:, rows] + matrix @ markers[:, rows]
            probabilities = np.ascontiguousarray(expit(log_odds).T)
            bounds = np.quantile(probabilities, [tail, 1 - tail], axis=1)
            blocks.append(np.column_stack([probabilities.mean(axis=1), *bounds]))
        return np.concatenate(blocks)

    def to_group(self) -> "xr.Dataset":
        """Return the arrays to save."""
        import xarray as xr

        axes = ("chain", "draw", "slot", "position")
        return xr.Dataset({"member": (axes[:3], self.members), "coefficient": (axes, self.coef)})

    @classmethod
    def from_group(cls, group: "xr.Dataset", n_clusters: int) -> "ModelDraws":
        """Invert ``to_group``."""
        return cls(group["member"].values, group["coefficient"].values, n_clusters)
