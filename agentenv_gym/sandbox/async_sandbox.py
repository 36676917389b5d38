"""`AsyncSandbox`: the public face of one VM, for asyncio."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NoReturn, Self, TypeVar, Unpack

from agentenv_gym.errors import InvalidState
from agentenv_gym.host.event_loop import Pool, awaited, in_thread
from agentenv_gym.keywords import SettingKeywords
from agentenv_gym.sandbox import arguments, sources
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.async_handles import AsyncForward, AsyncProcess, Opening
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.operations import changes as differences
from agentenv_gym.sandbox.operations import commands, files, ports, processes
from agentenv_gym.sandbox.operations.commands import AnyPath, CommandLine
from agentenv_gym.sandbox.result import Result
from agentenv_gym.sandbox.snapshot import Snapshot
from agentenv_gym.sandbox.sources import AnyTask
from agentenv_gym.sandbox.vm.client.inspection import ChangeKind

T = TypeVar("T")


class AsyncSandbox:
    """A `Sandbox` whose methods are awaited. See there for what each one does.

    A call that waits for the guest holds no thread, and cancelling it ends its command.

    Example:
        >>> async def main():
        ...     async with await AsyncSandbox.create() as box:
        ...         return await asyncio.gather(box.run("echo a"), box.run("echo b"))
    """

    def __init__(self, vm: AnyVm | None = None, **settings: object) -> None:
        """Use `create` or `restore`, since a constructor cannot be awaited."""
        if not isinstance(vm, AnyVm):
            raise InvalidState("to start an AsyncSandbox, use: await AsyncSandbox.create(...)")
        self._vm = vm

    @classmethod
    async def create(
        cls,
        image: AnyPath | None = None,
        *,
        task: AnyTask | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> Self:
        """Start a VM, as `Sandbox(...)` does."""
        return cls(await _blocking(partial(sources.start, image, task, **settings), Pool.STARTS))

    @classmethod
    async def restore(cls, snapshot: Snapshot | str, **settings: Unpack[SettingKeywords]) -> Self:
        return cls(await _blocking(partial(sources.restore, snapshot, **settings), Pool.STARTS))

    @property
    def state(self) -> str:
        return self._vm.state()

    async def shell(self, script: str, timeout: float | None = None) -> Result:
        return await awaited(self._vm.run_in_shell(script, timeout))

    async def run(
        self,
        command: CommandLine,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = 60,
        *,
        input: bytes | str | None = None,
        separate: bool = False,
        max_output_bytes: int | None = None,
    ) -> Result:
        checked = commands.checked(command, cwd, env, user)
        return await awaited(
            commands.run(self._vm, checked, timeout, input, separate, max_output_bytes)
        )

    def start(
        self,
        command: CommandLine,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        *,
        tty: bool = False,
    ) -> Opening[AsyncProcess, AsyncProcess]:
        async def start() -> AsyncProcess:
            starting = processes.start(self._vm, commands.checked(command, cwd, env, user), tty)
            return AsyncProcess(await awaited(starting, processes.GuestProcess.close_in_background))

        return Opening(start())

    def attach(self, process_id: int) -> Opening[AsyncProcess, AsyncProcess]:
        async def attach() -> AsyncProcess:
            return AsyncProcess(await awaited(processes.attach(self._vm, process_id)))

        return Opening(attach())

    def forward(self, port: int) -> Opening[AsyncForward, tuple[str, int]]:
        async def forward() -> AsyncForward:
            return AsyncForward(await awaited(ports.forward(self._vm, port), ports.Forwarder.stop))

        return Opening(forward())

    async def read_file(self, path: AnyPath) -> bytes:
        return await awaited(files.read_file(self._vm, path))

    async def write_file(self, path: AnyPath, data: bytes | str) -> None:
        await awaited(files.write_file(self._vm, path, data))

    async def upload(self, source: AnyPath, target: AnyPath) -> None:
        await awaited(files.upload(self._vm, source, target))

    async def download(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        exclude: Iterable[str] = (),
        max_bytes: int = files.DOWNLOAD_BYTES,
        keep_outside_links: bool = False,
    ) -> None:
        await awaited(
            files.download(self._vm, source, target, exclude, max_bytes, keep_outside_links)
        )

    async def changes(self, path: AnyPath = "/") -> dict[str, ChangeKind]:
        return await self._apply(partial(differences.changes, path=path))

    async def diff(self, path: AnyPath = "/", *, max_bytes: int = differences.DIFF_BYTES) -> str:
        return await self._apply(partial(differences.diff, path=path, max_bytes=max_bytes))

    async def snapshot(self, labels: Mapping[str, str] | None = None) -> Snapshot:
        saving = partial(self._vm.snapshot, arguments.labels(labels))
        return await _blocking(saving, Pool.STATE_CHANGES)

    async def fork(self, count: int) -> list[Self]:
        copies = await _blocking(partial(self._vm.fork, arguments.count(count)), Pool.STARTS)
        return [type(self)(vm) for vm in copies]

    async def pause(self) -> None:
        await self._apply(ManagedVm.pause)

    async def suspend(self) -> None:
        await self._apply(ManagedVm.suspend)

    async def close(self) -> None:
        # It must not queue, since a call that is cancelled in a queue is never made.
        await _blocking(self._vm.close, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidState("an AsyncSandbox cannot be pickled or copied: use snapshot() or fork()")

    async def _apply(self, function: Callable[[ManagedVm], T]) -> T:
        return await _blocking(partial(self._vm.apply, function), Pool.STATE_CHANGES)


async def _blocking(function: Callable[[], T], pool: Pool | None) -> T:
    """Call a function that blocks. After a cancellation, a VM that it returns is dropped."""
    return await awaited(in_thread(function, pool))
