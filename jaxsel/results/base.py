"""The base classes of all fit results."""

import abc
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from jaxsel.data.design import ExcludedData, Schema
from jaxsel.data.reading import Data
from jaxsel.errors import ConvergenceWarning, format_name_list
from jaxsel.files import PathLike, check_writable
from jaxsel.results.display import DisplayMixin
from jaxsel.results.page import write_page
from jaxsel.results.redaction import redact_factor_levels, redact_unused_columns
from jaxsel.results.saved_keys import deserialize_design, serialize_design
from jaxsel.results.storage import build_tree, write_tree

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Result(DisplayMixin):
    """A fitted model in the user's own names and units. ``settings`` holds its options."""

    kind: ClassVar[str]
    selected_summary_title: ClassVar[str] = "Covariates and selected markers"

    schema: Schema
    omissions: ExcludedData
    settings: dict[str, Any]

    @abc.abstractmethod
    def summary(self) -> pd.DataFrame:
        """Return one row per coefficient. Only markers are ever ``selected``."""

    @property
    @abc.abstractmethod
    def converged(self) -> bool:
        """Whether the results can be trusted numerically."""

    @abc.abstractmethod
    def describe_convergence(self) -> str:
        """Return the diagnostics behind ``converged`` and, if it is false, a remedy."""

    @abc.abstractmethod
    def describe_method(self) -> str:
        """Return a paragraph that states the model and how it was fitted."""

    @abc.abstractmethod
    def plot(self) -> "Figure":
        """Draw the coefficients."""

    @abc.abstractmethod
    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        """Return the arrays and the metadata that a subclass adds to a saved fit."""

    @classmethod
    @abc.abstractmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        """Invert ``_serialize_fields``, and return the subclass's fields by name."""

    @property
    def selected(self) -> list[str]:
        """Names of the selected markers."""
        summary = self.summary()
        return summary.index[summary["selected"]].tolist()

    @property
    def dropped_rows(self) -> int:
        """Number of rows excluded for a missing response or covariate."""
        return self.omissions.dropped_rows

    @property
    def constant_markers(self) -> list[str]:
        """Markers that were excluded because they are constant."""
        return self.omissions.constant_markers

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the report's tables other than the summary, by title."""
        return {}

    def figures(self) -> dict[str, "Figure"]:
        """Return the report's plots, by title."""
        return {"Coefficients": self.plot()}

    def describe_selection(self) -> str:
        """Return a sentence that counts and names the selected markers."""
        names = f": {format_name_list(selected, 20)}" if (selected := self.selected) else ""
        return f"Selected {len(selected):,} of {len(self.schema.markers):,} markers{names}."

    def notes(self) -> list[str]:
        """Return sentences on the selection, the excluded data and convergence."""
        omissions = self.omissions
        notes = [self.describe_selection(), *omissions.notes]
        if omissions.dropped_rows:
            causes = ", ".join(f"{n!r} in {c:,}" for n, c in omissions.missing_by_column.items())
            notes.append(f"Dropped {omissions.dropped_rows:,} row(s), for missing {causes}.")
        if omissions.constant_markers:
            notes.append(
                f"Set aside as constant: {format_name_list(omissions.constant_markers, 20)}."
            )
        if omissions.unused_columns:
            notes.append(f"Columns not used: {format_name_list(omissions.unused_columns)}.")
        status = "Converged." if self.converged else "NOT CONVERGED."
        return [*notes, f"{status} {self.describe_convergence()}"]

    def warn_if_unconverged(self) -> None:
        """Warn, at the line that called the fitting function, unless converged."""
        if not self.converged:
            message = f"The fit has not converged. {self.describe_convergence()}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the fit, with the data that it used, to a netCDF file for ``jaxsel.load``."""
        write_tree(self.to_tree(), path, overwrite=overwrite)

    def write_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one HTML page with the notes, tables, plots and method, and no subject's name."""
        path = Path(path).expanduser()
        check_writable(path, overwrite=overwrite, remedy="pass overwrite=True")
        fit = redact_factor_levels(self)
        tables = {
            **fit.get_leading_tables(),
            fit.selected_summary_title: fit.get_selected_summary(),
            **fit.tables(),
        }
        notes = redact_unused_columns(fit).notes()
        summary, level = tables[fit.selected_summary_title], fit.settings.get("level")
        if level is not None and "lower" in summary and summary["lower"].notna().any():
            notes.append(
                f"The columns lower and upper are the limits of {100 * level:g}% intervals."
            )
        write_page(
            path,
            title=fit.title,
            alert=None if fit.converged else f"Not converged. {fit.describe_convergence()}",
            notes=notes,
            tables={heading: table.reset_index() for heading, table in tables.items()},
            figures=fit.figures(),
            method=fit.describe_method(),
        )

    def to_tree(self) -> "xr.DataTree":
        """Return everything that ``save`` writes."""
        groups, metadata = self._serialize_fields()
        common_metadata = serialize_design(self.schema, self.omissions) | {
            "settings": self.settings
        }
        return build_tree(self.kind, groups, common_metadata | metadata)

    @classmethod
    def from_tree(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> Self:
        """Deserialize a saved fit."""
        schema, omissions = deserialize_design(metadata)
        return cls(
            schema, omissions, metadata["settings"], **cls._deserialize_fields(tree, metadata)
        )

    def get_selected_summary(self) -> pd.DataFrame:
        """Return the rows of the summary for covariates and selected markers."""
        summary = self.summary()
        return summary[summary["selected"] | ~summary.index.isin(self.schema.marker_names)]


@dataclass(frozen=True, repr=False, eq=False)
class RegressionResult(Result):
    """A fit that predicts a response."""

    @abc.abstractmethod
    def predict(self, data: Data) -> pd.DataFrame:
        """Predict the response for each row of a table."""
