"""How many replicates to fit at once, from the memory that is free."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxsel.data.design import MARKER_COPIES
from jaxsel.memory import USABLE_FRACTION, check_memory, get_free_bytes
from jaxsel.runtime.backend import Backend, find_devices
from jaxsel.runtime.method_protocol import BYTES_PER_LABEL
from jaxsel.sweeps.custom import UserMethodAdapter
from jaxsel.sweeps.method_groups import plan_threads
from jaxsel.sweeps.study import Scenario, Study

# A larger batch fills a device no better, and leaves no other batch to overlap with it.
MAX_BATCH_SIZE = 400
# For a user's generator, whose tables have no size until they exist.
UNKNOWN_SIZE_BATCH_SIZE = 32
# Concurrent batches on one accelerator, so that it computes while others compile or are scored.
OVERLAPPING_BATCHES = 3


class Resources(NamedTuple):
    """The compute resources of one process.

    ``device_count`` counts accelerators if ``is_accelerator``, and otherwise cores. A batch's draws
    may be on the host, so ``free_bytes`` is the minimum of a device's memory and its host's.
    """

    device_count: int
    free_bytes: int
    is_accelerator: bool
    dtype: str


class BatchSizeEstimate(NamedTuple):
    """A scenario's replicates per batch, and the bytes that one needs, or 0 if unknown."""

    batch_size: int
    bytes_per_replicate: int

    @property
    def batch_bytes(self) -> int:
        """The memory of one batch, or 0 if it is unknown."""
        return self.batch_size * self.bytes_per_replicate


def get_local_resources(device: Any, dtype: Any) -> Resources:
    """Describe this process."""
    backend, device_count = Backend.choose(device, dtype), len(find_devices(device))
    if not backend.is_accelerator:
        return Resources(max(device_count, backend.threads), get_free_bytes(), False, backend.dtype)
    free_bytes = min(get_free_bytes(backend.device), get_free_bytes() // device_count)
    return Resources(device_count, free_bytes, True, backend.dtype)


def choose_batch_size(
    study: Study,
    scenario: Scenario,
    methods: Sequence[str],
    resources: Resources,
    batch_size: int | None,
    scenario_count: int = 1,
) -> BatchSizeEstimate:
    """Choose the batch size, or refuse a scenario of which not one replicate fits in memory.

    ``scenario_count`` scenarios of this one's shape share the batches.
    """
    job = f"One replicate with the parameters {scenario.values}"
    remedy = "Use fewer subjects, markers, visits or chains"
    simulator, resolved = scenario.simulator, [study.resolved_methods[name] for name in methods]
    row_count, column_count = map(int, simulator.table_shape or (0, 0))
    # A method's estimate may allocate per subject, so a lower bound is checked first.
    check_memory(job, BYTES_PER_LABEL * row_count, remedy, resources.free_bytes)
    table_bytes = simulator.estimate_bytes() + MARKER_COPIES * 8 * row_count * column_count
    method_bytes = {
        name: int(study.resolved_methods[name].estimate_bytes(simulator, table_bytes))
        for name in methods
    }
    check_memory(job, max(method_bytes.values()), remedy, resources.free_bytes)
    # The methods of a group share their largest arrays.
    required_bytes = sum(
        max(method_bytes[name] for group in groups for name in group)
        for groups in plan_threads(study, methods, resources.is_accelerator)
    )
    capacity = max(1, resources.free_bytes // max(required_bytes, 1))
    is_batched = not all(isinstance(method, UserMethodAdapter) for method in resolved)
    # On a CPU, one replicate fills a core, and its data stay in that core's cache.
    if batch_size is None and resources.is_accelerator and is_batched:
        max_size = MAX_BATCH_SIZE if required_bytes else UNKNOWN_SIZE_BATCH_SIZE
        max_size = max(1, min(int(USABLE_FRACTION * capacity / OVERLAPPING_BATCHES), max_size))
        # Equal batches, so that the last is not mostly padding, and enough for every device.
        case_count = scenario_count * study.replicates
        batches_per_device = math.ceil(case_count / max_size / resources.device_count)
        batch_size = math.ceil(case_count / (resources.device_count * batches_per_device))
    # The operating system kills a process that exceeds the host's memory, before any halving.
    return BatchSizeEstimate(min(batch_size or 1, capacity), required_bytes)


def choose_thread_count(resources: Resources, sizes: Sequence[BatchSizeEstimate]) -> int:
    """Return how many batches can run concurrently on this machine."""
    max_bytes = max([1, *(size.batch_bytes for size in sizes)])
    batch_count = max(1, int(USABLE_FRACTION * resources.free_bytes / max_bytes))
    if resources.is_accelerator:
        return resources.device_count * min(batch_count, OVERLAPPING_BATCHES)
    return min(resources.device_count, batch_count)
