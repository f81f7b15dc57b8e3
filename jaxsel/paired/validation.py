"""Stratified cross-validation of a classifier, and of its selection."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from jaxsel.data.design import Schema
from jaxsel.data.folds import assign_folds
from jaxsel.errors import InputError, check_between, check_integer
from jaxsel.paired.pairs import Pairs
from jaxsel.runtime.keys import derive_key

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


def assign_stratified_folds(
    schema: Schema, pairs: Pairs, folds: int, seed: int, min_folds: int
) -> np.ndarray:
    """Return each row's fold. All methods get the same folds from the same seed."""
    check_integer("folds", folds, min_folds)
    counts = np.bincount(pairs.cases)
    if counts.min() < folds:
        assert schema.classes is not None
        raise InputError(
            f"Only {counts.min()} row(s) have {schema.response} = "
            f"{schema.classes[counts.argmin()]!r}, too few for one in each of {folds} folds. Use "
            "fewer folds."
        )
    return assign_folds(pairs.cases, folds, derive_key(seed, "folds"))


@dataclass(frozen=True)
class CrossValidation:
    """Each row's fold, and its probability of being a case by the fit that left that fold out."""

    pairs: Pairs
    folds: np.ndarray
    probabilities: np.ndarray

    def predictions(self) -> pd.DataFrame:
        """Return ``estimate``, ``case`` and ``fold`` of each row used, under the table's index."""
        columns = {"estimate": self.probabilities, "case": self.pairs.cases, "fold": self.folds}
        return pd.DataFrame(columns, self.pairs.index).sort_index()

    def metrics(self, level: float = 0.95) -> pd.DataFrame:
        """Return the error rate at a cut-off of ½, the Brier score, and the AUC.

        The AUC's interval is DeLong's, formed on the logit scale so that it stays within 0 and 1.
        """
        from sklearn.metrics import roc_auc_score

        check_between("level", level, 0, 1)
        cases, probabilities = self.pairs.cases, self.probabilities
        placement_values = (
            _compute_placement_values(probabilities[cases], probabilities[~cases]),
            _compute_placement_values(probabilities[~cases], probabilities[cases]),
        )
        auc = roc_auc_score(cases, probabilities)
        error = sum(values.var(ddof=1) / values.size for values in placement_values) ** 0.5
        half_width = ndtri((1 + level) / 2) * error / (auc * (1 - auc)) if error else np.nan
        rows = {
            "error_rate": [((probabilities > 0.5) != cases).mean(), np.nan, np.nan],
            "brier_score": [((probabilities - cases) ** 2).mean(), np.nan, np.nan],
            "auc": [auc, expit(logit(auc) - half_width), expit(logit(auc) + half_width)],
        }
        table = pd.DataFrame.from_dict(rows, "index", columns=["estimate", "lower", "upper"])
        return table.rename_axis("metric")

    def describe(self) -> str:
        """Give the metrics in a sentence."""
        error, brier, auc = self.metrics()["estimate"]
        return (
            f"In {self.folds.max() + 1}-fold cross-validation the error rate is {error:.3f}, the "
            f"Brier score {brier:.3f} and the AUC {auc:.3f}."
        )

    def plot(self) -> "Figure":
        """Draw the densities of the probabilities of controls and of cases (Figure 8)."""
        from jaxsel.paired.plots import plot_class_densities

        return plot_class_densities(self.probabilities, self.pairs.cases)

    def to_group(self) -> "xr.Dataset":
        """Return the arrays to save."""
        import xarray as xr

        return xr.Dataset(
            {"row_fold": ("row", self.folds), "estimate": ("row", self.probabilities)}
        )

    @classmethod
    def from_group(cls, group: "xr.Dataset", pairs: Pairs) -> "CrossValidation":
        """Invert ``to_group``."""
        return cls(pairs, group["row_fold"].values, group["estimate"].values)


def _compute_placement_values(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the fraction of ``others`` below each value, with ties counting half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / (
        2 * others.size
    )
