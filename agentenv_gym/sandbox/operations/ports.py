"""Reaching a guest's TCP port from the host's loopback, through the agent's own connection."""

import asyncio
import logging
from contextlib import suppress

from agentenv_gym.errors import AgentEnvError, host_errors
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.vm.client import streams
from agentenv_gym.sandbox.vm.client.streams import Stream

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_READ_BYTES = 256 << 10
# Each costs the agent memory. Further connections wait until one of these ends.
_MAX_CONNECTIONS = 256


class Forwarder:
    """A server on the host that relays each connection to one port of a guest.

    Attributes:
        address: The host and port that it listens on.
    """

    def __init__(self, vm: AnyVm, port: int) -> None:
        """Make one that does not listen yet. Use `forward`."""
        self._vm, self._port = vm, port
        self._relays: set[asyncio.Task[None]] = set()
        self._room = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._server: asyncio.Server
        self.address: tuple[str, int]

    async def listen(self) -> None:
        with host_errors("listen on the loopback"):
            self._server = await asyncio.start_server(self._accept, _LOOPBACK, 0)
        self.address = self._server.sockets[0].getsockname()

    def stop(self) -> None:
        self._server.close()
        for relay in self._relays:
            relay.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = event_loop.in_background(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        relay.add_done_callback(lambda _: writer.transport.abort())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Carry one connection until both sides have closed it, or one has failed."""
        try:
            async with self._room, self._vm.awake() as machine:
                stream = Stream(machine, streams.new_handle())
                await stream.connect(self._port)
                try:
                    async with asyncio.TaskGroup() as directions:
                        directions.create_task(_to_guest(reader, stream))
                        directions.create_task(_from_guest(stream, writer))
                finally:
                    stream.abandon()
        except* (AgentEnvError, OSError) as errors:
            logger.debug("A connection to port %d ended: %s", self._port, errors.exceptions[0])


async def forward(vm: AnyVm, port: int) -> Forwarder:
    forwarder = Forwarder(vm, arguments.within(port, "port", 1, 0xFFFF))
    async with vm.awake() as machine:
        streams.require_streams(machine, "forward")
    await forwarder.listen()
    return forwarder


async def _to_guest(reader: asyncio.StreamReader, stream: Stream) -> None:
    # A server may answer and close without reading all, and its answer must still get through.
    with suppress(BrokenPipeError):
        while data := await reader.read(_READ_BYTES):
            await stream.write(data)
        await stream.close_input()


async def _from_guest(stream: Stream, writer: asyncio.StreamWriter) -> None:
    # With no buffer of ours, `drain` returns only once the kernel has all of the data.
    writer.transport.set_write_buffer_limits(0)
    data, offset = await stream.read(0)
    while data:
        writer.write(data)
        await writer.drain()
        data, offset = await stream.read(offset)
    writer.write_eof()
