"""The interface of a pilot, as the generator of a sweep."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.options import OPTIONS
from jaxsel.errors import InputError, check_between, format_name_list, suggest_closest_name
from jaxsel.power.schedule import Rows, Schedule
from jaxsel.runtime.method_protocol import AbstractMethod, Dataset

# A data set for a single marker's test holds this many replicates, which share its design.
REPLICATES_PER_DATASET = 100
REPLICATE_NAMES = [f"replicate {index}" for index in range(REPLICATES_PER_DATASET)]


class AbstractPilot(abc.ABC):
    """Simulates studies like a pilot, in which only ``effects`` are not zero.

    Attributes
    ----------
    method, method_text
        The analysis of a simulated study, and its description.
    is_replicated
        Whether each data set holds ``REPLICATE_NAMES`` as the outcomes of one test.
    has_time
        Whether visits have numeric times, between which others can be placed.
    """

    schedule: Schedule
    method: AbstractMethod
    method_text: str
    model_text: str
    is_replicated: bool
    has_time: bool

    def __init__(self, names: list[str], effects: Mapping[str, float]) -> None:
        if not isinstance(effects, Mapping) or not effects:
            raise InputError(
                f"effects must map markers to their true coefficients, not {effects!r}."
            )
        for name, effect in effects.items():
            if name not in names:
                raise InputError(
                    f"{name!r} in `effects` is not a marker of the pilot."
                    f"{suggest_closest_name(str(name), names)} Use one of "
                    f"{format_name_list(names)}."
                )
            check_between(f"The effect of {name!r}", effect, -np.inf)
        self.truth = pd.Series(dict(effects), dtype=float).reindex(names, fill_value=0)

    def __call__(
        self,
        rng: np.random.Generator,
        n_subjects: int,
        n_visits: int | None = None,
        dropout: float = 0,
    ) -> Dataset:
        """Simulate one study."""
        dataset = self.simulate(rng, self.schedule.draw_rows(rng, n_subjects, n_visits, dropout))
        dataset.table.attrs[OPTIONS] = {"summary_rows": "keep"}
        return dataset

    @abc.abstractmethod
    def simulate(self, rng: np.random.Generator, rows: Rows) -> Dataset:
        """Simulate the values of a study's ``rows``."""

    def create_replicated_dataset(
        self, columns: Mapping[str, Any], values: np.ndarray, roles: Mapping[str, Any]
    ) -> Dataset:
        """Return a data set whose markers are the ``values`` of one outcome in each replicate."""
        parts = [pd.DataFrame(columns), pd.DataFrame(values, columns=REPLICATE_NAMES)]
        return Dataset(
            pd.concat(parts, axis=1), pd.Series(self.truth.iloc[0], REPLICATE_NAMES), roles
        )


def draw_random_effects(
    rng: np.random.Generator, codes: np.ndarray, design: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    """Return a random term's values ``(rows, outcomes)``.

    ``design`` is ``(rows, q)``, and each outcome's effects have the covariance ``F.T @ F`` for its
    ``F`` in ``factors``.
    """
    normals = rng.standard_normal((len(factors), codes.max() + 1, factors.shape[1]))
    return np.einsum("mrq,rq->rm", (normals @ factors)[:, codes], design)
