"""Snapshots: small handles to saved VMs, which lie in the cache until they are persisted."""

import builtins
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from agentenv_gym.errors import InvalidArgument, SnapshotNotFound, host_errors
from agentenv_gym.sandbox.bundle import Bundle
from agentenv_gym.settings import Settings
from agentenv_gym.storage import scratch, sparse
from agentenv_gym.storage.cache import Cache, publish

_ID = re.compile(r"snap-[0-9a-f]{24}")


@dataclass(frozen=True)
class Snapshot:
    """A VM's memory, processes and disk at one moment. It is small, and can be pickled.

    It lasts until it is deleted or the process that asked for it ends, unless it is persisted.
    """

    id: str
    labels: Mapping[str, str] = field(compare=False)
    created: datetime = field(compare=False)
    _settings: Settings = field(compare=False, repr=False)

    def persist(self) -> None:
        """Make the snapshot permanent. This returns once it is durable in the store."""
        stored = self._settings.store / "snapshots" / self.id
        with host_errors(f"persist {self.id} in {self._settings.store}"):
            if not stored.exists():
                source = self._open().folder
                stored.parent.mkdir(parents=True, exist_ok=True)
                _copy_bundle(source, stored, self._settings.store / "incoming")

    def delete(self) -> None:
        """Remove the snapshot, if it still exists. Descendants and running VMs are unharmed."""
        store, root = self._settings.store, Cache(self._settings.cache_dir).scratch_root
        copies = [(folder, root) for folder in root.glob(f"*/*{self.id}")]
        copies += [(folder, store / "incoming") for folder in store.glob(f"snapshots/{self.id}")]
        with host_errors(f"delete {self.id}"):
            for folder, scratch_root in copies:
                # Moved first, so that nobody finds half of it.
                with suppress(FileNotFoundError), scratch.temporary_folder(scratch_root) as trash:
                    folder.rename(trash)

    @classmethod
    def list(cls, labels: Mapping[str, str] | None = None, **settings: Any) -> builtins.list[Self]:
        """Return the snapshots with these labels, on this host and in the store, oldest first."""
        wanted, where = checked_labels(labels), Settings.load(**settings)
        found = set()
        for folder in _homes(where, "snap-*"):
            with suppress(FileNotFoundError):
                found.add(cls._describe(folder, where))
        matching = (each for each in found if wanted.items() <= each.labels.items())
        return sorted(matching, key=lambda each: each.created)

    @classmethod
    def _find(cls, snapshot: object, settings: Settings) -> Self:
        """Return the snapshot that a `Snapshot` or an id names, if it still exists."""
        if isinstance(snapshot, cls):
            return cls._find(snapshot.id, snapshot._settings)
        if not isinstance(snapshot, str):
            raise InvalidArgument(f"snapshot must be a Snapshot or its id, not {snapshot!r}")
        return cls._describe(_home(settings, snapshot), settings)

    @classmethod
    def _register(cls, bundle: Bundle, settings: Settings) -> Self:
        """Turn a bundle in this process's scratch folder into a snapshot."""
        folder = bundle.folder.rename(bundle.folder.with_name(f"snap-{secrets.token_hex(12)}"))
        return cls._describe(folder, settings)

    @classmethod
    def _describe(cls, folder: Path, settings: Settings) -> Self:
        manifest = Bundle(folder).manifest()
        return cls(folder.name, manifest.labels, manifest.created, settings)

    def _adopt(self) -> None:
        """Tie the snapshot's life to this process, in place of the one that took it."""
        with host_errors(f"take over {self.id}"):
            own = scratch.own_folder(Cache(self._settings.cache_dir).scratch_root)
            _home(self._settings, self.id).rename(own / self.id)

    def _open(self) -> Bundle:
        """Return the snapshot's files in the cache, fetching them from the store if need be."""
        root = Cache(self._settings.cache_dir).scratch_root
        home = _home(self._settings, self.id)
        if home.is_relative_to(root):
            return Bundle(home)
        with host_errors(f"fetch {self.id} from {self._settings.store}"):
            copy = scratch.own_folder(root) / f"copy-of-{self.id}"
            if not copy.exists():
                _copy_bundle(home, copy, root)
        return Bundle(copy)


def checked_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if isinstance(labels, Mapping) and all(isinstance(x, str) for x in (*labels, *labels.values())):
        return dict(labels)
    raise InvalidArgument(f"labels must map str to str, unlike {labels!r}")


def _homes(settings: Settings, pattern: str) -> list[Path]:
    cached = Cache(settings.cache_dir).scratch_root.glob(f"*/{pattern}")
    stored = settings.store.glob(f"snapshots/{pattern}")
    return [*(folder for folder in cached if scratch.is_live(folder.parent)), *stored]


def _home(settings: Settings, snapshot_id: str) -> Path:
    if _ID.fullmatch(snapshot_id) and (homes := _homes(settings, snapshot_id)):
        return homes[0]
    raise SnapshotNotFound(
        f"there is no snapshot {snapshot_id!r} in {settings.cache_dir} or {settings.store}. "
        "A snapshot ends with the process that took it, unless it was persisted."
    )


def _copy_bundle(source: Path, target: Path, scratch_root: Path) -> None:
    with scratch.temporary_folder(scratch_root) as folder:
        for path in filter(Path.is_file, source.iterdir()):
            sparse.share(path, folder / path.name)
        try:
            publish(folder, target)
        except OSError:
            if not target.exists():
                raise
