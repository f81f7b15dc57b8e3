"""The array-level interface that every sampler and solver implements for ``run_batch``."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxsel.runtime.backend import Backend, ParallelMap
from jaxsel.runtime.callback import SamplingCallback
from jaxsel_kernels.status import Status


class Cost(NamedTuple):
    """What one problem needs, from which ``run_batch`` chooses the device and the batch size.

    Attributes
    ----------
    workload
        The number of array elements that one step reads, weighted so that a first call takes a CPU
        and an accelerator about equally long at ``MIN_ACCELERATOR_WORKLOAD``. The weights come from
        ``scripts/count_device_choice.py``.
    peak_bytes
        The peak memory.
    thread_count
        The number of CPU threads that the problem can keep busy.
    description, remedy
        For the error that refuses a problem whose ``peak_bytes`` exceed the free memory.
    max_concurrency
        The most problems that a CPU solves at once, or 0 for no limit.
    shared_bytes
        The part of ``peak_bytes`` that consecutive items with equal ``get_data_key`` share.
    """

    workload: float
    peak_bytes: float
    thread_count: int = 1
    description: str = "The fit"
    remedy: str = "Use fewer markers"
    max_concurrency: int = 0
    shared_bytes: float = 0


class Batch(NamedTuple):
    """Problems of one shape, to be solved in the same compiled calls.

    Attributes
    ----------
    items
        Each problem's data. The last is repeated as padding, so that few sizes are compiled.
    is_requested
        Which items need a solution: false for padding, and for those that are already solved.
    backend, parallel_map
        The device and precision, and a ``map`` over the host threads that this batch may use.
    callback
        Reports the progress of a sampler, and saves its checkpoints.
    cache
        Device arrays that later batches of the same ``Executor`` may reuse.
    """

    items: Sequence[Any]
    is_requested: np.ndarray
    backend: Backend
    parallel_map: ParallelMap
    callback: SamplingCallback
    cache: dict[Hashable, Any]


class Solution(NamedTuple):
    """One problem's host arrays, the algorithm or fallback that computed them, and their dtype."""

    status: Status
    value: Any
    algorithm: Any
    dtype: str


# The status and value of the problems that ended in one chunk, by index in the batch.
FinishedItems = Mapping[int, tuple[Status, Any]]


class AbstractAlgorithm(eqx.Module):
    """A sampler or solver. Requests with equal algorithms and equal shapes share a batch."""

    # Algorithms are host objects. Equinox would build a pytree for each access to a method.
    __getattribute__ = object.__getattribute__

    @abc.abstractmethod
    def estimate_cost(self, item: Any) -> Cost:
        """Return what solving one item needs."""

    @abc.abstractmethod
    def run_chunks(self, batch: Batch) -> Iterator[FinishedItems]:
        """Solve the requested items, yielding after each bounded chunk of work."""

    def get_batch_key(self, item: Any) -> Hashable:
        """Return a value that is equal for the items that can be stacked."""
        return get_shape_key(item)

    def get_data_key(self, item: Any) -> Hashable:
        """Return a value that is equal for the items that have one data set, or None."""
        return None

    def specialize(self, backend: Backend, max_copies: int) -> Self:
        """Return the algorithm for the chosen device, which has room for ``max_copies`` of an item.

        That exceeds 1 only for a lone item outside a sweep.
        """
        return self

    def get_fallback(self) -> "AbstractAlgorithm | None":
        """Return the algorithm for the items whose status is ``NEEDS_FALLBACK``."""
        return None


def get_shape_key(tree: PyTree) -> Hashable:
    """Return the structure of a pytree and the shapes of its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))
