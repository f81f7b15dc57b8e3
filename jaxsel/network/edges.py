"""A sequence of sparse precision matrices, and its form in a saved fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# From each field to its dimensions and key in a saved fit.
GRAPH_KEYS = {
    "first": ("edge", "first"),
    "second": ("edge", "second"),
    "values": ("edge", "value"),
    "edge_counts": ("graph", "edges"),
    "residuals": ("graph", "residual"),
    "log_dets": ("graph", "log_det"),
    "diagonals": (("graph", "node"), "diagonal"),
}


class GraphPath(NamedTuple):
    """One precision matrix per strength.

    ``first``, ``second`` and ``values`` list the entries above the diagonal, one graph after
    another. The other fields have one row per graph. A KKT residual and a log determinant are NaN
    unless the matrix is positive definite.
    """

    first: np.ndarray
    second: np.ndarray
    values: np.ndarray
    edge_counts: np.ndarray
    residuals: np.ndarray
    log_dets: np.ndarray
    diagonals: np.ndarray

    @property
    def node_count(self) -> int:
        """The number of variables."""
        return self.diagonals.shape[1]

    def get_graph_indices(self) -> np.ndarray:
        """Return the index of each edge's graph."""
        return np.arange(self.edge_counts.size).repeat(self.edge_counts)

    def get_graph(self, index: int) -> "GraphPath":
        """Return the path that has only the graph at ``index``."""
        start = self.edge_counts[:index].sum()
        edges = slice(start, start + self.edge_counts[index])
        return GraphPath(
            first=self.first[edges],
            second=self.second[edges],
            values=self.values[edges],
            edge_counts=self.edge_counts[index, None],
            residuals=self.residuals[index, None],
            log_dets=self.log_dets[index, None],
            diagonals=self.diagonals[index, None],
        )

    def sum_by_graph(self, edge_values: np.ndarray) -> np.ndarray:
        """Return each graph's sum of one value per edge."""
        return np.bincount(self.get_graph_indices(), edge_values, self.edge_counts.size)

    def compute_partial_correlations(self) -> np.ndarray:
        """Return one per edge."""
        graphs, diagonals = self.get_graph_indices(), self.diagonals
        products = diagonals[graphs, self.first] * diagonals[graphs, self.second]
        return -self.values / np.sqrt(products)

    def to_dense(self) -> np.ndarray:
        """Return the matrices, with shape ``(graphs, nodes, nodes)``."""
        graphs, nodes = self.get_graph_indices(), np.arange(self.node_count)
        matrices = np.zeros((*self.diagonals.shape, nodes.size))
        matrices[:, nodes, nodes] = self.diagonals
        matrices[graphs, self.first, self.second] = self.values
        matrices[graphs, self.second, self.first] = self.values
        return matrices

    def compute_deviances(self, sample: np.ndarray) -> np.ndarray:
        """Return twice each graph's negative log-likelihood per row, up to a constant."""
        off_diagonal = self.sum_by_graph(self.values * sample[self.first, self.second])
        return self.diagonals @ sample.diagonal() + 2 * off_diagonal - self.log_dets

    def compute_row_sums(self, sds: np.ndarray) -> np.ndarray:
        """Return Ω1 by row of ``sds``, graph and node, where Ω is rescaled to those SDs."""
        sums = self.diagonals / sds[:, None]
        offsets = self.get_graph_indices() * self.node_count
        for rows, columns in ((self.first, self.second), (self.second, self.first)):
            bins, terms = offsets + rows, (1 / sds).take(columns, axis=1) * self.values
            sums += np.reshape([np.bincount(bins, x, sums[0].size) for x in terms], sums.shape)
        return sums / sds[:, None]

    def to_group(self) -> "xr.Dataset":
        """Return the group to save."""
        import xarray as xr

        return xr.Dataset(
            {key: (dimensions, getattr(self, x)) for x, (dimensions, key) in GRAPH_KEYS.items()}
        )

    @classmethod
    def from_group(cls, group: "xr.Dataset") -> "GraphPath":
        """Undo ``to_group``."""
        return cls(**{field: group[key].values for field, (_, key) in GRAPH_KEYS.items()})


def concatenate_paths(paths: Sequence[GraphPath]) -> GraphPath:
    """Return the graphs of all ``paths``, in order."""
    if len(paths) == 1:
        return paths[0]
    return GraphPath(
        **{field: np.concatenate([getattr(x, field) for x in paths]) for field in GRAPH_KEYS}
    )
