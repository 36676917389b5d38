"""The Ray actor that keeps objects with VMs, for `placement="cluster"`."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import cloudpickle

from agentenv_gym.cluster import prometheus
from agentenv_gym.cluster.driver_environment import DriverEnvironment, with_own_paths
from agentenv_gym.cluster.outcome import Outcome
from agentenv_gym.errors import InvalidState
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox.idling import node_table
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache


class Keeper:
    """A Ray actor that holds objects under the driver's keys, and calls functions on them.

    Unlike a pool's `Worker`, it lets the calls on one object overlap, and holds no thread for one
    that waits for a guest. Functions and outcomes cross as bytes.
    """

    def __init__(self, driver: DriverEnvironment, settings: Settings) -> None:
        driver.apply()
        self._objects: dict[str, Any] = {}
        cache = Cache.of(with_own_paths(settings))
        node_table.add_actor(cache)
        prometheus.export(cache)

    async def call(self, key: str, function: bytes) -> bytes:
        """Call a function that blocks, in a thread of its own."""
        return await _outcome_of(_in_thread(partial(self._apply, key, function)))

    async def call_on_the_loop(self, key: str, function: bytes) -> bytes:
        """Call a coroutine function on `host.event_loop`. Cancelling this call cancels it."""

        async def apply() -> object:
            return await self._apply(key, function)

        return await _outcome_of(event_loop.awaited(apply()))

    async def create(self, keys: Sequence[str], parent: str | None, function: bytes) -> bytes:
        """Keep the objects that a function returns. It is given the parent, if there is one."""

        def keep() -> None:
            made = self._apply(parent, function) if parent else cloudpickle.loads(function)()
            self._objects.update(zip(keys, made, strict=True))

        return await _outcome_of(_in_thread(keep))

    async def forget(self, key: str) -> None:
        """Drop an object. A VM ends when nothing refers to it, which takes a moment."""

        def drop() -> None:
            self._objects.pop(key, None)

        await _in_thread(drop)

    def _apply(self, key: str, function: bytes) -> Any:
        if key not in self._objects:
            raise InvalidState("the sandbox is closed")
        return cloudpickle.loads(function)(self._objects[key])


def _in_thread(function: Callable[[], object]) -> Awaitable[object]:
    return event_loop.awaited(event_loop.in_thread(function, pool=None))


async def _outcome_of(call: Awaitable[object]) -> bytes:
    try:
        outcome = Outcome(await call)
    except Exception as error:
        outcome = Outcome(error=error)
    return outcome.pickled("the Ray actor")
