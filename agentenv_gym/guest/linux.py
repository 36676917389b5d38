"""System calls and ioctls that the standard library lacks, for x86-64."""

import ctypes
import fcntl
import os
import socket
import struct
import termios

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_REMOUNT = 0x20
MS_BIND = 0x1000

CLONE_NEWNS = 0x0002_0000
CLONE_NEWPID = 0x2000_0000

SYS_READ = 0
SYS_WAIT4 = 61

_MNT_DETACH = 2
_SYS_PIVOT_ROOT = 155
_PR_CAPBSET_DROP = 24
_RNDADDENTROPY = 0x4008_5203
_RNDRESEEDCRNG = 0x5207
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = source.encode(), target.encode(), kind.encode()
    _check(_libc.mount(*arguments, ctypes.c_ulong(flags), options.encode()), f"mount {target}")


def bind_read_only(source: str, target: str) -> None:
    mount(source, target, flags=MS_BIND)
    mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV)


def pivot_root(new_root: str) -> None:
    """Make `new_root` the root of this mount namespace, and drop the old one."""
    os.chdir(new_root)
    _check(_libc.syscall(_SYS_PIVOT_ROOT, b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _MNT_DETACH), "umount")
    os.chdir("/")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "setns")


def drop_capability(number: int) -> None:
    """Keep every program that this process executes from having a capability."""
    _check(_libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(number), 0, 0, 0), "prctl")


def reseed(entropy: bytes) -> None:
    """Mix `entropy` in, and make the very next random bytes depend on it."""
    with open("/dev/urandom", "wb", buffering=0) as device:
        header = struct.pack("ii", 8 * len(entropy), len(entropy))
        fcntl.ioctl(device, _RNDADDENTROPY, header + entropy)
        fcntl.ioctl(device, _RNDRESEEDCRNG)


def bring_up(interface: str) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", interface.encode(), _IFF_UP))


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), "little")


def write_value(path: str, value: object) -> None:
    """Write to a control file in /proc or /sys."""
    with open(path, "w") as file:
        file.write(str(value))


def _check(result: int, what: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
