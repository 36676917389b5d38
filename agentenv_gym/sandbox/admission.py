"""Holding a node's VMs to its memory budget. A start waits its turn while idle VMs make room."""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agentenv_gym.errors import LimitExceeded
from agentenv_gym.host import memory, metrics
from agentenv_gym.sandbox import ledger
from agentenv_gym.settings import Settings
from agentenv_gym.storage.cache import Cache
from agentenv_gym.vmm.interface import Shape

_DEFAULT_SHARE = 0.75
# A new VM has touched little yet, so for a while it counts as this much at least.
_NEW_VM_BYTES, _NEW_SECONDS = 64 << 20, 3.0
# When the VMs were last measured, and what they held then plus all who were admitted since.
_ESTIMATE = struct.Struct("<dq")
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
    with _turn(settings, fcntl.LOCK_EX) as file:
        measured, used = _read(file)
        if abs(time.time() - measured) > _FRESH_SECONDS or used > room:
            while (used := _make_room(settings, room)) > room:
                metrics.count("admission_wait_seconds", _RETRY_SECONDS)
                time.sleep(_RETRY_SECONDS)
            measured = time.time()
        entry.write("starting", shape)
        _write(file, measured, used + _NEW_VM_BYTES)


def relieve(settings: Settings) -> None:
    """Guests grow after they have been admitted. If they are over the budget, make room."""
    with suppress(OSError), _turn(settings, fcntl.LOCK_EX | fcntl.LOCK_NB) as file:
        if abs(time.time() - _read(file)[0]) > _FRESH_SECONDS:
            _write(file, time.time(), _make_room(settings, budget_bytes(settings)))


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


@contextmanager
def _turn(settings: Settings, operation: int) -> Iterator[int]:
    file = os.open(settings.cache_dir / "admission", os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(file, operation)
        yield file
    finally:
        # A fork of this process may share the descriptor, and would keep the lock.
        fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)


def _read(file: int) -> tuple[float, int]:
    return _ESTIMATE.unpack(os.pread(file, _ESTIMATE.size, 0).ljust(_ESTIMATE.size, b"\0"))


def _write(file: int, measured: float, used: int) -> None:
    with suppress(OSError):
        os.pwrite(file, _ESTIMATE.pack(measured, used), 0)
