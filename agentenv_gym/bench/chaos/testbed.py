"""All that the run needs: an S3 server, a registry, and two Ray nodes with a small disk each."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import psutil
from pyroute2 import IPRoute

from agentenv_gym.bench import holdings
from agentenv_gym.bench.chaos import tasks
from agentenv_gym.bench.services.proxy import Proxy
from agentenv_gym.bench.services.servers import RegistryServer, S3Server
from agentenv_gym.cluster import local_cluster
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.host import programs
from agentenv_gym.sandbox import garbage
from agentenv_gym.settings import Settings
from agentenv_gym.storage.helper import client
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.manifests.repository import Repository
from agentenv_gym.tasks.task import spec_of

_BUCKET = "chaos"
_DISK_MIB, _CACHE_LIMIT_MIB = 768, 256
# Ray's processes, and the file helpers, take a moment to notice that they are not needed.
_EXIT_SECONDS = 30.0


class Testbed:
    """The servers and the cluster. It changes this process's variables, mounts and network.

    Attributes:
        store_link, registry_link: The proxies through which all requests reach the two servers.
        caches: The cache of each node, alone on its file system. The driver shares the first.
    """

    def __init__(self, work: Path, resources: ExitStack) -> None:
        with IPRoute() as ip:
            ip.link("set", ifname="lo", state="up")
        self.store = resources.enter_context(S3Server(work / "store"))
        self.registry = resources.enter_context(RegistryServer(work / "registry"))
        self.store_link = resources.enter_context(Proxy(self.store.host))
        self.registry_link = resources.enter_context(Proxy(self.registry.host))
        os.environ.update(
            self.store.variables,
            AWS_ENDPOINT_URL=f"http://{self.store_link.address}",
            AGENTENV_STORE=f"s3://{_BUCKET}",
        )
        boto3.client("s3").create_bucket(Bucket=_BUCKET)
        self.tasks = work / "tasks"
        self._build_tasks(work)

        self.caches = [Cache(_small_disk(work / f"node-{n}", resources)) for n in range(2)]
        os.environ["AGENTENV_CACHE_DIR"] = str(self.caches[0].root)
        os.environ["AGENTENV_CACHE_LIMIT_MIB"] = str(_CACHE_LIMIT_MIB)
        # By default Ray keeps up to 200 logs of dead processes open, which would hide a leak.
        os.environ["RAY_LOG_MONITOR_MAX_OPEN_FILES"] = "20"
        self.cluster = resources.enter_context(local_cluster.started(ends_with_this_thread=False))
        for cache in self.caches:
            self.cluster.add_node({"AGENTENV_CACHE_DIR": str(cache.root)})
        self.cluster.join()

    def replace_second_node(self) -> None:
        """Kill the node that is not the head, once another is there to take over its disk."""
        self.cluster.add_node({"AGENTENV_CACHE_DIR": str(self.caches[1].root)})
        self.cluster.kill_node(self.cluster.nodes[1])

    def vmms(self) -> list[psutil.Process]:
        return _processes_named("qemu-system", "firecracker")

    def actors(self) -> list[psutil.Process]:
        return _processes_named("ray::Worker", "ray::NodeAgent")

    def helpers(self) -> list[psutil.Process]:
        pids = {pid for cache in self.caches for pid in client.running_helpers(cache).values()}
        return [process for process in psutil.process_iter() if process.pid in pids]

    def collect_garbage(self) -> None:
        garbage.collect_store(Repository(Settings.load().node))

    def holdings(self) -> dict[str, float]:
        """Measure all the processes but the two servers, and the disks without their copies."""
        self.collect_garbage()
        for cache in self.caches:
            garbage.collect_cache(Repository(Settings.load(cache_dir=cache.root).node))
        servers = self.store.process.pid, self.registry.process.pid
        found = holdings.of_processes(x for x in psutil.process_iter() if x.pid not in servers)
        folders = {
            "disk_mib": [self.store.folder / "data" / _BUCKET, *(x.root for x in self.caches)],
            "ray_logs_mib": [self.cluster.home],
        }
        return found | {name: sum(map(eviction.usage, x)) >> 20 for name, x in folders.items()}

    def leftovers(self) -> list[str]:
        """Return our processes and mounts that are left a while after the envs have closed."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while True:
            processes = *self.vmms(), *self.actors(), *self.helpers()
            mounts = Path("/proc/self/mounts").read_text().splitlines()
            left = [line for line in mounts if any(f"{x.root}/" in line for x in self.caches)]
            left += map(str, processes)
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(0.5)

    def _build_tasks(self, work: Path) -> None:
        """Put the templates in the store. This uses the user's cache, which has the built guest."""
        with TemporaryDirectory(dir=work) as images:
            tasks.push_images(self.registry, Path(images))
        tasks.write_tasks(self.tasks, self.registry_link.address)
        task_set = TaskSet(self.tasks, Settings.load())
        for task in task_set.tasks:
            task_set.prepare_grader(task)
            task_set.templates.build(spec_of(task))


def _small_disk(folder: Path, resources: ExitStack) -> Path:
    folder.mkdir()
    programs.run(["mount", "-t", "tmpfs", f"-osize={_DISK_MIB}m", "chaos", folder], "make a disk")
    resources.callback(programs.run, ["umount", "--lazy", folder], "remove a disk")
    return folder


def _processes_named(*beginnings: str) -> list[psutil.Process]:
    """Return the live processes whose program is one of these. We see only our own."""
    found = psutil.process_iter(["cmdline"])
    return [x for x in found if Path(*(x.info["cmdline"] or [])[:1]).name.startswith(beginnings)]
