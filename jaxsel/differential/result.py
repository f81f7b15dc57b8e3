"""The result of a differential analysis."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from jaxsel.data.columns import check_column
from jaxsel.data.reading import Data
from jaxsel.data.roles import Names, as_list
from jaxsel.differential.analysis import Analysis
from jaxsel.differential.counts import compute_log_cpm
from jaxsel.differential.description import describe_model, describe_statuses, list_notes
from jaxsel.differential.design import DifferentialDesign
from jaxsel.differential.hypotheses import Hypotheses, build_hypotheses
from jaxsel.differential.markers import MarkerReader, MarkerStatus
from jaxsel.differential.options import DifferentialOptions
from jaxsel.differential.serialization import deserialize_fit, serialize_fit
from jaxsel.differential.variances import VarianceTables
from jaxsel.errors import InputError, check_choice, format_name_list
from jaxsel.files import PathLike
from jaxsel.results.base import Result
from jaxsel.results.redaction import redact_factor_levels

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

PLOT_KINDS = ("volcano", "p_values", "trajectories", "variances")
MIN_SHOWN_ROWS, MAX_SHOWN_ROWS = 10, 1000
MAX_PANELS = 6


@dataclass(frozen=True, repr=False, eq=False)
class DifferentialFit(Result):
    """What ``fit_differential`` returns. ``samples`` holds the best markers' values, for plots."""

    kind: ClassVar[str] = "differential"
    title: ClassVar[str] = "Differential analysis"
    selected_summary_title: ClassVar[str] = "Strongest effects"

    design: DifferentialDesign
    analysis: Analysis
    samples: dict[str, np.ndarray]

    @cached_property
    def hypotheses(self) -> Hypotheses:
        """The coefficients, contrasts and terms, as weights on the coefficients."""
        return build_hypotheses(self.schema, self.design.terms, self.settings["contrasts"])

    @cached_property
    def markers(self) -> pd.Index:
        """The names of all markers."""
        return pd.Index(self.schema.marker_names, name="marker")

    def summary(self) -> pd.DataFrame:
        """Return the t test of each marker's coefficients and contrasts.

        ``p_bh`` is adjusted across the markers for each coefficient. If values are missing,
        ``p_detection`` tests for a difference in how often. ``status`` explains an empty row.
        """
        return self._tabulate_coefficients(*self._list_cells(len(self.hypotheses.names)))

    def tests(self) -> pd.DataFrame:
        """Return each marker's type III F test of each term, on ``num_df`` and ``df``."""
        names = list(self.hypotheses.terms)
        cells = self._list_cells(len(names))
        columns = {name: x[cells] for name, x in self.analysis.terms.columns.items()}
        return self._create_table(columns, cells, pd.Index(names, name="term"), True)

    def variance_proportions(self) -> pd.DataFrame:
        """Return the proportion of each marker's variance by source.

        A fixed term has what it adds to the covariates and to the terms before it.
        """
        names = VarianceTables(self.design).source_names
        return pd.DataFrame(self.analysis.markers["proportions"].T, self.markers, names, copy=True)

    def variance_components(self) -> pd.DataFrame:
        """Return each marker's REML variances, its detected rows, and whether it is singular."""
        arrays, names = self.analysis.markers, VarianceTables(self.design).component_names
        table = pd.DataFrame(arrays["components"].T, self.markers, names)
        return table.assign(n_rows=arrays["n_rows"], at_bound=arrays["at_bound"])

    def get_adjusted_p_values(self, term: str | None = None) -> pd.Series:
        """Return ``p_bh`` by marker for a term, coefficient or contrast, or the terms' smallest."""
        terms, names = list(self.hypotheses.terms), self.hypotheses.names
        values = self.analysis.terms.columns["p_bh"]
        if term is None:
            return pd.Series(np.fmin.reduce(values), self.markers, name="p_bh")
        check_choice("term", term, dict.fromkeys(terms + names))
        values = values if term in terms else self.analysis.coefficients.columns["p_bh"]
        row = values[(terms if term in terms else names).index(term)]
        return pd.Series(row, self.markers, name="p_bh", copy=True)

    def get_selected(self, term: str | None = None) -> list[str]:
        """Return the markers that are selected for a term, coefficient or contrast, or any term."""
        return self.markers[self.get_adjusted_p_values(term) <= self.settings["alpha"]].tolist()

    @property
    def selected(self) -> list[str]:
        """Names of the markers that are selected for any term."""
        return self.get_selected()

    def get_selected_summary(self) -> pd.DataFrame:
        """Return the selected rows of the summary, or at least the ten strongest."""
        columns, rows = (
            self.analysis.coefficients.columns,
            np.flatnonzero(self.hypotheses.is_tested),
        )
        adjusted = columns["p_bh"][rows].ravel()
        count = np.clip((adjusted <= self.settings["alpha"]).sum(), MIN_SHOWN_ROWS, MAX_SHOWN_ROWS)
        order = np.lexsort([columns["p_value"][rows].ravel(), adjusted])[:count]
        row_indices, markers = np.divmod(order[np.isfinite(adjusted[order])], self.markers.size)
        return self._tabulate_coefficients(rows[row_indices], markers).drop(columns="status")

    def get_leading_tables(self) -> dict[str, pd.DataFrame]:
        terms = self.analysis.terms
        counts = {
            "tested": np.isfinite(terms.columns["p_value"]).sum(axis=1),
            "selected": (terms.columns["p_bh"] <= self.settings["alpha"]).sum(axis=1),
        } | ({"prior_df": terms.prior_df} if terms.prior_df else {})
        index = pd.Index(list(self.hypotheses.terms), name="term")
        return {"Markers by term": pd.DataFrame(counts, index)}

    def plot(
        self,
        kind: str = "volcano",
        *,
        coefficient: Names | None = None,
        markers: Names | None = None,
        data: Data | None = None,
    ) -> "Figure":
        """Draw ``volcano`` plots, ``p_values`` by term, ``trajectories`` or ``variances``.

        Parameters
        ----------
        coefficient
            The coefficients or contrasts of the volcano plots. By default the last six.
        markers, data
            The markers whose trajectories to draw, by default the six strongest. The fit keeps the
            values of its 100 strongest markers; for others, give its ``data`` again.
        """
        from jaxsel.differential import plots

        check_choice("kind", kind, PLOT_KINDS)
        if kind == "p_values":
            p_values = self.analysis.terms.columns["p_value"]
            return plots.plot_p_values(dict(zip(self.hypotheses.terms, p_values, strict=True)))
        if kind == "variances":
            return plots.plot_variances(self.variance_proportions())
        if kind == "trajectories":
            return plots.plot_trajectories(self.design, self._get_values(markers, data))
        names, tables = self.hypotheses.names, {}
        tested = np.compress(self.hypotheses.is_tested, names)[-MAX_PANELS:].tolist()
        for name in as_list(coefficient) or tested:
            check_choice("coefficient", name, names)
            columns = {
                key: x[names.index(name)] for key, x in self.analysis.coefficients.columns.items()
            }
            columns["selected"] = columns["p_bh"] <= self.settings["alpha"]
            tables[name] = pd.DataFrame(columns, self.markers).dropna(subset="p_value")
        return plots.plot_volcanoes(tables)

    def figures(self) -> dict[str, "Figure"]:
        titles = "Volcano plots", "P-values by term", "The strongest markers", "Variance by source"
        return {title: self.plot(kind) for title, kind in zip(titles, PLOT_KINDS, strict=True)}

    def write_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one HTML page. Where it hides a factor's levels, it numbers the contrasts too."""
        fit, contrasts = self, self.settings["contrasts"]
        if contrasts and redact_factor_levels(self) is not self:
            coefficients = set(self.schema.terms)
            numbered = {
                name if name in coefficients else f"contrast {index}": weights
                for index, (name, weights) in enumerate(contrasts.items(), 1)
            }
            fit = replace(self, settings=self.settings | {"contrasts": numbered})
        Result.write_report(fit, path, overwrite=overwrite)

    @property
    def converged(self) -> bool:
        statuses = self.analysis.markers["status"]
        return MarkerStatus.OK in statuses and MarkerStatus.NOT_CONVERGED not in statuses

    def describe_selection(self) -> str:
        text = super().describe_selection()
        return text.replace(" markers", " markers for any term", len(self.hypotheses.terms) > 1)

    def notes(self) -> list[str]:
        selection, *other_notes = super().notes()
        return [selection, *list_notes(self.settings, self.analysis), *other_notes]

    def describe_convergence(self) -> str:
        return describe_statuses(self.markers, self.analysis)

    def describe_method(self) -> str:
        return describe_model(self.design, self.settings, self.analysis)

    def _list_cells(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the hypothesis and the marker in each row of a whole table."""
        markers, rows = np.divmod(np.arange(self.markers.size * row_count), row_count)
        return rows, markers

    def _tabulate_coefficients(self, rows: np.ndarray, markers: np.ndarray) -> pd.DataFrame:
        cells = {name: x[rows, markers] for name, x in self.analysis.coefficients.columns.items()}
        columns = {name: cells.pop(name) for name in ("estimate", "std_error", "df")}
        margins = columns["std_error"] * stdtrit(columns["df"], (1 + self.settings["level"]) / 2)
        columns |= {"lower": columns["estimate"] - margins, "upper": columns["estimate"] + margins}
        names = pd.Index(self.hypotheses.names, name="coefficient")
        is_tested = self.hypotheses.is_tested[rows]
        return self._create_table(columns | cells, (rows, markers), names, is_tested)

    def _create_table(
        self,
        columns: dict[str, np.ndarray],
        cells: tuple[np.ndarray, np.ndarray],
        names: pd.Index,
        is_tested: np.ndarray | bool,
    ) -> pd.DataFrame:
        rows, markers = cells
        statuses = self.analysis.markers["status"][markers]
        statuses[np.isnan(columns["p_value"]) & (statuses == 0)] = MarkerStatus.NOT_ESTIMABLE
        flags = {
            "selected": (columns["p_bh"] <= self.settings["alpha"]) & is_tested,
            "status": pd.Categorical.from_codes(statuses, [x.label for x in MarkerStatus]),
        }
        levels = [self.markers, names]
        index = pd.MultiIndex(levels, [markers, rows], names=[x.name for x in levels])
        return pd.DataFrame(columns | flags, index, copy=False)

    def _get_values(self, markers: Names | None, data: Data | None) -> dict[str, np.ndarray]:
        """Return the markers' values in the design's rows, on the scale of the model."""
        kept = dict(
            zip(
                self.markers[self.samples["kept_markers"]], self.samples["kept_values"], strict=True
            )
        )
        names = as_list(markers) or list(kept)[:MAX_PANELS]
        for name in names:
            check_choice("marker", name, self.markers)
        if data is not None:
            return dict(zip(names, self._read_values(data, names), strict=True))
        if absent := [name for name in names if name not in kept]:
            raise InputError(
                f"The fit keeps the values of its {len(kept)} strongest markers, and not those of "
                f"{format_name_list(absent)}. Give the fitted table as `data`."
            )
        return {name: kept[name] for name in names}

    def _read_values(self, data: Data, names: list[str]) -> np.ndarray:
        table, rows, schema = self.schema.read(data), self.design.rows, self.schema
        for name in names:
            check_column(table, name, "a marker to draw")
        if len(table) <= rows.max() or not np.allclose(
            schema.encode(table.iloc[rows], schema.covariates), self.design.fixed[:, 1:]
        ):
            raise InputError("`data` has other rows than the fit. Give the table that was fitted.")
        keys = "counts", "log2", "detection_limit"
        options = DifferentialOptions(**{key: self.settings[key] for key in keys})
        reader = MarkerReader(table, self.design, options)
        values = reader.read_block(self.markers.get_indexer(names)).values
        return compute_log_cpm(values, self.samples["log_sizes"]) if options.counts else values

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        return serialize_fit(self.design, self.analysis, self.samples)

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        return deserialize_fit(tree, metadata)
