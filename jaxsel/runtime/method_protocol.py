"""What a method's package provides so that sweeps can run it: simulators and methods."""

import abc
import enum
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.errors import check_keywords
from jaxsel.memory import check_memory
from jaxsel.options import Options
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.executor import FitCoroutine

# Memory for each row and column of a simulated table, apart from its values.
BYTES_PER_LABEL = 200


@dataclass(frozen=True)
class Dataset:
    """One simulated data set.

    ``truth`` maps every marker to its true coefficient. ``roles`` names the other columns as a
    fitting function's keywords would, such as ``{"response": "y", "subject": "id"}``. With
    several responses, ``covariance`` is that of their errors.
    """

    table: pd.DataFrame
    truth: Mapping[str, float] | pd.Series
    roles: Mapping[str, Any] = field(default_factory=lambda: {"response": "y"})
    covariance: Any = None

    @property
    def markers(self) -> list[str]:
        """Names of the markers."""
        return list(self.truth.keys())

    @property
    def columns(self) -> dict[str, Any]:
        """The roles with the markers, as keywords of a fitting function."""
        return {"markers": self.markers, **self.roles}


def apply_autoregression(normals: np.ndarray, rho: float) -> np.ndarray:
    """Make independent rows correlate by ``rho ** |i - j|``, in place, and return them."""
    for index in range(1, len(normals) if rho else 0):
        normals[index] = rho * normals[index - 1] + (1 - rho**2) ** 0.5 * normals[index]
    return normals


class AbstractSimulator(abc.ABC):
    """A way to simulate data, with the values of one scenario."""

    # Copies of the table's values that exist at the peak of a simulation.
    table_copies: ClassVar[int] = 3

    @abc.abstractmethod
    def dataset(self, key: np.ndarray, backend: Backend) -> Dataset:
        """Simulate the data set of one key."""

    @property
    def true_effects(self) -> pd.Series | None:
        """The truth, if all data sets share it, so that none must be tabulated to learn it."""
        return None

    @property
    def table_shape(self) -> tuple[int, int] | None:
        """The numbers of rows and columns of a data set, if the parameters determine them."""
        return None

    def estimate_bytes(self) -> float:
        """Estimate the peak memory of simulating a data set, without allocating; 0 if unknown."""
        row_count, column_count = map(float, self.table_shape or (0, 0))
        label_bytes = BYTES_PER_LABEL * (row_count + column_count)
        return self.table_copies * 8 * row_count * column_count + label_bytes

    def check_size(self) -> None:
        """Raise ``InputError`` if simulating a data set needs more memory than is free."""
        if self.table_shape:
            job = "Simulating {:,} rows of {:,} columns".format(*self.table_shape)
            check_memory(job, self.estimate_bytes(), "Simulate fewer subjects, visits or variables")


class Replicate:
    """One data set of a sweep, simulated on first use. Methods share results in ``cache``."""

    def __init__(self, simulator: AbstractSimulator, key: np.ndarray, backend: Backend) -> None:
        self.simulator, self.key, self.backend = simulator, key, backend
        self.cache: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get_dataset(self) -> Dataset:
        """Return the data set as a table."""
        with self._lock:
            if "dataset" not in self.cache:
                self.cache["dataset"] = self.simulator.dataset(self.key, self.backend)
        return self.cache["dataset"]

    def get_truth(self) -> pd.Series:
        """Return the true coefficients, without building the table if the simulator knows them."""
        truth = self.simulator.true_effects
        return pd.Series(self.get_dataset().truth, dtype=float) if truth is None else truth


class FitStatus(enum.StrEnum):
    """The ``status`` column of a sweep's results."""

    CONVERGED = "converged"
    UNCONVERGED = "unconverged"
    FAILED = "failed"


class SummaryTable(NamedTuple):
    """A fit's summary as arrays, one per column, with ``selected`` among them."""

    terms: Sequence[str]
    columns: Mapping[str, Any]
    attrs: Mapping[str, Any] = {}

    def to_frame(self) -> pd.DataFrame:
        """Return the table indexed by term."""
        frame = pd.DataFrame(dict(self.columns), pd.Index(self.terms, name="term"))
        frame.attrs.update(self.attrs)
        return frame


class DeferredColumns(Mapping[str, Any]):
    """A summary's columns. All but ``selected`` are computed, or transferred, on first use."""

    def __init__(self, is_selected: np.ndarray, compute_columns: Callable[[], Any]) -> None:
        self._is_selected, self._get_columns = is_selected, functools.cache(compute_columns)

    def __getitem__(self, name: str) -> Any:
        return self._is_selected if name == "selected" else self._get_columns()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_columns())

    def __len__(self) -> int:
        return len(self._get_columns().keys())


class ReplicateResult(NamedTuple):
    """One method's answer on one data set. ``details`` are numbers to record, such as an ESS.

    ``metrics`` are the built-in ones that the method has already computed.
    """

    converged: bool
    summary: SummaryTable | pd.DataFrame | None
    details: Mapping[str, float] = {}
    draws: Mapping[str, np.ndarray] | None = None
    message: str = ""
    metrics: Mapping[str, float] = {}


class AbstractMethod(abc.ABC):
    """A way to select markers, written for one data set. The ``Executor`` batches it."""

    # Whether it may run beside other methods on the same `Replicate`, on another thread.
    runs_concurrently: ClassVar[bool] = False

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return JSON values that change whenever the method's results would."""

    @abc.abstractmethod
    def fit(self, replicate: Replicate, seed: int) -> FitCoroutine[Any]:
        """Return the full fit to one data set, as a user would get it."""

    def estimate(
        self, replicate: Replicate, seed: int, keep_draws: bool
    ) -> FitCoroutine[ReplicateResult]:
        """Return what a sweep scores and stores."""
        return self.summarize_fit((yield from self.fit(replicate, seed)), keep_draws)

    def summarize_fit(self, fit: Any, keep_draws: bool) -> ReplicateResult:
        """Reduce the result of ``fit`` to what a sweep scores and stores."""
        return ReplicateResult(fit.converged, fit.summary())

    def estimate_bytes(self, simulator: AbstractSimulator, table_bytes: float) -> float:
        """Estimate one fit's peak memory, given that of simulating and reading its table."""
        return table_bytes

    def get_batch_group(self) -> Hashable | None:
        """Return a value that is equal for the methods whose requests an accelerator can merge."""
        return None


class AbstractBuiltInMethod(AbstractMethod):
    """A fitting function with checked options. ``name`` is its ``fit`` in a study file."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]

    def __init__(self, **options: Any) -> None:
        check_keywords(f"The {self.name} method", options, self.options_type)
        self.options: Any = self.options_type(**options)

    def describe(self) -> dict[str, Any]:
        return {"fit": self.name} | self.options.describe()
