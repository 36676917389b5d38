"""The thread that decides when this process's idle sandboxes are paused and suspended."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import psutil

from agentenv_gym.errors import AgentEnvError, GuestError, InvalidState
from agentenv_gym.host import cpu, metrics, threads
from agentenv_gym.sandbox.idling import memory_budget, node_table, usage
from agentenv_gym.sandbox.idling.activity import ActivityProbe
from agentenv_gym.sandbox.idling.lifecycle import Lifecycle
from agentenv_gym.sandbox.idling.states import State
from agentenv_gym.sandbox.vm.machine import Machine

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_IDLE_BEFORE_PREFETCH_SECONDS = 0.05
_REPORT_SECONDS = 1.0
_RETRY_IF_IN_USE_SECONDS, _RETRY_AFTER_ERROR_SECONDS = 0.5, 10.0


class Prefetch(Protocol):
    """Work that is done ahead of a sandbox's needs, in short stages, so that it can give way."""

    has_work: bool
    stages_done: int

    def advance(self) -> None:
        """Do the next stage."""

    def keep(self) -> None:
        """Note that the sandbox is still in use, so that what was prefetched is kept."""


class _IdlePeriod:
    """One stretch of time in which a sandbox is not used. Each use begins a new one."""

    def __init__(self, sandbox: Lifecycle) -> None:
        self.since = sandbox.last_used
        self._pause_after = sandbox.settings.pause_after or math.inf
        self._suspend_after = sandbox.settings.suspend_after or math.inf
        self._probe = ActivityProbe(self.since, min(self._pause_after, self._suspend_after))
        self._not_before = 0.0
        self.thread: threading.Thread | None = None
        """The thread that last ran `wind_down`."""

    def is_due(self, state: State, now: float, *, is_evicted: bool) -> bool:
        """Tell whether it is time to check the sandbox, or to move it to a lower state."""
        if state not in (State.RUNNING, State.PAUSED, State.STANDBY) or now < self._not_before:
            return False
        due = self._probe.next_check if state is State.RUNNING else self.since + self._suspend_after
        return is_evicted or now >= due

    def wind_down(self, sandbox: Lifecycle, is_evicted: bool) -> None:
        """Pause, suspend or close the sandbox, if it is still unused."""
        try:
            with sandbox.if_unused_since(self.since) as machine:
                if machine:
                    self._move(sandbox, machine, is_evicted)
                else:
                    self._not_before = time.monotonic() + _RETRY_IF_IN_USE_SECONDS
        except (GuestError, InvalidState):
            # The VM has ended. The next call on the sandbox will report why.
            self._not_before = math.inf
        except (AgentEnvError, OSError, psutil.Error) as error:
            logger.warning("An idle VM could not be paused or suspended: %s", error)
            self._not_before = time.monotonic() + _RETRY_AFTER_ERROR_SECONDS

    def _move(self, sandbox: Lifecycle, machine: Machine, is_evicted: bool) -> None:
        if is_running := sandbox.state is State.RUNNING:
            # Ctrl-C may have left it paused.
            machine.wake()
        if sandbox.state is State.STANDBY:
            sandbox.close()
        elif is_evicted and is_running and machine.guest.has_commands():
            sandbox.touch()
        elif is_evicted or sandbox.state is State.PAUSED:
            sandbox.suspend()
        elif is_running and self._probe.has_settled(machine):
            if self._pause_after <= self._suspend_after:
                sandbox.pause()
            else:
                sandbox.suspend()


class _Timers:
    """Watches all of one process's sandboxes, from a thread that runs while there are any.

    It holds them weakly, so that a sandbox which nothing else refers to still ends.
    """

    def __init__(self) -> None:
        self._periods = weakref.WeakKeyDictionary[Lifecycle, _IdlePeriod]()
        self._prefetches = weakref.WeakKeyDictionary[Lifecycle, Sequence[Prefetch]]()
        self._lock = threading.Lock()
        self._is_running = False
        self._reported = time.monotonic()
        self._prefetcher: threading.Thread | None = None

    def watch(self, sandbox: Lifecycle) -> None:
        with self._lock:
            self._periods[sandbox] = _IdlePeriod(sandbox)
            if not self._is_running:
                threads.repeat("timers", self._tick, lambda: time.sleep(_TICK_SECONDS))
                self._is_running = True

    def prefetch(self, sandbox: Lifecycle, work: Sequence[Prefetch]) -> None:
        with self._lock:
            self._prefetches[sandbox] = work

    def _tick(self) -> bool:
        """Do what is due, and return whether any sandbox is left to watch."""
        with self._lock:
            sandboxes = [each for each in list(self._periods) if each.state is not State.CLOSED]
            self._is_running = bool(sandboxes)
        if not sandboxes:
            return False
        folders = {each.row.folder for each in sandboxes}
        evicted = {name for folder in folders for name in node_table.take_evictions(folder)}
        now = time.monotonic()
        for sandbox in sandboxes:
            self._wind_down_if_due(sandbox, now, sandbox.row.name in evicted)
        if not (self._prefetcher and self._prefetcher.is_alive()) and self._due_prefetch():
            self._prefetcher = _start_thread("prefetch", self._prefetch_while_idle)
        if now - self._reported > _REPORT_SECONDS:
            self._report(sandboxes, now)
        return True

    def _wind_down_if_due(self, sandbox: Lifecycle, now: float, is_evicted: bool) -> None:
        period = self._periods[sandbox]
        if period.thread and period.thread.is_alive():
            return
        if period.since != sandbox.last_used:
            period = self._periods[sandbox] = _IdlePeriod(sandbox)
            for each in self._prefetches.get(sandbox, ()):
                each.keep()
        if period.is_due(sandbox.state, now, is_evicted=is_evicted):
            # A guest may be slow to answer, and must not hold up the timers of the others.
            period.thread = _start_thread("wind-down", period.wind_down, sandbox, is_evicted)

    def _prefetch_while_idle(self) -> None:
        while work := self._due_prefetch():
            work.advance()

    def _due_prefetch(self) -> Prefetch | None:
        """Return the work whose turn it is in an idle sandbox, if the node has room to spare."""
        moment = time.monotonic() - _IDLE_BEFORE_PREFETCH_SECONDS
        with self._lock:
            waiting = list(self._prefetches.items())
        for sandbox, works in waiting:
            left = [each for each in works if each.has_work]
            if left and sandbox.state is not State.CLOSED and sandbox.is_idle_since(moment):
                has_room = cpu.has_idle_cpu() and memory_budget.has_room_to_spare(sandbox.node)
                return min(left, key=lambda work: work.stages_done) if has_room else None
        return None

    def _report(self, sandboxes: list[Lifecycle], now: float) -> None:
        """Publish this process's statistics, and hold its nodes to their memory budgets."""
        elapsed, self._reported = min(now - self._reported, 5 * _REPORT_SECONDS), now
        in_service = (x for x in sandboxes if x.state not in (State.STANDBY, State.LOST))
        metrics.count(usage.ALLOCATED_CPU, sum(x.shape.vcpus for x in in_service) * elapsed)
        for folder, node in {each.row.folder: each.node for each in sandboxes}.items():
            usage.publish(folder)
            memory_budget.enforce(node)


# A forked process has none of its parent's threads, so each process has timers of its own.
_timers_by_pid: dict[int, _Timers] = {}


def watch(sandbox: Lifecycle) -> None:
    """Pause and suspend a sandbox, as its settings say, whenever it is idle."""
    _timers_by_pid.setdefault(os.getpid(), _Timers()).watch(sandbox)


def prefetch(sandbox: Lifecycle, work: Sequence[Prefetch]) -> None:
    """Have work done while a watched sandbox is idle, and the node has room to spare."""
    _timers_by_pid[os.getpid()].prefetch(sandbox, work)


def _start_thread(name: str, target: Callable[..., None], *args: object) -> threading.Thread | None:
    try:
        return threads.start(name, target, *args)
    except RuntimeError as error:
        # The interpreter is shutting down, or the process has reached its limit on threads.
        logger.debug("The thread %s did not start: %s", name, error)
        return None
