"""Plots of cross-validation."""

import numpy as np
import pandas as pd

from jaxsel.results.plots import Figure, create_panels, label_rows


def plot_grid(errors: pd.DataFrame, best: tuple[int, int], baseline: float) -> Figure:
    """Draw Figure 1 of Zheng et al. Errors far above the baseline share the lightest shade."""
    figure, (axes,) = create_panels(1)
    min_error = errors.min(axis=None)
    max_error = min(errors.max(axis=None), max(baseline, min_error) * 1.05)
    image = axes.imshow(
        errors, cmap="gray", origin="lower", aspect="auto", vmin=min_error, vmax=max_error
    )
    axes.plot(best[1], best[0], marker="*", ms=12, color="tab:orange")
    tick_indices = np.arange(0, errors.shape[1], 1 + errors.shape[1] // 11)
    axes.set_xticks(
        tick_indices, [f"{strength:.2g}" for strength in errors.columns[tick_indices]], fontsize=8
    )
    tick_indices = np.arange(0, len(errors), 1 + len(errors) // 16)
    axes.set_yticks(tick_indices, errors.index[tick_indices], fontsize=8)
    axes.set(xlabel="Penalty λ", ylabel="Markers that enter")
    axes.set_title(
        f"★ minimum error, {min_error:.4g}; covariates alone, {baseline:.4g}", fontsize=10
    )
    figure.colorbar(image, label="Cross-validated error", extend="max")
    return figure


def plot_path(grid: pd.DataFrame, strength: float) -> Figure:
    """Draw the error of each strength. Errors far above that of the first are off the scale."""
    figure, (axes,) = create_panels(1)
    errors = grid["error"]
    axes.plot(errors.where(errors <= 1.5 * errors.iloc[0]), "o-", color="black", ms=3)
    axes.axhline(errors.iloc[0], color="gray", linewidth=0.8, linestyle="--", label="No markers")
    axes.axvline(strength, color="tab:orange", label="Chosen")
    axes.set(xscale="log", xlabel="Penalty λ", ylabel="Cross-validated error")
    axes.legend(fontsize=8)
    return figure


def plot_frequencies(summary: pd.DataFrame, top: int) -> Figure:
    """Draw how often the folds selected the most frequent markers."""
    table = summary[(summary["frequency"] > 0) | summary["selected"]].nlargest(top, "frequency")[
        ::-1
    ]
    figure, axes = label_rows(table.index)
    colours = np.where(table["selected"], "black", "darkgray")
    axes.barh(np.arange(len(table)), table["frequency"], color=colours)
    axes.set(xlim=(0, 1), xlabel="Fraction of folds that select it (black: in the final model)")
    return figure
