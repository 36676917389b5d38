"""Limits on a VMM's memory, CPU and processes, where cgroup v2 lets us set them."""

import functools
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_PREFIX = "agentenv"
_PERIOD_MICROSECONDS = 100_000


@functools.cache
def home() -> Path | None:
    """Return our own group or its parent, whichever may have children with a memory limit."""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = _ROOT / next(line[4:] for line in lines if line.startswith("0::/"))
        for group in (own, own.parent) if own != _ROOT else (own,):
            is_ours = os.access(group / "cgroup.procs", os.W_OK)
            if is_ours and "memory" in controllers(group):
                _sweep(group)
                return group
    return None


def controllers(group: Path) -> list[str]:
    return (group / "cgroup.subtree_control").read_text().split()


@contextmanager
def limiting(memory_bytes: int, cpus: int, processes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that puts a process under these limits, or as many as can be had."""
    parent = home()
    if parent is None:
        yield lambda pid: None
        return
    group = parent / f"{_PREFIX}-{os.getpid()}-{secrets.token_hex(4)}"
    quota = f"{cpus * _PERIOD_MICROSECONDS} {_PERIOD_MICROSECONDS}"
    with suppress(OSError):
        group.mkdir()
    for name, value in {
        "memory.max": memory_bytes,
        "cpu.max": quota,
        "pids.max": processes,
    }.items():
        _set(group / name, value)
    try:
        yield functools.partial(_set, group / "cgroup.procs")
    finally:
        with suppress(OSError):
            group.rmdir()


def _set(file: Path, value: object) -> None:
    with suppress(OSError):
        file.write_text(str(value))


def _sweep(parent: Path) -> None:
    """Remove the groups that killed processes left. One that holds a process refuses."""
    for group in parent.glob(f"{_PREFIX}-*-*"):
        if not Path("/proc", group.name.split("-")[1]).exists():
            with suppress(OSError):
                group.rmdir()
