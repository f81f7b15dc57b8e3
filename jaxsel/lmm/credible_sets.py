"""Which markers have an effect in each draw of a longitudinal fit, for its credible sets."""

import math

import jax
import numpy as np
import scipy.sparse

from jaxsel.errors import InputError
from jaxsel.lmm.draws import LMMPosterior, compute_median_components, get_evenly_spaced_indices
from jaxsel.lmm.options import ModelOptions
from jaxsel.lmm.sampling import configure_preprocessing, prepare_cohorts
from jaxsel.lmm.visits import LongitudinalData
from jaxsel.results.set_selection import InclusionDraws
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees
from jaxsel_kernels.lmm.adjusted_markers import adjust_markers
from jaxsel_kernels.lmm.model import Model
from jaxsel_kernels.lmm.prediction import VarianceComponents
from jaxsel_kernels.priors.spikes import SPIKE, SpikeAndSlab

# Under a prior without exact zeros, a coefficient is an effect if it exceeds a threshold that the
# median marker exceeds at this rate, within these bounds in standard errors.
TARGET_BACKGROUND_RATE = 0.1
THRESHOLD_BOUNDS = (0.25, 1.0)
# Some of many markers exceed that threshold in any draw, so an empty model has a higher bound.
MAX_EMPTY_SIZE = 2.0
# A draw from the spike exceeds this many of its SDs with probability 2e-9.
MAX_SPIKE_SDS = 6.0
MAX_DRAWS = 8000
MARKERS_PER_BLOCK = 256


def compute_inclusion_draws(
    posterior: LMMPosterior,
    visits: LongitudinalData,
    options: ModelOptions,
    working_variance: float = 1.0,
) -> InclusionDraws:
    """Compare each draw of each marker's coefficient with the least that counts as an effect.

    For a response that is not Gaussian, ``working_variance`` replaces τ² in standard errors.
    """
    if not options.prior.is_sparse:
        raise InputError(
            f"The {options.prior.name} prior keeps every marker in the model, so it has no "
            "credible sets. Fit with prior='horseshoe', 'spike_and_slab' or 'normal_gamma'."
        )
    markers = AdjustedMarkers(posterior, visits, options)
    markers.components = markers.components._replace(
        noise=working_variance * markers.components.noise
    )
    chains, draw_count = posterior.draws.shape[1:]
    draws = get_evenly_spaced_indices(draw_count, MAX_DRAWS // chains)
    noise_sds = np.ones(chains * draws.size)
    if options.is_gaussian:
        noise_sds = np.sqrt(posterior.get_other_draws("tau2")[:, draws]).ravel()
    has_exact_zeros = isinstance(options.prior, SpikeAndSlab)
    if has_exact_zeros:
        marker_sds = visits.markers.compute_standard_deviations(visits.subjects)
        scales = marker_sds**options.standardize / (MAX_SPIKE_SDS * SPIKE**0.5)
    else:
        scales = markers.compute_norms() / working_variance**0.5

    def compute_sizes(rows: slice) -> np.ndarray:
        coef = posterior.coefficients[-scales.size :][rows].take(draws, axis=-1)
        return np.abs(coef).reshape(len(coef), -1) * scales[rows, None] / noise_sds

    threshold = 1.0
    if not has_exact_zeros:
        stride = math.ceil(scales.size / MARKERS_PER_BLOCK)
        threshold = choose_threshold(compute_sizes(slice(None, None, stride)))
    blocks, is_empty = [], np.ones(noise_sds.size, bool)
    for start in range(0, scales.size, MARKERS_PER_BLOCK):
        sizes = compute_sizes(slice(start, start + MARKERS_PER_BLOCK))
        blocks.append(scipy.sparse.csr_array(sizes > threshold))
        is_empty &= sizes.max(axis=0) <= MAX_EMPTY_SIZE
    return InclusionDraws(
        indicators=scipy.sparse.vstack(blocks, "csr"),
        get_columns=markers.compute_columns,
        empty_probability=float(is_empty.mean()),
    )


def choose_threshold(sizes: np.ndarray) -> float:
    """Return the least size that counts as an effect.

    ``sizes`` are the absolute coefficients ``(markers, draws)`` in standard errors. More effects
    mean less shrinkage of the other coefficients, so no fixed threshold suits every fit.
    """
    quantiles = np.quantile(sizes, 1 - TARGET_BACKGROUND_RATE, axis=1)
    return float(np.clip(np.median(quantiles), *THRESHOLD_BOUNDS))


class AdjustedMarkers:
    """The first imputation's markers, whitened at the posterior medians of the variances."""

    def __init__(
        self, posterior: LMMPosterior, visits: LongitudinalData, options: ModelOptions
    ) -> None:
        # The fit's own configuration shares its compilation, and suits the number of markers.
        self.backend, config = (
            Backend.choose("cpu").float64_backend,
            visits.select_sampler_configs()[0],
        )
        self.models = prepare_cohorts(
            self.backend,
            configure_preprocessing(options, config, self.backend),
            stack_pytrees([visits.to_cohort(config)]),
        )
        self.kernel_indices = (
            visits.get_coefficient_indices(config)[visits.n_fixed :] - visits.n_fixed
        )
        self.components = compute_median_components(posterior, visits, options.covariance.process)

    def compute_norms(self) -> np.ndarray:
        """Return each marker's norm, which is τ over its coefficient's standard error."""
        return np.sqrt(self._adjust_block(self.kernel_indices)[0])[self.kernel_indices]

    def compute_columns(self, markers: np.ndarray) -> np.ndarray:
        """Return the values ``(markers, rows)`` of some markers."""
        indices = self.kernel_indices[markers]
        starts = range(0, indices.size, MARKERS_PER_BLOCK)
        return np.concatenate([self._adjust_block(indices[x:])[1] for x in starts])[: indices.size]

    def _adjust_block(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        block = np.resize(indices, min(MARKERS_PER_BLOCK, self.kernel_indices.size))
        return jax.device_get(_adjust_markers(self.backend, self.models, self.components, block))


@CompiledFunction
def _adjust_markers(
    models: Model, components: VarianceComponents, markers: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return adjust_markers(jax.tree.map(lambda x: x[0], models), components, markers)
