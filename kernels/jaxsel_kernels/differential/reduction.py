"""Reducing each marker's rows to the weighted sums on which its likelihood depends.

Rows are grouped into *units*, such as subjects, whose ``q`` random effects are independent of the
other units'. The *columns* are the fixed effects, the indicators of the groups that cross the
units, and the marker.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsel_kernels.differential.algebra import (
    factor_rows,
    get_identity,
    multiply,
    sum_products,
    transpose,
)


class Layout(NamedTuple):
    """The design, with each unit's rows in one or more zero-padded chunks.

    Attributes
    ----------
    fixed
        Orthogonal columns of mean square 1. The first is the intercept.
    crossed, random
        The indicators of the crossed groups, and the design of a unit's random effects.
    dispersion
        Centred, orthogonal columns of mean square 1 with which random slopes make the SD vary.
    chunk_units
        The unit of each chunk, or None if each unit is one chunk.
    class_indicators
        Which units have equal cross-products of ``random`` when no value is missing.
    """

    fixed: Float[Array, "chunks size p"]
    crossed: Float[Array, "chunks size levels"]
    random: Float[Array, "chunks size q"]
    dispersion: Float[Array, "chunks size k"]
    row_mask: Bool[Array, "chunks size"]
    chunk_units: Int[Array, " chunks"] | None
    class_indicators: Float[Array, "classes chunks"]


class UnitSums(NamedTuple):
    """Each unit as ``q`` rows with independent residuals, and what those rows leave out.

    Attributes
    ----------
    loadings, values
        The random effects' design and the columns, in those rows.
    multiplicity
        How many units an entry counts for in a determinant or a trace.
    within
        The cross-products of the columns' residuals from each unit's random design.
    """

    loadings: Float[Array, "units q q markers"]
    values: Float[Array, "units q columns markers"]
    multiplicity: Float[Array, "units markers"]
    within: Float[Array, "columns columns markers"]


def join_blocks(design: Array, cross: Array, response: Array) -> Array:
    """Return the symmetric matrix ``[[design, cross], [cross', response]]``."""
    design = jnp.broadcast_to(design, (*design.shape[:-1], cross.shape[-1]))
    rows = jnp.concatenate([design, cross], -2), jnp.concatenate([transpose(cross), response], -2)
    return jnp.concatenate(rows, -3)


def compute_cross_products(
    columns: Float[Array, "rows k"], values: Float[Array, "rows markers"], weights: Array
) -> tuple[Array, Array, Array]:
    """Return the blocks of the weighted cross-products of ``[columns, values]``."""
    weighted = weights * values
    return (
        jnp.einsum("ni,nj,nm->ijm", columns, columns, weights),
        (columns.T @ weighted)[:, None],
        sum_rows(weighted * values)[None, None],
    )


def sum_rows(values: Float[Array, "rows markers"]) -> Float[Array, " markers"]:
    """Sum over the first axis by a matrix product, which a CPU vectorizes across the markers."""
    return jnp.ones(len(values)) @ values


def reduce_units(
    layout: Layout, values: Array, weights: Array, totals: Array, *, is_masked: bool
) -> UnitSums:
    """Reduce ``values`` and ``weights``, whose cross-products over all rows are ``totals``.

    ``weights`` has one column if the markers share it. ``is_masked`` says that it holds only 0
    and 1.
    """
    (unit_count, size, q), column_count = layout.random.shape, len(totals)
    values, weights = (x.reshape(unit_count, size, -1) for x in (values, weights))
    columns = jnp.concatenate([layout.random, layout.fixed, layout.crossed], -1)
    sums = jnp.einsum("svai,svm->saim", layout.random[..., None] * columns[:, :, None], weights)
    response = multiply(transpose(layout.random[..., None]), (weights * values)[:, :, None])
    if layout.chunk_units is not None:
        sums, response = (
            jax.ops.segment_sum(x, layout.chunk_units, unit_count) for x in (sums, response)
        )
    gram = sums[:, :, :q]
    factors = factor_rows(jnp.concatenate([gram, jnp.broadcast_to(get_identity(q), gram.shape)], 2))
    loadings, whitening = factors[:, :, :q], factors[:, :, q:]
    design, response = multiply(whitening, sums[:, :, q:]), multiply(whitening, response)

    indicators = None
    if weights.shape[-1] == 1:
        indicators = layout.class_indicators[..., None]
    elif is_masked and q == 1 and layout.chunk_units is None:
        # The units of a random intercept differ only in their numbers of observed rows.
        indicators = (gram[:, 0, 0] == jnp.arange(1, size + 1)[:, None, None]).astype(float)
    multiplicity = jnp.ones((unit_count, 1))
    if indicators is not None and 0 < 2 * len(indicators) * q * column_count <= unit_count:
        loadings, design, response, multiplicity = _merge_classes(
            indicators, loadings, design, response
        )
    design = jnp.broadcast_to(design, (*design.shape[:-1], values.shape[-1]))
    unit_values = jnp.concatenate([design, response], 2)
    rows = unit_values.reshape(-1, *unit_values.shape[2:])
    return UnitSums(loadings, unit_values, multiplicity, totals - sum_products(rows, rows))


def _merge_classes(
    indicators: Float[Array, "classes units markers"],
    loadings: Array,
    design: Array,
    response: Array,
) -> tuple[Array, Array, Array, Array]:
    """Replace the units of each class by the few rows of their cross-products' Cholesky factor.

    Units with equal loadings enter the likelihood only through those cross-products, so an
    iteration's cost no longer grows with the number of units.
    """
    class_count, (unit_count, q, design_count, _) = len(indicators), design.shape
    members = jnp.moveaxis(indicators, 0, 1)

    def sum_by_class(left: Array, right: Array) -> Array:
        masked = members[:, :, None] * left.reshape(unit_count, 1, -1, left.shape[-1])
        products = sum_products(masked, right)
        return products.reshape(class_count, -1, *products.shape[1:])

    if design.shape[-1] == 1:
        pairs = (design, design), (design, response), (response, response)
        products = join_blocks(*(sum_by_class(*pair) for pair in pairs))
    else:
        flat = [x.reshape(unit_count, -1, x.shape[-1]) for x in (design, response)]
        products = sum_by_class(*[jnp.concatenate(flat, 1)] * 2)
    rows = factor_rows(products)
    row_count, marker_count = rows.shape[1], rows.shape[-1]
    rows = rows.reshape(class_count * row_count, -1, marker_count)
    counts = sum_products(members, jnp.ones((unit_count, 1)))
    means = sum_products(members, loadings) / jnp.maximum(counts, 1)
    return (
        jnp.repeat(means.reshape(class_count, q, q, -1), row_count, 0),
        rows[:, : q * design_count].reshape(-1, q, design_count, marker_count),
        rows[:, q * design_count :, None],
        jnp.repeat(counts[:, 0] / row_count, row_count, 0),
    )
