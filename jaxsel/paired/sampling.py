"""Paired selection as an MCMC algorithm, for a data set, its folds or a sweep's replicates."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import PyTree

from jaxsel.errors import InputError
from jaxsel.paired.options import PairedOptions
from jaxsel.paired.pairs import Pairs
from jaxsel.runtime.algorithm import Batch, Cost, Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.callback import SamplingCallback
from jaxsel.runtime.chains import AbstractScorer, SamplingResult
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees, vmap_over_batch
from jaxsel.runtime.executor import Request
from jaxsel.runtime.keys import derive_chain_keys
from jaxsel.runtime.mcmc import AbstractMCMC
from jaxsel_kernels.paired.prepare import PairedSample, prepare
from jaxsel_kernels.sampler import AbstractSampler

# Copies of the markers at a fit's peak, and of each chain's working set on an accelerator.
MARKER_COPIES = 6
WORKING_SET_COPIES = 5
# A CPU runs longer on small data, where iterations are cheap. On an accelerator they are not.
MAX_ACCELERATOR_MIN_ITERATIONS = 4000
# The elements that a CPU reads in the time of the moves, whose number hardly depends on the data.
ITERATION_OVERHEAD = 1_500_000

_prepare_samples = CompiledFunction(vmap_over_batch(prepare), uses_all_cores=True)


class PairedSamplingInput(NamedTuple):
    """A data set, the rows to fit, and the keys of the chains."""

    sample: PairedSample
    training_mask: np.ndarray
    keys: np.ndarray
    scorer: AbstractScorer | None = None


class PairedAlgorithm(AbstractMCMC):
    """Samples the paired model."""

    options: PairedOptions

    def estimate_cost(self, item: PairedSamplingInput) -> Cost:
        markers, chains = item.sample.markers, self.rule.chains
        peak_bytes = self.estimate_peak_bytes(markers.shape)
        return Cost(chains * (markers.size + ITERATION_OVERHEAD), peak_bytes, thread_count=chains)

    def estimate_peak_bytes(self, shape: tuple[int, ...]) -> float:
        """Estimate the memory of one fit, for markers of shape ``(clusters, width, rows)``."""
        cluster_count, markers_per_cluster, row_count = shape
        draw_size = (1 + markers_per_cluster) * min(self.options.max_size, cluster_count)
        peak_bytes = 8 * MARKER_COPIES * math.prod(shape) + self.estimate_draw_bytes(draw_size)
        if self.buffer is not None:
            slot_count = self.options.choose_schedule(cluster_count, True).slot_count
            working_set_size = slot_count * markers_per_cluster * row_count
            subchain_count = self.rule.chains * self.buffer.subchain_count
            peak_bytes += 8 * WORKING_SET_COPIES * subchain_count * working_set_size
        return peak_bytes

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        algorithm, rule = self, self.rule
        if backend.is_accelerator and rule.first_iterations > MAX_ACCELERATOR_MIN_ITERATIONS:
            changes: dict[str, Any] = {"min_iterations": MAX_ACCELERATOR_MIN_ITERATIONS}
            algorithm = dataclasses.replace(self, rule=dataclasses.replace(rule, **changes))
        return AbstractMCMC.specialize(algorithm, backend, max_copies)

    def prepare_problems(self, batch: Batch) -> tuple[AbstractSampler, PyTree]:
        inputs, backend = stack_pytrees(batch.items), batch.backend
        problems = _prepare_samples(
            backend.float64_backend,
            inputs.sample,
            inputs.training_mask,
            standardize=bool(self.options.standardize),
        )
        return self.options.create_sampler(
            inputs.sample.markers.shape[1:], backend.is_accelerator
        ), problems


def create_request(
    pairs: Pairs,
    options: PairedOptions,
    seed: int,
    row_folds: np.ndarray | None = None,
    create_callback: Callable[[int], SamplingCallback] = lambda index: SamplingCallback(),
    scorer: AbstractScorer | None = None,
) -> Request:
    """Request a fit to all rows and, given each row's fold, to the rows outside each fold."""
    sample, chains = pairs.sample, options.chains
    all_rows = np.ones(pairs.cases.size, bool)
    inputs = [PairedSamplingInput(sample, all_rows, derive_chain_keys(seed, chains), scorer)]
    if row_folds is not None:
        for fold in range(row_folds.max() + 1):
            mask, keys = row_folds != fold, derive_chain_keys(seed, chains, "fold", fold)
            inputs.append(PairedSamplingInput(pairs.impute_from_rows(mask), mask, keys))
    rule = options.create_stopping_rule(sample.markers.shape)
    return Request(PairedAlgorithm(rule, options), inputs, create_callback)


def get_sampling_result(solution: Solution) -> SamplingResult:
    """Return a solution's value, or raise ``InputError`` if its chains were not finite."""
    if solution.value is None:
        raise InputError(
            f"Sampling broke down in {solution.dtype}. Use standardize=True and dtype='float64', "
            "with scales near 1."
        )
    return solution.value
