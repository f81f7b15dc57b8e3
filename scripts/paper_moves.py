"""Kakourou and Mertens' sampler, as the peer in bench_paired.py: one birth, death or change a step.

It has jaxsel's Pólya-Gamma draws, factors one matrix a step, and pads no further than it must.
"""

import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel_kernels.cpu import fuse_on_cpu, get_cpu_compiler_options
from jaxsel_kernels.linalg import cholesky, solve_lower
from jaxsel_kernels.paired.model import FIXED_SD
from jaxsel_kernels.polya_gamma import sample_polya_gamma
from jaxsel_kernels.random import sample_gamma, sample_noise

CAPACITIES = (24, 48, 96, 208)
CHUNK = 200
MAX_SIZE = 100
# The level that each of the six moves takes a cluster from, and to.
SOURCES, TARGETS = np.array([0, 0, 1, 2, 1, 2]), np.array([1, 2, 0, 0, 2, 1])


class Chain(NamedTuple):
    """Each cluster's level, the log odds, the priors' SDs, and sums since the chunk began."""

    levels: jax.Array
    predictor: jax.Array
    prior_sd: jax.Array
    inclusion: jax.Array
    most_columns: jax.Array


def _propose(key: jax.Array, chain: Chain, capacity: int) -> tuple:
    """Draw a move, and list the columns of the larger model with those that change last."""
    keys, levels, clusters = jax.random.split(key), chain.levels, chain.levels.size
    normals, uniforms = sample_noise(keys[0], float, normal=(CAPACITIES[-1],), uniform=(3,))
    move = (6 * uniforms[0]).astype(int)
    source, target = jnp.asarray(SOURCES)[move], jnp.asarray(TARGETS)[move]
    choices, size = jnp.cumsum(levels == source), jnp.sum(levels > 0)
    cluster = jnp.sum(choices <= uniforms[1] * choices[-1])
    birth = jnp.where(size < MAX_SIZE, (size + 1) / (clusters - size) / 2, 0)
    prior = jnp.select([source == 0, target == 0], [birth, 2 * (clusters - size + 1) / size], 1)
    log_ratio = jnp.log(prior * choices[-1] / (jnp.sum(levels == target) + 1))

    low, high = jnp.minimum(source, target), jnp.maximum(source, target)
    counts = jnp.where(jnp.arange(clusters) == cluster, low, levels)
    ends, indices = 1 + jnp.cumsum(counts, dtype=jnp.int32), jnp.arange(capacity, dtype=jnp.int32)
    cluster_indices = jnp.minimum(jnp.searchsorted(ends, indices, side="right"), clusters - 1)
    shared = 2 * cluster_indices + indices - (ends - counts)[cluster_indices]
    index = jnp.where(indices < ends[-1], shared, 2 * cluster + low + indices - ends[-1])
    sizes = ends[-1] + jnp.array([source, target]) - low
    threshold = jnp.log(uniforms[2]) - log_ratio
    weights = sample_polya_gamma(keys[1], chain.predictor)
    return cluster, target, index, sizes, ends[-1] + high - low, threshold, weights, normals


def _step(key: jax.Array, cases: jax.Array, table: jax.Array, chain: Chain, capacity: int) -> Chain:
    keys, indices = jax.random.split(key), jnp.arange(capacity)
    proposal = fuse_on_cpu(partial(_propose, capacity=capacity), keys[0], chain)
    cluster, target, index, sizes, used, threshold, weights, normals = proposal
    sd = jnp.where(indices == 0, FIXED_SD, chain.prior_sd[index % 2]) * (indices < used)
    columns = jnp.take(table, index, axis=0, mode="clip").at[0].set(1) * sd[:, None]
    weighted = columns * jnp.sqrt(weights)
    factor = cholesky(weighted @ weighted.T + jnp.eye(capacity))
    whitened = solve_lower(factor, columns @ (cases - 0.5))
    log_marginals = (indices < sizes[:, None]) @ (whitened**2 / 2 - jnp.log(jnp.diag(factor)))
    accept = threshold < log_marginals[1] - log_marginals[0]
    is_included = indices < sizes[accept.astype(int)]
    scaled = solve_lower(factor, (whitened + normals[:capacity]) * is_included, transpose=True)

    def draw_sds() -> jax.Array:
        kinds = (index % 2 == jnp.arange(2)[:, None]) & is_included & (indices > 0)
        rates = 1 + jnp.sum(kinds * (scaled * sd) ** 2, axis=1) / 2
        return sample_gamma(keys[1], 1 + jnp.sum(kinds, axis=1) / 2, rates) ** -0.5

    levels = jnp.where(accept & (jnp.arange(chain.levels.size) == cluster), target, chain.levels)
    totals = chain.inclusion + (levels > 0), jnp.maximum(chain.most_columns, used)
    return Chain(levels.astype(jnp.int32), scaled @ columns, fuse_on_cpu(draw_sds), *totals)


@partial(
    jax.jit,
    static_argnames="capacity",
    compiler_options=get_cpu_compiler_options(uses_all_cores=False),
)
def run_chunk(
    key: jax.Array, cases: jax.Array, table: jax.Array, chain: Chain, capacity: int
) -> Chain:
    """Run ``CHUNK`` steps. They are valid if ``most_columns`` is within the capacity."""
    chain = chain._replace(inclusion=0 * chain.inclusion, most_columns=0 * chain.most_columns)
    return jax.lax.fori_loop(
        0, CHUNK, lambda i, c: _step(jax.random.fold_in(key, i), cases, table, c, capacity), chain
    )


def sample_inclusion(cases: np.ndarray, table: np.ndarray, seconds: float, seed: int) -> np.ndarray:
    """Return each cluster's probability from one chain, less the first 20% of its time.

    ``table`` has a row for each primary and its secondary in turn. Compilation is not timed.
    """
    with jax.enable_x64(True):
        data, clusters = jax.device_put((cases.astype(float), table)), len(table) // 2
        key, zeros = jax.random.key(seed), jnp.zeros(clusters)
        chain = Chain(zeros.astype(jnp.int32), 0 * data[0], jnp.ones(2), zeros, jnp.zeros((), int))
        for capacity in CAPACITIES:
            jax.block_until_ready(run_chunk(key, *data, chain, capacity))
        start, chunks, count, total = time.perf_counter(), 0, 0, np.zeros(clusters)
        while (elapsed := time.perf_counter() - start) < seconds:
            chunk_key, chunks = jax.random.fold_in(key, chunks), chunks + 1
            needed = int(chain.most_columns)
            for capacity in (capacity for capacity in CAPACITIES if capacity >= needed):
                moved = run_chunk(chunk_key, *data, chain, capacity)
                if moved.most_columns <= capacity:
                    break
            chain = moved
            if elapsed > seconds / 5:
                count, total = count + CHUNK, total + np.asarray(chain.inclusion)
    return total / count
