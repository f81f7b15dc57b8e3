"""Square roots of a process's covariance given Gaussian observations of it.

The process is ``L @ latents`` for standard normal latents. Given observations of precisions W, the
latents have the precision ``I + LᵀWL = CCᵀ``, so ``K = LC⁻ᵀ`` is a root of its covariance.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.cpu import compute_log1p
from jaxsel_kernels.linalg import cholesky, eigh, solve_lower
from jaxsel_kernels.lmm.blocks import build_padded_blocks, compute_visit_lags, multiply_blocks
from jaxsel_kernels.lmm.layout import Buckets, Layout
from jaxsel_kernels.lmm.prepare import Cohort
from jaxsel_kernels.processes import AbstractMarkovProcess, AbstractProcess, Parameters

Rows = Float[Array, "*columns rows"]
Blocks = tuple[Float[Array, "members length length"], ...]


class ProcessFactor(NamedTuple):
    """``project`` applies Kᵀ, ``expand`` returns K and C⁻ᵀ times a vector; ``log |CCᵀ|``."""

    project: Callable[[Rows], Rows]
    expand: Callable[[Rows], tuple[Rows, Rows]]
    log_det: Float[Array, ""]


class AbstractProcessFactors(eqx.Module):
    """A process at the visits of one data set."""

    def bind_weights(self, weights: Rows) -> Any:
        """Return what ``factorize`` needs of W, for any variance and parameters."""
        return weights

    @abc.abstractmethod
    def factorize(self, bound: Any, variance: Array, parameters: Parameters) -> ProcessFactor:
        """Return the factor at the given σ². It is differentiable in reverse mode."""


class SpectralFactors(AbstractProcessFactors):
    """For a process without parameters, whose ``roots`` rotate so that C is diagonal."""

    roots: Blocks
    buckets: Buckets

    def bind_weights(self, weights: Rows) -> tuple[Blocks, Rows]:
        rotated, eigenvalues = [], jnp.zeros_like(weights)
        for bucket, root in zip(self.buckets, self.roots, strict=True):
            gram = _compute_weighted_grams(root, bucket, weights)
            values, vectors = _decompose_blocks(gram, bucket < weights.size)
            rotated.append(root @ vectors)
            eigenvalues = eigenvalues.at[bucket].set(values, mode="drop")
        return tuple(rotated), eigenvalues

    def factorize(self, bound: Any, variance: Array, parameters: Parameters) -> ProcessFactor:
        roots, eigenvalues = bound
        pivots = 1 + variance * eigenvalues
        scales = jax.lax.rsqrt(pivots)
        gains = jnp.sqrt(variance) * scales * (eigenvalues > 0)
        return ProcessFactor(
            lambda rows: gains * _multiply(tuple(x.mT for x in roots), self.buckets, rows),
            lambda rows: (_multiply(roots, self.buckets, gains * rows), scales * rows),
            jnp.sum(compute_log1p(variance * eigenvalues)),
        )


class MarkovFactors(AbstractProcessFactors):
    """For a Markov process: an information filter by recursive doubling, in O(rows log visits).

    The arrays are in sequence order. ``continues`` is false on a first visit and on padding.
    """

    process: AbstractProcess
    layout: Layout
    lags: Float[Array, " rows"]
    continues: Bool[Array, " rows"]
    max_length: int = eqx.field(static=True)

    def factorize(self, bound: Any, variance: Array, parameters: Parameters) -> ProcessFactor:
        layout, shifts = self.layout, [2**x for x in range((self.max_length - 1).bit_length())]
        decay = self.continues * self.process.covariance(0 * variance, self.lags, parameters)
        innovation = variance * jnp.maximum(1 - decay**2, jnp.finfo(decay.dtype).eps)
        # Each row's information is `information + gain * x / (1 + noise * x)` in a later row's x.
        information = layout.to_sequence(bound)
        gain, noise = jnp.roll(decay**2, -1), jnp.roll(innovation, -1)
        for shift in shifts:
            later = [jnp.roll(x, -shift) for x in (information, gain, noise)]
            shrinkage = 1 / (1 + noise * later[0])
            information += gain * later[0] * shrinkage
            gain, noise = gain * later[1] * shrinkage**2, later[2] + later[1] * noise * shrinkage
        pivots = 1 + innovation * information
        scales, persistence = jax.lax.rsqrt(pivots), decay / pivots
        sds = jnp.sqrt(innovation) * scales

        def accumulate(rows: Rows, factors: Rows, direction: int) -> Rows:
            for shift in shifts:
                rows += factors * jnp.roll(rows, direction * shift, axis=-1)
                factors *= jnp.roll(factors, direction * shift)
            return rows

        def project(rows: Rows) -> Rows:
            return sds * accumulate(layout.to_sequence(rows), jnp.roll(persistence, -1), -1)

        def expand(rows: Rows) -> tuple[Rows, Rows]:
            values = accumulate(sds * rows, persistence, 1)
            correction = jnp.sqrt(innovation) * information * persistence * jnp.roll(values, 1)
            return layout.from_sequence(values), scales * rows - correction

        return ProcessFactor(
            lambda rows: layout.from_sequence(project(rows)),
            lambda rows: expand(layout.to_sequence(rows)),
            jnp.sum(compute_log1p(innovation * information)),
        )


class DenseFactors(AbstractProcessFactors):
    """For any process: two Cholesky factors for each subject, in O(visits³)."""

    process: AbstractProcess
    times: Float[Array, " rows"]
    buckets: Buckets

    def factorize(self, bound: Any, variance: Array, parameters: Parameters) -> ProcessFactor:
        def factorize_blocks(point: Array) -> tuple[Blocks, Blocks, Array]:
            roots, inverses, log_det = [], [], jnp.zeros((), point.dtype)
            for bucket in self.buckets:
                blocks = build_padded_blocks(self.process, point[1:], self.times, bucket)
                root = jnp.sqrt(point[0]) * jax.vmap(factorize_covariance)(blocks)
                identity = jnp.eye(bucket.shape[1], dtype=point.dtype)
                factor = jax.vmap(cholesky)(identity + _compute_weighted_grams(root, bucket, bound))
                inverses.append(jax.vmap(solve_lower, (0, None))(factor, identity).mT)
                roots.append(root @ inverses[-1])
                log_det += 2 * jnp.sum(jnp.log(jnp.linalg.diagonal(factor)))
            return tuple(roots), tuple(inverses), log_det

        # The factorizations have only forward derivatives, so they enter to first order.
        point = jnp.append(variance, parameters)
        fixed_point = jax.lax.stop_gradient(point)
        roots, inverses, log_det = jax.tree.map(
            lambda value, jacobian: value + jacobian @ (point - fixed_point),
            factorize_blocks(fixed_point),
            jax.jacfwd(factorize_blocks)(fixed_point),
        )
        return ProcessFactor(
            lambda rows: _multiply(tuple(x.mT for x in roots), self.buckets, rows),
            lambda rows: tuple(_multiply(x, self.buckets, rows) for x in (roots, inverses)),  # type: ignore[arg-type, return-value]
            log_det,
        )


def build_process_factors(
    process: AbstractProcess | None, cohort: Cohort
) -> AbstractProcessFactors | None:
    """Return the cheapest factors that suit ``process``."""
    if process is None:
        return None
    if isinstance(process, AbstractMarkovProcess):
        lags = compute_visit_lags(cohort.layout, cohort.times)
        max_length = max(bucket.shape[1] for bucket in cohort.buckets)
        return MarkovFactors(process, cohort.layout, lags.lags, lags.continues, max_length)
    if process.parameter_names:
        return DenseFactors(process, cohort.times, cohort.buckets)
    roots = []
    for bucket in cohort.buckets:
        blocks = build_padded_blocks(process, jnp.zeros(0), cohort.times, bucket)
        values, vectors = _decompose_blocks(blocks, bucket < cohort.times.size)
        roots.append(vectors * jnp.sqrt(values)[:, None])
    return SpectralFactors(tuple(roots), cohort.buckets)


def factorize_covariance(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return a Cholesky factor of a process's covariance, which tied times make singular."""
    precision = jnp.finfo(matrix.dtype)
    jitter = precision.eps**0.7 * jnp.max(matrix) + precision.tiny**0.5
    return cholesky(matrix + jitter * jnp.eye(len(matrix), dtype=matrix.dtype))


def _compute_weighted_grams(roots: Array, bucket: Array, weights: Rows) -> Array:
    return (roots.mT * weights.at[bucket].get(mode="fill", fill_value=0)[:, None]) @ roots


def _decompose_blocks(blocks: Array, is_visit: Array) -> tuple[Array, Array]:
    """Return descending eigenvalues and their vectors. Padding's come last, with the value 0."""
    size = jnp.max(blocks, axis=(1, 2))[:, None]
    padding = jnp.where(is_visit, 0, jnp.where(size > 0, size, 1))
    values, vectors = jax.vmap(eigh)(jax.vmap(jnp.diag)(padding) - blocks)
    return jnp.maximum(-values, 0), vectors


def _multiply(blocks: Blocks, buckets: Buckets, rows: Rows) -> Rows:
    """Multiply each subject's rows by their block. Padding keeps its values."""
    table = rows.reshape(-1, rows.shape[-1]).T
    for block, bucket in zip(blocks, buckets, strict=True):
        table = multiply_blocks(block, bucket, table)
    return table.T.reshape(rows.shape)
