"""Gathering what sandboxes were allocated and what they use, by the kernel's own accounting."""

import json
import os
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

import psutil

from agentenv_gym.host import memory, metrics
from agentenv_gym.host.metrics import Tally
from agentenv_gym.sandbox.idling import node_table
from agentenv_gym.sandbox.idling.states import State
from agentenv_gym.sandbox.idling.stats import Latency, Stats
from agentenv_gym.storage.helper import REPORT, client
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.stores import outages

ALLOCATED_CPU = "allocated_cpu_seconds"

Tallies = dict[str, Tally]
"""The counts of several processes, by host name and process id, so that none is added twice."""

_TIMED = ("step", "reset", "snapshot", "fork", "wake")
_MIB = 1 << 20


def publish(folder: Path) -> None:
    """Leave this process's tally in its scratch folder, for `of_node`."""
    metrics.write_report(folder / REPORT)


def of_this_process(cache: Cache) -> Tallies:
    """Return the tallies of this process, with its VMs, and of the file helper that it uses."""
    own = _of_owner(scratch.own_folder(cache.scratch_root), os.getpid(), metrics.tally())
    return own | _of_helper(client.home_of(cache))


def of_node(cache: Cache) -> Tallies:
    """Return the tallies of all the processes that share a cache."""
    found: Tallies = {}
    for folder in node_table.owners(cache):
        # A process may have just ended, or not have written its first report yet.
        with suppress(OSError, ValueError):
            found |= _of_owner(folder, *json.loads((folder / REPORT).read_bytes()))
    for home in client.running_helpers(cache):
        found |= _of_helper(home)
    return found


def summary(tallies: Tallies) -> Stats:
    """Add up the tallies, in the form that `stats()` returns."""
    total = Counter(metrics.added(*tallies.values()))
    return {
        "vms": {
            "running": int(total["running"]),
            "paused": int(total["paused"]),
            "suspended": int(total["suspended"]),
        },
        "standbys": {
            "ready": int(total["standby"]),
            "hits": int(total["standby_hits"]),
            "misses": int(total["standby_misses"]),
        },
        "cpu": {
            "allocated": int(total["vcpus"]),
            "allocated_seconds": round(total[ALLOCATED_CPU], 2),
            "used_seconds": round(total["cpu_seconds"], 2),
        },
        "memory": {
            "allocated_mib": int(total["memory_mib"]),
            "used_mib": round((total["vmm_bytes"] + total["own_bytes"]) / _MIB, 1),
            "vmm_mib": round(total["vmm_bytes"] / _MIB, 1),
            "wait_seconds": round(total["admission_wait_seconds"], 2),
        },
        "latency_ms": {name: cast(Latency, metrics.latency(total, name)) for name in _TIMED},
        "cache": {
            "hits": int(total["cache_hits"]),
            "misses": int(total["cache_misses"]),
            "fetched_bytes": int(total["cache_fetched_bytes"]),
        },
        "outages": {
            "waits": int(total[outages.WAITS]),
            "wait_seconds": round(total[outages.WAIT_SECONDS], 2),
        },
        "errors": {"env": int(total["env_errors"]), "guest": int(total["guest_errors"])},
    }


def _of_owner(folder: Path, pid: int, tally: Tally) -> Tallies:
    rows = list(node_table.rows(folder))
    vmms = [row.pid for row in rows if row.pid]
    in_use = [row for row in rows if not row.is_spare]
    states = Counter[str]("running" if x.state == State.STARTING else x.state for x in in_use)
    states["standby"] = sum(row.state == State.STANDBY for row in rows)
    sizes = {
        "vcpus": sum(row.vcpus for row in in_use),
        "memory_mib": sum(row.memory_mib for row in in_use),
        "vmm_bytes": sum(map(memory.proportional_bytes, vmms)),
    }
    return _named(pid, metrics.added(tally, states, sizes, _cpu_and_memory(pid, vmms)))


def _of_helper(home: Path) -> Tallies:
    # The helper runs only while there are VMs, and its report may be missing or left over.
    with suppress(OSError, ValueError, psutil.Error):
        pid, tally = json.loads((home / REPORT).read_bytes())
        if str(home) in psutil.Process(pid).cmdline():
            return _named(pid, metrics.added(tally, _cpu_and_memory(pid, ())))
    return {}


def _cpu_and_memory(pid: int, children: Iterable[int]) -> Tally:
    """Return a process's own memory, and its CPU time with that of its children, live or ended."""
    seconds = 0.0
    for each in pid, *children:
        # The time of a child that has just ended is in its parent's already.
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            seconds += sum(psutil.Process(each).cpu_times()[:4])
    return {"cpu_seconds": seconds, "own_bytes": memory.proportional_bytes(pid)}


def _named(pid: int, tally: Tally) -> Tallies:
    return {f"{socket.gethostname()}/{pid}": tally}
