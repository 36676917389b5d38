"""A VM's connection to the file helper."""

import ctypes.util
import functools
import json
import logging
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import agentenv_gym.errors
from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.host import programs, sockets, waiting
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.storage.helper import (
    LOCK,
    LOW_MEMORY,
    MOUNT,
    SOCKET,
    UNCACHING,
    VERSION,
    WRITES,
    Ranges,
)
from agentenv_gym.storage.helper.waits import Fetches
from agentenv_gym.storage.local.cache import HELPERS, Cache
from agentenv_gym.storage.stores.logins import LOGIN_VARIABLES

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120.0
_LONG_WAIT_SECONDS = 4.0
_LOG = "log"
_IMPORT_ROOT = Path(agentenv_gym.errors.__file__).parent.parent


@functools.cache
def fuse_problem() -> str | None:
    """Say why FUSE cannot be used, as far as can be told without mounting."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "/dev/fuse is missing or cannot be opened"
    if not (programs.locate("fusermount3") and ctypes.util.find_library("fuse3")):
        return "fuse3 is not installed"
    return None


def home_of(cache: Cache) -> Path:
    """Return the folder of the helper that this process uses.

    Clients share a helper if they see the same mounts and network, and have the same logins.
    """
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "net")]
    logins = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", *LOGIN_VARIABLES))}
    return cache.entry(HELPERS, [VERSION, namespaces, logins, cache.is_frugal])


def running_helpers(cache: Cache) -> dict[Path, int]:
    """Return the process id of each helper that serves a cache, by its folder."""
    found = {}
    for home in (cache.root / HELPERS).glob("*"):
        # A helper runs only while there are VMs, so its id may be missing or left over.
        with suppress(OSError, ValueError):
            pid = int((home / "pid").read_bytes())
            if bytes(home) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                found[home] = pid
    return found


class ServedFiles:
    """The `Views` of one VM, served by the file helper, which is started if need be.

    Raises `SetupError` if the helper cannot mount.
    """

    def __init__(
        self,
        cache: Cache,
        folder: Path,
        stacks: Mapping[str, Sequence[str]],
        hot: Mapping[str, Ranges],
    ) -> None:
        self._folder = folder
        self._error = ""
        self._lock = threading.Lock()
        home = home_of(cache)
        self._log = home / _LOG
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        where = {"cache": str(cache.root), "limit": cache.limit_bytes, "folder": str(folder)}
        with ExitStack() as undo:
            # The helper takes the same lock to exit, so it cannot do so before it has answered.
            with waiting.locked(home / LOCK, "the file helper to start", poll_interval=0.002):
                self._connection = undo.enter_context(_connect(home) or _start(home, cache))
                self._replies = undo.enter_context(self._connection.makefile("rb"))
                self._request(ask="touched")
            # Opening a layer reads its index, which may have to wait for the store.
            self._connection.settimeout(_TIMEOUT_SECONDS + cache.outage_seconds)
            what = {"stacks": stacks, "hot": hot, "outage": cache.outage_seconds}
            with waiting.reported(f"a VM's layers to be read (see {self._log})", after=10):
                names = self._request(ask="open", **what, **where)["names"]
            self._resources = undo.pop_all()
        self.paths: dict[str, Path] = {role: home / MOUNT / name for role, name in names.items()}

    @contextmanager
    def disk_changes(self) -> Iterator[Iterator[Piece]]:
        with (self._folder / WRITES).open("rb", buffering=0) as writes:
            yield sparse.read_ranges(writes.fileno(), self._request(ask="written")["ranges"])
        self._request(ask="forget")

    def touched(self) -> dict[str, Ranges]:
        found = self._request(ask="touched")["ranges"]
        return {role: [(start, end) for start, end in ranges] for role, ranges in found.items()}

    def uncache(self) -> None:
        for path in self.paths.values():
            os.close(os.open(path, os.O_RDONLY | UNCACHING))

    def stall(self, seconds: float) -> HostError | None:
        try:
            if self._request(ask="stalled", seconds=seconds)["stalled"]:
                return HostError("the VM was kept waiting for its image or snapshot to be read")
        except HostError as error:
            return error
        return None

    def waited(self, seconds: float) -> float:
        waited = float(self._request(ask="waited", seconds=seconds)["seconds"])
        if waited > max(_LONG_WAIT_SECONDS, 0.9 * seconds) and waiting.is_time_to_warn("files"):
            logger.warning(
                "A VM is waiting for its image or snapshot, since a store or a registry is down or "
                "slow. The policy is not charged for this time. The cause is in %s.",
                self._log,
            )
        return waited

    def fetches(self, seconds: float) -> Fetches:
        return Fetches(**self._request(ask="fetches", seconds=seconds))

    def fault(self) -> HostError | None:
        # A thread that is in the middle of a request will meet the fault itself.
        if not self._lock.acquire(blocking=False):
            return self._failure() if self._error else None
        try:
            if self._error or self._has_spoken():
                self._receive()
        except HostError as error:
            return error
        finally:
            self._lock.release()
        return None

    def close(self) -> None:
        self._error = self._error or "the VM has ended"
        self._resources.close()

    def _has_spoken(self) -> bool:
        watch = select.poll()
        watch.register(self._connection, select.POLLIN)
        return bool(watch.poll(0))

    def _request(self, **request: Any) -> dict[str, Any]:
        with self._lock:
            # If the helper has closed the connection, `_receive` raises with its reason.
            with suppress(OSError):
                self._connection.sendall(json.dumps(request).encode() + b"\n")
            return self._receive()

    def _receive(self) -> dict[str, Any]:
        reply: dict[str, Any] = {"error": self._error}
        if not self._error:
            try:
                reply = json.loads(self._replies.readline())
            except OSError as error:
                reply = {"error": f"it has ended, or does not answer ({error}; see {self._log})"}
            except ValueError:
                # The connection was closed, perhaps in the middle of a line.
                reply = {"error": f"it has ended (see {self._log})"}
        if "error" in reply:
            self._error = reply["error"]
            raise self._failure()
        return reply

    def _failure(self) -> HostError:
        return HostError(f"the file helper failed: {self._error}")


def _connect(home: Path) -> socket.socket | None:
    # No helper is running: there is no socket, or only one that a killed helper left.
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return sockets.dial(home, SOCKET, _TIMEOUT_SECONDS)
    return None


def _start(home: Path, cache: Cache) -> socket.socket:
    options = [LOW_MEMORY] if cache.is_frugal else []
    # The log of a helper that has crashed must outlast the start of the next.
    with (home / _LOG).open("a+", errors="replace") as log:
        earlier_end = log.tell()
        # The helper forks to detach itself, since it must outlive this process, and Ray.
        with subprocess.Popen(
            [sys.executable, "-m", "agentenv_gym.storage.helper", home, *options],
            cwd=_IMPORT_ROOT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as starter:
            assert starter.stdout
            with waiting.reported(f"the file helper to mount (see {log.name})"):
                (home / "pid").write_bytes(starter.stdout.readline())
        if connection := _connect(home):
            return connection
        log.seek(earlier_end)
        raise SetupError(f"the file helper cannot mount: {log.readline().strip()} (see {log.name})")
