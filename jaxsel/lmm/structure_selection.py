"""Choosing the covariance structure and the size of the spline from the data."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxsel.data.spline import build_spline_basis
from jaxsel.lmm.linearization import Linearization
from jaxsel.lmm.options import FIRST_VISIT, ModelOptions
from jaxsel.lmm.reml import Columns, CovarianceModel, REMLFit, fit_reml
from jaxsel.lmm.subsample import TREND_SIZES, Subsample, WhitenedRegression, remove_group_effects
from jaxsel.lmm.visits import TIME_INDEX, LongitudinalData
from jaxsel.options import resolve_process
from jaxsel.runtime.backend import limit_blas_threads

# The processes that start at an origin.
NONSTATIONARY_PROCESSES = ("brownian", "integrated_brownian")
# Each parameter costs the log of the number of subjects, as in the BIC, but at least this.
MIN_PENALTY = 3.0
# With a short range the exponential process resembles noise, so its likelihood has many modes and
# it wins by chance more often. It also samples slowest. So it costs this many more parameters.
EXPONENTIAL_EXTRA_PARAMETERS = 2
# The common origin is preferred unless the first visits lower the deviance by this.
ORIGIN_PENALTY = 2.0
# Entry is staggered if the SD of the first visits exceeds this fraction of the SD of time.
MIN_ENTRY_SPREAD = 0.05
# This limits both the spline's columns and the covariance's parameters.
MIN_ROWS_PER_PARAMETER = 4
MEAN_ROUNDS = 2
# How often a binary or count response is linearized anew in a fit.
LINEARIZATION_ROUNDS = 5
# Poisson counts are overdispersed if a dispersion lowers the deviance by this.
OVERDISPERSION_PENALTY = 4.0


class Structure(NamedTuple):
    """A candidate for a subject's covariance, beyond the random effects that the user named."""

    random_slope: bool = False
    process: str = "none"
    from_first_visit: bool = False


class Selection(NamedTuple):
    """The model with nothing left to choose, and the criterion of each fitted structure."""

    options: ModelOptions
    visits: LongitudinalData
    criteria: list[dict[str, Any]]


# The matrices are so small that threads would only wait for each other.
@limit_blas_threads()
def select_structure(visits: LongitudinalData, options: ModelOptions, time: str) -> Selection:
    """Add the spline to ``visits``, and resolve ``process="auto"``. ``time`` names a column."""
    basis = build_spline_basis(visits.times, TREND_SIZES[-1] * (options.trend == "spline"))
    trend_size, structure, criteria = TREND_SIZES[0], Structure(), list[dict[str, Any]]()
    has_choice = options.selects_covariance and visits.elapsed_times.any()
    if has_choice or options.is_overdispersed is None or basis.variances.size > trend_size:
        search = _Search(visits, options, basis.evaluate(visits.times))
        trend_size = search.fit_mean()
        by_structure = search.compare_structures() if has_choice else {}
        ranking = sorted(by_structure, key=by_structure.__getitem__)
        structure = ranking[0] if ranking else structure
        criteria = [
            x._asdict() | {"criterion": round(float(by_structure[x] - by_structure[structure]), 2)}
            for x in ranking
        ]
        if options.is_overdispersed is None:
            is_overdispersed = search.test_overdispersion(structure)
            options = dataclasses.replace(options, is_overdispersed=is_overdispersed)
    if basis.variances.size:
        visits = dataclasses.replace(visits, trend=basis.truncate(trend_size))
    if options.selects_covariance:
        options, visits = _apply_structure(structure, options, visits, time)
    return Selection(options, visits, criteria)


def _apply_structure(
    structure: Structure, options: ModelOptions, visits: LongitudinalData, time: str
) -> tuple[ModelOptions, LongitudinalData]:
    covariance = dataclasses.replace(options.covariance, process=resolve_process(structure.process))
    options = dataclasses.replace(options, covariance=covariance, selects_covariance=False)
    if structure.from_first_visit:
        options = dataclasses.replace(options, origin=FIRST_VISIT)
        visits = dataclasses.replace(visits, starts=visits.times[visits.first_rows])
    if structure.random_slope and TIME_INDEX not in visits.slope_indices:
        options = dataclasses.replace(options, random_slopes=(time, *options.random_slopes))
        visits = dataclasses.replace(visits, slope_indices=(TIME_INDEX, *visits.slope_indices))
    return options, visits


class _Search:
    """Fits structures to a subsample by restricted maximum likelihood, under one mean.

    A binary or count response is linearized under the working structure. All structures are then
    fitted to that one working response, so that their deviances are comparable.
    """

    def __init__(self, visits: LongitudinalData, options: ModelOptions, trend: np.ndarray) -> None:
        self.visits, self.options, self.sample = visits, options, Subsample.from_visits(visits)
        rows = self.sample.rows
        self.linearization: Linearization | None = None
        if options.is_gaussian:
            response = remove_group_effects(visits, trend[:, : TREND_SIZES[0]])[rows]
            self.response = (response - response.mean()) / (response.std() or 1)
        else:
            self.linearization = Linearization(options.likelihood, visits, rows)
            self.response = self.linearization.working_response
        self.trend = trend[rows, : max(0, rows.size // MIN_ROWS_PER_PARAMETER - visits.n_fixed)]
        self.basis: Columns = self.sample.build_basis(self.trend[:, : TREND_SIZES[0]])
        self.origins = [options.from_first_visit]
        entry_spread = visits.times[visits.first_rows].std() / (visits.times.std() or 1)
        if options.origin is None and entry_spread > MIN_ENTRY_SPREAD:
            self.origins = [False, True]
        # Each structure starts from the fit of this one, which can mimic all of them.
        self.working_structure = Structure(True, "brownian", self.origins[-1])
        if not (options.is_gaussian or visits.elapsed_times.any()):
            self.working_structure = Structure()
        self.working_parameters: np.ndarray | None = None

    def fit_mean(self) -> int:
        """Add the trend and the strong markers to ``basis``; return the number of spline columns.

        Either, if it were left out, would look like covariance.
        """
        sample, size = self.sample, TREND_SIZES[0]
        markers, shortlist = np.zeros(0, int), None
        for _ in range(MEAN_ROUNDS):
            fit = self._fit_linearized(self.working_structure)
            if not np.isfinite(fit.deviance):
                break
            self.working_parameters = fit.parameters
            regression = WhitenedRegression(sample, fit.factors, self.basis, self.response)
            new_size = regression.choose_trend_size(self.trend, size)
            if new_size > size or markers.size:
                basis = sample.build_basis(self.trend[:, :new_size])
                regression = WhitenedRegression(sample, fit.factors, basis, self.response)
            shortlist = regression.shortlist_markers() if shortlist is None else shortlist
            new_markers = regression.select_strong_markers(shortlist)
            if new_size == size and np.array_equal(new_markers, markers):
                break
            size, markers = new_size, new_markers
            self.basis = sample.build_basis(self.trend[:, :size], sample.get_markers(markers))
        return size

    def test_overdispersion(self, structure: Structure) -> bool:
        """Tell whether counts vary more than Poisson counts would under ``structure``."""
        deviance = self._fit_linearized(structure).deviance
        without = self._fit(self._build_model(structure)._replace(has_dispersion=False))
        return not without.deviance < deviance + OVERDISPERSION_PENALTY

    def compare_structures(self) -> dict[Structure, float]:
        """Return the penalized deviance of the simplest structure and of each that could win."""
        penalty = max(MIN_PENALTY, np.log(len(self.sample.mask)))
        # Quasi-likelihood understates a binary response's evidence for any covariance.
        penalty = MIN_PENALTY if self.options.likelihood.is_binary else penalty
        has_slope = TIME_INDEX in self.visits.slope_indices
        simplest = Structure(has_slope, "none", self.origins[0])
        candidates = itertools.product(
            [True] if has_slope else [True, False],
            ["none", *NONSTATIONARY_PROCESSES, "exponential"],
            self.origins,
        )
        degrees = self.sample.rows.size - self.basis.shape[-1]
        deviances, criteria = dict[Structure, float](), dict[Structure, float]()
        for structure in dict.fromkeys([simplest, *map(Structure._make, candidates)]):
            has_origin = structure.random_slope or structure.process in NONSTATIONARY_PROCESSES
            is_other_origin = structure.from_first_visit != self.origins[0]
            if is_other_origin and not has_origin:
                continue
            model = self._build_model(structure)
            cost = penalty * model.parameter_count + ORIGIN_PENALTY * is_other_origin
            cost += penalty * EXPONENTIAL_EXTRA_PARAMETERS * (structure.process == "exponential")
            # No structure fits better than it does with a slope added.
            bound = deviances.get(structure._replace(random_slope=True), -np.inf)
            can_win = bound + cost < min(criteria.values(), default=np.inf)
            has_enough_rows = degrees >= MIN_ROWS_PER_PARAMETER * model.parameter_count
            if criteria and not (can_win and has_enough_rows and model.is_identified()):
                continue
            deviance = self._fit(model).deviance
            if np.isfinite(deviance):
                deviances[structure], criteria[structure] = deviance, deviance + cost
        return criteria or {simplest: 0.0}

    def _build_model(self, structure: Structure) -> CovarianceModel:
        visits, sample = self.visits, self.sample
        has_intercept = self.options.covariance.random_intercept
        times = (visits.elapsed_times if structure.from_first_visit else visits.times)[sample.rows]
        others = [index for index in visits.slope_indices if index != TIME_INDEX]
        slopes = np.column_stack(
            [visits.covariates[sample.rows][:, others], *[times] * structure.random_slope]
        )
        slopes -= has_intercept * slopes.mean(axis=0)
        slopes /= np.sqrt(np.mean(slopes**2, axis=0)) + 1e-300
        design = np.column_stack([np.ones((times.size, int(has_intercept))), slopes])
        # A range of 1 is then the mean gap between the sampled visits.
        padded_times = sample.pad(times)
        gaps = np.diff(padded_times)[sample.mask[:, 1:]]
        unit = gaps.mean() if gaps.any() else 1.0
        process = resolve_process(structure.process)
        model = CovarianceModel(sample.mask, sample.pad(design), process, padded_times / unit)
        if self.linearization is None:
            return model
        variances = np.where(sample.mask, sample.pad(self.linearization.noise_variances), 1)
        has_dispersion = self.options.likelihood.is_count
        return model._replace(noise_variances=variances, has_dispersion=has_dispersion)

    def _fit_linearized(self, structure: Structure) -> REMLFit:
        """Fit ``structure``, by penalized quasi-likelihood unless the response is Gaussian."""
        fit = self._fit(model := self._build_model(structure))
        for _ in range(LINEARIZATION_ROUNDS):
            if self.linearization is None or not np.isfinite(fit.deviance):
                break
            variances = self.linearization.noise_variances
            if model.has_dispersion:
                variances += np.exp(fit.parameters[model.log_count - 1])
            regression = WhitenedRegression(self.sample, fit.factors, self.basis, self.response)
            residual = variances * regression.compute_weighted_residual()
            self.linearization.update_predictor(self.response - residual)
            self.response = self.linearization.working_response
            model, response = self._build_model(structure), self.sample.pad(self.response)
            fit = fit_reml(model, self.basis, response, fit.parameters)
        return fit

    def _fit(self, model: CovarianceModel) -> REMLFit:
        start = np.zeros(model.parameter_count)
        if (working := self.working_parameters) is not None:
            size = model.design.shape[-1]
            working_model = self._build_model(self.working_structure)
            working_size = working_model.design.shape[-1]
            # From a ratio near zero, a variance would take many steps to grow.
            start[:size] = np.maximum(working[:size], -2)
            if model.process is not None and working_model.process is not None:
                start[size] = max(working[working_size], -1)
            # The slope on time is the last effect, so a model without it has L's first rows.
            start[model.log_count :] = working[working_model.log_count :][
                : start.size - model.log_count
            ]
        return fit_reml(model, self.basis, self.sample.pad(self.response), start)
