"""Short waits: the VMs for grading and for the next reset are restored while the model thinks."""

import logging
import threading
from collections.abc import Iterable
from functools import partial

from agentenv_gym.episode import warm_up
from agentenv_gym.episode.spare import Spare
from agentenv_gym.errors import AgentEnvError
from agentenv_gym.host import metrics, threads, waiting
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.templates import Templates

logger = logging.getLogger(__name__)


class Standby:
    """Supplies one env with VMs. It keeps one ready for a separate grader, and one for a reset.

    Their containers are the same as after a cold start, and have run nothing. If a reset picks an
    unexpected task, the standbys for resets stop until the next task is predictable again.
    """

    def __init__(self, templates: Templates, runs_tests: bool) -> None:
        """`runs_tests` is false if a function of the user's replaces the tasks' graders."""
        self._templates, self._runs_tests = templates, runs_tests
        self._expected: TaskSpec | None = None
        self._was_predicted = True
        self._for_reset: Spare | None = None
        self._for_grader: Spare | None = None
        self._closing_threads: list[threading.Thread] = []

    def __reduce__(self) -> tuple[type["Standby"], tuple[Templates, bool]]:
        """Leave the VMs out of a pickle."""
        return Standby, (self._templates, self._runs_tests)

    @property
    def has_work(self) -> bool:
        return any(spare.has_work for spare in self._spares())

    def start(self, task: TaskSpec) -> ManagedVm:
        """Hand over the standby VM if it is for this task and still works, or else start a VM."""
        self._was_predicted = self._expected in (None, task)
        spare, self._for_reset = self._for_reset, None
        if spare and self._was_predicted and (vm := spare.take()):
            metrics.count("standby_hits")
            return vm
        if spare:
            spare.close()
        metrics.count("standby_misses")
        return self._templates.start(task)

    def expect(self, task: TaskSpec) -> None:
        """Note the task that the next reset should pick."""
        self._expected = task
        if self._was_predicted and self._templates.settings.standby:
            self._for_reset = self._spare(task, warm_up.for_policy(task), is_grader=False)

    def prepare(self, step: TaskSpec, current: ManagedVm) -> None:
        """While `current` is idle, prepare the VM that will grade a step, and the next reset's."""
        if self._for_grader and self._for_grader.task != step:
            self._for_grader.close()
            self._for_grader = None
        is_needed = self._runs_tests and step.config.verifier.is_separate
        if is_needed and self._templates.settings.standby and not self._for_grader:
            self._for_grader = self._spare(step, warm_up.for_grader(step), is_grader=True)
        current.prefetch(self._spares())

    def take_grader(self, step: TaskSpec) -> ManagedVm | None:
        """Return the VM that was prepared to grade a step, if there is one and it wakes."""
        spare = self._for_grader
        if not (spare and spare.task == step):
            return None
        self._for_grader = None
        if (vm := spare.take()) and not _wake(vm):
            # It has had nothing from the policy yet, so its failure must not cost the reward.
            vm.close()
            return None
        return vm

    def change_over(self, old: ManagedVm, new: ManagedVm) -> None:
        """Refuse further use of `old`. Another thread wakes `new`, and then ends the old VMM."""
        old.lifecycle.retire()
        thread = threads.start("reset", _change_over, old, new, daemon=False)
        self._closing_threads = [*filter(threading.Thread.is_alive, self._closing_threads), thread]

    def close(self) -> None:
        for spare in self._spares():
            spare.close(wait=True)
        with waiting.reported("the VM of an earlier episode to end"):
            for thread in self._closing_threads:
                thread.join()

    def _spare(
        self, task: TaskSpec, exercises: Iterable[warm_up.Exercise], *, is_grader: bool
    ) -> Spare:
        restore = partial(self._templates.start_standby, task, is_grader=is_grader)
        return Spare(task, restore, exercises)

    def _spares(self) -> list[Spare]:
        return [spare for spare in (self._for_grader, self._for_reset) if spare]


def _wake(vm: ManagedVm) -> bool:
    try:
        vm.wake()
    except AgentEnvError as error:
        logger.debug("A VM did not wake: %s", error)
        return False
    return True


def _change_over(old: ManagedVm, new: ManagedVm) -> None:
    try:
        # If it fails, the first step will meet the same error, and report it.
        _wake(new)
    finally:
        old.close()
