"""The files that a container sees beside its image's: /dev, /proc, /sys, /etc and volumes."""

import os
import stat
import subprocess
from collections.abc import Mapping, Sequence

from . import files, linux
from .constants import DOCKER_SHM_BYTES, GATEWAY, GUEST_ADDRESS, SPARE_SHELL
from .linux import (
    MS_BIND,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_RDONLY,
    MS_REC,
    MS_REMOUNT,
    bind_read_only,
    mount,
)
from .mounts import CONTROL_IN_CONTAINER, VOLUMES, copy_owner_and_mode, mount_new
from .protocol import Mount

BUSYBOX = "/usr/bin/busybox"

_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
# Opening one of these has the kernel load its driver.
_PRIVILEGED_DEVICES = {
    "fuse": (stat.S_IFCHR | 0o666, 10, 229),
    "kmsg": (stat.S_IFCHR | 0o644, 1, 11),
    "loop-control": (stat.S_IFCHR | 0o660, 10, 237),
    "net/tun": (stat.S_IFCHR | 0o666, 10, 200),
    **{f"loop{number}": (stat.S_IFBLK | 0o660, 7, number) for number in range(8)},
}
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_READ_ONLY = ("bus", "fs", "irq", "sys", "sysrq-trigger")
_HIDDEN = ("kcore", "keys", "kmsg", "timer_list")
_LOCAL_HOSTS = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_TMPFS_FLAGS = {"ro": MS_RDONLY, "noexec": MS_NOEXEC, "nosuid": MS_NOSUID, "nodev": MS_NODEV}


def enter(root: str, group: str, control: str, options: Mount) -> None:
    """Complete a root, and pivot into it. The caller has a new mount namespace.

    Process 1 mounts /proc later. `control` is the folder of the persistent shell's files.
    """
    for name in "dev", "proc", "sys":
        _make_real_folder(f"{root}/{name}")
    _mount_dev(f"{root}/dev", options.is_privileged)
    if options.is_privileged:
        mount("sysfs", f"{root}/sys", "sysfs", MS_NOSUID | MS_NODEV)
        mount(group, f"{root}/sys/fs/cgroup", flags=MS_BIND)
    else:
        mount("sysfs", f"{root}/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV)
        bind_read_only(group, f"{root}/sys/fs/cgroup")
    os.mkdir(root + CONTROL_IN_CONTAINER)
    os.mknod(f"{control}/sh")
    bind_read_only(control, root + CONTROL_IN_CONTAINER)
    bind_read_only(BUSYBOX, root + SPARE_SHELL)
    volumes = {path: _Volume(text) for path, text in options.volumes.items()}
    linux.pivot_root(root)
    _write_etc(options)
    # Only now can the image's links be followed as the container would follow them.
    for path, volume in volumes.items():
        volume.attach(path)


def mount_proc(*, is_privileged: bool) -> None:
    """Make /proc show the caller's PID namespace. The caller is inside the container."""
    if os.path.ismount("/proc"):
        linux.unmount("/proc")
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV)
    for name in () if is_privileged else os.listdir("/proc"):
        if name in _READ_ONLY:
            bind_read_only(f"/proc/{name}", f"/proc/{name}")
        elif name in _HIDDEN:
            mount("/dev/null", f"/proc/{name}", flags=MS_BIND)


def resize_shm(size: int, is_executable: bool) -> None:
    flags = MS_REMOUNT | MS_NOSUID | MS_NODEV | (0 if is_executable else MS_NOEXEC)
    mount("", "/dev/shm", flags=flags, options=f"size={size}")


def make_read_only(path: str) -> None:
    mount("", path, flags=MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NODEV)


def cover_privately(covers: Mapping[str, int], locked: Sequence[str]) -> None:
    """Move to a copy of the container's mount namespace, and attach each mount at its path.

    The folders in `locked` become read-only in the old namespace alone.
    """
    parts = (folder.split("/") for folder in covers)
    on_the_way = {"/".join(each[:end]) for each in parts for end in range(2, len(each) + 1)}
    for path in sorted(on_the_way):
        _make_real_folder(path)
        # Processes in the old namespace can neither move nor remove a mount point.
        mount(path, path, flags=MS_BIND | MS_REC)
    _pin_device_links()
    locked = [x for x in locked if os.path.isdir(x) and os.path.realpath(x) == x]
    for path in locked:
        mount(path, path, flags=MS_BIND)
        make_read_only(path)
    linux.unshare(linux.CLONE_NEWNS)
    for path in reversed(locked):
        linux.unmount(path)
    for folder, cover in covers.items():
        linux.attach(cover, folder)


class _Volume:
    """One entry of `Mount.volumes`. It is opened outside the container, and attached inside."""

    def __init__(self, text: str) -> None:
        self._kind, self._access, self._source = text.split(":", 2)
        if self._kind != "tmpfs":
            if not os.path.exists(source := f"{VOLUMES}/{self._source}"):
                os.makedirs(source)
            self._is_folder, self._mount = os.path.isdir(source), linux.detached_bind(source)

    def attach(self, path: str) -> None:
        path = os.path.realpath(path)
        if self._kind == "tmpfs":
            self._mount_tmpfs(path)
            return
        if not self._is_folder:
            if not os.path.exists(path):
                files.write_file(path, 0, b"", 0o644)
        elif not os.path.isdir(path):
            os.makedirs(path)
        elif self._kind == "volume":
            self._fill_from(path)
        linux.attach(self._mount, path)
        if self._access == "ro":
            make_read_only(path)

    def _mount_tmpfs(self, path: str) -> None:
        flags, options = MS_NOEXEC | MS_NOSUID | MS_NODEV, []
        for word in [self._access, *filter(None, self._source.split(","))]:
            if word in _TMPFS_FLAGS:
                flags |= _TMPFS_FLAGS[word]
            elif f"no{word}" in _TMPFS_FLAGS:
                flags &= ~_TMPFS_FLAGS[f"no{word}"]
            elif word != "rw":
                options.append(word)
        mount_new("tmpfs", path, "tmpfs", flags, ",".join(options))

    def _fill_from(self, folder: str) -> None:
        os.fchdir(self._mount)
        if not os.listdir("."):
            if subprocess.run(["cp", "-a", f"{folder}/.", "."], executable=SPARE_SHELL).returncode:
                raise OSError(f"cannot copy {folder} into its volume")
            copy_owner_and_mode(folder, ".")
        os.chdir("/")


def _pin_device_links() -> None:
    """Make links such as /dev/fd, through which a shell passes data, right and irremovable."""
    for name, target in _LINKS.items():
        files.remove(path := f"/dev/{name}")
        os.symlink(target, path)
        linux.attach(linux.detached_bind(path, follows_link=False), path)


def _write_etc(options: Mount) -> None:
    # In Harbor, the container is a Compose service that answers to the name `main`.
    hosts = options.hosts or f"{GUEST_ADDRESS}\t{options.hostname} main\n"
    written = {
        "/.dockerenv": "",
        "/etc/hostname": f"{options.hostname}\n",
        "/etc/hosts": _LOCAL_HOSTS + hosts,
        "/etc/resolv.conf": f"nameserver {GATEWAY}\n",
    }
    for path, text in written.items():
        files.remove(path)
        files.write_file(path, 0, text.encode(), 0o644)
    files.remove("/etc/mtab")
    os.symlink("/proc/mounts", "/etc/mtab")


def _make_real_folder(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        files.remove(path)
        os.mkdir(path)


def _mount_dev(dev: str, is_privileged: bool) -> None:
    flags = MS_NOSUID | (0 if is_privileged else MS_NODEV)
    mount_new("tmpfs", dev, "tmpfs", flags, "mode=755,size=16m")
    for name in _DEVICES:
        os.mknod(f"{dev}/{name}")
        mount(f"/dev/{name}", f"{dev}/{name}", flags=MS_BIND)
    if is_privileged:
        os.mkdir(f"{dev}/net")
        for name, (mode, major, minor) in _PRIVILEGED_DEVICES.items():
            os.mknod(f"{dev}/{name}", mode, os.makedev(major, minor))
            os.chmod(f"{dev}/{name}", mode)
    for name, target in _LINKS.items():
        os.symlink(target, f"{dev}/{name}")
    mount_new("devpts", f"{dev}/pts", "devpts", MS_NOSUID, "ptmxmode=666,mode=620,gid=5")
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shm_bytes = max(memory_bytes // 4, DOCKER_SHM_BYTES)
    mount_new("shm", f"{dev}/shm", "tmpfs", MS_NOSUID | MS_NODEV, f"mode=1777,size={shm_bytes}")
    mount_new("mqueue", f"{dev}/mqueue", "mqueue", MS_NOSUID | MS_NODEV | MS_NOEXEC)
