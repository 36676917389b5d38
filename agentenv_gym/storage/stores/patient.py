"""`PatientStore`: any store, with its outages waited out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

from agentenv_gym.storage.stores import outages
from agentenv_gym.storage.stores.interface import Object, Store

T = TypeVar("T")


@dataclass(frozen=True)
class PatientStore:
    """A `Store` that repeats a request for as long as the store is unavailable, up to a limit.

    Attributes:
        direct: The store beneath, which raises `Unavailable` in place of waiting.
        before_each_try: Raises if a request must no longer be sent.
    """

    direct: Store
    location: str
    outage_seconds: float
    before_each_try: Callable[[], None] = lambda: None

    def put(self, key: str, contents: BinaryIO) -> None:
        def put_from_the_start() -> None:
            contents.seek(0)
            self.direct.put(key, contents)

        self.wait_out(put_from_the_start)

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        return self.wait_out(lambda: self.direct.get(key, offset, count))

    def stat(self, key: str) -> Object | None:
        return self.wait_out(lambda: self.direct.stat(key))

    def list(self, prefix: str) -> Iterator[Object]:
        return iter(self.wait_out(lambda: [*self.direct.list(prefix)]))

    def delete(self, key: str) -> None:
        self.wait_out(lambda: self.direct.delete(key))

    def wait_out(self, request: Callable[[], T]) -> T:
        def try_once() -> T:
            self.before_each_try()
            return request()

        return outages.wait_out(try_once, f"the store {self.location}", self.outage_seconds)
