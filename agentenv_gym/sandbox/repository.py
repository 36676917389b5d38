"""Snapshots and templates in a store.

    layers/<digest>    a layer or file, as a ZFile; the digest is of what it decompresses to
    snapshots/<id>     a manifest, written after all its layers
    templates/<hash>   the same
    leases/...         who is at work

An upload announces its layers in a lease, and then waits for any collection to end. A collection
announces itself, and then spares all announced layers. So neither can overlook the other.
"""

import atexit
import functools
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from agentenv_gym.errors import HostError, host_errors
from agentenv_gym.sandbox.bundle import Bundle, Manifest
from agentenv_gym.settings import Settings
from agentenv_gym.storage import blobs, lease, sparse, zfile
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.lease import Lease
from agentenv_gym.storage.store import INCOMING, Object, open_store

SNAPSHOTS = "snapshots/"
TEMPLATES = "templates/"

_LAYERS = "layers/"
_UPLOAD, _COLLECTION, _PROCESS = "upload", "collection", "process"
_PARALLEL_REQUESTS = 8

T = TypeVar("T")
U = TypeVar("U")


class Repository:
    def __init__(self, settings: Settings) -> None:
        self.store = open_store(settings.store)
        self._location = settings.store
        self._cache = Cache(settings.cache_dir)
        self._fetched = self._cache.root / "layers"

    def manifest(self, key: str) -> Manifest | None:
        """Return a manifest, unless there is none or its owner has ended."""
        manifest = self._read(key)
        return manifest if manifest and self._is_wanted(manifest, time.time()) else None

    def manifests(self, prefix: str) -> dict[str, Manifest]:
        keys = [each.key for each in self.store.list(prefix)]
        found = zip(keys, _in_parallel(self.manifest, keys), strict=True)
        return {key.removeprefix(prefix): manifest for key, manifest in found if manifest}

    def upload(self, key: str, manifest: Manifest, source: Path | None, owner: str | None) -> None:
        """Make a manifest durable, with those layers from `source` that the store lacks."""
        names = sorted(manifest.digests())
        with (
            host_errors(f"write to the store {self._location}"),
            Lease(self.store, _UPLOAD, json.dumps(names).encode()) as announced,
        ):
            while announced.others(_COLLECTION):
                time.sleep(0.2)
            _in_parallel(lambda name: self._upload_layer(name, source), names)
            announced.check()
            self.store.put(key, io.BytesIO(manifest.model_copy(update={"owner": owner}).text()))

    def download(self, manifest: Manifest, folder: Path) -> Bundle:
        """Fill an empty folder, fetching the layers that this node has not yet got."""
        with host_errors(f"fetch from the store {self._location}"):
            self._fetched.mkdir(parents=True, exist_ok=True)
            _in_parallel(lambda name: self._obtain_layer(name, folder), manifest.digests())
            return Bundle.create(folder, manifest, folder)

    def read_file(self, name: str) -> bytes:
        with host_errors(f"fetch from {self._location}"), self._cache.temporary_folder() as folder:
            self._fetch_layer(name, folder)
            return (folder / name).read_bytes()

    def own_lease(self) -> str:
        """Return the key of a lease that lasts as long as this process."""
        return _process_lease(self._location, os.getpid()).key

    def collect_store(self) -> int:
        """Delete what no snapshot, template or upload needs, and return how many bytes that was."""
        with Lease(self.store, _COLLECTION) as collecting:
            now = collecting.now()
            # An upload writes its manifest before it drops its lease, so leases are read first.
            notes = _in_parallel(self.store.get, collecting.others(_UPLOAD))
            needed = {_LAYERS + name for note in notes for name in json.loads(note or "[]")}
            stored = [*self.store.list(SNAPSHOTS), *self.store.list(TEMPLATES)]
            manifests = _in_parallel(lambda each: self._read(each.key), stored)
            orphans = []
            for each, manifest in zip(stored, manifests, strict=True):
                if manifest and self._is_wanted(manifest, now):
                    needed.update(_LAYERS + name for name in manifest.digests())
                else:
                    orphans.append(each)
            unused = [each for each in self.store.list(_LAYERS) if each.key not in needed]
            leftovers = [x for x in self._work_in_progress() if not lease.is_live(x.modified, now)]

            def delete(key: str) -> None:
                collecting.check()
                self.store.delete(key)

            # Manifests go first, so that none is ever left without its layers.
            for group in orphans, unused, leftovers:
                _in_parallel(delete, [each.key for each in group])
        return sum(each.size for each in (*orphans, *unused, *leftovers))

    def collect_cache(self) -> int:
        """Delete the fetched layers that nothing on this node links to, and return their size."""
        freed = 0
        with host_errors(f"clean {self._fetched}"):
            for path in self._fetched.glob("?" * 64):
                with suppress(FileNotFoundError):
                    if (status := path.stat()).st_nlink == 1:
                        path.unlink()
                        freed += status.st_size
        return freed

    def _read(self, key: str) -> Manifest | None:
        text = self.store.get(key)
        return None if text is None else Manifest.parse(text, f"{self._location}/{key}")

    def _is_wanted(self, manifest: Manifest, now: float) -> bool:
        if manifest.owner is None:
            return True
        owner = self.store.stat(manifest.owner)
        return owner is not None and lease.is_live(owner.modified, now)

    def _work_in_progress(self) -> Iterator[Object]:
        yield from self.store.list(INCOMING)
        for kind in _UPLOAD, _COLLECTION, _PROCESS:
            yield from self.store.list(f"leases/{kind}/")

    def _upload_layer(self, name: str, source: Path | None) -> None:
        if not self.store.stat(_LAYERS + name):
            if source is None:
                raise self._missing(name)
            blobs.check(source / name)
            with (
                self._cache.temporary_folder() as folder,
                (source / name).open("rb") as plain,
                (folder / name).open("w+b") as packed,
            ):
                zfile.write(plain, packed)
                packed.seek(0)
                self.store.put(_LAYERS + name, packed)
        if source:
            self._remember(source / name)

    def _obtain_layer(self, name: str, folder: Path) -> None:
        if self._link_fetched(name, folder):
            return
        # A node's processes fetch a layer once between them. 256 locks serve all layers.
        with FileLock(self._fetched / f"{name[:2]}.lock"):
            if not self._link_fetched(name, folder):
                self._fetch_layer(name, folder)
                self._remember(folder / name)

    def _link_fetched(self, name: str, folder: Path) -> bool:
        with suppress(FileNotFoundError):
            if blobs.is_intact(self._fetched / name):
                sparse.share(self._fetched / name, folder / name)
                return True
            (self._fetched / name).unlink()
        return False

    def _fetch_layer(self, name: str, folder: Path) -> None:
        def fetch(offset: int, count: int) -> bytes:
            data = self.store.get(_LAYERS + name, offset, count)
            if data is None or len(data) != count:
                raise self._missing(name)
            return data

        stored = self.store.stat(_LAYERS + name)
        if stored is None:
            raise self._missing(name)
        where = f"{self._location}/{stored.key}"
        with (folder / name).open("xb") as file:
            file.writelines(zfile.Reader(fetch, stored.size, where))
        if not blobs.is_intact(folder / name):
            raise HostError(f"the layer {where} is damaged: its contents do not match its name")

    def _remember(self, path: Path) -> None:
        with suppress(OSError):
            self._fetched.mkdir(exist_ok=True)
            os.link(path, self._fetched / path.name)

    def _missing(self, name: str) -> HostError:
        return HostError(f"the layer {name} is missing from the store {self._location}")


@functools.cache
def _process_lease(location: str, pid: int) -> Lease:
    held = Lease(open_store(location), _PROCESS).__enter__()

    @atexit.register
    def release() -> None:
        if os.getpid() == pid:
            held.__exit__()

    return held


def _in_parallel(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        return list(threads.map(function, items))
