"""Things that are built once for all who share a store: images and templates."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar, cast

from agentenv_gym.errors import host_errors
from agentenv_gym.host import waiting
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.local.cache import fingerprint
from agentenv_gym.storage.manifests.record import Record
from agentenv_gym.storage.manifests.repository import EXCLUSIVE, Deleted, Repository
from agentenv_gym.storage.stores import lease

R = TypeVar("R", bound=Record)

_known: dict[tuple[str, str], Record] = {}


class Built(Generic[R]):
    """A handle on a record in the store, such as an image, that is built if it is missing.

    Nothing is read or built before it is needed.
    """

    def __init__(
        self, node: NodeSettings, key: str, kind: type[R], build: Callable[[Path], R]
    ) -> None:
        """`build` puts the layers in an empty folder, and returns their record."""
        self.key = key
        self._node, self._kind, self._build = node, kind, build

    def exists(self) -> bool:
        is_known = (self._node.store, self.key) in _known
        return is_known or bool(Repository(self._node).store.stat(self.key))

    def record(self) -> R:
        where = self._node.store, self.key
        if where not in _known:
            repository = Repository(self._node)
            _known[where] = repository.read(self.key, self._kind) or self._build_once(repository)
        return cast(R, _known[where])

    def rebuild(self) -> R:
        """Replace the stored record by a new build. What was made from the old one is unharmed."""
        repository = Repository(self._node)
        record = _known[self._node.store, self.key] = self._build_and_upload(repository)
        return record

    def lay_out(self, folder: Path) -> R:
        """Put the layers in a folder, and return their record. A deleted one is built again."""
        repository, record = Repository(self._node), self.record()
        try:
            repository.lay_out(self.key, record, folder)
        except Deleted:
            forget(self._node, self.key)
            for name in record.digests():
                for path in folder.glob(f"{name}*"):
                    path.unlink()
            repository.lay_out(self.key, record := self.record(), folder)
        return record

    def _build_once(self, repository: Repository) -> R:
        cache, name = repository.cache, fingerprint([repository.location, self.key])
        other_build = f"another process to build {self.key}"
        with host_errors(f"write to the cache {cache.root}"):
            (cache.root / "locks").mkdir(parents=True, exist_ok=True)
            # With this lock, processes on one node wait for each other without polling the store.
            with waiting.locked(cache.root / "locks" / name, other_build):
                if record := repository.read(self.key, self._kind):
                    return record
                with lease.exclusive(
                    repository.store, EXCLUSIVE, fingerprint(self.key), other_build
                ):
                    if not (record := repository.read(self.key, self._kind)):
                        record = self._build_and_upload(repository)
        eviction.trim(cache)
        return record

    def _build_and_upload(self, repository: Repository) -> R:
        with repository.cache.temporary_folder() as folder:
            return repository.upload(self.key, self._build(folder), folder, owner=None)


def forget(node: NodeSettings, key: str) -> None:
    """Drop this process's copy of a record, so that it is read from the store again."""
    _known.pop((node.store, key), None)
