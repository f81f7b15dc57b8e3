"""Algorithms that solve a problem in one compiled call."""

import abc
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxsel.runtime.algorithm import AbstractAlgorithm, Batch, FinishedItems
from jaxsel.runtime.backend import Backend
from jaxsel.runtime.compilation import CompiledFunction, stack_pytrees, vmap_over_batch
from jaxsel_kernels.padding import round_up_to_size_class
from jaxsel_kernels.status import Status

# On a CPU `jit` takes smaller NumPy arrays in every call faster than `device_put` takes them once.
MIN_CPU_TRANSFER_BYTES = 2**17


class SolverInput(NamedTuple):
    """One problem: the ``arguments`` of a fold or a block, and the ``data`` that several share.

    Items whose ``data`` is the same object transfer it to the device once.
    """

    data: PyTree
    arguments: PyTree = None


class AbstractSolver(AbstractAlgorithm):
    """A pure function of a ``SolverInput``. Hyperparameters are leaves; the rest is static."""

    # Whether a CPU parallelizes each operation, which suits a request for one large problem.
    uses_all_cores: ClassVar[bool] = False
    # Whether the problem is too ill-conditioned for float32, and is then solved on the host.
    requires_float64: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, data: Any, arguments: Any) -> tuple[PyTree, Int[Array, ""]]:
        """Return one problem's solution and its ``Status``. This is traced."""

    def configure(self, backend: Backend) -> Self:
        """Return the solver with the inner method and the tolerance that suit ``backend``."""
        return self

    def solve_stacked(
        self, batch: Batch, data: Sequence[PyTree], arguments: PyTree
    ) -> tuple[PyTree, np.ndarray]:
        """Return stacked solutions and statuses, given each item's data and stacked arguments."""
        if self.requires_float64:
            batch = batch._replace(backend=batch.backend.float64_backend)
        stacked_data, data_indices = _transfer_data(batch, data)
        solve_batch = _solve_on_all_cores if self.uses_all_cores else _solve_batch
        solver = self.configure(batch.backend)
        result = solve_batch(batch.backend, solver, stacked_data, data_indices, arguments)
        return batch.backend.transfer_to_host(result)

    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        arguments = stack_pytrees([item.arguments for item in batch.items])
        values, statuses = self.solve_stacked(batch, [item.data for item in batch.items], arguments)
        leaves, structure = jax.tree.flatten(values)
        yield {
            index: (
                Status(statuses[index]),
                jax.tree.unflatten(structure, [x[index] for x in leaves]),
            )
            for index in np.flatnonzero(batch.is_requested).tolist()
        }


def _transfer_data(batch: Batch, data: Sequence[PyTree]) -> tuple[PyTree, np.ndarray]:
    """Return the distinct objects in ``data``, stacked on the device, and each item's index."""
    distinct = {id(tree): tree for tree in data}
    identifiers, trees = list(distinct), list(distinct.values())
    cache_key = "solver data", batch.backend.device, batch.backend.dtype
    # Without the lock, every thread that starts a request would copy its data at the same time.
    with batch.cache.setdefault("solver data lock", threading.Lock()):
        if (entry := batch.cache.get(cache_key)) is None or list(map(id, entry[0])) != identifiers:
            # A partial batch is padded like a full one, so that both use one compiled program.
            count = math.ceil(len(trees) * len(batch.items) / len(set(map(id, batch.items))))
            padding = [trees[-1]] * (round_up_to_size_class(count, 1) - len(trees))
            # The entry keeps `trees` alive, so that no other object can take their identifiers.
            entry = trees, _transfer_unless_small(batch.backend, stack_pytrees(trees + padding))
            batch.cache[cache_key] = entry
    index_of = {identifier: index for index, identifier in enumerate(identifiers)}
    return entry[1], np.array([index_of[id(tree)] for tree in data], np.int32)


def _transfer_unless_small(backend: Backend, tree: PyTree) -> PyTree:
    is_small = sum(x.nbytes for x in jax.tree.leaves(tree)) < MIN_CPU_TRANSFER_BYTES
    return backend.transfer_to_device(tree, skips_numpy=is_small and not backend.is_accelerator)


@CompiledFunction
def _solve_batch(
    solver: AbstractSolver, data: PyTree, data_indices: Array, arguments: PyTree
) -> tuple[PyTree, Array]:
    def solve(index: Array, item_arguments: PyTree) -> tuple[PyTree, Array]:
        # A static index keeps a single data set unbatched under vmap.
        item_data = jax.tree.map(lambda x: x[0] if len(x) == 1 else x[index], data)
        return solver.solve(item_data, item_arguments)

    return vmap_over_batch(solve)(data_indices, arguments)


_solve_on_all_cores = CompiledFunction(_solve_batch.function, uses_all_cores=True)
