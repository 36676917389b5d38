"""File requests. The policy may have put anything at a path, so nothing here can block."""

import errno
import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .protocol import MAX_FRAME_BYTES, Chunk, Listing


def read_file(path: str, offset: int, count: int) -> Chunk:
    with _open_regular(path, os.O_RDONLY) as descriptor:
        data = bytearray()
        # A file in /proc gives one page at a time.
        while part := os.pread(descriptor, count - len(data), offset + len(data)):
            data += part
        return Chunk(bytes(data), os.fstat(descriptor).st_size)


def write_file(path: str, offset: int, data: bytes, mode: int) -> None:
    flags = os.O_WRONLY
    if offset == 0:
        flags |= os.O_CREAT | os.O_TRUNC
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with _open_regular(path, flags) as descriptor:
        written = 0
        while written < len(data):
            written += os.pwrite(descriptor, data[written:], offset + written)
        if mode >= 0:
            os.fchmod(descriptor, mode)


def make_folder(path: str, mode: int) -> None:
    os.makedirs(path, exist_ok=True)
    os.chmod(path, mode)


def remove(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def list_tree(path: str, limit: int) -> Listing:
    entries = bytearray()
    for name, status in itertools.islice(_walk(path), limit):
        entries += b"%d %d %s\0" % (status.st_mode, status.st_size, os.fsencode(name))
        if len(entries) > MAX_FRAME_BYTES // 2:
            raise OSError(errno.E2BIG, "its paths are too long to list")
    return Listing(bytes(entries))


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield regular files and folders. Links are not followed, and vanished files are skipped."""
    folders = []
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(top)
        if stat.S_ISDIR(status.st_mode):
            folders.append("")
        if folders or stat.S_ISREG(status.st_mode):
            yield "", status
    while folders:
        folder = folders.pop()
        with suppress(FileNotFoundError), os.scandir(os.path.join(top, folder)) as children:
            for child in children:
                name = os.path.join(folder, child.name)
                if child.is_dir(follow_symlinks=False):
                    folders.append(name)
                elif not child.is_file(follow_symlinks=False):
                    continue
                with suppress(FileNotFoundError):
                    yield name, child.stat(follow_symlinks=False)


@contextmanager
def _open_regular(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    try:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)
