"""The pool of Ray actors. It carries calls to slots, and replaces an actor that has died."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayError

from agentenv_gym.errors import HostError, InvalidArgument, InvalidState
from agentenv_gym.host import metrics
from agentenv_gym.sandbox.usage import Tallies
from agentenv_gym.settings import Settings
from agentenv_gym.vector import ray_runtime
from agentenv_gym.vector.cluster import Cluster, start_actor
from agentenv_gym.vector.slot import Heritage
from agentenv_gym.vector.worker import Outcome, Worker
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
    def __init__(self, env_fn: Callable[[], AnyEnv], size: int, settings: Settings) -> None:
        self._env_fn = _pickled(env_fn, "env_fn")
        self._owner = os.getpid()
        self.heritages = [Heritage() for _ in range(size)]
        self._actors: dict[int, Any] = {}
        self.tally: dict[str, float] = {}
        self._nodes: dict[int, str] = {}
        with ExitStack() as resources:
            resources.enter_context(ray_runtime.running())
            self.cluster = Cluster(settings)
            resources.callback(self._end_actors)
            unpacked = _UNPACKED_VMS_PER_CPU * self.cluster.cpus()
            self._per_actor = settings.vms_per_actor or math.ceil(size / unpacked)
            self._start_actors(range(size))
            self._resources = resources.pop_all()

    def node_of(self, slot: int) -> str:
        return self._nodes[slot // self._per_actor]

    def submit(self, calls: Mapping[int, Call], *, batched: bool) -> list[Ticket]:
        """Send calls. Batched, each actor gets one message, and answers when all are done."""
        if not self._is_connected():
            raise InvalidState("Ray was shut down under this vector env: make a new one")
        batches: dict[int, dict[int, bytes]] = {}
        for slot, call in calls.items():
            batch = batches.setdefault(slot // self._per_actor if batched else slot, {})
            batch[slot] = _pickled(call, f"the argument for slot {slot}")
        self._start_actors(calls)
        tickets = []
        for batch in batches.values():
            actor = self._actors[next(iter(batch)) // self._per_actor]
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
            metrics.count("env_errors", len(ticket.slots), self.tally)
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

    def tallies(self) -> Tallies:
        """Ask the actors that are alive, even while their slots are busy."""
        found: Tallies = {"driver": self.tally}
        asked = [actor.tallies.remote() for actor in self._actors.values() if self._is_connected()]
        for answer in asked:
            with suppress(RayError):
                found |= ray.get(answer)
        return found

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._resources.close()

    def _start_actors(self, slots: Iterable[int]) -> None:
        """Give an actor to each of these slots that has none."""
        groups = sorted({slot // self._per_actor for slot in slots} - self._actors.keys())
        everyone = range(len(self.heritages))
        members = [everyone[group * self._per_actor :][: self._per_actor] for group in groups]
        nodes = self.cluster.place([len(each) for each in members]) if groups else []
        for group, own, node in zip(groups, members, nodes, strict=True):
            heritages = {slot: cloudpickle.dumps(self.heritages[slot]) for slot in own}
            arguments = self.cluster.surroundings(node), self._env_fn, heritages
            # An episode's call for each slot, a query beside it, and a spare one for the rest.
            threads = 2 * len(own) + 1
            self._actors[group] = start_actor(_WORKER, node, *arguments, max_concurrency=threads)
            self._nodes[group] = node

    def _end_actors(self) -> None:
        actors, self._actors = list(self._actors.values()), {}
        if self._is_connected():
            try:
                self.cluster.finish_uploads()
                if closings := [actor.close.remote() for actor in actors]:
                    ray.wait(closings, num_returns=len(closings), timeout=_CLOSE_SECONDS)
            finally:
                self.cluster.close()
                for actor in actors:
                    ray.kill(actor)

    def _is_connected(self) -> bool:
        # Any other call would quietly start a new Ray.
        return ray.is_initialized() and ray.get_runtime_context().get_node_id() == self.cluster.home


_WORKER = ray.remote(Worker)


def _pickled(value: object, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InvalidArgument(f"{what} cannot be pickled for a Ray actor: {error}") from error
