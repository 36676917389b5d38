"""The binding between libfuse and our `FileSystem`. Importing this module loads libfuse."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from agentenv_gym.storage.helper.filesystem import FileSystem

os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
import mfusepy

# Reads that wait for a store must not hold up those of other VMs, even while it is down.
_THREADS = 4096


class _Mount(mfusepy.FUSE):  # type: ignore[misc]
    def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
        """Read straight into libfuse's buffer, where mfusepy would copy every byte again."""
        array = _array_type(size).from_address(ctypes.addressof(buffer.contents))
        return int(self.operations.read(path.decode(), memoryview(array).cast("B"), offset))


def serve(files: FileSystem, folder: Path) -> None:
    """Mount the files on a folder, and answer the kernel until they are unmounted."""
    # Under root, VMMs run as other users, who need access to the mount. Each can still reach only
    # the files that it is given, since the folder's parent is private. With `auto_unmount`,
    # fusermount3 removes the mount if we are killed. For other users, the next helper does that.
    options = {"allow_other": True, "auto_unmount": True} if os.geteuid() == 0 else {}
    _Mount(
        files,
        str(folder),
        raw_fi=True,
        foreground=True,
        fsname="agentenv",
        max_threads=_THREADS,
        **options,
    )


@functools.cache
def _array_type(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    return ctypes.c_char * size
