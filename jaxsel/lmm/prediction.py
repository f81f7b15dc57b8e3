"""Posterior predictive distributions of measurements and of rates of change."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from jaxsel.errors import InputError, check_between
from jaxsel.lmm.draws import DrawSubset, LMMPosterior, select_draws
from jaxsel.lmm.group_prediction import GroupEffects, NewLevelEvidence, fill_missing_levels
from jaxsel.lmm.options import find_model_part
from jaxsel.lmm.prediction_inputs import (
    PredictionPoints,
    TermEncoder,
    check_started,
    fill_gaps_by_subject,
)
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction
from jaxsel_kernels.lmm.prediction import (
    ConditionalMoments,
    MeanRate,
    Measurement,
    Rate,
    condition_on_history,
)
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.processes import AbstractMarkovProcess, AbstractProcess, AbstractSmoothProcess

# Each draw gives an exact normal predictive, so a few hundred fix the mixture well.
DRAW_COUNT = 400
ROWS_PER_BLOCK = 2048

_condition_on_history = CompiledFunction(condition_on_history)


class NormalMixture(NamedTuple):
    """For each point, an equally weighted mixture of normals, and its mean.

    ``is_new_subject`` flags measurements whose subject has no visit in the fit or the history.
    """

    estimate: np.ndarray
    means: np.ndarray
    sds: np.ndarray
    is_new_subject: np.ndarray | None = None

    def add_offset(self, offset: Any) -> "NormalMixture":
        """Shift each point's distribution."""
        means = self.means + np.reshape(offset, (-1, 1))
        return self._replace(estimate=self.estimate + offset, means=means)

    def to_table(
        self, level: float, index: pd.Index, threshold: float | None = None
    ) -> pd.DataFrame:
        """Return means, equal-tailed intervals, and the probability of being below a threshold."""
        check_between("level", level, 0, 1)
        columns = {
            "estimate": self.estimate,
            "lower": self._compute_quantile((1 - level) / 2),
            "upper": self._compute_quantile((1 + level) / 2),
        }
        if threshold is not None:
            check_between("threshold", threshold, -np.inf)
            columns["probability"] = ndtr((threshold - self.means) / self.sds).mean(axis=1)
        if self.is_new_subject is not None:
            columns["new_subject"] = self.is_new_subject
        return pd.DataFrame(columns, index)

    def map_blocks(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return one value per point, from the ``means`` and ``sds`` of blocks that fit a cache."""
        blocks = (slice(start, start + 128) for start in range(0, len(self.means), 128))
        return np.concatenate(
            map_on_all_cores(lambda x: function(self.means[x], self.sds[x]), blocks)
        )

    def _compute_quantile(self, probability: float) -> np.ndarray:
        return self.map_blocks(partial(_compute_quantile, probability=probability))


def map_on_all_cores(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return the results of ``function``, which threads compute under the CPU's settings."""
    with Backend.choose("cpu").start_threads() as parallel_map:
        return list(parallel_map(function, items))


def _compute_quantile(means: np.ndarray, sds: np.ndarray, probability: float) -> np.ndarray:
    """Find each row's quantile by safeguarded Newton steps."""
    component_quantiles = means + ndtri(probability) * sds
    low, high, quantile = (
        component_quantiles.min(axis=1),
        component_quantiles.max(axis=1),
        component_quantiles.mean(axis=1),
    )
    for _ in range(60):
        z = (quantile[:, None] - means) / sds
        excess = ndtr(z).mean(axis=1) - probability
        if not (np.abs(excess) >= 1e-7).any():
            break
        low, high = np.where(excess < 0, quantile, low), np.where(excess > 0, quantile, high)
        density = (np.exp(-(z**2) / 2) / sds).mean(axis=1) / np.sqrt(2 * np.pi)
        newton = quantile - excess / np.maximum(density, 1e-150)
        quantile = np.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    return quantile


def select_rate_target(
    settings: dict[str, Any], visits: LongitudinalData, window: float | None
) -> Measurement:
    """Return the rate at an instant, or over a window.

    If jaxsel chose a process that has no rate, the default window is the median gap between visits.
    """
    if window is not None:
        check_between("window", window, 0)
        return MeanRate(float(window))
    if not has_rate(settings) and "covariance_selection" in settings:
        gaps = np.diff(visits.times)[np.diff(visits.subjects) == 0]
        return MeanRate(float(np.median(gaps[gaps > 0])))
    if not has_rate(settings):
        raise InputError(
            f"The {settings['process']} process has no rate at an instant. Give a `window`, for "
            "the mean rate over that much time."
        )
    return Rate()


def has_rate(settings: dict[str, Any]) -> bool:
    """Tell whether a fit's process has a rate of change at an instant."""
    return isinstance(
        find_model_part(AbstractProcess, settings, "process"), AbstractSmoothProcess | None
    )


def predict(
    forecaster_type: "type[Forecaster]",
    terms: TermEncoder,
    visits: LongitudinalData,
    posterior: LMMPosterior,
    target: Measurement,
    points: PredictionPoints,
    history: PredictionPoints | None = None,
) -> NormalMixture:
    """Return the target's distribution at the points, given the visits and any ``history``."""
    known = set(visits.subject_labels)
    if history is not None:
        history = history.match_subjects(known)
        known.update(filter(None, history.names))
    points = points.match_subjects(known)
    is_new = ~pd.Index(points.names).isin(known) if type(target) is Measurement else None
    markers = visits.markers
    by_subject = visits.n_fixed + markers.order[: markers.levels.shape[1]]
    tables = [points] if history is None else [points, history]
    fill_gaps_by_subject(tables, by_subject)
    fill_missing_levels(terms, visits, tables)
    draws = select_draws(posterior, visits, forecaster_type.draw_count)
    with np.errstate(invalid="ignore", divide="ignore"):
        parts = [
            forecaster_type(terms, draw_subset, history).forecast(target, points)
            for draw_subset in draws
        ]
    estimates, means, sds, _ = zip(*parts, strict=True)
    return NormalMixture(np.mean(estimates, axis=0), np.hstack(means), np.hstack(sds), is_new)


class Forecaster:
    """Predicts from one imputation's draws."""

    draw_count: ClassVar[int] = DRAW_COUNT

    def __init__(
        self, terms: TermEncoder, draw_subset: DrawSubset, history: PredictionPoints | None
    ) -> None:
        self.terms, self.visits = terms, (visits := draw_subset.visits)
        self.process = find_model_part(AbstractProcess, terms.settings, "process")
        self.backend = Backend.choose("cpu")
        self.components = draw_subset.get_variance_components(self.process)
        # The last column is the mean of all draws. Predictions are linear in the coefficients, so
        # it removes most of the Monte Carlo error that thinning would add to the estimate.
        self.coef = np.column_stack([draw_subset.coef, draw_subset.mean_coef])
        effects = np.column_stack([draw_subset.effects, draw_subset.mean_effects])
        trend_size = len(effects) - sum(group.level_count for group in visits.groups)
        self.trend_effects = effects[:trend_size]
        self.group_effects = GroupEffects(
            keys=pd.Index([key for keys in terms.level_keys for key in keys], object),
            values=effects[trend_size:],
            variances=draw_subset.stack_quantities(visits.term_variance_names[trend_size > 0 :]).T,
        )
        self.labels, self.history = pd.Index(visits.subject_labels), history
        fitted = visits.compute_fitted_values(self.coef) + visits.compute_effect_values(effects)
        names, self.times = self.labels.to_numpy()[visits.subjects], visits.times
        self.responses, self.fitted = visits.response, fitted + visits.get_offset()[:, None]
        self.slope_covariates = visits.covariates[:, list(visits.slope_indices)]
        if history is not None:
            assert history.response is not None
            is_new = self._flag_new_rows(history, names) & pd.notna(history.names)
            fitted = self._compute_mean(Measurement(), history)[0] + history.offset[:, None]
            slope_covariates = self._get_slope_covariates(Measurement(), history)
            names = np.append(names, history.names[is_new])
            self.times = np.append(self.times, history.times[is_new])
            self.responses = np.append(self.responses, history.response[is_new])
            self.fitted = np.vstack([self.fitted, fitted[is_new]])
            self.slope_covariates = np.vstack([self.slope_covariates, slope_covariates[is_new]])
        self.past = pd.Series(names).groupby(names).indices
        if history is not None:
            self._estimate_new_levels(history.levels[is_new], names[visits.response.size :])

    def forecast(self, target: Measurement, points: PredictionPoints) -> NormalMixture:
        """Return the target's distribution at the points."""
        fixed, variances = self._compute_mean(target, points)
        means, estimate, sets = fixed[:, :-1], fixed[:, -1], self._find_sets(points)
        starts = self._get_process_starts(points)
        if self.terms.refuses_early_times:
            check_started(self.terms.schema, points.times, starts, points.index)
        slope_covariates = self._get_slope_covariates(target, points)
        design = self._build_effect_design(slope_covariates, starts, target.level)

        def add_subject_effects(group: tuple[tuple, np.ndarray]) -> None:
            (name, set_label), rows = group
            set_mean, set_variance = self._compute_set_effect(name, set_label, sets)
            for first in range(0, rows.size, ROWS_PER_BLOCK):
                block = rows[first : first + ROWS_PER_BLOCK]
                times = points.times[block] - starts[block]
                moments = self._condition_on_subject(
                    name, set_mean, set_variance, target, times, design[block]
                )
                means[block] += moments.shifts[: block.size] + target.level * set_mean
                estimate[block] += moments.average[: block.size] + target.level * set_mean.mean()
                variances[block] += moments.variances[: block.size]

        map_on_all_cores(add_subject_effects, self._group_rows(points, sets).items())
        means += (estimate - means.mean(axis=1))[:, None]
        # Without a process or a random slope, a draw fixes a rate exactly.
        min_sd = 1e-6 * means.std(axis=1, keepdims=True) + 1e-300
        return NormalMixture(estimate, means, np.maximum(np.sqrt(variances), min_sd))

    def _flag_new_rows(self, history: PredictionPoints, names: np.ndarray) -> np.ndarray:
        """Flag the history's rows that do not repeat the fit's, whose subjects are ``names``."""
        assert history.response is not None
        keys = pd.MultiIndex.from_arrays([history.names, history.times, history.response])
        return ~keys.isin(pd.MultiIndex.from_arrays([names, self.times, self.responses]))

    def _compute_mean(
        self, target: Measurement, points: PredictionPoints
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the part that is not a subject's own by draw, and the variance of its unknowns."""
        means, variances = self._compute_fixed_part(target, points)
        if self.trend_effects.size:
            trend = target.apply_to_spline(self.visits.evaluate_trend, points.times)
            means += trend @ self.trend_effects
        if target.level and self.visits.groups:
            group_means, group_variances = self.group_effects.compute_moments(points.levels)
            means, variances = means + group_means, variances + group_variances
        return means, variances

    def _estimate_new_levels(self, levels: np.ndarray, names: np.ndarray) -> None:
        """Learn the effects of the levels that only the history, the last of the rows, has."""
        rows, groups = np.nonzero(self.group_effects.find_levels(levels) < 0)
        if not rows.size:
            return
        keys, first, codes = np.unique(levels[rows, groups], return_index=True, return_inverse=True)
        owners, rows, evidence = names[rows], rows + self.visits.response.size, []
        zero, effect_count = (
            np.zeros_like(self.components.noise),
            1 + len(self.visits.slope_indices),
        )
        for name, cells in pd.Series(owners).groupby(owners).indices.items():
            own_levels, columns = np.unique(codes[cells], return_inverse=True)
            indicators = np.zeros(
                (self.past[name].size, round_up_to_size_class(own_levels.size, 1))
            )
            indicators[np.searchsorted(self.past[name], rows[cells]), columns] = 1
            moments = self._condition_on_subject(
                name, zero, self.components.sets, indicators=indicators
            )
            own = slice(effect_count, effect_count + own_levels.size)
            evidence.append(
                NewLevelEvidence(own_levels, moments.grams[:, own, own], moments.scores[:, own])
            )
        self.group_effects = self.group_effects.draw_new_levels(keys, groups[first], evidence)
        np.add.at(self.fitted, rows, self.group_effects.values[-keys.size :][codes])

    def _get_slope_covariates(self, target: Measurement, points: PredictionPoints) -> np.ndarray:
        terms = 1 + np.array(self.visits.slope_indices, int)
        scale = target.apply_to_powers(points.times[:, None], self.terms.powers[terms])
        # A product's factor is unknown only at a fitted visit whose time is zero.
        return np.nan_to_num(points.factors[:, terms]) * scale

    def _build_effect_design(self, covariates: np.ndarray, starts: Any, level: float) -> np.ndarray:
        """Return the weights of a subject's random intercept and slopes."""
        offsets = level * np.reshape(starts, (-1, 1)) * self.visits.time_slope_mask
        return np.column_stack([np.full(len(covariates), level), covariates - offsets])

    def _compute_fixed_part(
        self, target: Measurement, points: PredictionPoints
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean by draw, and the variance that missing predictors add."""
        fixed, powers = np.zeros((points.times.size, self.coef.shape[1])), self.terms.powers
        variances = fixed[:, :-1].copy()
        for start in range(0, len(fixed), 256):
            block = slice(start, start + 256)
            times = points.times[block, None]
            scale = target.apply_to_powers(times, np.arange(powers.max() + 1))[:, powers]
            factors = points.factors[block]
            if (is_missing := np.isnan(factors)).any():
                subject_values, cohort_means, cohort_sds = self._default_factors
                factors = np.where(
                    is_missing,
                    subject_values[self.labels.get_indexer(points.names[block])],
                    factors,
                )
                is_missing = np.isnan(factors)
                factors = np.where(is_missing, cohort_means, factors)
                variances[block] = self._compute_missing_variance(is_missing * scale * cohort_sds)
            fixed[block] = (factors * scale) @ self.coef
        return fixed, variances

    def _compute_missing_variance(self, standard_deviations: np.ndarray) -> np.ndarray:
        """Return, by draw, the variance that terms with these SDs add."""
        coef, count = self.coef[:, :-1], len(self.terms.settings.get("centres", ()))
        # A marker and its product with time are unknown together.
        marker_terms, product_terms = (
            slice(len(coef) - 2 * count, len(coef) - count),
            slice(len(coef) - count, None),
        )
        cross_terms = (
            standard_deviations[:, marker_terms]
            * standard_deviations[:, product_terms]
            @ (coef[marker_terms] * coef[product_terms])
        )
        return np.maximum(standard_deviations**2 @ coef**2 + 2 * cross_terms, 0)

    @cached_property
    def _default_factors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return substitutes for missing factors: subjects' values, and cohort means and SDs.

        Markers that vary by visit have no subject value. The last row is for new subjects.
        """
        visits, markers = self.visits, self.visits.markers
        subject_values = self.terms.recover_factors(visits, visits.last_rows)
        cohort_means, cohort_sds = (
            np.nanmean(subject_values, axis=0),
            np.nanstd(subject_values, axis=0),
        )
        subject_values[:, visits.n_fixed + markers.order[markers.levels.shape[1] :]] = np.nan
        return (
            np.pad(subject_values, [(0, 1), (0, 0)], constant_values=np.nan),
            cohort_means,
            cohort_sds,
        )

    def _group_rows(self, points: PredictionPoints, sets: pd.Series) -> dict[tuple, np.ndarray]:
        """Return the rows of each subject and set. Subjects without a past are exchangeable."""
        labels, groups = sets.to_dict(), dict[tuple, list[int]]()
        for row, name in enumerate(points.names):
            label = labels.get(name, None if points.sets is None else points.sets[row])
            groups.setdefault((name if name in self.past else None, label), []).append(row)
        return {key: np.array(rows) for key, rows in groups.items()}

    def _get_process_starts(self, points: PredictionPoints) -> np.ndarray:
        """Return each row's origin. A new subject's first visit is their earliest row."""
        if not self.terms.settings["from_first_visit"]:
            return np.zeros(points.times.size)
        starts = points.times.copy()
        for name, rows in pd.Series(points.names).groupby(points.names).indices.items():
            starts[rows] = (
                self.times[self.past[name]] if name in self.past else starts[rows]
            ).min()
        return starts

    def _find_sets(self, points: PredictionPoints | None) -> pd.Series:
        """Return the matched set of every subject that has one, by name."""
        if self.visits.sets is None:
            return pd.Series()
        sets = [pd.Series(self.terms.settings["set_labels"], dtype=object)]
        sets += [
            pd.Series(x.sets, x.names) for x in (self.history, points) if x and x.sets is not None
        ]
        return pd.concat(sets).dropna().groupby(level=0).first()

    def _compute_set_effect(self, name: Any, label: Any, sets: pd.Series) -> tuple[Any, Any]:
        """Return the mean and variance, by draw, of a set's effect given its other members."""
        precision = total = np.zeros_like(self.components.noise)
        for member in () if label is None else sets.index[sets == label]:
            if member != name and member in self.past:
                moments = self._condition_on_member(member)
                precision, total = precision + moments.grams[:, 0, 0], total + moments.scores[:, 0]
        variance = self.components.sets / (1 + self.components.sets * precision)
        return variance * total, variance

    def _condition_on_member(self, name: Any) -> ConditionalMoments:
        """Return a subject's evidence on the effect of their set."""
        zero = np.zeros_like(self.components.noise)
        return self._condition_on_subject(name, zero, zero)

    def _condition_on_subject(
        self,
        name: Any,
        set_mean: np.ndarray,
        set_variance: Any,
        target: Measurement | None = None,
        new_times: np.ndarray | None = None,
        new_design: np.ndarray | None = None,
        indicators: np.ndarray | None = None,
    ) -> ConditionalMoments:
        """Condition on the subject's past. ``new_times`` count from the origin.

        Without a ``target`` only the Gram matrix and the scores are of use. They cover the columns
        of the intercept and slopes, then any ``indicators``.
        """
        past, *arrays = self._get_subject_arrays(name, new_times, new_design, indicators)
        residuals = self.responses[past, None] - self.fitted[past]
        arrays.insert(3, residuals - np.append(set_mean, set_mean.mean()))
        components = self.components._replace(intercept=self.components.intercept + set_variance)
        return jax.device_get(
            _condition_on_history(
                self.backend,
                self.process,
                target or Measurement(),
                components,
                *map(pad_to_size_class, arrays),
            )
        )

    def _get_subject_arrays(
        self,
        name: Any,
        new_times: np.ndarray | None,
        new_design: np.ndarray | None,
        indicators: np.ndarray | None,
    ) -> tuple[np.ndarray, ...]:
        """Return the rows of a subject's past, their mask, times and design, and the new ones'."""
        past = self.past.get(name, np.zeros(0, int))
        times = self.times[past]
        start = times.min() if self.terms.settings["from_first_visit"] and past.size else 0.0
        design = self._build_effect_design(self.slope_covariates[past], start, 1.0)
        if new_times is None or new_design is None:
            new_times, new_design = times[:0], design[:0]
        # Before its origin, a process that has one is zero.
        earliest = -np.inf if isinstance(self.process, AbstractMarkovProcess) else 0
        return (
            past,
            np.ones(past.size, bool),
            np.maximum(times - start, earliest),
            design if indicators is None else np.hstack([design, indicators]),
            np.maximum(new_times, earliest),
            new_design,
        )


def pad_to_size_class(values: np.ndarray, min_length: int = 16) -> np.ndarray:
    """Pad the first axis to one of a few lengths, each of which compiles once."""
    length = round_up_to_size_class(max(len(values), min_length), 1)
    return np.pad(values, [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1))
