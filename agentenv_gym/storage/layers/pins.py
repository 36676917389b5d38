"""Pins, which keep a store's garbage collection from deleting layers that this node reads.

Every pointer file for a remote layer is a hard link to one file in the cache, so the link count
says whether any VM or snapshot on the node needs the layer. Those layers are listed in one lease
for the whole node, which every process that uses one of them renews.
"""

import io
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from agentenv_gym.errors import HostError
from agentenv_gym.host import threads, waiting
from agentenv_gym.storage.layers.remote import SUFFIX, Source
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.stores import lease, open_store
from agentenv_gym.storage.stores.outages import Unavailable

logger = logging.getLogger(__name__)

KIND = "reader"

# An unused layer stays pinned this long, so that repeated resets cost no request to the store.
_GRACE_SECONDS = 60.0
_renewal_threads: dict[tuple[Path, int], threading.Thread] = {}


class Pins:
    """The layers of one store that this node reads on demand, and the lease that lists them."""

    def __init__(self, cache: Cache, location: str) -> None:
        self._store = open_store(location, cache.outage_seconds)
        self._folder = cache.entry("remote", location)
        self._published = self._folder / "published"
        # This file exists while the lease is being written, and after that has failed.
        self._unfinished = self._folder / "unfinished"

    def link(self, name: str, target: Path) -> bool:
        """Link the node's pointer for a layer into `target`. Return whether the node has one."""
        with suppress(FileNotFoundError):
            os.link(self._folder / (name + SUFFIX), target / (name + SUFFIX))
            return True
        return False

    def add(self, name: str, source: Source, target: Path) -> None:
        with self._locked():
            if not self.link(name, target):
                (target / (name + SUFFIX)).write_text(source.model_dump_json())
                os.link(target / (name + SUFFIX), self._folder / (name + SUFFIX))

    def cover(self, names: Collection[str], folder: Path) -> bool:
        """Make sure that the lease lists these layers. Return whether it had to be rewritten."""
        with self._locked():
            for name in names:
                # Put the cache's link back, in case it was removed as unused just as ours was made.
                with suppress(FileExistsError):
                    os.link(folder / (name + SUFFIX), self._folder / (name + SUFFIX))
            age, listed = self._last_published()
            # While the store is down, a VM whose blocks are all cached can still start.
            grace = self._store.outage_seconds if self._unfinished.exists() else 0
            if age < lease.LIFE_SECONDS / 2 + grace and listed.issuperset(names):
                return False
        self._store.wait_out(partial(self._publish, _GRACE_SECONDS))
        return True

    def release_unused(self) -> None:
        if self._folder.exists():
            self._store.wait_out(partial(self._publish, grace=0))

    def keep_alive(self) -> None:
        """Renew the lease in the background, until it lists nothing."""
        key = self._folder, os.getpid()
        if key not in _renewal_threads or not _renewal_threads[key].is_alive():
            pause = partial(time.sleep, lease.renewal_seconds())
            _renewal_threads[key] = threads.repeat("pins", self._renew, pause)

    def _renew(self) -> bool:
        """Rewrite the lease if it is due, and return whether it lists anything."""
        if not self._folder.exists():
            return False
        try:
            if self._last_published()[0] > lease.renewal_seconds():
                self._publish(_GRACE_SECONDS, wait_seconds=0)
        except HostError as error:
            logger.info("Cannot renew the pins in %s, will retry: %s", self._store.location, error)
            return True
        return any(self._folder.glob(f"*{SUFFIX}"))

    def _publish(self, grace: float, wait_seconds: float = lease.LIFE_SECONDS) -> None:
        """Write the lease. The lock on the pointers is not held while the store is waited for."""
        try:
            with FileLock(self._folder / "publishing.lock", timeout=wait_seconds):
                self._unfinished.touch()
                names, key = self._drop_unused(grace), f"leases/{KIND}/{self._node_name()}"
                if names:
                    self._store.direct.put(key, io.BytesIO(json.dumps(names).encode()))
                else:
                    self._store.direct.delete(key)
                self._note_published(names, age=0)
                self._unfinished.unlink()
        except Timeout:
            raise Unavailable(f"{self._store.location} does not answer another process") from None

    def _drop_unused(self, grace: float) -> list[str]:
        """Remove the pointers that nothing has used for `grace` seconds, and return the others."""
        names = []
        with self._locked():
            for pointer in self._folder.glob(f"*{SUFFIX}"):
                status = pointer.stat()
                if status.st_nlink > 1 or time.time() - status.st_ctime < grace:
                    names.append(pointer.stem)
                else:
                    pointer.unlink()
            # Until the store answers, it may hold either the old list or the new one.
            age, listed = self._last_published()
            if not listed.issubset(names):
                self._note_published(listed.intersection(names), age)
        return names

    def _node_name(self) -> str:
        node = self._folder / "node"
        if not (node.exists() and node.read_text()):
            node.write_text(secrets.token_hex(8))
        return node.read_text()

    def _note_published(self, names: Collection[str], age: float) -> None:
        new, moment = self._published.with_suffix(".new"), time.time() - age
        try:
            new.write_text(json.dumps(list(names)))
            os.utime(new, (moment, moment))
            new.replace(self._published)
        except OSError as error:
            # The lease itself is written all the same, which keeps it alive while the disk is full.
            logger.debug("Cannot write %s: %s", new, error)
            self._published.unlink(missing_ok=True)

    def _last_published(self) -> tuple[float, set[str]]:
        """Return the age in seconds of the lease as this node last wrote it, and its layers."""
        # If our copy of the lease is missing or half written, the lease counts as overdue.
        with suppress(FileNotFoundError, ValueError):
            age = time.time() - self._published.stat().st_mtime
            return age, set(json.loads(self._published.read_bytes()))
        return float("inf"), set()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with waiting.locked(self._folder / "lock", f"another process to unlock {self._folder}"):
            yield


def keep_alive(cache: Cache, folder: Path) -> None:
    """Have this process renew the pins of the remote layers in a folder."""
    sources = [Source.model_validate_json(x.read_bytes()) for x in folder.glob(f"*{SUFFIX}")]
    for location in {source.location for source in sources if not source.is_foreign}:
        Pins(cache, location).keep_alive()
