"""Plots that methods share. Figures are made without pyplot, so none is ever left open."""

import io
import math
from collections.abc import Sequence

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

MAX_TRACE_POINTS = 500


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that a notebook shows although pyplot does not manage it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def shorten_label(name: str, max_length: int = 40) -> str:
    """Replace the middle of a name longer than ``max_length`` by an ellipsis."""
    if len(name) <= max_length:
        return name
    return f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"


def create_panels(count: int, *, stacked: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure of the page's width, with axes side by side or one above another."""
    figure = Figure(figsize=(7.5, 1.2 + 2.4 * (count if stacked else 1)), layout="constrained")
    grid = figure.subplots(*((count, 1) if stacked else (1, count)), squeeze=False)
    return figure, list(grid.ravel())


def label_points(
    axes: Axes,
    names: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    importance: ArrayLike,
    max_count: int = 6,
) -> None:
    """Label the ``max_count`` most important points, except where labels would overlap."""
    names, importance, points = np.asarray(names), np.asarray(importance), np.column_stack([x, y])
    axes.margins(0.07)
    axes.autoscale_view()
    positions, labelled_positions = axes.transLimits.transform(points), np.empty((0, 2))
    for index in np.argsort(-importance)[:max_count]:
        is_overlapping = (
            (np.abs(labelled_positions - positions[index]) < [0.1, 0.05]).all(axis=1).any()
        )
        if importance[index] > importance.max() / 5 and not is_overlapping:
            labelled_positions = np.vstack([labelled_positions, positions[index]])
            label = shorten_label(str(names[index]), 20)
            style: dict = {"ha": "center", "fontsize": 7, "parse_math": False, "in_layout": False}
            axes.annotate(label, points[index], (0, 4), textcoords="offset points", **style)


def label_rows(names: Sequence[str] | pd.Index, height: float = 0.2) -> tuple[Figure, Axes]:
    """Return a figure with a labelled row for each name, from the bottom up."""
    figure = Figure(figsize=(7.5, 1.6 + height * len(names)), layout="constrained")
    axes, labels = figure.subplots(), [shorten_label(name) for name in names]
    axes.set_yticks(np.arange(len(names)), labels, fontsize=8, parse_math=False)
    axes.set_ylim(-0.8, len(names) - 0.2)
    if not labels:
        axes.text(0.5, 0.5, "No marker is selected", ha="center", transform=axes.transAxes)
    return figure, axes


def plot_estimates(summary: pd.DataFrame, top: int, label: str) -> Figure:
    """Draw the estimates and intervals of the ``top`` rows that are furthest from zero in SEs."""
    top_indices = np.argsort(-(summary["estimate"] / summary["std_error"]).abs().to_numpy())[:top]
    table = summary.iloc[top_indices].sort_values("estimate")
    figure, axes = label_rows(table.index)
    axes.axvline(0, color="gray", linewidth=0.8, linestyle="--")
    axes.hlines(np.arange(len(table)), table["lower"], table["upper"], color="black", linewidth=0.8)
    axes.plot(table["estimate"], np.arange(len(table)), "o", color="black", ms=4)
    axes.set_xlabel(label)
    if len(summary) > len(table):
        axes.set_title(f"The {len(table)} strongest of {len(summary):,}", fontsize=10)
    return figure


def plot_intervals(
    names: Sequence[str], draws: np.ndarray, level: float, total_count: int
) -> Figure:
    """Draw Figures 1 to 3 of Gecili et al., for ``names`` out of ``total_count`` coefficients."""
    tail = (1 - level) / 2
    quantiles = np.quantile(draws, [tail, 0.25, 0.5, 0.75, 1 - tail], axis=(1, 2))
    order = np.argsort(quantiles[2])
    lower, inner_lower, median, inner_upper, upper = quantiles[:, order]
    fills = {
        f"{100 * level:g}% interval excludes 0": "black",
        "only 50% interval excludes 0": "darkgray",
        "both include 0": "white",
    }
    fill_indices = np.select([lower * upper > 0, inner_lower * inner_upper > 0], [0, 1], 2)

    (figure, axes), rows = label_rows([names[i] for i in order]), np.arange(len(names))
    axes.axvline(0, color="gray", linewidth=0.8, linestyle="--")
    axes.hlines(rows, lower, upper, color="black", linewidth=0.8)
    axes.hlines(rows, inner_lower, inner_upper, color="black", linewidth=2.6)
    colours = np.array(list(fills.values()))[fill_indices]
    axes.scatter(median, rows, c=colours, edgecolors="black", zorder=3)
    axes.set_xlabel("Coefficient: posterior median and intervals")
    if total_count > len(names):
        axes.set_title(f"The {len(names)} strongest of {total_count:,} markers", fontsize=10)
    handles = [
        Line2D([], [], marker="o", color="black", mfc=fill, ls="") for fill in fills.values()
    ]
    figure.legend(handles, fills, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def plot_traces(names: Sequence[str], draws: np.ndarray, thin: int) -> Figure:
    """Draw each quantity's chains against the iteration."""
    columns = min(2, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(7.5, 0.6 + 1.4 * rows))
    stride = math.ceil(draws.shape[-1] / MAX_TRACE_POINTS)
    iterations = np.arange(draws.shape[-1])[::stride] * thin
    # Fixed margins, because a layout engine doubles the time to draw this many axes.
    margin = 0.5 / figure.get_figheight()
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.1,
        right=0.97,
        bottom=margin,
        top=1 - 0.6 * margin,
        hspace=0.35,
        wspace=0.28,
    )
    for index, (name, chains) in enumerate(zip(names, draws, strict=True)):
        axes = figure.add_subplot(grid[index])
        axes.plot(iterations, chains[:, ::stride].T, linewidth=0.5, alpha=0.7)
        axes.set_title(shorten_label(name), fontsize=9, parse_math=False, y=1, pad=3)
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
        axes.yaxis.get_offset_text().set_fontsize(8)
        if index >= len(names) - columns:
            axes.set_xlabel("Iteration after warm-up", fontsize=9)
        else:
            axes.set_xticks([])
    return figure
