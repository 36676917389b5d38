"""Grading again when a store or a registry has held the tests up.

A grader's own time limit is extended by such a wait. The limits inside its tests, such as
`timeout 5 ./solution`, are not, so right work could fail them.
"""

import functools
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.storage.stores.outages import Unavailable, wait_out
from agentenv_gym.tasks.grade import Grade

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# A healthy store answers one request in a fraction of this.
_STALL_SECONDS = 1.0
_is_repeating = ContextVar("is_repeating", default=False)


class Stalled(Unavailable):
    """A grade cannot be trusted, because the tests were kept waiting for their files.

    Attributes:
        outage_seconds: For how long grading is tried again.
    """

    outage_seconds = 0.0


def check(grade: Grade, machine: Machine, since: float, outage_seconds: float) -> None:
    """Raise `Stalled` if tests that began at a monotonic time were held up, and did not pass."""
    if grade.reward == 1 or (elapsed := time.monotonic() - since) < _STALL_SECONDS:
        return
    longest, total = machine.fetches_since(since)
    # Many short waits mean a cold cache, which the first run has warmed. They do not count in later
    # runs, since tests that read more than the cache holds would never be trusted.
    was_cold = total > max(_STALL_SECONDS, elapsed / 2) and not _is_repeating.get()
    if longest > _STALL_SECONDS or was_cold:
        seconds = max(longest, total)
        error = Stalled(f"the store or the registry kept the grader waiting for {seconds:.0f} s")
        error.outage_seconds = outage_seconds
        raise error


def again_if_stalled(grade: Callable[P, T]) -> Callable[P, T]:
    """Make a function that grades in a new VM do so again, until nothing holds it up."""

    @functools.wraps(grade)
    def grade_until_trusted(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return grade(*args, **kwargs)
        except Stalled as error:
            logger.warning("Grading again, since %s.", error)
            seconds = error.outage_seconds
        first_run = _is_repeating.set(True)
        try:
            return wait_out(lambda: grade(*args, **kwargs), "a grader's files", seconds)
        finally:
            _is_repeating.reset(first_run)

    return grade_until_trusted
