"""Volcano and QQ plots."""

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from jaxsel.results.plots import Figure, create_panels, label_points

POINT_STYLE: dict = {"marker": ".", "ls": "", "ms": 5, "rasterized": True}


def _compute_neg_log10_p(p_values: pd.Series | np.ndarray) -> np.ndarray:
    return -np.log10(np.maximum(np.asarray(p_values), 1e-300))


def plot_volcano(table: pd.DataFrame, slope_label: str) -> Figure:
    """Draw each marker's p-value against its slope."""
    figure, (axes,) = create_panels(1)
    heights, selected = _compute_neg_log10_p(table["p_value"]), table["selected"].to_numpy()
    axes.plot(table["estimate"][~selected], heights[~selected], color="darkgray", **POINT_STYLE)
    axes.plot(
        table["estimate"][selected],
        heights[selected],
        color="tab:red",
        label="selected",
        **POINT_STYLE,
    )
    label_points(axes, table.index, table["estimate"], heights, heights)
    axes.set(xlabel=slope_label, ylabel="−log₁₀ p")
    if selected.any():
        figure.legend(loc="outside upper center", frameon=False)
    return figure


def plot_qq(table: pd.DataFrame, inflation: float) -> Figure:
    """Draw the p-values against those of independent null tests, with a pointwise 95% band."""
    figure, (axes,) = create_panels(1)
    count = len(table)
    # Past the first few hundred, points overlap.
    ranks = np.unique(np.geomspace(1, max(count, 1), 3000).round().astype(int))[:count]
    expected = _compute_neg_log10_p(ranks / (count + 1))
    band = (
        _compute_neg_log10_p(betaincinv(ranks, count + 1 - ranks, tail)) for tail in (0.025, 0.975)
    )
    axes.fill_between(expected, next(band), next(band), color="gainsboro")
    axes.plot(expected, expected, color="gray", linewidth=0.8)
    axes.plot(
        expected,
        _compute_neg_log10_p(np.sort(table["p_value"])[ranks - 1]),
        color="black",
        **POINT_STYLE,
    )
    axes.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p")
    axes.set_title(f"Inflation of the median statistic: {inflation:.2f}", fontsize=10)
    return figure
