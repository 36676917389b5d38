"""`placement="cluster"`: making an object on a node that can run its VM, and calling it there."""

import asyncio
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import RayError

from agentenv_gym.cluster import ray_runtime
from agentenv_gym.cluster.driver_environment import with_own_paths
from agentenv_gym.cluster.keeper import Keeper
from agentenv_gym.cluster.nodes import Cluster, start_actor
from agentenv_gym.cluster.outcome import LONG_CALL_SECONDS, Outcome, for_an_actor
from agentenv_gym.cluster.pool import ActorLost
from agentenv_gym.errors import InvalidArgument
from agentenv_gym.host import event_loop, waiting
from agentenv_gym.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_VMS_PER_ACTOR = 32
# A call that waits for a guest costs the actor no thread, so Ray's limit of 1,000 would only stall.
_CALLS_PER_ACTOR = 1 << 20
_KEEPER = ray.remote(Keeper)


@dataclass(eq=False)
class _Actor:
    """The driver's handle on one `Keeper`, with the keys of the objects that it has."""

    cluster: Cluster
    node: str
    handle: Any
    keys: set[str] = field(default_factory=set)
    is_lost: bool = False

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Yield Ray's handle, and turn Ray's errors into ours."""
        if not self.cluster.is_connected():
            raise ActorLost("Ray was shut down, and with it the VMs that were on its nodes")
        try:
            with waiting.reported(f"an actor on the node {self.node}", after=LONG_CALL_SECONDS):
                yield self.handle
        except RayError as error:
            self.is_lost = True
            # An actor that was only out of reach has missed a call, and must not carry on.
            if self.cluster.is_connected():
                ray.kill(self.handle)
            raise ActorLost(f"the Ray actor was lost ({type(error).__name__}): {error}") from None

    def create(self, made: Sequence["Remote[Any]"], parent: str | None, function: object) -> None:
        """Have the objects that a function returns kept under the keys of these handles."""
        keys, pickled = [each.key for each in made], for_an_actor(function, "an argument")
        with self.reaching() as keeper:
            answer = ray.get(keeper.create.remote(keys, parent, pickled))
        _result_in(answer)

    def forget(self, key: str) -> None:
        self.keys.discard(key)
        if not self.is_lost and self.cluster.is_connected():
            self.handle.forget.remote(key)


class Remote(Generic[T]):
    """An object in a Ray actor. The actor drops it when nothing refers to this handle.

    A call raises what its function raises, or a `HostError` if the actor or its node is lost.
    """

    def __init__(self, actor: _Actor) -> None:
        self.cluster, self.node = actor.cluster, actor.node
        self._actor, self.key = actor, secrets.token_hex(8)
        actor.keys.add(self.key)
        # The collector may run while this thread holds one of Ray's locks, so another calls Ray.
        self.release = weakref.finalize(self, _forget_soon, actor, self.key, os.getpid())
        self.release.atexit = False

    def call(self, function: Callable[[T], R]) -> R:
        """Call a function on the object, and block until it returns."""
        with self._actor.reaching() as keeper:
            answer = ray.get(keeper.call.remote(self.key, for_an_actor(function, "an argument")))
        return _result_in(answer)  # type: ignore[no-any-return]

    async def call_on_the_loop(self, function: Callable[[T], Awaitable[R]]) -> R:
        """Await a coroutine function of the object. Cancelling this cancels it there too."""
        with self._actor.reaching() as keeper:
            sent = keeper.call_on_the_loop.remote(self.key, for_an_actor(function, "an argument"))
            try:
                answer = await asyncio.shield(event_loop.in_background(_answer_to(sent)))
            except asyncio.CancelledError:
                ray.cancel(sent)
                raise
        return _result_in(answer)  # type: ignore[no-any-return]

    def derive(self, function: Callable[[T], Sequence[R]], count: int) -> list["Remote[R]"]:
        """Keep the `count` objects that a function of this one returns, in the same actor."""
        made = [Remote[R](self._actor) for _ in range(count)]
        self._actor.create(made, self.key, function)
        return made


class Placement:
    """The actors that one process has on a cluster. They last as long as it or its Ray does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._actors: list[_Actor] = []
        if not ray_runtime.has_cluster():
            logger.warning('placement="cluster" found no Ray to join, so VMs run on this host.')
        with ExitStack() as resources:
            resources.enter_context(ray_runtime.running())
            self.cluster = Cluster(settings)
            if self.cluster.has_unused_nodes():
                raise InvalidArgument(
                    f'placement="cluster" needs a store that all nodes share, and {settings.store} '
                    "is a folder: set store to s3://bucket/prefix"
                )
            self.close = weakref.finalize(self, _release, resources.pop_all(), os.getpid())

    def create(
        self, make: Callable[[Settings], T], settings: Settings, memory_mib: int
    ) -> Remote[T]:
        """Call `make` on the node with the most room. If that node is lost, try one more."""
        try:
            return self._create(make, settings, memory_mib)
        except ActorLost:
            return self._create(make, settings, memory_mib)

    def _create(
        self, make: Callable[[Settings], T], settings: Settings, memory_mib: int
    ) -> Remote[T]:
        with self._lock:
            actor = self._actor_with_room(memory_mib)
            made = Remote[T](actor)
        actor.create([made], None, partial(_make_one, make, settings))
        return made

    def _actor_with_room(self, memory_mib: int) -> _Actor:
        (node,) = self.cluster.place([memory_mib])
        self._actors = [actor for actor in self._actors if not actor.is_lost]
        limit = self._settings.vms_per_actor or _VMS_PER_ACTOR
        for actor in self._actors:
            if actor.node == node and len(actor.keys) < limit:
                return actor
        arguments = self.cluster.environment_for(node), self._settings
        handle = start_actor(_KEEPER, node, *arguments, max_concurrency=_CALLS_PER_ACTOR)
        self._actors.append(_Actor(self.cluster, node, handle))
        return self._actors[-1]


_lock = threading.Lock()
_placements: dict[tuple[int, str, tuple[str, ...]], Placement] = {}


def placement_for(settings: Settings) -> Placement:
    """Return this process's actors for a store and a back end. Ray is joined the first time."""
    node = settings.node.model_dump_json(exclude={"image_map"})
    key = os.getpid(), node, settings.host_variables
    with _lock:
        if key in _placements and not _placements[key].cluster.is_connected():
            _placements.pop(key).close()
        if key not in _placements:
            _placements[key] = Placement(settings)
        return _placements[key]


def _make_one(make: Callable[[Settings], T], drivers: Settings) -> list[T]:
    return [make(with_own_paths(drivers))]


async def _answer_to(sent: Any) -> Any:
    return await sent


def _result_in(answer: Any) -> Any:
    return Outcome.unpickled(answer, "the Ray actor").get()


def _forget_soon(actor: _Actor, key: str, owner: int) -> None:
    if os.getpid() == owner:
        event_loop.call_soon(partial(actor.forget, key))


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        resources.close()
