"""The driver's view of the slots: which are busy, when they reset, and what a lost one reports."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode

from agentenv_gym.env.episode import Info
from agentenv_gym.env.shell_env import ResetNeeded
from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.vector.slot import Transition
from agentenv_gym.vector.worker import Outcome

if TYPE_CHECKING:
    from agentenv_gym.vector.pool import Call, Pool, Ticket

_AUTORESET: "Call" = ("reset", (None, None))


@dataclass
class _Seat:
    """One slot, as the driver knows it."""

    last: Transition
    has_begun: bool = False
    call: "Call | None" = None
    is_retry: bool = False
    ending: Transition | None = None
    """In same-step mode, the last step of an episode whose reset is under way."""
    outcome: Outcome | None = None
    """What is ready to be handed to the caller."""

    @property
    def is_busy(self) -> bool:
        return self.call is not None or self.outcome is not None


class Dispatcher:
    """A slot is busy from when it is sent a step or a reset until its outcome is taken."""

    def __init__(self, pool: "Pool", size: int, mode: AutoresetMode, no_observation: Any) -> None:
        self._pool = pool
        self._mode = mode
        self._seats = [_Seat(Transition(no_observation, {})) for _ in range(size)]
        self._tickets: set[Ticket] = set()

    def last(self, slot: int) -> Transition:
        return self._seats[slot].last

    def busy_slots(self) -> list[int]:
        return [slot for slot, seat in enumerate(self._seats) if seat.is_busy]

    def check(self, slots: Collection[int], *, begun: bool = False, running: bool = False) -> None:
        """Raise unless all these slots are idle, and have an episode as far as is asked."""
        for slot in slots:
            seat = self._seats[slot]
            if seat.is_busy:
                raise InvalidState(f"slot {slot} is busy: recv() its result first, or reset() it")
            if (begun or running) and not seat.has_begun:
                raise ResetNeeded(f"slot {slot} has no episode yet: call reset()")
            if running and seat.last.is_last:
                raise ResetNeeded(f"the episode in slot {slot} has ended: reset it first")

    def step(self, actions: Mapping[int, Any], *, batched: bool) -> None:
        self.check(actions, begun=True, running=self._mode is AutoresetMode.DISABLED)
        calls = {
            slot: _AUTORESET if self.last(slot).is_last else ("step", (action,))
            for slot, action in actions.items()
        }
        self._send(calls, batched)

    def reset(self, arguments: Mapping[int, tuple[Any, Any]], *, batched: bool) -> None:
        """Reset slots, each with its own seed and options."""
        self.check(arguments)
        self._send({slot: ("reset", pair) for slot, pair in arguments.items()}, batched)

    def wait(self, slots: Collection[int], count: int, timeout: float | None = None) -> list[int]:
        """Return those of `slots` that have an outcome, once there are `count` or time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        left: float | None = 0.0
        while True:
            if self._tickets:
                for ticket in self._pool.answered(self._tickets, left):
                    self._absorb(ticket)
            ready = [slot for slot in slots if self._seats[slot].outcome]
            left = None if deadline is None else deadline - time.monotonic()
            if len(ready) >= count or (left is not None and left <= 0):
                return ready

    def take(self, slots: Collection[int]) -> list[Transition]:
        """Hand over outcomes. If a slot raised, raise that, and keep the rest for a later call."""
        for seat in (self._seats[slot] for slot in slots):
            if seat.outcome and (error := seat.outcome.error):
                self.discard([x for x in slots if (o := self._seats[x].outcome) and o.error])
                raise error
        return [outcome.get() for outcome in self.discard(slots)]

    def discard(self, slots: Collection[int]) -> list[Outcome]:
        """Wait for those of `slots` that are busy, and make them idle. Return their outcomes."""
        busy = [slot for slot in slots if self._seats[slot].is_busy]
        outcomes = []
        for seat in (self._seats[slot] for slot in self.wait(busy, len(busy))):
            assert seat.outcome
            outcomes.append(seat.outcome)
            seat.outcome = None
        return outcomes

    def _send(self, calls: Mapping[int, "Call"], batched: bool) -> None:
        self._tickets.update(self._pool.submit(calls, batched=batched))
        for slot, call in calls.items():
            self._seats[slot].call = call

    def _absorb(self, ticket: "Ticket") -> None:
        outcomes = self._pool.redeem(ticket)
        self._tickets.remove(ticket)
        sequels = {slot: self._advance(slot, outcome) for slot, outcome in outcomes.items()}
        self._send({slot: call for slot, call in sequels.items() if call}, batched=True)

    def _advance(self, slot: int, outcome: Outcome) -> "Call | None":
        """Record what a slot answered, and return the call that it needs next, if any."""
        seat = self._seats[slot]
        call, is_retry, ending = seat.call, seat.is_retry, seat.ending
        assert call
        seat.call, seat.is_retry, seat.ending = None, False, None
        is_reset = call[0] == "reset"
        if isinstance(outcome.error, HostError):
            # A reset is safe to repeat. A step is not: it may have had effects outside the VM.
            if is_reset and not is_retry:
                seat.is_retry, seat.ending = True, ending
                return call
            seat.last = _lost(seat.last, outcome.error)
        elif outcome.error:
            seat.outcome = outcome
            return None
        elif is_reset:
            seat.last, self._pool.heritages[slot].generator = outcome.value
        else:
            seat.last = outcome.value
        seat.has_begun = True
        if not is_reset and seat.last.is_last and self._mode is AutoresetMode.SAME_STEP:
            seat.ending = seat.last
            return _AUTORESET
        seat.outcome = Outcome(_with_ending(seat.last, ending) if ending else seat.last)
        return None


def _lost(last: Transition, error: HostError) -> Transition:
    """Return the step that a slot would have reported, had it been able to."""
    step = last.info.get("step", 0) + 1
    info = Info(last.info.get("task_id", ""), step, env_error=True, error=str(error))
    info = replace(info, checkpoint=last.info.get("checkpoint", ""))
    observation = "" if isinstance(last.observation, str) else last.observation
    return Transition(observation, dict(vars(info)), truncated=True)


def _with_ending(start: Transition, ending: Transition) -> Transition:
    info = {"final_obs": ending.observation, "final_info": ending.info, **start.info}
    return replace(ending, observation=start.observation, info=info)
