"""System calls and ioctls that the standard library lacks, for x86-64."""

import ctypes
import fcntl
import os
import socket
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000

CLONE_FS = 0x0000_0200
CLONE_NEWNS = 0x0002_0000
CLONE_NEWCGROUP = 0x0200_0000
CLONE_NEWUTS = 0x0400_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWPID = 0x2000_0000
CLONE_NEWNET = 0x4000_0000

SYS_READ = 0
SYS_NANOSLEEP = 35
SYS_WAIT4 = 61
SYS_CLOCK_NANOSLEEP = 230

_MNT_DETACH = 2
_SYS_PIVOT_ROOT = 155
_SYS_OPEN_TREE, _OPEN_TREE_CLONE = 428, 1
_SYS_MOVE_MOUNT, _MOVE_MOUNT_F_EMPTY_PATH = 429, 4
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PR_SET_KEEPCAPS = 8
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _RAISE = 47, 2
_CAPABILITY_VERSION = 0x2008_0522
# Close on exec, never block or drop an event, and name each file by its handle, folder and name.
_FANOTIFY_FLAGS = 0x1 | 0x2 | 0x10 | 0x1E00
_FAN_MARK_ADD_FILESYSTEM = 0x101
_RNDADDENTROPY = 0x4008_5203
_RNDRESEEDCRNG = 0x5207
_TIOCSPTLCK = 0x4004_5431
_TIOCGPTPEER = 0x5441
_SIOCADDRT = 0x890B
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_IFF_UP = 0x1
_RTF_UP_GATEWAY = 0x3

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = source.encode(), target.encode(), kind.encode()
    _check(_libc.mount(*arguments, ctypes.c_ulong(flags), options.encode()), f"mount {target}")


def bind_read_only(source: str, target: str) -> None:
    mount(source, target, flags=MS_BIND)
    mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV)


def detached_bind(source: str, *, follows_link: bool = True) -> int:
    """Return a bind mount of `source` that `attach` can place in another mount namespace."""
    flags = _OPEN_TREE_CLONE | _AT_SYMLINK_NOFOLLOW * (not follows_link) | os.O_CLOEXEC
    descriptor: int = _libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, source.encode(), flags)
    _check(descriptor, f"bind {source}")
    return descriptor


def attach(detached: int, target: str) -> None:
    arguments = detached, b"", _AT_FDCWD, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH
    _check(_libc.syscall(_SYS_MOVE_MOUNT, *arguments), f"mount {target}")


def unmount(target: str) -> None:
    """Detach a mount and those beneath it, even if they are in use."""
    _check(_libc.umount2(target.encode(), _MNT_DETACH), f"unmount {target}")


def pivot_root(new_root: str) -> None:
    """Make `new_root` the root of this mount namespace, and drop the old one."""
    os.chdir(new_root)
    _check(_libc.syscall(_SYS_PIVOT_ROOT, b".", b"."), "pivot_root")
    unmount(".")
    os.chdir("/")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "setns")


def drop_capability(number: int) -> None:
    """Keep every program that this process executes from having a capability."""
    _check(_libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(number), 0, 0, 0), "prctl")


def forbid_new_privileges() -> None:
    """Have setuid bits and file capabilities do nothing, for this process and its descendants."""
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")


def become_user_with(uid: int, capability: int) -> None:
    """Change user, and keep one capability for the programs that are executed from now on."""
    _check(_libc.prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(1), 0, 0, 0), "prctl")
    os.setuid(uid)
    high, low = divmod(1 << capability, 1 << 32)
    sets = struct.pack("6I", low, low, low, high, high, high)
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), sets), "capset")
    _check(_libc.prctl(_PR_CAP_AMBIENT, *map(ctypes.c_ulong, (_RAISE, capability, 0, 0))), "prctl")


def reseed(entropy: bytes) -> None:
    """Mix `entropy` in, and make the very next random bytes depend on it."""
    with open("/dev/urandom", "wb", buffering=0) as device:
        header = struct.pack("ii", 8 * len(entropy), len(entropy))
        fcntl.ioctl(device, _RNDADDENTROPY, header + entropy)
        fcntl.ioctl(device, _RNDRESEEDCRNG)


def bring_up(interface: str) -> None:
    _configure_network(_SIOCSIFFLAGS, struct.pack("16sH22x", interface.encode(), _IFF_UP))


def set_address(interface: str, address: str, prefix: int) -> None:
    mask = socket.inet_ntoa((-1 << 32 - prefix).to_bytes(5, signed=True)[1:])
    for request, value in (_SIOCSIFADDR, address), (_SIOCSIFNETMASK, mask):
        _configure_network(request, struct.pack("16s24s", interface.encode(), _sockaddr(value)))


def set_gateway(address: str) -> None:
    anywhere = _sockaddr("0.0.0.0")
    route = struct.pack("8x16s16s16sH62x", anywhere, _sockaddr(address), anywhere, _RTF_UP_GATEWAY)
    _configure_network(_SIOCADDRT, route)


def open_terminal(multiplexer: str) -> tuple[int, int]:
    """Return both ends of a new pseudo-terminal, from the devpts that `multiplexer` is in."""
    flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
    controller = os.open(multiplexer, flags)
    fcntl.ioctl(controller, _TIOCSPTLCK, bytes(4))
    return controller, fcntl.ioctl(controller, _TIOCGPTPEER, flags)


def watch_file_system(path: str, mask: int) -> int:
    """Return a fanotify descriptor that reports these events on all of a path's file system."""
    descriptor: int = _libc.fanotify_init(_FANOTIFY_FLAGS, os.O_RDONLY)
    _check(descriptor, "fanotify_init")
    arguments = _FAN_MARK_ADD_FILESYSTEM, ctypes.c_uint64(mask), _AT_FDCWD, path.encode()
    _check(_libc.fanotify_mark(descriptor, *arguments), "fanotify_mark")
    return descriptor


@contextmanager
def opened_by_handle(file_system: int, handle: bytes) -> Iterator[int]:
    """Yield an `O_PATH` descriptor of the file that a `struct file_handle` names."""
    descriptor: int = _libc.open_by_handle_at(file_system, handle, os.O_PATH | os.O_CLOEXEC)
    _check(descriptor, "open_by_handle_at")
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), "little")


def write_value(path: str, value: object) -> None:
    """Write to a control file in /proc or /sys."""
    with open(path, "w") as file:
        file.write(str(value))


def _configure_network(request: int, argument: bytes) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, request, argument)


def _sockaddr(address: str) -> bytes:
    return struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(address))


def _check(result: int, what: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
