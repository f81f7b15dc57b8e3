"""Summing, within each cluster of rows, the products of shared columns with a marker."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Clusters are padded to the size of the largest unless that multiplies the rows by more than this.
MAX_PADDING_RATIO = 4

ProductSummer = Callable[[Float[Array, " rows"]], Float[Array, "k clusters"]]


def compute_positions(clusters: Int[Array, " rows"], cluster_count: int) -> Int[Array, " rows"]:
    """Return each row's index within its cluster."""
    order, sizes = jnp.argsort(clusters), jnp.bincount(clusters, length=cluster_count)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
    return ranks - (jnp.cumsum(sizes) - sizes)[clusters]


def create_product_summer(
    columns: Float[Array, "rows k"], clusters: Int[Array, " rows"], shape: tuple[int, int]
) -> ProductSummer:
    """Return the function that sums ``columns`` times its argument within each cluster.

    ``shape`` is the size of the largest cluster, and the number of clusters. On a CPU a scatter of
    whole rows takes several times as long as this sum over a padded array.
    """
    if not _is_paddable(shape, len(columns)):
        return lambda x: jax.ops.segment_sum(columns * x[:, None], clusters, shape[1]).T
    rows, padded = _pad_clusters(columns, clusters, shape)
    # Without the barrier XLA would repeat the gather for each column.
    return lambda x: jnp.sum(padded * jax.lax.optimization_barrier(x[rows])[:, None], axis=0)


def create_square_summer(
    columns: Float[Array, "rows k"], clusters: Int[Array, " rows"], shape: tuple[int, int]
) -> Callable[[Float[Array, " rows"]], Float[Array, " clusters"]]:
    """Return the function that sums the squares of ``create_product_summer`` over the columns.

    For small clusters, its cost does not grow with the number of columns.
    """
    if shape[0] >= columns.shape[1] or not _is_paddable(shape, len(columns)):
        sum_products = create_product_summer(columns, clusters, shape)
        return lambda x: jnp.sum(sum_products(x) ** 2, axis=0)
    rows, padded = _pad_clusters(columns, clusters, shape)
    blocks = jnp.einsum("skc,tkc->stc", padded, padded)
    return lambda x: jnp.sum(x[rows] * jnp.sum(blocks * x[rows], axis=1), axis=0)


def _is_paddable(shape: tuple[int, int], row_count: int) -> bool:
    return shape[0] * shape[1] <= MAX_PADDING_RATIO * row_count


def _pad_clusters(
    columns: Float[Array, "rows k"], clusters: Int[Array, " rows"], shape: tuple[int, int]
) -> tuple[Int[Array, "size clusters"], Float[Array, "size k clusters"]]:
    """Return each cluster's row indices, and its rows of ``columns`` padded with zeros.

    The scatter drops a cluster's rows beyond the size in ``shape``, which must be padding.
    """
    cells = compute_positions(clusters, shape[1]), clusters
    indices = jnp.arange(len(columns), dtype=clusters.dtype)
    rows = jnp.zeros(shape, clusters.dtype).at[cells].set(indices)
    return rows, jnp.zeros((*shape, columns.shape[1]), columns.dtype).at[cells].set(columns).mT
