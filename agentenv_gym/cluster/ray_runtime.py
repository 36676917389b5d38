"""Joining a running Ray, or starting a private one that stays on loopback and ends with us."""

import logging
import os
import shutil
import socket
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray

from agentenv_gym.cluster import ray_internals
from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.host import children, waiting
from agentenv_gym.storage.local import scratch

logger = logging.getLogger(__name__)

PRIVATE_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # VMs would inherit a nice of 15, and time out beside a busy trainer.
    "RAY_worker_niceness": "0",
}
_TOKEN = ".ray/auth_token"
_OBJECT_STORE_BYTES = 256 << 20
# Ray puts sockets 70 characters deep in its folder, and a socket's path may have 107.
_MAX_TEMP_PATH_LENGTH = 8
_PROBE_SECONDS = 5
_CLIENT_PORT = 10001

_lock = threading.RLock()
_users = 0
_ours = ExitStack()


@contextmanager
def running(*, is_quiet: bool = False) -> Iterator[None]:
    """Have Ray running for the block. One that we started ends with the last such block.

    If this call starts or joins Ray, `is_quiet` keeps the logs of its processes out of our output.
    """
    global _users
    with _lock:
        if not ray.is_initialized():
            _ours.close()
            _start({"log_to_driver": False} if is_quiet else {})
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _ours.close()


def has_cluster() -> bool:
    """Tell whether there is a Ray to join."""
    return ray.is_initialized() or _address() != "local"


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or _left_running() or "local"


def _start(options: Mapping[str, Any]) -> None:
    try:
        if (address := _address()) == "local":
            _start_private(options)
        else:
            _join(address, options)
        _ours.callback(_shut_down, ray.get_runtime_context().get_node_id())
    except Exception as error:
        _ours.close()
        raise HostError(f"cannot start or join Ray: {error}") from error


def _join(address: str, options: Mapping[str, Any]) -> None:
    found = ray_internals.address_for_auto() if address == "auto" else address
    if problem := _problem_at(found):
        raise ConnectionError(
            f"RAY_ADDRESS is {address!r}, and no Ray answers at {found} ({problem}). Start it, or "
            "unset RAY_ADDRESS to run on this host alone."
        )
    with waiting.reported(f"the Ray at {found} to let this process join", after=20):
        ray.init(address, logging_level=logging.WARNING, **options)


def _left_running() -> str | None:
    """Return the address that `ray start` wrote down, if a Ray answers there."""
    address = ray_internals.address_of_last_start()
    if address and (problem := _problem_at(address)):
        logger.warning("The Ray at %s is gone, and will not be joined: %s", address, problem)
        return None
    return address or None


def _problem_at(address: str) -> str | None:
    """Say why nothing answers at an address. `ray.init` would try it for a quarter of an hour."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or (_CLIENT_PORT if parts.scheme else 0)
        socket.create_connection((parts.hostname, port), _PROBE_SECONDS).close()
    except (OSError, ValueError) as error:
        return str(error)
    return None


def _start_private(options: Mapping[str, Any]) -> None:
    home = scratch.own_folder(temp_root())
    _ours.callback(scratch.remove, home)
    forbid_metadata_probes(home)
    # This process remembers Ray's access token, so every Ray that it starts must share one.
    # It is the one in the user's home, made here as `ray.init` would make it.
    # If tokens are off or the home is not writable, there is no token to share.
    with suppress(OSError, RuntimeError):
        ray_internals.make_token()
        (home / _TOKEN).parent.mkdir(mode=0o700)
        shutil.copy(Path.home() / _TOKEN, home / _TOKEN)
    _ours.enter_context(ray_internals.on_loopback())

    def start() -> None:
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=str(home),
            **options,
        )

    # Packages under ~/.local must still be found when HOME is elsewhere.
    user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    own = {"HOME": str(home), "PYTHONUSERBASE": user_base}
    # This process has read the variable once and for all, and Ray's others must agree with it.
    if not ray_internals.uses_tokens():
        own["RAY_AUTH_MODE"] = "disabled"
    with with_variables(PRIVATE_VARIABLES | own):
        if threading.current_thread() is threading.main_thread():
            start()
        else:
            children.on_lasting_thread(start).result()
    # When the rest of Ray dies with us, its two agents spend a minute trying to report that.
    agents = psutil.Process(ray_internals.raylet_pid()).children()
    _ours.enter_context(children.dying_with_us(agent.pid for agent in agents))


def forbid_metadata_probes(home: Path) -> None:
    """Keep a Ray with this HOME from asking cloud metadata addresses where it is.

    Without this file it does so, even with statistics off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")


def _shut_down(node_id: str) -> None:
    """Leave Ray, unless the user has meanwhile replaced ours with one of their own."""
    if ray.is_initialized() and ray.get_runtime_context().get_node_id() == node_id:
        ray.shutdown()


def temp_root() -> Path:
    """Return this user's folder for the files of the Rays that we start."""
    parent = tempfile.gettempdir()
    root = Path(parent if len(parent) <= _MAX_TEMP_PATH_LENGTH else "/tmp", f"aeg-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise SetupError(f"{root} belongs to another user: remove it")
    return root


@contextmanager
def with_variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
