"""The folder through which the agent and a shell talk: scripts in files, and replies in FIFOs.

Every step passes through here, and an emulator pays for each path that is looked up. So files stay
open, and a FIFO is used again when it can be.
"""

import errno
import os
from contextlib import suppress

_TOP = "/run/shells"


class Control:
    """One container's folder. The container sees it read-only, at `CONTROL_IN_CONTAINER`."""

    def __init__(self, container: str) -> None:
        self.folder = f"{_TOP}/{container}"
        os.makedirs(self.folder)
        self._files: dict[str, int] = {}

    def write(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = os.open(f"{self.folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
        if os.pwrite(self._files[name], data, 0) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.ftruncate(self._files[name], len(data))

    def new_fifo(self, name: str, access: int) -> int:
        """Put a FIFO in place of any that a job may still hold, and open it without blocking."""
        path = f"{self.folder}/{name}"
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path)
        os.chmod(path, 0o622)
        return os.open(path, access | os.O_NONBLOCK)

    def open_writer(self, name: str) -> int:
        return os.open(f"{self.folder}/{name}", os.O_WRONLY)
