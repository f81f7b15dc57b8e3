"""Where a batch runs, how many items one compiled call takes, and how many calls run at once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxsel.memory import MIN_CHECKED_BYTES, USABLE_FRACTION, check_memory, get_free_bytes
from jaxsel.runtime.algorithm import AbstractAlgorithm
from jaxsel.runtime.backend import Backend

# A part of a sweep's batch is padded to `batch_size` over a power of this.
PADDING_FACTOR = 4
# The memory that copies of a lone problem may take. It is a constant, not the free memory, because
# the number of copies changes the random draws.
LONE_PROBLEM_BYTES = 4 * 2**30


class BatchLimits(NamedTuple):
    """What the caller of an ``Executor`` requires.

    Attributes
    ----------
    batch_size
        The number of replicates in a full batch of a sweep, to which smaller ones are padded. None
        outside a sweep, where a lone item may use the whole device.
    is_checkpointed
        Whether each item runs alone, since a checkpoint holds the state of one item.
    """

    batch_size: int | None
    is_checkpointed: bool


class BatchPlan(NamedTuple):
    """Parts of ``size`` items run ``concurrency`` at a time, each with ``backend``'s threads."""

    algorithm: AbstractAlgorithm
    backend: Backend
    size: int
    concurrency: int


def plan_batch(
    algorithm: AbstractAlgorithm,
    items: Sequence[Any],
    fit_count: int,
    backend: Backend,
    limits: BatchLimits,
) -> BatchPlan:
    """Plan the ``items`` of ``fit_count`` fits, or refuse them if not even one fits in memory."""
    batch_size, cost = limits.batch_size or 1, algorithm.estimate_cost(items[0])
    data_keys = set(map(algorithm.get_data_key, items))
    sharing_count = 1 if None in data_keys else len(items) // len(data_keys)
    # Several methods' fits of one replicate count once towards `batch_size`.
    replicate_count = max(1, fit_count // sharing_count)
    items_per_replicate = len(items) / replicate_count
    item_count = math.ceil(items_per_replicate * _pad_count(replicate_count, batch_size))
    # A full batch decides the device, or the last fits of a sweep would be sampled differently.
    full_count = items_per_replicate * max(replicate_count, batch_size)
    if limits.is_checkpointed:
        item_count = full_count = 1
    chosen = backend.select_for_workload(full_count * cost.workload)
    is_lone = limits.batch_size is None and len(items) == 1
    max_copies = int(LONE_PROBLEM_BYTES / max(cost.peak_bytes, 1)) if is_lone else 1
    if (specialized := algorithm.specialize(chosen, max_copies)) is not algorithm:
        cost = specialized.estimate_cost(items[0])

    capacity = max(item_count, chosen.threads)
    if capacity * cost.peak_bytes > MIN_CHECKED_BYTES:
        free_bytes = get_free_bytes(chosen.device)
        check_memory(cost.description, cost.peak_bytes, cost.remedy, free_bytes)
        usable_bytes = USABLE_FRACTION * free_bytes
        if not chosen.is_accelerator or sharing_count * cost.peak_bytes > usable_bytes:
            sharing_count = 1
        item_bytes = cost.peak_bytes - cost.shared_bytes * (1 - 1 / sharing_count)
        capacity = max(1, int(usable_bytes / item_bytes))

    if chosen.is_accelerator:
        # Equal parts, each of whole groups of the items that share a data set.
        group_count = math.ceil(item_count / sharing_count)
        part_count = math.ceil(group_count / max(1, capacity // sharing_count))
        size, concurrency = min(item_count, sharing_count * math.ceil(group_count / part_count)), 1
    else:
        # On a CPU one problem fills a core, and a vmapped loop would wait for its slowest member.
        size = 1 if backend.is_accelerator else min(batch_size, item_count)
        max_counts = chosen.threads // cost.thread_count, capacity // size
        concurrency = min(*max_counts, math.ceil(len(items) / size))
        concurrency = max(1, min(concurrency, cost.max_concurrency or concurrency))
    threads = 1 if cost.thread_count == 1 else chosen.threads // concurrency
    return BatchPlan(specialized, dataclasses.replace(chosen, threads=threads), size, concurrency)


def _pad_count(replicate_count: int, batch_size: int) -> int:
    size = max(batch_size, replicate_count)
    while size > 1 and (smaller_size := math.ceil(size / PADDING_FACTOR)) >= replicate_count:
        size = smaller_size
    return size
