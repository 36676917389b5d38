"""Holding a node's VMs to its memory budget. A start waits its turn while idle VMs make room."""

import time
from contextlib import suppress

from agentenv_gym.errors import LimitExceeded
from agentenv_gym.host import memory, metrics
from agentenv_gym.sandbox import ledger
from agentenv_gym.settings import Settings
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.slate import turn_at
from agentenv_gym.vmm.interface import Shape

_DEFAULT_SHARE = 0.75
# A new VM has touched little yet, so for a while it counts as this much at least.
_NEW_VM_BYTES, _NEW_SECONDS = 64 << 20, 3.0
# When the VMs were last measured, and what they held then plus all who were admitted since.
_SLATE = "admission"
_FRESH_SECONDS = 1.0
_RETRY_SECONDS = 0.05
# Room is made for several starts at a time.
_SLACK = 0.03


def budget_bytes(settings: Settings) -> int:
    given = settings.memory_budget_mib
    return given << 20 if given else int(memory.total_bytes() * _DEFAULT_SHARE)


def admit(settings: Settings, shape: Shape, entry: ledger.Entry) -> None:
    """Return once there is room for one more VM, which is then on the ledger."""
    if settings.memory_budget_mib and shape.memory_mib > settings.memory_budget_mib:
        raise LimitExceeded(
            f"a VM of {shape.memory_mib} MiB can never fit in "
            f"memory_budget_mib={settings.memory_budget_mib}"
        )
    room = budget_bytes(settings) - _NEW_VM_BYTES
    with turn_at(settings.cache_dir / _SLATE) as slate:
        measured, used = slate.read()
        if abs(time.time() - measured) > _FRESH_SECONDS or used > room:
            while (used := _make_room(settings, room)) > room:
                metrics.count("admission_wait_seconds", _RETRY_SECONDS)
                time.sleep(_RETRY_SECONDS)
            measured = time.time()
        entry.write("starting", shape)
        slate.write(measured, used + _NEW_VM_BYTES)


def relieve(settings: Settings) -> None:
    """Guests grow after they have been admitted. If they are over the budget, make room."""
    with suppress(OSError), turn_at(settings.cache_dir / _SLATE, wait=False) as slate:
        if abs(time.time() - slate.read()[0]) > _FRESH_SECONDS:
            slate.write(time.time(), _make_room(settings, budget_bytes(settings)))


def _make_room(settings: Settings, room: int) -> int:
    """Return what the VMs hold. If that is too much, ask for the longest idle to be suspended."""
    rows = (row for owner in ledger.owners(Cache.of(settings)) for row in ledger.rows(owner))
    held = {row: _held_by(row) for row in rows if row.tier != "suspended"}
    used = sum(held.values())
    excess = used - room * (1 - _SLACK) if used > room else 0
    # A paused VM has nothing to do, while a running one may have a job in the background.
    for row in sorted(held, key=lambda row: (row.tier != "paused", row.idle_since)):
        if excess > 0 and row.idle_since:
            row.ask_to_suspend()
            excess -= held[row]
    return used


def _held_by(row: ledger.Row) -> int:
    is_new = row.tier != "paused" and time.time() - row.since < _NEW_SECONDS
    least = _NEW_VM_BYTES if is_new or not row.pid else 0
    return max(least, memory.private_bytes(row.pid))
