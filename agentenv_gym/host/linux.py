"""System calls that the standard library lacks, or that some builds of it do.

conda-forge's Python has no `os.memfd_create` or `os.pidfd_open`. A call that changes its caller
acts on the calling thread alone.
"""

import ctypes
import fcntl
import os
import struct

CLONE_NEWNET = 0x4000_0000
SYS_PIDFD_SEND_SIGNAL = 424

_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_PR_SET_NO_NEW_PRIVS = 38
_SYS_FALLOCATE, _SYS_SCHED_SETATTR, _SYS_MEMFD_CREATE, _SYS_PIDFD_OPEN = 285, 314, 319, 434
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_GROW = 1033, 4
# Its own size, policy, flags, nice, priority, runtime, deadline and period.
_SCHED_ATTR = struct.Struct("IIQiIQQQ")
# Classic BPF: an operation, where to jump if it holds and if it does not, and its operand.
_INSTRUCTION = struct.Struct("HBBI")
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SKIP_AND_SUCCEED, _ALLOW = 0x0005_0000, 0x7FFF_0000

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def setns(descriptor: int, kind: int) -> None:
    _check(_libc.setns(descriptor, kind))


def memfd_create(name: str) -> int:
    return _check(
        _libc.syscall(_SYS_MEMFD_CREATE, name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    )


def fix_size(memfd: int, size: int) -> None:
    """Give a file from `memfd_create` a size that no process can write past."""
    os.ftruncate(memfd, size)
    fcntl.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_GROW)


def pidfd_open(pid: int) -> int:
    return _check(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))


def make_fallocate_a_noop() -> None:
    """Make `fallocate` succeed and do nothing, in this thread and in all that it starts."""
    steps = [
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 0, 1, _SYS_FALLOCATE),
        (_RETURN, 0, 0, _SKIP_AND_SUCCEED),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _check(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program))


def use_long_time_slices(seconds: float) -> None:
    """Schedule this thread, and all that it starts, as SCHED_BATCH.

    It gets the same share of the CPU in fewer time slices, and preempts nobody when it wakes. From
    Linux 6.12 on, a slice also lasts `seconds`.
    """
    nice, time_slice = os.nice(0), int(seconds * 1e9)
    wanted = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_BATCH, 0, nice, 0, time_slice, 0, 0)
    _check(_libc.syscall(_SYS_SCHED_SETATTR, 0, wanted, 0))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
