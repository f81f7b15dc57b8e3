"""Testing markers in blocks of a few standard shapes, each of which is read only when it is run."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsel.runtime.algorithm import Batch, Cost, FinishedItems, get_shape_key
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.screening.tests import MarkerTest
from jaxsel_kernels.status import Status, get_solver_status

# The elements of one block. An accelerator takes many blocks in one call.
BLOCK_ELEMENTS = 1_000_000
# The peak memory per element of a block, with its copies and the kernels' temporary arrays.
BYTES_PER_ELEMENT = 160

# Maps marker indices to the indices that are to be tested, and their values, markers first.
BlockReader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class BlockInput(NamedTuple):
    """One block: the ``data`` that its markers share, and its ``shape`` after padding.

    ``read`` returns its markers' indices and values. The response in ``data`` was divided by
    ``response_scale``.
    """

    data: PyTree
    response_scale: float
    shape: tuple[int, ...]
    read: Callable[[], tuple[np.ndarray, np.ndarray]]


class BlockResult(NamedTuple):
    """The tests of the markers at ``indices``, in the user's units."""

    indices: np.ndarray
    test: MarkerTest


class AbstractBlockScreen(AbstractSolver):
    """Tests the markers of a ``BlockInput``. Its solution is a ``BlockResult``, or None if empty.

    Blocks are read by the threads that run them, so that reading is parallel and memory is bounded.
    """

    def scale_values(self, values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values for ``solve``, and the factor by which each marker was multiplied."""
        return values, np.ones(len(values))

    def get_batch_key(self, item: BlockInput) -> Hashable:
        return get_shape_key(item.data), item.shape

    def estimate_cost(self, item: BlockInput) -> Cost:
        element_count = math.prod(item.shape)
        return Cost(element_count, BYTES_PER_ELEMENT * element_count, description="The screen")

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        items = batch.items[: batch.is_requested.sum()]
        inputs, indices, units = zip(
            *(self._load_block(item, batch.backend.dtype) for item in items), strict=True
        )
        if not any(map(len, indices)):
            yield dict.fromkeys(range(len(items)), (Status.CONVERGED, None))
            return
        inputs += inputs[-1:] * (len(batch.items) - len(items))
        for finished in super().run_chunks(batch._replace(items=inputs)):
            yield {
                index: (status, _create_result(indices[index], test, units[index]))
                for index, (status, test) in finished.items()
            }

    def _load_block(
        self, item: BlockInput, dtype: str
    ) -> tuple[SolverInput, np.ndarray, np.ndarray]:
        indices, values = item.read()
        padded, row_count = np.zeros(item.shape), values.shape[-1]
        values = values.reshape(len(indices), *item.shape[1:-1], row_count)
        padded[: len(indices), ..., :row_count], units = self.scale_values(values, dtype)
        return SolverInput(item.data, padded), indices, item.response_scale * units


def _create_result(indices: np.ndarray, padded_test: MarkerTest, units: np.ndarray) -> BlockResult:
    test = jax.tree.map(lambda x: x[: len(indices)], padded_test)
    return BlockResult(indices, test.rescale(units))


def get_block_status(test: MarkerTest) -> Array:
    """Return ``MAX_STEPS`` if the fit of any marker but padding has not converged."""
    return get_solver_status(jnp.sum(~test.converged & (test.unique > 0)), 0)


def compute_block_size(marker_count: int, elements_per_marker: int) -> int:
    """Return the standard size that divides the markers into the fewest blocks."""
    block_count = math.ceil(marker_count * elements_per_marker / BLOCK_ELEMENTS)
    return round_up_to_size_class(math.ceil(marker_count / block_count), 4)


def split_indices(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Split ``indices`` into blocks of ``size``. The last may be shorter."""
    return np.split(indices, range(size, len(indices), size))


def create_block_inputs(
    data: PyTree,
    response_scale: float,
    indices: np.ndarray,
    marker_shape: tuple[int, ...],
    read: BlockReader,
    min_marker_count: int = 1,
) -> list[BlockInput]:
    """Divide the markers at ``indices``, padded to at least ``min_marker_count``, into blocks."""
    size = compute_block_size(max(len(indices), min_marker_count), math.prod(marker_shape))
    return [
        BlockInput(data, response_scale, (size, *marker_shape), partial(read, block_indices))
        for block_indices in split_indices(indices, size)
    ]


def centre_observed(values: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Centre along the last axis on the observed cells, and set the others to 0."""
    filled = np.where(is_observed, values, 0)
    counts = np.maximum(is_observed.sum(axis=-1, keepdims=True), 1)
    return filled - is_observed * (filled.sum(axis=-1, keepdims=True) / counts)
