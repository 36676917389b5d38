"""The floor: the bare VMM over plain files, with the least guest that can run a command.

It shares with the product only the kernel, the image's files, and the calls that drive a VMM. It
sets no clock, keeps no layers, has no memory budget, and trusts the guest.
"""

import inspect
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from agentenv_gym.bench import least_guest
from agentenv_gym.bench.subjects import Subject
from agentenv_gym.errors import HostError
from agentenv_gym.images.system.build import System, initramfs_for
from agentenv_gym.images.system.disk import create_disk
from agentenv_gym.sandbox.vm.bundle import Origin
from agentenv_gym.settings import Settings
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.storage.helper import DISK
from agentenv_gym.storage.layers.stack import Stack
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import DEVICES, MEMORY, Vmm

_SECONDS = 600.0
_READ_ONLY = ("tools", "image")
_SAVED_DEVICES, _SAVED_PAGES = "saved", "pages"
# The VMM may run as another user.
_ANY_VMM = 0o666


class PlainTemplate:
    """The least guest, booted and saved as plain files in an empty folder."""

    def __init__(self, settings: Settings, like: Origin, folder: Path) -> None:
        """The guest gets the shape and the read-only drives of the template `like`."""
        self._backend, self._cache = open_backend(settings.node), Cache.of(settings.node)
        self.folder, manifest = folder, like.lay_out(folder)
        self._shape = manifest.shape
        for role in _READ_ONLY:
            stack = Stack.open(self._cache, folder, manifest.stacks()[role])
            sparse.write(folder / role, stack.pieces(), size=stack.size)
        sparse.write(folder / MEMORY, [], size=self._shape.memory_bytes)
        create_disk(folder / DISK, settings.disk_mib)
        initramfs = folder / "least-initramfs"
        initramfs.write_bytes(initramfs_for(self._cache, inspect.getsource(least_guest)))
        for name in *_READ_ONLY, MEMORY, DISK, initramfs.name:
            (folder / name).chmod(_ANY_VMM)
        kernel = System(self._cache).kernel
        with ExitStack() as resources:
            vmm = self._backend.boot(folder, self._shape, kernel, initramfs, None)
            resources.callback(vmm.close)
            _run(resources.enter_context(_connect(vmm)), "cd /opt; ls")
            vmm.pause()
            with vmm.saving(folder / DEVICES) as pages:
                written = list(pages)
        _write_over(folder / MEMORY, written)

    def restore(
        self, resources: ExitStack, devices: Path, disk: Path, pages: Sequence[Piece] = ()
    ) -> tuple[Vmm, Path]:
        """Start a VM whose memory is the template's, with `pages` over it."""
        own = scratch.new_folder(self._cache.scratch_root, "floor")
        resources.callback(scratch.remove, own)
        for name in _READ_ONLY:
            (own / name).symlink_to(self.folder / name)
        (own / DEVICES).symlink_to(devices)
        sparse.copy(disk, own / DISK)
        (own / DISK).chmod(_ANY_VMM)
        if pages and not self._backend.can_patch:
            sparse.copy(self.folder / MEMORY, own / MEMORY)
            _write_over(own / MEMORY, pages)
        else:
            (own / MEMORY).symlink_to(self.folder / MEMORY)
        vmm = self._backend.restore(own, self._shape, None, pages)
        resources.callback(vmm.close)
        return vmm, own


class Floor(Subject):
    """One VM of the bare VMM."""

    def __init__(self, template: PlainTemplate) -> None:
        self._template = template
        self._resources = ExitStack()
        self._line: socket.socket | None = None
        self._pages: list[Piece] = []

    def reset(self) -> None:
        self.close()
        self.start(self._template.folder / DEVICES, self._template.folder / DISK, [])

    def start(self, devices: Path, disk: Path, pages: list[Piece]) -> None:
        self.vmm, self._folder = self._template.restore(self._resources, devices, disk, pages)
        self._pages = list(pages)
        self._resume()

    def step(self, command: str) -> str:
        self._line = self._line or self._resources.enter_context(_connect(self.vmm))
        return _run(self._line, command)

    def snapshot(self) -> None:
        """Write the devices and the changed memory. The disk is left out, in the floor's favour."""
        self.vmm.pause()
        with self.vmm.saving(self._folder / _SAVED_DEVICES) as pages:
            changed = list(pages)
        (self._folder / _SAVED_PAGES).write_bytes(b"".join(data for _, data in changed))
        self._pages += changed
        self._resume()

    def fork(self) -> "Floor":
        self.snapshot()
        child = Floor(self._template)
        child.start(self._folder / _SAVED_DEVICES, self._folder / DISK, self._pages)
        return child

    def think(self) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def _resume(self) -> None:
        self.vmm.resume()
        self._line = None


def _connect(vmm: Vmm) -> socket.socket:
    while not vmm.has_exited():
        # The guest may not be listening yet.
        with suppress(ConnectionError, TimeoutError):
            line = vmm.connect()
            line.settimeout(_SECONDS)
            return line
    raise HostError(f"the bare VMM has exited: {vmm.log()}")


def _run(line: socket.socket, command: str) -> str:
    line.sendall(f"{command}\nprintf ' %d\\0' $?\n".encode())
    reply = b""
    while not reply.endswith(least_guest.END) and (data := line.recv(1 << 16)):
        reply += data
    output, _, status = reply.removesuffix(least_guest.END).rpartition(b" ")
    if status != b"0":
        raise HostError(f"{command!r} failed on the bare VMM: {reply!r}")
    return output.decode()


def _write_over(path: Path, pages: Sequence[Piece]) -> None:
    path.chmod(_ANY_VMM)
    with path.open("r+b", buffering=0) as file:
        for offset, data in pages:
            sparse.write_at(file.fileno(), offset, data)
