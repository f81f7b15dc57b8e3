"""A fitted penalized GEE."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxsel.data.identifiers import normalize_labels
from jaxsel.data.reading import Data
from jaxsel.data.terms import Feature
from jaxsel.errors import InputError, check_between, format_name_list
from jaxsel.gee.clusters import copy_within_subjects
from jaxsel.gee.options import create_likelihood
from jaxsel.results.base import RegressionResult
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.method_protocol import SummaryTable
from jaxsel.screening.trend import (
    describe_adjustment,
    deserialize_spline,
    encode_spline,
    name_spline_columns,
)
from jaxsel_kernels.likelihoods import AbstractLikelihood

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

CONDITIONAL_INFERENCE_NOTE = (
    "Errors and intervals are conditional on the selection, so they are too narrow."
)
_PROSE_NAMES = {
    "gaussian": "Gaussian",
    "poisson": "Poisson",
    "ar1": "AR(1)",
    "scad": "SCAD",
    "mcp": "MCP",
}
# Each array of ``Coefficients`` and its key in saved fits, which must never change.
_SAVED_KEYS = {
    "indices": "places",
    "estimate": "estimate",
    "covariance": "covariance",
    "selected": "selected",
}


class Coefficients(NamedTuple):
    """The terms that are not zero, by their indices in the schema, and the working correlation.

    The columns of a spline in time have the indices that follow the schema's last term.
    """

    indices: np.ndarray
    estimate: np.ndarray
    covariance: np.ndarray
    selected: np.ndarray
    correlation: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class PGEEFit(RegressionResult):
    """What ``fit_pgee`` returns."""

    kind: ClassVar[str] = "pgee"
    title: ClassVar[str] = "Penalized GEE"

    coefficients: Coefficients

    @property
    def strength(self) -> float:
        """The penalty of the fit, as it was given or chosen."""
        return self.settings["strength"]

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """Return the coefficients with sandwich errors, which are conditional on the selection.

        A marker that is left out has the estimate 0 and no error. Nor has a coefficient that is
        infinite or not identified an error. With a spline, time has the linear part of the trend.
        """
        return self.build_summary_table(level).to_frame()

    def build_summary_table(self, level: float | None = None) -> SummaryTable:
        """Return the columns of ``summary`` as arrays."""
        indices, values, covariance, selected, _ = self.coefficients
        terms = self._list_terms()
        estimate, errors = np.bincount(indices, values, len(terms)), np.full(len(terms), np.nan)
        errors[indices] = np.sqrt(np.diag(covariance))
        for key in ("infinite_terms", "collinear_terms"):
            errors[self.settings.get(key, [])] = np.nan
        half_width = self._compute_critical_value(level) * errors
        columns = {
            "estimate": estimate,
            "std_error": errors,
            "lower": estimate - half_width,
            "upper": estimate + half_width,
            "selected": np.bincount(indices, selected, len(terms)) > 0,
        }
        terms = self.schema.terms
        columns = {name: column[: len(terms)] for name, column in columns.items()}
        return SummaryTable(terms, columns, {"inference": CONDITIONAL_INFERENCE_NOTE})

    def ratios(self, level: float | None = None) -> pd.DataFrame:
        """Return the odds or rate ratios per unit of each covariate and selected marker."""
        if self._likelihood.is_linear:
            raise InputError("A Gaussian fit has no odds or rate ratios. Use summary().")
        summary = self.summary(level).loc[self.get_selected_summary().index[1:]]
        name = "odds_ratio" if self._likelihood.is_binary else "rate_ratio"
        with np.errstate(over="ignore"):
            ratios = summary[["estimate", "lower", "upper"]].apply(np.exp)
        return ratios.rename(columns={"estimate": name})

    def grid(self) -> pd.DataFrame:
        """Return each strength's cross-validated error, and the false selections expected there.

        The first strength admits no marker. The smallest error is optimistic.
        """
        if (tuning := self.settings.get("tuning")) is None:
            raise InputError("This fit has no grid, as its strength was given. Omit `strength`.")
        columns = {"error": tuning["errors"], "false_selections": tuning["false_selections"]}
        return pd.DataFrame(columns, pd.Index(tuning["strengths"], name="strength"))

    @property
    def working_correlation(self) -> float | pd.DataFrame:
        """The estimated α: for ``ar1``, at one step of time; for ``unstructured``, a matrix."""
        values, times = self.coefficients.correlation, self.settings.get("times")
        return (
            float(values)
            if times is None
            else pd.DataFrame(values + np.eye(len(values)), times, times)
        )

    def predict(self, data: Data, level: float | None = None) -> pd.DataFrame:
        """Return each row's population mean, with a confidence interval given the selection.

        It is a probability for a binary response, and a count at the row's own offset.
        """
        table, (indices, estimate, covariance, *_) = self.schema.read(data), self.coefficients
        features = self.schema.covariates + self.schema.markers
        columns, is_spline = np.ones((len(table), indices.size)), indices > len(features)
        is_feature = (indices > 0) & ~is_spline
        used_features = tuple(features[index - 1] for index in indices[is_feature])
        columns[:, is_feature] = self._encode_features(table, used_features, indices[is_feature])
        columns[:, is_spline] = encode_spline(self.schema, self.settings, table)
        errors = np.sqrt(np.maximum((columns @ covariance * columns).sum(axis=1), 0))
        margins = np.outer(errors, [0, -1, 1]) * self._compute_critical_value(level)
        predictor = columns @ estimate + self.schema.read_offset(table)
        with Backend.choose("cpu").activate_settings():
            means = np.array(self._likelihood.compute_mean(predictor[:, None] + margins))
        return pd.DataFrame(means, table.index, ["estimate", "lower", "upper"])

    def _encode_features(
        self, table: pd.DataFrame, features: tuple[Feature, ...], indices: np.ndarray
    ) -> np.ndarray:
        """Impute as in the fit: by the subject's own value if it has one, else by the mean."""
        values = self.schema.encode(table, features)
        is_subject_level = np.isin(indices, self.settings.get("subject_level_terms", []))
        if is_subject_level.any() and self.schema.subject in table and len(table):
            observed = self.schema.encode(table, features, complete=False)
            subjects, _ = pd.factorize(normalize_labels(table[self.schema.subject]))
            # A row without a label is a subject of its own.
            subjects = np.where(subjects < 0, len(table) + np.arange(len(table)), subjects)
            copied = copy_within_subjects(observed, subjects)
            values = np.where(is_subject_level & ~np.isnan(copied), copied, values)
        return values

    @property
    def _likelihood(self) -> AbstractLikelihood:
        return create_likelihood(self.settings["family"])

    def figures(self) -> dict[str, "Figure"]:
        from jaxsel.gee.plots import plot_path

        if "tuning" not in self.settings:
            return super().figures()
        return super().figures() | {"Cross-validation": plot_path(self.grid(), self.strength)}

    def plot(self, top: int = 40) -> "Figure":
        """Draw the ``top`` selected markers that are furthest from zero in SEs."""
        from jaxsel.results.plots import plot_estimates

        return plot_estimates(
            self.summary().query("selected"), top, "Coefficient, given the selection"
        )

    @property
    def converged(self) -> bool:
        settings = self.settings
        faults = "separated", "collinear_terms", "correlation_clipped"
        is_solved = settings["violation"] <= settings["tolerance"]
        return (
            is_solved and not self._count_unconverged_folds() and not any(map(settings.get, faults))
        )

    def _count_unconverged_folds(self) -> int:
        return self.settings.get("tuning", {}).get("unconverged_fold_count", 0)

    def describe_convergence(self) -> str:
        settings = self.settings
        text = (
            f"The largest violation of a KKT condition is {settings['violation']:.2g} "
            f"(limit {settings['tolerance']:g})."
        )
        if settings["separated"]:
            names = format_name_list(self._get_term_names("infinite_terms")) or "some terms"
            prior = " without the prior, on which their estimates rest" * ("prior_sd" in settings)
            text += (
                f" The predictors separate the responses, so the coefficients of {names} are "
                f"infinite{prior}. Remove those terms or merge their levels; for markers, "
                "penalty='lasso' with a strength above 0 gives finite ones."
            )
        elif settings["violation"] > settings["tolerance"]:
            text += " Use a larger strength, a simpler correlation or float64."
        if fold_count := self._count_unconverged_folds():
            text += (
                f" {fold_count} fold(s) of the cross-validation did not converge at the chosen "
                "strength. Use a simpler correlation, or give a strength."
            )
        if collinear := self._get_term_names("collinear_terms"):
            text += (
                f" The coefficients of {format_name_list(collinear)} are collinear and not "
                "identified. Remove one of those terms, or use penalty='elastic_net'."
            )
        if settings.get("correlation_clipped"):
            text += (
                " The working correlation is clipped to the bound that keeps it positive definite, "
                "so it is not an estimate. Use correlation='independence' or, if the response is "
                "constant within subject, one row per subject."
            )
        return text

    def notes(self) -> list[str]:
        selection, *other_notes = super().notes()
        notes, settings = [*self._describe_tuning(), CONDITIONAL_INFERENCE_NOTE], self.settings
        if self.schema.classes is not None:
            notes.append(
                f"The model is for the odds that {self.schema.response} = {self.schema.case!r}."
            )
        if "prior_sd" in settings:
            notes.append(
                "To keep the estimates finite under separation, every coefficient but the "
                f"intercept has a normal prior with an SD of {settings['prior_sd']:g} per SD of "
                "its term."
            )
        if "dispersion" in settings:
            notes.append(f"The working variance is μ + {settings['dispersion']:.3g} μ².")
        return [selection, *notes, *self._describe_correlation(), *other_notes]

    def _describe_tuning(self) -> list[str]:
        if (tuning := self.settings.get("tuning")) is None:
            return []
        if not self.selected:
            return ["No marker both stands out from noise and predicts held-out subjects better."]
        notes = [
            f"Cross-validation chose λ = {self.strength:.3g}, at which noise alone is expected to "
            f"select {tuning['chosen_false_selections']:.2g} marker(s)."
        ]
        if count := tuning["rescaled_count"]:
            notes.append(
                f"{count:,} marker(s) differ from the others in how much they vary within subject, "
                "and were rescaled to make their scores equally noisy. A given `strength` is not "
                "adjusted so."
            )
        return notes

    def _describe_correlation(self) -> list[str]:
        settings, notes = self.settings, []
        unidentified_count = settings.get("unidentified_correlation_count", 0)
        if unidentified_count:
            notes.append(
                f"{unidentified_count:,} working correlation(s) are not identified, and are set "
                "to 0: no subject has the two rows that would inform them."
            )
        elif settings["correlation"] in ("exchangeable", "ar1"):
            step = f" at a lag of {settings['time_step']:g}" if "time_step" in settings else ""
            bound = ", clipped to its bound" * settings.get("correlation_clipped", False)
            if step and self.coefficients.correlation == 0:
                bound = ", its lower bound for lags that are not whole numbers"
            notes.append(f"The working correlation is {self.working_correlation:.3f}{step}{bound}.")
        if settings["correlation_held"]:
            notes.append(
                "The working correlation did not converge, and was fixed at its last value."
            )
        return notes

    def _get_term_names(self, key: str) -> list[str]:
        """Name the terms whose indices a setting lists. Fits of earlier releases list none."""
        names = self._list_terms()
        return [names[index] for index in self.settings.get(key, ())]

    def _list_terms(self) -> list[str]:
        spline_count = deserialize_spline(self.settings).variances.size
        return self.schema.terms + name_spline_columns(self.schema, spline_count)

    def tables(self) -> dict[str, pd.DataFrame]:
        matrix, tables = self.working_correlation, {}
        if not self._likelihood.is_linear and len(ratios := self.ratios()):
            kind = "Odds" if self._likelihood.is_binary else "Rate"
            tables[f"{kind} ratios per unit, averaged over the population"] = ratios
        if not isinstance(matrix, float):
            tables["Working correlation"] = matrix.rename_axis("time")
        return tables

    def describe_method(self) -> str:
        settings, penalty = self.settings, self.settings["penalty"]
        name = penalty if isinstance(penalty, str) else penalty["name"]
        name, family, correlation = (
            _PROSE_NAMES.get(x, x.replace("_", " "))
            for x in (name, settings["family"], settings["correlation"])
        )
        offset, tuning = self.schema.offset, ""
        if offset is not None:
            offset = f"log({offset})" if self.schema.offset_takes_log else offset
        if "tuning" in settings:
            tuning = (
                f" λ was chosen by {settings['tuning']['folds']}-fold cross-validation over "
                f"subjects (seed {settings['tuning']['seed']})"
                + ", with a bound on the false selections that flipping the signs of the subjects' "
                "residuals predicts" * settings["cautious"] + "."
            )
        return (
            f"{self.schema.response} was modelled at {settings['n_rows']:,} visits of "
            f"{settings['n_subjects']:,} subjects by penalized generalized estimating equations, "
            f"with the {family} family"
            f"{f', the offset {offset}' if offset else ''} and {correlation} working "
            f"correlation{describe_adjustment(self.schema, settings)}. The "
            f"{'standardized ' * settings['standardize']}markers had the {name} "
            f"penalty at λ = {settings['strength']:.3g}, and were selected if their standardized "
            f"coefficient exceeded 0.001 in size.{tuning} Sandwich errors are conditional on the "
            "selection."
        )

    def _compute_critical_value(self, level: float | None) -> float:
        level = self.settings["level"] if level is None else level
        check_between("level", level, 0, 1)
        return ndtri((1 + level) / 2)

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        import xarray as xr

        arrays = {key: getattr(self.coefficients, field) for field, key in _SAVED_KEYS.items()}
        correlation = self.coefficients.correlation.tolist()
        variables = {name: (("term", "other")[: x.ndim], x) for name, x in arrays.items()}
        return {"coefficients": xr.Dataset(variables)}, {"working_correlation": correlation}

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        group = tree.children["coefficients"].dataset
        arrays = {field: group[key].values for field, key in _SAVED_KEYS.items()}
        arrays["correlation"] = np.array(metadata["working_correlation"])
        return {"coefficients": Coefficients(**arrays)}
