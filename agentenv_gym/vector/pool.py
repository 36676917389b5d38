"""The pool of Ray actors. It carries calls to slots, and replaces an actor that has died."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentenv_gym.errors import HostError, InvalidArgument, InvalidState
from agentenv_gym.vector import ray_runtime
from agentenv_gym.vector.slot import Heritage
from agentenv_gym.vector.worker import Outcome, Surroundings, Worker
from agentenv_gym.vector.wrapper_state import AnyEnv

Call = tuple[str, tuple[Any, ...]]
"""The name of one of `Slot`'s methods, and its arguments."""

_UNPACKED_VMS_PER_CPU = 4
_CLOSE_SECONDS = 5.0


class ActorLost(HostError):
    """An actor died before it answered."""


@dataclass(frozen=True, eq=False)
class Ticket:
    """Calls that are on their way to one actor."""

    slots: tuple[int, ...]
    actor: Any
    reference: Any


class Pool:
    def __init__(self, env_fn: Callable[[], AnyEnv], size: int, vms_per_actor: int | None) -> None:
        self._env_fn = _pickled(env_fn, "env_fn")
        self._surroundings = Surroundings.here()
        self._owner = os.getpid()
        self.heritages = [Heritage() for _ in range(size)]
        self._actors: dict[int, Any] = {}
        with ExitStack() as resources:
            resources.enter_context(ray_runtime.running())
            resources.callback(self._end_actors)
            self._node = ray.get_runtime_context().get_node_id()
            cpus = max(1, ray.cluster_resources().get("CPU", 1))
            self._per_actor = vms_per_actor or math.ceil(size / (_UNPACKED_VMS_PER_CPU * cpus))
            for slot in range(size):
                self._actor_of(slot)
            self._resources = resources.pop_all()

    def submit(self, calls: Mapping[int, Call], *, batched: bool) -> list[Ticket]:
        """Send calls. Batched, each actor gets one message, and answers when all are done."""
        if not self._is_connected():
            raise InvalidState("Ray was shut down under this vector env: make a new one")
        batches: dict[int, dict[int, bytes]] = {}
        for slot, call in calls.items():
            batch = batches.setdefault(slot // self._per_actor if batched else slot, {})
            batch[slot] = _pickled(call, f"the argument for slot {slot}")
        tickets = []
        for batch in batches.values():
            actor = self._actor_of(next(iter(batch)))
            tickets.append(Ticket(tuple(batch), actor, actor.run.remote(batch)))
        return tickets

    def answered(self, tickets: Iterable[Ticket], timeout: float | None) -> list[Ticket]:
        """Wait for one ticket, and return all that have been answered by then."""
        by_reference = {ticket.reference: ticket for ticket in tickets}
        references = list(by_reference)
        ready, waiting = ray.wait(references, timeout=timeout)
        if ready and waiting:
            ready += ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        return [by_reference[reference] for reference in ready]

    def redeem(self, ticket: Ticket) -> dict[int, Outcome]:
        """Wait for a ticket's outcomes."""
        try:
            answers: Any = ray.get(ticket.reference)
        except RayError as error:
            group = ticket.slots[0] // self._per_actor
            if self._actors.get(group) is ticket.actor:
                ray.kill(self._actors.pop(group))
            lost = ActorLost(f"the Ray actor was lost ({type(error).__name__}): {error}")
            return dict.fromkeys(ticket.slots, Outcome(error=lost))
        return {slot: cloudpickle.loads(answer) for slot, answer in answers.items()}

    def call(self, calls: Mapping[int, Call]) -> dict[int, Outcome]:
        """Make calls and wait for them. Where an actor has died, its successor answers."""
        outcomes: dict[int, Outcome] = {}
        for _ in range(2):
            for ticket in self.submit(calls, batched=True):
                outcomes |= self.redeem(ticket)
            calls = {x: calls[x] for x in calls if isinstance(outcomes[x].error, ActorLost)}
        return outcomes

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._resources.close()

    def _actor_of(self, slot: int) -> Any:
        group = slot // self._per_actor
        if group not in self._actors:
            slots = range(len(self.heritages))[group * self._per_actor :][: self._per_actor]
            heritages = {index: cloudpickle.dumps(self.heritages[index]) for index in slots}
            actor_class: Any = _REMOTE_WORKER.options(
                # An episode's call for each slot, a query beside it, and a spare one for closing.
                max_concurrency=2 * len(slots) + 1,
                # Snapshots lie in this node's cache.
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
            )
            self._actors[group] = actor_class.remote(self._surroundings, self._env_fn, heritages)
        return self._actors[group]

    def _end_actors(self) -> None:
        actors, self._actors = list(self._actors.values()), {}
        if actors and self._is_connected():
            try:
                closings = [actor.close.remote() for actor in actors]
                ray.wait(closings, num_returns=len(closings), timeout=_CLOSE_SECONDS)
            finally:
                for actor in actors:
                    ray.kill(actor)

    def _is_connected(self) -> bool:
        # Any other call would quietly start a new Ray.
        return ray.is_initialized() and ray.get_runtime_context().get_node_id() == self._node


# With any share of a CPU, actors would wait for ever beside a trainer that holds them all.
_REMOTE_WORKER: Any = ray.remote(num_cpus=0)(Worker)


def _pickled(value: object, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InvalidArgument(f"{what} cannot be pickled for a Ray actor: {error}") from error
