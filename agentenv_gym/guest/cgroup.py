"""The control groups that hold the containers' processes."""

import os
import time
from contextlib import suppress

from .linux import write_value

_TOP = "/sys/fs/cgroup"
_AGENT_RESERVE_BYTES = 32 << 20
_MIN_PROCESSES = 512
_STOP_SECONDS = 10.0


class Group:
    """One container's group, with limits that leave the agent enough memory, processes and CPU."""

    def __init__(self, name: str) -> None:
        self.path = self._members = f"{_TOP}/container-{name}"
        memory = _table("/proc/meminfo")["MemAvailable:"] * 1024 - _AGENT_RESERVE_BYTES
        write_value(f"{_TOP}/cgroup.subtree_control", "+cpu +memory +pids")
        os.mkdir(self.path)
        write_value(f"{self.path}/memory.max", memory)
        write_value(f"{self.path}/pids.max", max(_MIN_PROCESSES, memory >> 20))

    def allow_subgroups(self) -> None:
        """Have later processes join a subgroup, since a group cannot hold both them and groups."""
        self._members = f"{self.path}/init"
        os.mkdir(self._members)
        write_value(f"{self.path}/cgroup.subtree_control", "+cpu +memory +pids")

    def join(self) -> None:
        write_value(f"{self._members}/cgroup.procs", 0)

    def lower_memory_limit(self, size: int) -> None:
        with open(f"{self.path}/memory.max") as file:
            write_value(file.name, min(size, int(file.read())))

    def out_of_memory_kills(self) -> int:
        return _table(f"{self.path}/memory.events")["oom_kill"]

    def threads(self) -> list[int]:
        is_flat = self._members == self.path
        found: list[int] = []
        for folder in [self.path] if is_flat else (each[0] for each in os.walk(self.path)):
            # A subgroup may be removed meanwhile.
            with suppress(OSError), open(f"{folder}/cgroup.threads", "rb", buffering=0) as file:
                found += map(int, file.readall().split())
        return found

    def cpu_seconds(self) -> float:
        return _table(f"{self.path}/cpu.stat")["usage_usec"] / 1e6

    def cold_cache_bytes(self) -> int:
        return _table(f"{self.path}/memory.stat")["inactive_file"]

    def drop_cache(self, size: int) -> None:
        """Free about this much of the page cache, coldest first."""
        os.sync()
        # The kernel returns EAGAIN if it freed less than was asked for.
        with suppress(BlockingIOError):
            write_value(f"{self.path}/memory.reclaim", size)

    def freeze(self) -> None:
        write_value(f"{self.path}/cgroup.freeze", 1)
        self._await_event("frozen", 1)

    def thaw(self) -> None:
        write_value(f"{self.path}/cgroup.freeze", 0)

    def kill(self) -> None:
        write_value(f"{self.path}/cgroup.kill", 1)
        self._await_event("populated", 0)

    def _await_event(self, name: str, value: int) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        while _table(f"{self.path}/cgroup.events")[name] != value:
            if time.monotonic() > deadline:
                self.thaw()
                raise TimeoutError(f"the processes cannot be stopped within {_STOP_SECONDS:g} s")
            time.sleep(0.005)


def _table(path: str) -> dict[str, int]:
    with open(path) as file:
        return {name: int(value) for name, value, *_ in map(str.split, file)}
