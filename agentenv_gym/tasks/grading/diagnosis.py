"""Finding out whether a grade failed because its VM met one of our limits, and saying so."""

import logging
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from agentenv_gym.sandbox.vm.client import Counters
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.settings import VmSettings
from agentenv_gym.tasks import networks
from agentenv_gym.tasks.config import LOGS, TESTS
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade

logger = logging.getLogger(__name__)

_DENIED = re.compile(r"permission denied", re.IGNORECASE)
_STARVED_SECONDS, _STARVED_SHARE = 3.0, 2 / 3
_warned: set[str] = set()


class LimitWatch:
    """Finds the limits that the tests met, by comparing a VM's counters before and after them."""

    def __init__(self, machine: Machine, task: TaskSpec, settings: VmSettings) -> None:
        self._machine, self._task, self._settings = machine, task, settings
        self._before, self._names_before = machine.guest.counters(), machine.refused_names()
        self._started, self._queued_before = time.monotonic(), machine.queued_seconds()

    def explain(self, grade: Grade) -> Grade:
        """Warn of the limits that a grade below 1 met. For a 0, put them in its `error` too."""
        if grade.reward < 1 and self._was_starved():
            # On a busy node this is true of wrong answers too, so it is kept out of their `error`.
            warn_once(
                self._task,
                "the grader's VM spent most of its time waiting for a CPU, so a time limit may "
                "have failed right work: run fewer envs on each node",
            )
        hints = list(self._hints()) if grade.reward < 1 else []
        for hint in hints:
            warn_once(self._task, hint)
        if grade.reward or not hints:
            return grade
        return replace(grade, error="; ".join(filter(None, [grade.error, *hints])))

    def _hints(self) -> Iterator[str]:
        after = self._machine.guest.counters()
        if self._was_refused(after) and networks.has_less_than_asked(
            self._task, self._settings, "grader"
        ):
            yield (
                "the grader tried to reach the network, and has less of it than the task asks "
                'for: set grader_network="task", or network="task" for the policy too'
            )
        if after.out_of_memory_kills > self._before.out_of_memory_kills:
            yield "a process ran out of memory while the tests ran: raise memory_mib"
        if after.is_disk_full:
            yield "the disk was full when the tests ended: raise disk_mib"

    def _was_starved(self) -> bool:
        queued = self._machine.queued_seconds() - self._queued_before
        return queued > max(_STARVED_SECONDS, _STARVED_SHARE * (time.monotonic() - self._started))

    def _was_refused(self, after: Counters) -> bool:
        """Tell whether the guest has tried to reach something that its network does not allow."""
        before = self._before
        if after.unroutable_packets > before.unroutable_packets:
            return True
        if not networks.settings_for(self._task, self._settings, "grader").is_online:
            return after.sent_packets > before.sent_packets
        was_refused_a_name = self._machine.refused_names() > self._names_before
        return was_refused_a_name or after.rejected_packets > before.rejected_packets


def warn_if_locked_out(task: TaskSpec, grade: Grade) -> None:
    """Warn if a process was denied the private tests, which only root may read."""
    lines = filter(_DENIED.search, grade.output.splitlines())
    if grade.reward < 1 and any(TESTS in line or LOGS in line for line in lines):
        warn_once(
            task,
            f"a process was denied {TESTS} or {LOGS}, which only root may use. If it was the "
            "grader's own, and not the policy's code, set private_tests=False",
        )


def warn_once(task: TaskSpec, hint: str) -> None:
    if hint not in _warned:
        _warned.add(hint)
        logger.warning("In task %r, %s.", task.id, hint)
