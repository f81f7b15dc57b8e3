"""Standardizing variables on some of their observations."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float


class Standardized(NamedTuple):
    """``values`` are the variables minus ``means``, times ``units``; a constant has unit 0."""

    values: Float[Any, "*variables rows"]
    means: Float[Any, "*variables"]
    units: Float[Any, "*variables"]


def standardize_rows(
    values: Float[Any, "*variables rows"], row_mask: Bool[Any, " rows"], scale: bool = True
) -> Standardized:
    """Centre each variable on the rows in ``row_mask`` and, if ``scale``, give it SD 1 there.

    Runs in the library that the values belong to, NumPy or JAX.
    """
    xp = values.__array_namespace__()
    weights = row_mask.astype(values.dtype)
    # Differences from one row are exactly zero for a constant, whatever a long sum rounds to.
    first = values[..., xp.argmax(row_mask), None]
    shift = (values - first) @ weights / weights.sum()
    centred, means = values - first - shift[..., None], first[..., 0] + shift
    standard_deviation = xp.sqrt(centred**2 @ weights / (weights.sum() - 1))
    varies = standard_deviation > 8 * xp.finfo(values.dtype).eps * abs(means)
    units = (varies / xp.where(varies & scale, standard_deviation, 1)).astype(values.dtype)
    return Standardized(centred * units[..., None], means, units)


def impute_row_means(
    values: Float[Any, "*variables rows"], row_mask: Bool[Any, " rows"]
) -> Float[Any, "*variables rows"]:
    """Replace each NaN by its variable's observed mean in ``row_mask``, or by 0 if there is none.

    Runs in the library that the values belong to, NumPy or JAX.
    """
    xp = values.__array_namespace__()
    is_missing = xp.isnan(values)
    is_used = ~is_missing & row_mask
    # As in `standardize_rows`, a variable that is constant where observed stays exactly constant.
    first = xp.take_along_axis(values, xp.argmax(is_used, axis=-1)[..., None], axis=-1)
    counts = is_used.sum(axis=-1, keepdims=True).astype(values.dtype)
    shift = xp.where(is_used, values - first, 0).sum(axis=-1, keepdims=True) / xp.maximum(counts, 1)
    return xp.where(is_missing, xp.where(counts > 0, first + shift, 0), values)
