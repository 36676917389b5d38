"""Moving files and folders into and out of a VM, in chunks and within limits."""

import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from agentenv_gym.errors import GuestError, LimitExceeded
from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox.machine import Machine

MAX_FILE_BYTES = 256 << 20

_CHUNK_BYTES = 1 << 20
_EXCLUDED_PER_ENTRY = 10


@dataclass(frozen=True)
class Entry:
    """A file, or with no data a folder. Its path is relative, and empty for the top of a tree."""

    path: str
    mode: int
    data: bytes | None


def read_file(machine: Machine, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    data = bytearray()
    while True:
        chunk = machine.call(wire.ReadFile(path, len(data), _CHUNK_BYTES), wire.Chunk)
        data += chunk.data
        if (size := max(chunk.file_size, len(data))) > limit:
            raise LimitExceeded(f"{path} has {size} bytes, and at most {limit} can be read")
        if len(chunk.data) < _CHUNK_BYTES:
            return bytes(data)


def write_file(machine: Machine, path: str, data: bytes, mode: int = -1) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise LimitExceeded(
            f"{len(data)} bytes for {path}: at most {MAX_FILE_BYTES} can be written"
        )
    for offset in range(0, max(1, len(data)), _CHUNK_BYTES):
        chunk = data[offset : offset + _CHUNK_BYTES]
        machine.call(wire.WriteFile(path, offset, chunk, mode), wire.Done)


def read_tree(
    machine: Machine, top: str, max_entries: int, max_bytes: int, exclude: Sequence[str] = ()
) -> list[Entry]:
    """Return the regular files and folders at `top`. Links, devices and setuid bits are dropped."""
    most = max_entries * (_EXCLUDED_PER_ENTRY if exclude else 1)
    listing = machine.call(wire.ListTree(top, most + 1), wire.Listing).entries.split(
        b"\0", most + 1
    )
    rows = [row for row in map(_parse_row, listing[:-1]) if not _is_excluded(row[0], exclude)]
    if len(listing) > most + 1 or len(rows) > max_entries:
        raise LimitExceeded(f"{top} holds more than {max_entries} files and folders")
    if (total := sum(size for _, mode, size in rows if stat.S_ISREG(mode))) > max_bytes:
        raise LimitExceeded(f"{top} holds {total} bytes, and at most {max_bytes} can be read")
    entries = []
    for path, mode, _ in rows:
        data = read_file(machine, _join(top, path), max_bytes) if stat.S_ISREG(mode) else None
        max_bytes -= len(data or b"")
        entries.append(Entry(path, mode & 0o777, data))
    return entries


def write_tree(machine: Machine, top: str, entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.data is None:
            machine.call(wire.MakeFolder(_join(top, entry.path), entry.mode), wire.Done)
        else:
            write_file(machine, _join(top, entry.path), entry.data, entry.mode)


def replace_tree(machine: Machine, top: str, entries: Iterable[Entry]) -> None:
    machine.call(wire.Remove(top), wire.Done)
    write_tree(machine, top, entries)


def host_tree(folder: Path) -> list[Entry]:
    """Return what lies under a folder on the host. Of a mode, only `executable` is kept."""
    entries = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        # pip compiles the Python files of the built-in tasks when it installs them.
        if "__pycache__" in relative.parts:
            continue
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(folder)):
            raise OSError(f"{path} is a link to something other than a file in {folder}")
        mode = 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644
        entries.append(Entry(str(relative), mode, None if path.is_dir() else path.read_bytes()))
    return entries


def _parse_row(row: bytes) -> tuple[str, int, int]:
    try:
        mode, size, name = row.split(b" ", 2)
        path = name.decode(errors="surrogateescape")
        if path.startswith("/") or ".." in PurePosixPath(path).parts or int(size) < 0:
            raise ValueError(path)
        return path, int(mode) & 0o177777, int(size)
    except ValueError:
        raise GuestError("the guest sent a malformed list of files") from None


def _is_excluded(path: str, patterns: Sequence[str]) -> bool:
    own = PurePosixPath(path)
    return any(each.match(x) for x in patterns if x for each in (own, *own.parents) if each.parts)


def _join(top: str, path: str) -> str:
    return f"{top}/{path}" if path else top
