"""Simulated markers of a two-arm longitudinal study."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.options import LIMITS, DetectionLimits
from jaxsel.errors import InputError, check_between, check_flag, check_integer
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset

ROLES = {"terms": "arm * time", "subject": "id"}
# The SD of the logarithms of the markers' residual SDs, and of their subject SDs about those.
LOG_SD_SPREAD = 0.35


@dataclass(frozen=True)
class ExpressionSimulator(AbstractSimulator):
    """Markers that follow ``arm * time``, with visits evenly spaced from time 0 to 1.

    In the first ``n_effects`` markers, the treated arm's slope differs by ``effect``, with
    alternating signs. A typical marker has a residual SD of 1, and subjects whose intercepts and
    slopes have SDs of ``subject_sd`` and ``slope_sd``; each SD varies between markers. The fraction
    ``missing`` of the values is missing at random, and the lowest fraction ``censored`` of each
    marker is missing too. With ``has_limits``, the table states those detection limits.
    """

    n_subjects: int = 40
    n_visits: int = 4
    n_markers: int = 1000
    n_effects: int = 50
    effect: float = 2.0
    subject_sd: float = 1.0
    slope_sd: float = 0.0
    missing: float = 0.0
    censored: float = 0.0
    has_limits: bool = False

    def __post_init__(self) -> None:
        check_integer("n_subjects", self.n_subjects, 4)
        check_integer("n_visits", self.n_visits, 2)
        check_integer("n_effects", self.n_effects, 0)
        check_integer("n_markers", self.n_markers, max(1, self.n_effects))
        check_between("effect", self.effect, -np.inf)
        check_flag("has_limits", self.has_limits)
        for name, high in {
            "subject_sd": np.inf,
            "slope_sd": np.inf,
            "missing": 1,
            "censored": 1,
        }.items():
            if getattr(self, name) != 0:
                check_between(name, getattr(self, name), 0, high)
        if self.has_limits and (self.missing or not self.censored):
            raise InputError("has_limits=True needs `censored`, and no other `missing` values.")

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return int(self.n_subjects) * int(self.n_visits), self.n_markers + 3

    @cached_property
    def true_effects(self) -> pd.Series:
        """Each marker's coefficient of ``arm[treated]:time``."""
        effects = np.zeros(self.n_markers)
        effects[: self.n_effects] = np.resize([self.effect, -self.effect], self.n_effects)
        return pd.Series(effects, [f"marker{index + 1}" for index in range(self.n_markers)])

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the table of one key."""
        self.check_size()
        rng, truth = np.random.default_rng(key), self.true_effects.copy(deep=True)
        times, is_treated = np.linspace(0, 1, self.n_visits), np.arange(self.n_subjects) % 2
        scales, *ratios = rng.lognormal(0, LOG_SD_SPREAD, (3, self.n_markers, 1, 1))
        intercepts, slopes = ratios * rng.standard_normal((2, self.n_markers, self.n_subjects, 1))
        values = rng.standard_normal((self.n_markers, self.n_subjects, self.n_visits))
        values += self.subject_sd * intercepts + self.slope_sd * slopes * times
        values *= scales
        values = values.reshape(self.n_markers, -1)
        values += rng.normal(10, 2, (self.n_markers, 1))
        effects = np.outer(truth[: self.n_effects], np.outer(is_treated, times))
        values[: self.n_effects] += effects
        attrs = {}
        if self.censored:
            limits = np.quantile(values, self.censored, axis=1)
            values[values < limits[:, None]] = np.nan
            attrs[LIMITS] = DetectionLimits(zip(truth.index, limits.tolist(), strict=True))
        if self.missing:
            values[rng.random(values.shape) < self.missing] = np.nan
        table = pd.DataFrame(values.T, columns=truth.index, copy=False)
        subjects = np.repeat(np.arange(self.n_subjects), self.n_visits)
        columns = {
            "id": subjects + 1,
            "arm": np.array(["control", "treated"])[is_treated[subjects]],
            "time": np.tile(times, self.n_subjects),
        }
        for index, (name, column) in enumerate(columns.items()):
            table.insert(index, name, column)
        table.attrs = attrs if self.has_limits else {}
        return Dataset(table, truth, ROLES)


def simulate_expression(*, seed: int = 0, **parameters: Any) -> pd.DataFrame:
    """Simulate a table with the columns ``id``, ``arm``, ``time``, ``marker1``, ``marker2``, ...

    Keywords are the fields of ``ExpressionSimulator``, such as ``n_markers`` and ``censored``.
    """
    check_integer("seed", seed, 0)
    return ExpressionSimulator(**parameters).dataset(derive_key(seed, "data")).table
