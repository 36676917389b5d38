"""Cheap resets: the next VM is restored while the model thinks, and the last one ends later."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial

from agentenv_gym.errors import AgentEnvError
from agentenv_gym.host import metrics
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.tasks import Task
from agentenv_gym.tasks.templates import Templates

_CLOSE_SECONDS = 3.0


class Standby:
    """One env's supply of VMs. A standby is what a cold start gives, and has run nothing."""

    def __init__(self, templates: Templates) -> None:
        self._templates = templates
        self._expected: Task | None = None
        self._was_right = True
        self._spare: Future[Sandbox | None] | None = None
        self._endings: list[threading.Thread] = []

    def __reduce__(self) -> tuple[type["Standby"], tuple[Templates]]:
        """A copy has no VM. So forks, which may never reset, cost no standbys."""
        return Standby, (self._templates,)

    def start(self, task: Task) -> Sandbox:
        """Hand over the standby if it is this task's and still well, or else start a VM."""
        self._was_right = self._expected in (None, task)
        if self._was_right and (sandbox := self._take()):
            metrics.count("standby_hits")
            return sandbox
        self._drop()
        metrics.count("standby_misses")
        return self._templates.start(task)

    def expect(self, task: Task, current: Sandbox) -> None:
        """Have a VM restored once `current` is idle, unless the last guess was wrong."""
        self._expected = task
        if self._was_right and self._templates.settings.standby:
            self._spare = Future()
            restore = partial(self._templates.start_standby, task)
            current._residence.chore = partial(_fulfil, self._spare, restore)

    def change_over(self, old: Sandbox, new: Sandbox) -> None:
        """Close `old` at once. Another thread wakes `new`, and waits for the old VM's end."""
        old._residence.retire()
        thread = threading.Thread(target=_change_over, args=(old, new), name="agentenv-reset")
        self._endings = [*filter(threading.Thread.is_alive, self._endings), thread]
        thread.start()

    def close(self) -> None:
        if self._spare and not self._spare.cancel():
            wait([self._spare], _CLOSE_SECONDS)
        self._drop()
        for ending in self._endings:
            ending.join()

    def _take(self) -> Sandbox | None:
        sandbox = self._spare.result() if self._spare and not self._spare.cancel() else None
        if not (sandbox and sandbox._residence.claim()):
            return None
        self._spare = None
        return sandbox

    def _drop(self) -> None:
        spare, self._spare = self._spare, None
        if spare and not spare.cancel():
            spare.add_done_callback(_close)


def _fulfil(spare: Future[Sandbox | None], restore: Callable[[], Sandbox | None]) -> None:
    if spare.set_running_or_notify_cancel():
        sandbox = None
        try:
            # The reset will meet the same error, and report it.
            with suppress(AgentEnvError):
                sandbox = restore()
        finally:
            spare.set_result(sandbox)


def _change_over(old: Sandbox, new: Sandbox) -> None:
    # The first step will meet the same error, and report it.
    with closing(old), suppress(AgentEnvError):
        new._residence.rouse()


def _close(spare: Future[Sandbox | None]) -> None:
    if sandbox := spare.result():
        sandbox.close()
