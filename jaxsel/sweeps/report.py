"""A sweep's report, for a reader who has not seen the study's code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel.results.page import write_page
from jaxsel.sweeps.description import (
    describe_design,
    format_heading,
    format_value,
    tabulate_methods,
    tabulate_metrics,
    tabulate_parameters,
)
from jaxsel.sweeps.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_sweep_report(
    path: Path,
    saved: Mapping[str, Any],
    study: Study | None,
    summary: pd.DataFrame,
    figure: "Figure",
    *,
    title: str,
    problems: Sequence[str],
    notes: Sequence[str],
) -> None:
    """Write the page for the manifest's study ``saved``. Only ``problems`` raise an alert."""
    appendix = {
        "Metrics, for one fit": tabulate_metrics(saved, study),
        "Methods compared": tabulate_methods(saved, study),
        "Parameters of the generator": tabulate_parameters(saved, study),
    }
    write_page(
        path,
        title=title,
        alert=" ".join(problems) or None,
        notes=[*describe_design(saved, study), *notes],
        tables={"Means, with Monte Carlo standard errors": _format_summary(saved, summary)},
        figures={"Means, with two Monte Carlo standard errors": figure},
        appendix={heading: table for heading, table in appendix.items() if len(table)},
        method=(
            "Each metric was computed for each fit, against the true coefficients, and averaged "
            "over the data sets of a scenario. The Monte Carlo standard error, in parentheses, is "
            "the standard deviation over those data sets divided by the square root of their "
            "number, which follows it if the metric is undefined for some. All methods analysed "
            f"the same data sets, simulated with seed {saved['seed']}."
        ),
    )


def _format_summary(saved: Mapping[str, Any], summary: pd.DataFrame) -> pd.DataFrame:
    """Return the summary with one column per metric, and only the counts that are informative."""
    columns = {
        axis: summary[axis].map(format_value)
        for axis, values in saved["grid"].items()
        if len(values) > 1
    }
    columns["method"] = summary["method"]
    usual_counts = {"replicates": saved["replicates"], "unconverged": 0, "failed": 0}
    columns |= {x: summary[x] for x, usual in usual_counts.items() if summary[x].ne(usual).any()}
    for metric in saved["metrics"]:
        undefined_counts = summary.get(f"{metric}_undefined", 0 * summary["failed"])
        counts = summary["replicates"] - summary["failed"] - undefined_counts
        cells = map(_format_mean, summary[metric], summary[f"{metric}_mcse"])
        heading = format_heading(metric)
        columns[metric if heading in columns else heading] = [
            f"{cell} in {count:,} fit{'s' * (count > 1)}" if count and undefined_count else cell
            for cell, count, undefined_count in zip(cells, counts, undefined_counts, strict=True)
        ]
    return pd.DataFrame(columns)


def _format_mean(mean: float, error: float) -> str:
    """Round a mean to the second significant digit of its standard error."""
    if np.isnan(mean):
        return "undefined"
    if not error > 1e-12 * abs(mean):
        return f"{mean:.3g}" + " (0)" * bool(error >= 0)
    decimals = max(0, 1 - int(np.floor(np.log10(error))))
    if decimals > 6:
        return f"{mean:.3g} ({error:.2g})"
    return f"{mean:,.{decimals}f} ({error:,.{decimals}f})"
