"""Stores: durable objects under keys, in a folder or in S3. A write is whole or absent."""

import functools
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from agentenv_gym.errors import HostError, host_errors
from agentenv_gym.storage.cache import sync

INCOMING = "incoming/"
"""Where a folder store keeps objects while they are written."""

RANGE_TIMEOUT_SECONDS = 8.0
"""How long a request for a range may be silent. A guest is waiting for it."""

_RANGE_ATTEMPTS = 4

T = TypeVar("T")


class Hiccup(Exception):
    """A request failed, and may work if it is repeated."""


@dataclass(frozen=True)
class Object:
    key: str
    size: int
    modified: float


class Store(Protocol):
    """Every failure raises `HostError`."""

    def put(self, key: str, contents: BinaryIO) -> None: ...

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        """Return an object or a range of it, or None if there is no such object."""

    def stat(self, key: str) -> Object | None: ...

    def list(self, prefix: str) -> Iterator[Object]:
        """Yield the objects right under a prefix that ends with a slash."""

    def delete(self, key: str) -> None:
        """Remove an object, if it exists."""


def with_retries(request: Callable[[], T], doing: str) -> T:
    for attempt in range(_RANGE_ATTEMPTS - 1):
        with suppress(Hiccup):
            return request()
        time.sleep(0.25 * 2**attempt)
    try:
        return request()
    except Hiccup as error:
        raise HostError(f"cannot {doing}, in {_RANGE_ATTEMPTS} attempts: {error}") from error


def open_store(location: str) -> Store:
    return _open(location, os.getpid())


@functools.cache
def _open(location: str, pid: int) -> Store:
    """Connections are kept, but not across a fork."""
    if location.startswith("s3://"):
        from agentenv_gym.storage.s3 import S3Store

        return S3Store(location)
    return FolderStore(Path(location))


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._doing = f"use the store {root}"

    def put(self, key: str, contents: BinaryIO) -> None:
        target, partial = self._root / key, self._root / INCOMING / secrets.token_hex(8)
        with host_errors(self._doing):
            for folder in partial.parent, target.parent:
                if not folder.exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    sync(folder.parent)
            try:
                with partial.open("xb") as file:
                    shutil.copyfileobj(contents, file, 1 << 20)
                sync(partial)
                partial.replace(target)
                sync(target.parent)
            finally:
                partial.unlink(missing_ok=True)

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        path = self._root / key
        with host_errors(self._doing), suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
        return None

    def stat(self, key: str) -> Object | None:
        with host_errors(self._doing), suppress(FileNotFoundError):
            status = (self._root / key).stat()
            return Object(key, status.st_size, status.st_mtime)
        return None

    def list(self, prefix: str) -> Iterator[Object]:
        names = []
        with host_errors(self._doing), suppress(FileNotFoundError):
            names = sorted(os.listdir(self._root / prefix))
        return filter(None, (self.stat(prefix + name) for name in names))

    def delete(self, key: str) -> None:
        with host_errors(self._doing), suppress(FileNotFoundError):
            (self._root / key).unlink()
            # Were a manifest to come back after a power cut, its layers might be gone.
            sync((self._root / key).parent)
