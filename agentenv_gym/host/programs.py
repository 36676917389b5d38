"""Finding and running the system's programs."""

import collections
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from agentenv_gym.errors import SetupError

PACKAGES = {
    "buildah": "buildah",
    "docker-registry": "docker-registry",
    "git": "git",
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "newuidmap": "uidmap",
    "nsenter": "util-linux",
    "podman": "podman",
    "runc": "runc",
    "qemu-system-x86_64": "qemu-system-x86",
    "setpriv": "util-linux",
    "skopeo": "skopeo",
    "slirp4netns": "slirp4netns",
    "unshare": "util-linux",
}

_TIMED_OUT = (124, -signal.SIGKILL)


def locate(name: str) -> str | None:
    """Search PATH, then the folder that Debian leaves out of an ordinary user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def require(name: str, purpose: str) -> str:
    """Return a program's path, or raise an error that says how to install it."""
    path = locate(name)
    if path is None:
        raise SetupError(f"cannot {purpose}: {name} is missing. Run: {install(PACKAGES[name])}")
    return path


def install(*packages: str) -> str:
    """Return the command that installs these packages."""
    return f"{'sudo ' if os.geteuid() else ''}apt-get install {' '.join(packages)}"


def run(
    argv: Sequence[str | Path],
    purpose: str,
    *,
    timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
) -> str:
    """Run a program to its end and return its last lines, which also explain a failure."""
    last_lines: collections.deque[str] = collections.deque(maxlen=15)
    name = Path(argv[0]).name
    limit = ["timeout", "--kill-after=10", str(timeout)] if timeout else []
    try:
        with subprocess.Popen(
            [*limit, *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            assert process.stdout
            for line in process.stdout:
                last_lines.append(line)
                if on_line:
                    on_line(line.strip())
    except OSError as error:
        raise SetupError(f"cannot {purpose}: {error}") from error
    output = "".join(last_lines)
    if timeout and process.returncode in _TIMED_OUT:
        raise SetupError(f"cannot {purpose}: {name} took over {timeout:g} s:\n{output}")
    if process.returncode:
        raise SetupError(f"cannot {purpose}: {name} exited with {process.returncode}:\n{output}")
    return output
