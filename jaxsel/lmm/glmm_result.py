"""The fitted mixed model for a binary or count response."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel.data.reading import Data
from jaxsel.errors import InputError, check_integer, format_name_list
from jaxsel.lmm.credible_sets import compute_inclusion_draws
from jaxsel.lmm.draws import LMMPosterior, select_draws
from jaxsel.lmm.glmm_prediction import GLMMForecaster, tabulate_means
from jaxsel.lmm.likelihood import DRAW_COUNT
from jaxsel.lmm.links import (
    average_over_normal,
    compute_information,
    compute_marginal_mean,
    get_ratio_name,
)
from jaxsel.lmm.prediction import Forecaster, NormalMixture
from jaxsel.lmm.prediction_inputs import PredictionPoints
from jaxsel.lmm.result import LMMFit
from jaxsel.lmm.separation import flag_separating_terms
from jaxsel.lmm.variogram import MarginalResiduals, summarize_by_bin
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.set_selection import InclusionDraws
from jaxsel.runtime.backend import Backend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PRIOR_COLUMN = "rests_on_prior"


@dataclass(frozen=True, repr=False, eq=False)
class GLMMFit(LMMFit):
    """What ``fit_lmm`` returns for a binary or count response.

    Coefficients, variances, ``trend`` and ``rates`` are on the scale of the log odds or log rate.
    """

    kind: ClassVar[str] = "glmm"
    title: ClassVar[str] = "Bayesian shrinkage generalized linear mixed model"
    forecaster_type: ClassVar[type[Forecaster]] = GLMMForecaster

    def ratios(self, level: float | None = None) -> pd.DataFrame:
        """Return the odds or rate ratio for one unit of each term, within a subject."""
        summary = self.summary(level).iloc[1:]
        with np.errstate(over="ignore"):
            table = summary[["estimate", "lower", "upper"]].apply(np.exp)
        table = table.rename(columns={"estimate": f"{self._ratio_name}_ratio"})
        return table.join(summary[["selected", PRIOR_COLUMN]])

    def predict(
        self, data: Data, level: float | None = None, *, history: Data | None = None
    ) -> pd.DataFrame:
        """Return each row's probability or expected count, with a credible interval for it.

        It is conditional on the subject's responses in the fit and in ``history``. For any other
        subject, the estimate is the population's mean, and the interval spans its subjects.
        """
        return super().predict(data, level, history=history)

    def calibration(self, bins: int = 10) -> pd.DataFrame:
        """Return the ``observed`` mean response in equal groups by its ``predicted`` mean.

        The predictions are for the fit's rows as if their subjects were new.
        """
        check_integer("bins", bins, 1)
        response = self.visits.response
        predicted = response - self._residuals.values
        edges = np.quantile(predicted.astype(np.float32), np.arange(1, bins) / bins)
        labels = np.digitize(predicted.astype(np.float32), np.unique(edges), right=True)
        table = summarize_by_bin(labels, predicted, response, self.visits.subjects)
        return table.rename(columns={"at": "predicted", "mean": "observed"})

    def plot_calibration(self, bins: int = 10) -> "Figure":
        """Draw the observed against the predicted means."""
        from jaxsel.lmm.plots import plot_calibration

        return plot_calibration(self.calibration(bins), self.options.likelihood.is_binary)

    def variogram(self, bins: int = 30) -> pd.DataFrame:
        raise InputError(
            "A variogram needs a Gaussian response, whose variance does not depend on its mean. "
            "Use calibration(), residuals_by_time() or compare()."
        )

    def variance_by_time(self, bins: int = 30) -> pd.DataFrame:
        return self.variogram(bins)

    def compute_log_densities(
        self,
        backend: Backend,
        refit: tuple[LMMPosterior, LongitudinalData, np.ndarray] | None = None,
        *,
        integrate: bool = True,
        draw_count: int = DRAW_COUNT,
    ) -> np.ndarray:
        posterior, visits, training_mask = refit or (self.posterior, self.visits, None)
        values = [
            GLMMForecaster(self._terms, subset, None).compute_log_densities(training_mask)
            for subset in select_draws(posterior, visits, draw_count)
        ]
        return np.concatenate(values).reshape(posterior.draws.shape[1], -1, self.n_subjects)

    def get_selected_summary(self) -> pd.DataFrame:
        summary = super().get_selected_summary()
        return summary if summary[PRIOR_COLUMN].any() else summary.drop(columns=PRIOR_COLUMN)

    def get_leading_tables(self) -> dict[str, pd.DataFrame]:
        shown = self.get_selected_summary()
        ratios = self.ratios().loc[shown.index[1:]].filter(regex="_ratio$|lower|upper")
        title = f"{self._ratio_name.capitalize()} ratios"
        return super().get_leading_tables() | ({title: ratios} if len(ratios) else {})

    def notes(self) -> list[str]:
        selection, *rest = super().notes()
        return [selection, *filter(None, [self.describe_separation()]), *rest]

    def describe_separation(self, *, only_shown: bool = False) -> str | None:
        """Name the terms that rest on the prior, or only the covariates and selected markers."""
        summary = super().get_selected_summary() if only_shown else self.summary()
        terms = summary.iloc[1:].query(PRIOR_COLUMN).index
        if terms.empty:
            return None
        pattern = "the two classes" if self.options.likelihood.is_binary else "counts of zero"
        return (
            f"Separation: {format_name_list(terms)} separate(s) {pattern} in some or all rows, so "
            f"the data bound the {self._ratio_name} ratio on one side only. The estimate and the "
            "other limit rest on the prior."
        )

    def _get_check_figures(self) -> dict[str, "Figure"]:
        figures = {"Calibration": self.plot_calibration()}
        if self.schema.time is not None:
            figures["Trend and mean residual"] = self.plot_trend()
        return figures

    def _summarize(self, level: float) -> pd.DataFrame:
        return super()._summarize(level).assign(**{PRIOR_COLUMN: self._separating_terms})

    @cached_property
    def _separating_terms(self) -> np.ndarray:
        is_selected = LMMFit._summarize(self, self.level)["selected"].to_numpy()
        selected = np.flatnonzero(is_selected[self.visits.n_fixed :])
        likelihood, residuals = self.options.likelihood, self._residuals.values
        return flag_separating_terms(likelihood, self.visits, selected, residuals)

    def _compute_inclusion_draws(self) -> InclusionDraws:
        """Standard errors are those of a Gaussian response with the same mean information."""
        posterior, residuals = self.posterior, self._residuals
        has_dispersion = "dispersion" in posterior.others
        dispersion = np.median(posterior.get_other_draws("dispersion")) if has_dispersion else 0
        compute = partial(
            compute_information, self.options.likelihood, dispersion=float(dispersion)
        )
        information = average_over_normal(compute, residuals.fitted, residuals.compute_effect_sds())
        return compute_inclusion_draws(posterior, self.visits, self.options, 1 / information.mean())

    @cached_property
    def _residuals(self) -> MarginalResiduals:
        residuals = MarginalResiduals(self.posterior, self.visits, self.options.covariance.process)
        sds = residuals.compute_effect_sds()
        means = compute_marginal_mean(self.options.likelihood, residuals.fitted, sds)
        residuals.values = self.visits.response - means
        return residuals

    def _tabulate_measurements(
        self, mixture: NormalMixture, points: PredictionPoints, level: float
    ) -> pd.DataFrame:
        mixture = mixture.add_offset(points.offset)
        if self.settings.get("averaged_rows"):
            mixture = _average_by_subject(mixture, points.names)
        return tabulate_means(self.options.likelihood, mixture, level, points.index)

    def _get_observed_values(self, rows: np.ndarray) -> np.ndarray:
        """Return counts for each unit of exposure."""
        offset = self.options.likelihood.is_count * self.visits.get_offset()[rows]
        return self.visits.response[rows] / np.exp(offset)

    @property
    def _predictor_label(self) -> str:
        return f"log {self._ratio_name}"

    @property
    def _ratio_name(self) -> str:
        return get_ratio_name(self.options.likelihood)


def _average_by_subject(mixture: NormalMixture, names: np.ndarray) -> NormalMixture:
    """Give each row the mean predictor of its subject's rows. A row without a name stays."""
    codes = pd.factorize(names)[0]
    codes = np.where(codes < 0, names.size + np.arange(names.size), codes)
    estimate: Any
    estimate, means = (
        pd.DataFrame(x).groupby(codes).transform("mean").to_numpy()
        for x in (mixture.estimate, mixture.means)
    )
    return mixture._replace(estimate=estimate[:, 0], means=means)
