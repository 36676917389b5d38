"""A store in a folder, on a local disk or a shared file system."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agentenv_gym.errors import host_errors
from agentenv_gym.storage.local.cache import sync
from agentenv_gym.storage.stores.interface import Object
from agentenv_gym.storage.stores.outages import Unavailable

INCOMING = "incoming/"
"""Where a folder store keeps objects while they are written."""


class FolderStore:
    """A `Store` that keeps each object in a file, and writes it by an atomic rename.

    A missing file or folder means that there is no such object, and is not an error.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, contents: BinaryIO) -> None:
        target, partial = self._root / key, self._root / INCOMING / secrets.token_hex(8)
        with self._using():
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
        with self._using(), suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
        return None

    def stat(self, key: str) -> Object | None:
        with self._using(), suppress(FileNotFoundError):
            status = (self._root / key).stat()
            return Object(key, status.st_size, status.st_mtime)
        return None

    def list(self, prefix: str) -> Iterator[Object]:
        names = []
        with self._using(), suppress(FileNotFoundError):
            names = sorted(os.listdir(self._root / prefix))
        return filter(None, (self.stat(prefix + name) for name in names))

    def delete(self, key: str) -> None:
        with self._using(), suppress(FileNotFoundError):
            (self._root / key).unlink()
            # Without this, a power cut could bring back a manifest whose layers are deleted.
            sync((self._root / key).parent)

    @contextmanager
    def _using(self) -> Iterator[None]:
        """Turn the system's errors into ours. A lack of file descriptors passes, like an outage."""
        with host_errors(f"use the store {self._root}"):
            try:
                yield
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise Unavailable(f"cannot use the store {self._root}: {error}") from error
                raise
