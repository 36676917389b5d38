"""A Ray cluster whose nodes all run on this host, for `bench chaos` and the tests."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import ray
from ray.cluster_utils import Cluster

from agentenv_gym.cluster import ray_internals, ray_runtime

_OBJECT_STORE_BYTES = 128 << 20
# A dead node is noticed sooner than by default, and a slow one still has long to answer.
_HEALTH_CHECKS = {"health_check_period_ms": 300, "health_check_timeout_ms": 60_000}


class LocalCluster:
    """Ray nodes on loopback, of one CPU each. Use `started` to get one.

    Attributes:
        home: The folder with Ray's logs.
        nodes: The live nodes. The first is the head.
    """

    def __init__(self, home: Path, ends_with_this_thread: bool) -> None:
        self.home = home
        self.nodes: list[Any] = []
        self._cluster: Any = Cluster(
            enable_token_auth=False, shutdown_at_exit=ends_with_this_thread
        )

    @property
    def address(self) -> str:
        return str(self._cluster.address)

    def add_node(self, variables: Mapping[str, str]) -> None:
        """Start a node whose processes have these variables too."""
        head = {"temp_dir": str(self.home), "_system_config": _HEALTH_CHECKS}
        with ray_runtime.with_variables(variables):
            node = self._cluster.add_node(
                num_cpus=1,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                **({} if self.nodes else head),
            )
        self.nodes.append(node)

    def join(self) -> None:
        """Make this process a driver on the head node."""
        ray.init(self.address, logging_level=logging.WARNING)

    def kill_node(self, node: Any) -> None:
        """Kill a node's raylet, and its actors, which would outlive that by a moment."""
        actors = psutil.Process(ray_internals.raylet_pid(node)).children()
        self.nodes.remove(node)
        self._cluster.remove_node(node, allow_graceful=False)
        for actor in actors:
            with suppress(psutil.NoSuchProcess):
                actor.kill()

    def close(self) -> None:
        ray.shutdown()
        self._cluster.shutdown()


@contextmanager
def started(*, ends_with_this_thread: bool = True) -> Iterator[LocalCluster]:
    """Yield a cluster that has no node yet, and that no other program on the host will find.

    If it ends with this thread, even a killed process leaves no node, but only the main thread can
    add one.
    """
    with ExitStack() as stack:
        # Ray puts sockets deep in its folder, so the path must be short.
        folder = TemporaryDirectory(dir="/tmp", prefix="", ignore_cleanup_errors=True)
        home = Path(stack.enter_context(folder))
        (home / "ray").mkdir()
        ray_runtime.forbid_metadata_probes(home)
        own = {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_AUTH_MODE": "disabled"}
        stack.enter_context(ray_runtime.with_variables(ray_runtime.PRIVATE_VARIABLES | own))
        stack.enter_context(ray_internals.on_loopback())
        cluster = LocalCluster(home, ends_with_this_thread)
        stack.callback(cluster.close)
        yield cluster
