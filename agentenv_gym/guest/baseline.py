"""A container's files as they were in its template, and how they differ now.

A container's root is an overlay: its image, and an upper folder with all that has been written.
The baseline is a copy of that folder, laid read-only over the same image. Both lie outside the
container, so its processes can neither see nor change them.
"""

import errno
import hashlib
import marshal
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from . import files, mounts
from .constants import ADDED, CHANGED, DELETED
from .mounts import Overlay
from .protocol import Chunk

_MAX_KEPT_BYTES = 64 << 20
# With either attribute, a folder of the overlay no longer shows the image's folder of its path.
_REPLACING = ("trusted.overlay.opaque", "trusted.overlay.redirect")
_PIECE_BYTES = 1 << 18

_Stamp = tuple[int, int]


class Change(NamedTuple):
    """One path that differs. `mode` and `size` are of what is there now, or else of what was."""

    path: str
    kind: str
    mode: int
    size: int
    target: str
    """What a link points to."""


class Baseline:
    """The files that a container had when this was made.

    A file that was written before then is copied, the smallest first, up to a limit. Of the others
    only the name, the size and a stamp are kept, which is enough to notice any change.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._copy, self._index = f"{overlay.folder}/baseline", f"{overlay.folder}/baseline-index"
        found = [(f"/{name}".rstrip("/"), status) for name, status in files.walk(overlay.upper)]
        self._not_kept = _past_the_limit(found)
        for path, status in found:
            self._keep(path, status)
        with open(self._index, "wb") as index:
            marshal.dump({path: _stamp(status) for path, status in found}, index)
        self._old = mounts.mount_read_only_overlay(self._copy, overlay.lower)
        self._old_root = os.open(self._old, os.O_RDONLY)

    def changes(self, top: str) -> Iterator[Change]:
        """Yield what differs at a real path and beneath it. A folder comes before its contents."""
        with open(self._index, "rb") as index:
            stamps: dict[str, _Stamp] = marshal.loads(index.read())
        top = top.rstrip("/")
        pending = [("", True, True, False)]
        while pending:
            folder, was_there, is_there, is_replaced = pending.pop()
            if is_replaced or not (was_there and is_there):
                roots = [self._old] * was_there + [self._overlay.root] * is_there
            else:
                roots = [self._copy, self._overlay.upper]
            for name in sorted({x for root in roots for x in _names(root + folder)}):
                path = f"{folder}/{name}"
                is_wanted = f"{path}/".startswith(f"{top}/")
                if not (is_wanted or top.startswith(f"{path}/")):
                    continue
                written = _status(self._overlay.upper + path)
                is_as_written = bool(written and stamps.get(path) == _stamp(written))
                if is_as_written and not (is_replaced or _is_folder(written)):
                    continue
                old = _status(self._old + path) if was_there else None
                new = _status(self._overlay.root + path) if is_there else None
                if is_wanted and (change := self._compare(path, old, new, is_as_written)):
                    yield change
                if _is_folder(old) or _is_folder(new):
                    is_other = is_replaced or (bool(old and new) and self._is_replaced(path))
                    pending.append((path, _is_folder(old), _is_folder(new), is_other))

    def read(self, path: str, offset: int, count: int) -> Chunk:
        """Read a file as it was. Its path must hold no link."""
        if path in self._not_kept:
            raise OSError(errno.ENODATA, "the template is too large for a copy to have been kept")
        return files.read_file(self._old + path, offset, count)

    def restore(self, path: str) -> bool:
        """Put one entry back, with its parents. Return False for a file whose data was not kept.

        The caller has made the container its root.
        """
        names = path.split("/")
        for end in range(2, len(names) + 1):
            each = "/".join(names[:end])
            old = os.lstat(each[1:], dir_fd=self._old_root)
            if not (_is_folder(old) and _is_folder(_status(each))):
                files.remove(each)
                _copy_entry(each[1:], each, old, source_folder=self._old_root)
        return path not in self._not_kept

    def _keep(self, path: str, status: os.stat_result) -> None:
        source, copy = self._overlay.upper + path, self._copy + path
        # A service of the template may remove a file at any moment.
        with suppress(FileNotFoundError):
            _copy_entry(source, copy, status, has_data=path not in self._not_kept)
            for name in os.listxattr(source) if _is_folder(status) else ():
                if name in _REPLACING:
                    os.setxattr(copy, name, os.getxattr(source, name))

    def _is_replaced(self, folder: str) -> bool:
        for root in self._overlay.upper, self._copy:
            # Either may lack the folder.
            with suppress(FileNotFoundError, NotADirectoryError):
                if any(name in _REPLACING for name in os.listxattr(root + folder)):
                    return True
        return False

    def _compare(
        self, path: str, old: os.stat_result | None, new: os.stat_result | None, is_as_written: bool
    ) -> Change | None:
        status, root = (new, self._overlay.root) if new else (old, self._old)
        if not status or (old and new and (is_as_written or self._is_same(path, old, new))):
            return None
        kind = CHANGED if old and new else ADDED if new else DELETED
        target = _target(root + path) if stat.S_ISLNK(status.st_mode) else ""
        return Change(path, kind, status.st_mode, status.st_size, target)

    def _is_same(self, path: str, old: os.stat_result, new: os.stat_result) -> bool:
        was, now = self._old + path, self._overlay.root + path
        if (old.st_mode, old.st_uid, old.st_gid) != (new.st_mode, new.st_uid, new.st_gid):
            return False
        if not stat.S_ISREG(old.st_mode):
            return not stat.S_ISLNK(old.st_mode) or _target(was) == _target(now)
        return old.st_size == new.st_size and path not in self._not_kept and _is_equal(was, now)


def digest(path: str) -> str:
    """Return the SHA-256 of a regular file, or nothing if there is none at the path."""
    with suppress(OSError), files.open_regular(path, os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
        hashed = hashlib.sha256()
        while piece := os.read(descriptor, _PIECE_BYTES):
            hashed.update(piece)
        return hashed.hexdigest()
    return ""


def _past_the_limit(found: list[tuple[str, os.stat_result]]) -> set[str]:
    room, left_out = min(_MAX_KEPT_BYTES, mounts.free_disk_bytes() // 16), set()
    for size, path in sorted((x.st_size, path) for path, x in found if stat.S_ISREG(x.st_mode)):
        if (room := room - size) < 0:
            left_out.add(path)
    return left_out


def _copy_entry(
    source: str,
    target: str,
    status: os.stat_result,
    *,
    source_folder: int | None = None,
    has_data: bool = True,
) -> None:
    """Copy one entry of any type, with its owner, mode and times. A folder's copy is empty."""
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source, dir_fd=source_folder), target)
    elif stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
    elif stat.S_ISREG(status.st_mode):
        descriptor = os.open(source, os.O_RDONLY, dir_fd=source_folder)
        with open(descriptor, "rb") as original, open(target, "xb") as copy:
            if has_data:
                shutil.copyfileobj(original, copy)
            copy.truncate(status.st_size)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    os.lchown(target, status.st_uid, status.st_gid)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _stamp(status: os.stat_result) -> _Stamp:
    """Return what any change to a file alters. No process in a container can set either part."""
    return status.st_ino, status.st_ctime_ns


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


# Running processes may remove or replace an entry at any moment, so these take it as gone.


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _names(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder) if stat.S_ISDIR(os.lstat(folder).st_mode) else []
    return []


def _target(link: str) -> str:
    with suppress(OSError):
        return os.readlink(link)
    return ""


def _is_equal(one: str, other: str) -> bool:
    flags = os.O_RDONLY | os.O_NOFOLLOW
    with (
        suppress(OSError),
        files.open_regular(one, flags) as a,
        files.open_regular(other, flags) as b,
    ):
        while (piece := os.read(a, _PIECE_BYTES)) == os.read(b, _PIECE_BYTES):
            if not piece:
                return True
    return False
