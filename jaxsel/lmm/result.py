"""The fitted longitudinal model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxsel.data.columns import TimeAxis, normalize_labels
from jaxsel.data.reading import Data
from jaxsel.errors import InputError, check_between, check_choice
from jaxsel.lmm.credible_sets import compute_inclusion_draws
from jaxsel.lmm.description import (
    define_variances,
    describe_model,
    describe_preprocessing,
    describe_structure,
)
from jaxsel.lmm.draws import LMMPosterior, get_evenly_spaced_indices, select_draws
from jaxsel.lmm.identification import find_estimation_problems
from jaxsel.lmm.likelihood import DRAW_COUNT as DENSITY_DRAW_COUNT, compute_log_densities
from jaxsel.lmm.options import ModelOptions, find_model_part
from jaxsel.lmm.prediction import (
    DRAW_COUNT,
    Forecaster,
    NormalMixture,
    has_rate,
    predict,
    select_rate_target,
)
from jaxsel.lmm.prediction_inputs import PredictionPoints, TermEncoder
from jaxsel.lmm.serialization import deserialize_visits, serialize_visits
from jaxsel.lmm.variogram import MarginalResiduals
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.bayesian import BayesianResult
from jaxsel.results.credible_sets import CredibleSetResult
from jaxsel.results.posterior import SAMPLING_REMEDY
from jaxsel.results.saved_keys import deserialize_design
from jaxsel.results.set_selection import InclusionDraws
from jaxsel.results.storage import convert_to_arviz, table_from_group, table_to_group
from jaxsel.runtime.backend import Backend
from jaxsel_kernels.lmm.prediction import Measurement
from jaxsel_kernels.priors.spikes import SpikeAndSlab
from jaxsel_kernels.processes import AbstractProcess

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

TREND_POINTS = 100


@dataclass(frozen=True, repr=False, eq=False)
class LMMFit(BayesianResult, CredibleSetResult):
    """What ``fit_lmm`` returns. It keeps the rows it used, which prediction conditions on.

    If markers were screened first, ``screening`` has every term's test.
    """

    kind: ClassVar[str] = "lmm"
    title: ClassVar[str] = "Bayesian shrinkage mixed model"
    forecaster_type: ClassVar[type[Forecaster]] = Forecaster

    posterior: LMMPosterior
    visits: LongitudinalData
    screening: pd.DataFrame | None = None

    @property
    def n_rows(self) -> int:
        """Number of visits used."""
        return self.visits.response.size

    @property
    def n_subjects(self) -> int:
        """Number of subjects used."""
        return len(self.visits.subject_labels)

    @cached_property
    def options(self) -> ModelOptions:
        """The model, with its prior and its process as objects."""
        return ModelOptions.from_settings(self.settings).for_schema(self.schema)

    def variance_components(self, level: float | None = None) -> pd.DataFrame:
        """Summarize ω² (``omega2``), σ² (``sigma2``), τ² (``tau2``) and the process's range.

        Random slopes, groups, matched sets and the spline add rows such as ``omega2_slope[age]``.
        ``variance_definitions`` gives each row's meaning.
        """
        return self._summarize_other_quantities(level).iloc[: self._variance_parameter_count]

    def variance_definitions(self) -> pd.Series:
        """Return the meaning of each of the ``variance_components``, in words."""
        names = self.posterior.others[: self._variance_parameter_count]
        definitions = define_variances(names, self.schema, self.settings, self.visits)
        return pd.Series(definitions, pd.Index(names, name="term"), name="meaning")

    def covariance_selection(self) -> pd.DataFrame:
        """Return the structures that ``process="auto"`` fitted, the chosen one first.

        ``criterion`` is the penalized restricted deviance, less that of the first.
        """
        columns = ["random_slope", "process", "from_first_visit", "criterion"]
        table = pd.DataFrame(self.settings.get("covariance_selection", []), columns=columns)
        return table.set_index(pd.RangeIndex(1, len(table) + 1, name="rank"))

    def hyperparameters(self, level: float | None = None) -> pd.DataFrame:
        """Summarize the prior's λ or global scale."""
        return self._summarize_other_quantities(level).iloc[self._variance_parameter_count :]

    def inclusion(self) -> pd.Series:
        """Return each marker's posterior probability of being in the spike-and-slab model."""
        if self.settings["prior"] != SpikeAndSlab.name:
            raise InputError("Only prior='spike_and_slab' has inclusion probabilities. Fit that.")
        return self._inclusion.copy()

    @property
    def has_credible_sets(self) -> bool:
        return super().has_credible_sets and self.options.prior.is_sparse

    def _compute_inclusion_draws(self) -> InclusionDraws:
        return compute_inclusion_draws(self.posterior, self.visits, self.options)

    def imputations(self) -> pd.DataFrame:
        """Return the convergence of each imputation's own chains."""
        checks = self.settings.get("checks") or [
            self.posterior.get_run_details() | {"converged": self.posterior.converged}
        ]
        return pd.DataFrame(checks, pd.RangeIndex(1, len(checks) + 1, name="imputation"))

    def predict(
        self, data: Data, level: float | None = None, *, history: Data | None = None
    ) -> pd.DataFrame:
        """Predict a new measurement at each row: ``estimate``, ``lower`` and ``upper``.

        The prediction is conditional on the subject's visits in the fit, and on those in
        ``history``. Any other subject, or every row if there is no subject column, is a new person.
        """
        points = self._terms.read(data)
        mixture = self._forecast(Measurement(), points, self._read_history(history))
        return self._tabulate_measurements(mixture, points, self._resolve_level(level))

    def rates(
        self,
        data: Data | None = None,
        *,
        threshold: float | None = None,
        window: float | None = None,
        level: float | None = None,
        history: Data | None = None,
    ) -> pd.DataFrame:
        """Return the rate of change at each row, or at each subject's last visit and its ``time``.

        ``probability`` is the probability that it is below ``threshold``. With a ``window`` it is
        the mean rate over the following interval of that length. If ``process="auto"`` chose a
        process without a rate, that is by default the median gap between visits, which
        ``attrs["window"]`` holds. Predictors other than time are held constant.
        """
        self._check_time()
        target, history_points = (
            select_rate_target(self.settings, self.visits, window),
            self._read_history(history),
        )
        points = (
            self._terms.get_last_visits(self.visits, history_points)
            if data is None
            else self._terms.read(data, needs_offset=False)
        )
        table = self._forecast(target, points, history_points).to_table(
            self._resolve_level(level), points.index, threshold
        )
        table.attrs["window"] = getattr(target, "window", None)
        return table.assign(time=self._time.on_axis(points.times)) if data is None else table

    def variogram(self, bins: int = 30) -> pd.DataFrame:
        """Return the residuals' ``empirical`` and ``fitted`` semivariance, by lag."""
        self._check_time()
        return self._residuals.compute_variogram(bins)

    def variance_by_time(self, bins: int = 30) -> pd.DataFrame:
        """Return the residuals' ``empirical`` and ``fitted`` variance. Dates are decimal years."""
        table = self._residuals.compute_variance_by_time(bins)
        return table.assign(time=self._time.on_axis(table["time"]))

    def residuals_by_time(self, bins: int = 30) -> pd.DataFrame:
        """Return the residuals' ``mean`` and its ``std_error``, to check the trend."""
        table = self._residuals.compute_mean_by_time(bins)
        return table.assign(time=self._time.on_axis(table["time"]))

    def trend(self, level: float | None = None) -> pd.DataFrame:
        """Return the fitted mean at 100 times, with all terms but time's at their means."""
        self._check_time()
        check_between("level", level := self._resolve_level(level), 0, 1)
        times = np.linspace(self.visits.times.min(), self.visits.times.max(), TREND_POINTS)
        columns, curves = self.visits.evaluate_trend(times), []
        for subset in select_draws(self.posterior, self.visits, DRAW_COUNT):
            mean = subset.visits.compute_fitted_values(subset.coef).mean(axis=0)
            line = mean + np.outer(times - self.visits.times.mean(), subset.coef[1])
            curves.append(line + columns @ subset.effects[: columns.shape[1]])
        draws = np.hstack(curves)
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
        table = {"estimate": draws.mean(axis=1), "lower": lower, "upper": upper}
        return pd.DataFrame({"time": self._time.on_axis(times)} | table)

    def log_likelihood(self, *, integrate: bool = True) -> "xr.DataArray":
        """Return each subject's log density given the others, for up to 1,000 of the draws.

        With ``integrate``, the coefficients are integrated out as far as is practical.
        """
        import xarray as xr

        values = self.compute_log_densities(Backend.choose(), integrate=integrate)
        draws = get_evenly_spaced_indices(self.posterior.draws.shape[-1], values.shape[1])
        coords = {"chain": range(len(values)), "draw": draws, "subject": self.visits.subject_labels}
        return xr.DataArray(values, coords, list(coords), name="response")

    def compute_log_densities(
        self,
        backend: Backend,
        refit: tuple[LMMPosterior, LongitudinalData, np.ndarray] | None = None,
        *,
        integrate: bool = True,
        draw_count: int = DENSITY_DRAW_COUNT,
    ) -> np.ndarray:
        """Return ``(chains, draws, subjects)``, for this fit or a refit with its training mask."""
        posterior, visits, training_mask = refit or (self.posterior, self.visits, None)
        return compute_log_densities(
            posterior,
            visits,
            self.options,
            backend,
            integrate=integrate,
            training_mask=training_mask,
            draw_count=draw_count,
        )

    def to_arviz(self, *, log_likelihood: bool = False) -> Any:
        """Return the draws and data for ArviZ, with the ``log_likelihood`` that its LOO needs."""
        tree = self.to_tree()
        if log_likelihood:
            tree["log_likelihood"] = type(tree)(self.log_likelihood().to_dataset())
        return convert_to_arviz(tree)

    def plot_trend(self, bins: int = 30) -> "Figure":
        """Draw the fitted mean and the mean residual, by time."""
        from jaxsel.lmm.plots import plot_trend

        residuals = self.residuals_by_time(bins)
        return plot_trend(self.trend(), residuals, self._time.column, self._predictor_label)

    def plot_variogram(self, bins: int = 30) -> "Figure":
        """Draw the variogram and the variance by time, with the fitted curves."""
        from jaxsel.lmm.plots import plot_variogram

        return plot_variogram(self.variogram(bins), self.variance_by_time(bins), self._time.column)

    def plot_trajectory(
        self,
        subject: Any,
        *,
        ahead: float | None = None,
        threshold: float | None = None,
        window: float | None = None,
    ) -> "Figure":
        """Plot a subject's visits, predictions, rate of change and P(rate < ``threshold``).

        It extends ``ahead`` past the last visit, by default a fifth of the study's length.
        """
        from jaxsel.lmm.plots import plot_trajectory

        self._check_time()
        visits, name = self.visits, normalize_labels(pd.Series([subject])).iloc[0]
        check_choice("subject", name, visits.subject_labels)
        if ahead is not None and ahead != 0:
            check_between("ahead", ahead, 0)
        rows = np.flatnonzero(visits.subjects == visits.subject_labels.index(name))
        visit_times, ahead = (
            visits.times[rows],
            np.ptp(visits.times) / 5 if ahead is None else ahead,
        )
        times = np.linspace(visit_times[0], visit_times[-1] + ahead, 128)
        latest = rows[np.searchsorted(visit_times, times, side="right") - 1]
        points = self._terms.extend_to_times(
            visits, latest, times, pd.Index(self._time.on_axis(times))
        )
        mixture, rates = self._forecast(Measurement(), points), None
        values = self._tabulate_measurements(mixture, points, self.level)
        is_automatic = "covariance_selection" in self.settings
        if has_rate(self.settings) or is_automatic or (threshold, window) != (None, None):
            mixture = self._forecast(select_rate_target(self.settings, self.visits, window), points)
            rates = mixture.to_table(self.level, points.index, threshold)
        index = pd.Index(self._time.on_axis(visit_times), name=self._time.column)
        observed = pd.Series(self._get_observed_values(rows), index, name=self.schema.response)
        return plot_trajectory(observed, values, rates, threshold, f"{self.schema.subject} {name}")

    def tables(self) -> dict[str, pd.DataFrame]:
        variances = self.variance_components()
        variances.insert(0, "meaning", self.variance_definitions())
        tables = {"Variance components": variances} if len(variances) else {}
        if self.settings.get("covariance_selection"):
            columns = {"criterion": "penalized deviance above the best"}
            structures = self.covariance_selection().rename(columns=columns)
            tables["Covariance structures compared"] = structures
        if self.settings["hyperparameters"]:
            tables["Shrinkage"] = self.hyperparameters()
        if self.visits.additional_imputations:
            tables["Imputations"] = self.imputations()
        if self.screening is not None:
            tables["The screen's best"] = self.screening.query("fitted").nsmallest(200, "p_value")
        return tables

    def figures(self) -> dict[str, "Figure"]:
        figures = super().figures()
        chains = {"Chains": figures.pop("Chains")}
        return figures | self._get_check_figures() | chains

    def _get_check_figures(self) -> dict[str, "Figure"]:
        if self.schema.time is None:
            return {}
        return {
            "Trend and mean residual": self.plot_trend(),
            "Covariance of the residuals": self.plot_variogram(),
        }

    def plot_trace(self, terms: Sequence[str] | None = None) -> "Figure":
        if terms is None and not self.posterior.others:
            terms = self.get_strongest_markers(4) or self.schema.terms[:4]
        return super().plot_trace(terms)

    def plot(self, terms: Sequence[str] | None = None, *, top: int = 40) -> "Figure":
        if terms is None and not self.schema.markers:
            terms = self.schema.terms[1:] or self.schema.terms
        return super().plot(terms, top=top)

    def notes(self) -> list[str]:
        selection, *rest = super().notes()
        structure = describe_structure(self.schema, self.settings, self.visits)
        return [selection, structure, *self._describe_preprocessing(), *rest]

    def describe_selection(self) -> str:
        return super().describe_selection() if self.schema.markers else "The model has no markers."

    @property
    def converged(self) -> bool:
        return self.posterior.converged and not self._estimation_problems

    def describe_convergence(self) -> str:
        diagnostics = self.posterior.describe_convergence()
        if self.visits.additional_imputations:
            checks = self.imputations()
            min_ess = checks.filter(like="min_ess").min(axis=None)
            diagnostics = (
                f"{checks['converged'].sum()} of {len(checks)} imputations converged, each judged "
                f"on its own chains: the largest R-hat is {checks['max_r_hat'].max():.3f} and the "
                "smallest effective sample size "
                f"{min_ess:,.0f}."
            )
        remedy = "" if self.posterior.converged else SAMPLING_REMEDY
        return " ".join([*self._estimation_problems, diagnostics]) + remedy

    @cached_property
    def _estimation_problems(self) -> list[str]:
        return find_estimation_problems(
            self.posterior, self.visits, self.options, self.schema.marker_names
        )

    def describe_method(self) -> str:
        model = describe_model(self.schema, self.settings, self.visits, self.level)
        return " ".join([model, *self._describe_set_method(), *self._describe_preprocessing()])

    def _describe_preprocessing(self) -> list[str]:
        terms = 0 if self.screening is None else len(self.screening)
        has_products = "centres" in self.settings and "rank_by" not in self.settings
        return describe_preprocessing(self.settings, terms // (1 + has_products))

    def _summarize(self, level: float) -> pd.DataFrame:
        summary = super()._summarize(level)
        if self.settings["prior"] == SpikeAndSlab.name:
            summary["inclusion"] = self._inclusion
        return summary

    @cached_property
    def _inclusion(self) -> pd.Series:
        total, count = 0.0, 0
        for draw_subset in select_draws(self.posterior, self.visits, self.posterior.draws[0].size):
            visits, others = draw_subset.visits, draw_subset.others
            marker_sds = (
                visits.markers.compute_standard_deviations(visits.subjects)[:, None]
                ** self.settings["standardize"]
            )
            scaled_coef = (
                draw_subset.coef[visits.n_fixed :]
                * marker_sds
                / np.sqrt(draw_subset.noise_variances)
            )
            log_odds = SpikeAndSlab.compute_log_odds(
                scaled_coef, others["included_share"], others["slab_scale"]
            )
            total, count = total + expit(log_odds).mean(axis=1), count + 1
        return pd.Series(
            total / count, pd.Index(self.schema.marker_names, name="term"), name="inclusion"
        )

    @cached_property
    def _terms(self) -> TermEncoder:
        return TermEncoder(self.schema, self.settings)

    @cached_property
    def _residuals(self) -> MarginalResiduals:
        return MarginalResiduals(
            self.posterior, self.visits, find_model_part(AbstractProcess, self.settings, "process")
        )

    @property
    def _time(self) -> TimeAxis:
        return self._check_time()

    def _check_time(self) -> TimeAxis:
        if self.schema.time is None:
            raise InputError("This fit has no time column. Give `time` to fit_lmm.")
        return self.schema.time

    def _resolve_level(self, level: float | None) -> float:
        return self.level if level is None else level

    def _read_history(self, history: Data | None) -> PredictionPoints | None:
        return None if history is None else self._terms.read(history, observed=True)

    def _forecast(
        self, target: Measurement, points: PredictionPoints, history: PredictionPoints | None = None
    ) -> NormalMixture:
        arguments = self._terms, self.visits, self.posterior, target, points, history
        return predict(self.forecaster_type, *arguments)

    def _tabulate_measurements(
        self, mixture: NormalMixture, points: PredictionPoints, level: float
    ) -> pd.DataFrame:
        return mixture.add_offset(points.offset).to_table(level, points.index)

    def _get_observed_values(self, rows: np.ndarray) -> np.ndarray:
        return self.visits.response[rows]

    @property
    def _predictor_label(self) -> str:
        return self.schema.response

    @property
    def _variance_parameter_count(self) -> int:
        return len(self.posterior.others) - len(self.settings["hyperparameters"])

    def _summarize_other_quantities(self, level: float | None) -> pd.DataFrame:
        # The last coefficient gives the table its columns, in a model without other quantities.
        rows = slice(len(self.posterior.terms) - 1, None)
        table = self.posterior.summarize_quantities(rows, self._resolve_level(level)).iloc[1:]
        return table.drop(columns=["selected", "borderline"])

    def _serialize_fields(self) -> tuple[dict[str, "xr.Dataset"], dict[str, Any]]:
        groups, metadata = super()._serialize_fields()
        groups |= serialize_visits(self.visits)
        if self.screening is not None:
            groups["screening"] = table_to_group(self.screening)
        return groups, metadata

    @classmethod
    def _deserialize_fields(cls, tree: "xr.DataTree", metadata: dict[str, Any]) -> dict[str, Any]:
        groups = {name: group.dataset for name, group in tree.children.items()}
        screening = table_from_group(groups["screening"]) if "screening" in groups else None
        return {
            "posterior": LMMPosterior.from_groups(tree),
            "level": metadata["level"],
            "visits": deserialize_visits(groups, deserialize_design(metadata)[0]),
            "screening": screening,
        }
