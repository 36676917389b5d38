"""A sandbox's VM that lives in a Ray actor, for `placement="cluster"`."""

import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from agentenv_gym.cluster.parcels import Parcel, portable
from agentenv_gym.cluster.placement import Remote, placement_for
from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.sandbox import Result, Snapshot, sources
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.snapshot import find, moved_to
from agentenv_gym.sandbox.vm.client.relay import Relay, RelayedMachine, Request, relayed
from agentenv_gym.settings import NodeSettings, Settings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks import Task
from agentenv_gym.tasks.environments import memory_mib_of
from agentenv_gym.tasks.task import spec_of

T = TypeVar("T")


def start(source: sources.Source, settings: Settings) -> "RemoteVm":
    size = settings.memory_mib
    if isinstance(source, Task):
        size = memory_mib_of(spec_of(source), settings)
        source = portable(source)
    sent = Parcel.of(source) if isinstance(source, Path) else source
    served = placement_for(settings).create(partial(_start, sent), settings, size)
    return RemoteVm(served, settings.node)


def restore(snapshot: Snapshot | str, settings: Settings) -> "RemoteVm":
    placement, stored = placement_for(settings), find(snapshot, settings.node)
    placement.cluster.share(stored, placement.cluster.drivers_node)
    start_it = partial(_restore, stored.id, stored.node.store)
    size = stored.locate()[0].shape.memory_mib
    return RemoteVm(placement.create(start_it, settings, size), settings.node)


class ServedVm:
    """The actor's end of a `RemoteVm`: the VM, and a relay for each of the driver's calls."""

    def __init__(self, vm: ManagedVm) -> None:
        self.vm = vm
        self._relays: dict[str, Relay] = {}

    async def relay(self, name: str, request: Request) -> Any:
        # Requests overtake one another, so whichever comes first makes the relay.
        relay = self._relays.setdefault(name, Relay(self.vm.awake))
        try:
            return await request(relay)
        finally:
            if relay.is_closed:
                self._relays.pop(name, None)


class RemoteVm:
    """An `AnyVm` whose `ManagedVm` is in a Ray actor. Losing the actor raises `HostError`."""

    def __init__(self, served: Remote[ServedVm], drivers: NodeSettings) -> None:
        self._served, self._drivers = served, drivers
        self._is_closed = False
        self.settings = self.apply(lambda vm: vm.settings)

    def awake(self) -> AbstractAsyncContextManager[RelayedMachine]:
        served, name = self._open(), secrets.token_hex(8)
        return relayed(
            lambda request: served.call_on_the_loop(
                partial(ServedVm.relay, name=name, request=request)
            )
        )

    async def run_in_shell(self, script: str, timeout: float | None) -> Result:
        return await self._open().call_on_the_loop(lambda x: x.vm.run_in_shell(script, timeout))

    def apply(self, function: Callable[[ManagedVm], T]) -> T:
        return self._open().call(lambda served: function(served.vm))

    def state(self) -> str:
        try:
            return self.apply(ManagedVm.state)
        except InvalidState:
            return "closed"
        except HostError:
            return "lost"

    def snapshot(self, labels: dict[str, str]) -> Snapshot:
        taken = self.apply(lambda vm: vm.snapshot(labels))
        return moved_to(self._served.cluster.take_over(taken, self._served.node), self._drivers)

    def fork(self, count: int) -> list["RemoteVm"]:
        """Start the copies on this VM's node, where they share its memory."""
        copies = self._open().derive(lambda x: [ServedVm(vm) for vm in x.vm.fork(count)], count)
        return [RemoteVm(copy, self._drivers) for copy in copies]

    def close(self) -> None:
        # A VM that is closed already, or lost with its actor, needs no closing.
        with suppress(HostError, InvalidState):
            self.apply(ManagedVm.close)
        self._is_closed = True
        self._served.release()

    def _open(self) -> Remote[ServedVm]:
        if self._is_closed:
            raise InvalidState("the sandbox is closed")
        return self._served


def _start(source: sources.Source | Parcel, settings: Settings) -> ServedVm:
    if isinstance(source, Parcel):
        source = source.check_out(Cache.of(settings.node))
    return ServedVm(sources.start_here(source, settings))


def _restore(snapshot_id: str, store: str, settings: Settings) -> ServedVm:
    in_its_store = settings.model_copy(update={"store": store})
    with find(snapshot_id, in_its_store.node).opened() as bundle:
        return ServedVm(ManagedVm(bundle, settings.node, settings.vm))
