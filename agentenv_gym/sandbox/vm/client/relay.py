"""Talking to a guest from another process, through the process that owns its VM.

The caller has a `RelayedMachine`, on which all of the client's coroutines work as on a machine of
its own. So files are read and ports are opened on the caller's host. The owner has a `Relay`, which
checks the guest's replies and assigns blame as it always does.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox.vm.client.calls import AgentHost
from agentenv_gym.sandbox.vm.client.channel import Channel, Reply

Request = Callable[["Relay"], Awaitable[Any]]
"""What the caller asks of the owner's `Relay`. It must pickle."""

Carrier = Callable[[Request], Coroutine[Any, Any, Any]]
"""Takes a request to the owner and brings back its result. Requests may overtake one another."""

# The owner numbers its own calls to the guest from 1.
_call_ids = itertools.count(1 << 48)


class Relay:
    """The owner's end. It keeps the VM awake from `open` to `close`.

    Messages carry their position, because a cancellation must not reach the guest before its call.
    """

    def __init__(self, awake: Callable[[], AbstractAsyncContextManager[AgentHost]]) -> None:
        self.is_closed = False
        self._awake = awake
        self._held = AsyncExitStack()
        self._position = 0
        self._moved = asyncio.Condition()
        self._machine: AgentHost

    async def open(self) -> int:
        """Wake the VM, and return the version of its agent's protocol."""
        async with self._at(0):
            self._machine = await self._held.enter_async_context(self._awake())
            if not self._machine.channel.can_overlap:
                await self._held.enter_async_context(self._machine.channel.turn())
            return self._machine.channel.version

    async def send(
        self, position: int, call_id: int, message: wire.Message, seconds: float
    ) -> wire.Message:
        async with self._at(position):
            reply = self._machine.channel.send(call_id, message, seconds)
        return await reply

    async def notify(self, position: int, message: wire.Message) -> None:
        async with self._at(position):
            self._machine.channel.notify(message)

    async def close(self, position: int) -> None:
        async with self._at(position):
            self.is_closed = True
            await self._held.aclose()

    # Two hosts have different monotonic clocks, so a moment crosses as its age.

    async def fail(self, cause: Exception, age: float) -> NoReturn:
        await self._machine.fail(cause, time.monotonic() - age)

    async def waited(self, age: float) -> float:
        return await self._machine.waited_since(time.monotonic() - age)

    async def check_host(self, age: float, timed_out: bool) -> None:
        await self._machine.check_host_after_script(time.monotonic() - age, timed_out=timed_out)

    @asynccontextmanager
    async def _at(self, position: int) -> AsyncIterator[None]:
        async with self._moved:
            await self._moved.wait_for(lambda: self._position == position)
            try:
                yield
            finally:
                self._position += 1
                self._moved.notify_all()


class RelayedMachine:
    """The caller's end: an `AgentHost` whose machine is in another process."""

    def __init__(self, carry: Carrier, channel: Channel) -> None:
        self._carry, self.channel = carry, channel

    async def fail(self, cause: Exception, since: float) -> NoReturn:
        await self._carry(partial(Relay.fail, cause=cause, age=_age(since)))
        raise AssertionError("a machine that has failed raises")

    async def waited_since(self, since: float) -> float:
        return float(await self._carry(partial(Relay.waited, age=_age(since))))

    async def check_host_after_script(self, since: float, *, timed_out: bool) -> None:
        await self._carry(partial(Relay.check_host, age=_age(since), timed_out=timed_out))


@asynccontextmanager
async def relayed(carry: Carrier) -> AsyncIterator[RelayedMachine]:
    """Yield the machine behind a new `Relay`, which is closed when the block ends."""
    channel = _RelayedChannel(carry)
    try:
        channel.version = await channel.in_order(Relay.open)
        yield RelayedMachine(carry, channel)
    finally:
        # If the owner is gone, so is the VM. The block's own result or error stands.
        with suppress(HostError, InvalidState):
            await channel.in_order(partial(Relay.close, position=next(channel.positions)))


class _RelayedChannel(Channel):
    """A channel without a connection of its own. The owner's channel keeps the deadlines."""

    def __init__(self, carry: Carrier) -> None:
        super().__init__(version=0)
        self.positions = itertools.count(1)
        self._carry = carry

    def new_call(self) -> int:
        return next(_call_ids)

    def send(self, call_id: int, message: wire.Message, seconds: float) -> Reply:
        position = next(self.positions)
        return self.in_order(lambda relay: relay.send(position, call_id, message, seconds))

    def notify(self, message: wire.Message) -> None:
        request = partial(Relay.notify, position=next(self.positions), message=message)
        event_loop.in_background(self._carry(request))

    def in_order(self, request: Request) -> asyncio.Future[Any]:
        """Carry a request even if its caller is cancelled, since all later ones wait for it."""
        return asyncio.shield(event_loop.in_background(self._carry(request)))


def _age(moment: float) -> float:
    return time.monotonic() - moment
