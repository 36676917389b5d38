"""`Snapshot`: the small handle that users hold on a saved VM."""

import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple, Self, Unpack

from agentenv_gym.errors import InvalidArgument
from agentenv_gym.keywords import SettingKeywords
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.stored_snapshot import StoredSnapshot, manifests
from agentenv_gym.sandbox.vm.bundle import Manifest
from agentenv_gym.settings import NodeSettings, Settings, VmSettings

# `Sandbox.restore` inherits these. Any other setting is a part of the saved VM, or has no effect.
_INHERITED = {
    *("backend", "firecracker", "cache_dir", "cache_limit_mib", "store", "memory_budget_mib"),
    *("network", "allowed_hosts", "step_timeout", "max_output_bytes", "plain_output"),
    *("pause_after", "suspend_after", "placement", "outage_timeout"),
}


class Source(NamedTuple):
    """Where a snapshot is kept, and the keywords that its sandbox was given."""

    stored: StoredSnapshot
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Snapshot:
    """A VM's memory, processes and disk at one moment. It is small, and can be pickled.

    It lasts until it is deleted or the process that asked for it ends, unless it is persisted.
    """

    id: str
    labels: Mapping[str, str] = field(compare=False)
    created: datetime = field(compare=False)
    _source: Source = field(compare=False, repr=False)

    def persist(self) -> None:
        """Make the snapshot permanent. This returns once it is durable in the store."""
        self._source.stored.persist()

    def delete(self) -> None:
        """Remove the snapshot, if it still exists. Descendants and running VMs are unharmed."""
        self._source.stored.delete()

    @classmethod
    def list(
        cls, labels: Mapping[str, str] | None = None, **settings: Unpack[SettingKeywords]
    ) -> builtins.list[Self]:
        """Return the snapshots with these labels, on this host and in the store, oldest first."""
        loaded = Settings.load(**settings)
        node, keywords = loaded.node, _inherited(loaded.given())
        return [
            cls(
                name,
                manifest.labels,
                manifest.created,
                Source(StoredSnapshot(name, node), keywords),
            )
            for name, (manifest, _) in manifests(node, arguments.labels(labels)).items()
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle plain values alone, so that the pickle depends on no other class of ours."""
        stored, keywords = self._source
        return {
            "id": self.id,
            "labels": dict(self.labels),
            "created": self.created,
            "cache_dir": str(stored.node.cache_dir),
            "store": stored.node.store,
            "keywords": dict(keywords),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old := state.get("_settings"):
            # The first release pickled all of its settings.
            place = {"cache_dir": old.cache_dir, "store": old.store}
            state = state | place | {"keywords": _inherited(old.given())}
        values = state["keywords"] | {"cache_dir": state["cache_dir"], "store": state["store"]}
        stored = StoredSnapshot(state["id"], NodeSettings.model_validate(values))
        public = {name: state[name] for name in ("id", "labels", "created")}
        vars(self).update(public, _source=Source(stored, state["keywords"]))


def new_handle(stored: StoredSnapshot, manifest: Manifest, settings: VmSettings) -> Snapshot:
    """Return the user's handle on a snapshot that a VM with these settings has just taken."""
    keywords = _inherited(stored.node.given() | settings.given())
    return Snapshot(stored.id, manifest.labels, manifest.created, Source(stored, keywords))


def source_of(snapshot: Snapshot) -> Source:
    """Open a snapshot to our own layers. A method would add to the public API."""
    return snapshot._source  # noqa: SLF001


def moved_to(snapshot: Snapshot, node: NodeSettings) -> Snapshot:
    """Return a handle that uses this node's paths, in place of those of the node that took it."""
    kept = {k: v for k, v in source_of(snapshot).keywords.items() if k in VmSettings.model_fields}
    keywords = kept | _inherited(node.given())
    return replace(snapshot, _source=Source(StoredSnapshot(snapshot.id, node), keywords))


def find(snapshot: object, node: NodeSettings) -> StoredSnapshot:
    """Look for a `Snapshot` or an id in this node's cache, and then in the store.

    A `Snapshot` knows its own store. An id is looked for in the node's.
    """
    if isinstance(snapshot, Snapshot):
        own_store = source_of(snapshot).stored.node.store
        return find(snapshot.id, node.model_copy(update={"store": own_store}))
    if not isinstance(snapshot, str):
        raise InvalidArgument(f"snapshot must be a Snapshot or its id, not {snapshot!r}")
    found = StoredSnapshot(snapshot, node)
    found.locate()
    return found


def _inherited(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in _INHERITED}
