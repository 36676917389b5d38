"""Reading what processes write, in bounded memory, so that none blocks on a full pipe."""

import os
from collections.abc import Iterator
from typing import NoReturn

from . import loop
from .protocol import Output

# As much as a process without CAP_SYS_RESOURCE can make a pipe hold, so one read empties it.
_PIPE_BYTES = 1 << 20
_MAX_TAIL_BYTES = 2 << 20


class Capture:
    """The first and last `limit` bytes of a stream. The host decides where to cut.

    Attributes:
        head: What has been kept of the beginning, and not yet taken by `take_head`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.head, self._tail, self._total = bytearray(), bytearray(), 0

    def add(self, data: bytes | memoryview) -> None:
        room = 0 if self._tail else max(0, self.limit - self._total)
        self._total += len(data)
        self.head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._tail) - min(self.limit, _MAX_TAIL_BYTES))]

    def take_head(self) -> bytes:
        head, self.head = self.head, bytearray()
        return bytes(head)

    def take_ends(self) -> tuple[bytes, bytes, int]:
        """Return the head, the tail and the stream's whole length, and empty the capture."""
        ends = bytes(self.head), bytes(self._tail), self._total
        self.head, self._tail, self._total = bytearray(), bytearray(), 0
        return ends

    def take(self, exit_code: int | None) -> Output:
        """Return the output so far, and empty the capture. No exit code means a timeout."""
        return Output(*self.take_ends(), -1 if exit_code is None else exit_code, exit_code is None)


class Pump:
    """Moves data from pipes to captures in the background. It closes a pipe at end of file.

    Attributes:
        is_resting: While it is set, the pipes are left to fill.
    """

    def __init__(self) -> None:
        self._pipes: dict[int, Capture] = {}
        self._buffer = memoryview(bytearray(_PIPE_BYTES))
        self.is_resting = False

    def __iter__(self) -> Iterator[int]:
        """Yield the pipes that the loop should watch now."""
        return iter(() if self.is_resting else self._pipes)

    async def run(self) -> NoReturn:
        while True:
            for pipe in await loop.wait(self):
                self._move(pipe)

    def route(self, pipe: int, capture: Capture) -> None:
        """Send what a non-blocking pipe yields to `capture`, from now on."""
        self._pipes[pipe] = capture

    def flush(self) -> None:
        """Move what the pipes hold now."""
        for pipe in list(self._pipes):
            self._move(pipe)

    def take_back(self, pipe: int) -> bool:
        """Stop watching a pipe and leave it open, unless a process may still write to it."""
        if self.read_into(self._pipes[pipe], pipe):
            return False
        del self._pipes[pipe]
        return True

    def read_into(self, capture: Capture, pipe: int) -> bool:
        """Move what a non-blocking pipe holds now. Return False at end of file."""
        try:
            count = os.readv(pipe, [self._buffer])
        except BlockingIOError:
            return True
        capture.add(self._buffer[:count])
        return count > 0

    def _move(self, pipe: int) -> None:
        if not self.read_into(self._pipes[pipe], pipe):
            del self._pipes[pipe]
            os.close(pipe)


def open_pipe() -> tuple[int, int]:
    """Return a pipe for a process's output. Its reading end does not block."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    # Any user may then reopen it as /dev/stdout.
    os.fchmod(writer, 0o622)
    return reader, writer
