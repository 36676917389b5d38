"""`AnyVm`: what a sandbox needs of its VM, whether that runs in this process or on another node."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar, runtime_checkable

from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.result import Result
from agentenv_gym.sandbox.snapshot import Snapshot
from agentenv_gym.sandbox.vm.client.calls import AgentHost
from agentenv_gym.settings import VmSettings

T = TypeVar("T")


@runtime_checkable
class AnyVm(Protocol):
    """A `ManagedVm`, or the cluster's stand-in for one that lives in a Ray actor.

    The coroutines are for `host.event_loop`, and the other methods block.
    """

    settings: VmSettings

    def awake(self) -> AbstractAsyncContextManager[AgentHost]:
        """Yield the way to the guest's agent. The VM is not paused until the block ends."""

    async def run_in_shell(self, script: str, timeout: float | None) -> Result: ...

    def apply(self, function: Callable[[ManagedVm], T]) -> T:
        """Call a function in the process that has the VM. It and its result must pickle."""

    def state(self) -> str: ...

    def snapshot(self, labels: dict[str, str]) -> Snapshot: ...

    def fork(self, count: int) -> Sequence["AnyVm"]: ...

    def close(self) -> None: ...
