"""The container that keeps the policy's processes away from the agent."""

import errno
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from . import cgroup, linux, mounts, network
from .users import User, find_user

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh")
# Docker's: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE,
# NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}
# WAKE_ALARM is of no use here. But no process may trace, or look through, one that has more
# capabilities than itself.
_BADGE = 35


class Container:
    """The image's files and processes. Every child that the agent starts is inside."""

    def __init__(self) -> None:
        self.workdir, self.user = "/", "0"
        self.env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        with open("/proc/sys/kernel/cap_last_cap") as file:
            self._denied = set(range(int(file.read()) + 1)) - _CAPABILITIES
        self._shells: Sequence[str] = _SHELLS
        self._agent_root = os.open("/", os.O_RDONLY)
        cgroup.create()
        # A user namespace would give back the dropped capabilities. Docker forbids them too.
        linux.write_value("/proc/sys/user/max_user_namespaces", 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 524288))
        socket.sethostname(mounts.HOSTNAME)
        network.configure()

    def start(self) -> None:
        """Mount the image, and start the container's process 1, which only reaps orphans."""
        mounts.mount_image()
        linux.unshare(linux.CLONE_NEWPID)
        busybox = os.open(mounts.BUSYBOX, os.O_RDONLY)
        with _child() as pid:
            if pid == 0:
                linux.unshare(linux.CLONE_NEWNS)
                mounts.become_container_root()
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                os.execve(busybox, ["sleep", "inf"], {})
        os.close(busybox)
        self._adopt_mounts(pid)
        try:
            self.find_shell()
        except FileNotFoundError:
            self._shells = (*_SHELLS, mounts.SPARE_SHELL)

    def seclude(self, folders: Sequence[str]) -> None:
        """From now on, work with empty `folders` that no process which runs now can reach."""
        with cgroup.frozen(), _child() as pid:
            if pid == 0:
                linux.setns(self._mount_namespace)
                mounts.cover_privately(folders)
        self._adopt_mounts(pid)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self._denied.discard(_BADGE)

    def configure(self, workdir: str, env: dict[str, str], user: str) -> None:
        workdir = self.absolute(workdir)
        with self.files():
            account = find_user(user or self.user)
            if not os.path.isdir(workdir):
                os.makedirs(workdir)
                os.chown(workdir, account.uid, account.gid)
        self.workdir, self.user = os.path.normpath(workdir), user or self.user
        self.env.update(env)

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
            for path in self._shells:
                if os.path.isfile(path):
                    return path
        raise OSError(errno.ENOENT, "neither bash nor sh exists")

    def spawn(
        self,
        argv: Sequence[str | bytes],
        *,
        cwd: str,
        stdin: int = subprocess.DEVNULL,
        output: int = subprocess.DEVNULL,
        env: dict[str, str] | None = None,
        user: str = "",
    ) -> subprocess.Popen[bytes]:
        """Start a process in the container, in a session of its own."""
        with self.files():
            account = find_user(user or self.user)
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
        cgroup.join()
        linux.setns(self._mount_namespace)
        os.chdir(cwd)
        for capability in self._denied:
            linux.drop_capability(capability)
        os.setgroups(user.groups)
        os.setgid(user.gid)
        if user.uid and _BADGE not in self._denied:
            linux.become_user_with(user.uid, _BADGE)
        else:
            os.setuid(user.uid)

    def _adopt_mounts(self, pid: int) -> None:
        self._mount_namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        self._root = os.open(f"/proc/{pid}/root", os.O_RDONLY)


@contextmanager
def _child() -> Iterator[int]:
    """Fork, and yield what `fork` returns. The parent goes on once the child is through the block.

    The child then waits to be killed, unless it has executed a program. Its error is raised here.
    """
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            yield 0
            os.close(writer)
            signal.pause()
        except OSError as error:
            with suppress(OSError):
                os.write(writer, str(error).encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as report:
        yield pid
        if reason := report.read():
            raise OSError(errno.EIO, reason.decode())


def _change_root(folder: int) -> None:
    os.fchdir(folder)
    os.chroot(".")
