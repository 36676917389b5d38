"""The limits that this process's own cgroup sets, as in a Kubernetes pod or a Slurm job.

A limit may be set on any ancestor of the group. Both versions of cgroups are read.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For versions 2 and 1: the limit, the usage, and the line in memory.stat for the cold page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class MemoryLimit(NamedTuple):
    """One group's limit, and how much of it is free or holds only cold page cache."""

    total_bytes: int
    available_bytes: int


def memory_limits() -> Iterator[MemoryLimit]:
    for group in _groups("memory"):
        for limit_file, usage_file, cold in _MEMORY_FILES:
            # A group has the files of one version at most, and "max" means that it has no limit.
            with suppress(OSError, ValueError):
                limit, used = (int((group / x).read_text()) for x in (limit_file, usage_file))
                used -= _statistics(group / "memory.stat").get(cold, 0)
                yield MemoryLimit(limit, max(0, limit - used))


def cpu_quotas() -> Iterator[float]:
    """Yield how many CPUs' worth of time each group with a quota may use."""
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # A group has the files of one version at most, and "max" or -1 means no quota.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                if quota > 0:
                    yield quota / period


def cpu_seconds() -> float:
    """Return the CPU time that this process's group has used, or 0 if that is not counted."""
    for group in _groups("cpuacct"):
        # Each version has one of these, and neither exists for a group that cannot be seen.
        with suppress(OSError):
            return int((group / "cpuacct.usage").read_text()) / 1e9
        with suppress(OSError, KeyError):
            return _statistics(group / "cpu.stat")["usage_usec"] / 1e6
    return 0.0


def _groups(controller: str) -> list[Path]:
    """Return the folders of our group and its ancestors, innermost first.

    A container may have its own group mounted as the root, and the inner folders then do not exist.
    """
    paths: dict[str, str] = {}
    # A kernel without cgroups has no such file, and sets no limits.
    with suppress(FileNotFoundError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    # Version 2 has one hierarchy for all controllers, whose name is empty.
    hierarchy = controller if controller in paths else ""
    own = Path(paths.get(hierarchy, "").lstrip("/"))
    return [_ROOT / hierarchy / each for each in (own, *own.parents)]


def _statistics(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
