"""The fitted sparse-group lasso, with its stability selection."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxsel.data.reading import Data
from jaxsel.paired.pairs import Pairs
from jaxsel.paired.result import PairedFit
from jaxsel.paired.validation import CrossValidation
from jaxsel.results.base import RegressionResult

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

PERCENTILES = (0, 1, 2.5, 5, 25, 50, 75, 90)


@dataclass(frozen=True, repr=False, eq=False)
class SparseGroupFit(RegressionResult):
    """What ``fit_sparse_group_lasso`` returns.

    ``coef`` has the shape ``(1 + folds, clusters, width)``: all rows, then each subsample.
    """

    kind: ClassVar[str] = "sparse_group_lasso"
    title: ClassVar[str] = "Sparse-group lasso with stability selection"

    pairs: Pairs
    fixed: np.ndarray
    coef: np.ndarray
    cross_validation: CrossValidation

    def summary(self) -> pd.DataFrame:
        """Return the fit to all rows, and the fraction of subsamples that chose each marker.

        A penalized estimate has no standard error or interval.
        """
        frequency = self.pairs.flatten_by_marker((self.coef[1:] != 0).mean(axis=0))
        frequency = np.concatenate([np.full(self.fixed.size, np.nan), frequency])
        columns = {
            "estimate": np.concatenate([self.fixed, self.pairs.flatten_by_marker(self.coef[0])]),
            **dict.fromkeys(("std_error", "lower", "upper"), np.nan),
            "selected": frequency >= self.settings["threshold"],
            "frequency": frequency,
        }
        return pd.DataFrame(columns, pd.Index(self.schema.terms, name="term"))

    def stability(self) -> pd.DataFrame:
        """Return, by primary, the fraction of subsamples that chose the cluster in each way."""
        return pd.DataFrame(
            {k: x.mean(axis=0) for k, x in self._compute_selection_masks().items()},
            self.pairs.clusters,
        )

    def size_percentiles(self, bayesian: PairedFit | None = None) -> pd.DataFrame:
        """Return percentiles of the clusters chosen, beside a Bayesian fit's (Table 1)."""
        masks = self._compute_selection_masks()
        sizes = {} if bayesian is None else {"bayesian": bayesian.models.sizes[..., 0]}
        sizes |= {
            "lasso": masks["any"].sum(1),
            "lasso_secondary_only": masks["secondary_only"].sum(1),
        }
        rows = [np.percentile(x, PERCENTILES, method="inverted_cdf") for x in sizes.values()]
        columns = ["min", *(f"{percent:g}%" for percent in PERCENTILES[1:])]
        return pd.DataFrame(rows, pd.Index(list(sizes), name="clusters"), columns)

    def predict(self, data: Data) -> pd.DataFrame:
        """Return each row's probability of being a case."""
        table = self.schema.read(data)
        covariates, markers = self.pairs.encode(self.schema, table)
        log_odds = (
            self.fixed[0] + self.fixed[1:] @ covariates + np.tensordot(self.coef[0], markers, 2)
        )
        return pd.DataFrame({"estimate": expit(log_odds)}, table.index)

    def plot(self, bayesian: PairedFit | None = None) -> "Figure":
        """Draw the selection frequencies, under a Bayesian fit's probabilities (Figure 7)."""
        from jaxsel.paired.plots import plot_stability

        return plot_stability(self.stability(), bayesian and bayesian.inclusion()["any"])

    @property
    def converged(self) -> bool:
        is_solved = self.settings["violation"] <= self.settings["tolerance"]
        return is_solved and not self.settings.get("is_at_grid_end")

    def describe_convergence(self) -> str:
        settings = self.settings
        text = (
            f"The largest violation of a KKT condition is {settings['violation']:.2g} of the "
            f"penalty (limit {settings['tolerance']:g})."
        )
        if not settings["violation"] <= settings["tolerance"]:
            text += " Use standardize=True and float64, or a larger strength."
        if settings.get("is_at_grid_end"):
            text += (
                " Cross-validation chose the smallest strength tried, as it does when markers "
                "separate the classes, so that bound sets the estimates' sizes. Give `strength`."
            )
        return text

    def describe_method(self) -> str:
        settings = self.settings
        strength_source = (
            "chosen by cross-validated deviance" if settings["strength"] is None else "as given"
        )
        model = (
            f"The probability that {self.schema.response} is {self.schema.case!r} was modelled in "
            f"{self.pairs.cases.size:,} rows by a logistic sparse-group lasso on "
            f"{len(self.pairs.names):,} clusters of {'standardized ' * settings['standardize']}"
            f"markers, with mixing weight {settings['mix']:g} and penalty "
            f"{settings['chosen_strength']:.3g}, {strength_source}. The whole procedure was "
            f"repeated without each of {settings['folds']} stratified folds (seed "
            f"{settings['seed']}), and a marker was selected if at least "
            f"{settings['threshold']:.0%} of those fits chose it."
        )
        return " ".join([model, *self.pairs.describe_preprocessing(self.schema)])

    def notes(self) -> list[str]:
        selection, *rest = super().notes()
        return [
            selection,
            self.pairs.describe(self.schema),
            self.cross_validation.describe(),
            *rest,
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        metrics = self.cross_validation.metrics()
        return {
            "Clusters chosen in a subsample": self.size_percentiles(),
            "Cross-validation": metrics,
        }

    def figures(self) -> dict[str, "Figure"]:
        densities = self.cross_validation.plot()
        return {"Selection frequencies": self.plot(), "Cross-validated probabilities": densities}

    def _compute_selection_masks(self) -> dict[str, np.ndarray]:
        primary, secondary = self.coef[1:, :, 0] != 0, self.coef[1:, :, 1:].any(axis=-1)
        return {
            "any": primary | secondary,
            "primary_only": primary & ~secondary,
            "both": primary & secondary,
            "secondary_only": secondary & ~primary,
        }

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        import xarray as xr

        values = {
            "fixed": ("term", self.fixed),
            "markers": (("fit", "cluster", "position"), self.coef),
        }
        groups = {
            "coefficients": xr.Dataset(values),
            "cross_validation": self.cross_validation.to_group(),
        }
        return self.pairs.to_groups() | groups, {}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        pairs, values = Pairs.from_groups(tree), tree.children["coefficients"].dataset
        folds = CrossValidation.from_group(tree.children["cross_validation"].dataset, pairs)
        coefficients = {"fixed": values["fixed"].values, "coef": values["markers"].values}
        return {"pairs": pairs, "cross_validation": folds} | coefficients
