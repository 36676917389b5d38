"""The pool of Ray actors. It carries calls to slots, and replaces an actor that has died."""

import asyncio
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle
import ray
from ray.exceptions import RayError

from agentenv_gym.cluster import ray_runtime
from agentenv_gym.cluster.nodes import Cluster, start_actor
from agentenv_gym.cluster.outcome import LONG_CALL_SECONDS, Outcome, for_an_actor
from agentenv_gym.cluster.worker import Hosted, Worker
from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.host import metrics, waiting
from agentenv_gym.sandbox.idling.usage import Tallies
from agentenv_gym.settings import Settings

H = TypeVar("H", bound=Hosted)
State = TypeVar("State")

Call = Callable[[H], object]
"""A function that an actor calls on the object in one of its slots. It must pickle."""

_UNPACKED_VMS_PER_CPU = 4
_CLOSE_SECONDS = 5.0


class ActorLost(HostError):
    """An actor died before it answered."""


@dataclass(frozen=True, eq=False)
class PendingCalls:
    """A batch of calls that has been sent to one actor, and whose outcomes have not been taken."""

    slots: tuple[int, ...]
    actor: Any
    reference: Any

    async def answered(self) -> None:
        """Wait until `outcomes_of` would not block."""
        # Ray cannot hand its answer to a future that was cancelled.
        answer = asyncio.wrap_future(self.reference.future())
        answer.add_done_callback(asyncio.Future.exception)
        with _waiting_for([self]):
            await asyncio.wait([answer])


class Pool(Generic[H, State]):
    """Numbered slots, spread over Ray actors. An actor that has died is replaced at the next call.

    Several threads may call at once.

    Attributes:
        restart_states: For each slot, what `make` is given to fill it. The owner keeps these up to
            date, so that a slot whose actor has died is filled with a fitting successor.
        tally: What the driver has counted and timed.
    """

    def __init__(
        self, make: Callable[[State], H], restart_states: Sequence[State], settings: Settings
    ) -> None:
        size = len(restart_states)
        self._make = for_an_actor(make, "env_fn")
        self._owner, self._vm_mib = os.getpid(), settings.memory_mib
        self.restart_states = restart_states
        self._actors: dict[int, Any] = {}
        self._lock = threading.Lock()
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

    def submit(self, calls: Mapping[int, Call[H]], *, batched: bool) -> list[PendingCalls]:
        """Send calls. Batched, each actor gets one message, and answers when all are done."""
        if not self.cluster.is_connected():
            raise InvalidState("Ray was shut down under this vector env: make a new one")
        batches: dict[int, dict[int, bytes]] = {}
        for slot, call in calls.items():
            batch = batches.setdefault(slot // self._per_actor if batched else slot, {})
            batch[slot] = for_an_actor(call, f"the argument for slot {slot}")
        pending = []
        with self._lock:
            self._start_actors(calls)
            for batch in batches.values():
                actor = self._actors[next(iter(batch)) // self._per_actor]
                pending.append(PendingCalls(tuple(batch), actor, actor.run.remote(batch)))
        return pending

    def answered(
        self, pending: Iterable[PendingCalls], timeout: float | None
    ) -> list[PendingCalls]:
        """Wait for one of these batches, and return all that have been answered by then."""
        by_reference = {sent.reference: sent for sent in pending}
        references = list(by_reference)
        with _waiting_for(by_reference.values()):
            ready, others = ray.wait(references, timeout=timeout)
        if ready and others:
            ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [by_reference[reference] for reference in ready]

    def outcomes_of(self, sent: PendingCalls) -> dict[int, Outcome]:
        """Wait for a batch's outcomes. If its actor has died, each has the error `ActorLost`."""
        try:
            with _waiting_for([sent]):
                answers: Any = ray.get(sent.reference)
        except RayError as error:
            group = sent.slots[0] // self._per_actor
            with self._lock:
                if self._actors.get(group) is sent.actor:
                    ray.kill(self._actors.pop(group))
            metrics.count("env_errors", len(sent.slots), self.tally)
            lost = ActorLost(f"the Ray actor was lost ({type(error).__name__}): {error}")
            return dict.fromkeys(sent.slots, Outcome(error=lost))
        return {slot: Outcome.unpickled(answer, f"slot {slot}") for slot, answer in answers.items()}

    def call(self, calls: Mapping[int, Call[H]]) -> dict[int, Outcome]:
        """Make calls and wait for them. Where an actor has died, its successor answers."""
        outcomes: dict[int, Outcome] = {}
        for _ in range(2):
            for sent in self.submit(calls, batched=True):
                outcomes |= self.outcomes_of(sent)
            calls = {x: calls[x] for x in calls if isinstance(outcomes[x].error, ActorLost)}
        return outcomes

    def tallies(self) -> Tallies:
        """Return the statistics of the actors. They answer even while their slots are busy."""
        found: Tallies = {"driver": self.tally}
        actors = list(self._actors.values()) if self.cluster.is_connected() else []
        for answer in [actor.tallies.remote() for actor in actors]:
            # An actor that has died has no VMs to count. Its next call reports the loss.
            with suppress(RayError), waiting.reported("an actor's statistics"):
                found |= ray.get(answer)
        return found

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._resources.close()

    def _start_actors(self, slots: Iterable[int]) -> None:
        """Give an actor to each of these slots that has none."""
        groups = sorted({slot // self._per_actor for slot in slots} - self._actors.keys())
        if not groups:
            return
        promised_mib: Counter[str] = Counter()
        for group in self._actors:
            promised_mib[self._nodes[group]] += len(self._slots_of(group)) * self._vm_mib
        members = list(map(self._slots_of, groups))
        nodes = self.cluster.place([len(x) * self._vm_mib for x in members], promised_mib)
        for group, own, node in zip(groups, members, nodes, strict=True):
            states = {slot: cloudpickle.dumps(self.restart_states[slot]) for slot in own}
            arguments = self.cluster.environment_for(node), self._make, states
            # Each slot may have a step and a query under way. One more thread serves statistics.
            threads = 2 * len(own) + 1
            self._actors[group] = start_actor(_WORKER, node, *arguments, max_concurrency=threads)
            self._nodes[group] = node

    def _slots_of(self, group: int) -> range:
        return range(len(self.restart_states))[group * self._per_actor :][: self._per_actor]

    def _end_actors(self) -> None:
        actors, self._actors = list(self._actors.values()), {}
        if self.cluster.is_connected():
            try:
                self.cluster.finish_uploads()
                if closings := [actor.close.remote() for actor in actors]:
                    ray.wait(closings, num_returns=len(closings), timeout=_CLOSE_SECONDS)
            finally:
                self.cluster.close()
                for actor in actors:
                    ray.kill(actor)


def _waiting_for(pending: Iterable[PendingCalls]) -> AbstractContextManager[None]:
    slot = next((sent.slots[0] for sent in pending), None)
    return waiting.reported(f"the actor of slot {slot} to answer", after=LONG_CALL_SECONDS)


_WORKER = ray.remote(Worker)
