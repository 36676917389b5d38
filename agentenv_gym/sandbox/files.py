"""Moving single files into and out of a VM, in chunks and within limits."""

from agentenv_gym.errors import LimitExceeded
from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.sandbox.result import both_ends

MAX_FILE_BYTES = 256 << 20

_CHUNK_BYTES = 1 << 20


def read_file(machine: Machine, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    data = bytearray()
    while True:
        chunk = machine.call(wire.ReadFile(path, len(data), _CHUNK_BYTES), wire.Chunk)
        data += chunk.data
        if (size := max(chunk.file_size, len(data))) > limit:
            raise LimitExceeded(f"{path} has {size} bytes, and at most {limit} can be read")
        if len(chunk.data) < _CHUNK_BYTES:
            return bytes(data)


def read_ends(machine: Machine, path: str, limit: int) -> bytes:
    """Return a file, or if it has more than `limit` bytes, its ends as text around a marker."""
    head, size = _read_range(machine, path, 0, limit)
    if size <= limit:
        return head
    tail, _ = _read_range(machine, path, size - limit // 2, limit // 2)
    return both_ends(head, tail, size, limit).encode()


def write_file(machine: Machine, path: str, data: bytes, mode: int = -1) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise LimitExceeded(
            f"{len(data)} bytes for {path}: at most {MAX_FILE_BYTES} can be written"
        )
    for offset in range(0, max(1, len(data)), _CHUNK_BYTES):
        chunk = data[offset : offset + _CHUNK_BYTES]
        machine.call(wire.WriteFile(path, offset, chunk, mode), wire.Done)


def _read_range(machine: Machine, path: str, start: int, count: int) -> tuple[bytes, int]:
    """Return up to `count` bytes of a file, and its size."""
    data = b""
    while True:
        wanted = min(_CHUNK_BYTES, count - len(data))
        chunk = machine.call(wire.ReadFile(path, start + len(data), wanted), wire.Chunk)
        data += chunk.data[:wanted]
        if len(chunk.data) < wanted or len(data) >= min(count, chunk.file_size - start):
            return data, chunk.file_size
