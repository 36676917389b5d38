"""The FUSE file system: one flat folder of the files that clients have opened."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from agentenv_gym.storage.helper.disk import CopyOnWriteDisk
from agentenv_gym.storage.stack import Stack

Alarm = Callable[[str], None]


@dataclass
class _File:
    device: Stack | CopyOnWriteDisk
    alarms: list[Alarm] = field(default_factory=list)


class FileSystem:
    """The methods from `init` down are called by libfuse, on several threads."""

    use_ns = True

    def __init__(self, on_mounted: Callable[[], None]) -> None:
        self._on_mounted = on_mounted
        self._files: dict[str, _File] = {}
        self._lock = threading.Lock()

    @contextmanager
    def showing(self, name: str, device: Stack | CopyOnWriteDisk, alarm: Alarm) -> Iterator[None]:
        """Show a file for the block. Several clients may show the same stack under one name."""
        with self._lock:
            file = self._files.setdefault(f"/{name}", _File(device))
            file.alarms.append(alarm)
        try:
            yield
        finally:
            with self._lock:
                file.alarms.remove(alarm)
                if not file.alarms:
                    del self._files[f"/{name}"]

    def init(self, path: str) -> None:
        self._on_mounted()

    def getattr(self, path: str, info: Any = None) -> dict[str, int]:
        owner = {"st_uid": os.getuid(), "st_gid": os.getgid(), "st_nlink": 1}
        if path == "/":
            return owner | {"st_mode": stat.S_IFDIR | 0o700}
        return owner | {"st_mode": stat.S_IFREG | 0o666, "st_size": self._find(path).device.size}

    def readdir(self, path: str, info: Any) -> list[str]:
        return [".", "..", *(name[1:] for name in list(self._files))]

    def open(self, path: str, info: Any) -> int:
        if isinstance(self._find(path).device, Stack):
            # A stack's name is its contents, so all VMs that map it share the kernel's cache of it.
            info.keep_cache = True
        else:
            info.direct_io = True
        return 0

    def read(self, path: str, count: int, offset: int, info: Any) -> bytes:
        with self._using(path) as device:
            return device.read(offset, count)

    def write(self, path: str, data: bytes, offset: int, info: Any) -> int:
        with self._using(path) as device:
            if isinstance(device, Stack) or offset + len(data) > device.size:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            device.write(offset, data)
        return len(data)

    def _find(self, path: str) -> _File:
        if file := self._files.get(path):
            return file
        raise FileNotFoundError(errno.ENOENT, path)

    @contextmanager
    def _using(self, path: str) -> Iterator[Stack | CopyOnWriteDisk]:
        """Tell the clients of a failure before the guest sees it, and takes the blame."""
        file = self._find(path)
        try:
            yield file.device
        except (OSError, ValueError) as error:
            for alarm in list(file.alarms):
                alarm(f"cannot serve the VM's {path[1:].partition('-')[0]}: {error}")
            raise OSError(errno.EIO, path) from error
