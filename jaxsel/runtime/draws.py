"""Diagnosing and summarizing a batch's draws on the host, a block at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsel.runtime.backend import ParallelMap
from jaxsel.runtime.stopping import is_converged
from jaxsel_kernels.diagnostics import Diagnostics, compute_diagnostics, compute_split_r_hat

# So many of a fit's slowest quantities must converge before the rest are diagnosed.
SCREENED_QUANTITY_COUNT = 24
# The elements of a block that fits in a CPU's cache.
BLOCK_ELEMENTS = 100_000


def map_quantities(
    parallel_map: ParallelMap,
    function: Callable[[np.ndarray], PyTree],
    draws: np.ndarray,
    fit_indices: np.ndarray,
    quantity_indices: np.ndarray,
) -> Any:
    """Apply ``function`` to some quantities of some fits.

    ``draws`` has axes ``(fits, quantities, chains, draws)``. ``quantity_indices`` is one vector for
    all fits, or a row for each. The result has axes ``(fits, quantities)``.
    """
    rows = fit_indices[:, None] * draws.shape[1] + quantity_indices
    block_count = math.ceil(rows.size * math.prod(draws.shape[2:]) / BLOCK_ELEMENTS)
    blocks = np.array_split(rows.ravel(), min(block_count, rows.size))
    results = parallel_map(lambda block: function(draws[np.divmod(block, draws.shape[1])]), blocks)
    return jax.tree.map(lambda *x: np.concatenate(x).reshape(rows.shape), *results)


def diagnose_fits(
    parallel_map: ParallelMap,
    draws: np.ndarray,
    fit_indices: np.ndarray,
    quantity_count: int,
    diagnose_all: bool,
) -> tuple[Diagnostics, np.ndarray]:
    """Diagnose the first ``quantity_count`` quantities; also flag the fits whose draws are finite.

    Unless ``diagnose_all``, diagnostics are NaN for a fit whose slowest quantities have not
    converged.
    """
    quantities = np.arange(quantity_count)
    is_finite = np.isfinite(draws[fit_indices, :quantity_count, :, -1]).all(axis=(1, 2))
    is_candidate = is_finite.copy()
    if not diagnose_all and quantity_count > 2 * SCREENED_QUANTITY_COUNT:
        r_hat = map_quantities(parallel_map, compute_split_r_hat, draws, fit_indices, quantities)
        slowest = np.argsort(r_hat)[:, -SCREENED_QUANTITY_COUNT:]
        screened = map_quantities(parallel_map, compute_diagnostics, draws, fit_indices, slowest)
        is_candidate &= is_converged(screened).all(axis=1)
    values = np.full((len(Diagnostics._fields), fit_indices.size, quantity_count), np.nan)
    if is_candidate.any():
        values[:, is_candidate] = map_quantities(
            parallel_map, compute_diagnostics, draws, fit_indices[is_candidate], quantities
        )
    return Diagnostics(*values), is_finite
