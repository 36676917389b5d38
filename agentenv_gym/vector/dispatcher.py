"""The driver's view of the slots: which are busy, when they reset, and what a lost one reports."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode

from agentenv_gym.cluster.outcome import Outcome
from agentenv_gym.env.shell_env import ResetNeeded
from agentenv_gym.episode.progress import Info
from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.vector.slot import RestartState, Slot, Transition

if TYPE_CHECKING:
    from agentenv_gym.cluster.pool import PendingCalls, Pool

ResetArguments = tuple[int | None, dict[str, Any] | None]
"""One slot's seed and options."""


@dataclass(frozen=True)
class _Request:
    """A step or a reset that a slot has been sent."""

    call: Callable[[Slot], object]
    is_reset: bool
    is_retry: bool = False
    ending: Transition | None = None
    """For an autoreset in same-step mode, the last step of the episode that it replaces."""


@dataclass
class _Status:
    """What the driver knows of one slot."""

    last: Transition
    has_begun: bool = False
    request: _Request | None = None
    outcome: Outcome | None = None
    """The answer to the last request, until the caller takes it."""

    @property
    def is_busy(self) -> bool:
        return self.request is not None or self.outcome is not None


class Dispatcher:
    """Sends steps and resets to a pool's slots, and applies the rules of autoreset and of losses.

    A slot is busy from when it is sent a step or a reset until its outcome is taken.
    """

    def __init__(
        self, pool: "Pool[Slot, RestartState]", mode: AutoresetMode, no_observation: Any
    ) -> None:
        self.pool = pool
        self._mode = mode
        self._statuses = [_Status(Transition(no_observation, {})) for _ in pool.restart_states]
        self._pending: set[PendingCalls] = set()

    def last(self, slot: int) -> Transition:
        return self._statuses[slot].last

    def busy_slots(self) -> list[int]:
        return [slot for slot, status in enumerate(self._statuses) if status.is_busy]

    def check(self, slots: Collection[int], *, begun: bool = False, running: bool = False) -> None:
        """Raise unless these slots are idle and, if asked, were reset or are in an episode."""
        for slot in slots:
            status = self._statuses[slot]
            if status.is_busy:
                raise InvalidState(f"slot {slot} is busy: recv() its result first, or reset() it")
            if (begun or running) and not status.has_begun:
                raise ResetNeeded(f"slot {slot} has no episode yet: call reset()")
            if running and status.last.is_last:
                raise ResetNeeded(f"the episode in slot {slot} has ended: reset it first")

    def step(self, actions: Mapping[int, Any], *, batched: bool) -> None:
        """Start a step in each slot. One whose episode has ended is reset instead."""
        self.check(actions, begun=True, running=self._mode is AutoresetMode.DISABLED)
        requests = {
            slot: _reset() if self.last(slot).is_last else _step(action)
            for slot, action in actions.items()
        }
        self._send(requests, batched)

    def reset(self, arguments: Mapping[int, ResetArguments], *, batched: bool) -> None:
        """Start a reset in each slot, with its own seed and options."""
        self.check(arguments)
        self._send({slot: _reset(*own) for slot, own in arguments.items()}, batched)

    def wait(self, slots: Collection[int], count: int, timeout: float | None = None) -> list[int]:
        """Return those of `slots` that have an outcome, once there are `count` or time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        left: float | None = 0.0
        while True:
            if self._pending:
                for answered in self.pool.answered(self._pending, left):
                    self._receive(answered)
            ready = [slot for slot in slots if self._statuses[slot].outcome]
            left = None if deadline is None else deadline - time.monotonic()
            if len(ready) >= count or (left is not None and left <= 0):
                return ready

    async def result(self, slot: int) -> Transition:
        """Await one busy slot's outcome, and take it. If this is cancelled, the slot stays busy."""
        status = self._statuses[slot]
        while status.outcome is None:
            (sent,) = (each for each in self._pending if slot in each.slots)
            await sent.answered()
            self._receive(sent)
        outcome, status.outcome = status.outcome, None
        transition: Transition = outcome.get()
        return transition

    def take(self, slots: Collection[int]) -> list[Transition]:
        """Hand over outcomes. If a slot raised, raise that, and keep the rest for a later call."""
        outcomes = {slot: self._statuses[slot].outcome for slot in slots}
        errors = {slot: each.error for slot, each in outcomes.items() if each and each.error}
        if errors:
            self.drain(errors)
            raise next(iter(errors.values()))
        return [outcome.get() for outcome in self.drain(slots)]

    def drain(self, slots: Collection[int]) -> list[Outcome]:
        """Wait for those of `slots` that are busy, and make them idle. Return their outcomes."""
        busy = [slot for slot in slots if self._statuses[slot].is_busy]
        outcomes = []
        for status in (self._statuses[slot] for slot in self.wait(busy, len(busy))):
            assert status.outcome
            outcomes.append(status.outcome)
            status.outcome = None
        return outcomes

    def _send(self, requests: Mapping[int, _Request], batched: bool) -> None:
        calls = {slot: request.call for slot, request in requests.items()}
        self._pending.update(self.pool.submit(calls, batched=batched))
        for slot, request in requests.items():
            self._statuses[slot].request = request

    def _receive(self, answered: "PendingCalls") -> None:
        outcomes = self.pool.outcomes_of(answered)
        self._pending.remove(answered)
        follow_ups = {slot: self._record(slot, outcome) for slot, outcome in outcomes.items()}
        self._send({slot: request for slot, request in follow_ups.items() if request}, batched=True)

    def _record(self, slot: int, outcome: Outcome) -> _Request | None:
        """Record what a slot answered, and return the request that it needs next, if any."""
        status = self._statuses[slot]
        request, status.request = status.request, None
        assert request
        if isinstance(outcome.error, HostError):
            # A reset is safe to repeat. A step is not: it may have had effects outside the VM.
            if request.is_reset and not request.is_retry:
                return replace(request, is_retry=True)
            status.last = _lost(status.last, outcome.error)
        elif outcome.error:
            status.outcome = outcome
            return None
        elif request.is_reset:
            status.last, self.pool.restart_states[slot].random = outcome.value
        else:
            status.last = outcome.value
        status.has_begun = True
        if not request.is_reset and status.last.is_last and self._mode is AutoresetMode.SAME_STEP:
            return replace(_reset(), ending=status.last)
        status.outcome = Outcome(_with_ending(status.last, request.ending))
        return None


def _step(action: Any) -> _Request:
    return _Request(partial(Slot.step, action=action), is_reset=False)


def _reset(seed: int | None = None, options: dict[str, Any] | None = None) -> _Request:
    return _Request(partial(Slot.reset, seed=seed, options=options), is_reset=True)


def _lost(last: Transition, error: HostError) -> Transition:
    """Return the step that a slot would have reported, had it been able to."""
    step = last.info.get("step", 0) + 1
    info = Info(last.info.get("task_id", ""), step, env_error=True, error=str(error))
    info = replace(info, checkpoint=last.info.get("checkpoint", ""))
    observation = "" if isinstance(last.observation, str) else last.observation
    return Transition(observation, info.as_dict(), truncated=True)


def _with_ending(start: Transition, ending: Transition | None) -> Transition:
    """Join an episode's last step and the next one's start, as same-step autoreset reports them."""
    if ending is None:
        return start
    info = {"final_obs": ending.observation, "final_info": ending.info, **start.info}
    return replace(ending, observation=start.observation, info=info)
