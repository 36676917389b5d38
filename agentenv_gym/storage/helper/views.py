"""A VM's memory and drives as the plain files that a VMM wants: served, or written out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.host import waiting
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.storage.helper import DISK, WRITES, Ranges, client
from agentenv_gym.storage.helper.waits import Fetches
from agentenv_gym.storage.layers.stack import Stack
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.local.cache import WHOLE, Cache, sync

logger = logging.getLogger(__name__)

# A VMM may run as a user of its own. Nobody else can reach the folders that these files are in.
_ANY_VMM = 0o666
_caches_without_fuse: set[Path] = set()


class Views(Protocol):
    """One VM's stacks, as files that its VMM can open."""

    paths: dict[str, Path]
    """A file for each stack. Only the disk may be written to."""

    def disk_changes(self) -> AbstractContextManager[Iterator[Piece]]:
        """Yield at least what was written to the disk since the last block that succeeded."""

    def touched(self) -> dict[str, Ranges]:
        """Return what has been read of each stack, as far as that is known."""

    def uncache(self) -> None:
        """Drop the stacks that no other VM uses from the page cache, where that can be done."""

    def stall(self, seconds: float) -> HostError | None:
        """Return an error if a store held up a read in the last `seconds`."""

    def waited(self, seconds: float) -> float:
        """Return for how many of the last `seconds` the VM waited for its files."""

    def fetches(self, seconds: float) -> Fetches:
        """Return how long the VM has waited for servers, in the last `seconds`."""

    def fault(self) -> HostError | None:
        """Return why the files have stopped working, if they have. It never waits."""

    def close(self) -> None: ...


def can_serve(cache: Cache) -> bool:
    return cache.root not in _caches_without_fuse and not client.fuse_problem()


def open_views(
    cache: Cache, folder: Path, stacks: Mapping[str, Sequence[str]], hot: Mapping[str, Ranges]
) -> Views:
    """Open the stacks whose layers are in a VM's `folder`. The `hot` ranges are prefetched."""
    if cache.root not in _caches_without_fuse:
        try:
            if problem := client.fuse_problem():
                raise SetupError(problem)
            return client.ServedFiles(cache, folder, stacks, hot)
        except SetupError as error:
            logger.warning(
                "Without FUSE (%s), each image and snapshot is fetched and written out whole.",
                error,
            )
            _caches_without_fuse.add(cache.root)
    return WholeFiles(cache, folder, stacks)


class WholeFiles:
    """The `Views` of one VM on a host without FUSE.

    Each stack is written out in full, once, into the cache. VMs share that file, except for the
    disk, of which each gets a copy.
    """

    def __init__(self, cache: Cache, folder: Path, stacks: Mapping[str, Sequence[str]]) -> None:
        self.paths = {role: folder / f"whole-{role}" for role in stacks}
        for role, names in stacks.items():
            _write_out(cache, folder, names, self.paths[role])
        sparse.copy(self.paths[DISK], folder / WRITES)
        self.paths[DISK].unlink()
        self.paths[DISK] = folder / WRITES
        self.paths[DISK].chmod(_ANY_VMM)

    @contextmanager
    def disk_changes(self) -> Iterator[Iterator[Piece]]:
        yield sparse.read(self.paths[DISK])

    def touched(self) -> dict[str, Ranges]:
        return {}

    def uncache(self) -> None:
        """Do nothing: the kernel keeps the pages of a plain file while they are mapped."""

    def stall(self, seconds: float) -> HostError | None:
        return None

    def waited(self, seconds: float) -> float:
        return 0.0

    def fetches(self, seconds: float) -> Fetches:
        return Fetches()

    def fault(self) -> HostError | None:
        return None

    def close(self) -> None:
        """Do nothing: the files are removed with the VM's folder."""


def _write_out(cache: Cache, folder: Path, names: Sequence[str], target: Path) -> None:
    shared = cache.entry(WHOLE, list(names))
    shared.parent.mkdir(mode=0o700, exist_ok=True)
    with waiting.locked(shared.with_name(f"{shared.name[:2]}.lock"), f"{shared} to be written"):
        with suppress(FileNotFoundError):
            sparse.share(shared, target)
            return
        stack = Stack.open(cache, folder, names)
        eviction.make_room(cache, sum(layer.stored_bytes for layer in stack.layers))
        sparse.write(target, stack.pieces(), size=stack.size)
        target.chmod(_ANY_VMM)
        sync(target)
        os.link(target, shared)
