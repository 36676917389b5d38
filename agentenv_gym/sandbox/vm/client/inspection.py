"""What the guest agent knows of a container's files and processes, without asking its programs."""

import errno
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

from agentenv_gym.errors import GuestError, LimitExceeded, SandboxOSError
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.constants import ADDED, CHANGED, DELETED
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox.vm.client import calls
from agentenv_gym.sandbox.vm.client.calls import TREE_SECONDS, AgentHost, Call
from agentenv_gym.sandbox.vm.client.transfers import CHUNK_BYTES

ChangeKind = Literal["added", "changed", "deleted"]

MAX_ROWS, _MAX_TABLE_BYTES = 2_000_000, 256 << 20
_PATHS_AT_A_TIME = 1000


class Change(NamedTuple):
    """A path that differs from the template. The rest is of what is there now, or else was."""

    path: str
    kind: ChangeKind
    mode: int = stat.S_IFREG
    size: int = 0
    target: str = ""
    """What a link points to."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


class Use(NamedTuple):
    """A real path, or a Python module's name, that a traced thread has used or looked for."""

    thread: str
    how: str
    name: str
    exists: bool


class Write(NamedTuple):
    """A path that a watched process has written to, moved or removed.

    A name alone is in a folder that is gone.
    """

    path: str
    what: str
    """One of the kinds in `guest.constants`, such as `FILE`."""


class Inspector:
    """Compares a container with its template, and observes its processes. Its methods block."""

    def __init__(self, host: AgentHost) -> None:
        self._host = host

    def save_baseline(self) -> None:
        """Have the guest remember its files as they are, which makes them the template's."""
        event_loop.run(calls.ask(self._host, wire.SaveBaseline(), wire.Done, TREE_SECONDS))

    def changes(self, top: str = "/") -> list[Change]:
        """Return what differs at a path and beneath it, sorted by path."""
        calls.require(self._host, wire.ListChanges, "listing changes")
        return sorted(map(_change, self._table(wire.ListChanges(top), len(Change._fields))))

    def original(self, path: str, limit: int) -> bytes | None:
        """Return a file as the template has it, or None if it is larger or was not kept."""
        data = b""
        while True:
            request = wire.ReadOriginal(path, len(data), CHUNK_BYTES)
            try:
                chunk = event_loop.run(calls.ask(self._host, request, wire.Chunk))
            except SandboxOSError as error:
                if error.errno != errno.ENODATA:
                    raise
                return None
            data += chunk.data
            if max(chunk.file_size, len(data)) > limit:
                return None
            if len(chunk.data) < CHUNK_BYTES:
                return data

    def revert(self, changes: Iterable[Change]) -> list[str]:
        """Undo changes. Return the files that are back in name only, as no copy was kept."""
        lacking = []
        for some in _in_groups(sorted(changes)):
            added = _joined(x.path for x in some if x.kind == ADDED)
            others = _joined(x.path for x in some if x.kind != ADDED)
            lacking += [path for (path,) in self._table(wire.Revert(added, others), 1)]
        return lacking

    def digests(self, files: Sequence[Change]) -> dict[str, str]:
        """Return the SHA-256 of each, by path. It is empty where there is no regular file."""
        return self._about_each(files, wire.Digest)

    def destinations(self, links: Sequence[Change]) -> dict[str, str]:
        """Return where each leads in the end, by path. /dev, /proc and /sys are not looked into."""
        return self._about_each(links, wire.Resolve)

    def start_trace(self) -> None:
        """Record the paths that the processes which are started from now on use."""
        event_loop.run(calls.ask(self._host, wire.StartTrace(), wire.Done, TREE_SECONDS))

    def end_trace(self) -> list[Use]:
        rows = self._table(wire.EndTrace(), len(Use._fields))
        return [Use(thread, how, name, bool(exists)) for thread, how, name, exists in rows]

    def start_watch(self) -> None:
        """Record what the processes that are running now, and their descendants, write."""
        event_loop.run(calls.ask(self._host, wire.StartWatch(), wire.Done))

    def end_watch(self) -> list[Write]:
        """End all of the container's processes, and return what was recorded."""
        rows = self._table(wire.EndWatch(), len(Write._fields))
        return sorted(map(Write._make, rows))

    def _about_each(
        self, changes: Sequence[Change], request: Callable[[bytes], wire.Message]
    ) -> dict[str, str]:
        found: dict[str, str] = {}
        for some in _in_groups(changes):
            rows = self._table(request(_joined(x.path for x in some)), 1)
            found |= {change.path: answer for change, (answer,) in zip(some, rows, strict=False)}
        return found

    def _table(self, request: wire.Message, width: int) -> Iterator[Sequence[str]]:
        fields = event_loop.run(self._fields(request, width))
        return (fields[start : start + width] for start in range(0, len(fields), width))

    async def _fields(self, request: wire.Message, width: int) -> list[str]:
        fields: list[str] = []
        size = 0
        with Call(self._host, getattr(request, "path", None)) as call:
            while True:
                page = await call.ask(request, wire.Rows, TREE_SECONDS)
                fields += page.fields.decode(errors="surrogateescape").split("\0")[:-1]
                size, request = size + len(page.fields), wire.Continue()
                if len(fields) % width or not (page.fields or page.is_last):
                    await call.reject("a malformed table")
                if len(fields) > MAX_ROWS * width or size > _MAX_TABLE_BYTES:
                    raise LimitExceeded(
                        f"there are more than {MAX_ROWS} paths, or {_MAX_TABLE_BYTES >> 20} MiB of "
                        "their names"
                    )
                if page.is_last:
                    return fields


def _change(row: Sequence[str]) -> Change:
    path, kind, mode, size, target = row
    is_plain = path.startswith("/") and not {"", ".", ".."} & set(path.split("/")[1:])
    are_numbers = mode.isdecimal() and size.isdecimal() and len(mode + size) < 30
    if not (is_plain and are_numbers and kind in (ADDED, CHANGED, DELETED)):
        raise GuestError(f"the guest sent a malformed change: {row!r:.200}")
    return Change(path, cast(ChangeKind, kind), int(mode) & 0xFFFF, int(size), target)


def _in_groups(changes: Sequence[Change]) -> Iterator[Sequence[Change]]:
    return (changes[x : x + _PATHS_AT_A_TIME] for x in range(0, len(changes), _PATHS_AT_A_TIME))


def _joined(paths: Iterable[str]) -> bytes:
    return "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")
