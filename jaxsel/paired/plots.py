"""The figures of Kakourou and Mertens."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxsel.errors import check_choice
from jaxsel.results.plots import Figure, create_panels, label_points, plot_traces

if TYPE_CHECKING:
    from jaxsel.paired.result import PairedFit

PRIMARY: dict[str, Any] = {"marker": "o", "mfc": "none", "color": "tab:blue", "ls": "", "ms": 4.5}
SECONDARY: dict[str, Any] = {"marker": "*", "color": "tab:red", "ls": "", "ms": 5}
EITHER: dict[str, Any] = {"marker": "x", "color": "black", "ls": "", "ms": 5}
INCLUSION = "Probability of inclusion"


def _plot_by_cluster(axes: Axes, values: np.ndarray, style: dict, label: str | None = None) -> None:
    axes.plot(np.arange(1, len(values) + 1), values, label=label, **style)
    axes.set_xlabel("Cluster number")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _label_highest(axes: Axes, names: pd.Index, values: np.ndarray) -> None:
    label_points(axes, names, np.arange(1, len(values) + 1), values, np.abs(values))


def _reshape_by_position(fit: "PairedFit", column: str) -> np.ndarray:
    """Return a column of the summary as ``(width, clusters)``, NaN for an absent secondary."""
    names = fit.pairs.names.T
    return fit.summary()[column].reindex(names.ravel()).to_numpy().reshape(names.shape)


def _plot_inclusion(fit: "PairedFit") -> Figure:
    figure, (axes,) = create_panels(1)
    table = fit.inclusion()
    _plot_by_cluster(axes, table["any"], EITHER, "any")
    if fit.pairs.is_paired:
        _plot_by_cluster(axes, table["primary_only"], PRIMARY, "primary only")
        _plot_by_cluster(axes, table["both"], SECONDARY, "both")
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    _label_highest(axes, table.index, table["any"].to_numpy())
    axes.set(ylabel=INCLUSION, ylim=(-0.03, 1.08))
    return figure


def _plot_ratio(fit: "PairedFit") -> Figure:
    figure, (axes,) = create_panels(1)
    table = fit.inclusion().query("both > 0 and primary_only > 0")
    ratio = np.log(table["both"] / table["primary_only"])
    axes.axhline(0, color="gray", linewidth=0.8, linestyle="--")
    axes.plot(table["any"], ratio, **PRIMARY)
    label_points(axes, table.index, table["any"], ratio, table["any"])
    axes.set(xlabel=INCLUSION, ylabel="log(P(both) / P(primary only))")
    return figure


def _plot_effects(fit: "PairedFit") -> Figure:
    effects = _reshape_by_position(fit, "estimate")
    figure, all_axes = create_panels(len(effects))
    for position, (axes, values) in enumerate(zip(all_axes, effects, strict=True)):
        _plot_by_cluster(axes, values, (PRIMARY, SECONDARY)[position])
        _label_highest(axes, pd.Index(fit.pairs.names[:, position]), np.nan_to_num(values))
        axes.set_ylabel(f"Mean log odds ratio of the {('primary', 'secondary')[position]}")
    return figure


def _plot_combined(fit: "PairedFit") -> Figure:
    figure, (axes,) = create_panels(1)
    summaries = _reshape_by_position(fit, "combined_summary")
    for values, style, name in zip(
        summaries, (PRIMARY, SECONDARY), ("primary", "secondary"), strict=False
    ):
        _plot_by_cluster(axes, values, style, name)
    _label_highest(axes, fit.pairs.clusters, np.nanmax(summaries, axis=0))
    axes.set_ylabel("Combined summary PS")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plot_combined_scatter(fit: "PairedFit") -> Figure:
    figure, (left, right) = create_panels(2)
    summaries = _reshape_by_position(fit, "combined_summary")
    primary, secondary = np.log(np.where(summaries > 0, summaries, np.nan))
    left.plot(fit.inclusion()["any"], primary, label="primary", **PRIMARY)
    left.plot(fit.inclusion()["any"], secondary, label="secondary", **SECONDARY)
    left.set(xlabel=INCLUSION, ylabel="log PS")
    left.legend(loc="lower right", frameon=False)
    right.plot(primary, secondary, **EITHER)
    right.axline((-1, -1), slope=1, color="gray", linewidth=0.8, linestyle="--")
    right.set(xlabel="log PS of the primary", ylabel="log PS of the secondary")
    return figure


def _plot_sizes(fit: "PairedFit") -> Figure:
    figure, (axes,) = create_panels(1)
    sizes = fit.sizes().loc[: fit.models.sizes.max() + 1]
    for name, style in zip(
        sizes, (EITHER, PRIMARY, SECONDARY)[: 1 + 2 * fit.pairs.is_paired], strict=False
    ):
        axes.plot(sizes[name], color=style["color"], linewidth=0.8)
        axes.plot(sizes[name], label=name.replace("_", " "), **style)
    axes.set(xlabel="Clusters in the model", ylabel="Posterior probability")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.legend(frameon=False)
    return figure


def _plot_chains(fit: "PairedFit") -> Figure:
    posterior = fit.posterior
    draws = np.concatenate(
        [fit.models.sizes[None, ..., 0], posterior.draws[len(posterior.terms) :]]
    )
    return plot_traces(["clusters in the model", *posterior.others], draws, posterior.thin)


class Plot(NamedTuple):
    """A heading, what draws the figure, and whether it needs secondaries."""

    title: str
    draw: Callable[["PairedFit"], Figure]
    paired: bool = False


PLOTS = {
    "inclusion": Plot("Inclusion probabilities", _plot_inclusion),
    "ratio": Plot("Evidence for the secondary", _plot_ratio, paired=True),
    "effects": Plot("Marginal mean effects", _plot_effects),
    "combined": Plot("Combined summary", _plot_combined),
    "combined_scatter": Plot("Primary against secondary", _plot_combined_scatter, paired=True),
    "sizes": Plot("Model size", _plot_sizes),
    "chains": Plot("Chains", _plot_chains),
}


def get_available_plots(fit: "PairedFit") -> dict[str, Plot]:
    """Return the plots that suit a fit."""
    return {kind: plot for kind, plot in PLOTS.items() if fit.pairs.is_paired or not plot.paired}


def draw_plot(fit: "PairedFit", kind: str) -> Figure:
    """Draw the plot of the given ``kind``."""
    check_choice("kind", kind, get_available_plots(fit))
    return PLOTS[kind].draw(fit)


def plot_class_densities(probabilities: np.ndarray, cases: np.ndarray) -> Figure:
    """Draw kernel densities, reflected at 0 and 1 so that no mass lies outside."""
    figure, (axes,) = create_panels(1)
    grid = np.linspace(0, 1, 201)
    for name, rows, style in (("controls", ~cases, "-"), ("cases", cases, "--")):
        values = probabilities[rows]
        bandwidth = max(0.02, 0.9 * values.std() * values.size**-0.2)
        distances = (grid[:, None] - np.concatenate([values, -values, 2 - values])) / bandwidth
        density = np.exp(-(distances**2) / 2).sum(axis=1) / (
            values.size * bandwidth * (2 * np.pi) ** 0.5
        )
        axes.plot(grid, density, style, color="black", label=name)
    axes.set(xlabel="Cross-validated probability of being a case", ylabel="Density", xlim=(0, 1))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def plot_stability(stability: pd.DataFrame, inclusion: pd.Series | None) -> Figure:
    """Draw Figure 7: selection frequencies, under the Bayesian probabilities if there are any."""
    figure, all_axes = create_panels(1 if inclusion is None else 2, stacked=True)
    lasso = all_axes[-1]
    _plot_by_cluster(lasso, stability["any"], PRIMARY, "selected by the sparse-group lasso")
    secondary_only = stability["any"].where(stability["secondary_only"] > stability["any"] / 2)
    if secondary_only.notna().any():
        _plot_by_cluster(
            lasso, secondary_only, PRIMARY | {"mfc": "tab:blue"}, "mostly for its secondary alone"
        )
    lasso.set(ylabel="Selection frequency", ylim=(-0.03, 1.08))
    _label_highest(lasso, stability.index, stability["any"].to_numpy())
    if inclusion is not None:
        inclusion = inclusion.reindex(stability.index)
        top = inclusion.rank(ascending=False, method="first") <= 6
        _plot_by_cluster(all_axes[0], inclusion, PRIMARY)
        _plot_by_cluster(all_axes[0], inclusion.where(top), SECONDARY)
        _plot_by_cluster(
            lasso, stability["any"].where(top), SECONDARY, "top six of the Bayesian model"
        )
        all_axes[0].set(ylabel=INCLUSION, ylim=(-0.03, 1.08), xlabel="")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    return figure
