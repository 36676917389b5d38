"""A VM's memory and disk as the plain files that a VMM wants: served, or written out."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.storage import sparse
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.helper import WRITES, client
from agentenv_gym.storage.sparse import Piece
from agentenv_gym.storage.stack import Stack

logger = logging.getLogger(__name__)

_caches_without_fuse: set[Cache] = set()


class Views(Protocol):
    memory: Path
    """To be mapped privately. It never changes."""
    disk: Path
    alarms: list[int]
    """Descriptors that become readable when there is a `fault`."""

    def disk_changes(self) -> AbstractContextManager[Iterator[Piece]]:
        """Yield at least what was written since the last such block that ended without error."""

    def fault(self) -> HostError | None:
        """Return why the files have stopped working, if they have."""

    def close(self) -> None: ...


def open_views(cache: Cache, folder: Path, memory: Stack, disk: Stack, origin: Path) -> Views:
    """Show the stacks whose layers are in a VM's `folder`. Its siblings have the same `origin`."""
    if cache not in _caches_without_fuse:
        try:
            if problem := client.fuse_problem():
                raise SetupError(problem)
            return client.ServedFiles(cache, folder, memory.names, disk.names)
        except SetupError as error:
            logger.warning(
                "Without FUSE (%s), each snapshot is written out whole to restore it.", error
            )
            _caches_without_fuse.add(cache)
    return WholeFiles(cache, folder, memory, disk, origin)


class WholeFiles:
    """Written out once beside the snapshot. Siblings share the memory, and clone the disk."""

    def __init__(
        self, cache: Cache, folder: Path, memory: Stack, disk: Stack, origin: Path
    ) -> None:
        def write_out(target: Path) -> None:
            for name, stack in ("memory", memory), ("disk", disk):
                sparse.write(target / name, stack.pieces(), size=stack.size)

        whole = cache.build_once(origin / "whole", write_out)
        self.memory, self.disk = folder / "whole-memory", folder / WRITES
        self.alarms: list[int] = []
        sparse.share(whole / "memory", self.memory)
        sparse.copy(whole / "disk", self.disk)

    @contextmanager
    def disk_changes(self) -> Iterator[Iterator[Piece]]:
        yield sparse.read(self.disk)

    def fault(self) -> HostError | None:
        return None

    def close(self) -> None:
        """The files go with the VM's folder."""
