"""Plots of graphs and of network GLS."""

from typing import Any

import networkx
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from jaxsel.errors import check_integer
from jaxsel.results.plots import Figure, create_panels, label_rows, shorten_label

MAX_LABELS = 60
MAX_TERMS = 40
MAX_POWERS = 4
SIGNS = {"positive partial correlation": "C0", "negative": "C3"}


def plot_network(edges: pd.DataFrame, node_count: int, max_edges: int) -> Figure:
    """Draw the first ``max_edges`` edges and their nodes, with names on the best connected."""
    check_integer("most", max_edges, 1)
    figure = Figure(figsize=(7.5, 7) if len(edges) > 10 else (5, 4), layout="constrained")
    axes, shown = figure.subplots(), edges.head(max_edges)
    axes.set_axis_off()
    graph = networkx.from_pandas_edgelist(shown, "first", "second")
    title = (
        f"{len(shown):,} of {len(edges):,} edges, joining {len(graph):,} of {node_count:,} nodes"
    )
    axes.set_title(title, fontsize=10)
    if shown.empty:
        return figure

    node_positions, values = _compute_layout(graph), shown["partial_correlation"].to_numpy()
    lines = [
        (node_positions[first], node_positions[second])
        for first, second in shown[["first", "second"]].values
    ]
    colours, widths = np.where(values > 0, *SIGNS.values()), np.abs(values) / np.abs(values).max()
    axes.add_collection(
        LineCollection(lines, colors=colours, linewidths=0.3 + 2 * widths, alpha=0.7)
    )
    points = np.array(list(node_positions.values()))
    axes.scatter(
        points[:, 0], points[:, 1], s=min(30, 2000 / len(points)), color="dimgray", zorder=2
    )
    label_positions, label_size = (
        np.empty((0, 2)),
        np.ptp(points, axis=0) * [0.015 * min(16, max(map(len, graph))), 0.03],
    )
    for name in sorted(graph, key=graph.degree, reverse=True):
        if (
            len(label_positions) < MAX_LABELS
            and not (np.abs(label_positions - node_positions[name]) < label_size).all(axis=1).any()
        ):
            label_positions = np.vstack([label_positions, node_positions[name]])
            style: dict = {"ha": "center", "va": "bottom", "fontsize": 7, "parse_math": False}
            axes.annotate(
                shorten_label(name, 16),
                node_positions[name],
                (0, 5),
                textcoords="offset points",
                **style,
            )
    handles = [Line2D([], [], color=colour) for colour in SIGNS.values()]
    figure.legend(handles, SIGNS, loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def _compute_layout(graph: networkx.Graph) -> dict[str, Any]:
    """Lay out the components separately, in rows, so that small ones do not shrink the largest."""
    components = sorted(map(sorted, networkx.connected_components(graph)), key=len, reverse=True)
    sides = np.array([len(members) ** 0.6 for members in components])
    width, corner, height = np.linalg.norm(sides), np.zeros(2), 0.0
    node_positions: dict[str, Any] = {}
    for members, side in zip(components, sides, strict=True):
        if corner[0] + side > 1.1 * width:
            corner, height = np.array([0, corner[1] - height]), 0.0
        centre, height = corner + np.array([side, -side]) / 2, max(height, side)
        part = networkx.subgraph(graph, members).copy()
        distances = dict(networkx.all_pairs_shortest_path_length(part))
        node_positions |= networkx.kamada_kawai_layout(
            part, distances, scale=0.42 * side, center=centre
        )
        corner = corner + np.array([side, 0])
    return node_positions


def plot_path(path: pd.DataFrame, chosen: float) -> Figure:
    """Draw each column against the strength."""
    figure, grid = create_panels(path.shape[1])
    for axes, (name, values) in zip(grid, path.sort_index().items(), strict=True):
        axes.plot(values, "o-", color="black", ms=3, linewidth=0.9)
        axes.set_ylabel(name.upper() if name in ("aic", "bic", "ebic", "cv") else name)
        _mark_strength(axes, values.index, chosen)
    return figure


def plot_roc(curve: tuple[np.ndarray, np.ndarray], chosen: pd.Series) -> Figure:
    """Draw a ROC curve, and the chosen graph's point."""
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linewidth=0.8, linestyle="--")
    axes.plot(*curve, color="black", label=f"AUC {np.trapezoid(y=curve[1], x=curve[0]):.3f}")
    axes.plot(*chosen, "o", color="C3", label="chosen graph")
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    axes.legend(loc="lower right", frameon=False)
    return figure


def plot_slopes(summary: pd.DataFrame, response_slopes: np.ndarray, standardized: bool) -> Figure:
    """Draw the shared slopes with their intervals, and under each the responses' own."""
    indices = np.sort(np.argsort(summary["p_value"].to_numpy())[:MAX_TERMS])[::-1]
    table, rows = summary.iloc[indices], np.arange(indices.size)
    figure, axes = label_rows(table.index, height=0.35)
    axes.axvline(0, color="gray", linewidth=0.8, linestyle="--")
    alpha = min(0.6, 5 / response_slopes.shape[1] ** 0.6)
    heights = np.repeat(rows - 0.25, response_slopes.shape[1])
    axes.plot(
        response_slopes[indices].ravel(),
        heights,
        "|",
        color="C0",
        alpha=alpha,
        label="each response's own",
    )
    axes.hlines(rows, table["lower"], table["upper"], color="black", linewidth=1.2)
    axes.plot(table["estimate"], rows, "o", color="black", ms=4, label="shared, with its interval")
    axes.set_xlabel("Slope, in SD units" if standardized else "Slope")
    if len(summary) > len(table):
        axes.set_title(f"The {len(table)} strongest of {len(summary):,}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def plot_variance_profile(profile: pd.DataFrame, chosen: float, relative: bool) -> Figure:
    """Draw Figure 1 of Zeng and Lumley: estimates of the variance against the strength."""
    figure, (axes,) = create_panels(1)
    for name in dict.fromkeys([*profile.columns[: 1 + MAX_POWERS], profile.columns[-1]]):
        axes.plot(profile[name].sort_index(), "o-", ms=3, linewidth=0.9, label=name)
    if relative:
        axes.axhline(1, color="gray", linewidth=0.8)
    axes.set_ylabel("Estimated / true variance" if relative else "Variance of the weighted mean")
    axes.set_ylim(bottom=0)
    _mark_strength(axes, profile.index, chosen)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def _mark_strength(axes: Axes, strengths: pd.Index, chosen: float) -> None:
    axes.axvline(chosen, color="gray", linewidth=0.8, linestyle="--")
    axes.set(xscale="log", xlabel="Strength λ (dashed: chosen)")
    ticks = np.geomspace(strengths.min(), strengths.max(), 4)
    axes.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
