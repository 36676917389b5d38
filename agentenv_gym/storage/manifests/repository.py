"""Records and their layers in a store.

    layers/<digest>    a layer or file, as a ZFile; the digest is of what it decompresses to
    images/<id>        a record, written after all its layers
    snapshots/<id>     the same
    templates/<hash>   the same
    leases/...         the leases of uploads, garbage collections, readers and processes

An upload lists its layers in a lease, and then waits for any garbage collection to end. A
collection takes a lease, and then spares all listed layers. So neither can overlook the other.
"""

import atexit
import functools
import io
import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from agentenv_gym.errors import HostError, host_errors
from agentenv_gym.host import metrics, waiting
from agentenv_gym.host.threads import in_parallel
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.formats import sparse, zfile
from agentenv_gym.storage.helper import views
from agentenv_gym.storage.layers.pins import Pins
from agentenv_gym.storage.layers.remote import SUFFIX, MissingLayer, Source
from agentenv_gym.storage.local import blobs, eviction
from agentenv_gym.storage.local.cache import LAYERS, Cache
from agentenv_gym.storage.manifests.record import Record
from agentenv_gym.storage.stores import lease, open_store, store_of
from agentenv_gym.storage.stores.interface import Object
from agentenv_gym.storage.stores.lease import Lease

logger = logging.getLogger(__name__)

STORED_LAYERS = "layers/"
UPLOAD, COLLECTION, PROCESS, EXCLUSIVE = "upload", "collection", "process", "exclusive"

_UPLOAD_ATTEMPTS = 3
# A layer up to this size is fetched whole, in one request, so its digest can be verified.
_SMALL_BYTES = 1 << 20
# A layer is kept whole in the cache only if it is smaller than this fraction of the limit.
_MAX_CACHED_FRACTION = 1 / 8

R = TypeVar("R", bound=Record)


class Deleted(HostError):
    """A record has been deleted or replaced since it was read, and its layers may be gone."""


class Repository:
    """A node's client for a store: it uploads and fetches records together with their layers."""

    def __init__(self, node: NodeSettings) -> None:
        self.store = store_of(node)
        self.location = node.store
        self.cache = Cache.of(node)
        self.pins = Pins(self.cache, self.location)
        self._cached_layers = self.cache.root / LAYERS

    def read(self, key: str, kind: type[R], now: float | None = None) -> R | None:
        """Return a record, or None if there is none or the lease that owns it has expired."""
        text = self.store.get(key)
        record = None if text is None else kind.parse(text, f"{self.location}/{key}")
        if record and record.owner:
            owner = self.store.stat(record.owner)
            moment = (now or time.time()) - self.store.outage_seconds
            if owner is None or not lease.is_live(owner.modified, moment):
                return None
        return record

    def read_all(self, prefix: str, kind: type[R]) -> dict[str, R]:
        keys = [each.key for each in self.store.list(prefix)]
        found = zip(keys, in_parallel(lambda key: self.read(key, kind), keys), strict=True)
        return {key.removeprefix(prefix): record for key, record in found if record}

    def upload(self, key: str, record: R, source: Path | None, owner: str | None) -> R:
        """Make a record durable, with those layers from `source` that the store lacks.

        Return the record as it was stored.
        """
        for _ in range(_UPLOAD_ATTEMPTS - 1):
            # During an outage a collection may have overlooked the upload, so it looks again.
            with suppress(lease.Lapsed):
                return self._upload(key, record, source, owner)
        return self._upload(key, record, source, owner)

    def lay_out(self, key: str, record: Record, folder: Path) -> None:
        """Put the record's layers in a folder. A large one that is not cached gets a pointer."""
        eager = record.whole_files() if views.can_serve(self.cache) else record.digests()
        with host_errors(f"fetch from the store {self.location}"):
            for name, source in record.foreign.items():
                (folder / (name + SUFFIX)).write_text(source.model_dump_json())
            own = record.digests() - record.foreign.keys()
            absent = [name for name in own if not self._link_cached(name, folder)]
            metrics.count("cache_hits", len(own) - len(absent))
            unknown = [x for x in absent if x in eager or not self.pins.link(x, folder)]
            try:
                in_parallel(lambda x: self._fetch_or_pin(x, record, folder, x in eager), unknown)
            except MissingLayer:
                self._check_names(key, record)
                raise
            if remote := [name for name in absent if not (folder / name).exists()]:
                # A garbage collection reads the records first and the pins second. So if the record
                # still exists after pinning, it sees either the record or the pins.
                if self.pins.cover(remote, folder):
                    self._check_names(key, record)
                self.pins.keep_alive()

    def read_file(self, name: str) -> bytes:
        with host_errors(f"fetch from {self.location}"), self.cache.temporary_folder() as folder:
            download(self._source(name), folder / name, self.cache)
            return (folder / name).read_bytes()

    def own_lease(self) -> str:
        """Return the key of a lease that lasts as long as this process."""
        held = _process_lease(self.location, self.store.outage_seconds, os.getpid())
        held.revive()
        return held.key

    def _check_names(self, key: str, record: Record) -> None:
        """Raise `Deleted` unless the record in the store still names these layers."""
        text = self.store.get(key)
        if text is None or record.parse(text, key).digests() != record.digests():
            raise Deleted(f"{self.location}/{key} has been deleted")

    def _upload(self, key: str, record: R, source: Path | None, owner: str | None) -> R:
        names = sorted(record.digests() - record.foreign.keys())
        with (
            host_errors(f"write to the store {self.location}"),
            Lease(self.store, UPLOAD, json.dumps(names).encode()) as announced,
        ):
            with waiting.reported(f"a garbage collection of {self.location} to end"):
                while announced.others(COLLECTION):
                    time.sleep(0.2)
            found = in_parallel(lambda name: self._upload_layer(name, record, source), names)
            digests = {name: each for name, each in zip(names, found, strict=True) if each}
            stored = record.model_copy(update={"owner": owner, "blocks_digests": digests})
            announced.guarded_store.put(key, io.BytesIO(stored.text()))
        return stored

    def _upload_layer(self, name: str, record: Record, folder: Path | None) -> str:
        """Store a layer if the store lacks it. Return its blocks digest, if readers need one."""
        if stored := self.store.stat(STORED_LAYERS + name):
            digest = self._blocks_digest(name, stored, record, folder)
        elif folder:
            digest = self._pack_and_put(name, folder)
        else:
            raise self._missing(name)
        if folder:
            self._add_to_cache(folder / name)
        return digest

    def _pack_and_put(self, name: str, source: Path) -> str:
        with self.cache.temporary_folder() as folder:
            plain, pointer = source / name, source / (name + SUFFIX)
            if pointer.exists():
                plain = folder / name
                download(Source.model_validate_json(pointer.read_bytes()), plain, self.cache)
            blobs.check(plain)
            with plain.open("rb") as original, (folder / "packed").open("w+b") as packed:
                digest = zfile.write(original, packed, label=name.encode())
                is_small = packed.tell() <= _SMALL_BYTES
                self.store.put(STORED_LAYERS + name, packed)
        return "" if is_small else digest

    def _blocks_digest(self, name: str, stored: Object, record: Record, folder: Path | None) -> str:
        """Return the blocks digest of a stored layer, from our own copy or record of it."""
        source = Source(location=self.location, key=stored.key, size=stored.size)
        if stored.size <= _SMALL_BYTES or not _has_block_digests(source, name, self.cache):
            return ""
        if name in record.blocks_digests or not folder:
            return record.blocks_digests.get(name, "")
        if (pointer := folder / (name + SUFFIX)).exists():
            return Source.model_validate_json(pointer.read_bytes()).blocks_digest
        blobs.check(folder / name)
        with (folder / name).open("rb") as file:
            return zfile.blocks_digest(file)

    def _fetch_or_pin(self, name: str, record: Record, folder: Path, is_eager: bool) -> None:
        source = self._source(name, record.blocks_digests.get(name, ""))
        if not is_eager and source.size > _SMALL_BYTES:
            self.pins.add(name, source, folder)
            return
        self._cached_layers.mkdir(parents=True, exist_ok=True)
        # A node's processes fetch a layer once between them. 256 locks serve all layers.
        with waiting.locked(self._cached_layers / f"{name[:2]}.lock", "another process's download"):
            if not self._link_cached(name, folder):
                metrics.count("cache_misses")
                download(source, folder / name, self.cache)
                self._add_to_cache(folder / name)

    def _link_cached(self, name: str, folder: Path) -> bool:
        # The layer may not be cached, or may be evicted at any of these steps.
        with suppress(FileNotFoundError):
            if blobs.is_intact(self._cached_layers / name):
                with suppress(FileExistsError):
                    sparse.share(self._cached_layers / name, folder / name)
                return True
            (self._cached_layers / name).unlink()
        return False

    def _source(self, name: str, blocks_digest: str = "") -> Source:
        stored = self.store.stat(STORED_LAYERS + name)
        if stored is None:
            raise self._missing(name)
        return Source(
            location=self.location, key=stored.key, size=stored.size, blocks_digest=blocks_digest
        )

    def _add_to_cache(self, path: Path) -> None:
        """Hard-link a layer into the cache, unless it is large.

        A VM's link would keep all of a large layer from being evicted, so that is better read by
        range.
        """
        try:
            if path.stat().st_size < self.cache.limit_bytes * _MAX_CACHED_FRACTION:
                self._cached_layers.mkdir(exist_ok=True)
                os.link(path, self._cached_layers / path.name)
        except OSError as error:
            # Usually the layer is cached already, or the folder has only a pointer to it.
            logger.debug("Did not add the layer %s to the cache: %s", path.name, error)

    def _missing(self, name: str) -> HostError:
        return MissingLayer(f"the layer {name} is missing from the store {self.location}")


def download(source: Source, target: Path, cache: Cache) -> None:
    """Fetch a whole layer, and check it against the digest that `target` is named after."""
    fetch = source.fetcher(cache.outage_seconds)
    if source.size <= _SMALL_BYTES:
        packed = fetch(0, source.size) if source.size else b""
        fetch = lambda offset, count: packed[offset : offset + count]  # noqa: E731
    reader = zfile.Reader(fetch, source.size, str(source))
    eviction.make_room(cache, reader.size)
    with target.open("xb") as file:
        file.writelines(reader)
    if not blobs.is_intact(target):
        raise HostError(f"the layer {source} is damaged: its contents do not match its name")


@functools.lru_cache(maxsize=1024)
def _has_block_digests(source: Source, name: str, cache: Cache) -> bool:
    return zfile.has_block_digests(source.fetcher(cache.outage_seconds), source.size, name.encode())


@functools.cache
def _process_lease(location: str, outage_seconds: float, pid: int) -> Lease:
    held = Lease(open_store(location, outage_seconds), PROCESS).__enter__()

    @atexit.register
    def release() -> None:
        if os.getpid() == pid:
            held.__exit__()

    return held
