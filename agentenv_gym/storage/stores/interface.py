"""What a store provides: durable objects under keys. A write is either whole or absent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol

RANGE_TIMEOUT_SECONDS = 8.0
"""How long a range request may receive nothing. This is short because a guest is waiting."""


@dataclass(frozen=True)
class Object:
    """The metadata of a stored object."""

    key: str
    size: int
    modified: float


class Store(Protocol):
    """A durable object store. Every failure raises `HostError`, or `Unavailable` if it may pass."""

    def put(self, key: str, contents: BinaryIO) -> None: ...

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        """Return an object or a range of it, or None if there is no such object."""

    def stat(self, key: str) -> Object | None: ...

    def list(self, prefix: str) -> Iterator[Object]:
        """Yield the objects right under a prefix that ends with a slash."""

    def delete(self, key: str) -> None:
        """Remove an object, if it exists."""
