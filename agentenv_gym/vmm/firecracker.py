"""Firecracker on KVM, driven through its API socket."""

import http.client
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.guest.constants import VSOCK_PORT
from agentenv_gym.host import cpu, programs, sockets
from agentenv_gym.network import TAP, Link
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.storage.helper import DISK
from agentenv_gym.vmm import firecracker_release as release
from agentenv_gym.vmm import jail
from agentenv_gym.vmm.interface import (
    CONTROL_TIMEOUT_SECONDS,
    DEVICES,
    KERNEL_ARGUMENTS,
    MEMORY,
    Shape,
    Vmm,
)

_API = "api.sock"
_VSOCK = "vsock.sock"
# A sparse file of the pages that are not yet in a layer. A diff snapshot merges into it.
_CHANGES = "changes"
_SAVED_DEVICES = "saved-devices"
_VSOCK_TIMEOUT_SECONDS = 10.0


class Firecracker:
    """The `Backend` that runs VMs in Firecracker, on KVM."""

    # One API call both maps the memory and restores the devices, which read it. So there is no
    # moment at which to patch it.
    can_patch = False
    runs_cpus_in_parallel = True

    def __init__(self, node: NodeSettings) -> None:
        if problem := cpu.kvm_problem():
            raise SetupError(f"cannot start Firecracker: {problem}. Run: agentenv-gym doctor")
        self._program = release.require(node)

    @property
    def kernel_arguments(self) -> str:
        return f"{KERNEL_ARGUMENTS} AGENT_LINK=vsock reboot=k i8042.noaux"

    def platform(self) -> dict[str, str]:
        return {
            "backend": "firecracker",
            "vmm": release.snapshot_format(self._program),
            "cpu": cpu.model(),
            "host_kernel": os.uname().release,
        }

    def boot(
        self, folder: Path, shape: Shape, kernel: Path, initramfs: Path, link: Link | None
    ) -> Vmm:
        vmm = _FirecrackerProcess(folder, shape)
        with vmm.starting():
            vmm.launch(self._program, {"kernel": kernel, "initramfs": initramfs}, link)
            size = {"vcpu_count": shape.vcpus, "mem_size_mib": shape.memory_mib}
            vmm.request("PUT", "/machine-config", **size, track_dirty_pages=True)
            files = {"kernel_image_path": "kernel", "initrd_path": "initramfs"}
            vmm.request("PUT", "/boot-source", **files, boot_args=self.kernel_arguments)
            # The paths are saved with the VM. Being relative, they name each clone's own files.
            for name, access in shape.drives.items():
                flags = {"is_root_device": False, "is_read_only": access == "read-only"}
                vmm.request("PUT", f"/drives/{name}", drive_id=name, path_on_host=name, **flags)
            vmm.request("PUT", "/vsock", guest_cid=3, uds_path=_VSOCK)
            idle = {"amount_mib": 0, "deflate_on_oom": False}
            vmm.request("PUT", "/balloon", **idle, free_page_reporting=True)
            if link:
                device = {"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": link.guest_mac}
                vmm.request("PUT", "/network-interfaces/eth0", **device)
            vmm.request("PUT", "/actions", action_type="InstanceStart")
        return vmm

    def restore(self, folder: Path, shape: Shape, link: Link | None, patch: Iterable[Piece]) -> Vmm:
        vmm = _FirecrackerProcess(folder, shape)
        with vmm.starting():
            vmm.launch(self._program, {name: folder / name for name in (MEMORY, DEVICES)}, link)
            memory = {"backend_type": "File", "backend_path": MEMORY}
            files = {"snapshot_path": DEVICES, "mem_backend": memory}
            vmm.request("PUT", "/snapshot/load", **files, track_dirty_pages=True)
        return vmm


class _FirecrackerProcess(Vmm):
    """One Firecracker process, jailed where that is possible."""

    def launch(self, program: Path, files: dict[str, Path], link: Link | None) -> None:
        """Start the process where it finds the drives and these files by their names."""
        if not sparse.has_exact_holes(self._folder):
            raise SetupError(
                f"Firecracker's snapshots need exact sparse files, which {self._folder} lacks. "
                "Set cache_dir to a folder on ext4, XFS or uncompressed btrfs."
            )
        # Its snapshots are scratch files, which we read back at once and need not survive a crash.
        self._no_sync = {"sync_snapshot_files": False} if release.can_skip_sync(program) else {}
        files = files | {name: self._folder / name for name in self._shape.drives}
        if user := jail.user_for(program):
            command, self._root = jail.prepare(program, user, self._folder, files, DISK)
        else:
            command, self._root = [program], self._folder
            for name, path in files.items():
                if path.parent != self._folder:
                    (self._folder / name).symlink_to(path)
        if link:
            link.set_tap_owner(user or os.geteuid())
            enter = programs.require("nsenter", "give a VM a network")
            command = [enter, f"--net={link.namespace.path}", *command]
        self._launch([*command, "--api-sock", _API, "--level", "Warning"])
        deadline = time.monotonic() + CONTROL_TIMEOUT_SECONDS
        # Firecracker gives no sign when it starts to listen.
        while True:
            try:
                self._dial(_API, CONTROL_TIMEOUT_SECONDS).close()
                return
            except (FileNotFoundError, ConnectionRefusedError):
                if self._wait_for_exit(0.001) is not None or time.monotonic() > deadline:
                    raise

    def request(self, method: str, path: str, **body: object) -> None:
        connection = http.client.HTTPConnection("firecracker")
        with self._dial(_API, CONTROL_TIMEOUT_SECONDS) as connection.sock:
            try:
                connection.request(method, path, json.dumps(body))
                with connection.getresponse() as response:
                    status, text = response.status, response.read().decode(errors="replace")
            except http.client.HTTPException as error:
                raise ConnectionResetError(f"Firecracker broke off its reply: {error}") from error
        if status >= http.client.BAD_REQUEST:
            raise HostError(f"Firecracker refused {path}: {text}")

    def connect(self) -> socket.socket:
        with self._dial(_VSOCK, _VSOCK_TIMEOUT_SECONDS) as connection:
            connection.sendall(f"CONNECT {VSOCK_PORT}\n".encode())
            # The agent says nothing until it is asked, so this reads the one line and no more.
            if not connection.recv(64).startswith(b"OK "):
                raise ConnectionRefusedError("the guest agent is not listening")
            return connection.dup()

    def pause(self) -> None:
        self.request("PATCH", "/vm", state="Paused")

    def resume(self) -> None:
        self.request("PATCH", "/vm", state="Resumed")

    @contextmanager
    def saving(self, devices: Path) -> Iterator[Iterator[Piece]]:
        files = {"snapshot_path": _SAVED_DEVICES, "mem_file_path": _CHANGES}
        self.request("PUT", "/snapshot/create", **files, **self._no_sync, snapshot_type="Diff")
        with self._open(_SAVED_DEVICES) as saved, self._open(_CHANGES) as changes:
            devices.write_bytes(saved.read())
            yield sparse.read_ranges(changes.fileno(), sparse.extents(changes.fileno()))
        (self._root / _CHANGES).unlink()

    def _open(self, name: str) -> BinaryIO:
        """Open a file that the VMM wrote, following no symbolic link out of its jail."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        return open(os.open(self._root / name, flags), "rb")

    def _dial(self, name: str, timeout: float) -> socket.socket:
        return sockets.dial(self._root, name, timeout)
