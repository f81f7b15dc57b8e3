"""The longitudinal model as an MCMC algorithm, for observed and for simulated cohorts."""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import numpy as np

from jaxsel.errors import InputError
from jaxsel.lmm.markers import MarkerCounts
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampler_selection import SamplerConfig, estimate_sampler_bytes
from jaxsel.runtime.algorithm import Batch, Cost, Solution
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.chains import AbstractScorer, SamplingResult, SharedProblems, find_distinct_data
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees, vmap_over_batch
from jaxsel.runtime.mcmc import AbstractMCMC
from jaxsel_kernels.lmm.coefficient_samplers.fixed_gram import FixedGramSampler
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.prepare import Cohort, PreprocessingConfig, prepare
from jaxsel_kernels.lmm.sampler import LongitudinalSampler, PerFitPriorSampler
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.priors.choice import unify_priors
from jaxsel_kernels.sampler import AbstractSampler

# An accelerator takes a fixed number of conjugate-gradient steps. The first suffices for weakly or
# equally correlated markers; a fit whose proposals are mostly rejected falls back to the second.
ACCELERATOR_STEP_COUNTS = (7, 48)
# Of the six copies of the design in a fit's estimate, those that preparing it takes.
SHARED_DESIGN_COPIES = 4
# The elements that a CPU reads in the time of an iteration's fixed work.
ITERATION_OVERHEAD = 100_000
# Other priors converge sooner than the sparse ones. The collapsed sampler has a matrix product in
# each iteration, and takes more iterations.
NON_SPARSE_WEIGHT, COLLAPSED_WEIGHT = 0.5, 12


class CohortSource(Protocol):
    """Observed visits, or the key of a cohort that is simulated on the device."""

    @property
    def visit_counts(self) -> np.ndarray:
        """Number of visits of each subject."""

    @property
    def marker_counts(self) -> MarkerCounts:
        """Number of markers of each kind."""

    @property
    def n_fixed(self) -> int:
        """Number of unpenalized coefficients."""

    @property
    def effect_count(self) -> int:
        """Number of effects of the trend and the random groups."""

    @property
    def slope_indices(self) -> tuple[int, ...]:
        """Indices of the covariates that have random slopes."""

    def to_cohort(self, sampler_config: SamplerConfig) -> Any:
        """Return a padded ``Cohort``, or a pytree whose ``generate()`` computes one."""

    def get_shape_key(self, sampler_config: SamplerConfig) -> Hashable:
        """Return a value that is equal for the sources whose cohorts can be stacked."""

    def get_coefficient_indices(self, sampler_config: SamplerConfig) -> np.ndarray:
        """Return the index of each coefficient among the kernel's."""

    def get_kernel_marker_names(self, sampler_config: SamplerConfig) -> list[str]:
        """Return the markers' names in the kernel's order."""


class LMMSamplingInput(NamedTuple):
    """One data set and its chains' keys. A refit may have its own prior, or fewer subjects."""

    source: CohortSource
    keys: np.ndarray
    prior: AbstractShrinkagePrior | None = None
    training_mask: np.ndarray | None = None
    scorer: AbstractScorer | None = None


class LMMAlgorithm(AbstractMCMC):
    """Samples with the first of ``sampler_configs``; the others are its fallbacks."""

    options: ModelOptions
    sampler_configs: Sequence[SamplerConfig]

    @property
    def sampler_config(self) -> SamplerConfig:
        """The configuration that this algorithm runs."""
        return self.sampler_configs[0]

    @property
    def route(self) -> str:
        """The sampler's name in a fit's settings."""
        return self.sampler_config.coefficient_sampler.name

    def estimate_cost(self, item: LMMSamplingInput) -> Cost:
        source, chains = item.source, self.rule.chains
        visit_counts, markers = source.visit_counts, source.marker_counts
        row_count, marker_count = int(visit_counts.sum()), sum(markers)
        column_count = source.n_fixed + source.effect_count
        dense_count = markers.varying + source.effect_count
        subject_elements = visit_counts.size * (markers.constant + markers.linear)
        weight = 1 if self.options.prior.is_sparse else NON_SPARSE_WEIGHT
        weight *= COLLAPSED_WEIGHT if self.sampler_config.coefficient_sampler.is_collapsed else 1
        element_count = subject_elements + row_count * (dense_count + 1) + ITERATION_OVERHEAD
        return Cost(
            workload=weight * chains * element_count,
            peak_bytes=estimate_sampler_bytes(
                self.sampler_configs[0], visit_counts, column_count, markers, chains
            )
            + self.estimate_draw_bytes(column_count + marker_count),
            thread_count=chains,
            description=f"Sampling {marker_count:,} markers at {row_count:,} visits",
            remedy="Screen the markers first with `top`, keep fewer draws",
            shared_bytes=8 * SHARED_DESIGN_COPIES * row_count * dense_count,
        )

    def get_batch_key(self, item: LMMSamplingInput) -> Hashable:
        return item.source.get_shape_key(self.sampler_config), item.training_mask is None

    def get_data_key(self, item: LMMSamplingInput) -> Hashable:
        return id(item.source), id(item.training_mask)

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        algorithm, (first, *others) = super().specialize(backend, max_copies), self.sampler_configs
        if not (backend.is_accelerator and isinstance(first.coefficient_sampler, FixedGramSampler)):
            return algorithm
        configs = [
            first._replace(coefficient_sampler=FixedGramSampler(step_count))
            for step_count in ACCELERATOR_STEP_COUNTS
        ]
        return dataclasses.replace(algorithm, sampler_configs=configs + others)

    def get_fallback(self) -> "LMMAlgorithm | None":
        fallbacks = self.sampler_configs[1:]
        return dataclasses.replace(self, sampler_configs=fallbacks) if fallbacks else None

    def prepare_problems(self, batch: Batch) -> tuple[AbstractSampler, SharedProblems]:
        sampler_config, backend = self.sampler_configs[0], batch.backend
        priors = unify_priors(
            [
                (item.prior or self.options.prior).for_markers(
                    item.source.get_kernel_marker_names(sampler_config)
                )
                for item in batch.items
            ]
        )
        source, arguments = batch.items[0].source, None
        sampler = LongitudinalSampler(
            priors[0],
            sampler_config.coefficient_sampler,
            effect_count=source.effect_count,
            has_slopes=bool(source.slope_indices),
        )
        if len(priors) > 1:
            sampler, arguments = PerFitPriorSampler(sampler), stack_pytrees(priors)
        items, data_indices = find_distinct_data(batch.items, self.get_data_key)
        config = configure_preprocessing(self.options, sampler_config, backend)
        cohorts = stack_pytrees([self._build_cohort(item) for item in items])
        inputs = {"config": config, "cohorts": cohorts}
        if backend.is_accelerator and backend.dtype == "float64":
            return sampler, SharedProblems(
                inputs, data_indices, arguments, prepare_cohorts.function
            )
        # The last batch may have had the same cohorts under another prior.
        cached_inputs, models = batch.cache.pop(Model, (None, None))
        if not eqx.tree_equal(inputs, cached_inputs):
            del models
            models = backend.transfer_to_device(
                prepare_cohorts(backend.float64_backend, config, cohorts)
            )
        batch.cache[Model] = inputs, models
        return sampler, SharedProblems(models, data_indices, arguments)

    def _build_cohort(self, item: LMMSamplingInput) -> Any:
        cohort = item.source.to_cohort(self.sampler_configs[0])
        return (
            cohort
            if item.training_mask is None
            else cohort._replace(training_mask=item.training_mask)
        )


def configure_preprocessing(
    options: ModelOptions, sampler_config: SamplerConfig, backend: Backend
) -> PreprocessingConfig:
    """Return how a cohort must be prepared for ``sampler_config``."""
    return PreprocessingConfig(
        options.covariance,
        options.standardize,
        row_space=sampler_config.row_space,
        panels=isinstance(sampler_config.coefficient_sampler, FixedGramSampler),
        sequential=not backend.is_accelerator,
        time_constant_marker_count=sampler_config.time_constant_marker_count,
    )


def get_sampling_result(solution: Solution, response: str) -> SamplingResult:
    """Return a solution's value, or raise ``InputError`` if its chains were not finite."""
    result: SamplingResult | None = solution.value
    if result is None and not solution.algorithm.options.is_gaussian:
        raise InputError(
            f"Sampling broke down in {solution.dtype}: a linear predictor overflowed. Check the "
            f"offset, and the largest values of the response {response!r} and of the markers."
        )
    if result is None:
        raise InputError(
            f"Sampling broke down in {solution.dtype}: the noise variance is too close to zero. "
            f"Check that no marker or covariate is a copy of the response {response!r}, and that "
            "it varies within subjects."
        )
    return result


def restore_term_order(solution: Solution, source: CohortSource, response: str) -> SamplingResult:
    """Return a sampler's result with its coefficients in the order of the model's terms."""
    result = get_sampling_result(solution, response).load_arrays()
    indices = source.get_coefficient_indices(solution.algorithm.sampler_config)
    if (indices == np.arange(indices.size)).all():
        return result
    diagnostics, draws, summary = jax.tree.map(
        lambda x: x[np.append(indices, np.arange(indices.size, len(x)))],
        (result.diagnostics, result.draws, result.summary),
    )
    return result._replace(diagnostics=diagnostics, draws=draws, summary=summary)


@partial(CompiledFunction, uses_all_cores=True)
def prepare_cohorts(config: PreprocessingConfig, cohorts: Any) -> Model:
    """Prepare cohorts that are stacked along a first axis."""

    def prepare_cohort(cohort: Any) -> Model:
        return prepare(config, cohort if isinstance(cohort, Cohort) else cohort.generate())

    return vmap_over_batch(prepare_cohort)(cohorts)
