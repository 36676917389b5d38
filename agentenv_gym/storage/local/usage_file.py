"""Two numbers in a file, which a node's processes take turns to read and write."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from agentenv_gym.host import waiting

_NUMBERS = struct.Struct("<dd")


class UsageFile:
    """An open, locked file of two numbers that track the use of a node's memory or cache."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self) -> tuple[float, float]:
        """Return the two numbers, which are zero in a new file."""
        data = os.pread(self._descriptor, _NUMBERS.size, 0)
        return _NUMBERS.unpack(data.ljust(_NUMBERS.size, b"\0"))

    def write(self, first: float, second: float) -> None:
        """Store the two numbers, if the disk has room."""
        # On a full disk the file stays empty, and the next reader computes the numbers again.
        with suppress(OSError):
            os.pwrite(self._descriptor, _NUMBERS.pack(first, second), 0)


@contextmanager
def locked_usage_file(path: Path, *, wait: bool = True) -> Iterator[UsageFile]:
    """Open and lock a usage file. Without `wait`, raise `BlockingIOError` if it is locked."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        with waiting.reported(f"another process to unlock {path}") if wait else nullcontext():
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield UsageFile(descriptor)
    finally:
        # A fork of this process may share the descriptor, and would keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
