"""The helper's process. It is given its folder, and prints its id once it can serve."""

import faulthandler
import os
import resource
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from agentenv_gym.host import metrics
from agentenv_gym.storage.helper import LOCK, LOW_MEMORY, MOUNT, REPORT, SOCKET
from agentenv_gym.storage.helper.filesystem import FileSystem
from agentenv_gym.storage.helper.session import Session

_NICENESS = -10
_LINGER_SECONDS = 4.0


def main(home: Path, is_low_memory: bool) -> None:
    if os.fork():
        return
    faulthandler.enable()
    from agentenv_gym.storage.helper import mount

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _raise_priority()
    _unmount(home)
    (home / MOUNT).mkdir(exist_ok=True)
    server = threading.Thread(target=lambda: _accept(home, files), daemon=True)
    files = FileSystem(server.start, is_low_memory)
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


def _accept(home: Path, files: FileSystem) -> NoReturn:
    # A socket's path is limited to 107 bytes, so it is bound by a relative one.
    os.chdir(home)
    Path(SOCKET).unlink(missing_ok=True)
    listener = socket.create_server(SOCKET, family=socket.AF_UNIX, backlog=4096)
    listener.settimeout(_LINGER_SECONDS / 2)
    metrics.write_report(home / REPORT)
    print(os.getpid(), flush=True)
    clients: list[threading.Thread] = []
    was_idle = False
    while True:
        try:
            connection, _ = listener.accept()
            clients.append(threading.Thread(target=Session(connection, files).serve, daemon=True))
            clients[-1].start()
            was_idle = False
        except TimeoutError:
            if was_idle:
                _try_to_exit(home)
            was_idle = not any(client.is_alive() for client in clients)
        metrics.write_report(home / REPORT)
        clients = [client for client in clients if client.is_alive()]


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
