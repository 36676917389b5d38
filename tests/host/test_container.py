"""A pod with 4 of its host's 128 CPUs and 8 GiB of its terabyte, as its cgroup's files show it."""

import os
import time
from types import SimpleNamespace

import psutil
import pytest

from agentenv_gym.cluster import nodes
from agentenv_gym.host import container, cpu, memory
from agentenv_gym.sandbox.idling import memory_budget
from agentenv_gym.settings import Settings
from tests.support import printed_by, write_files

GIB = 1 << 30
V2 = {
    "cpu.max": "350000 100000",
    "memory.max": str(8 * GIB),
    "memory.current": str(5 * GIB),
    "memory.stat": f"anon 1\ninactive_file {2 * GIB}\n",
}
V1 = {
    "cpu/cpu.cfs_quota_us": "400000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": str(8 * GIB),
    "memory/memory.usage_in_bytes": str(5 * GIB),
    "memory/memory.stat": f"total_inactive_file {2 * GIB}\n",
}
UNLIMITED = V2 | {"cpu.max": "max 100000", "memory.max": "max"}


def inside(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.fixture
def in_group(tmp_path, monkeypatch):
    def enter(membership, files):
        write_files(tmp_path, files | {"membership": membership})
        cpu.count.cache_clear()
        memory.total_bytes.cache_clear()

    host = SimpleNamespace(total=1024 * GIB, available=900 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    monkeypatch.setattr(container, "_ROOT", tmp_path)
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    yield enter
    enter("", {})


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", V2),
        ("0::/pod/app\n", inside("pod", V2) | inside("pod/app", UNLIMITED)),
        ("4:memory:/not/mounted\n2:cpu,cpuacct:/not/mounted\n0::/\n", V1),
    ],
    ids=["its own group", "its parent", "version 1"],
)
def test_limits_come_from_the_cgroup(in_group, membership, files):
    in_group(membership, files)
    assert (cpu.count(), memory.total_bytes(), memory.available_bytes()) == (4, 8 * GIB, 5 * GIB)
    assert memory_budget.budget_bytes(Settings.load()) == 6 * GIB
    assert nodes._capacity_here(Settings.load().node).free_bytes == 5 * GIB


def test_without_limits_the_host_counts(in_group):
    in_group("0::/\n", UNLIMITED | {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"})
    assert (cpu.count(), memory.total_bytes()) == (128, 1024 * GIB)


def test_a_pod_that_uses_its_quota_has_no_idle_cpu_on_an_idle_host(in_group):
    def is_idle_after_using(seconds):
        in_group("0::/\n", V2 | {"cpu.stat": f"usage_usec {seconds * 10**6}\n"})
        time.sleep(1.1 * cpu._LOAD_SECONDS)
        return cpu.has_idle_cpu()

    is_idle_after_using(0)
    assert (is_idle_after_using(1000), is_idle_after_using(1000)) == (False, True)


def test_a_process_that_is_pinned_to_one_cpu_counts_one():
    code = """
    import os
    from agentenv_gym.host import cpu
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(cpu.count())
    """
    assert printed_by(code) == "1"
