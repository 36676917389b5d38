"""A Ray cluster of two nodes, each with a cache of its own, and a store in S3."""

import os
import secrets
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from agentenv_gym import Sandbox
from agentenv_gym.images.system.build import build_guest
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from tests.shared_ray import release_placements
from tests.support import ROOT, eventually


@contextmanager
def roomy_folder():
    """Yield a folder for large files, on the cache's file system, that does not outlast its use."""
    with Cache(Settings.load().cache_dir).temporary_folder() as folder:
        yield folder
        # A helper whose cache is in here lingers for a moment.
        mounts = Path("/proc/self/mounts")
        assert eventually(lambda: str(folder) not in mounts.read_text(), 60)


def with_the_guest(folder):
    """Make a cache that has the built guest, but no template."""
    cache = Cache(Settings.load().cache_dir)
    for entry in build_guest(cache):
        shutil.copytree(entry, folder / entry.relative_to(cache.root), copy_function=os.link)
    return folder


@contextmanager
def two_nodes(*, driver_has_vmm):
    """Yield a cluster that this process has joined. Only one node has the guest's files.

    The nodes' caches are `cache` and `other` in the cluster's `folder`.
    """
    import ray
    from ray._private import ray_constants
    from ray.cluster_utils import Cluster

    home = Path(tempfile.gettempdir(), secrets.token_hex(4))
    (home / "ray").mkdir(parents=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
    variables |= {"RAY_AUTH_MODE": "disabled", "HOME": home, "PYTHONPATH": ROOT}
    # A cluster leaves its address there, for every Ray program on the host to find.
    variables |= {"RAY_TMPDIR": home, "AGENTENV_STORE": f"s3://tests/{secrets.token_hex(4)}"}
    with roomy_folder() as folder, pytest.MonkeyPatch.context() as patch:
        with_the_guest(folder / ("cache" if driver_has_vmm else "other"))
        whole_path = os.environ["PATH"]
        drivers_path = whole_path if driver_has_vmm else _without_vmms(folder / "bin")
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        for name, value in variables.items():
            patch.setenv(name, str(value))

        def be_on(cache, path):
            patch.setenv("AGENTENV_CACHE_DIR", str(folder / cache))
            patch.setenv("PATH", path)

        nodes = Cluster(enable_token_auth=False)
        nodes.folder = folder
        try:
            be_on("cache", drivers_path)
            # A dead node is noticed sooner, and a slow one still has long to answer.
            checks = {"health_check_period_ms": 300, "health_check_timeout_ms": 60_000}
            head = {"temp_dir": str(home), "_system_config": checks}
            nodes.add_node(num_cpus=1, include_dashboard=False, **head)
            be_on("other", whole_path)
            nodes.add_node(num_cpus=1, include_dashboard=False)
            be_on("cache", drivers_path)
            patch.setenv("RAY_ADDRESS", nodes.address)
            ray.init(nodes.address)
            if driver_has_vmm:
                # There is no network from which the other node could build the guest.
                Sandbox().close()
            yield nodes
        finally:
            release_placements()
            ray.shutdown()
            nodes.shutdown()
            shutil.rmtree(home, ignore_errors=True)


def kill_the_other_node(nodes):
    """Kill the node's actors too, which would outlive its raylet by a moment."""
    (node,) = nodes.worker_nodes
    actors = psutil.Process(raylet_of(node)).children()
    nodes.remove_node(node, allow_graceful=False)
    for actor in actors:
        with suppress(psutil.NoSuchProcess):
            actor.kill()


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def _without_vmms(folder):
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("qemu", "firecracker")):
            (folder / program.name).symlink_to(program)
    return str(folder)
