"""Picking each task's grader."""

from collections.abc import Callable
from functools import partial

from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.grading.grader import Grader
from agentenv_gym.tasks.guarding import preparation
from agentenv_gym.tasks.guarding.grader import GuardedGrader
from agentenv_gym.tasks.swe.grader import SweGrader, is_imported
from agentenv_gym.tasks.templates import Templates

AnyGrader = Grader | GuardedGrader
TakeStandby = Callable[[TaskSpec], ManagedVm | None]
"""Returns a separate grader's VM, if one has been restored ahead. The caller must close it."""


class Graders:
    """The graders of the tasks that have been played, each made when it is first needed."""

    def __init__(self, templates: Templates) -> None:
        self._templates = templates
        self._plain: dict[TaskSpec, Grader] = {}
        self._guarded: dict[TaskSpec, GuardedGrader] = {}

    def __reduce__(self) -> tuple[type["Graders"], tuple[Templates]]:
        return Graders, (self._templates,)

    def grade(
        self, task: TaskSpec, vm: ManagedVm, take_standby: TakeStandby | None = None
    ) -> Grade:
        if take_standby and task.config.verifier.is_separate:
            return self.plain(task).grade(vm, partial(take_standby, task))
        return self.of(task).grade(vm)

    def of(self, task: TaskSpec) -> AnyGrader:
        """Return the grader that the setting `grading` asks for."""
        is_guarded = self._templates.settings.grading == "guarded"
        return self.guarded(task) if is_guarded else self.plain(task)

    def plain(self, task: TaskSpec) -> Grader:
        if task not in self._plain:
            self._plain[task] = (SweGrader if is_imported(task) else Grader)(task, self._templates)
        return self._plain[task]

    def guarded(self, task: TaskSpec) -> AnyGrader:
        """Return a shared task's guarded grader. A separate grader needs no guard."""
        if task.config.verifier.is_separate:
            return self.plain(task)
        if task not in self._guarded:
            self._guarded[task] = preparation.guard(self.plain(task))
        return self._guarded[task]
