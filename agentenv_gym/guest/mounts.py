"""The file systems of the VM, and of the container inside it."""

import os
from collections.abc import Sequence

from . import files, network
from .linux import (
    CLONE_NEWNS,
    MS_BIND,
    MS_NODEV,
    MS_NOSUID,
    MS_RDONLY,
    bind_read_only,
    mount,
    pivot_root,
    unshare,
)

ROOT = "/run/root"
CONTROL = "/run/shell"
CONTROL_IN_CONTAINER = "/dev/.shell"
BUSYBOX = "/usr/bin/busybox"
SPARE_SHELL = f"{CONTROL_IN_CONTAINER}/sh"
"""For an image that has no shell."""
HOSTNAME = "sandbox"

_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_READ_ONLY = ("bus", "fs", "irq", "sys", "sysrq-trigger")
_HIDDEN = ("kcore", "keys", "kmsg", "timer_list")


def mount_machine() -> None:
    """Mount what the agent needs. The image's drive is still empty."""
    mount("proc", "/proc", "proc")
    mount("sysfs", "/sys", "sysfs")
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2")
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    os.mkdir(CONTROL)
    # Zeroing the inode tables would fill the sparse file that backs the disk.
    _mount_new("/dev/vdc", "/run/disk", "ext4", 0, "noinit_itable,no_prefetch_block_bitmaps")
    os.mkdir("/run/disk/files")
    os.mkdir("/run/disk/work")


def mount_image() -> None:
    """Lay the writable disk over the image, at `ROOT`."""
    try:
        _mount_new("/dev/vdb", "/run/image", "erofs", MS_RDONLY)
    except OSError:
        # OverlayBD's own images hold ext4.
        mount("/dev/vdb", "/run/image", "ext4", MS_RDONLY, "noload")
    top = os.stat("/run/image")
    os.chown("/run/disk/files", top.st_uid, top.st_gid)
    os.chmod("/run/disk/files", top.st_mode)
    layers = "lowerdir=/run/image,upperdir=/run/disk/files,workdir=/run/disk/work,redirect_dir=on"
    # The policy may mknod, as under Docker, so nothing that it can write to allows devices.
    _mount_new("overlay", ROOT, "overlay", MS_NODEV, layers)


def become_container_root() -> None:
    """Furnish `ROOT` and move into it. The caller has a mount and a PID namespace of its own."""
    for name in "dev", "proc", "sys":
        _make_real_folder(f"{ROOT}/{name}")
    _mount_dev(f"{ROOT}/dev")
    _mount_proc(f"{ROOT}/proc")
    _mount_new("sysfs", f"{ROOT}/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV)
    os.mkdir(ROOT + CONTROL_IN_CONTAINER)
    bind_read_only(CONTROL, ROOT + CONTROL_IN_CONTAINER)
    os.mknod(f"{CONTROL}/sh")
    bind_read_only(BUSYBOX, ROOT + SPARE_SHELL)
    pivot_root(ROOT)
    os.makedirs("/etc", exist_ok=True)
    hosts = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"
    texts = {"hostname": f"{HOSTNAME}\n", "hosts": hosts, "resolv.conf": network.resolv_conf()}
    for name, text in texts.items():
        if text:
            files.remove(f"/etc/{name}")
            files.write_file(f"/etc/{name}", 0, text.encode(), 0o644)


def cover_privately(folders: Sequence[str]) -> None:
    """Leave the container's mount namespace for a copy, in which the folders are new and empty."""
    parts = (folder.split("/") for folder in folders)
    on_the_way = {"/".join(each[:end]) for each in parts for end in range(2, len(each) + 1)}
    for path in sorted(on_the_way):
        _make_real_folder(path)
        # Those who stay behind can neither move nor remove a mount point.
        mount(path, path, flags=MS_BIND)
    unshare(CLONE_NEWNS)
    for folder in folders:
        mount("private", folder, "tmpfs", MS_NOSUID | MS_NODEV, "mode=700")


def _make_real_folder(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        files.remove(path)
        os.mkdir(path)


def _mount_dev(dev: str) -> None:
    _mount_new("tmpfs", dev, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755,size=16m")
    for name in _DEVICES:
        os.mknod(f"{dev}/{name}")
        mount(f"/dev/{name}", f"{dev}/{name}", flags=MS_BIND)
    for name, target in _LINKS.items():
        os.symlink(target, f"{dev}/{name}")
    _mount_new("devpts", f"{dev}/pts", "devpts", MS_NOSUID, "ptmxmode=666,mode=620,gid=5")
    _mount_new("shm", f"{dev}/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777,size=25%")


def _mount_proc(proc: str) -> None:
    _mount_new("proc", proc, "proc", MS_NOSUID | MS_NODEV)
    present = os.listdir(proc)
    for name in present:
        if name in _READ_ONLY:
            bind_read_only(f"{proc}/{name}", f"{proc}/{name}")
        elif name in _HIDDEN:
            mount("/dev/null", f"{proc}/{name}", flags=MS_BIND)


def _mount_new(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    mount(source, target, kind, flags, options)
