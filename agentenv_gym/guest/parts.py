"""How a file tree crosses the link: as batches of parts, so that neither side holds it whole."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BATCH_BYTES = 1 << 20

_MAX_BATCH_PARTS = 500
_HEADER = struct.Struct(">HqQQHI")


class Part(NamedTuple):
    """A folder, a symbolic link, or a piece of a regular file. A file's pieces come in order."""

    path: str
    """Relative to the top of the tree, which itself has an empty path."""
    mode: int
    """The file's type and permissions, as in `st_mode`."""
    data: bytes = b""
    """The piece of the file, or the link's target."""
    size: int = 0
    """The size of the whole file."""
    offset: int = 0
    mtime_ns: int = 0
    """Zero stands for the time of writing."""


def batches(parts: Iterable[Part]) -> Iterator[tuple[bytes, bool]]:
    """Encode parts in batches of a bounded size. Yield each, and whether it is the last."""
    batch, count = bytearray(), 0
    for part in parts:
        if len(batch) >= BATCH_BYTES or count == _MAX_BATCH_PARTS:
            yield bytes(batch), False
            batch, count = bytearray(), 0
        path = part.path.encode(errors="surrogateescape")
        mtime_ns = min(max(part.mtime_ns, -(2**63)), 2**63 - 1)
        batch += _HEADER.pack(
            part.mode, mtime_ns, part.size, part.offset, len(path), len(part.data)
        )
        batch += path
        batch += part.data
        count += 1
    yield bytes(batch), True


def decode(batch: bytes) -> Iterator[Part]:
    """Yield the parts of a batch. Raises `ValueError` if the last is cut short."""
    end = 0
    while end < len(batch):
        path_at = end + _HEADER.size
        if path_at > len(batch):
            raise ValueError("a part's header is cut short")
        mode, mtime_ns, size, offset, path_length, data_length = _HEADER.unpack_from(batch, end)
        data_at, end = path_at + path_length, path_at + path_length + data_length
        if end > len(batch):
            raise ValueError("a part is cut short")
        path = batch[path_at:data_at].decode(errors="surrogateescape")
        yield Part(path, mode, batch[data_at:end], size, offset, mtime_ns)
