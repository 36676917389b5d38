"""The container that keeps the policy's processes away from the agent."""

import errno
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from . import linux, mounts, network
from .users import User, find_user

_CGROUP = "/sys/fs/cgroup/container"
_AGENT_RESERVE_BYTES = 32 << 20
_MIN_PROCESSES = 512
_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh")
# Docker's: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE,
# NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}


class Container:
    """The image's files and processes. Every child that the agent starts from now on is inside."""

    def __init__(self) -> None:
        self.workdir = "/"
        self.env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        with open("/proc/sys/kernel/cap_last_cap") as file:
            self._denied = set(range(int(file.read()) + 1)) - _CAPABILITIES
        _set_limits()
        socket.sethostname(mounts.HOSTNAME)
        network.configure()
        init = _start_init()
        self._mount_namespace = os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY)
        self._root = os.open(f"/proc/{init}/root", os.O_RDONLY)
        self._agent_root = os.open("/", os.O_RDONLY)

    @contextmanager
    def files(self) -> Iterator[None]:
        """Resolve paths as the container's processes do. Nothing may be imported meanwhile."""
        _change_root(self._root)
        try:
            yield
        finally:
            _change_root(self._agent_root)

    def absolute(self, path: str) -> str:
        return os.path.join(self.workdir, path)

    def find_shell(self) -> str:
        with self.files():
            for path in _SHELLS:
                if os.path.isfile(path):
                    return path
        raise OSError(errno.ENOENT, "neither bash nor sh exists")

    def spawn(
        self,
        argv: list[str | bytes],
        *,
        cwd: str,
        stdin: int = subprocess.DEVNULL,
        output: int = subprocess.DEVNULL,
        env: dict[str, str] | None = None,
        user: str = "",
    ) -> subprocess.Popen[bytes]:
        """Start a process in the container, in a session of its own."""
        with self.files():
            account = find_user(user or "0")
            if not os.path.isdir(cwd):
                raise OSError(errno.ENOENT, f"the folder {cwd} does not exist")
        return subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=output,
            stderr=output,
            env={"HOME": account.home, **self.env, **(env or {})},
            start_new_session=True,
            preexec_fn=lambda: self._enter(cwd, account),
        )

    def _enter(self, cwd: str, user: User) -> None:
        linux.write_value(f"{_CGROUP}/cgroup.procs", 0)
        linux.setns(self._mount_namespace)
        os.chdir(cwd)
        for capability in self._denied:
            linux.drop_capability(capability)
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)


def _set_limits() -> None:
    """Leave the agent the memory, processes and CPU that it needs, whatever the policy does."""
    with open("/proc/meminfo") as file:
        kibibytes = {line.split(":")[0]: int(line.split()[1]) for line in file}
    memory = kibibytes["MemAvailable"] * 1024 - _AGENT_RESERVE_BYTES
    linux.write_value("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
    os.mkdir(_CGROUP)
    linux.write_value(f"{_CGROUP}/memory.max", memory)
    linux.write_value(f"{_CGROUP}/pids.max", max(_MIN_PROCESSES, memory >> 20))
    # A user namespace would give back the capabilities that are dropped. Docker forbids them too.
    linux.write_value("/proc/sys/user/max_user_namespaces", 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 524288))


def _start_init() -> int:
    """Start the container's process 1, which only holds the namespaces and reaps orphans."""
    linux.unshare(linux.CLONE_NEWPID)
    busybox = os.open("/usr/bin/busybox", os.O_RDONLY)
    executed, executing = os.pipe()
    pid = os.fork()
    if pid == 0:
        linux.unshare(linux.CLONE_NEWNS)
        mounts.become_container_root()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.execve(busybox, ["sleep", "inf"], {})
    os.close(busybox)
    os.close(executing)
    os.read(executed, 1)
    os.close(executed)
    return pid


def _change_root(folder: int) -> None:
    os.fchdir(folder)
    os.chroot(".")
