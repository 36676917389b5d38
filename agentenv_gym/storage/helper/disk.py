"""A writable disk on top of a stack."""

import errno
import os
import threading
from pathlib import Path

from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.helper.page_set import PageSet
from agentenv_gym.storage.layers.stack import PAGE, Stack


class CopyOnWriteDisk:
    """A writable disk that reads through to a read-only stack.

    Written pages go to a sparse file, at their own offsets. The stack is never copied.
    """

    def __init__(self, stack: Stack, writes: Path) -> None:
        self.size = stack.size
        self._stack = stack
        self._file = writes.open("w+b", buffering=0)
        self._lock = threading.RLock()
        self._written, self._unsaved = PageSet(), PageSet()

    def read(self, offset: int, count: int) -> bytes:
        data = memoryview(bytearray(count))
        return bytes(data[: self.read_into(data, offset)])

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill a buffer, and return the number of bytes, which is less at the disk's end."""
        count = max(0, min(len(buffer), self.size - offset))
        with self._lock:
            pages = _pages(offset, count)
            written = self._written.runs(pages)
            if written != [pages]:
                self._stack.read_into(buffer, offset)
            for run in written:
                start, end = max(offset, run.start * PAGE), min(offset + count, run.stop * PAGE)
                part = buffer[start - offset : end - offset]
                if os.preadv(self._file.fileno(), [part], start) != len(part):
                    raise OSError(errno.EIO, "the file of the disk's writes has been cut short")
        return count

    def write(self, offset: int, data: bytes) -> None:
        end = offset + len(data)
        with self._lock:
            before, after = (
                self.read(offset - offset % PAGE, offset % PAGE),
                self.read(end, -end % PAGE),
            )
            sparse.write_at(self._file.fileno(), offset - len(before), before + data + after)
            pages = _pages(offset, len(data))
            self._written.add(pages)
            self._unsaved.add(pages)

    def unsaved_ranges(self) -> list[tuple[int, int]]:
        with self._lock:
            return [(run.start * PAGE, run.stop * PAGE) for run in self._unsaved.runs()]

    def mark_saved(self) -> None:
        with self._lock:
            self._unsaved.clear()

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _pages(offset: int, count: int) -> range:
    return range(offset // PAGE, -(-(offset + count) // PAGE)) if count else range(0)
