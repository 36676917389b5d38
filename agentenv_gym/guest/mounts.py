"""The VM's own file systems: its disk, its images, and the overlays of the two."""

import os
from typing import NamedTuple

from . import files
from .constants import image_device
from .linux import MS_NODEV, MS_RDONLY, mount

CONTROL_IN_CONTAINER = "/dev/.shell"

_DISK = "/run/disk"
VOLUMES = f"{_DISK}/volumes"

_FULL_DISK_BYTES = 1 << 20
_RESERVE, _MAX_RESERVE_BYTES = f"{_DISK}/reserve", 64 << 20


class Overlay(NamedTuple):
    """The folders that make up a container's root, as the agent sees them."""

    root: str
    lower: str
    folder: str
    """The container's own folder on the disk, which holds `upper`."""

    @property
    def upper(self) -> str:
        return f"{self.folder}/files"


def mount_machine() -> None:
    """Mount what the agent needs. The images' drives are still empty."""
    mount("proc", "/proc", "proc")
    mount("sysfs", "/sys", "sysfs")
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2")
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    # Zeroing the inode tables would fill the sparse file that backs the disk. Writing a replaced
    # file out at once only guards against a crash, and no guest mounts this disk after one.
    options = "noinit_itable,no_prefetch_block_bitmaps,noauto_da_alloc"
    mount_new("/dev/vdc", _DISK, "ext4", MS_NODEV, options)
    with open(_RESERVE, "wb") as reserve:
        os.posix_fallocate(reserve.fileno(), 0, min(free_disk_bytes() // 16, _MAX_RESERVE_BYTES))


def mount_root(container: str, image: int, *, allows_devices: bool) -> Overlay:
    """Lay a writable folder of the disk over an image."""
    lower, own, root = _mounted(image), f"{_DISK}/containers/{container}", f"/run/roots/{container}"
    os.makedirs(f"{own}/files")
    os.mkdir(f"{own}/work")
    copy_owner_and_mode(lower, f"{own}/files")
    layers = f"lowerdir={lower},upperdir={own}/files,workdir={own}/work,redirect_dir=on"
    # The policy may mknod, as under Docker, so nothing that it can write to allows devices.
    mount_new("overlay", root, "overlay", 0 if allows_devices else MS_NODEV, layers)
    return Overlay(root, lower, own)


def mount_read_only_overlay(top: str, lower: str) -> str:
    """Lay a copy of an overlay's upper folder over an image, and return where the result is."""
    layers = f"lowerdir={top}:{lower},redirect_dir=follow"
    mount_new("overlay", f"{top}-root", "overlay", MS_RDONLY | MS_NODEV, layers)
    return f"{top}-root"


def private_folder(path: str) -> str:
    """Return a folder on the disk, outside the container, that can stand in for `path`."""
    folder = f"{_DISK}/private{path}"
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def open_unnamed_file() -> int:
    """Return an empty file on the disk, outside the container. It is gone once it is closed."""
    return os.open(_DISK, os.O_TMPFILE | os.O_RDWR)


def release_reserve() -> None:
    """Make room for a grader's files, even if the policy has filled the disk."""
    files.remove(_RESERVE)


def free_disk_bytes() -> int:
    disk = os.statvfs(_DISK)
    return disk.f_bavail * disk.f_frsize if disk.f_favail else 0


def is_disk_full() -> bool:
    return free_disk_bytes() < _FULL_DISK_BYTES


def mount_new(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    mount(source, target, kind, flags, options)


def copy_owner_and_mode(source: str, target: str) -> None:
    status = os.stat(source)
    os.chown(target, status.st_uid, status.st_gid)
    os.chmod(target, status.st_mode)


def _mounted(image: int) -> str:
    device, folder = f"/dev/{image_device(image)}", f"/run/images/{image}"
    if not os.path.ismount(folder):
        try:
            mount_new(device, folder, "erofs", MS_RDONLY)
        except OSError:
            # OverlayBD's own images hold ext4.
            mount(device, folder, "ext4", MS_RDONLY, "noload")
    return folder
