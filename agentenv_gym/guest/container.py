"""A container, which keeps the policy's processes, or a service's, away from the agent."""

import errno
import fcntl
import os
import resource
import signal
import socket
import subprocess
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from . import bridges, linux, mounts, network, outside, rootfs
from .cgroup import Group
from .constants import CAPABILITIES, GUEST_ADDRESS, SPARE_SHELL
from .control import Control
from .protocol import Mount
from .users import User, find_user

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh")
# This one is of no use in itself. Processes that start after `seclude` get it, because a process
# cannot trace one that has more capabilities, or reach its files through /proc.
_MARKER_CAPABILITY = CAPABILITIES.index("WAKE_ALARM")
_MAX_OPEN_FILES = 1 << 20
_MAX_USER_NAMESPACES = "/proc/sys/user/max_user_namespaces"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def prepare_machine() -> None:
    """Set what all containers inherit. This runs once, at boot."""
    # Process 1 shares its root with the kernel's threads, which must not follow it into `files`.
    linux.unshare(linux.CLONE_FS)
    for kind in "net", "pid":
        outside.namespace(kind)
    # A user namespace would give back the dropped capabilities. Docker forbids them too.
    linux.write_value(_MAX_USER_NAMESPACES, 0)
    # These are the limits that Docker's containers inherit from its daemon.
    linux.write_value("/proc/sys/fs/file-max", 2 * _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_OPEN_FILES, _MAX_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    network.configure()


class Container:
    """An image's files and processes. Process 1 is started with the first process that needs it.

    Attributes:
        address: Its own IPv4 address.
        overlay: What its root is made of.
    """

    def __init__(self, name: str, options: Mount, others: Mapping[str, "Container"]) -> None:
        self.workdir, self.user = "/", "0"
        self.env = {"HOSTNAME": options.hostname, "PATH": _PATH}
        self.group, self.control, self._options = Group(name), Control(name), options
        given = CAPABILITIES if options.is_privileged else options.capabilities.split()
        self._denied = {number for number, each in enumerate(CAPABILITIES) if each not in given}
        self._is_secluded = False
        self._agent_root = os.open("/", os.O_RDONLY)
        self._init: subprocess.Popen[bytes] | None = None
        self._pid_namespace: int | None = None
        self._namespaces: dict[str, int] = {}
        self.address: str = next(iter(options.addresses), GUEST_ADDRESS)
        if host := others.get(options.network_of):
            with host.network():
                self._namespaces["net"] = os.open("/proc/self/ns/net", os.O_RDONLY)
            self.address = host.address
        self._create(name)
        self._shells: Sequence[str] = _SHELLS
        try:
            self.find_shell()
        except FileNotFoundError:
            self._shells = (*_SHELLS, SPARE_SHELL)

    def start_init(
        self, argv: Sequence[str | bytes], cwd: str, user: str, output: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        """End all processes, and start a new process 1. Without `argv` it only reaps orphans."""

        def become_init() -> None:
            self._join()
            rootfs.mount_proc(is_privileged=self._options.is_privileged)
            if not argv:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            self._confine(cwd, account)

        account = self._account(user, cwd)
        if self._init:
            self._init.kill()
        if self._pid_namespace is not None:
            os.close(self._pid_namespace)
        self._init = self._pid_namespace = None
        linux.setns(outside.namespace("pid"))
        linux.unshare(linux.CLONE_NEWPID)
        self._init = subprocess.Popen(
            argv or ["sleep", "infinity"],
            executable=None if argv else SPARE_SHELL,
            stdin=subprocess.PIPE if self._options.keeps_input_open else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={"HOME": account.home, **self.env},
            start_new_session=True,
            preexec_fn=become_init,
        )
        self._pid_namespace = os.open("/proc/self/ns/pid_for_children", os.O_RDONLY)
        return self._init

    def limit(self, memory_bytes: int, shm_bytes: int, is_shm_executable: bool) -> None:
        if memory_bytes:
            self.group.lower_memory_limit(memory_bytes)
        if shm_bytes:
            with self._inside(lambda: rootfs.resize_shm(shm_bytes, is_shm_executable)):
                pass

    def make_read_only(self) -> None:
        with self._inside(lambda: rootfs.make_read_only("/")):
            pass

    def set_aside(self, folder: str) -> None:
        """Copy a folder, if there is one, to where `seclude` will find it."""
        with self.files():
            if not os.path.isdir(source := os.path.realpath(folder)):
                return
        target = mounts.private_folder(folder)
        outside.run(rootfs.BUSYBOX, "cp", "-a", f"{self.overlay.root}{source}/.", target)

    def seclude(self, folders: Sequence[str], locked: Sequence[str]) -> None:
        """Give later processes their own `folders`, which running ones cannot reach.

        The folders in `locked` become read-only to running processes.
        """
        self._ensure_init()
        self.group.freeze()
        try:
            mounts.release_reserve()
            covers = {path: linux.detached_bind(mounts.private_folder(path)) for path in folders}
            with self._inside(lambda: rootfs.cover_privately(covers, locked)) as pid:
                self._adopt(pid, ["mnt"])
        finally:
            self.group.thaw()
        self._denied.discard(_MARKER_CAPABILITY)
        self._is_secluded = True

    @contextmanager
    def network(self) -> Iterator[None]:
        """Move the agent into the container's network for the block."""
        if "net" not in self._namespaces:
            yield
            return
        linux.setns(self._namespaces["net"])
        try:
            yield
        finally:
            linux.setns(outside.namespace("net"))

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
        """Chroot the agent into the container for the block. Nothing may be imported meanwhile."""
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

    def open_terminal(self, user: str) -> tuple[int, int]:
        """Return our end of a new pseudo-terminal in the container, and the user's end."""
        with self.files():
            account = find_user(user or self.user)
            ours, theirs = linux.open_terminal("/dev/pts/ptmx")
        os.fchown(theirs, account.uid, -1)
        return ours, theirs

    def spawn(
        self,
        argv: Sequence[str | bytes],
        *,
        cwd: str,
        stdin: int = subprocess.DEVNULL,
        output: int = subprocess.DEVNULL,
        errors: int = subprocess.STDOUT,
        env: dict[str, str] | None = None,
        user: str = "",
    ) -> subprocess.Popen[bytes]:
        """Start a process in the container, in a session of its own.

        If `stdin` is a terminal, it becomes the session's controlling one.
        """

        def enter() -> None:
            if has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            self._join()
            self._confine(cwd, account)

        account = self._account(user or self.user, cwd)
        has_terminal = stdin >= 0 and os.isatty(stdin)
        defaults = {"HOME": account.home} | ({"TERM": "xterm"} if has_terminal else {})
        self._ensure_init()
        return subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=output,
            stderr=errors,
            env={**defaults, **self.env, **(env or {})},
            start_new_session=True,
            preexec_fn=enter,
        )

    def _create(self, name: str) -> None:
        """Mount the image, and make the namespaces that outlast any one process."""
        options, is_new_network = self._options, self._options.network_of == name

        def set_up() -> None:
            self._join()
            linux.unshare(
                linux.CLONE_NEWCGROUP | linux.CLONE_NEWIPC | linux.CLONE_NEWNS | linux.CLONE_NEWUTS
            )
            socket.sethostname(options.hostname)
            if is_new_network:
                linux.unshare(linux.CLONE_NEWNET)
                network.configure_loopback()
                network.disable_ipv6("default")
            rootfs.enter(self.overlay.root, self.group.path, self.control.folder, options)

        self.overlay = mounts.mount_root(name, options.image, allows_devices=options.is_privileged)
        with outside.child(set_up) as pid:
            self._adopt(pid, ["cgroup", "ipc", "uts", *["net"] * is_new_network, "mnt"])
            if is_new_network:
                bridges.connect(pid, self._namespaces["net"], options.addresses)
        if options.is_privileged:
            self.group.allow_subgroups()
        if options.is_privileged or "SYS_ADMIN" in options.capabilities:
            linux.write_value(_MAX_USER_NAMESPACES, 1 << 15)
        if options.is_privileged or "NET_ADMIN" in options.capabilities:
            # The kernel then loads the file systems and firewall modules that are asked for.
            linux.write_value("/proc/sys/kernel/modprobe", outside.MODPROBE)

    def _ensure_init(self) -> None:
        """Have later children be born beside process 1, which is started if there is none.

        Docker stops a container when its process 1 ends. Ours goes on, so that it can be graded.
        """
        # A process 1 that has exited cannot be waited for until its orphans have been.
        is_alive = self._init and os.path.exists(f"/proc/{self._init.pid}/ns/mnt")
        if is_alive and self._pid_namespace is not None:
            linux.setns(self._pid_namespace)
        else:
            self.start_init([], "/", "0")

    def _account(self, user: str, cwd: str) -> User:
        with self.files():
            if not os.path.isdir(cwd):
                raise OSError(errno.ENOENT, f"the folder {cwd} does not exist")
            return find_user(user)

    def _inside(self, work: Callable[[], None]) -> AbstractContextManager[int]:
        """Do some work among the container's mounts, with the agent's capabilities."""

        def enter_and_work() -> None:
            linux.setns(self._namespaces["mnt"])
            work()

        return outside.child(enter_and_work)

    def _join(self) -> None:
        self.group.join()
        for namespace in self._namespaces.values():
            linux.setns(namespace)

    def _confine(self, cwd: str, user: User) -> None:
        os.chdir(cwd)
        for capability in self._denied:
            linux.drop_capability(capability)
        if not self._options.can_gain_privileges:
            linux.forbid_new_privileges()
        os.setgroups(list({user.gid, *user.groups}))
        os.setgid(user.gid)
        if user.uid and self._is_secluded:
            linux.become_user_with(user.uid, _MARKER_CAPABILITY)
        else:
            os.setuid(user.uid)

    def _adopt(self, pid: int, kinds: Sequence[str]) -> None:
        """Take over a process's root, and those of its namespaces."""
        self._namespaces |= {x: os.open(f"/proc/{pid}/ns/{x}", os.O_RDONLY) for x in kinds}
        self._root = os.open(f"/proc/{pid}/root", os.O_RDONLY)


def _change_root(folder: int) -> None:
    os.fchdir(folder)
    os.chroot(".")
