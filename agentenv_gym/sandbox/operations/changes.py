"""How a sandbox's files differ from its template's."""

import difflib
import io
import stat
from collections.abc import Iterator
from contextlib import suppress

from agentenv_gym.errors import LimitExceeded, SandboxOSError
from agentenv_gym.guest.constants import ADDED, DELETED
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.operations.commands import AnyPath
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.sandbox.vm.client.inspection import Change, ChangeKind

DIFF_BYTES = 64 << 10
"""How long a diff may be, unless its caller allows more."""

_MAX_DIFF_BYTES, _MAX_FILE_BYTES = 256 << 20, 1 << 20
_CUT = "[the rest of the diff is left out]\n"


def changes(vm: ManagedVm, path: AnyPath) -> dict[str, ChangeKind]:
    top = arguments.path(path)
    with vm.using() as machine:
        return {change.path: change.kind for change in machine.guest.inspector.changes(top)}


def diff(vm: ManagedVm, path: AnyPath, max_bytes: int) -> str:
    top = arguments.path(path)
    limit = arguments.within(max_bytes, "max_bytes", len(_CUT), _MAX_DIFF_BYTES)
    text = bytearray()
    with vm.using() as machine:
        guest = machine.guest
        for change in guest.inspector.changes(top):
            text += "".join(_describe(guest, change)).encode(errors="replace")
            if len(text) > limit:
                return text[: text.rfind(b"\n", 0, limit - len(_CUT)) + 1].decode() + _CUT
    return text.decode()


def _describe(guest: GuestClient, change: Change) -> Iterator[str]:
    name = change.path if change.path.isprintable() else ascii(change.path)
    if change.is_folder:
        return
    if not change.is_file:
        link = f", a link to {change.target!r}" if change.target else ", not a regular file"
        yield f"{name} was {change.kind}{link}\n"
    elif not (texts := _both_texts(guest, change)):
        yield f"{name} was {change.kind}, and is binary or too large to show\n"
    elif texts[0] == texts[1]:
        yield f"{name} was {change.kind}, with mode {stat.S_IMODE(change.mode):o}\n"
    else:
        old, new = (io.StringIO(text, newline="\n").readlines() for text in texts)
        before, after = ("/dev/null" if change.kind == x else name for x in (ADDED, DELETED))
        for line in difflib.unified_diff(old, new, before, after):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _both_texts(guest: GuestClient, change: Change) -> tuple[str, str] | None:
    # It may have been something other than a file, and a running process may replace it.
    with suppress(LimitExceeded, SandboxOSError, UnicodeDecodeError):
        path, kind = change.path, change.kind
        old = b"" if kind == ADDED else guest.inspector.original(path, _MAX_FILE_BYTES)
        new = b"" if kind == DELETED else guest.read_file(path, _MAX_FILE_BYTES)
        if old is not None and b"\0" not in old + new:
            return old.decode(), new.decode()
    return None
