"""The result of the PGS grid search."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr

from jaxsel.errors import check_choice
from jaxsel.gee.result import PGEEFit
from jaxsel.runtime.method_protocol import SummaryTable
from jaxsel_kernels.gee.pilot import TOLERANCE

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


class TuningResult(NamedTuple):
    """The grid's errors; each subject's deviance under the top markers and under PGS; and
    each marker's fraction of the fits that selected it."""

    sizes: np.ndarray
    strengths: np.ndarray
    grid_errors: np.ndarray
    top_sizes: np.ndarray
    top_squares: np.ndarray
    outer_squares: np.ndarray
    frequencies: np.ndarray


# Each field of ``TuningResult``, with its key and dimensions in saved fits, which must not change.
_SAVED_KEYS = {
    "sizes": ("sizes", ("size",)),
    "strengths": ("strengths", ("strength",)),
    "grid_errors": ("grid_errors", ("size", "strength")),
    "top_sizes": ("top_sizes", ("top",)),
    "top_squares": ("top_squares", ("top", "subject")),
    "outer_squares": ("outer_squares", ("subject",)),
    "frequencies": ("frequencies", ("marker",)),
}


@dataclass(frozen=True, repr=False, eq=False)
class PGSFit(PGEEFit):
    """What ``fit_pgs`` returns: the penalized GEE at the chosen point, and the search for it."""

    kind: ClassVar[str] = "pgs"
    title: ClassVar[str] = "Penalized GEE with grid search"

    tuning: TuningResult

    @property
    def size(self) -> int:
        """How many ranked markers entered the final fit; 0 if none beat the covariates alone."""
        return self.settings["size"]

    @property
    def cv_error(self) -> float:
        """The root mean deviance, or squared error, on subjects that all tuning left out."""
        return float(self._compute_root_mean(self.tuning.outer_squares))

    @property
    def baseline_error(self) -> float:
        """The same for the covariates alone."""
        return float(self._compute_root_mean(self.tuning.top_squares[0]))

    def build_summary_table(self, level: float | None = None) -> SummaryTable:
        """Add each marker's ``frequency``: the fraction of folds that select it."""
        table = super().build_summary_table(level)
        fixed = np.full(1 + len(self.schema.covariates), np.nan)
        return table._replace(
            columns={**table.columns, "frequency": np.append(fixed, self.tuning.frequencies)}
        )

    def grid(self) -> pd.DataFrame:
        """Return each point's cross-validated error. The minimum is optimistic."""
        sizes, strengths, errors, *_ = self.tuning
        return pd.DataFrame(
            errors, pd.Index(sizes, name="size"), pd.Index(strengths, name="strength")
        )

    def comparison(self) -> pd.DataFrame:
        """Compare PGS with unpenalized GEE on the top screened markers (the paper's Table 1).

        ``p_value`` is from a paired t test of the subjects' deviances against those of PGS.
        """
        tuning = self.tuning
        is_available = tuning.top_sizes <= len(self.schema.markers)
        names = [
            f"top {size}" if size else "covariates only" for size in tuning.top_sizes[is_available]
        ]
        squares = np.vstack([tuning.top_squares[is_available], tuning.outer_squares])
        excess, count = squares - squares[-1], squares.shape[1]
        with np.errstate(invalid="ignore"):
            statistic = excess.mean(axis=1) / excess.std(axis=1, ddof=1) * count**0.5
        columns = {
            "error": self._compute_root_mean(squares),
            "p_value": 2 * stdtr(count - 1, -abs(statistic)),
        }
        return pd.DataFrame(columns, pd.Index([*names, "PGS"], name="model"))

    def plot(self, kind: str = "grid", top: int = 40) -> "Figure":  # type: ignore[override]
        """Draw the ``grid`` (Figure 1), the selection ``frequencies``, or the ``coefficients``."""
        from jaxsel.gee.plots import plot_frequencies, plot_grid

        check_choice("kind", kind, ("grid", "frequencies", "coefficients"))
        if kind == "grid":
            return plot_grid(self.grid(), self.settings["best"], self.baseline_error)
        return plot_frequencies(self.summary(), top) if kind == "frequencies" else super().plot(top)

    def figures(self) -> dict[str, "Figure"]:
        figures = {"The grid": self.plot(), "Selection frequencies": self.plot("frequencies")}
        return figures | ({"Coefficients": self.plot("coefficients")} if self.selected else {})

    def tables(self) -> dict[str, pd.DataFrame]:
        loss = "squared error" if self._likelihood.is_linear else "deviance"
        title = f"Prediction of held-out subjects: root mean {loss}, and paired tests against PGS"
        return {title: self.comparison()} | super().tables()

    @property
    def converged(self) -> bool:
        return super().converged and self.settings["grid_violation"] <= 1.01 * TOLERANCE

    def describe_convergence(self) -> str:
        residual = self.settings["grid_violation"]
        return (
            f"{super().describe_convergence()} Over the grid it is {residual:.2g} of the strength "
            "(limit "
            f"{TOLERANCE:g}).{' Leave out the smallest strengths.' * (residual > 1.01 * TOLERANCE)}"
        )

    def notes(self) -> list[str]:
        selection, *other_notes = super().notes()
        if self.size:
            notes = [
                f"Cross-validation chose the top {self.size} markers and λ = {self.strength:.3g}."
            ]
        else:
            notes = ["No markers clearly predict better than the covariates alone."]
        if self.settings.get("at_grid_edge"):
            notes.append(
                "That point is at the bound of the grid. Larger `sizes` or smaller `strengths` may "
                "predict better."
            )
        if self.settings["nested"]:
            notes.append(
                f"The error on new subjects is {self.cv_error:.4g}, against "
                f"{self.baseline_error:.4g} with the covariates alone."
            )
        if self.settings["screen_once"]:
            notes.append(
                "Markers were ranked on all subjects, so errors and frequencies are optimistic."
            )
        return [selection, *notes, *other_notes]

    def describe_method(self) -> str:
        settings = self.settings
        screening_scope = "once, on all subjects" if settings["screen_once"] else "within each fold"
        nested = " Prediction error was estimated by nested cross-validation." * settings["nested"]
        repeats = f"{settings['repeats']} repeats of " * (settings["repeats"] > 1)
        screen_name = (
            settings["screen_method"].upper() if self._likelihood.is_linear else "score test"
        )
        return (
            f"{super().describe_method()} Of {len(self.schema.markers):,} markers, the top "
            f"{self.size} by a univariate screen ({screen_name}) entered. "
            f"That number and λ were chosen by {repeats}"
            f"{settings['folds']}-fold cross-validation over subjects (seed {settings['seed']}), "
            f"with screening done {screening_scope}.{nested}"
        )

    def _compute_root_mean(self, squares: np.ndarray) -> np.ndarray:
        return np.sqrt(squares.sum(axis=-1) / self.settings["n_rows"])

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        import xarray as xr

        groups, metadata = super()._serialize_fields()
        variables = {
            key: (dimensions, getattr(self.tuning, field))
            for field, (key, dimensions) in _SAVED_KEYS.items()
        }
        return groups | {"tuning": xr.Dataset(variables)}, metadata

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        group = tree.children["tuning"].dataset
        tuning = TuningResult(
            **{field: group[key].values for field, (key, _) in _SAVED_KEYS.items()}
        )
        return super()._deserialize_fields(tree, metadata) | {"tuning": tuning}
