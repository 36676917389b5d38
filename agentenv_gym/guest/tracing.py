"""Recording which paths later processes use, and which they look for in vain.

Kernel probes on the path lookups do this, so the processes notice nothing. The probes see a path as
it was given, and its links are followed here once the trace has ended.
"""

import errno
import os
import re
import time
from contextlib import suppress

from . import loop
from .constants import IMPORTED, LISTED, LOOKED_UP, OPENED, RUN
from .links import Resolver
from .linux import mount, write_value

_TOP = "/sys/kernel/tracing"
_PATH = "base=$arg1:s32 text=+0(+0($arg2)):string"
_PROBES = f"""\
p:agent/open do_filp_open flags=+0($arg3):u32 {_PATH}
p:agent/look filename_lookup flags=$arg3:u32 {_PATH}
p:agent/write vfs_write text=+0($arg2):ustring
"""
# Python writes such a line for each import, even one that fails, under PYTHONPROFILEIMPORTTIME.
_IMPORT_FILTER = 'text ~ "import time:*"'
_PATH_EVENT = re.compile(
    rb'-(\d+) +\[.*: (open|look): \(.*?\) flags=(\d+) base=(-?\d+) text="(.*)"'
)
_IMPORT_EVENT = re.compile(rb'-(\d+) +\[.*text="import time: +\d+ \| +\d+ \| +(\w+)')
_AT_CWD, _FOR_EXECUTION, _FOR_CHDIR = b"-100", 0x20, b"3"
_BUFFER_KIB, _READ_SECONDS = 8192, 0.2

Use = tuple[str, str, str, str]
"""A thread's id, how it used a path, the real path, and "1" if something is there."""


class Trace:
    """A recording of the processes that the agent starts from now on, and of their descendants."""

    def __init__(self) -> None:
        self._paths: set[tuple[bytes, ...]] = set()
        self._imports: set[tuple[bytes, bytes]] = set()
        self._is_running, self._has_gaps = True, False
        mount("tracefs", _TOP, "tracefs")
        write_value(f"{_TOP}/buffer_size_kb", _BUFFER_KIB)
        write_value(f"{_TOP}/kprobe_events", _PROBES)
        write_value(f"{_TOP}/events/agent/write/filter", _IMPORT_FILTER)
        write_value(f"{_TOP}/options/event-fork", 1)
        write_value(f"{_TOP}/set_event_pid", os.getpid())
        self._pipe = os.open(f"{_TOP}/trace_pipe", os.O_RDONLY | os.O_NONBLOCK)
        write_value(f"{_TOP}/events/agent/enable", 1)
        loop.spawn(self._read_until_stopped())

    def stop(self) -> None:
        write_value(f"{_TOP}/events/agent/enable", 0)
        self._is_running = False
        self._read()
        if self._has_gaps or not self._paths:
            raise OSError(errno.EIO, "the kernel's record of the files that were used has gaps")

    def uses(self, workdir: str) -> set[Use]:
        """Return all that was recorded. The caller has made the container its root."""
        found = {(pid.decode(), IMPORTED, name.decode(), "") for pid, name in self._imports}
        # The probes do not see a process's working folder, so each one that was entered is tried.
        entered = {
            x[4] for x in self._paths if x[1:3] == (b"look", _FOR_CHDIR) and x[4][:1] == b"/"
        }
        folders = {workdir, *map(os.fsdecode, entered)}
        resolver = Resolver()
        for pid, probe, flags, base, given in self._paths:
            how, name = _kind_of_use(probe, int(flags)), os.fsdecode(given)
            is_absolute = name.startswith("/")
            for folder in ["/"] if is_absolute else folders if base == _AT_CWD and name else ():
                path, exists, links = resolver.resolve(os.path.join(folder, name))
                if exists or is_absolute or folder == workdir:
                    found.update((pid.decode(), how, x, "1" * exists) for x in (*links, path))
        return found

    async def _read_until_stopped(self) -> None:
        while self._is_running:
            self._read()
            await loop.wait(deadline=time.monotonic() + _READ_SECONDS)

    def _read(self) -> None:
        # The pipe gives whole lines, and this error once it is empty.
        with suppress(BlockingIOError):
            while lines := os.read(self._pipe, 1 << 16):
                self._paths.update(_PATH_EVENT.findall(lines))
                self._imports.update(_IMPORT_EVENT.findall(lines))
                self._has_gaps |= b" [LOST " in lines


def _kind_of_use(probe: bytes, flags: int) -> str:
    if probe == b"look" or flags & os.O_PATH:
        return LOOKED_UP
    return RUN if flags & _FOR_EXECUTION else LISTED if flags & os.O_DIRECTORY else OPENED
