"""Random draws that are stable, have no unbounded loop and compile quickly."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsel_kernels.cpu import fuse_on_cpu


def sample_noise(
    key: PRNGKeyArray,
    dtype: DTypeLike,
    *,
    normal: tuple[int, ...] = (0,),
    uniform: tuple[int, ...] = (0,),
) -> tuple[Array, Array]:
    """Draw standard normals and uniforms on (0, 1), of the given shapes.

    Every call of the generator adds about 0.1 s of compilation, so both come from one.
    """
    n_normal, eps = math.prod(normal), jnp.finfo(dtype).eps

    def draw() -> tuple[Array, Array]:
        draws = jax.random.uniform(key, (2 * n_normal + math.prod(uniform),), dtype, minval=eps / 2)
        lengths, angles, rest = jnp.split(jnp.minimum(draws, 1 - eps / 2), [n_normal, 2 * n_normal])
        # Box and Muller's transform compiles much faster than the inverse error function.
        return jnp.sqrt(-2 * jnp.log(lengths)) * jnp.cos(math.pi * angles), rest

    # Otherwise XLA repeats the whole generator in every operation that uses its draws.
    normals, uniforms = fuse_on_cpu(draw)
    return normals.reshape(normal), uniforms.reshape(uniform)


def sample_inverse_gaussian(
    key: PRNGKeyArray, mean: Float[Array, " p"], shape: Float[ArrayLike, "#p"]
) -> Float[Array, " p"]:
    """Draw from InverseGaussian(mean, shape) by Michael, Schucany and Haas (1976)."""
    z, u = sample_noise(key, mean.dtype, normal=mean.shape, uniform=mean.shape)
    h = 0.5 * z**2 * mean / shape
    # The roots are mean / ratio and mean * ratio. The textbook form of the smaller one is a
    # difference, which cancels and goes negative when mean >> shape.
    ratio = 1 + h + jnp.sqrt(h) * jnp.sqrt(h + 2)
    return jnp.where(u * (1 + ratio) <= ratio, mean / ratio, mean * ratio)


def sample_gamma(
    key: PRNGKeyArray, shape: ArrayLike, rate: Float[Array, "*batch"], *, attempt_count: int = 8
) -> Float[Array, "*batch"]:
    """Draw from Gamma(shape, rate) by Marsaglia and Tsang (2000), for shape >= 1/2.

    All ``attempt_count`` attempts are made at once. Each fails with probability under 0.05 at
    shape 1, and about 0.03 / shape above that; if all do, the draw is (shape - 1/3) / rate.
    """
    size = (attempt_count, *rate.shape)
    z, u = sample_noise(key, rate.dtype, normal=size, uniform=size)
    d = jnp.asarray(shape, rate.dtype) - 1 / 3
    step = z * jax.lax.rsqrt(9 * d)
    cube_minus_one = step * (3 + step * (3 + step))
    accepted = jnp.log(u) < 0.5 * z**2 + d * (3 * jnp.log1p(step) - cube_minus_one)
    root = jnp.ones_like(rate)
    for attempt in range(attempt_count):
        root = jnp.where(accepted[attempt], 1 + step[attempt], root)
    return d * root**3 / rate
