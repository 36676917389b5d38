"""OverlayBD's ZFile: a file compressed in blocks, each with a checksum, that is read by range.

A checksum finds damage, but not forgery. So we add the SHA-256 of each block's contents after the
index, where other readers ignore it. One digest of that table, the "blocks digest", is kept in the
records that name the layer, and lets a reader verify any block without fetching the others.
"""

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import BinaryIO

import google_crc32c
import lz4.block
import numpy as np
import zstandard

from agentenv_gym.errors import HostError

_MAGIC = b"ZFile\0\1\0" + bytes.fromhex("74756a692e79796640416c6962616261")
# Magic, size of the fields, flags, index offset, index entries, original size, block size,
# algorithm, size of the dictionary, and whether blocks have checksums.
_HEADER = struct.Struct("<24sI4xQQQQ8xIB7xI?7x")
_HEADER_BYTES = 512
_IS_HEADER, _IS_DATA_FILE, _IS_SEALED = 1, 2, 4
_CHECKSUM = struct.Struct("<I")
_CHECKSUM_SEED = 100007
_MAX_BLOCK_BYTES = 1 << 24
_BLOCK_BYTES = 1 << 16
_DIGEST_BYTES = 32
_FETCH_BYTES = 8 << 20

_idle_decompressors: list[zstandard.ZstdDecompressor] = []


class Damaged(HostError):
    """A layer fails a checksum, is truncated, or has an invalid structure."""


class Algorithm(IntEnum):
    LZ4 = 1
    ZSTD = 2


def is_zfile(start: bytes) -> bool:
    return start.startswith(_MAGIC)


def write(
    source: BinaryIO,
    target: BinaryIO,
    algorithm: Algorithm = Algorithm.ZSTD,
    block: int = _BLOCK_BYTES,
    label: bytes = b"",
) -> str:
    """Compress `source` into `target`, and return its blocks digest.

    `label` is stored just before the trailer, where other readers ignore it.
    """

    def header(flags: int, index_offset: int, entries: int, size: int) -> bytes:
        fields = flags | _IS_DATA_FILE, index_offset, entries, size, block, algorithm, 0, True
        return _HEADER.pack(_MAGIC, _HEADER.size, *fields).ljust(_HEADER_BYTES, b"\0")

    zstd = zstandard.ZstdCompressor(level=1)
    target.write(header(_IS_HEADER, 0, 0, 0))
    lengths, table, size = [], bytearray(), 0
    while data := source.read(block):
        if algorithm is Algorithm.ZSTD:
            packed = zstd.compress(data)
        else:
            packed = lz4.block.compress(data, store_size=False)
        lengths.append(target.write(packed + _checksum(packed)))
        table += hashlib.sha256(data).digest()
        size += len(data)
    target.write(struct.pack(f"<{len(lengths)}I", *lengths) + table + label)
    target.write(header(_IS_SEALED, _HEADER_BYTES + sum(lengths), len(lengths), size))
    return _digest_of_table(bytes(table), size, block)


def blocks_digest(source: BinaryIO) -> str:
    """Return what `write` would, without compressing anything."""
    blocks = iter(lambda: source.read(_BLOCK_BYTES), b"")
    table = b"".join(hashlib.sha256(data).digest() for data in blocks)
    return _digest_of_table(table, source.tell(), _BLOCK_BYTES)


def has_block_digests(fetch: Callable[[int, int], bytes], stored_bytes: int, label: bytes) -> bool:
    """Tell whether a ZFile has our table of digests. Those of the first release do not."""
    start = stored_bytes - _HEADER_BYTES
    index_offset, entries = _HEADER.unpack(fetch(start, _HEADER.size))[3:5]
    return bool(index_offset + (4 + _DIGEST_BYTES) * entries + len(label) == start)


class Reader:
    """A random-access reader of a ZFile's uncompressed contents.

    It gets the compressed bytes from `fetch(offset, count)`. Given a blocks digest, it verifies
    every block that it reads against that.
    """

    def __init__(
        self,
        fetch: Callable[[int, int], bytes],
        stored_bytes: int,
        name: str,
        label: bytes = b"",
        blocks_digest: str = "",
    ) -> None:
        self._fetch, self._name = fetch, name
        self._last_block = -1, b""
        start = stored_bytes - _HEADER_BYTES
        if start < _HEADER_BYTES:
            raise self._damaged_error("it is cut short")
        fields = _HEADER.unpack(fetch(start, _HEADER.size))
        magic, _, _, index_offset, entries, size, block, algorithm, dictionary, checked = fields
        if (
            magic != _MAGIC
            or not 0 < block <= _MAX_BLOCK_BYTES
            or entries != -(-size // block)
            or index_offset + (4 + _DIGEST_BYTES * bool(blocks_digest)) * entries > start
            or algorithm not in list(Algorithm)
            or dictionary
        ):
            raise self._damaged_error("it has no valid trailer")
        self.size: int = size
        self._block: int = block
        self._algorithm = algorithm
        self.has_checksums: bool = checked
        lengths = np.frombuffer(fetch(index_offset, 4 * entries) if entries else b"", "<u4")
        self._offsets = np.cumsum(np.insert(lengths.astype(np.int64), 0, _HEADER_BYTES))
        if self._offsets[-1] > index_offset or not lengths.all():
            raise self._damaged_error("its index is not valid")
        if label and fetch(start - len(label), len(label)) != label:
            raise self._damaged_error("its contents do not match its name")
        self._table = b""
        if blocks_digest:
            self._table = fetch(index_offset + 4 * entries, _DIGEST_BYTES * entries)
            if _digest_of_table(self._table, size, block) != blocks_digest:
                raise self._damaged_error("the digests of its blocks do not match its record")

    def read(self, offset: int, count: int) -> bytes:
        """Return a range of the contents, fetching only the blocks that hold it."""
        end = min(offset + count, self.size)
        if offset >= end:
            return b""
        first, last = offset // self._block, -(-end // self._block)
        # A stack reads a layer in many short runs, between the pages that higher layers hide. So
        # the block that one read has ended in is kept for the next.
        number, kept = self._last_block
        blocks = [kept] if number == first else []
        blocks += self._read_blocks(first + len(blocks), last)
        self._last_block = last - 1, blocks[-1]
        return b"".join(blocks)[offset - first * self._block : end - first * self._block]

    def __iter__(self) -> Iterator[bytes]:
        return (self.read(offset, _FETCH_BYTES) for offset in range(0, self.size, _FETCH_BYTES))

    def _read_blocks(self, first: int, last: int) -> list[bytes]:
        if first == last:
            return []
        offsets = self._offsets[first : last + 1].tolist()
        base = offsets[0]
        packed = self._fetch(base, offsets[-1] - base)
        spans = enumerate(itertools.pairwise(offsets), start=first)
        return [self._unpack(n, packed[a - base : b - base]) for n, (a, b) in spans]

    def _unpack(self, number: int, packed: bytes) -> bytes:
        if self.has_checksums:
            packed, checksum = packed[: -_CHECKSUM.size], packed[-_CHECKSUM.size :]
            if checksum != _checksum(packed):
                raise self._damaged_error(f"block {number} fails its checksum")
        expected = min(self._block, self.size - number * self._block)
        try:
            if self._algorithm == Algorithm.ZSTD:
                data = _unpack_zstd(packed, expected)
            else:
                data = lz4.block.decompress(packed, uncompressed_size=expected)
        except (zstandard.ZstdError, lz4.block.LZ4BlockError) as error:
            raise self._damaged_error(f"block {number} does not decompress") from error
        if len(data) != expected:
            raise self._damaged_error(f"block {number} has the wrong length")
        if self._table and not self._table.startswith(
            hashlib.sha256(data).digest(), number * _DIGEST_BYTES
        ):
            raise self._damaged_error(f"block {number} does not match its SHA-256")
        return data

    def _damaged_error(self, what: str) -> Damaged:
        return Damaged(f"the layer {self._name} is damaged: {what}")


def _digest_of_table(table: bytes, size: int, block: int) -> str:
    return hashlib.sha256(struct.pack("<QQ", size, block) + table).hexdigest()


def _unpack_zstd(packed: bytes, size: int) -> bytes:
    # A frame that states its size gets that much memory, whatever the limit.
    if zstandard.frame_content_size(packed) > size:
        raise zstandard.ZstdError("the frame is larger than a block")
    # A decompressor is slow to make, and serves one thread at a time.
    try:
        decompressor = _idle_decompressors.pop()
    except IndexError:
        decompressor = zstandard.ZstdDecompressor()
    data = decompressor.decompress(packed, max_output_size=size)
    _idle_decompressors.append(decompressor)
    return data


def _checksum(data: bytes) -> bytes:
    # The usual CRC32C inverts its register before and after. OverlayBD's does neither.
    return _CHECKSUM.pack(google_crc32c.extend(_CHECKSUM_SEED ^ 0xFFFFFFFF, data) ^ 0xFFFFFFFF)
