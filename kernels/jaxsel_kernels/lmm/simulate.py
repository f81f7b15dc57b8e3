"""Simulated cohorts, after section 5 of Gecili et al."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsel_kernels.lmm.layout import Buckets, Layout
from jaxsel_kernels.lmm.prepare import Cohort


class CohortParameters(NamedTuple):
    """The generating values. Markers have unit variance and all pairs correlation ``rho``."""

    effects: Float[Array, " markers"]
    rho: float
    intercept: float
    slope: float
    omega2: float
    sigma2: float
    tau2: float
    first_time: float
    last_time: float


def simulate(
    key: PRNGKeyArray,
    layout: Layout,
    buckets: Buckets,
    truth: CohortParameters,
    subject_level: bool,
) -> Cohort:
    """Draw visit times uniformly, markers, and a response with integrated Brownian drift.

    The drift starts at time 0, and the cohort's times count from there.
    """
    time_key, marker_key, noise_key = jax.random.split(key, 3)
    mask, n_markers = layout.mask, truth.effects.size
    times = jax.random.uniform(
        time_key, mask.shape, minval=truth.first_time, maxval=truth.last_time
    )
    noise = jax.random.normal(noise_key, (4, mask.size))
    drift = jnp.zeros(mask.size)
    for bucket in buckets:
        is_visit = bucket < mask.size
        ordered = jnp.sort(jnp.where(is_visit, times.take(bucket, mode="clip"), truth.last_time))
        times = times.at[bucket].set(ordered, mode="drop")
        steps = noise[:2].at[:, bucket].get(mode="fill", fill_value=0) * is_visit
        drift = drift.at[bucket].set(_integrate_brownian_motion(ordered, steps), mode="drop")

    # Single-precision draws are as good here, and take a third of the time.
    unit_count = layout.n_subjects if subject_level else mask.size
    normals = jax.random.normal(marker_key, (unit_count, n_markers + 1), jnp.float32).astype(
        times.dtype
    )
    markers = jnp.sqrt(truth.rho) * normals[:, :1] + jnp.sqrt(1 - truth.rho) * normals[:, 1:]
    signal = markers @ truth.effects
    response = (
        truth.intercept
        + truth.slope * times
        + (layout.broadcast_to_rows(signal) if subject_level else signal)
        + jnp.sqrt(truth.omega2) * layout.broadcast_to_rows(noise[2, : layout.n_subjects])
        + jnp.sqrt(truth.sigma2) * drift
        + jnp.sqrt(truth.tau2) * noise[3]
    )
    no_columns, times = jnp.zeros((mask.size, 0)), times * mask
    return Cohort(
        layout,
        buckets,
        times,
        response * mask,
        covariates=times[:, None],
        visit_markers=no_columns if subject_level else markers * mask[:, None],
        loadings=markers[None] if subject_level else jnp.zeros((1, layout.n_subjects, 0)),
        slope_basis=no_columns,
    )


def rebase_times(
    layout: Layout, times: Float[Array, " rows"], origin: float | None, from_first_visit: bool
) -> tuple[Array, Array]:
    """Return a simulated cohort's times and covariates, counted from a fit's origin."""
    visit_times = jnp.where(layout.mask, times, jnp.inf)
    trend = (times - (jnp.min(visit_times) if origin is None else origin)) * layout.mask
    if not from_first_visit:
        return trend, trend[:, None]
    earliest = layout.reduce_tiles(jnp.minimum, visit_times)
    starts = jax.ops.segment_min(earliest, layout.tile_subject, layout.n_subjects)
    return (times - layout.broadcast_to_rows(starts)) * layout.mask, trend[:, None]


def _integrate_brownian_motion(
    times: Float[Array, "members length"], normals: Float[Array, "2 members length"]
) -> Float[Array, "members length"]:
    """Step the position and its rate jointly, which is exact and needs no factorization."""
    lags = jnp.diff(times, axis=1, prepend=0)
    rate_change = jnp.sqrt(lags) * normals[0]
    mean_rate = jnp.cumsum(rate_change, axis=1) - rate_change / 2
    return jnp.cumsum(lags * mean_rate + jnp.sqrt(lags**3 / 12) * normals[1], axis=1)
