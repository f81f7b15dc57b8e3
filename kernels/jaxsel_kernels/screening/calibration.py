"""Correcting a score's variance for the covariance that the residuals actually have.

The working covariance gets a combination of a few matrices K, chosen by the method of moments
(MINQUE: Rao, 1971). For markers whose covariance is any combination of them, the score's mean
square given the response then equals its estimated variance, on average. Unlike a sandwich's, this
variance does not depend on which subjects had the events, so it suits a saddlepoint approximation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.screening.clusters import compute_positions
from jaxsel_kernels.screening.projection import Projection, Rows
from jaxsel_kernels.screening.working_model import DiscreteColumns, WorkingModel

# The lags between visits that share a serial covariance.
LAG_BANDS = ((1,), (2, 3, 4))
# Few distinct times make the matrices linearly dependent, which this penalty resolves.
RIDGE = 1e-6
PROBE_BATCH_SIZE = 16

Components = Float[Array, " components"]


class Calibration(NamedTuple):
    """Coefficients of the quadratic forms of ``apply_components``.

    Attributes
    ----------
    variance, slope
        What to add to a marker's working information, to get its score's variance and the score's
        derivative by the marker's coefficient.
    share_scales
        For each of the first components, the inverse of the ratio of its form to the information,
        in a marker that has this component's covariance.
    inverse_df
        The inverse degrees of freedom of such a marker.
    """

    variance: Components
    slope: Components
    share_scales: Float[Array, " 2+nested"]
    inverse_df: Float[Array, " 2+nested"]


def apply_components(data: DiscreteColumns, values: Rows) -> list[Rows]:
    """Multiply ``values`` by each K.

    The first are the covariances of independent rows, of subjects' slopes and of each nested
    factor's effects. The others let slope and level correlate, let the rows' variance depend on
    time, and let nearby visits correlate.
    """
    groups, times, series = data.groups, data.times, data.series
    levels = [groups.sum_by_level(index, values)[x] for index, x in enumerate(groups.nested)]
    slopes = data.expand_to_rows(data.sum_by_subject(times * values))

    def sum_neighbours(lag: int) -> Rows:
        is_pair = series[lag:] == series[:-lag]
        later, earlier = is_pair * values[lag:], is_pair * values[:-lag]
        return jnp.pad(later, (0, lag)) + jnp.pad(earlier, (lag, 0))

    bands = [[lag for lag in band if lag < groups.max_cluster_size - 1] for band in LAG_BANDS]
    return [
        values,
        times * slopes,
        *levels,
        slopes + times * levels[data.subject_factor],
        times * values,
        times**2 * values,
        *(sum(map(sum_neighbours, band[1:]), sum_neighbours(band[0])) for band in bands if band),
    ]


def compute_forms(data: DiscreteColumns, values: Rows) -> Components:
    """Return the quadratic form of each K in ``values``."""
    return jnp.stack([values @ product for product in apply_components(data, values)])


def calibrate_variance(
    data: DiscreteColumns, model: WorkingModel, scores: Rows, conditional: Projection | None = None
) -> Calibration:
    """Solve the moment equations of the rows' ``scores``, which are P times the response.

    P is that of ``model``, whose covariance gets each K between its loadings. The scores' slope
    in a marker is instead the P of ``conditional``, if that is given.
    """
    traces, products = _compute_traces(data, model.projection, model.loadings)
    squares, count = compute_forms(data, scores), 2 + len(data.groups.nested)
    slope_traces = traces
    if conditional is not None:
        slope_traces, _ = _compute_traces(data, conditional, model.loadings)

    variance, slope = _solve_moments(products, jnp.stack([squares, slope_traces]) - traces)

    residuals = jax.vmap(model.projection.residualize)(
        jnp.stack(apply_components(data, scores)[:count])
    )
    inverse_df = jax.vmap(lambda x: x.multiply(x))(residuals) / (squares * traces)[:count]
    scales = _compute_scales(products)[:count]
    inverse_df = jnp.where((scales > 0) & (squares[:count] > 0), inverse_df, 0)
    return Calibration(variance, slope, traces[:count] * scales**2, inverse_df)


def recalibrate_variance(
    data: DiscreteColumns, model: WorkingModel, scores: Rows, variance: Components
) -> Components:
    """Adapt ``Calibration.variance`` to a subset of the rows, as one marker's test needs.

    Only the coefficients of the rows and the nested factors change, which is much cheaper.
    """
    indices = np.array([0, *range(2, 2 + len(data.groups.nested))])
    traces, products = _compute_traces(data, model.projection, model.loadings, indices, variance)
    targets = compute_forms(data, scores)[indices] - traces - products[:, -1]
    return variance.at[indices].add(_solve_moments(products[:, :-1], targets[None])[0])


def _compute_scales(products: Float[Array, "n n"]) -> Float[Array, " n"]:
    diagonal = jnp.diag(products)
    return jnp.where(diagonal > 1e-10 * diagonal[0], jax.lax.rsqrt(diagonal), 0)


def _solve_moments(products: Float[Array, "n n"], targets: Float[Array, "k n"]) -> Array:
    """Return coefficients whose ``products`` are each row of ``targets``."""
    scales = _compute_scales(products)
    scaled = scales[:, None] * products * scales
    factor = cholesky(scaled.T @ scaled + RIDGE * jnp.eye(scales.size))
    whitened = solve_lower(factor, scaled.T @ (scales * targets).T)
    return scales * solve_lower(factor, whitened, transpose=True).T


def _compute_traces(
    data: DiscreteColumns,
    projection: Projection,
    loadings: Rows,
    indices: np.ndarray | None = None,
    combination: Array | None = None,
) -> tuple[Array, Array]:
    """Return the traces of ``P K`` and of ``P K P L K' L``, where L holds the ``loadings``.

    If given, ``indices`` select the matrices, and the last K' is this ``combination`` of all.

    P is the nested precision minus ``basis @ basis.T``. That precision and each K are block
    diagonal, so one probe for each position in a block gives the exact trace of their product.
    """
    precision, basis = projection.precision, projection.weighted_columns @ projection.root
    groups, count = data.groups, data.groups.max_cluster_size
    positions = compute_positions(groups.nested[-1], groups.nested_counts[-1])
    probes = 1.0 * (positions[:, None] == jnp.arange(count))

    def evaluate_probe(vectors: tuple[Rows, Rows]) -> tuple[Array, Array, Array, Array]:
        left, right = vectors
        kinds = apply_components(data, left)
        plain = jnp.stack(kinds if indices is None else [kinds[index] for index in indices])
        kinds = apply_components(data, loadings * right)
        if indices is not None and combination is not None:
            combined = sum(map(jnp.multiply, combination, kinds), jnp.zeros_like(right))
            kinds = [*(kinds[index] for index in indices), combined]
        loaded = loadings * jnp.stack(kinds)
        return plain @ right, plain @ precision.apply(loaded.T), plain @ basis, loaded @ basis

    vectors = jnp.hstack([precision.apply(probes), basis]).T, jnp.hstack([probes, basis]).T
    # Padding the last batch avoids compiling a second shape.
    padding = -len(vectors[0]) % min(PROBE_BATCH_SIZE, len(vectors[0]))
    traces, products, plain, loaded = jax.lax.map(
        evaluate_probe,
        tuple(jnp.pad(x, [(0, padding), (0, 0)]) for x in vectors),
        batch_size=min(PROBE_BATCH_SIZE, len(vectors[0])),
    )
    low_rank = jnp.einsum("alb,amb->lm", plain[count:], loaded[count:])
    return (
        jnp.sum(traces[:count], axis=0) - jnp.sum(traces[count:], axis=0),
        jnp.sum(products[:count], axis=0) - 2 * jnp.sum(products[count:], axis=0) + low_rank,
    )
