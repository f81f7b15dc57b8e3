"""The solver of blocks of markers, each of which is read only when it is run."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsel.differential.layout import ModelArrays
from jaxsel.differential.markers import MarkerBlock, MarkerStatus
from jaxsel.runtime.algorithm import Batch, Cost, FinishedItems, get_shape_key
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.solver import AbstractSolver, SolverInput
from jaxsel_kernels.differential.fit import Estimates, Markers, fit_markers
from jaxsel_kernels.differential.likelihood import VarianceModel
from jaxsel_kernels.differential.optimizer import MAX_CONVERGED_DECREMENT
from jaxsel_kernels.differential.reduction import Layout
from jaxsel_kernels.status import get_solver_status

BLOCK_ELEMENTS = 2_000_000
BYTES_PER_ELEMENT = 160
# The markers of one step stay in a CPU's cache, and wait only for the slowest of them.
CPU_STEP_ELEMENTS = 65_000
MIN_STEP_SIZE, MAX_STEP_SIZE = 8, 128
ACCELERATOR_BLOCK_STEPS = 4


class BlockInput(NamedTuple):
    """A block that is padded to ``size`` markers. ``data`` is shared by a fit's blocks."""

    data: tuple[Layout, VarianceModel | None]
    row_indices: np.ndarray
    size: int
    read: Callable[[], MarkerBlock]


def count_marker_elements(layout: Layout, model: VarianceModel | None) -> int:
    """Return about how many array elements one marker takes in the kernel."""
    unit_count, _, q = layout.random.shape
    columns = layout.fixed.shape[-1] + layout.crossed.shape[-1] + 1
    parameter_count = 0 if model is None else len(model.unit_basis)
    matrices = (1 + parameter_count + q**2) * columns**2 + q**4
    return layout.row_mask.size + unit_count * q * (columns + q) + matrices


def choose_block_size(arrays: ModelArrays, marker_count: int) -> int:
    """Return the number of markers in a block: a power of two, so that few sizes are compiled."""
    max_size = BLOCK_ELEMENTS // count_marker_elements(arrays.layout, arrays.model)
    return max(_floor_to_power_of_two(min(max_size, 2 * marker_count - 1)), MIN_STEP_SIZE)


def _floor_to_power_of_two(size: int) -> int:
    return 1 << max(size, 1).bit_length() - 1


class DifferentialSolver(AbstractSolver):
    """Fits a ``BlockInput``. Its solution is the ``MarkerBlock`` and its ``Estimates``."""

    requires_float64: ClassVar[bool] = True

    uses_kenward_roger: bool = eqx.field(static=True)
    is_accelerator: bool = eqx.field(static=True, default=False)

    def configure(self, backend: Backend) -> Self:
        return dataclasses.replace(self, is_accelerator=backend.is_accelerator)

    def get_batch_key(self, item: BlockInput) -> Hashable:
        return get_shape_key(item.data), item.size

    def estimate_cost(self, item: BlockInput) -> Cost:
        element_count = item.size * count_marker_elements(*item.data)
        return Cost(
            element_count / 4,
            BYTES_PER_ELEMENT * element_count,
            description="The mixed models",
            remedy="Use fewer covariates or random groups",
        )

    def solve(
        self, data: tuple[Layout, VarianceModel | None], markers: Markers
    ) -> tuple[Estimates, Array]:
        """Fit ``markers``, whose arrays have the markers first."""
        marker_count = step_size = len(markers.values)
        if not self.is_accelerator:
            max_size = CPU_STEP_ELEMENTS // count_marker_elements(*data)
            max_size = min(max(max_size, MIN_STEP_SIZE), MAX_STEP_SIZE, marker_count)
            step_size = _floor_to_power_of_two(max_size)
        fit = partial(
            fit_markers,
            *data,
            uses_kenward_roger=self.uses_kenward_roger,
            block_steps=ACCELERATOR_BLOCK_STEPS if self.is_accelerator else 1,
        )

        def join_steps(values: Array) -> Array:
            if values.shape[-1] == 1:
                return values[0]
            return jnp.moveaxis(values, 0, -2).reshape(*values.shape[1:-1], marker_count)

        steps = jax.tree.map(lambda x: x.reshape(-1, step_size, *x.shape[1:]), markers)
        fits = jax.lax.map(lambda step: fit(jax.tree.map(jnp.transpose, step)), steps)
        estimates = jax.tree.map(join_steps, fits)
        decrement = jnp.nan_to_num(estimates.decrement).max()
        return estimates, get_solver_status(decrement, MAX_CONVERGED_DECREMENT)

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        items = batch.items[: batch.is_requested.sum()]
        blocks = [item.read() for item in items]
        # Stacked items need the same arrays, so one item's need applies to all.
        has_limits = any(block.limits is not None for block in blocks)
        has_weights = has_limits or any(
            x.weights is not None or x.is_missing[x.statuses == MarkerStatus.OK].any()
            for x in blocks
        )
        inputs = [
            SolverInput(item.data, _arrange_block(item, block, has_weights, has_limits))
            for item, block in zip(items, blocks, strict=True)
        ]
        inputs += inputs[-1:] * (len(batch.items) - len(items))
        for finished in super().run_chunks(batch._replace(items=inputs)):
            yield {
                index: (status, (blocks[index], _finish_fit(fit, blocks[index])))
                for index, (status, fit) in finished.items()
            }


def _arrange_block(
    item: BlockInput, block: MarkerBlock, has_weights: bool, has_limits: bool
) -> Markers:
    """Put a block in the layout's rows, with zeros for the markers that are not fitted."""
    count, row_indices = len(block.values), item.row_indices

    def arrange(values: np.ndarray) -> Any:
        arranged = np.zeros((item.size, row_indices.size), values.dtype)
        values.take(row_indices, 1, arranged[:count], "clip")
        arranged[:count][block.statuses != MarkerStatus.OK] = 0
        return arranged

    weights = arrange(~block.is_missing) & item.data[0].row_mask.ravel() if has_weights else None
    if block.weights is not None:
        weights = weights * arrange(block.weights / block.weights.mean(axis=1, keepdims=True))
    limits: Any = np.full(item.size, -np.inf)
    if block.limits is not None:
        limits[:count] = block.limits
    return Markers(arrange(block.values), weights, limits if has_limits else None)


def _finish_fit(fit: Estimates, block: MarkerBlock) -> Estimates:
    """Drop the padding, and refer ``unscaled`` to the weights as they were given."""
    fit = jax.tree.map(lambda x: x[..., : len(block.values)], fit)
    if block.weights is None:
        return fit
    return fit._replace(unscaled=fit.unscaled / block.weights.mean(axis=1))
