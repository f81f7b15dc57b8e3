"""One data set with a binary or count response, standardized for the sampler.

The linear predictor has the terms of the Gaussian model, and its priors with τ² = 1.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsel_kernels.cpu import fuse_on_cpu
from jaxsel_kernels.glmm.process_factors import AbstractProcessFactors, build_process_factors
from jaxsel_kernels.likelihoods import AbstractDiscreteLikelihood, WorkingResponse
from jaxsel_kernels.lmm.covariance import Covariance, CovarianceSpec, compute_ratio_log_prior
from jaxsel_kernels.lmm.layout import SingleTileLayout
from jaxsel_kernels.lmm.model import Model, Scaling
from jaxsel_kernels.lmm.prepare import Cohort, PreprocessingConfig, compute_time_scales, prepare
from jaxsel_kernels.lmm.subspace import AbstractSubspace

# The prior SD of a covariate's effect per SD, which keeps the posterior proper under separation.
# A marker's prior is multiplied by the same normal density.
SLAB_SD = 2.5
# The prior SD of the linear predictor's mean over the rows, the offset included.
INTERCEPT_SD = 10.0
# Above this many elements in a design, dispatching operations costs little beside them.
MAX_FUSED_ELEMENTS = 300_000

Result = TypeVar("Result")
Rows = Float[Array, " rows"]
# The covariance's position, the terms' log variances, then any log dispersion.
Position = Float[Array, " dimension"]


class GLMMCohort(NamedTuple):
    """A cohort and its offset. ``distinct_responses[response_codes]`` is the response.

    Only a likelihood with a dispersion has those two, and evaluates each distinct count once.
    """

    cohort: Cohort
    offset: Rows
    distinct_responses: Float[Array, " distinct"] | None = None
    response_codes: Int[Array, " rows"] | None = None


class GLMMConfig(eqx.Module):
    """The model apart from its prior on the markers."""

    likelihood: AbstractDiscreteLikelihood
    covariance: CovarianceSpec
    standardize: bool = eqx.field(static=True)


class GLMM(eqx.Module):
    """Centred columns and offset, all zero on padding.

    Attributes
    ----------
    terms
        Blocks of columns whose coefficients are independent normals: first the intercept and
        covariates, times their prior SDs ``fixed_sds``, then the trend and each random group.
    markers, subspace
        The markers that are stored by row, then those that are stored by subject.
    rounded_markers
        Those columns and the subspace's loadings in float32, which halves the time of a product.
    slab_precisions
        The precision of the normal density that multiplies each marker's prior.
    effect_design
        A column of ones, then the covariates that have random slopes.
    """

    likelihood: AbstractDiscreteLikelihood
    covariance: Covariance
    process: AbstractProcessFactors | None
    scaling: Scaling
    response: Rows
    offset: Rows
    terms: tuple[Float[Array, "_ rows"], ...]
    fixed_sds: Float[Array, " fixed"]
    markers: Float[Array, "dense rows"]
    subspace: AbstractSubspace | None
    rounded_markers: tuple[Float[Array, "dense rows"], Any]
    slab_precisions: Float[Array, " markers"]
    effect_design: Float[Array, "q rows"]
    distinct_responses: Float[Array, " distinct"] | None
    multiplicities: Float[Array, " distinct"] | None

    @property
    def marker_count(self) -> int:
        """Number of columns under the shrinkage prior."""
        return self.slab_precisions.size

    @property
    def dimension(self) -> int:
        """Length of the position."""
        return self.covariance.dimension + len(self.terms) - 1 + self.likelihood.has_dispersion

    def call_fused(self, function: Callable[[], Result]) -> Result:
        """Call a function of the log density, as one kernel on a CPU if that is safe and gains."""
        element_count = sum(
            x.size for x in jax.tree.leaves((self.terms, self.markers, self.subspace))
        )
        has_scatters = self.covariance.spec.matched or self.process is not None
        has_scatters |= not isinstance(self.covariance.layout, SingleTileLayout)
        if has_scatters or element_count > MAX_FUSED_ELEMENTS:
            return function()
        return fuse_on_cpu(function, has_products=True)

    def get_term_variances(self, position: Position) -> Float[Array, " terms"]:
        """Return the prior variance of each of the ``terms``' coefficients."""
        logs = position[self.covariance.dimension :][: len(self.terms) - 1]
        return jnp.exp(jnp.pad(logs, (1, 0)))

    def get_likelihood(self, position: Position) -> AbstractDiscreteLikelihood:
        """Return the likelihood with the dispersion at ``position``, if it has one."""
        return self.likelihood.replace_dispersion(jnp.exp(jnp.sum(position[-1:])))

    def compute_log_prior(self, position: Position) -> Float[Array, ""]:
        """Return the log prior density of a position, up to a constant."""
        subject_part, log_variances = jnp.split(position, [self.covariance.dimension])
        density = self.covariance.compute_log_prior(subject_part)
        return density + compute_ratio_log_prior(log_variances)

    def compute_log_likelihood(self, position: Position, predictor: Rows) -> Float[Array, ""]:
        """Return the responses' log probability, up to a constant."""
        likelihood, layout = self.get_likelihood(position), self.covariance.layout
        total = jnp.sum(likelihood.compute_log_kernel(self.response, predictor), where=layout.mask)
        if self.distinct_responses is None or self.multiplicities is None:
            return total
        return (
            total + likelihood.compute_log_constant(self.distinct_responses) @ self.multiplicities
        )

    def compute_marker_predictor(
        self, coef: Float[Array, " markers"], rounds: bool = False
    ) -> Rows:
        """Return the markers' columns times ``coef``.

        ``rounds`` multiplies in float32, which suffices for a change of a few posterior SDs.
        """
        dense, loadings = self.markers, self.subspace and self.subspace.loadings
        if rounds:
            dense, loadings = self.rounded_markers
        dense_coef, subspace_coef = jnp.split(coef, [len(dense)])
        return self._combine_columns((dense_coef, dense), (subspace_coef, loadings))

    def bind_markers(self, markers: Int[Array, " k"]) -> Callable[[Float[Array, " k"]], Rows]:
        """Return the product of some markers' columns with their coefficients, in float32."""
        dense, loadings = self.rounded_markers
        is_dense = markers < len(dense)
        if loadings is not None:
            loadings = ~is_dense[:, None] * loadings.take(markers - len(dense), 0, mode="clip")
        if len(dense):
            dense = is_dense[:, None] * dense.take(markers, 0, mode="clip")
        return lambda coef: self._combine_columns((coef[: len(dense)], dense), (coef, loadings))

    def compute_marker_scores(self, row_scores: Rows) -> Float[Array, " markers"]:
        """Return each marker's product with ``row_scores``, in float32's precision."""
        multiply = partial(self.compute_marker_predictor, rounds=True)
        return jax.linear_transpose(multiply, self.slab_precisions)(row_scores)[0]

    def _combine_columns(self, dense: tuple[Array, Array], by_subject: tuple[Array, Any]) -> Rows:
        def multiply(coef: Array, columns: Array) -> Array:
            return (coef.astype(columns.dtype) @ columns).astype(coef.dtype)

        if self.subspace is None:
            return multiply(*dense)
        expanded = self.subspace.expand_to_rows(self.covariance.layout, multiply(*by_subject))
        return multiply(*dense) + expanded

    def build_working_response(self, weights: Rows, weighted_values: Rows) -> WorkingResponse:
        """Return the Gaussian approximation of the likelihood with these natural parameters."""
        mask, tiny = self.covariance.layout.mask, jnp.finfo(weights.dtype).eps
        weights = jnp.maximum(weights, tiny)
        return WorkingResponse(jnp.where(mask, weighted_values / weights, 0), mask * weights)


def prepare_glmm(config: GLMMConfig, data: GLMMCohort) -> GLMM:
    """Build the model. This needs float64; the result may then be rounded."""
    cohort, spec = data.cohort, config.covariance

    def prepare_unrotated(standardize: bool) -> Model:
        without_process = dataclasses.replace(spec, process=None)
        return prepare(PreprocessingConfig(without_process, standardize, *[False] * 3), cohort)

    design = prepare_unrotated(config.standardize)
    mean_variance, typical_lag = compute_time_scales(
        PreprocessingConfig(spec, *[False] * 4), cohort
    )
    covariance = dataclasses.replace(
        design.covariance, spec=spec, mean_variance=mean_variance, typical_lag=typical_lag
    )
    mask, mean_offset = covariance.layout.mask, jnp.mean(data.offset, where=cohort.layout.mask)
    scaling = dataclasses.replace(
        design.scaling, response_mean=-mean_offset, response_scale=jnp.ones_like(mean_offset)
    )
    marker_sds = (prepare_unrotated(True).scaling.scales / scaling.scales)[design.first_marker :]
    boundaries = [
        design.n_fixed + sum(design.term_sizes[:x]) for x in range(len(design.term_sizes))
    ]
    fixed, *terms, markers = jnp.split(design.columns, [*boundaries, design.first_marker])
    fixed_sds = jnp.full(design.n_fixed, SLAB_SD).at[0].set(INTERCEPT_SD)
    slopes = [] if covariance.slope_design is None else [covariance.slope_design.columns]
    multiplicities = None
    if data.distinct_responses is not None and data.response_codes is not None:
        multiplicities = jnp.bincount(
            data.response_codes, covariance.ones, length=data.distinct_responses.size
        )
    return GLMM(
        likelihood=config.likelihood,
        covariance=covariance,
        process=build_process_factors(spec.process, cohort),
        scaling=scaling,
        response=mask * cohort.response,
        offset=mask * (data.offset - mean_offset),
        terms=(fixed_sds[:, None] * fixed, *terms),
        fixed_sds=fixed_sds,
        markers=markers,
        subspace=design.subspace,
        rounded_markers=jax.tree.map(
            lambda x: x.astype(jnp.float32), (markers, design.subspace and design.subspace.loadings)
        ),
        slab_precisions=(marker_sds / SLAB_SD) ** 2,
        effect_design=jnp.vstack([covariance.ones, *slopes]),
        distinct_responses=data.distinct_responses,
        multiplicities=multiplicities,
    )
