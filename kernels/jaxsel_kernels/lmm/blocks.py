"""Three ways to whiten by each subject's block ``I + ratio * R``, behind one interface."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsel_kernels.cpu import compute_rsqrt
from jaxsel_kernels.linalg import cholesky, eigh, solve_lower
from jaxsel_kernels.lmm.layout import ROW_MULTIPLE, Buckets, Layout
from jaxsel_kernels.log_sum import compute_grouped_logs
from jaxsel_kernels.processes import AbstractProcess, Parameters

Rows = Float[Array, "*columns rows"]


class BlockFactor(NamedTuple):
    """A linear map that whitens rows and keeps padding zero, and its determinant.

    ``log_dets`` sum to the blocks' log determinant. ``pivots`` is the map's diagonal, which is 1
    on padding.
    """

    whiten: Callable[[Rows], Rows]
    log_dets: Float[Array, " terms"]
    pivots: Float[Array, " rows"]


class AbstractBlocks(eqx.Module):
    """The representation of the visit times from which the blocks are factored."""

    @abc.abstractmethod
    def factorize(
        self, layout: Layout, process: AbstractProcess | None, ratio: Array, parameters: Parameters
    ) -> BlockFactor:
        """Factor ``I + ratio * R`` for every subject."""


def _compute_log_dets(layout: Layout, pivots: Float[Array, " rows"]) -> Float[Array, " terms"]:
    products = layout.reduce_tiles(jnp.multiply, pivots)
    return -2 * compute_grouped_logs(products, min(8, products.size * ROW_MULTIPLE // pivots.size))


def build_padded_blocks(
    process: AbstractProcess, parameters: Parameters, times: Float[Array, " rows"], bucket: Array
) -> Float[Array, "members length length"]:
    is_visit = bucket < times.size
    block_times = times.at[bucket].get(mode="fill", fill_value=0)
    blocks = process.covariance(block_times[:, :, None], block_times[:, None, :], parameters)
    return jnp.where(is_visit[:, :, None] & is_visit[:, None, :], blocks, 0)


def multiply_blocks(
    blocks: Float[Array, "members length length"],
    bucket: Array,
    table: Float[Array, "rows columns"],
) -> Float[Array, "rows columns"]:
    product = blocks @ table.at[bucket].get(mode="fill", fill_value=0)
    # Only padding repeats an index, and it is dropped.
    return table.at[bucket].set(product, mode="drop", unique_indices=True)


class SpectralBlocks(AbstractBlocks):
    """For a process without parameters, and data rotated by ``diagonalize``. O(rows)."""

    eigenvalues: Float[Array, " rows"]

    def factorize(
        self, layout: Layout, process: AbstractProcess | None, ratio: Array, parameters: Parameters
    ) -> BlockFactor:
        scale = compute_rsqrt(1 + ratio * self.eigenvalues)
        return BlockFactor(lambda rows: rows * scale, _compute_log_dets(layout, scale), scale)


def diagonalize(
    process: AbstractProcess,
    times: Float[Array, " rows"],
    buckets: Buckets,
    table: Float[Array, "rows columns"],
) -> tuple[SpectralBlocks, Float[Array, "rows columns"]]:
    """Rotate each subject's rows into the eigenvectors of their block."""
    eigenvalues = jnp.zeros_like(times)
    for bucket in buckets:
        blocks = build_padded_blocks(process, jnp.zeros(0), times, bucket)
        # Padding gets a negative eigenvalue and so sorts separately. At zero it would mix with the
        # null directions that tied times and visits at the origin give.
        size = jnp.max(blocks, axis=(1, 2))[:, None]
        padding = (bucket >= times.size) * jnp.where(size > 0, size, 1)
        values, vectors = jax.vmap(eigh)(jax.vmap(jnp.diag)(padding) - blocks)
        eigenvalues = eigenvalues.at[bucket].set(jnp.maximum(-values, 0), mode="drop")
        table = multiply_blocks(vectors.mT, bucket, table)
    return SpectralBlocks(eigenvalues), table


class CholeskyBlocks(AbstractBlocks):
    """For any process: a batched Cholesky factor of each bucket. O(visits³) per subject."""

    times: Float[Array, " rows"]
    buckets: Buckets

    def factorize(
        self, layout: Layout, process: AbstractProcess | None, ratio: Array, parameters: Parameters
    ) -> BlockFactor:
        assert process is not None

        def invert_factor(block: Float[Array, "length length"]) -> Float[Array, "length length"]:
            identity = jnp.eye(len(block), dtype=block.dtype)
            return solve_lower(cholesky(identity + ratio * block), identity)

        inverses = [
            jax.vmap(invert_factor)(build_padded_blocks(process, parameters, self.times, bucket))
            for bucket in self.buckets
        ]

        def whiten(rows: Rows) -> Rows:
            table = rows.reshape(-1, rows.shape[-1]).T
            for bucket, inverse in zip(self.buckets, inverses, strict=True):
                table = multiply_blocks(inverse, bucket, table)
            return table.T.reshape(rows.shape)

        pivots = jnp.ones_like(self.times)
        for bucket, inverse in zip(self.buckets, inverses, strict=True):
            pivots = pivots.at[bucket].set(jnp.linalg.diagonal(inverse), mode="drop")
        return BlockFactor(whiten, _compute_log_dets(layout, pivots), pivots)


class MarkovBlocks(AbstractBlocks):
    """For a Markov process: a Kalman filter along all rows. O(rows), but sequential.

    Both fields are in sequence order. ``continues`` is false on a first visit and on padding.
    """

    lags: Float[Array, " rows"]
    continues: Bool[Array, " rows"]

    def factorize(
        self, layout: Layout, process: AbstractProcess | None, ratio: Array, parameters: Parameters
    ) -> BlockFactor:
        assert process is not None
        decay = self.continues * process.covariance(jnp.zeros_like(ratio), self.lags, parameters)
        innovation = layout.to_sequence(layout.mask) * ratio * (1 - decay**2)

        def filter_variance(filtered: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            predicted = inputs[0] ** 2 * filtered + inputs[1]
            return predicted / (1 + predicted), predicted

        _, predicted = jax.lax.scan(filter_variance, jnp.zeros_like(ratio), (decay, innovation))
        gain, scale = predicted / (1 + predicted), jax.lax.rsqrt(1 + predicted)

        def filter_mean(filtered: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            decay, gain, observed = inputs
            prediction_error = observed - decay * filtered
            return decay * filtered + gain * prediction_error, prediction_error

        def whiten(rows: Rows) -> Rows:
            sequence = jnp.moveaxis(layout.to_sequence(rows), -1, 0)
            start = jnp.zeros_like(sequence[0])
            _, prediction_errors = jax.lax.scan(filter_mean, start, (decay, gain, sequence))
            return layout.from_sequence(jnp.moveaxis(prediction_errors, 0, -1) * scale)

        return BlockFactor(whiten, _compute_log_dets(layout, scale), layout.from_sequence(scale))


def compute_visit_lags(layout: Layout, times: Float[Array, " rows"]) -> MarkovBlocks:
    """Find the time since each subject's previous visit."""
    subject = layout.to_sequence(layout.broadcast_to_rows(jnp.arange(layout.n_subjects)))
    continues = layout.to_sequence(layout.mask) & (jnp.diff(subject, prepend=-1) == 0)
    lags = jnp.diff(layout.to_sequence(times), prepend=0)
    return MarkovBlocks(jnp.where(continues, lags, 0), continues)
