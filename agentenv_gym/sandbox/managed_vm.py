"""`ManagedVm`: a sandbox as our own layers use it."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import partial
from typing import Self, TypeVar

from agentenv_gym.host import cpu, event_loop, metrics
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.idling import timers
from agentenv_gym.sandbox.idling.lifecycle import Lifecycle
from agentenv_gym.sandbox.result import OutputFormat, Result
from agentenv_gym.sandbox.snapshot import Snapshot, new_handle
from agentenv_gym.sandbox.stored_snapshot import StoredSnapshot
from agentenv_gym.sandbox.vm.bundle import Origin
from agentenv_gym.sandbox.vm.client import commands
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.settings import NodeSettings, VmSettings

T = TypeVar("T")


class ManagedVm:
    """A VM that can be snapshotted and forked, and that is paused and suspended while it is idle.

    `Sandbox` is its public face. Tasks and episodes use this class, which can do more.

    Attributes:
        is_finished: Set this once no more calls are expected, to speed up `fork_with`.
    """

    def __init__(
        self,
        origin: Origin | Machine,
        node: NodeSettings,
        settings: VmSettings,
        *,
        is_standby: bool = False,
    ) -> None:
        """Restore a VM from a template or a saved VM."""
        self.node, self.settings, self.is_finished = node, settings, False
        self.lifecycle = Lifecycle(origin, node, settings, is_standby=is_standby)
        timers.watch(self.lifecycle)

    def using(self) -> AbstractContextManager[Machine]:
        """Yield the machine, awake. The idle timers leave it alone until the block ends."""
        return self.lifecycle.using()

    def awake(self) -> AbstractAsyncContextManager[Machine]:
        """Do as `using` does, for a coroutine on `host.event_loop`."""
        return self.lifecycle.using_on_the_loop()

    def apply(self, function: Callable[["ManagedVm"], T]) -> T:
        return function(self)

    def state(self) -> str:
        return self.lifecycle.state.value

    def wake(self) -> None:
        with self.using():
            pass

    def pause(self) -> None:
        self.lifecycle.pause()

    def suspend(self) -> None:
        self.lifecycle.suspend()

    def shell(self, script: str, timeout: float | None = None) -> Result:
        """Run a script in the persistent shell. `timeout` defaults to `step_timeout`."""
        return event_loop.run(self.run_in_shell(script, timeout))

    async def run_in_shell(self, script: str, timeout: float | None) -> Result:
        run_on = self._shell_call(script, timeout)
        async with self.awake() as machine:
            return await run_on(machine)

    def timed_shell(self, script: str, timeout: float) -> tuple[Result, float]:
        """Run a script as `shell` does. Also return the seconds that the script itself took.

        Those leave out waking the VM, and any waiting for memory or for the store.
        """
        run_on = self._shell_call(script, timeout)

        async def timed() -> tuple[Result, float]:
            async with self.awake() as machine:
                started = time.monotonic()
                result = await run_on(machine)
                return result, time.monotonic() - started - await machine.waited_since(started)

        return event_loop.run(timed())

    def snapshot(
        self, labels: dict[str, str], attachments: Mapping[str, bytes] | None = None
    ) -> Snapshot:
        """Save the VM. `attachments` are data of higher layers that belong to the same moment."""
        with self.lifecycle.saved(labels, attachments) as bundle:
            stored = StoredSnapshot.create(bundle, self.node)
        return new_handle(stored, bundle.manifest, self.settings)

    def fork(self, count: int) -> list["ManagedVm"]:
        """Start `count` copies side by side. If one fails to start, none is left."""
        with metrics.timing("fork"), self.lifecycle.saved() as bundle:
            start_copy = partial(ManagedVm, bundle, self.node, self.settings)
            with ThreadPoolExecutor(cpu.count()) as threads:
                starts = [threads.submit(start_copy) for _ in range(count)]
            with ExitStack() as undo:
                for start in starts:
                    if not start.exception():
                        undo.callback(start.result().close)
                started = [start.result() for start in starts]
                undo.pop_all()
        return started

    def fork_with(self, settings: VmSettings) -> "ManagedVm":
        """Start one copy with other settings, such as a grader's network.

        A finished VM gives the copy its own VMM, which is warm, and is left suspended.
        """
        can_hand_over = self.is_finished and settings == self.settings
        if can_hand_over and (machine := self.lifecycle.hand_over()):
            return ManagedVm(machine, self.node, settings)
        with self.lifecycle.saved() as bundle:
            return ManagedVm(bundle, self.node, settings)

    def prefetch(self, work: Sequence[timers.Prefetch]) -> None:
        """Have this work done, in turns, while this VM is idle. It replaces any earlier work."""
        timers.prefetch(self.lifecycle, work)

    def close(self) -> None:
        self.lifecycle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shell_call(
        self, script: str, timeout: float | None
    ) -> Callable[[Machine], Awaitable[Result]]:
        """Check the arguments before the VM is woken, and return the call that runs the script."""
        settings = self.settings
        seconds = arguments.timeout(settings.step_timeout if timeout is None else timeout)
        data = arguments.script(script)
        output = OutputFormat(settings.max_output_bytes, settings.plain_output)
        return lambda machine: commands.run_in_shell(machine, data, seconds, output)
