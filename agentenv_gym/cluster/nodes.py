"""The nodes of a Ray cluster: which one gets an actor, and how a snapshot reaches another."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentenv_gym import vmm
from agentenv_gym.cluster.driver_environment import DriverEnvironment
from agentenv_gym.cluster.outcome import Outcome
from agentenv_gym.errors import AgentEnvError, HostError, SetupError
from agentenv_gym.host import memory, waiting
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.snapshot import moved_to, source_of
from agentenv_gym.sandbox.stored_snapshot import StoredSnapshot, pending_uploads
from agentenv_gym.settings import NodeSettings, Settings
from agentenv_gym.storage.manifests.repository import Repository

logger = logging.getLogger(__name__)

Platform = frozenset[tuple[str, str]]
"""All that two nodes must have in common for one to restore the other's snapshots."""

_AT_ONCE = "at_once"
_SURVEY_SECONDS = 60.0
_SURVEY_LIFE_SECONDS = 5.0


@dataclass(frozen=True)
class Capacity:
    """What kind of VM a node can run, and how much memory it has free."""

    platform: Platform
    free_bytes: int


class NodeAgent:
    """A Ray actor that runs jobs for the driver on one node.

    Jobs in the background run one after another. Those that the driver waits for have threads of
    their own, so that an upload which waits for the store holds none of them up. If the agent is
    killed, Ray starts it again and repeats its jobs, so each must be safe to repeat.
    """

    def __init__(self, driver: DriverEnvironment) -> None:
        driver.apply()

    def run(self, job: Callable[[], object]) -> Outcome:
        try:
            return Outcome(job())
        except AgentEnvError as error:
            return Outcome(error=error)


class Cluster:
    """The nodes that one pool may use. Without a store that all share, that is the driver's alone.

    Nodes are named by Ray's ids.
    """

    def __init__(self, settings: Settings) -> None:
        self.drivers_node: str = ray.get_runtime_context().get_node_id()
        self._settings = settings.node
        self._environment = DriverEnvironment.capture(settings.episode)
        self._agents: dict[str, Any] = {}
        self._agents_lock = threading.Lock()
        self._platform: Platform | None = None
        self._uploads: dict[str, Any] = {}
        self._has_spread = False
        self._surveyed: set[str] = set()
        self._capacities: dict[str, Capacity] = {}
        self._survey_expires = 0.0

    def is_connected(self) -> bool:
        # Without a connection, any other call to Ray would quietly start a new one.
        return ray.is_initialized() and ray.get_runtime_context().get_node_id() == self.drivers_node

    def environment_for(self, node: str) -> DriverEnvironment:
        is_here = node == self.drivers_node
        return self._environment if is_here else self._environment.for_another_node()

    def has_unused_nodes(self) -> bool:
        """Tell whether there are nodes that the lack of a shared store rules out."""
        alive = sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
        return not self._settings.has_shared_store and bool(alive > 1)

    def cpus(self) -> float:
        return max(1.0, sum(self._candidates().values()))

    def place(
        self, sizes_mib: list[int], promised_mib: Mapping[str, int] | None = None
    ) -> list[str]:
        """Pick a node for each new VM or actor of this much memory: the one with the most free.

        `promised_mib` is what the caller's earlier VMs may take on each node. They use little of
        it at first, so free memory alone would not tell a busy node from an empty one.
        """
        if list(self._candidates()) == [self.drivers_node] and not self._has_spread:
            return [self.drivers_node] * len(sizes_mib)
        self._has_spread = True
        capacities, promised, chosen = self._recent_capacities(), Counter(promised_mib), []
        for size in sizes_mib:
            node = max(
                capacities, key=lambda each: capacities[each].free_bytes - (promised[each] << 20)
            )
            left = capacities[node].free_bytes - (size << 20)
            capacities[node] = replace(capacities[node], free_bytes=left)
            chosen.append(node)
        return chosen

    def take_over(self, snapshot: Snapshot, node: str) -> Snapshot:
        """Make a snapshot that an actor took last as long as the driver, and return its handle.

        One on another node is uploaded in the background, and whoever needs it waits for that.
        """
        stored = source_of(snapshot).stored
        if node == self.drivers_node:
            stored.adopt()
            return snapshot
        job = partial(_move_to_the_store, stored, Repository(self._settings).own_lease())
        for name in self._uploads.keys() - pending_uploads.keys():
            # It has been waited for already, and a long run must not keep them all.
            self._uploads.pop(name, None)
        upload = self._uploads[stored.id] = self._queue(node, job)
        pending_uploads[stored.id] = partial(_result_of, upload)
        return moved_to(snapshot, self._settings)

    def share(self, snapshot: StoredSnapshot, node: str) -> None:
        """Wait until a snapshot that lies on `node` can be restored on all."""
        if self._has_spread or len(self._candidates()) > 1:
            self._run_on(node, partial(snapshot.share, Repository(snapshot.node).own_lease()))

    def delete(self, snapshot: StoredSnapshot, node: str, *, was_shared: bool) -> None:
        try:
            self._run_on(node, snapshot.delete if was_shared else snapshot.delete_local_copy)
        except HostError as error:
            logger.warning("The snapshot of a fork stays until this process ends: %s", error)

    def finish_uploads(self) -> None:
        """Wait for the snapshots that the driver has taken over, which must outlive the actors."""
        for name in list(self._uploads):
            with waiting.reported(f"the snapshot {name} to be uploaded"):
                ray.wait([self._uploads.pop(name)])
            if wait := pending_uploads.pop(name, None):
                try:
                    wait()
                except HostError as error:
                    logger.warning("The snapshot %s was lost: %s", name, error)

    def close(self) -> None:
        while self._agents:
            ray.kill(self._agents.popitem()[1])

    def _candidates(self) -> dict[str, float]:
        """Return the nodes that may get actors, with their CPUs."""
        may_spread = self._settings.has_shared_store
        return {
            node["NodeID"]: node["Resources"].get("CPU", 0)
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and (may_spread or node["NodeID"] == self.drivers_node)
        }

    def _recent_capacities(self) -> dict[str, Capacity]:
        """Return the last survey, less what was placed since. VMs take a while to show in one."""
        alive = set(self._candidates())
        if alive != self._surveyed or time.monotonic() > self._survey_expires:
            self._capacities, self._surveyed = self._survey(), alive
            self._survey_expires = time.monotonic() + _SURVEY_LIFE_SECONDS
        return self._capacities

    def _survey(self) -> dict[str, Capacity]:
        """Return the capacities of the nodes that can restore this pool's snapshots."""
        job = partial(_capacity_here, self._settings)
        asked = {node: self._submit(node, job) for node in self._candidates()}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_SURVEY_SECONDS)
        by_platform: dict[Platform, dict[str, Capacity]] = defaultdict(dict)
        problems = set()
        for node, answer in asked.items():
            try:
                capacity = _result_of(answer, timeout=0)
                by_platform[capacity.platform][node] = capacity
            except AgentEnvError as error:
                problems.add(str(error))
                if isinstance(error, HostError):
                    self._agents.pop(node)
        if self._platform is None:
            if not by_platform:
                raise SetupError(f"no node of the cluster can run a VM: {'; '.join(problems)}")
            self._platform = self._best_platform(by_platform)
        if not by_platform[self._platform]:
            raise HostError("no node is left that can restore this process's snapshots")
        return by_platform[self._platform]

    def _best_platform(self, by_platform: dict[Platform, dict[str, Capacity]]) -> Platform:
        """Prefer hardware virtualization to emulation, and then the most free memory."""

        def rank(platform: Platform) -> tuple[bool, int]:
            free_bytes = sum(each.free_bytes for each in by_platform[platform].values())
            return ("backend", "firecracker") in platform, free_bytes

        best = max(by_platform, key=rank)
        if self._settings.backend == "auto" and ("backend", "qemu") in best:
            logger.warning("No node has KVM, so VMs are emulated: that is no hardware boundary.")
        return best

    def _run_on(self, node: str, job: Callable[[], object]) -> None:
        if node == self.drivers_node:
            job()
        else:
            _result_of(self._submit(node, job))

    def _submit(self, node: str, job: Callable[[], object]) -> Any:
        return self._agent_on(node).run.options(concurrency_group=_AT_ONCE).remote(job)

    def _queue(self, node: str, job: Callable[[], object]) -> Any:
        return self._agent_on(node).run.remote(job)

    def _agent_on(self, node: str) -> Any:
        with self._agents_lock:
            if node not in self._agents:
                self._agents[node] = start_actor(_NODE_AGENT, node, self.environment_for(node))
            return self._agents[node]


def start_actor(kind: Any, node: str, *arguments: object, **options: object) -> Any:
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    # With any share of a CPU, actors would wait for ever beside a trainer that holds them all.
    return kind.options(num_cpus=0, scheduling_strategy=pinned, **options).remote(*arguments)


def _capacity_here(drivers: NodeSettings) -> Capacity:
    """Describe this node. Its own variables, such as its cache's path, beat the driver's values."""
    node = Settings.load(backend=drivers.backend).node.with_defaults(**dict(drivers))
    platform = frozenset(vmm.open_backend(node).platform().items())
    return Capacity(platform, memory.available_bytes())


def _move_to_the_store(snapshot: StoredSnapshot, lease: str) -> None:
    try:
        snapshot.share(lease)
    finally:
        snapshot.delete_local_copy()


def _result_of(reference: Any, timeout: float | None = None) -> Any:
    # Without a connection, `ray.get` would quietly start a new Ray.
    if not ray.is_initialized():
        raise HostError("Ray was shut down before a node had answered")
    try:
        with waiting.reported("another node to upload or delete a snapshot"):
            outcome: Any = ray.get(reference, timeout=timeout)
    except RayError as error:
        raise HostError(f"a node of the cluster was lost: {error}") from error
    return outcome.get()


_NODE_AGENT = ray.remote(  # type: ignore[call-overload]
    concurrency_groups={_AT_ONCE: 16}, max_restarts=-1, max_task_retries=3
)(NodeAgent)
