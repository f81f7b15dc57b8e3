"""The contents of a sweep's directory, as tables, a plot and a report."""

import json
import math
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel.errors import ConvergenceWarning, InputError
from jaxsel.files import write_csv, write_png
from jaxsel.output_files import OutputFiles
from jaxsel.results.display import DisplayMixin
from jaxsel.runtime.method_protocol import FitStatus
from jaxsel.sweeps.canonical_json import to_canonical_json
from jaxsel.sweeps.layout import OUTPUT_FILES
from jaxsel.sweeps.metrics import ESTIMATION_METRICS
from jaxsel.sweeps.report import write_sweep_report
from jaxsel.sweeps.store import Store
from jaxsel.sweeps.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SweepResult(DisplayMixin):
    """Every fit in a sweep's directory. ``manifest`` has the study, versions and hardware."""

    title: ClassVar[str] = "Simulation study"
    table_style: ClassVar = {"float_format": "{:.3g}".format, "max_rows": 60, "index": False}

    def __init__(self, store: Store, study: Study | None = None) -> None:
        """``study`` gives the report the docstrings of the user's own code."""
        self._source = study
        self._store, self.directory, self.manifest = store, store.directory, store.manifest
        self._study = store.manifest["study"]
        self._axes, self._metrics = list(self._study["grid"]), list(self._study["metrics"])

    def replicates(self) -> pd.DataFrame:
        """Return one row per fit: its scenario, status, metrics, selection and diagnostics."""
        return self._rows.drop(columns="scenario")

    def summary(self) -> pd.DataFrame:
        """Return each metric's mean and Monte Carlo standard error, by scenario and method.

        Of the ``replicates`` that were run, the ``unconverged`` are in the means and the
        ``failed`` are not. A metric that is NaN for other fits also gets ``<metric>_undefined``.
        """
        rows = self._rows
        failed = rows["status"] == FitStatus.FAILED
        keys = [rows["scenario"], rows["method"]]
        groups = rows.groupby(keys, sort=False)
        table = rows.drop_duplicates(["scenario", "method"])[[*self._axes, "method"]]
        columns = {
            "replicates": groups.size(),
            "unconverged": (rows["status"] == FitStatus.UNCONVERGED)
            .groupby(keys, sort=False)
            .sum(),
            "failed": failed.groupby(keys, sort=False).sum(),
        }
        for metric in self._metrics:
            columns |= {metric: groups[metric].mean(), f"{metric}_mcse": groups[metric].sem()}
            if (undefined := rows[metric].isna() & ~failed).any():
                columns[f"{metric}_undefined"] = undefined.groupby(keys, sort=False).sum()
        return pd.concat(
            [table.reset_index(drop=True), pd.DataFrame(columns).reset_index(drop=True)], axis=1
        )

    @property
    def converged(self) -> bool:
        """Whether every fit that was run succeeded and converged."""
        return bool((self._rows["status"] == FitStatus.CONVERGED).all())

    def draws(self, *, replicate: int, where: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return one fit's draws ``(chains, draws)`` by name, if the study has ``keep_draws``.

        ``where`` gives the ``method`` and a value for each name in the grid.
        """
        point = {name: value for name, value in where.items() if name != "method"}
        rows = self._store.read_rows(
            ["draws"],
            scenario=to_canonical_json(point),
            replicate=replicate,
            method=where.get("method", ""),
        )
        if rows.empty or rows["draws"].iloc[0] is None:
            raise InputError(
                f"The sweep has no draws for replicate {replicate} of {where}. Name the method and "
                f"each of {self._axes}; without keep_draws in the study, use jaxsel.rebuild."
            )
        return {name: np.stack(chains) for name, chains in rows["draws"].iloc[0].items()}

    def plot(self) -> "Figure":
        """Draw each metric over the grid, with two Monte Carlo standard errors."""
        from jaxsel.sweeps.plots import plot_metrics

        return plot_metrics(self.summary(), self._axes, self._metrics)

    def notes(self) -> list[str]:
        """Return the number of finished fits, and describe any that failed or did not converge."""
        study = self._study
        scenario_count = math.prod(len(values) for values in study["grid"].values())
        planned_count = scenario_count * len(study["methods"]) * study["replicates"]
        progress = (
            f"{len(self._rows):,} of {planned_count:,} fits: {scenario_count:,} scenario(s) × "
            f"{len(study['methods'])} method(s) × {study['replicates']:,} replicate(s)."
        )
        problems = self._describe_problems() or ["Every fit converged."]
        return [progress, *problems, *self._describe_undefined(self._metrics)]

    def get_selected_summary(self) -> pd.DataFrame:
        return self.summary()

    def warn_if_incomplete(self) -> None:
        """Warn, at the line that called ``sweep``, of fits that are failed or unconverged.

        So does a fit without the estimates that a metric needs. Other metrics are undefined in
        the ordinary course, as the true positive rate is if no marker has an effect.
        """
        metrics = [x for x, code in self._study["metrics"].items() if code in ESTIMATION_METRICS]
        if problems := self._describe_problems() + self._describe_undefined(metrics):
            warnings.warn(" ".join(problems), ConvergenceWarning, stacklevel=3)

    def write_outputs(self) -> None:
        """Replace the two tables, the plot and the report in the sweep's directory."""
        summary, figure, rows = self.summary(), self.plot(), self.replicates()
        problems = self._describe_problems(quote_error=False)
        quoted_problems = self._describe_problems()
        notes = [note for note in self.notes() if note not in quoted_problems]
        with OutputFiles(self.directory, OUTPUT_FILES, overwrite=True).stage() as staging_directory:
            summary_path, replicates_path, report_path, plot_path = (
                staging_directory / name for name in OUTPUT_FILES
            )
            write_csv(summary, summary_path)
            write_csv(rows.assign(selected=rows["selected"].map(" ".join)), replicates_path)
            write_png(figure, plot_path)
            write_sweep_report(
                report_path,
                self._study,
                self._source,
                summary,
                figure,
                title=self.title,
                problems=problems,
                notes=notes,
            )

    @cached_property
    def _rows(self) -> pd.DataFrame:
        """The fits in the grid's order, so that no sum depends on the order they finished in."""
        rows = self._store.read_rows().reset_index(drop=True)
        points = {name: json.loads(name) for name in rows["scenario"].unique()}
        order = {"method": rows["method"].map(list(self._study["methods"]).index)}
        for axis, values in reversed(self._study["grid"].items()):
            json_values = [to_canonical_json(value) for value in values]
            indices = {
                name: json_values.index(to_canonical_json(p[axis])) for name, p in points.items()
            }
            labels = [
                s if isinstance(v, list | dict) else v
                for s, v in zip(json_values, values, strict=True)
            ]
            order[axis] = rows["scenario"].map(indices).astype(int)
            rows.insert(0, axis, pd.Series(labels).take(order[axis]).to_numpy())
        details = pd.DataFrame([entry or {} for entry in rows.pop("details")], rows.index)
        rows["selected"] = [[] if names is None else list(names) for names in rows["selected"]]
        for name in sorted(details):
            rows[f"{name}_of_fit" if name in rows else name] = details[name]
        return rows.take(np.lexsort([rows["replicate"], *order.values()])).reset_index(drop=True)

    def _describe_problems(self, *, quote_error: bool = True) -> list[str]:
        """Describe the affected fits. A report omits error messages, which may quote the data."""
        rows, problems = self._rows, []
        failed = rows[rows["status"] == FitStatus.FAILED]
        if len(failed):
            first = failed.iloc[0]
            error = repr(first["message"])
            if not quote_error:
                prefix = first["message"].partition(":")[0]
                error = f"{prefix if prefix.isidentifier() else 'an error'}: see replicates.csv"
            problems.append(
                f"{len(failed):,} fit(s) failed and are not in the means. The first was method "
                f"{first['method']!r} on replicate {first['replicate']} of {first['scenario']}, "
                f"with {error}."
            )
        if unconverged := (rows["status"] == FitStatus.UNCONVERGED).sum():
            problems.append(
                f"{unconverged:,} fit(s) did not converge; they are in the means. Raise "
                "max_iterations, or omit draws."
            )
        return problems

    def _describe_undefined(self, metrics: list[str]) -> list[str]:
        succeeded = self._rows.loc[self._rows["status"] != FitStatus.FAILED, metrics]
        return [
            f"{name!r} is undefined for {count:,} fit(s), which its means omit."
            for name, count in succeeded.isna().sum().items()
            if count
        ]
