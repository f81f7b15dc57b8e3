"""The unit of work that a sweep submits to a thread or a Dask worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxsel.runtime.backend import Backend
from jaxsel.runtime.method_protocol import FitStatus, Replicate
from jaxsel.sweeps.study import Scenario, Study

Row = dict[str, Any]


class Case(NamedTuple):
    """One data set of a study."""

    scenario: Scenario
    replicate: int

    def create_row(self, method: str) -> Row:
        """Return what identifies one fit in the results."""
        return {"scenario": self.scenario.name, "replicate": self.replicate, "method": method}


@dataclass(frozen=True)
class Task:
    """Fits to compute, ``batch_size`` cases at a time. ``required_bytes`` is 0 if unknown."""

    study: Study
    cases: Sequence[Case]
    methods: Sequence[str]
    device: Any
    dtype: Any
    batch_size: int = 1
    required_bytes: int = 0

    def create_failed_rows(self, error: BaseException) -> list[Row]:
        """Return the rows of a task that raised ``error`` as a whole."""
        return [
            case.create_row(method) | describe_failure(error)
            for case in self.cases
            for method in self.methods
        ]

    def create_replicate(self, case: Case, backend: Backend) -> Replicate:
        """Return a case's data set, which is simulated on first use."""
        key = self.study.derive_data_key(case.scenario, case.replicate)
        return Replicate(case.scenario.simulator, key, backend)

    def split_into_fits(self) -> list["Task"]:
        """Return one task per fit."""
        return [
            replace(self, cases=[case], methods=[method], batch_size=1)
            for case in self.cases
            for method in self.methods
        ]


class TaskResult(NamedTuple):
    """One row per fit, the batch size that fitted in memory, the duration, and the devices used.

    ``batch_errors`` has, by method, an exception that a batch raised and none of its fits alone.
    """

    rows: list[Row]
    batch_size: int
    seconds: float
    workers: list[dict[str, Any]]
    batch_errors: dict[str, str]


def get_fit_key(row: Row) -> tuple[str, int, str]:
    """Return the values that identify a row's fit."""
    return row["scenario"], row["replicate"], row["method"]


def describe_error(error: BaseException) -> str:
    """Return an exception's type and message, truncated for storage."""
    return f"{type(error).__name__}: {error}"[:2000]


def describe_failure(error: BaseException) -> Row:
    """Return the columns of a fit that raised ``error``."""
    return {"status": FitStatus.FAILED.value, "message": describe_error(error)}
