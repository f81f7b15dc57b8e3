"""The plot of a sweep's summary."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer

from jaxsel.results.plots import Figure, shorten_label
from jaxsel.sweeps.description import format_heading, format_value

MAX_PANELS = 12
MAX_COLUMNS = 4
MAX_LABELLED_VALUES = 8
# Positive values whose largest is this many times the smallest may get a logarithmic axis.
MIN_LOG_RATIO = 10
MARKERS = "osD^v<>PX*"


def plot_metrics(summary: pd.DataFrame, axes: Sequence[str], metrics: Sequence[str]) -> Figure:
    """Draw each metric against the numeric axis with the most values, with one curve per method.

    The other ``axes`` index panels. If none is numeric, the last is drawn as categories.
    """
    varied = [name for name in axes if summary[name].nunique(dropna=False) > 1]
    numeric = [name for name in varied if _is_numeric(summary[name])]
    x_axis = max(numeric[::-1], key=lambda x: summary[x].nunique(), default=[None, *varied][-1])
    titles = pd.Series("", summary.index)
    for name in (name for name in varied if name != x_axis):
        titles += f"\n{shorten_label(name, 20)} = " + summary[name].map(_format_tick)
    panels, methods = list(titles.unique()) or [""], list(summary["method"].unique())
    shown_panels = panels[:MAX_PANELS]
    x = pd.Series("", summary.index) if x_axis is None else summary[x_axis]

    figure, blocks = _create_blocks(len(metrics), len(shown_panels))
    handles: dict[str, Any] = {}
    for block, metric in zip(blocks, metrics, strict=True):
        block[0].set_ylabel(shorten_label(format_heading(metric), 32), fontsize=9, parse_math=False)
        for panel, title in zip(block, shown_panels, strict=True):
            panel.set_title(title.strip(), fontsize=9, parse_math=False)
            panel.set_xlabel(shorten_label(x_axis or ""), fontsize=9, parse_math=False)
            positions = _set_x_axis(panel, x, x_axis in numeric)
            if summary.loc[titles == title, metric].isna().all():
                panel.text(0.5, 0.5, "undefined", ha="center", c="0.5", transform=panel.transAxes)
            for index, method in enumerate(methods):
                rows = summary[(titles == title) & (summary["method"] == method)]
                # Categories have no order, so their points are side by side and not joined.
                shift = 0 if x_axis in numeric else 0.5 * ((index + 0.5) / len(methods) - 0.5)
                handles[method] = _draw_means(
                    panel, positions[rows.index] + shift, rows, metric, index, x_axis in numeric
                )
    if len(panels) > len(shown_panels):
        figure.suptitle(f"The first {len(shown_panels)} of {len(panels)} panels", fontsize=10)
    legend = figure.legend(
        handles.values(), [" "] * len(handles), loc="outside upper right", ncols=4, frameon=False
    )
    for text, method in zip(legend.get_texts(), handles, strict=True):
        text.set(text=shorten_label(method, 24), parse_math=False, fontsize=9)
    return figure


def _create_blocks(metric_count: int, panel_count: int) -> tuple[Figure, list[list[Axes]]]:
    """Return each metric's panels, which share their y axis and wrap at the page's width."""
    cell_count = metric_count if panel_count == 1 else panel_count
    max_columns = MAX_COLUMNS - (panel_count == 1)
    rows_per_block = math.ceil(cell_count / max_columns)
    column_count = math.ceil(cell_count / rows_per_block)
    stride = 1 if panel_count == 1 else rows_per_block * column_count
    row_count = math.ceil(metric_count * stride / column_count)
    figure = Figure(figsize=(8.5, 0.8 + 2.4 * row_count), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    blocks = []
    for start in range(0, metric_count * stride, stride):
        first = figure.add_subplot(grid[start])
        others = [figure.add_subplot(grid[start + i], sharey=first) for i in range(1, panel_count)]
        for index, panel in enumerate([first, *others]):
            panel.tick_params(labelsize=8, labelleft=index % column_count == 0)
        blocks.append([first, *others])
    return figure, blocks


def _set_x_axis(panel: Axes, values: pd.Series, is_numeric: bool) -> pd.Series:
    """Set the scale and the ticks, and return the position of each of ``values``."""
    if not is_numeric:
        codes, labels = pd.factorize(values.map(_format_tick))
        rotation = 60 * (sum(map(len, labels)) > 24)
        panel.set_xticks(range(len(labels)), labels, parse_math=False, rotation=rotation)
        panel.set_xlim(-0.5, max(len(labels), 1) - 0.5)
        return pd.Series(codes, values.index, float)
    ticks = np.unique(values.to_numpy(float))
    gaps = np.diff(ticks) / np.ptp(ticks)
    if 0 < MIN_LOG_RATIO * ticks[0] <= ticks[-1]:
        log_gaps = np.diff(np.log(ticks)) / np.log(ticks[-1] / ticks[0])
        if log_gaps.min() > gaps.min():
            panel.set_xscale("log")
            gaps = log_gaps
    if gaps.min() >= 1 / (MAX_LABELLED_VALUES + 1):
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.minorticks_off()
    panel.update_datalim(np.column_stack([ticks, ticks]), updatey=False)
    return values.astype(float)


def _draw_means(
    panel: Axes, positions: pd.Series, rows: pd.DataFrame, metric: str, index: int, is_curve: bool
) -> ErrorbarContainer:
    order = np.argsort(positions.to_numpy())
    return panel.errorbar(
        positions.to_numpy()[order],
        rows[metric].to_numpy(float)[order],
        2 * np.nan_to_num(rows[f"{metric}_mcse"].to_numpy(float)[order]),
        color=f"C{index % 10}",
        marker=MARKERS[(index + index // 10) % len(MARKERS)],
        markersize=4.5,
        markerfacecolor="none",
        linewidth=0.9,
        linestyle="-" if is_curve else "none",
    )


def _is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "fiu" and bool(np.isfinite(values).all())


def _format_tick(value: object) -> str:
    return shorten_label(format_value(value), 20)
