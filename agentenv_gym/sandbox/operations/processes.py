"""Processes that are read, written and signalled while they run."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from agentenv_gym.errors import GuestError, HostError, InvalidArgument, InvalidState
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.vm.client import streams
from agentenv_gym.sandbox.vm.client.commands import Command
from agentenv_gym.sandbox.vm.client.streams import Piece, Stream

_ROWS, _COLUMNS, _MAX_CELLS = 24, 80, 0xFFFF


class GuestProcess:
    """One process that was started in a VM. `Process` and `AsyncProcess` are its public faces."""

    def __init__(self, vm: AnyVm, handle: int, offset: int = 0) -> None:
        self.handle = handle
        self._vm: AnyVm | None = vm
        self._offset = offset
        self._is_being_read = False
        self._writing = asyncio.Lock()

    async def read(self, timeout: float | None) -> Piece:
        """Return the next piece of output. It is read again unless it is passed to `accept`."""
        seconds = arguments.waiting_time(timeout)
        if self._is_being_read:
            raise InvalidState("another call is already reading this process")
        self._is_being_read = True
        try:
            async with self._stream() as stream:
                return await stream.read(self._offset, seconds)
        finally:
            self._is_being_read = False

    def accept(self, piece: Piece) -> bytes:
        """Note that a piece has reached the user. So a read that is cancelled loses nothing."""
        self._offset = piece.offset
        return piece.data

    async def write(self, given: bytes | str) -> None:
        data = arguments.contents(given)
        async with self._writing, self._stream() as stream:
            await stream.write(data)

    async def close_input(self) -> None:
        async with self._writing, self._stream() as stream:
            await stream.close_input()

    async def resize(self, rows: int, columns: int) -> None:
        rows = arguments.within(rows, "rows", 1, _MAX_CELLS)
        columns = arguments.within(columns, "columns", 1, _MAX_CELLS)
        async with self._stream() as stream:
            await stream.resize(rows, columns)

    async def signal(self, number: int) -> None:
        number = arguments.within(number, "a signal's number", 1, signal.SIGRTMAX)
        async with self._stream() as stream:
            await stream.signal(number)

    async def wait(self, timeout: float | None) -> int:
        seconds = arguments.waiting_time(timeout)
        async with self._stream() as stream:
            return await stream.wait(seconds)

    async def close(self) -> None:
        """End the process, even if the caller is cancelled meanwhile."""
        await asyncio.shield(self.close_in_background())

    def close_in_background(self) -> asyncio.Task[None]:
        vm, self._vm = self._vm, None
        return event_loop.in_background(self._close_in(vm))

    async def _close_in(self, vm: AnyVm | None) -> None:
        if vm:
            # The process has ended with a VM that is closed or lost.
            with suppress(GuestError, HostError, InvalidState):
                async with vm.awake() as machine:
                    await Stream(machine, self.handle).close()

    @asynccontextmanager
    async def _stream(self) -> AsyncIterator[Stream]:
        if self._vm is None:
            raise InvalidState("the process has been closed")
        async with self._vm.awake() as machine:
            yield Stream(machine, self.handle)


async def start(vm: AnyVm, command: Command, tty: bool) -> GuestProcess:
    handle = streams.new_handle()
    async with vm.awake() as machine:
        streams.require_streams(machine, "start")
        await Stream(machine, handle).start(command, *((_ROWS, _COLUMNS) if tty else (0, 0)))
    return GuestProcess(vm, handle)


async def attach(vm: AnyVm, process_id: int) -> GuestProcess:
    if not isinstance(process_id, int) or not 0 <= process_id < 1 << 63:
        raise InvalidArgument(f"{process_id!r:.100} is not the id of a process")
    async with vm.awake() as machine:
        streams.require_streams(machine, "attach")
        return GuestProcess(vm, process_id, await Stream(machine, process_id).attach())
