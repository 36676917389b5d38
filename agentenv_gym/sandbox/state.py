"""A running VM's files: the layers that it came from, and the saving of what has changed since."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from agentenv_gym.sandbox.bundle import Bundle, Manifest, mirror
from agentenv_gym.storage import blobs
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.helper import WRITES
from agentenv_gym.storage.stack import Stack
from agentenv_gym.storage.views import open_views
from agentenv_gym.vmm.interface import DEVICES, DRIVES, MEMORY, Vmm

_FULL_BYTES = 4 << 20
_MODEST_BYTES = 32 << 20
_READ_ONLY_DRIVES = [name for name, access in DRIVES.items() if access == "read-only"]


class State:
    """The VM's folder links every layer that it needs, so nobody can delete one from under it."""

    def __init__(self, cache: Cache, folder: Path, origin: Bundle, resources: ExitStack) -> None:
        self._folder, self._manifest = folder, origin.manifest
        mirror(origin.folder, folder, origin.manifest)
        self._memory = Stack.open(folder, origin.manifest.memory)
        self._disk = Stack.open(folder, origin.manifest.disk)
        resources.callback(self._close_layers)
        self.views = open_views(cache, folder, self._memory, self._disk, origin.folder)
        resources.callback(self.views.close)
        (folder / MEMORY).symlink_to(self.views.memory)
        (folder / "disk").symlink_to(self.views.disk)
        for name in origin.manifest.files.keys() & {DEVICES, *_READ_ONLY_DRIVES}:
            (folder / name).symlink_to(origin.manifest.files[name])

    def save(
        self, vmm: Vmm, target: Path, labels: dict[str, str], attachments: Mapping[str, bytes]
    ) -> Bundle:
        """Write a paused VM to an empty folder. After a failure, the next save misses nothing."""
        files = {name: self._manifest.files[name] for name in _READ_ONLY_DRIVES}
        for name, data in attachments.items():
            (target / name).write_bytes(data)
        with vmm.saving(target / DEVICES) as pages, self.views.disk_changes() as blocks:
            memory, disk = self._memory.extended(target, pages), self._disk.extended(target, blocks)
            files |= {name: blobs.name_by_digest(target / name) for name in (DEVICES, *attachments)}
            manifest = Manifest(
                guest_protocol=self._manifest.guest_protocol,
                platform=self._manifest.platform,
                shape=self._manifest.shape,
                labels=labels,
                memory=memory.names,
                disk=disk.names,
                files=files,
            )
            bundle = Bundle.create(target, manifest, source=self._folder)
            mirror(target, self._folder, manifest)
            self._manifest, self._memory, self._disk = manifest, memory, disk
        return bundle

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

    def _close_layers(self) -> None:
        del self._memory, self._disk
