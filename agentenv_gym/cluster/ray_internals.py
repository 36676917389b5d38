"""All that we use of Ray's private modules, because it has no public way to do these things.

They may change in any release. So pyproject.toml bounds Ray's version, and
tests/cluster/test_ray_internals.py tests each function here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, services, utils, worker
from ray._private.authentication import authentication_token_setup, authentication_utils


def address_of_last_start() -> str | None:
    """Return the address that `ray start` wrote down. That file outlives a Ray that was killed."""
    address: str | None = utils.read_ray_address()
    return address


def address_for_auto() -> str:
    """Return the address that `ray.init("auto")` would join. Raises `ConnectionError` for none."""
    return str(services.canonicalize_bootstrap_address("auto"))


def uses_tokens() -> bool:
    return bool(authentication_utils.is_token_auth_enabled())


def make_token() -> None:
    """Put an access token in the user's home if tokens are in use, as `ray.init` would."""
    authentication_token_setup.ensure_token_if_auth_enabled()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Have the Rays that this process starts use loopback, and the current Python environment."""
    # Ray reads the variables for these when it is imported, which the user may have done long ago.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    # Under `uv run`, Ray would upload the working folder and build a new environment for it.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def raylet_pid(node: Any = None) -> int:
    """Return the process id of a node's raylet. The default is the node that `ray.init` started."""
    node = node or worker._global_node  # noqa: SLF001
    (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    return int(raylet.process.pid)
