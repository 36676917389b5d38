"""Layers that stay in a store or a registry, and are fetched by range as they are read.

In a folder of layers, the pointer file `<digest>.remote` says where such a layer is. What has been
fetched is kept in the cache, still compressed, so a block is verified whenever it is unpacked.
"""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from agentenv_gym.errors import HostError
from agentenv_gym.host import metrics, threads
from agentenv_gym.storage.formats import zfile
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.local.cache import CHUNKS, Cache
from agentenv_gym.storage.stores import open_store, registry

logger = logging.getLogger(__name__)

SUFFIX = ".remote"
CHUNK_BYTES = 256 << 10

fetch_timer = ContextVar[Callable[[], AbstractContextManager[None]]]("timer", default=nullcontext)
"""What a reader may set, to time those of its reads that miss the cache."""

_MAX_READ_AHEAD_CHUNKS = 16
# A process that waits for a FUSE read cannot even be killed, so every read has a deadline. It
# comes this long after `outage_timeout`, which leaves time for the first and the last request.
_DEADLINE_SECONDS = 60.0


class MissingLayer(HostError):
    """A store or a registry does not have a layer that a record names."""


class Source(BaseModel, frozen=True):
    """The location of a ZFile: `size` bytes from `start` of an object in a store or registry."""

    location: str
    key: str
    start: int = 0
    size: int
    blocks_digest: str = ""
    """What each block is verified against. Without it, blocks are checked by their CRC alone."""

    @property
    def is_foreign(self) -> bool:
        """Whether the layer is in an image registry, and not in a store."""
        return self.location.startswith(registry.SCHEME)

    @property
    def is_in_a_folder(self) -> bool:
        return "://" not in self.location

    def fetch(self, offset: int, count: int, outage_seconds: float) -> bytes:
        span = self.key, self.start + offset, count
        if self.is_foreign:
            data = registry.open_repository(self.location).get(*span, outage_seconds)
        else:
            data = open_store(self.location, outage_seconds).get(*span)
        if data is None:
            raise MissingLayer(f"the layer {self.key} is missing from {self.location}")
        if len(data) != count:
            raise zfile.Damaged(f"the layer {self} is damaged: it is cut short")
        metrics.count("cache_fetched_bytes", count)
        return data

    def fetcher(self, outage_seconds: float) -> Callable[[int, int], bytes]:
        return partial(self.fetch, outage_seconds=outage_seconds)

    def __str__(self) -> str:
        return f"{self.location}/{self.key}"


class RemoteFile:
    """The uncompressed contents of a remote layer, read by range."""

    def __init__(self, pointer: Path, cache: Cache) -> None:
        source = Source.model_validate_json(pointer.read_bytes())
        self.name = pointer.name.removesuffix(SUFFIX)
        # A store that is a folder is as quick as the cache.
        name = f"{self.name}-{source.size}"
        self._chunks = None if source.is_in_a_folder else _ChunkCache(source, cache, name)
        fetch = self._chunks.read if self._chunks else source.fetcher(cache.outage_seconds)
        label = b"" if source.is_foreign else self.name.encode()
        open_it = partial(
            zfile.Reader, fetch, source.size, str(source), label, source.blocks_digest
        )
        try:
            self._reader = open_it()
        except zfile.Damaged:
            self._drop_cached()
            self._reader = open_it()
        self.size = self._reader.size

    def read_into(self, buffer: memoryview, position: int) -> None:
        try:
            buffer[:] = self._reader.read(position, len(buffer))
        except zfile.Damaged:
            self._drop_cached()
            try:
                buffer[:] = self._reader.read(position, len(buffer))
            except zfile.Damaged:
                self._drop_cached()
                raise

    def _drop_cached(self) -> None:
        """Delete the layer's cached chunks, since the damage may be in the cache alone."""
        if self._chunks:
            self._chunks.drop()


class _ChunkCache:
    """A read-through cache of one remote object, in chunks on disk.

    Threads that want the same chunk share one request.
    """

    def __init__(self, source: Source, cache: Cache, name: str) -> None:
        self._source, self._cache, self._name = source, cache, name
        self._folder = cache.root / CHUNKS
        self._count = -(-source.size // CHUNK_BYTES)
        self._lock = threading.Lock()
        self._in_flight: dict[int, Future[bytes]] = {}
        self._next, self._window = -1, 0

    def read(self, offset: int, count: int) -> bytes:
        end = offset + count
        last = (end - 1) // CHUNK_BYTES
        parts = []
        for number in range(offset // CHUNK_BYTES, last + 1):
            base = number * CHUNK_BYTES
            start, stop = max(offset - base, 0), min(end - base, CHUNK_BYTES)
            cached = self._cached(number, start, stop)
            metrics.count("cache_hits" if cached else "cache_misses")
            parts.append(cached or self._fetched(number, last)[start:stop])
        return b"".join(parts)

    def drop(self) -> None:
        for path in self._folder.glob(f"{self._name}-*"):
            path.unlink(missing_ok=True)

    def _cached(self, number: int, start: int, stop: int) -> bytes | None:
        # A chunk that is absent, evicted or unreadable is a cache miss.
        with suppress(OSError), self._path(number).open("rb", buffering=0) as file:
            os.utime(file.fileno())
            data = os.pread(file.fileno(), stop - start, start)
            return data if len(data) == stop - start else None
        return None

    def _fetched(self, number: int, last: int) -> bytes:
        with self._lock:
            if number not in self._in_flight:
                # The read-ahead window doubles for as long as the misses are sequential.
                is_sequential = number == self._next
                self._window = min(2 * self._window + 1, _MAX_READ_AHEAD_CHUNKS) * is_sequential
                batch = {number: Future[bytes]()} | dict(self._absent(number + 1, last))
                threads.start("download", self._download, batch)
                self._in_flight |= batch
                self._next = number + len(batch)
            future = self._in_flight[number]
        seconds = self._cache.outage_seconds + _DEADLINE_SECONDS
        try:
            with fetch_timer.get()():
                return future.result(seconds)
        except TimeoutError:
            raise HostError(f"{self._source} has stalled for {seconds:g} s") from None

    def _absent(self, first: int, last: int) -> Iterator[tuple[int, Future[bytes]]]:
        for number in range(first, min(last + 1 + self._window, self._count)):
            if number in self._in_flight or self._path(number).exists():
                return
            yield number, Future()

    def _download(self, batch: dict[int, Future[bytes]]) -> None:
        start = min(batch) * CHUNK_BYTES
        count = min(len(batch) * CHUNK_BYTES, self._source.size - start)
        try:
            data = self._source.fetch(start, count, self._cache.outage_seconds)
            eviction.make_room(self._cache, count)
            for index, (number, waiting) in enumerate(batch.items()):
                chunk = data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
                self._save(number, chunk)
                waiting.set_result(chunk)
        except Exception as error:
            for waiting in batch.values():
                if not waiting.done():
                    waiting.set_exception(error)
        finally:
            with self._lock:
                for number in batch:
                    del self._in_flight[number]

    def _save(self, number: int, chunk: bytes) -> None:
        """Write a chunk to the cache. If that fails, it is fetched again when it is next read."""
        unfinished = self._folder / f"partial-{secrets.token_hex(8)}"
        try:
            self._folder.mkdir(exist_ok=True)
            unfinished.write_bytes(chunk)
            unfinished.replace(self._path(number))
        except OSError as error:
            logger.debug("Cannot cache a chunk of %s: %s", self._source, error)
            unfinished.unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number}"
