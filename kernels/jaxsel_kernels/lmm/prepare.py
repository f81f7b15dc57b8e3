"""From a data set on the user's scale to a ``Model``: centre, scale and rotate it once."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.likelihoods import Gaussian
from jaxsel_kernels.lmm.blocks import (
    AbstractBlocks,
    CholeskyBlocks,
    SpectralBlocks,
    compute_visit_lags,
    diagonalize,
)
from jaxsel_kernels.lmm.covariance import Covariance, CovarianceSpec, SlopeDesign
from jaxsel_kernels.lmm.layout import ROW_MULTIPLE, Buckets, Layout
from jaxsel_kernels.lmm.model import Model, Scaling
from jaxsel_kernels.lmm.subspace import (
    AbstractSubspace,
    CompactSubspace,
    RowSubspace,
    SubjectSubspace,
)
from jaxsel_kernels.processes import AbstractMarkovProcess


class Cohort(NamedTuple):
    """One data set, in the rows of its layout and zero on padding.

    ``times`` count from the process's origin. ``covariates`` include time but no intercept.
    A subject-level marker is ``loadings[0]``, plus ``loadings[1] * slope_basis`` if the rank
    is 2; within a subject, ``slope_basis`` has mean 0 and mean square 1, or is all 0.
    ``sets`` numbers the subjects' matched sets, if the model has them. Subjects that are not
    ``training_mask`` count towards every scale, and so the priors, but not towards the likelihood.
    ``slope_design`` holds the covariates that have random slopes. ``effect_columns`` has those
    of each term whose coefficients share a variance: the trend, and each random group.
    """

    layout: Layout
    buckets: Buckets
    times: Float[Array, " rows"]
    response: Float[Array, " rows"]
    covariates: Float[Array, "rows covariates"]
    visit_markers: Float[Array, "rows visit_markers"]
    loadings: Float[Array, "rank subjects subject_markers"]
    slope_basis: Float[Array, "rows rank-1"]
    sets: Int[Array, " subjects"] | None = None
    training_mask: Bool[Array, " subjects"] | None = None
    slope_design: Float[Array, "rows q-1"] | None = None
    effect_columns: tuple[Float[Array, "rows effects"], ...] = ()


class PreprocessingConfig(eqx.Module):
    """How to prepare a cohort.

    ``row_space`` stores the visit-level markers as a subspace, ``panels`` are for the
    fixed-Gram sampler, and ``sequential`` suits a CPU: narrow panels, and a filter along the rows.
    If ``time_constant_marker_count`` is given, it counts the subject-level markers that are
    constant; the rest are products of constants with time.
    """

    covariance: CovarianceSpec
    standardize: bool = eqx.field(static=True)
    row_space: bool = eqx.field(static=True)
    panels: bool = eqx.field(static=True)
    sequential: bool = eqx.field(static=True)
    time_constant_marker_count: int | None = eqx.field(static=True, default=None)


def prepare(config: PreprocessingConfig, cohort: Cohort) -> Model:
    """Build the model. This needs float64; the result may then be rounded."""
    layout = cohort.layout
    ones = layout.mask.astype(cohort.response.dtype)
    n_fixed, n_visits = 1 + cohort.covariates.shape[1], jnp.sum(ones)

    term_sizes = tuple(columns.shape[1] for columns in cohort.effect_columns)
    first_marker = n_fixed + sum(term_sizes)
    table = jnp.column_stack(
        [cohort.response, cohort.covariates, *cohort.effect_columns, cohort.visit_markers]
    )
    means = ones @ table / n_visits
    table = (table - means) * ones[:, None]
    variances = jnp.sum(table**2, axis=0) / (n_visits - 1)

    counts = layout.sum_by_subject(ones)
    subject_means = counts @ cohort.loadings[0] / n_visits
    loadings = cohort.loadings.at[0].add(-subject_means)
    subject_variances = counts @ jnp.sum(loadings**2, axis=0) / (n_visits - 1)

    if config.time_constant_marker_count is not None:
        # Centring would break the product form, and a flat intercept makes it optional.
        subject_means = subject_means.at[config.time_constant_marker_count :].set(0)
        loadings = cohort.loadings.at[0].add(-subject_means)

    means = jnp.concatenate([means, subject_means])
    scales = jnp.sqrt(jnp.concatenate([variances, subject_variances]))
    # A marker that is set only at the origin has a product with time that is all zero.
    scales = jnp.where(scales > 0, scales, 1)
    scales = scales.at[n_fixed : first_marker if config.standardize else None].set(1)
    # The response is in column 0, which is the intercept's index among the coefficients.
    scaling = Scaling(
        response_mean=means[0],
        response_scale=scales[0],
        means=means.at[0].set(0),
        scales=scales.at[0].set(1),
    )
    n_dense = table.shape[1]
    slope_design = _standardize_slope_design(config, cohort)
    slopes = table[:, :0] if slope_design is None else slope_design.columns.T
    table = jnp.column_stack([ones, cohort.slope_basis, table / scales[:n_dense], slopes])

    profile = None if config.time_constant_marker_count is None else _compute_time_profile(cohort)
    mean_variance, typical_lag = compute_time_scales(config, cohort)
    if cohort.training_mask is not None:
        cohort = _mask_subjects(cohort, cohort.training_mask)
        layout = cohort.layout
        table, n_visits = table * layout.mask[:, None], jnp.sum(ones, where=layout.mask)
    blocks, table = _factor_blocks(config, cohort, table)
    rank = len(loadings)
    basis, response = table[:, :rank].T, table[:, rank]
    columns = table[:, rank : rank + n_dense].at[:, 0].set(basis[0])

    subspace: AbstractSubspace | None = None
    if config.row_space:
        columns, subspace = columns[:, :first_marker], RowSubspace(columns[:, first_marker:].T)
    elif loadings.size:
        loadings /= scales[n_dense:]
        flat_loadings = loadings.reshape(rank * layout.n_subjects, -1).T
        subspace = SubjectSubspace(flat_loadings, basis)
        if profile is not None:
            constants, products = (
                loadings[..., : config.time_constant_marker_count],
                loadings[..., config.time_constant_marker_count :],
            )
            squared_norms = jnp.sum(profile**2, axis=0)
            values = jnp.sum(
                products * (profile / jnp.where(squared_norms > 0, squared_norms, 1))[..., None], 0
            )
            subspace = CompactSubspace(flat_loadings, basis, constants[0], values, profile)

    panels = None
    if config.panels:
        panel_rows = ROW_MULTIPLE if config.sequential else ones.size
        panels = columns.astype(jnp.float32).reshape(-1, panel_rows, columns.shape[1]).mT
    covariance = Covariance(
        spec=config.covariance,
        layout=layout,
        blocks=blocks,
        ones=basis[0],
        mean_variance=mean_variance,
        typical_lag=typical_lag,
        sets=cohort.sets,
        slope_design=slope_design and slope_design._replace(columns=table[:, rank + n_dense :].T),
    )
    return Model(
        likelihood=Gaussian(),
        covariance=covariance,
        response=response,
        columns=columns.T,
        panels=panels,
        subspace=subspace,
        scaling=scaling,
        n_visits=n_visits,
        n_fixed=n_fixed,
        term_sizes=term_sizes,
    )


def _standardize_slope_design(config: PreprocessingConfig, cohort: Cohort) -> SlopeDesign | None:
    """Remove the unit from each slope's prior and, given a random intercept, the zero too."""
    if cohort.slope_design is None:
        return None
    mask, columns = cohort.layout.mask, cohort.slope_design.T
    means = jnp.mean(columns, axis=1, where=mask) * config.covariance.random_intercept
    columns = (columns - means[:, None]) * mask
    scales = jnp.sqrt(jnp.mean(columns**2, axis=1, where=mask))
    return SlopeDesign(columns / scales[:, None], means, scales)


def _compute_time_profile(cohort: Cohort) -> Float[Array, "rank subjects"]:
    """Return the loadings of time itself."""
    layout = cohort.layout
    ones = layout.mask.astype(cohort.response.dtype)
    basis = jnp.column_stack([ones, cohort.slope_basis]).T
    return layout.sum_by_subject(basis * cohort.covariates[:, 0]) / layout.sum_by_subject(ones)


def _mask_subjects(cohort: Cohort, training_mask: Bool[Array, " subjects"]) -> Cohort:
    """Turn the rows of subjects outside ``training_mask`` into padding, keeping all shapes."""
    layout = cohort.layout
    mask = layout.mask & layout.broadcast_to_rows(training_mask)
    buckets = tuple(jnp.where(mask.take(x, mode="clip"), x, mask.size) for x in cohort.buckets)
    return cohort._replace(layout=dataclasses.replace(layout, mask=mask), buckets=buckets)


def _factor_blocks(
    config: PreprocessingConfig, cohort: Cohort, table: Array
) -> tuple[AbstractBlocks, Array]:
    process = config.covariance.process
    if process is None:
        return SpectralBlocks(jnp.zeros_like(cohort.times)), table
    if not process.parameter_names:
        return diagonalize(process, cohort.times, cohort.buckets, table)
    if config.sequential and isinstance(process, AbstractMarkovProcess):
        return compute_visit_lags(cohort.layout, cohort.times), table
    return CholeskyBlocks(cohort.times, cohort.buckets), table


def compute_time_scales(config: PreprocessingConfig, cohort: Cohort) -> tuple[Array, Array]:
    """Return the mean of diag R and the typical lag, which remove time's unit from the priors."""
    process, mask, times = config.covariance.process, cohort.layout.mask, cohort.times
    lag = one = jnp.ones((), times.dtype)
    if process is None:
        return one, lag
    if process.parameter_names:
        lags = compute_visit_lags(cohort.layout, times).lags
        lag = jnp.nanmedian(jnp.where(lags > 0, lags, jnp.nan))
        lag = jnp.where(lag > 0, lag, jnp.std(times, where=mask))
    parameters = process.parameters(jnp.zeros(len(process.parameter_names), times.dtype), lag)
    return jnp.mean(process.covariance(times, times, parameters), where=mask), lag
