"""The table of a node's sandboxes, which all the processes that share a cache can read.

Each row is a small file in its owner's scratch folder. Only the sandbox's `Lifecycle` writes it, as
a copy of its state for other processes. The file's modification time is when the sandbox was last
used, or zero while it is in use, because that takes one system call to update.

The table only guides the memory budget and the statistics, so a failure to read or write it, such
as a full disk or a row that has just been removed, is ignored everywhere in this module.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentenv_gym.sandbox.idling.states import State
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm.interface import Shape

# Releases may share a cache, so a change to the fields of a row needs a new name here.
_SANDBOXES, _EVICTIONS = "sandboxes-2", "evictions"
# An actor has an empty file in its scratch folder, named by this and its process id.
_ACTOR = "actor-"
# A row is rewritten in place, which takes no room on a full disk.
_ROW_BYTES = 160


@dataclass(frozen=True)
class Row:
    """One sandbox, as any process on the node sees it."""

    path: Path
    idle_since: float
    """The time of its last use, or zero while it is in use."""
    state: str
    pid: int
    vcpus: int
    memory_mib: int
    admitted_at: float
    is_spare: bool
    """Whether it serves no episode: it is a standby, or a reset has replaced it."""

    def ask_to_suspend(self) -> None:
        """Leave a request for the owner, whose idle timers will find it."""
        with suppress(OSError):
            (self.path.parent.with_name(_EVICTIONS) / self.path.name).touch()


class RowWriter:
    """A sandbox's own handle on its row."""

    def __init__(self, cache: Cache) -> None:
        self.folder, self.name = scratch.own_folder(cache.scratch_root), secrets.token_hex(6)
        for name in _SANDBOXES, _EVICTIONS:
            (self.folder / name).mkdir(exist_ok=True)
        self._path, self._owner = f"{self.folder}/{_SANDBOXES}/{self.name}", os.getpid()
        self._admitted_at = 0.0
        Path(self._path).touch()

    def write(self, state: State, shape: Shape, pid: int, *, is_spare: bool) -> None:
        if state is State.STARTING:
            self._admitted_at = time.time()
        row = state, pid, shape.vcpus, shape.memory_mib, self._admitted_at, is_spare
        with suppress(OSError), open(self._path, "r+b", buffering=0) as file:
            before = os.fstat(file.fileno())
            file.write(json.dumps(row).encode().ljust(_ROW_BYTES))
            os.utime(file.fileno(), (0, before.st_mtime if before.st_size else 0))

    def mark(self, *, is_in_use: bool) -> None:
        with suppress(OSError):
            os.utime(self._path, (0, 0) if is_in_use else None)

    def remove(self) -> None:
        if os.getpid() == self._owner:
            with suppress(OSError):
                os.unlink(self._path)


def owners(cache: Cache) -> list[Path]:
    """Return the scratch folders of the live processes that have had sandboxes."""
    found = (path.parent for path in cache.scratch_root.glob(f"*/{_SANDBOXES}"))
    return list(filter(scratch.is_live, found))


def add_actor(cache: Cache) -> None:
    """Have this process's own memory count against the budget. A trainer's does not."""
    with suppress(OSError):
        (scratch.own_folder(cache.scratch_root) / f"{_ACTOR}{os.getpid()}").touch()


def actors(cache: Cache) -> list[int]:
    """Return the process ids of the live actors."""
    marks = cache.scratch_root.glob(f"*/{_ACTOR}*")
    return [int(x.name.removeprefix(_ACTOR)) for x in marks if scratch.is_live(x.parent)]


def rows(owner: Path) -> Iterator[Row]:
    try:
        names = os.listdir(owner / _SANDBOXES)
    except FileNotFoundError:
        return
    for path in (owner / _SANDBOXES / name for name in names):
        # A row is empty, and so not JSON, until its VM has been admitted.
        with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
            yield Row(path, os.fstat(file.fileno()).st_mtime, *json.loads(file.readall()))


def node_rows(cache: Cache) -> list[Row]:
    return [row for owner in owners(cache) for row in rows(owner)]


def take_evictions(owner: Path) -> set[str]:
    """Return the names of an owner's sandboxes that it has been asked to suspend."""
    names: set[str] = set()
    with suppress(OSError):
        names.update(os.listdir(owner / _EVICTIONS))
        for name in names:
            (owner / _EVICTIONS / name).unlink()
    return names
