"""Random keys that depend on what a stream is for, never on how the work is divided."""

import hashlib

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray


def derive_key(seed: int, *path: int | str) -> np.ndarray:
    """Return the data of the key of one named stream, such as ``("chain", 2)``."""
    name = repr((int(seed), *(part if isinstance(part, str) else int(part) for part in path)))
    return np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4")


def wrap_sampler_key(data: Array) -> PRNGKeyArray:
    """Wrap the output of ``derive_key``, within a kernel. Philox is the fastest generator."""
    return jax.random.wrap_key_data(data, impl="philox4x32")


def wrap_data_key(data: Array) -> PRNGKeyArray:
    """Wrap a simulator's key. Its generator must never change, or sweeps could not resume."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def derive_chain_keys(seed: int, chains: int, *path: int | str) -> np.ndarray:
    """Return keys of shape ``(chains, 2, 2)``: for each chain, one to start and one to step."""
    return np.array(
        [
            [derive_key(seed, *path, use, chain) for use in ("start", "step")]
            for chain in range(chains)
        ]
    )
