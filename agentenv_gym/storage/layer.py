"""Layers: the parts of a disk or a memory that differ from what lies beneath.

The format is OverlayBD's LSMT: a header, the data, a sorted index and a trailer. The index counts
in sectors. Unlike a sparse file, a layer means the same after any tool has copied it.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv_gym.errors import HostError
from agentenv_gym.storage import sparse
from agentenv_gym.storage.sparse import Piece

_SECTOR = 512
_BLOCK = 4096
_MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
# Magic, size of the header's fields, flags, index offset, index entries, virtual size, version.
_HEADER = struct.Struct("<24sIIQQQ76xBB")
_HEADER_FIELD_BYTES = 390
_IS_HEADER, _IS_DATA_FILE, _IS_SEALED = 1, 2, 4
# Offset (50 bits) and length (14); position in this file (55 bits), all zeros (1) and a tag (8).
_ENTRY = struct.Struct("<QQ")
_OFFSET_BITS, _POSITION_BITS = 50, 55
_MAX_ENTRY_BYTES = 4 << 20
_ZEROED = 1 << _POSITION_BITS


def write(path: Path, size: int, pieces: Iterable[Piece]) -> None:
    """Store pieces, in whole sectors and ascending order, of a device of `size` bytes."""
    index = bytearray()
    with path.open("xb") as file:
        position = file.write(_header(_IS_HEADER, 0, 0, size))
        for start, data in pieces:
            if start % _SECTOR or len(data) % _SECTOR:
                raise ValueError(f"{len(data)} bytes at offset {start} are not whole sectors")
            for at in range(0, len(data), _MAX_ENTRY_BYTES):
                part = data[at : at + _MAX_ENTRY_BYTES]
                where = (start + at) // _SECTOR | len(part) // _SECTOR << _OFFSET_BITS
                if part == bytes(len(part)):
                    index += _ENTRY.pack(where, position // _SECTOR | _ZEROED)
                else:
                    index += _ENTRY.pack(where, position // _SECTOR)
                    position += file.write(part)
        file.write(index + bytes(-(position + len(index)) % _BLOCK))
        file.write(_header(_IS_SEALED, position, len(index) // _ENTRY.size, size))


def read(path: Path) -> Iterator[Piece]:
    """Yield what a layer holds, in ascending order."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        index_offset, entries, size = _read_trailer(path, descriptor)
        index = os.pread(descriptor, entries * _ENTRY.size, index_offset)
        for where, source in _ENTRY.iter_unpack(index):
            offset = where % (1 << _OFFSET_BITS) * _SECTOR
            length = (where >> _OFFSET_BITS) * _SECTOR
            position = source % (1 << _POSITION_BITS) * _SECTOR
            is_zeroed = source & _ZEROED
            if offset + length > size or (not is_zeroed and position + length > index_offset):
                raise HostError(f"the layer {path} is damaged: its index points outside it")
            yield offset, bytes(length) if is_zeroed else os.pread(descriptor, length, position)


def unpack(path: Path, target: Path) -> None:
    """Write a layer out as a new sparse file."""
    with path.open("rb", buffering=0) as file:
        _, _, size = _read_trailer(path, file.fileno())
    sparse.write(target, read(path), size=size)


def pack(source: Path, path: Path) -> None:
    """Store a sparse file's data as a layer."""
    write(path, source.stat().st_size, sparse.read(source))


def _header(flags: int, index_offset: int, entries: int, size: int) -> bytes:
    fields = _HEADER_FIELD_BYTES, flags | _IS_DATA_FILE, index_offset, entries, size
    return _HEADER.pack(_MAGIC, *fields, 1, 1).ljust(_BLOCK, b"\0")


def _read_trailer(path: Path, descriptor: int) -> tuple[int, int, int]:
    start = os.fstat(descriptor).st_size - _BLOCK
    if start >= _BLOCK:
        trailer = os.pread(descriptor, _HEADER.size, start)
        magic, _, flags, index_offset, entries, size, _, _ = _HEADER.unpack(trailer)
        if magic == _MAGIC and flags & _IS_SEALED and index_offset + entries * _ENTRY.size <= start:
            return index_offset, entries, size
    raise HostError(f"the layer {path} is damaged: it has no valid trailer")
