"""Moving file trees into and out of a VM as streams of parts. What comes out is checked.

An agent of protocol 1 cannot stream, so for it each file takes requests of its own.
"""

import os
import shlex
import stat
from collections.abc import Iterable, Iterator, Sequence

from agentenv_gym.errors import GuestError, LimitExceeded
from agentenv_gym.guest import parts
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.parts import Part
from agentenv_gym.guest.trees import exclusion
from agentenv_gym.sandbox.machine import Machine

_MAX_PATH_LENGTH = 4095
_MAX_LISTED_ENTRIES = 50_000
# Walking a large tree, or a slow store, may delay a batch.
_BATCH_SECONDS = 600.0


def read(machine: Machine, top: str, exclude: Sequence[str] = ()) -> Iterator[Part]:
    """Yield the folders, regular files and links at `top`, without setuid bits.

    No path leads out of the tree, unless through one of its links. The stream may be endless.
    """
    source = _streamed if machine.understands(wire.Pack) else _read_singly
    last = Part("", 0)
    for part in source(machine, top, exclude):
        if not (_is_well_formed(part) and (part.offset == 0 or _continues(last, part))):
            raise GuestError("the guest sent a malformed file tree")
        last = part
        yield part._replace(mode=stat.S_IFMT(part.mode) | part.mode & 0o777)


def write(machine: Machine, top: str, tree: Iterable[Part], owner: str = "") -> None:
    """Write a tree over what is at `top`. It belongs to `owner`, or else to root."""
    if not machine.understands(wire.Unpack):
        _write_singly(machine, top, tree)
        return
    for batch, _ in parts.batches(tree):
        if batch:
            machine.call(wire.Unpack(top, batch, owner), wire.Done, _BATCH_SECONDS)


def folder(permissions: int, path: str = "") -> Part:
    return Part(path, stat.S_IFDIR | permissions)


def listing(machine: Machine, top: str, limit: int) -> list[Part]:
    """Return up to `limit` of the regular files and folders at `top`, without their data."""
    rows = machine.call(wire.ListTree(top, limit), wire.Listing).entries.split(b"\0", limit)[:-1]
    try:
        fields = [row.split(b" ", 2) for row in rows]
        found = [Part(os.fsdecode(name), int(mode), size=int(size)) for mode, size, name in fields]
        if all(map(_is_well_formed, found)):
            return found
    except ValueError:
        pass
    raise GuestError("the guest sent a malformed list of files")


def join(top: str, path: str) -> str:
    return f"{top.rstrip('/')}/{path}" if path else top


def _streamed(machine: Machine, top: str, exclude: Sequence[str]) -> Iterator[Part]:
    request: wire.Message = wire.Pack(top, "".join(f"{each}\0" for each in exclude))
    while True:
        batch = machine.call(request, wire.Batch, _BATCH_SECONDS)
        try:
            yield from parts.decode(batch.parts)
        except ValueError as error:
            raise GuestError(f"the guest sent a malformed file tree: {error}") from None
        if batch.is_last:
            return
        if not batch.parts:
            raise GuestError("the guest sent an empty part of a file tree")
        request = wire.PackMore()


def _read_singly(machine: Machine, top: str, exclude: Sequence[str]) -> Iterator[Part]:
    entries, is_excluded = listing(machine, top, _MAX_LISTED_ENTRIES + 1), exclusion(exclude)
    if len(entries) > _MAX_LISTED_ENTRIES:
        raise LimitExceeded(f"{top} holds more than {_MAX_LISTED_ENTRIES} files and folders")
    excluded: set[str] = set()
    for entry in entries:
        if entry.path and (is_excluded(entry.path) or os.path.dirname(entry.path) in excluded):
            excluded.add(entry.path)
        elif stat.S_ISDIR(entry.mode):
            yield entry._replace(size=0)
        else:
            for offset in range(0, max(1, entry.size), parts.BATCH_BYTES):
                count = min(parts.BATCH_BYTES, entry.size - offset)
                request = wire.ReadFile(join(top, entry.path), offset, count)
                yield entry._replace(offset=offset, data=machine.call(request, wire.Chunk).data)


def _write_singly(machine: Machine, top: str, tree: Iterable[Part]) -> None:
    for part in tree:
        path, permissions = join(top, part.path), stat.S_IMODE(part.mode)
        if stat.S_ISDIR(part.mode):
            machine.call(wire.MakeFolder(path, permissions), wire.Done)
        elif stat.S_ISREG(part.mode):
            machine.call(wire.WriteFile(path, part.offset, part.data, permissions), wire.Done)
        else:
            script = os.fsencode(shlex.join(["ln", "-sfn", "--", os.fsdecode(part.data), path]))
            machine.call(wire.RunProcess(script, "/", {}, "0", _BATCH_SECONDS, 0), wire.Output)


def _is_well_formed(part: Part) -> bool:
    names = part.path.split("/") if part.path else []
    if {"", ".", ".."}.intersection(names) or "\0" in part.path:
        return False
    if len(part.path) > _MAX_PATH_LENGTH or not 0 <= part.mode <= 0xFFFF:
        return False
    if stat.S_ISREG(part.mode):
        return part.offset + len(part.data) <= part.size
    if stat.S_ISLNK(part.mode):
        return 0 < len(part.data) <= _MAX_PATH_LENGTH and b"\0" not in part.data
    return stat.S_ISDIR(part.mode) and not part.data


def _continues(last: Part, part: Part) -> bool:
    """Only a full piece of a file is followed by another, so a stream cannot trickle for ever."""
    is_same_file = (last.path, last.mode, last.size) == (part.path, part.mode, part.size)
    is_full = len(last.data) == parts.BATCH_BYTES
    return is_same_file and is_full and part.offset == last.offset + len(last.data)
