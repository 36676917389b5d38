"""Firecracker's jailer: a user of its own, and a root folder that holds the VM's files alone."""

import functools
import logging
import os
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from agentenv_gym.host import privileges, programs

logger = logging.getLogger(__name__)

_ID = "vm"


def jailer_for(firecracker: Path) -> Path | None:
    """Return the jailer beside the binary, under an official release's name too, or on PATH."""
    beside = firecracker.with_name(firecracker.name.replace("firecracker", "jailer", 1))
    found = beside if beside != firecracker and beside.exists() else programs.locate("jailer")
    return Path(found) if found else None


def problem(firecracker: Path) -> str | None:
    """Say why Firecracker cannot be jailed, if it cannot."""
    if os.geteuid():
        return "that takes root"
    if missing := privileges.lacking("SYS_ADMIN", "MKNOD"):
        return f"we lack {' and '.join(missing)}"
    if not privileges.spare_user():
        return "there is no other user to run it as"
    return None if jailer_for(firecracker) else f"there is no jailer beside {firecracker}"


def user_for(firecracker: Path) -> int | None:
    """Return a user to jail Firecracker as, if it can be jailed."""
    reason = problem(firecracker)
    if reason and not os.geteuid():
        _warn(reason)
    return None if reason else privileges.spare_user()


def prepare(
    firecracker: Path, user: int, folder: Path, files: Mapping[str, Path], writable: str
) -> tuple[list[str | Path], Path]:
    """Set up a jail. Return the command, without Firecracker's own options, and its root.

    The files are mounted in a namespace that only the VMM has, so the mounts end with it.
    """
    program = firecracker.resolve()
    root = folder / "jail" / program.name / _ID / "root"
    root.mkdir(parents=True)
    table = []
    for name, source in files.items():
        (root / name).touch()
        if not (mode := source.stat().st_mode) & stat.S_IROTH:
            # A strict umask left the file unreadable to the jail's user. Its parent folders still
            # keep it private.
            source.chmod(mode | stat.S_IROTH)
        options = "bind" if name == writable else "bind,ro"
        table.append(f"{_fstab_field(source)} {_fstab_field(root / name)} none {options}\n")
    # With a table, one process mounts them all.
    (fstab := folder / "jail" / "fstab").write_text("".join(table))
    mount = [programs.require("mount", "jail Firecracker"), "-n", "--all", "--fstab", str(fstab)]
    shell = ["/bin/sh", "-c", f'{shlex.join(mount)} && exec "$@"', "sh"]
    jailer = [str(jailer_for(firecracker)), "--id", _ID, "--uid", str(user), "--gid", str(user)]
    jailer += ["--exec-file", str(program), "--chroot-base-dir", str(folder / "jail"), "--"]
    return [programs.require("unshare", "jail Firecracker"), "--mount", *shell, *jailer], root


def _fstab_field(path: Path) -> str:
    """Write a path as fstab takes it, with octal escapes for all but plain ASCII characters."""
    plain = range(ord("!"), ord("~") + 1)
    return "".join(chr(x) if x in plain and x != ord("\\") else f"\\{x:03o}" for x in bytes(path))


@functools.cache
def _warn(reason: str) -> None:
    logger.warning("Firecracker runs as root without its jailer: %s.", reason)
