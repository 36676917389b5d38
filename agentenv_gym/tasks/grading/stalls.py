"""Grading again when a store or a registry has held the tests up.

A grader's own time limit is extended by such a wait. The limits inside its tests, such as
`timeout 5 ./solution`, are not, so right work could fail them.
"""

import functools
import logging
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from agentenv_gym.errors import HostError
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.tasks.grade import Grade

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_ATTEMPTS = 3
# A healthy store answers one request in a fraction of this.
_STALL_SECONDS = 1.0


class Stalled(HostError):
    """A grade cannot be trusted, because the tests were kept waiting for their files."""


def check(grade: Grade, machine: Machine, since: float) -> None:
    """Raise `Stalled` if tests that began at a monotonic time were held up, and did not pass."""
    if grade.reward == 1 or time.monotonic() - since < _STALL_SECONDS:
        return
    if (seconds := machine.longest_fetch_since(since)) > _STALL_SECONDS:
        raise Stalled(f"the store or the registry kept the grader waiting for {seconds:.0f} s")


def again_if_stalled(grade: Callable[P, T]) -> Callable[P, T]:
    """Make a function that grades in a new VM do so again. What it has read is cached by then."""

    @functools.wraps(grade)
    def grade_until_trusted(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_ATTEMPTS - 1):
            try:
                return grade(*args, **kwargs)
            except Stalled as error:
                logger.warning("Grading again, since %s.", error)
        return grade(*args, **kwargs)

    return grade_until_trusted
