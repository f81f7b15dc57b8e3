"""Long sums in log densities: with few logarithms, and without cancellation in float32."""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

# Arrays whose last axes sum to one quantity.
Terms = tuple[Float[Array, "*columns _"], ...]


def sum_terms(terms: Terms) -> Float[Array, "*columns"]:
    """Sum all arrays in ``terms`` over their last axis."""
    return jnp.asarray(sum(jnp.sum(part, axis=-1) for part in terms))


def sum_term_differences(new: Terms, old: Terms) -> Float[Array, "*columns"]:
    """Return ``sum_terms(new) - sum_terms(old)``, subtracting elementwise.

    The sums grow with the rows, so in float32 their difference would be mostly rounding error.
    """
    return sum_terms(tuple(a - b for a, b in zip(new, old, strict=True)))


def compute_grouped_logs(values: Float[Array, " n"], group_size: int) -> Float[Array, " groups"]:
    """Return terms that sum to ``sum(log(values))``, with one log per ``group_size`` values.

    On a CPU, logarithms cost more than the arithmetic around them. Exponents are summed
    separately, so a product of up to 64 values cannot overflow or underflow.
    """
    padded = jnp.pad(values, (0, -values.size % group_size), constant_values=1)
    mantissas, exponents = jnp.frexp(padded)
    product = functools.reduce(jnp.multiply, jnp.split(mantissas, group_size))
    exponent = functools.reduce(jnp.add, jnp.split(exponents, group_size))
    return jnp.log(product) + math.log(2) * exponent.astype(values.dtype)
