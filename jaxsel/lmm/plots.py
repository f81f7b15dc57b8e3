"""Plots of a longitudinal fit's trend and covariance, of one subject, and of its sensitivity."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxsel.results.plots import Figure, create_panels, label_rows, shorten_label


def plot_trend(trend: pd.DataFrame, residuals: pd.DataFrame, time: str, response: str) -> Figure:
    """Draw the fitted mean by time, and the mean residual with two standard errors."""
    figure, (left, right) = create_panels(2)
    left.fill_between(trend["time"], trend["lower"], trend["upper"], color="C0", alpha=0.2, lw=0)
    left.plot(trend["time"], trend["estimate"], color="C0")
    left.set_ylabel(f"Fitted mean of {shorten_label(response, 20)}", parse_math=False)
    right.axhline(0, color="black", linewidth=0.8)
    errors = 2 * residuals["std_error"]
    right.errorbar(
        residuals["time"], residuals["mean"], errors, fmt="o", color="gray", ms=3, lw=0.8
    )
    right.set_ylabel("Mean residual ± 2 SE")
    for axes in (left, right):
        axes.set_xlabel(shorten_label(time), parse_math=False)
    return figure


def plot_variogram(variogram: pd.DataFrame, by_time: pd.DataFrame, time: str) -> Figure:
    """Draw Figure A1 of Gecili et al., with the fitted curves. Larger points hold more data."""
    figure, grid = create_panels(2)
    labels = [(f"Lag in {time}", "Semivariance of residuals"), (time, "Variance of residuals")]
    for axes, table, (x_label, y_label) in zip(grid, (variogram, by_time), labels, strict=True):
        positions, counts = table.iloc[:, 0], table.iloc[:, -1]
        sizes = 4 + 26 * np.sqrt(counts / counts.max())
        points = axes.scatter(positions, table["empirical"], s=sizes, color="gray")
        (line,) = axes.plot(positions, table["fitted"], color="black")
        axes.set_xlabel(shorten_label(x_label), parse_math=False)
        axes.set(ylabel=y_label, ylim=(0, None))
    figure.legend(
        [points, line], ["empirical", "fitted"], loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def plot_calibration(table: pd.DataFrame, is_binary: bool) -> Figure:
    """Draw each group's observed mean with two standard errors, against its predicted mean."""
    figure, (axes,) = create_panels(1)
    errors = 2 * table["std_error"]
    axes.errorbar(table["predicted"], table["observed"], errors, fmt="o", color="C0", ms=4, lw=0.8)
    axes.axline((0, 0), slope=1, color="gray", linewidth=0.8, linestyle="--")
    predicted, observed = ("probability", "proportion") if is_binary else ("count", "mean count")
    axes.set(xlabel=f"Predicted {predicted}", ylabel=f"Observed {observed} ± 2 SE")
    return figure


def plot_trajectory(
    observed: pd.Series,
    values: pd.DataFrame,
    rates: pd.DataFrame | None,
    threshold: float | None,
    title: str,
) -> Figure:
    """Draw a subject's visits over their prediction, then the rate and its risk, by time."""
    figure, grid = create_panels(1 + (rates is not None) + (threshold is not None), stacked=True)
    grid[0].plot(observed, "o", color="black", ms=2.5, zorder=3)
    grid[0].set_title(shorten_label(title), fontsize=10, parse_math=False)
    bands = [(values, str(observed.name)), *[(rates, "Rate of change")] * (rates is not None)]
    for axes, (table, label) in zip(grid, bands, strict=False):
        assert table is not None
        axes.fill_between(table.index, table["lower"], table["upper"], color="C0", alpha=0.2, lw=0)
        axes.plot(table["estimate"], color="C0")
        axes.set_ylabel(shorten_label(label, 24), parse_math=False)
    if rates is not None and threshold is not None:
        grid[1].axhline(threshold, color="C3", linewidth=0.9)
        grid[2].plot(rates["probability"], color="C3")
        grid[2].set(ylabel=f"P(rate < {threshold:g})", ylim=(-0.03, 1.03))
    for axes in grid:
        axes.axvline(observed.index[-1], color="gray", linewidth=0.8, linestyle="--")
    grid[-1].set_xlabel(
        f"{shorten_label(str(observed.index.name))} (dashed: last visit)", parse_math=False
    )
    return figure


def plot_sensitivity(summaries: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw the same terms' estimates and intervals under each setting."""
    terms = next(iter(summaries.values())).index[::-1]
    figure, axes = label_rows(terms, height=min(0.8, 0.1 + 0.07 * len(summaries)))
    axes.axvline(0, color="gray", linewidth=0.8, linestyle="--")
    for index, (label, summary) in enumerate(summaries.items()):
        table = summary.loc[terms]
        rows = np.arange(terms.size) + 0.7 * (0.5 - (index + 0.5) / len(summaries))
        axes.hlines(rows, table["lower"], table["upper"], color=f"C{index % 10}", linewidth=0.9)
        axes.plot(table["estimate"], rows, "o", color=f"C{index % 10}", ms=3, label=label)
    axes.set_xlabel("Coefficient: posterior mean and interval")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure
