"""A vector env's slots for asyncio: each is stepped by a coroutine of its own."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from agentenv_gym.host.event_loop import awaited, in_thread
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.snapshot import source_of
from agentenv_gym.vector.slot import Slot, Transition
from agentenv_gym.vector.vector_env import AgentVectorEnv, dispatcher_of

T = TypeVar("T")


class AsyncSlots:
    """Awaitable calls on single slots. All must come from one event loop, one at a time a slot."""

    def __init__(self, envs: AgentVectorEnv) -> None:
        self._envs, self._dispatcher = envs, dispatcher_of(envs)

    async def reset(self, slot: int, options: dict[str, Any]) -> Transition:
        self._envs.send_reset([slot], options)
        return await self._dispatcher.result(slot)

    async def step(self, slot: int, action: str) -> Transition:
        self._envs.send([action], [slot])
        return await self._dispatcher.result(slot)

    async def snapshot(self, slot: int) -> Snapshot:
        """Save a slot's episode, and return once every node can restore it."""

        def save() -> Snapshot:
            (saved,), cluster = self._envs.snapshot([slot]), self._dispatcher.pool.cluster
            cluster.share(source_of(saved).stored, cluster.drivers_node)
            return saved

        return await off_the_loop(save)

    async def call(self, slot: int, function: Callable[[Slot], T]) -> T:
        """Call a function in the slot's actor."""
        pool = self._dispatcher.pool
        (sent,) = pool.submit({slot: function}, batched=False)
        await sent.answered()
        result: T = pool.outcomes_of(sent)[slot].get()
        return result

    async def settle(self) -> None:
        """Wait for the steps that cancelled coroutines have left, and drop their results."""
        for slot in [] if self._envs.closed else self._dispatcher.busy_slots():
            # The error of a step that nobody wants any more would hide the reason for that.
            with suppress(Exception):
                await self._dispatcher.result(slot)


async def off_the_loop(function: Callable[[], T]) -> T:
    """Call a function that blocks, in a thread that does not hold up the process's exit."""
    return await awaited(in_thread(function, pool=None))
