"""The FUSE file system: one flat folder of the files that clients have opened."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from agentenv_gym.storage.helper import UNCACHING, Ranges
from agentenv_gym.storage.helper.disk import CopyOnWriteDisk
from agentenv_gym.storage.helper.waits import Waits
from agentenv_gym.storage.layers import remote
from agentenv_gym.storage.layers.stack import Stack

ErrorCallback = Callable[[str], None]

# A guest's memory accesses are scattered, so the kernel's default read-ahead of 128 KiB caches five
# times what the guest needs.
_LOW_MEMORY_READ_AHEAD_BYTES = 8 << 10
# FUSE's max_background, whose default is 12. Further reads queue in the kernel, where we cannot
# time them and they have no fair order, so one VM's read could wait for minutes.
_MAX_WAITING_READS = 16384
_TOUCH_BYTES = 128 << 10


class ServedFile:
    """One file in the mount: a read-only stack, or a VM's writable disk.

    Attributes:
        is_remote: Whether any of its layers is read from a server.
        waits: Its slow reads and writes, whatever made them slow.
        fetches: The parts of those in which a server was waited for.
    """

    def __init__(self, name: str, device: Stack | CopyOnWriteDisk, is_remote: bool) -> None:
        self.name, self.device, self.is_remote = name, device, is_remote
        self.error_callbacks: list[ErrorCallback] = []
        self.waits, self.fetches = Waits(), Waits()
        self._touched: set[int] = set()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        end = offset + len(buffer)
        self._touched.update(range(offset // _TOUCH_BYTES, -(-end // _TOUCH_BYTES)))
        with self._monitored():
            return self.device.read_into(buffer, offset)

    def write(self, offset: int, data: bytes) -> None:
        with self._monitored():
            if isinstance(self.device, Stack) or offset + len(data) > self.device.size:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            self.device.write(offset, data)

    def touched(self) -> Ranges:
        return [(n * _TOUCH_BYTES, (n + 1) * _TOUCH_BYTES) for n in sorted(self._touched.copy())]

    @contextmanager
    def _monitored(self) -> Iterator[None]:
        """Time a read or write, and turn its failure into EIO.

        The clients are told of the failure first, so that they do not blame the guest for it.
        """
        remote.fetch_timer.set(self.fetches.timing)
        try:
            with self.waits.timing():
                yield
        except Exception as error:
            for on_error in list(self.error_callbacks):
                on_error(f"cannot serve the VM's {self.name.partition('-')[0]}: {error}")
            raise OSError(errno.EIO, self.name) from error


class FileSystem:
    """The operations of the FUSE mount, and its table of files.

    The methods from `init_with_config` down are called by libfuse, on several threads.
    """

    use_ns = True

    def __init__(self, on_mounted: Callable[[], None], is_low_memory: bool) -> None:
        self._on_mounted, self._is_low_memory = on_mounted, is_low_memory
        self._files: dict[str, ServedFile] = {}
        # A read can outlast the last VM that used its file. The kernel makes the next VM wait for
        # that same read, so that VM must get the same file, or its wait would not be counted.
        self._still_being_read = WeakValueDictionary[str, ServedFile]()
        self._lock = threading.Lock()

    def find(self, name: str) -> ServedFile | None:
        return self._files.get(name)

    @contextmanager
    def serving(self, file: ServedFile, on_error: ErrorCallback) -> Iterator[ServedFile]:
        """Serve a file during the block. Clients that serve the same name share one file."""
        with self._lock:
            file = self._files.setdefault(file.name, self._still_being_read.pop(file.name, file))
            file.error_callbacks.append(on_error)
        try:
            yield file
        finally:
            with self._lock:
                file.error_callbacks.remove(on_error)
                if not file.error_callbacks:
                    self._still_being_read[file.name] = self._files.pop(file.name)

    def init_with_config(self, connection: Any, config: Any) -> None:
        if self._is_low_memory:
            connection.max_readahead = _LOW_MEMORY_READ_AHEAD_BYTES
        connection.max_background = connection.congestion_threshold = _MAX_WAITING_READS
        self._on_mounted()

    def getattr(self, path: str, info: Any = None) -> dict[str, int]:
        owner = {"st_uid": os.getuid(), "st_gid": os.getgid(), "st_nlink": 1}
        if path == "/":
            return owner | {"st_mode": stat.S_IFDIR | 0o700}
        return owner | {"st_mode": stat.S_IFREG | 0o666, "st_size": self._file_at(path).device.size}

    def readdir(self, path: str, info: Any) -> list[str]:
        return [".", "..", *list(self._files)]

    def open(self, path: str, info: Any) -> int:
        if isinstance((file := self._file_at(path)).device, Stack):
            # A stack's name identifies its contents, so the page cache stays valid from one open to
            # the next, and all VMs that map the stack share it.
            info.keep_cache = not (info.flags & UNCACHING and len(file.error_callbacks) == 1)
        else:
            info.direct_io = True
        return 0

    def read(self, path: str, buffer: memoryview, offset: int) -> int:
        return self._file_at(path).read_into(buffer, offset)

    def write(self, path: str, data: bytes, offset: int, info: Any) -> int:
        self._file_at(path).write(offset, data)
        return len(data)

    def _file_at(self, path: str) -> ServedFile:
        if file := self._files.get(path[1:]):
            return file
        raise FileNotFoundError(errno.ENOENT, path)
