"""Simulating studies from a fit of ``fit_lmm``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.terms import Feature
from jaxsel.errors import InputError
from jaxsel.lmm.draws import compute_median_components, select_draws
from jaxsel.lmm.links import compute_mean
from jaxsel.lmm.result import LMMFit
from jaxsel.lmm.visits import TIME_INDEX
from jaxsel.power.marker_model import MarkerModel
from jaxsel.power.pilot import REPLICATES_PER_DATASET, AbstractPilot, draw_random_effects
from jaxsel.power.replicated_test import ReplicatedTest
from jaxsel.power.schedule import Rows, Schedule
from jaxsel.runtime.method_protocol import Dataset
from jaxsel.screening.method import Screen

DEFAULT_ALPHA = 0.05
OFFSET = "pilot offset"
# Relative to the variances, so that two visits at one time keep a process's covariance regular.
JITTER = 1e-9


class LMMPilot(AbstractPilot):
    """The response follows the pilot's model, at the posterior medians of its variances."""

    def __init__(
        self, fit: LMMFit, effects: Mapping[str, float], method: Any, alpha: float | None
    ) -> None:
        schema, visits = fit.schema, fit.visits
        if not schema.markers:
            raise InputError("The pilot has no markers. Fit it with those whose effects to detect.")
        super().__init__(schema.marker_names, effects)
        self.schema, self.has_time = schema, visits.has_time
        self.family = fit.settings.get("family", "gaussian")
        self.process, self.likelihood = fit.options.covariance.process, fit.options.likelihood
        self.components: Any = compute_median_components(fit.posterior, visits, self.process)
        self.dispersion = 0.0
        if "dispersion" in fit.posterior.others:
            self.dispersion = float(np.median(fit.posterior.get_other_draws("dispersion")))
        self.slope_indices, self.slope_design = visits.slope_indices, visits.slope_design
        self.process_times, self.offset = visits.process_times, visits.offset
        self.groups = {group.name: group.codes for group in visits.groups}
        variances = [] if self.components.terms is None else list(self.components.terms)
        self.group_variances = variances[len(variances) - len(self.groups) :]
        if visits.sets is not None:
            self.groups[str(schema.matched)] = visits.sets[visits.subjects]
            self.group_variances.append(self.components.sets)

        columns = visits.build_design_matrix(np.arange(visits.response.size))
        self.fixed, self.markers = np.hsplit(columns, [visits.n_fixed])
        self.marker_means = self.markers.mean(axis=0)
        draws = next(select_draws(fit.posterior, visits, 1))
        coefficients = draws.mean_coef
        self.baseline = self.fixed @ coefficients[: visits.n_fixed]
        self.baseline += self.marker_means @ coefficients[visits.n_fixed :]
        # The tests adjust for a trend, which matters only as it moves a binary or count mean.
        if self.family != "gaussian":
            trend = visits.evaluate_trend(visits.times)
            self.baseline += trend @ draws.mean_effects[: trend.shape[1]]
        # A single marker is resampled with its subjects, so it keeps its distribution.
        self.marker_model, keys = None, [self.markers[:, 0], *self.fixed.T]
        if self.truth.size > 1:
            self.marker_model = MarkerModel(self.markers, self.fixed, visits.subjects)
            del keys[0]
        self.schedule = Schedule(visits.subjects, visits.times, keys)
        self._choose_method(method, DEFAULT_ALPHA if alpha is None else alpha)
        scale = {"gaussian": "", "binomial": " on the log odds scale"}.get(
            self.family, " on the log scale"
        )
        self.model_text = f"coefficient{scale} in a mixed model for {schema.response}"

    def _choose_method(self, method: Any, alpha: float) -> None:
        """One marker's Wald test is the same with each replicate's response as an outcome."""
        self.is_replicated = self.truth.size == 1 and self.family == "gaussian" and not self.process
        if type(method) is Screen and not (self.slope_indices or self.groups):
            alpha, wald_test = method.options.alpha, Screen(method="lmm").options
            is_wald = (
                dataclasses.replace(method.options, alpha=DEFAULT_ALPHA, trend="spline")
                == wald_test
            )
            self.is_replicated &= is_wald
        elif method is not None:
            self.is_replicated = False
        if self.is_replicated:
            self.method = ReplicatedTest(moderate=False, df_method="satterthwaite", alpha=alpha)
            self.method_text = f"the model's t test, at the two-sided level {alpha:g}"
        else:
            self.method = method or Screen(family=self.family, alpha=alpha)
            self.method_text = f"a test of each marker, at a false discovery rate of {alpha:g}"

    def simulate(self, rng: np.random.Generator, rows: Rows) -> Dataset:
        schema, count = self.schema, REPLICATES_PER_DATASET if self.is_replicated else 1
        fixed = self._resample(rows, self.fixed, (Feature(()), *schema.covariates))
        markers = self._draw_markers(rng, rows, fixed)
        groups = {x: self.schedule.draw_levels(rows, codes) for x, codes in self.groups.items()}
        mean = (
            rows.interpolate(self.baseline) + (markers - self.marker_means) @ self.truth.to_numpy()
        )
        predictor = mean[:, None] + self._draw_subject_effects(rng, rows, count)
        for codes, variance in zip(groups.values(), self.group_variances, strict=True):
            predictor += rng.normal(0, variance**0.5, (codes.max() + 1, count))[codes]

        names = [feature.name for feature in schema.covariates]
        columns = {str(schema.subject): rows.subjects, **dict(zip(names, fixed.T[1:], strict=True))}
        columns |= {f"random {name}": codes for name, codes in groups.items()}
        roles: dict[str, Any] = {
            "subject": schema.subject,
            "covariates": names,
            "random_slopes": [names[index] for index in self.slope_indices],
            "random_groups": [f"random {name}" for name in groups],
        }
        if self.offset is not None:
            columns[OFFSET], roles["offset"] = rows.take(self.offset), OFFSET
            predictor += columns[OFFSET][:, None]
        responses = self._draw_responses(rng, predictor)
        if self.is_replicated:
            columns[self.truth.index[0]], roles["terms"] = markers[:, 0], self.truth.index.tolist()
            return self.create_replicated_dataset(columns, responses, roles)

        columns[schema.response], roles["response"] = responses[:, 0], schema.response
        if self.has_time:
            roles["time"] = names.pop(TIME_INDEX)
        table = pd.concat(
            [pd.DataFrame(columns), pd.DataFrame(markers, columns=self.truth.index)], axis=1
        )
        # A method forms these products itself, and then tests them beside their main effects.
        products = [
            feature.name
            for feature in schema.markers
            if len(feature.parts) > 1
            and all(x in table and not level for x, level in feature.parts)
        ]
        return Dataset(
            table.drop(columns=products), self.truth, {k: x for k, x in roles.items() if x}
        )

    def _has_time_factor(self, feature: Feature) -> bool:
        return self.schema.time is not None and (self.schema.time.column, None) in feature.parts

    def _resample(
        self, rows: Rows, values: np.ndarray, features: tuple[Feature, ...]
    ) -> np.ndarray:
        has_time = list(map(self._has_time_factor, features))
        return np.where(has_time, rows.interpolate(values), rows.take(values))

    def _draw_markers(self, rng: np.random.Generator, rows: Rows, fixed: np.ndarray) -> np.ndarray:
        features = self.schema.markers
        resampled = self._resample(rows, self.markers, features)
        if self.marker_model is None:
            return resampled
        markers = self.marker_model.draw(rng, fixed, rows.subjects)
        indices = {feature.parts: index for index, feature in enumerate(features)}
        for index in np.flatnonzero(list(map(self._has_time_factor, features))):
            parts = tuple(
                x for x in features[index].parts if not self._has_time_factor(Feature((x,)))
            )
            markers[:, index] = resampled[:, index]
            if (other := indices.get(parts)) is not None:
                centred = markers[:, other] - self.marker_means[other]
                markers[:, index] = centred * fixed[:, 1 + TIME_INDEX]
        return markers

    def _draw_subject_effects(self, rng: np.random.Generator, rows: Rows, count: int) -> np.ndarray:
        components, subjects = self.components, rows.subjects
        design = np.column_stack([np.ones(subjects.size), rows.interpolate(self.slope_design)])
        factor = (
            components.slope_factor
            if self.slope_indices
            else np.full((1, 1), components.intercept**0.5)
        )
        values = draw_random_effects(rng, subjects, design, np.tile(factor, (count, 1, 1)))
        if self.process is None:
            return values
        times, sizes = rows.interpolate(self.process_times), np.bincount(subjects)[subjects]
        for size in np.unique(sizes):
            series: Any = times[sizes == size].reshape(-1, size, 1)
            covariance = self.process.covariance(series, series.mT, components.parameters)
            jitter = JITTER * (np.max(covariance) or 1) * np.eye(size)
            factors = np.linalg.cholesky(components.process * (np.asarray(covariance) + jitter))
            paths = factors @ rng.standard_normal((len(series), size, count))
            values[sizes == size] += paths.reshape(-1, count)
        return values

    def _draw_responses(self, rng: np.random.Generator, predictor: np.ndarray) -> np.ndarray:
        if self.family == "gaussian":
            return rng.normal(predictor, self.components.noise**0.5)
        means = compute_mean(self.likelihood, predictor)
        if self.dispersion:
            means = rng.gamma(1 / self.dispersion, self.dispersion * means)
        return rng.binomial(1, means) if self.likelihood.is_binary else rng.poisson(means)
