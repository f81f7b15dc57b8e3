"""The options that define the paired model, and the sampler and stopping rule that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxsel.errors import InputError, check_between, check_flag, check_integer
from jaxsel.options import Options
from jaxsel.runtime.stopping import AveragingRule
from jaxsel_kernels.paired.model import PairedPrior
from jaxsel_kernels.paired.sampler import MoveSchedule, PairedSampler

MAX_ITERATIONS = 500_000
MAX_SIZE_LIMIT = 2000
# The minimum number of working-set elements that the chains read. On small data that gives far more
# precision than `max_error` asks for, in a second or two.
MIN_PROCESSED_ELEMENTS = 6e7
# With more clusters, the posterior often includes large models that almost separate the classes.
MAX_SMALL_CLUSTER_COUNT = 256
MIN_LONG_RUN_DRAWS = 10_000
ACCELERATOR_SLOT_COUNT = 24
WIDE_SCHEDULE = MoveSchedule(
    slot_count=48,
    collapsed_slot_count=16,
    collapsed_jump_count=4,
    newton_jump_count=8,
    trajectory_count=2,
    leapfrog_count=12,
)


@dataclass(frozen=True)
class PairedOptions(Options):
    """See ``fit_paired``."""

    max_size: int = 100
    primary_scale: float = 1.0
    secondary_scale: float = 1.0
    scale_shape: float = 1.0
    secondary_prior: Sequence[float] | None = None
    standardize: bool = True
    fdr: float | None = None
    level: float = 0.95
    chains: int = 4
    draws: int | None = None
    max_error: float = 0.02
    max_iterations: int = MAX_ITERATIONS

    def __post_init__(self) -> None:
        check_integer("max_size", self.max_size, 1)
        if self.max_size > MAX_SIZE_LIMIT:
            raise InputError(f"max_size={self.max_size} exceeds the limit of {MAX_SIZE_LIMIT:,}.")
        check_between("primary_scale", self.primary_scale, 0)
        check_between("secondary_scale", self.secondary_scale, 0)
        check_between("scale_shape", self.scale_shape, 0.5)
        if self.secondary_prior is not None:
            if np.shape(self.secondary_prior) != (2,):
                raise InputError(
                    "secondary_prior must be the two parameters of a Beta distribution, such as "
                    f"(1, 1), not {self.secondary_prior!r}."
                )
            for value in self.secondary_prior:
                check_between("Each number in secondary_prior", value, 0)
        check_flag("standardize", self.standardize)
        if self.fdr is not None:
            check_between("fdr", self.fdr, 0, 1)
        check_between("level", self.level, 0, 1)
        AveragingRule(self.chains, self.draws, self.max_iterations, self.max_error)

    @property
    def secondary_fraction(self) -> float:
        """The prior probability that a cluster in the model carries its secondary."""
        both, primary_only = (1, 1) if self.secondary_prior is None else self.secondary_prior
        return both / (both + primary_only)

    def create_sampler(self, shape: tuple[int, ...], is_accelerator: bool) -> PairedSampler:
        """Return the sampler for markers of shape ``(clusters, width, rows)``."""
        cluster_count, markers_per_cluster, _ = shape
        dispersion = 0 if self.secondary_prior is None else 1 / sum(self.secondary_prior)
        to_array: Any = partial(np.asarray, dtype=float)
        prior = PairedPrior(
            scales=to_array([self.primary_scale, self.secondary_scale][:markers_per_cluster]),
            scale_shape=to_array(self.scale_shape),
            secondary_fraction=to_array(self.secondary_fraction),
            secondary_dispersion=to_array(dispersion),
            max_size=min(int(self.max_size), cluster_count),
        )
        schedule = self.choose_schedule(cluster_count, is_accelerator)
        return PairedSampler(prior, schedule, is_accelerator)

    def choose_schedule(self, cluster_count: int, is_accelerator: bool) -> MoveSchedule:
        """Return the moves of one iteration.

        On a CPU, the moves without weights repay their compilation only in a long run.
        """
        slot_count = _count_slots(cluster_count)
        is_long = is_accelerator or self.draws is None or self.draws >= MIN_LONG_RUN_DRAWS
        if is_long and cluster_count > MAX_SMALL_CLUSTER_COUNT:
            return WIDE_SCHEDULE
        if is_accelerator:
            slot_count = min(cluster_count, ACCELERATOR_SLOT_COUNT)
        if is_accelerator or (is_long and cluster_count > 2 * slot_count):
            return MoveSchedule(slot_count, slot_count, collapsed_jump_count=3, newton_jump_count=8)
        return MoveSchedule(slot_count, slot_count, max(4, 3 * slot_count // 8))

    def create_stopping_rule(self, shape: tuple[int, ...]) -> AveragingRule:
        """Return the stopping rule for markers of that shape."""
        cluster_count, markers_per_cluster, row_count = shape
        elements_per_iteration = (
            max(self.chains, 4)
            * max(row_count, 60)
            * markers_per_cluster
            * _count_slots(cluster_count)
        )
        min_iterations = min(
            max(100 * math.ceil(MIN_PROCESSED_ELEMENTS / elements_per_iteration / 100), 1000),
            32_000,
        )
        return AveragingRule(
            self.chains, self.draws, self.max_iterations, self.max_error, min_iterations
        )


def _count_slots(cluster_count: int) -> int:
    """Return the working set's size. More clusters give larger models and more candidates."""
    return min(cluster_count, 16) if cluster_count <= MAX_SMALL_CLUSTER_COUNT else 32
