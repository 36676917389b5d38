"""The helper's process. It is given its folder, and prints its id once it can serve."""

import faulthandler
import logging
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from agentenv_gym.host import metrics, threads
from agentenv_gym.storage.helper import LOCK, LOW_MEMORY, MOUNT, REPORT, SOCKET
from agentenv_gym.storage.helper.filesystem import FileSystem
from agentenv_gym.storage.helper.session import Session

_NICENESS = -10
_LINGER_SECONDS = 4.0
_RETRY_SECONDS = 0.1


def main(home: Path, is_low_memory: bool) -> None:
    if os.fork():
        return
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(message)s")
    from agentenv_gym.storage.helper import mount

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _raise_priority()
    _unmount(home)
    (home / MOUNT).mkdir(exist_ok=True)
    files: FileSystem = FileSystem(lambda: _start_accepting(home, files), is_low_memory)
    mount.serve(files, home / MOUNT)


def _raise_priority() -> None:
    """Run ahead of the VMs, which all wait for whichever of our threads holds the GIL.

    Where the kernel shares the CPU out by session (autogroup), the session's nice value counts, so
    that is set too.
    """
    # This takes root, and not every kernel has autogroup. The helper also works without it.
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _start_accepting(home: Path, files: FileSystem) -> None:
    def accept_or_exit() -> None:
        with threads.logging_failures("listen"):
            _accept(home, files)
        # The client that has started us waits until we serve or end.
        _unmount(home)
        os._exit(1)

    threads.start("accept", accept_or_exit)


def _accept(home: Path, files: FileSystem) -> NoReturn:
    # A socket's path is limited to 107 bytes, so it is bound by a relative one.
    os.chdir(home)
    Path(SOCKET).unlink(missing_ok=True)
    listener = socket.create_server(SOCKET, family=socket.AF_UNIX, backlog=4096)
    listener.settimeout(_LINGER_SECONDS / 2)
    metrics.write_report(home / REPORT)
    print(os.getpid(), flush=True)
    server = _Server(home, files, listener)
    while True:
        with threads.logging_failures("accept"):
            server.accept_one()
            continue
        time.sleep(_RETRY_SECONDS)


class _Server:
    """Gives each client a thread, and ends the helper once it has had none for a while."""

    def __init__(self, home: Path, files: FileSystem, listener: socket.socket) -> None:
        self._home, self._files, self._listener = home, files, listener
        self._clients: list[threading.Thread] = []
        self._was_idle = False

    def accept_one(self) -> None:
        try:
            session = Session(self._listener.accept()[0], self._files)
            self._clients.append(threads.start("session", session.serve))
            self._was_idle = False
        except TimeoutError:
            if self._was_idle:
                _try_to_exit(self._home)
            self._was_idle = not any(client.is_alive() for client in self._clients)
        metrics.write_report(self._home / REPORT)
        self._clients = [client for client in self._clients if client.is_alive()]


def _try_to_exit(home: Path) -> None:
    """Unmount and exit, holding the lock so that no new helper mounts in the meantime."""
    # If the lock is taken, a client is connecting, so the helper stays.
    with suppress(Timeout), FileLock(home / LOCK, timeout=0):
        try:
            (home / SOCKET).unlink(missing_ok=True)
            _unmount(home)
        finally:
            os._exit(0)


def _unmount(home: Path) -> None:
    """Detach our mount, or one that a killed helper left."""
    subprocess.run(["fusermount3", "-uzq", home / MOUNT], check=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), LOW_MEMORY in sys.argv)
