"""How much memory this host has, and how much a process holds, by the kernel's own count."""

import functools
import mmap
import re
from contextlib import suppress
from pathlib import Path

import psutil

from agentenv_gym.host import container


@functools.cache
def total_bytes() -> int:
    """Return the host's memory, or the limit of this process's cgroup if that is less."""
    limits = [each.total_bytes for each in container.memory_limits()]
    return min([int(psutil.virtual_memory().total), *limits])


def available_bytes() -> int:
    """Return how much more memory this process and its children could take."""
    limits = [each.available_bytes for each in container.memory_limits()]
    return min([int(psutil.virtual_memory().available), *limits])


def private_bytes(pid: int) -> int:
    """Return the memory that no file backs, which the kernel cannot take back. This is quick."""
    # A process that has exited uses no memory.
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(200).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0


def proportional_bytes(pid: int) -> int:
    """Return all resident memory, with each shared page split among those that map it."""
    # The process may have exited, or belong to a user whose smaps we may not read.
    with suppress(OSError):
        found = re.search(rb"\nPss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        return int(found[1]) << 10 if found else 0
    return private_bytes(pid)
