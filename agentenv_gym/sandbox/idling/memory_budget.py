"""Holding a node to its memory budget, and to a few starting VMs at a time.

All the processes that share a cache take part, through file locks and the node's table.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from agentenv_gym.errors import HostError, LimitExceeded
from agentenv_gym.host import cpu, memory, metrics, waiting
from agentenv_gym.sandbox.idling import node_table
from agentenv_gym.sandbox.idling.node_table import Row
from agentenv_gym.sandbox.idling.states import State
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.helper import client
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.local.usage_file import UsageFile, locked_usage_file
from agentenv_gym.vmm.interface import Shape

logger = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.75
# A new VM has touched little memory yet, so for a while it counts as this much at least.
_NEW_VM_BYTES, _NEW_SECONDS = 64 << 20, 3.0
# This file holds when the memory was last measured, and that sum plus the VMs admitted since.
_USAGE_FILE = "admission"
_FRESH_SECONDS = 1.0
_RETRY_SECONDS = 0.05
# This share more than is needed is freed, so that the next few starts need not wait.
_SLACK = 0.03
# A paused VM has nothing to do, while a running one may have a job in the background.
_EVICTION_ORDER: dict[str, int] = {State.STANDBY: 0, State.PAUSED: 1}
_STANDBY_SHARE = 0.5
# However much the actors and the file helper hold, this share of the budget is left for VMs.
_LEAST_SHARE_FOR_VMS = 0.25
# Suspending VMs takes a while, so a start waits at least this long, whatever `outage_timeout` is.
_LEAST_WAIT_SECONDS = 60.0
_REPORT_WAIT_SECONDS = 5.0
# Starts share the CPUs and the file helper, so too many at once would all miss their deadlines.
_STARTS_PER_CPU = 4
# A start that takes longer is probably waiting for a store, and its permit goes to another.
_PERMIT_SECONDS = 15.0
_START_RETRY_SECONDS = 0.005


def budget_bytes(node: NodeSettings) -> int:
    given = node.memory_budget_mib
    return given << 20 if given else int(memory.total_bytes() * _DEFAULT_SHARE)


@contextmanager
def admitted(
    node: NodeSettings, shape: Shape, on_admission: Callable[[Shape], None]
) -> Iterator[None]:
    """Wait until there is room for one more VM. Start it inside the block.

    `on_admission` must put the VM in the node's table. It is called before any other process can
    count the memory again. If no room comes free in time, this raises `HostError`.
    """
    if node.memory_budget_mib and shape.memory_mib > node.memory_budget_mib:
        raise LimitExceeded(
            f"a VM of {shape.memory_mib} MiB can never fit in "
            f"memory_budget_mib={node.memory_budget_mib}: raise that, or lower memory_mib"
        )
    room, started = budget_bytes(node) - _NEW_VM_BYTES, time.monotonic()
    with ExitStack() as permit:
        while True:
            # The lock is given up between tries, so that a start with a larger budget can pass.
            with locked_usage_file(node.cache_dir / _USAGE_FILE) as usage:
                _take_start_permit(node, permit)
                measured, used = _measure(node, usage, room)
                if used <= room:
                    on_admission(shape)
                    usage.write(measured, used + _NEW_VM_BYTES)
                    break
            permit.close()
            _check_wait(node, used, time.monotonic() - started)
            _wait(_RETRY_SECONDS)
        yield


def enforce(node: NodeSettings) -> None:
    """Ask for idle VMs to be suspended if the guests have grown past the budget."""
    # If another process holds the file, it is doing the same. Any other error is met again soon.
    with suppress(OSError), locked_usage_file(node.cache_dir / _USAGE_FILE, wait=False) as usage:
        if abs(time.time() - usage.read()[0]) > _FRESH_SECONDS:
            usage.write(time.time(), _make_room(node, budget_bytes(node)))


def has_room_to_spare(node: NodeSettings) -> bool:
    """Tell whether a VM that nobody needs yet may start."""
    # If the file is locked, a VM that is needed is about to start.
    with suppress(OSError), locked_usage_file(node.cache_dir / _USAGE_FILE, wait=False) as usage:
        return usage.read()[1] + _NEW_VM_BYTES <= _STANDBY_SHARE * budget_bytes(node)
    return False


def _measure(node: NodeSettings, usage: UsageFile, room: int) -> tuple[float, float]:
    """Return when the memory in use was measured, and its bytes. All who wait share one scan."""
    measured, used = usage.read()
    if abs(time.time() - measured) > (_RETRY_SECONDS if used > room else _FRESH_SECONDS):
        used, measured = _make_room(node, room), time.time()
        usage.write(measured, used)
    return measured, used


def _check_wait(node: NodeSettings, used: float, seconds: float) -> None:
    """Log a long wait for memory, and raise once it is too long."""
    situation = (
        f"this node's VMs, actors and file helper hold {used / 2**20:.0f} MiB of its budget of "
        f"{budget_bytes(node) >> 20} MiB, and only an idle VM can be suspended"
    )
    if seconds > max(node.outage_timeout, _LEAST_WAIT_SECONDS):
        raise HostError(
            f"a VM has waited {seconds:.0f} s for memory: {situation}. Raise memory_budget_mib, "
            "or run fewer VMs at once."
        )
    if seconds > _REPORT_WAIT_SECONDS and waiting.is_time_to_warn("memory"):
        logger.warning("A VM is waiting for memory: %s.", situation)


def _take_start_permit(node: NodeSettings, held: ExitStack) -> None:
    """Lock one of the files that together act as a semaphore for the whole node."""
    paths = [node.cache_dir / f"{_USAGE_FILE}-{n}" for n in range(_STARTS_PER_CPU * cpu.count())]
    while True:
        for path in paths:
            try:
                held.enter_context(locked_usage_file(path, wait=False))
                path.touch()
                return
            except BlockingIOError:
                if abs(time.time() - path.stat().st_mtime) > _PERMIT_SECONDS:
                    path.unlink()
        _wait(_START_RETRY_SECONDS)


def _wait(seconds: float) -> None:
    metrics.count("admission_wait_seconds", seconds)
    time.sleep(seconds)


def _make_room(node: NodeSettings, room: int) -> int:
    """Return the bytes in use on the node. If that is past `room`, ask idle VMs to suspend."""
    rows = node_table.node_rows(Cache.of(node))
    held = {row: _held_by(row) for row in rows if row.state != State.SUSPENDED}
    used = sum(held.values()) + _overhead(node)
    excess = used - room * (1 - _SLACK) if used > room else 0
    now = time.time()

    def rank(row: Row) -> tuple[int, float]:
        # Evict by idle time multiplied by memory. By time alone, envs that step in turn would each
        # lose their VM just before they need it. A restored VM uses less memory than before, so
        # suspending the large ones once avoids that thrashing.
        return _EVICTION_ORDER.get(row.state, 2), (row.idle_since - now) * held[row]

    for row in sorted(held, key=rank):
        if excess > 0 and row.idle_since:
            row.ask_to_suspend()
            excess -= held[row]
    return used


def _overhead(node: NodeSettings) -> int:
    """Return the bytes that the actors and the file helpers hold, as far as they count."""
    cache, budget = Cache.of(node), budget_bytes(node)
    pids = *node_table.actors(cache), *client.running_helpers(cache).values()
    held = sum(map(memory.private_bytes, pids))
    most = budget - max(int(budget * _LEAST_SHARE_FOR_VMS), 2 * _NEW_VM_BYTES)
    if held > most and waiting.is_time_to_warn("overhead"):
        logger.warning(
            "Actors and the file helper hold %d MiB, which leaves little of the memory budget of "
            "%d MiB for VMs. Raise memory_budget_mib or vms_per_actor.",
            held >> 20,
            budget >> 20,
        )
    return min(held, most)


def _held_by(row: Row) -> int:
    is_active = row.state in (State.STARTING, State.RUNNING)
    is_new = is_active and time.time() - row.admitted_at < _NEW_SECONDS
    least = _NEW_VM_BYTES if is_new or not row.pid else 0
    return max(least, memory.private_bytes(row.pid))
