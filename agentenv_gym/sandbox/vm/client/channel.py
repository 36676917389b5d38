"""The host's end of the connection to the guest agent. Nothing that it receives is trusted."""

import asyncio
import itertools
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from agentenv_gym.errors import HostError
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.framing import Decoder, ProtocolError, encode
from agentenv_gym.host import event_loop, threads
from agentenv_gym.settings import MAX_OUTAGE_SECONDS

__all__ = ["MAX_CREDIT_SECONDS", "PROTOCOL_VERSION", "SILENCE_SECONDS", "Channel", "ProtocolError"]

PROTOCOL_VERSION = wire.VERSION

SILENCE_SECONDS = 60.0
"""How long the agent may take, beyond a script's own time limit, before it counts as dead."""

MAX_CREDIT_SECONDS = float(MAX_OUTAGE_SECONDS)
"""How much of the time that it has waited for its files one call is given back."""

_WATCH_SECONDS = 1.0
_CREDIT_SECONDS = 5.0
_PING_SECONDS = 20.0
_CLOCK_TOLERANCE_SECONDS = 0.25

Reply = asyncio.Future[wire.Message]


@dataclass
class _Owed:
    """A reply that the agent owes. It is read even if nobody waits for it any more."""

    reply: Reply
    deadline: float
    is_handshake: bool
    sent_at: float
    credit: float = 0.0
    """The seconds by which waits for the VM's files have moved the deadline."""


class Channel:
    """Carries calls to one agent and brings back their replies, across the VM's pauses.

    It belongs to the thread of `host.event_loop`. It starts out held, with no connection. When it
    fails, every call gets the same `TimeoutError`, `ConnectionError` or `ProtocolError`.

    Attributes:
        shell_seconds: For how long an earlier script may still keep the persistent shell busy.
    """

    def __init__(
        self,
        version: int,
        queued_seconds: Callable[[], float] = float,
        find_host_fault: Callable[[], object] = bool,
        waited_for_files: Callable[[float], float] = lambda seconds: 0.0,
    ) -> None:
        """Make a channel to an agent that has just been started or restored.

        Args:
            version: The version of the protocol that the agent speaks.
            queued_seconds: Returns how long the guest has waited for a CPU. Deadlines move by that.
            find_host_fault: Returns something true once the host has failed the guest.
            waited_for_files: Returns for how many of the last seconds the guest has waited for its
                files. Deadlines move by that too. It may block.
        """
        self.version, self.shell_seconds = version, 0.0
        self._queued_seconds, self._find_host_fault = queued_seconds, find_host_fault
        self._waited_for_files, self._credited_until = waited_for_files, 0.0
        self._connection: _Connection | None = None
        self._ids = itertools.count(1)
        self._owed: dict[int, _Owed] = {}
        self._owes_nothing = asyncio.Event()
        self._turn, self._handshake = asyncio.Lock(), asyncio.Lock()
        self._held_since: float | None = time.monotonic()
        self._held_back: list[bytes] = []
        self._is_new = True
        self._failure: Exception | None = None
        self._is_watching = False
        self._heard_at = 0.0

    @property
    def can_overlap(self) -> bool:
        """Whether the agent takes a request while it still works on another."""
        return self.version >= wire.Hold.ADDED_IN

    def new_call(self) -> int:
        return next(self._ids)

    def send(self, call_id: int, message: wire.Message, seconds: float) -> Reply:
        """Send a message whose work may take `seconds`. While the VM is paused, it is kept back."""
        return self._send(call_id, message, seconds + SILENCE_SECONDS, is_handshake=False)

    def notify(self, message: wire.Message) -> None:
        """Send a request whose reply does not matter, if the agent knows it and is alive."""
        if self.version >= message.ADDED_IN and not self._failure:
            self.send(self.new_call(), message, 0).cancel()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until the shell is free, or for an agent that cannot overlap, the agent itself."""
        async with self._turn:
            while self._owed and not self.can_overlap:
                await self._owes_nothing.wait()
            yield

    async def hold(self) -> None:
        """Empty the connection in both directions, so that the VM can be paused and saved."""
        await asyncio.shield(event_loop.in_background(self._hold()))

    async def is_held(self) -> bool:
        """Tell whether `resume` is needed, once a handshake that Ctrl-C has left is over."""
        async with self._handshake:
            return self._held_since is not None

    async def resume(self, connection: socket.socket, seconds: float) -> None:
        """Take over a new socket, set the guest's clock, and send what was kept back.

        After a `ConnectionError` it may be tried again with another socket.
        """
        await asyncio.shield(event_loop.in_background(self._resume(connection, seconds)))

    def close(self) -> None:
        self._fail(ConnectionAbortedError("the VM has ended"))

    async def _hold(self) -> None:
        async with self._handshake:
            if self._held_since is not None:
                return
            if not self.can_overlap:
                async with self.turn():
                    self._held_since = time.monotonic()
                return
            self._held_since = time.monotonic()
            if self._owed:
                await self._send(self.new_call(), wire.Hold(), SILENCE_SECONDS, is_handshake=True)

    async def _resume(self, connection: socket.socket, seconds: float) -> None:
        async with self._handshake:
            self._disconnect()
            self._connection = _Connection(self._receive, self._lose)
            await self._connection.open(connection)
            if self._failure:
                self._disconnect()
            # The clock ends up late by the time that the request took, so a slow one is repeated.
            for _ in range(3):
                sent = time.monotonic()
                wake = wire.Wake(time.time_ns(), os.urandom(32 * self._is_new))
                await self._send(self.new_call(), wake, seconds, is_handshake=True)
                if time.monotonic() - sent < _CLOCK_TOLERANCE_SECONDS:
                    break
            assert self._held_since is not None
            self._put_off(time.monotonic() - self._held_since)
            self._is_new, self._held_since = False, None
            while self._held_back:
                self._write(self._held_back.pop(0))

    def _send(
        self, call_id: int, message: wire.Message, seconds: float, *, is_handshake: bool
    ) -> Reply:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        loop, frame = asyncio.get_running_loop(), encode(call_id, message, self.version)
        reply: Reply = loop.create_future()
        now = time.monotonic()
        self._owed[call_id] = _Owed(reply, now + seconds, is_handshake, now)
        self._owes_nothing.clear()
        if self._held_since is None or is_handshake:
            self._write(frame)
        else:
            self._held_back.append(frame)
        if not self._is_watching:
            self._is_watching, self._heard_at = True, now
            event_loop.in_background(self._watch())
        return reply

    def _write(self, frame: bytes) -> None:
        if self._connection:
            self._connection.write(frame)
        else:
            self._lose(ConnectionResetError("the connection was closed"))

    def _receive(self, call_id: int, message: wire.Message) -> None:
        if call_id not in self._owed:
            raise ProtocolError("a reply to a request that was not made")
        self._heard_at = time.monotonic()
        # A guest that could not read its files answers all the same, and its answer is wrong.
        if self._find_host_fault():
            self._fail(ConnectionAbortedError())
        elif not (reply := self._take(call_id)).done():
            reply.set_result(message)

    def _take(self, call_id: int) -> Reply:
        reply = self._owed.pop(call_id).reply
        if not self._owed:
            self._owes_nothing.set()
        return reply

    async def _watch(self) -> None:
        """Check the deadlines, for as long as any reply is owed."""
        queued = math.inf
        while self._owed:
            await asyncio.sleep(_WATCH_SECONDS)
            with threads.logging_failures("deadlines"):
                if self._owed:
                    before, queued = queued, self._queued_seconds()
                    self._put_off(max(queued - before, 0))
                    await self._check_deadlines()
        self._is_watching = False

    async def _check_deadlines(self) -> None:
        now = time.monotonic()
        since = max(self._credited_until, min(owed.sent_at for owed in self._owed.values()))
        if now - since > _CREDIT_SECONDS or self._next_deadline() < now:
            await self._credit_waits(since, now)
        soonest, is_open = self._next_deadline(), self._held_since is None
        if self._find_host_fault():
            self._fail(ConnectionAbortedError())
        elif soonest < now:
            self._fail(TimeoutError())
        elif is_open and soonest == math.inf and now - self._heard_at > _PING_SECONDS:
            # Calls without a time limit would never notice a guest that hangs.
            self.notify(wire.Ping())

    def _next_deadline(self) -> float:
        is_open = self._held_since is None
        due = (x.deadline for x in self._owed.values() if is_open or x.is_handshake)
        return min(due, default=math.inf)

    async def _credit_waits(self, since: float, now: float) -> None:
        """Move the deadlines by the time that the guest has waited for its files."""
        try:
            waited = await event_loop.in_thread(partial(self._waited_for_files, now - since))
        except HostError:
            # The caller finds this fault of the host's next.
            return
        self._credited_until = now
        for owed in self._owed.values():
            seconds = max(0.0, min(waited, now - owed.sent_at, MAX_CREDIT_SECONDS - owed.credit))
            owed.deadline += seconds
            owed.credit += seconds

    def _put_off(self, seconds: float) -> None:
        for owed in self._owed.values():
            owed.deadline += seconds

    def _lose(self, error: Exception) -> None:
        """Handle the end of the connection. While it is held, the VMM may drop it at any time."""
        self._disconnect()
        if self._held_since is None or isinstance(error, ProtocolError):
            self._fail(error)
        else:
            self._raise_in([x for x, owed in self._owed.items() if owed.is_handshake], error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._disconnect()
        self._held_back.clear()
        self._raise_in(list(self._owed), self._failure)

    def _raise_in(self, call_ids: list[int], error: Exception) -> None:
        for reply in map(self._take, call_ids):
            if not reply.done():
                reply.set_exception(type(error)(*error.args))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class _Connection(asyncio.Protocol):
    """One socket to the agent. Once it has been closed, it reports nothing more."""

    def __init__(
        self, receive: Callable[[int, wire.Message], None], lose: Callable[[Exception], None]
    ) -> None:
        self._receive, self._lose = receive, lose
        self._decoder = Decoder()
        self._transport: asyncio.Transport | None = None
        self._is_closed = False

    async def open(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.connect_accepted_socket(lambda: self, connection)
        if self._is_closed:
            self.close()

    def write(self, frame: bytes) -> None:
        assert self._transport
        self._transport.write(frame)

    def close(self) -> None:
        self._is_closed = True
        if self._transport:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._decoder.feed(data)
        try:
            while not self._is_closed and (frame := self._decoder.take()):
                self._receive(*frame)
        except ProtocolError as error:
            self._lose(ProtocolError(str(error)))

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_closed:
            self._lose(ConnectionResetError("the connection was closed"))
