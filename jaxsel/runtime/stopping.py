"""When chains have run long enough."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxsel.errors import InputError, check_between, check_integer
from jaxsel.runtime.batch_means import MonteCarloEstimate
from jaxsel_kernels.diagnostics import Diagnostics
from jaxsel_kernels.sampler import CHUNK_DRAWS

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_ITERATIONS = 50_000
MAX_CHAINS = 1024
# Beyond this many stored values, or draws per chain, open-ended sampling thins its draws.
MAX_STORED_VALUES = 24_000_000
MAX_STORED_DRAWS = 4000
# The chains grow by this factor between convergence checks.
GROWTH_FACTOR = 1.2


@dataclass(frozen=True)
class StoppingRule:
    """Keep ``draws`` per chain or, if None, sample until converged or ``max_iterations``."""

    chains: int = 4
    draws: int | None = None
    max_iterations: int = MAX_ITERATIONS

    def __post_init__(self) -> None:
        check_integer("chains", self.chains, 1)
        check_integer("max_iterations", self.max_iterations, 2 * CHUNK_DRAWS)
        if self.draws is not None:
            check_integer("draws", self.draws, 8)
        if self.chains > MAX_CHAINS:
            raise InputError(
                f"chains={self.chains} exceeds the limit of {MAX_CHAINS:,}. Use fewer chains."
            )

    @property
    def first_thin(self) -> int:
        """Iterations per stored draw when sampling begins."""
        return 1

    @property
    def first_iterations(self) -> int:
        """The fewest iterations of each chain before the first check."""
        return 0

    def is_precise(self, averages: MonteCarloEstimate | None) -> np.ndarray | bool:
        """Tell which fits have small enough Monte Carlo errors in their averaged quantities."""
        return True

    def get_capacity(self, quantity_count: int) -> int:
        """Return the maximum number of stored draws per chain."""
        if self.draws is not None:
            return self.draws
        max_draws = min(MAX_STORED_DRAWS, MAX_STORED_VALUES // (self.chains * quantity_count))
        return 100 * max(math.ceil(40 / self.chains), max_draws // 100)

    def estimate_draw_bytes(self, quantity_count: int) -> int:
        """Return the peak memory of a fit's draws, which are copied when joined and diagnosed."""
        return 3 * 8 * self.chains * quantity_count * self.get_capacity(quantity_count)

    def get_next_check(self, draw_count: int, thin: int, quantity_count: int) -> int:
        """Return the number of stored draws at the next convergence check."""
        if self.draws is not None:
            return self.draws
        target = max(GROWTH_FACTOR * draw_count, 2.5 * MIN_ESS / self.chains, 2 * CHUNK_DRAWS)
        target = CHUNK_DRAWS * math.ceil(target / CHUNK_DRAWS)
        return min(target, self.get_capacity(quantity_count), math.ceil(self.max_iterations / thin))

    def is_last(self, draw_count: int, thin: int) -> bool:
        """Tell whether sampling must stop here, converged or not."""
        return self.draws is not None or draw_count * thin >= self.max_iterations


@dataclass(frozen=True)
class AveragingRule(StoppingRule):
    """For a sampler whose main results are averages, which must be within ``max_error``.

    Every iteration counts towards those, so even a fixed number of ``draws`` is thinned for
    storage, and memory does not grow with it.
    """

    max_error: float = 0.02
    min_iterations: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("max_error", self.max_error, 0, 1)

    @property
    def first_thin(self) -> int:
        return math.ceil(self.first_iterations / MAX_STORED_DRAWS)

    def is_precise(self, averages: MonteCarloEstimate | None) -> np.ndarray | bool:
        assert averages is not None
        return averages.error.max(axis=-1) <= self.max_error

    def get_next_check(self, draw_count: int, thin: int, quantity_count: int) -> int:
        first = math.ceil(self.first_iterations / thin)
        if self.draws is not None:
            return first
        next_check = super().get_next_check(draw_count, thin, quantity_count)
        return max(first + first % 2, next_check)

    @property
    def first_iterations(self) -> int:
        return self.draws or min(self.min_iterations, self.max_iterations)


class SamplingOptions(NamedTuple):
    """When to stop, and what to return. ``AbstractMCMC`` documents the fields."""

    rule: StoppingRule
    summary_level: float | None
    keep_draws: bool


def is_converged(diagnostics: Diagnostics) -> np.ndarray:
    """Tell which quantities have converged. A tail ESS of NaN, as at a point mass, is ignored."""
    has_tail_precision = ~(diagnostics.ess_tail < MIN_ESS)
    return (diagnostics.r_hat <= MAX_R_HAT) & (diagnostics.ess >= MIN_ESS) & has_tail_precision
