"""What a VMM prints, kept in memory and within a bound that its guest cannot pass."""

import os

from agentenv_gym.host import linux

MAX_BYTES = 256 << 10

_TAIL_BYTES = 2000


class Log:
    """A file in memory that cannot grow. Once it is full, the kernel refuses further writes.

    Attributes:
        file: The VMM's standard output and error, and with them its guest's console.
    """

    def __init__(self) -> None:
        self.file = open(linux.memfd_create("log"), "r+b", buffering=0)  # noqa: SIM115
        linux.fix_size(self.file.fileno(), MAX_BYTES)
        self._last_words = ""

    def tail(self) -> str:
        """Return the end of what has been written. That is still there after `close`."""
        if self.file.closed:
            return self._last_words
        # The VMM's descriptor shares its offset with ours.
        end = self.file.tell()
        data = os.pread(self.file.fileno(), min(end, _TAIL_BYTES), max(0, end - _TAIL_BYTES))
        return data.decode(errors="replace").strip()

    def close(self) -> None:
        self._last_words = self.tail()
        self.file.close()
