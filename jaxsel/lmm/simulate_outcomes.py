"""Simulated cohorts with a binary or count response."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from jaxsel.errors import check_between, check_choice, check_integer
from jaxsel.lmm.links import compute_mean
from jaxsel.lmm.simulate_blocks import ROLES, BlockSimulator
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.keys import derive_key
from jaxsel.runtime.method_protocol import Dataset
from jaxsel_kernels.likelihoods import LIKELIHOODS, NegativeBinomial, list_discrete_families

EXPOSURE = "exposure"
DEFAULT_PROBABILITY, DEFAULT_COUNT = 0.3, 3.0


@dataclass(frozen=True)
class OutcomeSimulator(BlockSimulator):
    """A cohort of ``BlockSimulator``, whose response is the log odds or log rate of the outcome.

    The intercept gives the cohort the expected ``mean_response``: by default a probability of 0.3
    or a count of 3. ``dispersion`` is the negative binomial's. With ``exposure_sd``, each count has
    a log-normal ``exposure`` with that SD of its logarithm, which is the data set's offset.
    """

    n_subjects: int = 200
    n_visits: int = 6
    n_markers: int = 100
    rho: float = 0.0
    tau2: float = 0.0
    family: str = "binomial"
    mean_response: float | None = None
    dispersion: float = 0.5
    exposure_sd: float = 0.0

    needs_noise: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("family", self.family, list_discrete_families())
        if self.mean_response is not None:
            response_range = LIKELIHOODS[self.family].response_range
            check_between("mean_response", self.mean_response, *response_range)
        check_between("dispersion", self.dispersion, 0)
        if self.exposure_sd != 0:
            check_between("exposure_sd", self.exposure_sd, 0)

    def dataset(self, key: np.ndarray, backend: Backend | None = None) -> Dataset:
        """Simulate the cohort of one key, as a table with one row per visit."""
        dataset, likelihood = super().dataset(key), LIKELIHOODS[self.family]()
        table, roles, (rng,) = dataset.table, dict(ROLES), np.random.default_rng(key).spawn(1)
        predictor = table[ROLES["response"]].to_numpy()
        if self.exposure_sd and likelihood.is_count:
            table.insert(len(ROLES), EXPOSURE, rng.lognormal(0, self.exposure_sd, len(table)))
            predictor = predictor + np.log(table[EXPOSURE].to_numpy())
            roles["offset"] = f"log({EXPOSURE})"
        default = DEFAULT_PROBABILITY if likelihood.is_binary else DEFAULT_COUNT
        target, bound = self.mean_response or default, 50 + np.abs(predictor).max()
        intercept = brentq(
            lambda x: compute_mean(likelihood, predictor + x).mean() - target, -bound, bound
        )
        means = compute_mean(likelihood, predictor + intercept)
        if isinstance(likelihood, NegativeBinomial):
            means = rng.gamma(1 / self.dispersion, self.dispersion * means)
        outcomes = rng.binomial(1, means) if likelihood.is_binary else rng.poisson(means)
        return Dataset(table.assign(**{ROLES["response"]: outcomes}), dataset.truth, roles)


def simulate_outcomes(*, seed: int = 0, **design: Any) -> tuple[pd.DataFrame, pd.Series]:
    """Simulate a table with ``id``, ``time``, a binary or count ``y`` and markers; their effects.

    Keywords are the fields of ``OutcomeSimulator``, such as ``family`` and ``mean_response``.
    """
    check_integer("seed", seed, 0)
    dataset = OutcomeSimulator(**design).dataset(derive_key(seed, "data"))
    return dataset.table, pd.Series(dataset.truth, name="effect")
