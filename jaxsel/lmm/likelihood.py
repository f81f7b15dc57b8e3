"""The log density of each subject under each of a fit's draws."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsel.lmm.draws import DrawSubset, LMMPosterior, select_draws
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampler_selection import SamplerConfig, estimate_sampler_bytes
from jaxsel.lmm.sampling import configure_preprocessing, prepare_cohorts
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, Cost, FinishedItems
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees
from jaxsel.runtime.executor import Executor, Request
from jaxsel.runtime.keys import derive_key, wrap_sampler_key
from jaxsel_kernels.lmm.coefficient_samplers.cholesky import CholeskySampler
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.prediction import VarianceComponents
from jaxsel_kernels.lmm.subject_densities import compute_subject_log_densities
from jaxsel_kernels.priors.base import AbstractShrinkagePrior
from jaxsel_kernels.status import Status

DRAW_COUNT = 1000
DRAWS_PER_BLOCK = 25


def compute_log_densities(
    posterior: LMMPosterior,
    visits: LongitudinalData,
    options: ModelOptions,
    backend: Backend,
    *,
    integrate: bool = True,
    training_mask: np.ndarray | None = None,
    draw_count: int = DRAW_COUNT,
) -> np.ndarray:
    """Return ``(chains, draws, subjects)`` for about ``draw_count`` draws in total.

    ``posterior`` is from a fit to the subjects in ``training_mask``, by default all.
    """
    if training_mask is None:
        training_mask = np.ones(len(visits.subject_labels), bool)
    counts = visits.marker_counts
    config = SamplerConfig(CholeskySampler(), rank=2 if counts.linear else min(counts.constant, 1))
    algorithm = LogDensityAlgorithm(options, config, training_mask, integrate)
    request = Request(algorithm, list(select_draws(posterior, visits, draw_count)))
    (solutions,) = Executor(backend.float64_backend).run_batch([request])
    values = np.concatenate([solution.value for solution in solutions])
    return values.reshape(posterior.draws.shape[1], -1, training_mask.size)


class _Draws(NamedTuple):
    """The kernel's inputs, with draws along the first axis."""

    key: Any
    coef: Any
    components: VarianceComponents
    hyperparameters: Any


class LogDensityAlgorithm(AbstractAlgorithm):
    """Prepares each imputation's cohort once, and evaluates its draws in blocks."""

    options: ModelOptions
    sampler_config: SamplerConfig
    training_mask: np.ndarray
    integrate: bool

    def estimate_cost(self, item: DrawSubset) -> Cost:
        visits, markers = item.visits, item.visits.markers
        column_count = visits.n_fixed + visits.effect_count
        element_count = markers.levels.size + markers.varying.size
        element_count += visits.response.size * (1 + visits.effect_count)
        return Cost(
            workload=DRAWS_PER_BLOCK * element_count,
            peak_bytes=estimate_sampler_bytes(
                self.sampler_config, visits.visit_counts, column_count, markers.counts, chains=0
            ),
            thread_count=math.ceil(item.coef.shape[1] / DRAWS_PER_BLOCK),
        )

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        for index in np.flatnonzero(batch.is_requested).tolist():
            yield {index: (Status.CONVERGED, self._evaluate_draws(batch, batch.items[index]))}

    def _evaluate_draws(self, batch: Batch, subset: DrawSubset) -> np.ndarray:
        backend, config, visits = batch.backend, self.sampler_config, subset.visits
        models = prepare_cohorts(
            backend,
            configure_preprocessing(self.options, config, backend),
            stack_pytrees([visits.to_cohort(config)]),
        )
        prior = self.options.prior.for_markers(visits.get_kernel_marker_names(config))
        count = subset.coef.shape[1]
        coef = subset.coef[np.argsort(visits.get_coefficient_indices(config))]
        draws = _Draws(
            key=np.array([derive_key(0, "variances", index) for index in range(count)]),
            coef=np.vstack([coef[: visits.n_fixed], subset.effects, coef[visits.n_fixed :]]).T,
            components=subset.get_variance_components(self.options.covariance.process),
            hyperparameters=subset.stack_quantities(prior.reported),
        )
        # An accelerator vectorizes each block, and a CPU gives each thread a block to loop over.
        batch_size, map_blocks = (
            (DRAWS_PER_BLOCK, map) if backend.is_accelerator else (None, batch.parallel_map)
        )

        def evaluate_block(start: int) -> np.ndarray:
            indices = start + np.arange(DRAWS_PER_BLOCK)
            block = jax.tree.map(lambda x: x.take(indices, 0, mode="clip"), draws)
            return jax.device_get(
                _evaluate_block(
                    backend,
                    models,
                    prior,
                    block,
                    self.training_mask,
                    integrate=self.integrate,
                    batch_size=batch_size,
                )
            )

        blocks = map_blocks(evaluate_block, range(0, count, DRAWS_PER_BLOCK))
        return np.concatenate(list(blocks))[:count]


@CompiledFunction
def _evaluate_block(
    models: Model,
    prior: AbstractShrinkagePrior,
    draws: _Draws,
    training_mask: jax.Array,
    integrate: bool,
    batch_size: int | None,
) -> jax.Array:
    model = jax.tree.map(lambda x: x[0], models)

    def evaluate_draw(draw: _Draws) -> jax.Array:
        coef, variance = model.scaling.from_user_units(draw.coef), None
        if integrate:
            noise_sd = draw.components.noise**0.5
            scaled_coef = coef[model.first_marker :] * model.scaling.response_scale / noise_sd
            variance = prior.sample_local_variances(
                wrap_sampler_key(draw.key), draw.hyperparameters, scaled_coef, training_mask.size
            )
        return compute_subject_log_densities(model, coef, draw.components, variance, training_mask)

    return jax.lax.map(evaluate_draw, draws, batch_size=batch_size)
