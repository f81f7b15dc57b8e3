"""The limits on memory and CPUs that Linux, containers, Slurm and Dask set for this process.

psutil reports the whole host, and joblib and Dask read only the root cgroup or the process's own.
Slurm and systemd set their limits on a cgroup between the two.
"""

import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
MAPPINGS, MAX_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# A limit's file, the usage's file, and the prefix of the keys in memory.stat: cgroup v2, then v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# Dask's nanny kills a worker at this fraction of its memory_limit.
DASK_TERMINATE_FRACTION = 0.95


def get_available_bytes() -> int:
    """Return the host memory that this process can still allocate."""
    available = [psutil.virtual_memory().available, *_read_cgroup_available_bytes()]
    # Slurm also enforces its limits without cgroups, by polling. The unit is MiB; 0 is no limit.
    slurm_limit = _get_slurm_value("MEM_PER_NODE") or (
        _get_slurm_value("MEM_PER_CPU") * _get_slurm_value("CPUS_ON_NODE")
    )
    limits: list[float] = [slurm_limit * 2**20]
    if worker := _get_dask_worker():
        limits.append(DASK_TERMINATE_FRACTION * (worker.memory_manager.memory_limit or 0))
    available += [int(limit) - psutil.Process().memory_info().rss for limit in limits if limit]
    return max(0, min(available))


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    counts += _read_cpu_quotas()
    counts.append(_get_slurm_value("CPUS_PER_TASK") or _get_slurm_value("CPUS_ON_NODE"))
    if worker := _get_dask_worker():
        counts.append(worker.state.nthreads)
    return min(filter(None, counts), default=1)


def count_free_mappings() -> float:
    """Return how many more memory mappings Linux allows this process; elsewhere, infinity."""
    with suppress(OSError):
        return int(MAX_MAPPINGS.read_bytes()) - MAPPINGS.read_bytes().count(b"\n")
    return math.inf


# Reading these files takes half a millisecond, which a small fit would notice.
@functools.cache
def _read_cpu_quotas() -> tuple[int, ...]:
    quotas = []
    for directory in _find_cgroup_directories("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return tuple(quotas)


def _read_cgroup_available_bytes() -> Iterator[int]:
    for directory in _find_cgroup_directories("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            for limit in _read_integers(directory, limit_file):
                words = _read_words(directory / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=True))
                # The usage includes the page cache, which the kernel reclaims on demand.
                page_cache = sum(
                    int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file")
                )
                yield limit - sum(_read_integers(directory, usage_file)) + page_cache


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and all its ancestors, whose limits apply too."""
    for line in _read_words(CGROUP_MEMBERSHIP):
        match line.split(":", 2):
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
                cgroup = PurePosixPath(path.lstrip("/"))
                yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_words(path: Path) -> list[str]:
    """Return an empty list for a file that this system or cgroup version does not have."""
    with suppress(OSError):
        return path.read_text("utf-8").split()
    return []


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Omit ``max`` and ``-1``, which both mean no limit."""
    words = (word for name in file_names for word in _read_words(directory / name))
    return [int(word) for word in words if word.isdigit()]


def _get_slurm_value(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


def _get_dask_worker() -> Any:
    """Return the worker whose task the current thread runs, or None. Dask is optional."""
    with suppress(KeyError, AttributeError, ValueError):
        return sys.modules["distributed"].get_worker()
    return None
