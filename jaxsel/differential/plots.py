"""Volcano plots, p-value histograms, trajectories and proportions of variance."""

import math
from collections.abc import Mapping
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxsel.differential.design import DifferentialDesign, varies_within
from jaxsel.results.plots import Figure, label_points, label_rows, shorten_label

MAX_COLUMNS = 3
MAX_COLOURS = 10
# A numeric variable with more distinct values is averaged in this many bins.
MAX_POSITIONS = 12
MAX_DRAWN_SUBJECTS = 100
MAX_LABELS = 3
HISTOGRAM_BINS = 20
POINT_STYLE: dict = {"marker": ".", "ls": "", "ms": 4, "rasterized": True}


def _create_grid(
    titles: list[str], y_label: str, has_legend: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return titled axes. The margins are fixed, since a layout engine would draw them twice."""
    column_count = min(len(titles), MAX_COLUMNS)
    row_count = math.ceil(len(titles) / column_count)
    height = 0.5 + 2.3 * row_count + 0.3 * has_legend
    figure = Figure(figsize=(7.5, height))
    top, bottom = 1 - (0.35 + 0.3 * has_legend) / height, 0.55 / height
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=0.09,
        right=0.98,
        top=top,
        bottom=bottom,
        hspace=0.55,
        wspace=0.25,
    )
    panels = [figure.add_subplot(grid[index]) for index in range(len(titles))]
    max_length = 100 // column_count
    for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        parts = title.split(" - ", 1) if len(title) > max_length else [title]
        text = " -\n".join(shorten_label(part, max_length) for part in parts)
        axes.set_title(text, fontsize=10 - len(parts), parse_math=False, y=1, pad=3)
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
        axes.set_ylabel("" if index % column_count else y_label, fontsize=9)
    return figure, panels


def plot_volcanoes(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw each marker's p-value against its estimate, for each coefficient."""
    figure, panels = _create_grid(list(tables), "−log₁₀ p (red: selected)")
    for axes, table in zip(panels, tables.values(), strict=True):
        heights = -np.log10(np.maximum(table["p_value"].to_numpy(), 1e-300))
        for mask, colour in ((~table["selected"], "darkgray"), (table["selected"], "tab:red")):
            axes.plot(table["estimate"][mask], heights[mask], color=colour, **POINT_STYLE)
        axes.set_ylim(0, 1.15 * heights.max(initial=1))
        importance = heights * table["selected"].to_numpy()
        label_points(axes, table.index, table["estimate"], heights, importance, MAX_LABELS)
        axes.margins(x=0.2)
        axes.set_xlabel("Estimate", fontsize=9)
    return figure


def plot_p_values(p_values: Mapping[str, np.ndarray]) -> Figure:
    """Draw a histogram for each term, and the height that it would have without any effect."""
    figure, panels = _create_grid(list(p_values), "Markers")
    for axes, values in zip(panels, p_values.values(), strict=True):
        counts, edges = np.histogram(values[np.isfinite(values)], HISTOGRAM_BINS, (0, 1))
        axes.stairs(counts, edges, fill=True, color="darkgray")
        axes.axhline(counts.mean(), color="black", linewidth=0.8, linestyle="--")
        axes.set_xlabel("p-value", fontsize=9)
    return figure


def plot_variances(proportions: pd.DataFrame) -> Figure:
    """Draw the median, the quartiles and the central 90% of the markers' proportions by source."""
    low, lower, median, upper, high = proportions.quantile([0.05, 0.25, 0.5, 0.75, 0.95]).to_numpy()
    (figure, axes), rows = label_rows(proportions.columns[::-1], 0.25), np.arange(median.size)[::-1]
    axes.hlines(rows, low, high, color="black", linewidth=0.8)
    axes.hlines(rows, lower, upper, color="black", linewidth=2.6)
    axes.plot(median, rows, "o", color="black", mfc="white")
    axes.set_xlabel("Proportion of variance: median, 50% and 90% of markers")
    return figure


def plot_trajectories(design: DifferentialDesign, values: Mapping[str, np.ndarray]) -> Figure:
    """Draw markers against the tested variable that varies within subject, coloured by a factor."""
    names, levels = list(dict.fromkeys(chain(*design.terms))), design.schema.levels
    subject_term = design.subject_term
    within = [
        name
        for name in names
        if subject_term and varies_within(design.variables[name].astype(float), subject_term.codes)
    ]
    x_name = min(within or names, key=levels.__contains__)
    factors = [x for x in names if x != x_name and 0 < len(levels.get(x, ())) <= MAX_COLOURS]
    x = design.variables[x_name]
    groups = design.variables[factors[0]] if factors else np.zeros(x.size, int)
    is_binned = x_name not in levels and np.unique(x).size > MAX_POSITIONS
    bins = pd.qcut(x, MAX_POSITIONS // 2, labels=False, duplicates="drop") if is_binned else x
    figure, panels = _create_grid(list(values), "Value", has_legend=bool(factors))
    for axes, y in zip(panels, values.values(), strict=True):
        lines = []
        for group in np.unique(groups):
            rows, colour = np.flatnonzero((groups == group) & np.isfinite(y)), f"C{group}"
            rows = rows[np.argsort(x[rows], kind="stable")]
            axes.plot(x[rows], y[rows], color=colour, alpha=0.3, **POINT_STYLE)
            if within and subject_term:
                subjects, points = subject_term.codes[rows], np.column_stack([x[rows], y[rows]])
                paths = [points[subjects == i] for i in np.unique(subjects)[:MAX_DRAWN_SUBJECTS]]
                axes.add_collection(LineCollection(paths, color=colour, alpha=0.2, linewidth=0.5))
            _, indices, counts = np.unique(bins[rows], return_inverse=True, return_counts=True)
            means = [np.bincount(indices, column[rows]) / counts for column in (x, y)]
            lines += axes.plot(*means, color=colour, marker="o", ms=4, linewidth=2)
        if x_name in levels:
            labels = [shorten_label(label, 12) for label in levels[x_name]]
            axes.set_xticks(
                range(len(labels)), labels, parse_math=False, rotation=30 * (len(labels) > 3)
            )
        axes.set_xlabel(shorten_label(x_name), fontsize=9, parse_math=False)
    if factors:
        labels = [
            shorten_label(f"{factors[0]}: {x}").replace("$", r"\$") for x in levels[factors[0]]
        ]
        figure.legend(lines, labels, loc="upper center", ncols=5, frameon=False, fontsize=8)
    return figure
