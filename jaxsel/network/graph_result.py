"""A fitted path of sparse graphs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, format_name_list
from jaxsel.network.criteria import PathColumns, find_eligible_strengths
from jaxsel.network.edges import GraphPath
from jaxsel.network.recovery import KnownGraph, compute_roc_curve, read_truth
from jaxsel.results.base import Result

if TYPE_CHECKING:
    import networkx
    import xarray as xr
    from matplotlib.figure import Figure

METHOD_NAMES = {
    "glasso": "the graphical lasso",
    "mb": "neighbourhood selection, joining two nodes if either's lasso selected the other",
    "lasso": "nodewise lasso regressions, joining two nodes if each selected the other",
    "elastic_net": "nodewise elastic-net regressions, joining two nodes if each selected the other",
}
CRITERION_NAMES = {
    "aic": "AIC",
    "bic": "BIC",
    "ebic": "the extended BIC",
    "cv": "cross-validation",
    "stability": "stability across subsamples",
    "variance": "the least variance of the slopes",
}


def build_edge_names(nodes: list[str], first: np.ndarray, second: np.ndarray) -> pd.Index:
    """Return a label for each pair of nodes."""
    labels = np.array(nodes, object)
    return pd.Index(labels[first] + " -- " + labels[second], name="term", dtype=object)


@dataclass(frozen=True, repr=False, eq=False)
class GraphFit(Result):
    """What ``fit_graph`` returns. A method's ``strength`` is by default the chosen one."""

    kind: ClassVar[str] = "graph"
    title: ClassVar[str] = "Sparse graph"
    selected_summary_title: ClassVar[str] = "The strongest edges"

    nodes: list[str]
    graphs: GraphPath
    path_columns: PathColumns

    @property
    def strengths(self) -> np.ndarray:
        """The penalties, in the order given."""
        return self.path_columns["strength"].copy()

    @property
    def strength(self) -> float:
        """The chosen penalty."""
        return float(self.strengths[self.settings["chosen"]])

    @cached_property
    def precision(self) -> np.ndarray:
        """The precision matrices ``(strengths, nodes, nodes)``, on the correlation scale."""
        return self.graphs.to_dense()

    def precision_at(self, strength: float | None = None) -> pd.DataFrame:
        """Return one of the precision matrices, with its names."""
        return pd.DataFrame(self.get_graph(strength).to_dense()[0], self.nodes, self.nodes)

    def path(self) -> pd.DataFrame:
        """Return each strength's number of edges, KKT residual, status and criteria."""
        return pd.DataFrame(self.path_columns).set_index("strength")

    def edges(self, strength: float | None = None) -> pd.DataFrame:
        """Return the edges with their partial correlations, strongest first."""
        graph, labels = self.get_graph(strength), np.array(self.nodes, object)
        partial = graph.compute_partial_correlations()
        order = np.lexsort([graph.second, graph.first, -np.abs(partial)])
        first, second = graph.first[order], graph.second[order]
        columns = {"first": labels[first], "second": labels[second]}
        columns["partial_correlation"] = partial[order]
        return pd.DataFrame(columns, build_edge_names(self.nodes, first, second))

    def summary(self) -> pd.DataFrame:
        """Return the chosen graph's edges."""
        return self.edges().assign(selected=True)

    def to_networkx(self, strength: float | None = None) -> "networkx.Graph":
        """Return all nodes, and edges with ``partial_correlation`` and its size, ``weight``."""
        import networkx

        graph = networkx.Graph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from(
            (first, second, {"partial_correlation": value, "weight": abs(value)})
            for first, second, value in self.edges(strength).itertuples(index=False)
        )
        return graph

    def roc(self, truth: KnownGraph) -> pd.DataFrame:
        """Return each strength's true and false positive rates against a known graph.

        ``truth`` is a precision or adjacency matrix, a networkx graph, or pairs of names.
        """
        is_edge, graphs = read_truth(truth, self.nodes), self.graphs
        true_positives = graphs.sum_by_graph(is_edge[graphs.first, graphs.second])
        edge_count = np.triu(is_edge, 1).sum()
        null_count = math.comb(len(self.nodes), 2) - edge_count
        rates = {
            "false_positive_rate": (graphs.edge_counts - true_positives) / null_count,
            "true_positive_rate": true_positives / edge_count,
        }
        return self.tabulate_by_strength(rates)

    def tabulate_by_strength(self, columns: dict[str, np.ndarray]) -> pd.DataFrame:
        """Return one row per strength, with NaN for those that may not be chosen."""
        table = pd.DataFrame(columns, pd.Index(self.strengths, name="strength"))
        table.loc[~find_eligible_strengths(self.path_columns)] = np.nan
        return table

    def auc(self, truth: KnownGraph) -> float:
        """Return the area under the ROC curve, with edges ranked by when they enter the path."""
        false_positive_rates, true_positive_rates = self._compute_roc_curve(truth)
        return float(np.trapezoid(true_positive_rates, false_positive_rates))

    def entry_scores(self) -> np.ndarray:
        """Rank the pairs above the diagonal by when they enter, then by partial correlation."""
        scores, order = np.zeros((len(self.nodes),) * 2), np.argsort(self.strengths, kind="stable")
        for rank, index in enumerate(order[find_eligible_strengths(self.path_columns)[order]]):
            graph = self.graphs.get_graph(index)
            scores[graph.first, graph.second] = rank + np.abs(graph.compute_partial_correlations())
        return scores

    def plot(self, strength: float | None = None, *, most: int = 500) -> "Figure":
        """Draw the network of the ``most`` strongest edges."""
        from jaxsel.network.plots import plot_network

        return plot_network(self.edges(strength), len(self.nodes), most)

    def plot_path(self) -> "Figure":
        """Draw the number of edges and the criterion against the strength."""
        from jaxsel.network.plots import plot_path

        criterion = self.settings["criterion"]
        column = {"stability": "instability", "variance": "bic"}.get(criterion, criterion)
        return plot_path(self.path()[["edges", column]], self.strength)

    def plot_roc(self, truth: KnownGraph) -> "Figure":
        """Draw the ROC curve against a known graph."""
        from jaxsel.network.plots import plot_roc

        return plot_roc(
            self._compute_roc_curve(truth), self.roc(truth).iloc[self.settings["chosen"]]
        )

    def figures(self) -> dict[str, "Figure"]:
        return {"Network": self.plot(), "Choice of the strength": self.plot_path()}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"Path": self.path()}

    def get_selected_summary(self) -> pd.DataFrame:
        return self.edges().head(200)[["partial_correlation"]]

    @property
    def converged(self) -> bool:
        return bool(
            self.path_columns["converged"].all() and not self.settings.get("is_at_grid_end")
        )

    def describe_convergence(self) -> str:
        path, limit = self.path_columns, f"(limit {self.settings['tolerance']:g})"
        if self.settings.get("is_at_grid_end") and path["converged"].all():
            return (
                f"The criterion still improves at the smallest strength, {self.strength:.3g}. "
                "Use criterion='cv' or 'ebic', or give `strengths`."
            )
        if self.converged:
            return f"The largest KKT residual is {path['kkt_residual'].max():.2g} {limit}."
        failed = format_name_list(float(f"{x:.3g}") for x in self.strengths[~path["converged"]])
        return (
            f"The KKT conditions fail {limit} at the strength(s) {failed}, which were excluded "
            "unless all failed. Use larger strengths, a larger tolerance or float64."
        )

    def describe_selection(self) -> str:
        settings, strengths = self.settings, self.strengths
        text = (
            f"{self.graphs.edge_counts[settings['chosen']]:,} edge(s) among {len(self.nodes):,} "
            f"nodes at λ = {self.strength:.3g}, by {CRITERION_NAMES[settings['criterion']]}."
        )
        if (
            "instability" in self.path_columns
            and self.path_columns["instability"][settings["chosen"]] > settings["instability"]
        ):
            text += " No strength is as stable as was asked, so that is the largest."
        elif strengths.size > 1 and self.strength == strengths.min():
            text += " That is the smallest strength tried; a smaller one may score better."
        elif strengths.size > 1 and self.strength == strengths.max() and len(self.edges()):
            text += " That is the largest strength tried; a larger one may score better."
        return text

    def describe_method(self) -> str:
        settings = self.settings
        covariates = ", ".join(feature.name for feature in self.schema.covariates)
        return (
            f"A Gaussian graphical model of {len(self.nodes):,} variables was estimated from their "
            f"correlations in {settings['n_rows']:,} samples"
            f"{', adjusted for ' * bool(covariates)}{covariates}, by "
            f"{METHOD_NAMES[settings['method']]}. Of {self.strengths.size} penalties, λ = "
            f"{self.strength:.3g} was chosen by {CRITERION_NAMES[settings['criterion']]}. Partial "
            "correlations are those of the penalized estimate, so they are shrunk towards zero."
        )

    def get_graph(self, strength: float | None = None) -> GraphPath:
        """Return one of the sparse matrices."""
        if strength is None:
            return self.graphs.get_graph(self.settings["chosen"])
        gaps = np.abs(strength / self.strengths - 1)
        if not gaps.min() < 0.01:
            known = format_name_list((float(f"{x:.3g}") for x in self.strengths), 20)
            raise InputError(f"The path has no strength {strength!r}. Choose from {known}.")
        return self.graphs.get_graph(int(np.argmin(gaps)))

    def _compute_roc_curve(self, truth: KnownGraph) -> tuple[np.ndarray, np.ndarray]:
        pairs = np.triu_indices(len(self.nodes), 1)
        return compute_roc_curve(self.entry_scores()[pairs], read_truth(truth, self.nodes)[pairs])

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        groups = {
            "graphs": self.graphs.to_group(),
            "path": pd.DataFrame(self.path_columns).to_xarray(),
        }
        return groups, {"nodes": self.nodes}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        return {
            "nodes": metadata["nodes"],
            "graphs": GraphPath.from_group(tree.children["graphs"].dataset),
            "path_columns": {name: x.values for name, x in tree.children["path"].data_vars.items()},
        }
