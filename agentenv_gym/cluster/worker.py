"""The Ray actor that owns VMs."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import cloudpickle

from agentenv_gym.cluster import prometheus
from agentenv_gym.cluster.driver_environment import DriverEnvironment
from agentenv_gym.cluster.outcome import Outcome
from agentenv_gym.errors import AgentEnvError
from agentenv_gym.sandbox.idling import node_table, usage
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache


class Hosted(Protocol):
    """The object that fills one slot of a pool, such as a vector env's sub-environment."""

    @property
    def cache(self) -> Cache:
        """The cache that its VMs use, on the node where it runs."""

    def close(self) -> None: ...


class Worker:
    """A Ray actor that hosts one or more slots, and runs a batch of calls on them side by side.

    Calls and outcomes cross as bytes, so that one which cannot be pickled fails alone.
    """

    def __init__(
        self, driver: DriverEnvironment, make: bytes, restart_states: dict[int, bytes]
    ) -> None:
        """At a slot's first call, `make` is called with its restart state to fill it."""
        driver.apply()
        self._make = make
        self._restart_states = restart_states
        self._slots: dict[int, Hosted] = {}
        self._cache: Cache | None = None
        self._slot_locks = {index: threading.Lock() for index in restart_states}
        self._threads = ThreadPoolExecutor(2 * len(restart_states))

    def run(self, calls: dict[int, bytes]) -> dict[int, bytes]:
        """Call each pickled function on its slot, and return the pickled `Outcome`s."""
        run_each = map if len(calls) == 1 else self._threads.map
        return dict(zip(calls, run_each(self._run_one, calls, calls.values()), strict=True))

    def tallies(self) -> usage.Tallies:
        return usage.of_this_process(self._cache) if self._cache else {}

    def close(self) -> None:
        try:
            for closing in [self._threads.submit(slot.close) for slot in self._slots.values()]:
                closing.exception()
        finally:
            scratch.release_all()

    def _run_one(self, index: int, call: bytes) -> bytes:
        with self._slot_locks[index]:
            try:
                outcome = Outcome(cloudpickle.loads(call)(self._slot(index)))
            except Exception as error:
                if not isinstance(error, AgentEnvError):
                    error.add_note(f"Raised in slot {index}:\n{traceback.format_exc()}")
                outcome = Outcome(error=error)
            return outcome.pickled(f"slot {index}")

    def _slot(self, index: int) -> Hosted:
        if index not in self._slots:
            # Each slot unpickles `make` for itself, so that slots share none of the user's objects.
            make, state = map(cloudpickle.loads, (self._make, self._restart_states[index]))
            self._slots[index] = make(state)
            if self._cache is None:
                self._cache = self._slots[index].cache
                node_table.add_actor(self._cache)
                prometheus.export(self._cache)
        return self._slots[index]
