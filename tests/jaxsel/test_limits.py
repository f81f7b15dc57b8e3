"""Memory and CPU limits, from mock cgroup files on a mock host with 64 cores and 500 GiB."""

import os
from types import SimpleNamespace

import psutil
import pytest

from jaxsel import limits
from jaxsel.memory import get_free_bytes

GIB = 2**30
JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.fixture(autouse=True)
def write_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GIB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(limits, "_read_cpu_quotas", limits._read_cpu_quotas.__wrapped__)

    def write_files(membership, files):
        for path, content in (files | {"membership": membership}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{content}\n")

    return write_files


def test_a_system_without_cgroups_has_the_hosts_resources():
    assert (get_free_bytes(), limits.count_cores()) == (500 * GIB, 64)


@pytest.mark.parametrize(
    ("membership", "files", "expected_gib"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 500),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 7 * GIB}, 1),
        ("0::/", {"memory.max": "max", "memory.high": 4 * GIB, "memory.current": 5 * GIB}, 0),
        (
            "0::/",
            {
                "memory.max": 8 * GIB,
                "memory.current": 8 * GIB,
                "memory.stat": f"anon {GIB}\nactive_file {2 * GIB}\ninactive_file {5 * GIB}",
            },
            7,
        ),
        (
            f"0::/{JOB}/step_0/task_0",
            {
                f"{JOB}/memory.max": 4 * GIB,
                f"{JOB}/memory.current": GIB,
                f"{JOB}/step_0/memory.max": 6 * GIB,
                f"{JOB}/step_0/task_0/memory.max": "max",
            },
            3,
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_7/memory.limit_in_bytes": 4 * GIB,
                "memory/slurm/job_7/memory.usage_in_bytes": 3 * GIB,
                "memory/slurm/job_7/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            2,
        ),
        # Docker with cgroup v1 mounts the container's cgroup as the root.
        ("4:memory:/docker/0a1b", {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_free_memory_follows_the_tightest_cgroup(write_cgroup, membership, files, expected_gib):
    write_cgroup(membership, files)
    assert get_free_bytes() == expected_gib * GIB


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("5:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("5:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_the_core_count_follows_the_cpu_quota(write_cgroup, membership, files, expected):
    write_cgroup(membership, files)
    assert limits.count_cores() == expected


@pytest.mark.parametrize(
    ("variables", "expected_gib", "expected_cores"),
    [
        ({"MEM_PER_NODE": 4096, "CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2}, 3, 2),
        ({"MEM_PER_CPU": 1024, "CPUS_ON_NODE": 8}, 7, 8),
        ({"MEM_PER_NODE": 0}, 500, 64),
    ],
)
def test_slurm_limits_apply_without_cgroups(monkeypatch, variables, expected_gib, expected_cores):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (get_free_bytes(), limits.count_cores()) == (expected_gib * GIB, expected_cores)


def test_a_device_that_reports_no_limit_uses_the_hosts_memory():
    statistics = {"bytes_limit": 0, "bytes_in_use": 4096}
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: statistics)
    assert get_free_bytes(device) == 500 * GIB
