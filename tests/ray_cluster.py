"""A Ray cluster of two nodes, each with a cache of its own, and a store in S3."""

import os
import secrets
import shutil
from contextlib import contextmanager
from pathlib import Path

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
    from agentenv_gym.cluster import local_cluster

    with roomy_folder() as folder, pytest.MonkeyPatch.context() as patch:
        with_the_guest(folder / ("cache" if driver_has_vmm else "other"))
        whole_path = os.environ["PATH"]
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("AGENTENV_STORE", f"s3://tests/{secrets.token_hex(4)}")
        patch.setenv("AGENTENV_CACHE_DIR", str(folder / "cache"))
        patch.setenv("PATH", whole_path if driver_has_vmm else _without_vmms(folder / "bin"))
        with local_cluster.started() as cluster:
            cluster.folder = folder
            cluster.add_node({})
            cluster.add_node({"AGENTENV_CACHE_DIR": str(folder / "other"), "PATH": whole_path})
            patch.setenv("RAY_ADDRESS", cluster.address)
            cluster.join()
            try:
                if driver_has_vmm:
                    # There is no network from which the other node could build the guest.
                    Sandbox().close()
                yield cluster
            finally:
                release_placements()


def _without_vmms(folder):
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("qemu", "firecracker")):
            (folder / program.name).symlink_to(program)
    return str(folder)
