"""Garbage collection of the store and the cache. It is safe while other processes work."""

import json
import math

from agentenv_gym.errors import host_errors
from agentenv_gym.host.threads import in_parallel
from agentenv_gym.images.catalog import PREFIXES, TAGS
from agentenv_gym.images.image import BUILD_CACHE, IMAGES, Image
from agentenv_gym.sandbox.vm.bundle import SNAPSHOTS, TEMPLATES, Manifest
from agentenv_gym.storage.layers import pins
from agentenv_gym.storage.local import eviction, scratch
from agentenv_gym.storage.manifests.record import Record
from agentenv_gym.storage.manifests.repository import (
    COLLECTION,
    EXCLUSIVE,
    PROCESS,
    STORED_LAYERS,
    UPLOAD,
    Repository,
)
from agentenv_gym.storage.stores import lease
from agentenv_gym.storage.stores.folder import INCOMING
from agentenv_gym.storage.stores.interface import Object, Store
from agentenv_gym.storage.stores.lease import Lease

_RECORDS: dict[str, type[Record]] = {SNAPSHOTS: Manifest, TEMPLATES: Manifest, IMAGES: Image}
_LEASES = (UPLOAD, COLLECTION, PROCESS, EXCLUSIVE, pins.KIND)
_LONGEST_RUN_SECONDS = 90 * 24 * 3600
_BUILD_CACHE_SECONDS = 7 * 24 * 3600


def collect_store(repository: Repository) -> int:
    """Delete what no record, upload or running VM needs, and return how many bytes that was."""
    store = repository.store
    with host_errors("release this node's layers"):
        repository.pins.release_unused()
    with Lease(store, COLLECTION) as collecting:
        now, grace = collecting.now(), store.outage_seconds
        # An upload writes its record before it drops its lease, so those leases are read first.
        needed = _announced(store, collecting.others(UPLOAD, grace))
        stale = _stale_build_cache(store, now)
        in_parallel(store.delete, [each.key for each in stale])
        stored = [(each, kind) for prefix, kind in _RECORDS.items() for each in store.list(prefix)]
        records = in_parallel(lambda each: repository.read(each[0].key, each[1], now), stored)
        needed.update(name for record in records if record for name in record.digests())
        # A reader announces itself before it last looks at its record, so these are read last.
        needed |= _announced(store, collecting.others(pins.KIND, grace))
        orphans = [each for (each, _), record in zip(stored, records, strict=True) if not record]
        layers = store.list(STORED_LAYERS)
        unused = [x for x in layers if x.key.removeprefix(STORED_LAYERS) not in needed]
        leftovers = _leftovers(store, now - grace)
        # Records go first, so that none is ever left without its layers.
        for group in orphans, unused, leftovers:
            in_parallel(collecting.guarded_store.delete, [each.key for each in group])
    return sum(each.size for each in (*stale, *orphans, *unused, *leftovers))


def collect_cache(repository: Repository) -> int:
    """Delete this node's copies that nothing links to, and return their size."""
    with host_errors(f"clean {repository.cache.root}"):
        scratch.sweep(repository.cache.scratch_root)
        return eviction.evict(repository.cache, math.inf)


def _announced(store: Store, keys: list[str]) -> set[str]:
    """Return the layers that these leases list as in use."""
    return {name for note in in_parallel(store.get, keys) for name in json.loads(note or "[]")}


def _stale_build_cache(store: Store, now: float) -> list[Object]:
    stored = [each for prefix in (TEMPLATES, IMAGES) for each in store.list(prefix)]
    cached = [x for x in stored if x.key.partition("/")[2].startswith(BUILD_CACHE)]
    return [x for x in (*cached, *store.list(PREFIXES)) if x.modified < now - _BUILD_CACHE_SECONDS]


def _leftovers(store: Store, now: float) -> list[Object]:
    """Return the half-written objects and leases of dead processes, and the tags of old runs."""
    prefixes = INCOMING, *(f"leases/{kind}/" for kind in _LEASES)
    at_work = [each for prefix in prefixes for each in store.list(prefix)]
    old_runs = [each for each in store.list(TAGS) if each.modified < now - _LONGEST_RUN_SECONDS]
    return [each for each in at_work if not lease.is_live(each.modified, now)] + old_runs
