"""Simulated cohorts whose markers form correlated blocks."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from jaxsel.errors import InputError, check_between, check_choice, check_integer
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset

ROLES = {"response": "y", "subject": "id", "time": "time"}


@dataclass(frozen=True)
class BlockSimulator(AbstractSimulator):
    """A balanced cohort with a random intercept of variance ``omega2`` and noise of ``tau2``.

    Markers have unit variance, and correlate by ``rho`` within blocks of ``block_size``. In each
    data set ``n_effects`` random markers, which may share a block, have the effect ±``effect``.
    """

    n_subjects: int = 80
    n_visits: int = 4
    n_markers: int = 60
    marker_level: str = "visit"
    block_size: int = 5
    rho: float = 0.9
    n_effects: int = 3
    effect: float = 0.5
    omega2: float = 1.0
    tau2: float = 1.0

    needs_noise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_integer("n_subjects", self.n_subjects, 2)
        check_integer("n_visits", self.n_visits, 2)
        check_integer("n_markers", self.n_markers, 1)
        check_integer("block_size", self.block_size, 1)
        check_integer("n_effects", self.n_effects, 0)
        if self.n_effects > self.n_markers:
            raise InputError(
                f"n_effects={self.n_effects} exceeds n_markers={self.n_markers}. Lower n_effects."
            )
        check_choice("marker_level", self.marker_level, ("visit", "subject"))
        check_between("effect", self.effect, 0)
        if self.tau2 != 0 or self.needs_noise:
            check_between("tau2", self.tau2, 0)
        for name, upper_bound in (("rho", 1), ("omega2", np.inf)):
            if getattr(self, name) != 0:
                check_between(name, getattr(self, name), 0, upper_bound)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n_subjects * self.n_visits, self.n_markers + len(ROLES)

    def draw_markers(
        self, rng: np.random.Generator, subjects: np.ndarray
    ) -> tuple[pd.DataFrame, pd.Series]:
        """Return markers for rows with the subject indices ``subjects``, and their effects."""
        units = subjects if self.marker_level == "subject" else np.arange(subjects.size)
        blocks, unit_count = np.arange(self.n_markers) // self.block_size, units.max() + 1
        values = self.rho**0.5 * rng.standard_normal((unit_count, blocks[-1] + 1))[:, blocks]
        values += (1 - self.rho) ** 0.5 * rng.standard_normal(values.shape)
        truth = pd.Series(0.0, [f"marker{index + 1}" for index in range(self.n_markers)])
        indices = rng.choice(self.n_markers, self.n_effects, replace=False)
        truth.iloc[indices] = self.effect * rng.choice([-1, 1], self.n_effects)
        return pd.DataFrame(values[units], columns=truth.index), truth

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the cohort of one key, as a table with one row per visit."""
        self.check_size()
        rng = np.random.default_rng(key)
        subjects, times = np.divmod(np.arange(self.table_shape[0]), self.n_visits)
        table, truth = self.draw_markers(rng, subjects)
        response = table.to_numpy() @ truth.to_numpy()
        response += self.omega2**0.5 * rng.standard_normal(self.n_subjects)[subjects]
        response += self.tau2**0.5 * rng.standard_normal(subjects.size)
        for index, (role, values) in enumerate(
            {"subject": subjects + 1, "time": times.astype(float), "response": response}.items()
        ):
            table.insert(index, ROLES[role], values)
        return Dataset(table, truth, ROLES)
