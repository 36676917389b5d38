"""The guest's process 1: it sets the machine up, then answers the host's requests."""

import errno
import gc
from typing import NoReturn

from . import activity, framing, loop, mounts, network, parts, trees
from . import protocol as wire
from .calls import Call, Router
from .constants import MAIN, WARM_UP
from .container import Container, prepare_machine
from .handler import Handler
from .link import Link
from .output import Pump


def main() -> NoReturn:
    mounts.mount_machine()
    prepare_machine()
    pump = Pump()
    agent, link = Agent(pump), Link()
    router = Router(link.send, agent.carry_out, agent.close_connections)
    loop.spawn(pump.run())
    loop.spawn(link.serve(router.receive))
    # Garbage collection writes to every object that it visits, and dirty pages grow a snapshot.
    gc.freeze()
    loop.run()


class Agent:
    """Answers the requests that are about the whole VM, and passes each other to its container."""

    def __init__(self, pump: Pump) -> None:
        self._pump = pump
        self._handlers: dict[str, Handler] = {}

    async def carry_out(
        self, call: Call, request: wire.Message, name: str = MAIN
    ) -> wire.Message | None:
        """Return the call's last reply. None stands for `Done`."""
        handlers = self._handlers.values()
        match request:
            case wire.InService(service, frame):
                return await self.carry_out(call, framing.decode(frame), service)
            case wire.Ping():
                return wire.Pong(any(each.has_commands() for each in handlers))
            case wire.Rest(longest_sleep):
                return self._rest(longest_sleep)
            case wire.Count():
                return self._count()
            case wire.Settle(timeout):
                await activity.settle([each.container for each in handlers], timeout)
            case wire.Mount():
                others = {other: each.container for other, each in self._handlers.items()}
                container = Container(name, request, others)
                has_shell = name in (MAIN, WARM_UP)
                self._handlers[name] = Handler(container, self._pump, has_shell=has_shell)
            case wire.Unpack(path, batch, is_volume=True):
                trees.unpack(f"{mounts.VOLUMES}/{path}", parts.decode(batch), None)
            case _ if handler := self._handlers.get(name):
                return await handler.carry_out(call, request)
            case _:
                raise OSError(errno.ESRCH, f"there is no service {name!r}")
        return None

    def close_connections(self) -> None:
        for handler in self._handlers.values():
            handler.streams.close_connections()

    def _rest(self, longest_sleep: float) -> wire.Activity:
        if any(handler.is_working(longest_sleep) for handler in self._handlers.values()):
            return wire.Activity(is_working=True)
        # The services' caches are mostly the template's, and so shared with other VMs.
        self._handlers[MAIN].drop_cold_cache()
        return wire.Activity(is_working=False)

    def _count(self) -> wire.Counters:
        kills = sum(each.container.group.out_of_memory_kills() for each in self._handlers.values())
        with self._handlers[MAIN].container.network():
            return wire.Counters(*network.packet_counts(), kills, mounts.is_disk_full())
