"""Simulated repeated measures like the Beijing study's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from jaxsel.data.design import Design
from jaxsel.data.response import FAMILIES
from jaxsel.errors import InputError, check_between, check_choice, check_integer
from jaxsel.gee.clusters import read_repeated
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Dataset, apply_autoregression
from jaxsel.screening.method import AbstractDesignSimulator
from jaxsel_kernels.likelihoods import Gaussian

ROLES = {"response": "y", "subject": "id", "time": "visit"}
# The quantile functions of counts are slow or inexact at larger means.
MAX_MEAN_COUNT = 1e9


@dataclass(frozen=True)
class RepeatedSimulator(AbstractDesignSimulator):
    """The simulation of Zheng et al., section 3.5, with their scenario I as the default.

    Markers are standard normal and drawn anew at each visit; markers i and j correlate by
    ``rho ** |i - j|``. ``n_effects`` of them, evenly spaced, take the ``effects`` in turn. The
    errors have variance 1 and an AR(1) correlation ``error_rho`` over a subject's visits.

    In another ``family`` the response is its quantile at the error's normal probability. So the
    ``intercept`` and ``effects`` are population-averaged log odds or rates, which GEE estimates. A
    negative binomial count has the variance ``mean + dispersion * mean**2``.
    """

    n_subjects: int = 120
    n_visits: int = 2
    n_markers: int = 200
    n_effects: int = 10
    effects: Sequence[float] = (0.1, -0.2, 0.3, -0.4, 0.5, -0.6, 0.7, -0.8, 0.9, -1.0)
    rho: float = 0.5
    error_rho: float = 0.5
    family: str = "gaussian"
    intercept: float = 0.0
    dispersion: float = 0.5

    def __post_init__(self) -> None:
        check_integer("n_subjects", self.n_subjects, 3)
        check_integer("n_visits", self.n_visits, 1)
        check_integer("n_effects", self.n_effects, 0)
        check_integer("n_markers", self.n_markers, max(1, self.n_effects))
        if np.ndim(self.effects) != 1 or not len(self.effects):
            raise InputError(f"effects must be a list of numbers, not {self.effects!r}.")
        for effect in self.effects:
            check_between("Each of effects", effect, -np.inf)
        check_between("rho", self.rho, -1, 1)
        check_between("error_rho", self.error_rho, -1, 1)
        check_choice("family", self.family, FAMILIES)
        check_between("intercept", self.intercept, -np.inf)
        check_between("dispersion", self.dispersion, 0)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return int(self.n_subjects) * int(self.n_visits), self.n_markers + len(ROLES)

    @cached_property
    def true_effects(self) -> pd.Series:
        """The coefficient of each marker, by name."""
        effects = np.zeros(self.n_markers)
        indices = np.arange(self.n_effects) * self.n_markers // max(self.n_effects, 1)
        effects[indices] = np.resize(self.effects, self.n_effects)
        return pd.Series(effects, [f"marker{index + 1}" for index in range(self.n_markers)])

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the table of one key."""
        self.check_size()
        (markers, response), truth = self._simulate_values(key), self.true_effects.copy(deep=True)
        subjects, visits = np.indices((self.n_subjects, self.n_visits)).reshape(2, -1) + 1
        columns = pd.DataFrame({"id": subjects, "visit": visits, "y": response})
        table = pd.concat(
            [columns, pd.DataFrame(markers.T, columns=truth.index, copy=False)], axis=1
        )
        return Dataset(table, truth, ROLES)

    def simulate_design(self, key: np.ndarray, trend: str) -> Design | None:
        """Put the values of ``key`` in the frame of one table, since all have the same visits."""
        if self.family != Gaussian.name:
            # Reading the table checks the response against the method's family.
            return None
        if (frame := self._frames.get(trend)) is None:
            dataset = self.dataset(derive_key(0, "frame"))
            design = read_repeated(dataset.table, Gaussian.name, trend, **dataset.columns)
            schema = replace(design.schema, marker_means={})
            frame = self._frames[trend] = replace(design, schema=schema, markers=np.zeros(0))
        markers, response = self._simulate_values(key)
        return replace(
            frame, response=response[frame.rows], markers=markers.take(frame.rows, axis=1).T
        )

    @cached_property
    def _frames(self) -> dict[str, Design]:
        return {}

    def _simulate_values(self, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the markers ``(markers, rows)`` and the response, in the table's row order."""
        rng, row_count = np.random.default_rng(key), self.table_shape[0]
        markers = apply_autoregression(rng.standard_normal((self.n_markers, row_count)), self.rho)
        errors = apply_autoregression(
            rng.standard_normal((self.n_visits, self.n_subjects)), self.error_rho
        )
        predictor = self.intercept + self.true_effects.to_numpy() @ markers
        return markers, self._compute_response(predictor, errors.T.ravel())

    def _compute_response(self, predictor: np.ndarray, errors: np.ndarray) -> np.ndarray:
        if self.family == Gaussian.name:
            return predictor + errors
        if self.family == "binomial":
            return (errors > -ndtri(expit(predictor))).astype(int)
        from scipy import stats

        if predictor.max() > np.log(MAX_MEAN_COUNT):
            raise InputError(
                f"The intercept and effects give a mean count above {MAX_MEAN_COUNT:g}. They are "
                "logarithms of a rate and of rate ratios; use smaller ones."
            )
        mean, probabilities = np.exp(predictor), ndtr(errors)
        if self.family == "poisson":
            return stats.poisson.ppf(probabilities, mean).astype(int)
        size = 1 / self.dispersion
        return stats.nbinom.ppf(probabilities, size, size / (size + mean)).astype(int)


def simulate_repeated(*, seed: int = 0, **parameters: Any) -> pd.DataFrame:
    """Simulate a table with the columns ``id``, ``visit``, ``y``, ``marker1``, ``marker2``, ...

    Keywords are the fields of ``RepeatedSimulator``, such as ``n_markers`` and ``n_effects``.
    """
    check_integer("seed", seed, 0)
    return RepeatedSimulator(**parameters).dataset(derive_key(seed, "data")).table
