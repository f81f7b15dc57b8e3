"""The mixed model for binary and count responses as an MCMC algorithm."""

import dataclasses
from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampler_selection import SamplerConfig
from jaxsel.lmm.sampling import ITERATION_OVERHEAD, LMMAlgorithm, LMMSamplingInput
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.algorithm import Batch, Cost, get_shape_key
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.chains import SharedProblems, find_distinct_data
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees, vmap_over_batch
from jaxsel.runtime.mcmc import AbstractMCMC
from jaxsel.runtime.stopping import StoppingRule
from jaxsel_kernels.glmm.model import GLMM, GLMMCohort, GLMMConfig, prepare_glmm
from jaxsel_kernels.glmm.sampler import GLMMSampler
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.layout import SingleTileLayout, build_padded_layout
from jaxsel_kernels.padding import round_up_to_size_class

# An accelerator's trajectories have a fixed number of steps. A fit whose tuned steps are too short
# for the first falls back to the second.
ACCELERATOR_STEP_COUNTS = (5, 24)
TILE_SIZES = range(1, 9)
MIN_DISTINCT_COUNTS = 128
# Storing markers by subject costs about as much as this many more columns.
SUBSPACE_OVERHEAD = 10
# Copies of the design while the approximation is built.
DESIGN_COPIES = 8
# The workload of an element of the design. Markers that are stored by subject mix more slowly.
DENSE_WEIGHT, SUBSPACE_WEIGHT = 3, 12


class GLMMAlgorithm(AbstractMCMC):
    """Samples with the first of ``step_counts``; the others are its fallbacks.

    Of ``sampler_config`` only the rank counts, which tells the markers that are stored by subject.
    """

    route: ClassVar[str] = "hamiltonian"
    options: ModelOptions
    sampler_config: SamplerConfig
    step_counts: tuple[int | None, ...] = (None,)

    def estimate_cost(self, item: LMMSamplingInput) -> Cost:
        source, chains, rank = item.source, self.rule.chains, self.sampler_config.rank
        visit_counts, markers = source.visit_counts, source.marker_counts
        row_count, marker_count = int(visit_counts.sum()), sum(markers)
        column_count = source.n_fixed + source.effect_count
        directions, subspace_size = rank * visit_counts.size, sum(markers[:rank])
        dense_count = column_count + marker_count - subspace_size
        element_count = row_count * dense_count + directions * subspace_size
        block_count = (self.options.covariance.process is not None) * np.sum(visit_counts**2.0)
        tuning_count = element_count + row_count * min(directions, subspace_size)
        values = DESIGN_COPIES * (tuning_count + block_count) + chains * 200 * row_count
        workload = DENSE_WEIGHT * (row_count * dense_count + block_count + ITERATION_OVERHEAD)
        return Cost(
            workload=chains * (workload + SUBSPACE_WEIGHT * directions * subspace_size),
            peak_bytes=8 * values + self.estimate_draw_bytes(column_count + marker_count),
            thread_count=chains,
            description=f"Sampling {marker_count:,} markers at {row_count:,} visits",
            remedy="Screen the markers first with `top`, keep fewer draws",
        )

    def get_batch_key(self, item: LMMSamplingInput) -> Hashable:
        return get_shape_key(self.build_cohort(item))

    def get_data_key(self, item: LMMSamplingInput) -> Hashable:
        return id(item.source), id(item.training_mask)

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        algorithm = super().specialize(backend, max_copies)
        if not backend.is_accelerator:
            return algorithm
        return dataclasses.replace(algorithm, step_counts=ACCELERATOR_STEP_COUNTS)

    def get_fallback(self) -> "GLMMAlgorithm | None":
        fallbacks = self.step_counts[1:]
        return dataclasses.replace(self, step_counts=fallbacks) if fallbacks else None

    def prepare_problems(self, batch: Batch) -> tuple[GLMMSampler, SharedProblems]:
        options, backend = self.options, batch.backend
        priors = stack_pytrees(
            [
                (item.prior or options.prior).for_markers(
                    item.source.get_kernel_marker_names(self.sampler_config)
                )
                for item in batch.items
            ]
        )
        step_count, *fallbacks = self.step_counts
        sampler = GLMMSampler(batch.items[0].source.effect_count, step_count, bool(fallbacks))
        items, data_indices = find_distinct_data(batch.items, self.get_data_key)
        config = GLMMConfig(options.discrete_likelihood, options.covariance, options.standardize)
        cohorts = stack_pytrees([self.build_cohort(item) for item in items])
        if backend.is_accelerator and backend.dtype == "float64":
            inputs = {"config": config, "cohorts": cohorts}
            return sampler, SharedProblems(inputs, data_indices, priors, prepare_glmms.function)
        models = backend.transfer_to_device(prepare_glmms(backend.float64_backend, config, cohorts))
        return sampler, SharedProblems(models, data_indices, priors)

    def build_cohort(self, item: LMMSamplingInput) -> GLMMCohort:
        """Return the padded data of one item."""
        visits = item.source
        assert isinstance(visits, LongitudinalData)
        layout = build_padded_layout(visits.visit_counts, TILE_SIZES)
        cohort = visits.to_cohort(self.sampler_config, layout)
        mask, tiles, subject_count = (
            cohort.layout.mask,
            cohort.layout.tile_subject,
            cohort.layout.n_subjects,
        )
        if visits.visit_counts.max() <= mask.size // tiles.size:
            cohort = cohort._replace(layout=SingleTileLayout(mask, tiles, subject_count))
        if self.options.covariance.process is None:
            cohort = cohort._replace(buckets=())
        cohort = cohort._replace(training_mask=item.training_mask)  # type: ignore[arg-type]
        offset = layout.pad(visits.get_offset())
        if not self.options.discrete_likelihood.has_dispersion:
            return GLMMCohort(cohort, offset)
        counts, codes = np.unique(cohort.response, return_inverse=True)
        size = min(codes.size, round_up_to_size_class(max(counts.size, MIN_DISTINCT_COUNTS), 1))
        arrays: Any = np.pad(counts, (0, size - counts.size)), codes.astype(np.int32)
        return GLMMCohort(cohort, offset, *arrays)


def create_algorithm(
    rule: StoppingRule, options: ModelOptions, visits: LongitudinalData, **settings: Any
) -> LMMAlgorithm | GLMMAlgorithm:
    """Return the sampler for the model's family. ``settings`` are fields of ``AbstractMCMC``."""
    if options.is_gaussian:
        return LMMAlgorithm(rule, options, visits.select_sampler_configs(), **settings)
    markers, row_count = visits.marker_counts, visits.response.size

    def count_elements(rank: int) -> int:
        by_subject = rank * len(visits.subject_labels) * sum(markers[:rank])
        return by_subject + row_count * (sum(markers[rank:]) + SUBSPACE_OVERHEAD * rank)

    config = SamplerConfig(CholeskySampler(), min(range(3), key=count_elements))
    return GLMMAlgorithm(rule, options, config, **settings)


@partial(CompiledFunction, uses_all_cores=True)
def prepare_glmms(config: GLMMConfig, cohorts: GLMMCohort) -> GLMM:
    """Prepare cohorts that are stacked along a first axis."""
    return vmap_over_batch(partial(prepare_glmm, config))(cohorts)
