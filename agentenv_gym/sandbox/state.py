"""A running VM's files: the layers that it came from, and the saving of what has changed since."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from agentenv_gym.sandbox.bundle import Bundle, Manifest
from agentenv_gym.storage import blobs, eviction, pins
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.helper import DISK, WRITES
from agentenv_gym.storage.record import mirror
from agentenv_gym.storage.stack import Stack
from agentenv_gym.storage.views import open_views
from agentenv_gym.vmm.interface import DEVICES, MEMORY, Vmm

_FULL_BYTES = 4 << 20
_MODEST_BYTES = 32 << 20


class State:
    """The VM's folder links every layer that it needs, so nobody can delete one from under it."""

    def __init__(
        self, cache: Cache, folder: Path, manifest: Manifest, resources: ExitStack
    ) -> None:
        self._cache, self._folder, self.manifest = cache, folder, manifest
        self._open: dict[str, Stack] = {}
        resources.callback(self._open.clear)
        pins.keep_alive(cache, folder)
        self.views = open_views(cache, folder, manifest.stacks(), manifest.hot)
        resources.callback(self.views.close)
        for role, path in self.views.paths.items():
            (folder / role).symlink_to(path)
        if DEVICES in manifest.files:
            (folder / DEVICES).symlink_to(manifest.files[DEVICES])

    def save(
        self, vmm: Vmm, target: Path, labels: dict[str, str], attachments: Mapping[str, bytes]
    ) -> Bundle:
        """Write a paused VM to an empty folder. After a failure, the next save misses nothing."""
        for name, data in attachments.items():
            (target / name).write_bytes(data)
        with vmm.saving(target / DEVICES) as pages, self.views.disk_changes() as blocks:
            changes = {MEMORY: pages, DISK: blocks}
            stacks = {role: self._stack(role).extended(target, changes[role]) for role in changes}
            files = {name: blobs.name_by_digest(target / name) for name in (DEVICES, *attachments)}
            added = sum(path.stat().st_size for path in target.iterdir())
            fields = {"created": datetime.now(UTC), "owner": None, "labels": labels, "files": files}
            layers = {role: stack.names for role, stack in stacks.items()}
            manifest = self.manifest.model_copy(update=fields | layers)
            bundle = Bundle.create(target, manifest, source=self._folder)
            mirror(target, self._folder, manifest)
            self.manifest = manifest
            self._open.update(stacks)
        eviction.make_room(self._cache, added)
        return bundle

    def uncache(self) -> None:
        self.views.uncache()
        blobs.uncache(self._folder)

    def is_host_full(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self._folder).free < _FULL_BYTES
        return False

    def has_filled_the_host(self) -> bool:
        """Tell whether the cache is full, and this VM has written over half of what all VMs have.

        Its failure is then its own doing, and must not be a way out of a zero.
        """
        with suppress(OSError, KeyError):
            if self.is_host_full():
                disks = self._folder.parent.parent.glob(f"*/vm-*/{WRITES}")
                written = {path.parent: path.stat().st_blocks * 512 for path in disks}
                return written[self._folder] > max(_MODEST_BYTES, sum(written.values()) / 2)
        return False

    def _stack(self, role: str) -> Stack:
        names = self.manifest.stacks()[role]
        return self._open.get(role) or Stack.open(self._cache, self._folder, names)
