"""Simulated case-control studies with paired markers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxsel.errors import InputError, check_between, check_integer
from jaxsel.paired.pairs import Pairs
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import AbstractSimulator, Dataset, apply_autoregression
from jaxsel_kernels.paired.prepare import PairedSample

# The scenarios of section 4.6, as (pair, primary's effect, secondary's effect).
EXAMPLES = {
    1: [(100, 3.5, 0)],
    2: [(1, 2.5, 2.5), (100, 1.5, 0)],
    3: [(1, 3.5, 1.5), (30, 2, 1), (50, 2.5, 0), (80, 2.5, 0), (100, 1.5, 0)],
}


@dataclass(frozen=True)
class PairsSimulator(AbstractSimulator):
    """The simulation of Kakourou and Mertens, section 4.6, with their values as defaults.

    ``effects`` is the number of one of their three scenarios, or a list of ``(pair, a, b)``
    with pairs counted from 1. Markers are normal with SD ``spread``. Those of pairs i and j
    correlate by ``rho ** |i - j|``, and a primary with its secondary by ``rho_within``.
    """

    n_subjects: int = 254
    n_pairs: int = 100
    effects: int | Sequence[Sequence[float]] = 3
    intercept: float = 0.0
    spread: float = 2.5
    rho: float = 0.0
    rho_within: float = 0.0

    def __post_init__(self) -> None:
        check_integer("n_subjects", self.n_subjects, 4)
        check_integer("n_pairs", self.n_pairs, 1)
        check_between("intercept", self.intercept, -np.inf)
        check_between("spread", self.spread, 0)
        check_between("rho", self.rho, -1, 1)
        check_between("rho_within", self.rho_within, -1, 1)
        self._parse_effects()

    def _parse_effects(self) -> Sequence[Sequence[float]]:
        """Return the validated list of ``(pair, a, b)``."""
        effect_list = EXAMPLES.get(self.effects) if isinstance(self.effects, int) else self.effects
        if not isinstance(effect_list, list | tuple) or any(
            np.shape(x) != (3,) for x in effect_list
        ):
            raise InputError(
                f"effects must be 1, 2, 3 or a list of [pair, a, b], not {self.effects!r}."
            )
        for pair, *values in effect_list:
            for value in (pair, *values):
                check_between("Each value in effects", value, -np.inf)
            if pair % 1 or not 1 <= pair <= self.n_pairs:
                raise InputError(f"effects names pair {pair}, but n_pairs is {self.n_pairs}.")
        return effect_list

    @property
    def table_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.n_subjects, 1 + 2 * self.n_pairs

    @property
    def true_effects(self) -> pd.Series:
        """The coefficient of each marker, by name."""
        return pd.Series(self._get_coefficients().T.ravel(), self._get_names().T.ravel().tolist())

    def _get_names(self) -> np.ndarray:
        return np.array([(f"u{pair}", f"v{pair}") for pair in range(1, self.n_pairs + 1)])

    def _get_coefficients(self) -> np.ndarray:
        coefficients = np.zeros((self.n_pairs, 2))
        for pair, *values in self._parse_effects():
            coefficients[int(pair) - 1] = values
        return coefficients

    def simulate_arrays(self, key: np.ndarray) -> Pairs:
        """Simulate the data set of one key, without a table."""
        self.check_size()
        rng = np.random.default_rng(key)
        values = self.spread * rng.standard_normal((self.n_pairs, 2, self.n_subjects))
        apply_autoregression(values.swapaxes(0, 1), self.rho_within)
        apply_autoregression(values, self.rho)
        probabilities = expit(self.intercept + np.tensordot(self._get_coefficients(), values))
        cases = rng.random(self.n_subjects) < probabilities
        sample = PairedSample(cases, np.empty((0, self.n_subjects)), values)
        return Pairs(self._get_names(), sample, pd.RangeIndex(self.n_subjects))

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the table of one key."""
        pairs, truth = self.simulate_arrays(key), self.true_effects
        values = np.concatenate(pairs.sample.markers.swapaxes(0, 1)).T
        table = pd.DataFrame(values, columns=truth.index, copy=False)
        table.insert(0, "y", pairs.cases.astype(int))
        primary, secondary = pairs.names.T.tolist()
        return Dataset(table, truth, {"response": "y", "primary": primary, "secondary": secondary})


def simulate_pairs(*, seed: int = 0, **design: Any) -> pd.DataFrame:
    """Simulate a table with the columns ``y``, ``u1``, ``u2``, ..., ``v1``, ``v2``, ...

    Keywords are the fields of ``PairsSimulator``, such as ``n_pairs``, ``effects`` and ``rho``.
    """
    check_integer("seed", seed, 0)
    return PairsSimulator(**design).dataset(derive_key(seed, "data")).table
