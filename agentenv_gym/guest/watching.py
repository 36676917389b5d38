"""Noticing what the processes that are running now write to a container's files from now on.

fanotify reports each write with the id of its process. The kernel's process connector reports each
fork, and so shows which processes descend from those that the agent starts later.
"""

import os
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from . import linux, loop
from .constants import FILE, FOLDER, LINK, TAKEN_OVER, UNKNOWN
from .mounts import Overlay

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _ON_FOLDER = 0x40, 0x80, 0x100, 0x200, 0x4000_0000
_WRITES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_TO | _CREATE
_EVENT = struct.Struct("I4xQ4xi")
_RECORD = struct.Struct("BxH8xI")
_FILE_RECORD, _FOLDER_AND_NAME_RECORD = 1, 2

_NETLINK_CONNECTOR, _PROCESSES, _SO_RCVBUFFORCE = 11, 1, 33
# A netlink header, the connector's header, and the request to be told of forks.
_SUBSCRIPTION = struct.pack("IHHII4IHH2I", 44, 3, 0, 0, 0, _PROCESSES, 1, 0, 0, 8, 0, 1, 1)
_FORK = struct.Struct("36xI12x4i")

_BATCH_BYTES, _READ_SECONDS = 1 << 16, 0.1
_MAX_RECORDS = 200_000

Write = tuple[str, str]
"""A path, and what is there. A name alone is in a folder that is gone."""
_UNKNOWN: Write = ("/", UNKNOWN)


class Watch:
    """Records the writes under an overlay's upper folder, except those of later processes."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._upper, self._is_running = overlay, overlay.upper, True
        self._disk = os.open(self._upper, os.O_RDONLY)
        self._later = {os.getpid()}
        self._made_by_later: set[tuple[bytes, bytes]] = set()
        self._folders: dict[bytes, str] = {}
        self._moved_folders: set[bytes] = set()
        self._made_files: dict[bytes, str] = {}
        self._written_files: set[bytes] = set()
        self._writes: set[Write] = set()
        self._forks = socket.socket(
            socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_CONNECTOR
        )
        self._forks.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        self._forks.bind((0, _PROCESSES))
        self._forks.send(_SUBSCRIPTION)
        events = _WRITES | _MOVED_FROM | _DELETE | _ON_FOLDER
        self._events = linux.watch_file_system(self._upper, events)
        loop.spawn(self._read_until_stopped())

    def stop(self) -> set[Write]:
        """Return the writes. End the processes first: closing shows a write to a mapped file."""
        self._is_running = False
        while self._read():
            pass
        for handle in self._written_files:
            # A file may have been written under another of its names.
            with suppress(OSError), linux.opened_by_handle(self._disk, handle) as file:
                names, path = os.fstat(file).st_nlink, os.readlink(f"/proc/self/fd/{file}")
                if names > 1 or (names and path.endswith(" (deleted)")):
                    self._writes.add(_UNKNOWN)
                elif names and path.startswith(f"{self._upper}/"):
                    self._writes.add((path.removeprefix(self._upper), FILE))
        unwritten = self._made_files.keys() - self._written_files
        return self._writes | {
            (self._made_files[x], LINK) for x in unwritten if self._may_be_link(x)
        }

    async def _read_until_stopped(self) -> None:
        while await loop.wait([self._events]) and self._is_running:
            if self._read() < _BATCH_BYTES // 2:
                # Events that wait in the queue are merged, which leaves fewer to look at.
                await loop.wait(deadline=time.monotonic() + _READ_SECONDS)

    def _read(self) -> int:
        """Note one batch of events, and return its size."""
        try:
            events = os.read(self._events, _BATCH_BYTES)
        except BlockingIOError:
            return 0
        self._note_forks()
        kept = self._writes, self._written_files, self._made_files, self._folders
        for mask, pid, records in _split(events):
            if pid in self._later:
                if mask & (_CREATE | _MOVED_TO):
                    self._made_by_later.add(_parse(records)[:2])
            elif sum(len(each) for each in kept) > _MAX_RECORDS:
                self._writes.add(_UNKNOWN)
            else:
                self._note_write(mask, *_parse(records))
        return len(events)

    def _note_forks(self) -> None:
        while True:
            try:
                message = self._forks.recv(256)
            except BlockingIOError:
                return
            except OSError:
                self._writes.add(_UNKNOWN)
                continue
            kind, _, parent, thread, child = _FORK.unpack_from(message)
            if kind == 1 and thread == child:
                (self._later.add if parent in self._later else self._later.discard)(child)

    def _note_write(self, mask: int, folder: bytes, name: bytes, file: bytes) -> None:
        if not name:
            return
        parent = self._path_of(folder)
        whole = os.path.join(parent, os.fsdecode(name))
        is_inside = not parent or whole.startswith(f"{self._upper}/")
        path = whole.removeprefix(self._upper)
        if mask & _ON_FOLDER:
            self._folders[file] = whole
            # The overlay itself moves empty folders in, from outside the upper folder.
            if is_inside and mask & _MOVED_FROM:
                self._moved_folders.add(file)
            if is_inside and mask & (_MOVED_FROM | _MOVED_TO) and file in self._moved_folders:
                self._writes.add((path, FOLDER))
        elif is_inside:
            is_taken_over = mask & _WRITES and (folder, name) in self._made_by_later
            self._writes.add((path, TAKEN_OVER if is_taken_over else FILE))
            if mask & (_MODIFY | _CLOSE_WRITE):
                self._written_files.add(file)
            elif mask & _CREATE or file in self._made_files:
                self._made_files[file] = path
        elif mask & _CREATE and whole.startswith(f"{self._overlay.folder}/"):
            # Where something was deleted, the overlay makes a new file aside, and moves it in.
            self._made_files[file] = "/"

    def _path_of(self, folder: bytes) -> str:
        """Return a folder's path on the agent's side, or nothing if it is gone and unknown."""
        with suppress(OSError), linux.opened_by_handle(self._disk, folder) as opened:
            return os.readlink(f"/proc/self/fd/{opened}").removesuffix(" (deleted)")
        return self._folders.get(folder, "")

    def _may_be_link(self, handle: bytes) -> bool:
        with suppress(OSError), linux.opened_by_handle(self._disk, handle) as file:
            return stat.S_ISLNK(os.fstat(file).st_mode)
        return self._made_files[handle] != "/"


def _split(events: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the mask, the process id and the records of each event."""
    start = 0
    while start < len(events):
        length, mask, pid = _EVENT.unpack_from(events, start)
        yield mask, pid, events[start + _EVENT.size : start + length]
        start += length


def _parse(records: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the handle of an event's folder, the name in it, and the handle of the file."""
    folder = name = file = b""
    while records:
        kind, length, handle_bytes = _RECORD.unpack_from(records)
        end = _RECORD.size + 4 + handle_bytes
        handle = records[_RECORD.size - 4 : end]
        if kind == _FOLDER_AND_NAME_RECORD:
            folder, name = handle, records[end:length].partition(b"\0")[0]
        elif kind == _FILE_RECORD:
            file = handle
        records = records[length:]
    return folder, name, file
