"""Taking a VM through a task's steps: each is graded, and their rewards are combined."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.templates.startup import start_shell
from agentenv_gym.tasks import preparing, scripts
from agentenv_gym.tasks.config import AGENT_LOGS, ARTIFACTS
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade, from_rewards
from agentenv_gym.tasks.grading.grader import POLICY_FAULTS
from agentenv_gym.tasks.templates import Templates

Earned = Sequence[Mapping[str, float]]
"""The named rewards of each step that has been graded. Its length is the current step's number."""


@dataclass(frozen=True)
class Steps:
    """The steps of one task. A task that declares none has one.

    Attributes:
        grade_step: Grades one step, and leaves the VM as it was.
        grades_last_only: Whether `grade_step` is a user's function that judges the final result.
    """

    task: TaskSpec
    templates: Templates
    grade_step: Callable[[TaskSpec, ManagedVm], Grade]
    grades_last_only: bool = False

    def grade(self, vm: ManagedVm, earned: Earned) -> Grade:
        """Return what the episode earns if no more work is done, and leave the VM as it was.

        Later steps are graded too, in a fork. Otherwise it would pay to stop after an easy one.
        """
        with ExitStack() as stack:
            if len(earned) + 1 < self.task.step_count:
                vm = stack.enter_context(vm.fork_with(vm.settings))
            while True:
                grade, goes_on = self.submit(vm, earned)
                if not goes_on:
                    return grade
                earned = [*earned, grade.rewards]

    def submit(self, vm: ManagedVm, earned: Earned) -> tuple[Grade, bool]:
        """Grade the current step, and set the next one up if it is to be played.

        Return the step's grade and True, or else the whole episode's grade and False.
        """
        number = len(earned)
        step, is_last = self.task.at_step(number), number + 1 == self.task.step_count
        if is_last and (self.grades_last_only or not step.step):
            return self.grade_step(step, vm), False
        grade = Grade() if self.grades_last_only else self.grade_step(step, vm)
        if step.step and not self.grades_last_only:
            # Harbor leaves a step without a reward out of the mean, so breaking a grader would pay.
            if not grade.rewards:
                return grade, False
            minimums = step.step.config.min_reward.items()
            if is_last or any(grade.rewards.get(name, -math.inf) < x for name, x in minimums):
                return self._combined(earned, grade), False
        try:
            self._set_up(vm, step, self.task.at_step(number + 1))
        except (preparing.NotReady, *POLICY_FAULTS) as error:
            reason = f"the next step cannot begin: {error}"
            return Grade(output=grade.output, error=reason, undone=grade.undone), False
        return grade, True

    def _combined(self, earned: Earned, last: Grade) -> Grade:
        rewards = dict(last.rewards)
        if self.task.config.multi_step_reward_strategy == "mean":
            steps = [*earned, last.rewards]
            names = sorted({name for each in steps for name in each})
            rewards = {x: math.fsum(each.get(x, 0) for each in steps) / len(steps) for x in names}
        total = from_rewards(rewards, self.templates.settings.reward_key)
        error = total.error or ("" if total.reward else last.error)
        return replace(total, output=last.output, files=last.files, error=error, undone=last.undone)

    def _set_up(self, vm: ManagedVm, earlier: TaskSpec, step: TaskSpec) -> None:
        step, user = step.on_this_node(self.templates.cache), step.config.agent.user
        files = preparing.step_files(step)
        with vm.using() as machine:
            guest = machine.guest
            for folder in AGENT_LOGS, ARTIFACTS:
                guest.remove(folder)
                guest.make_folder(folder, 0o777)
            if user != earlier.config.agent.user:
                user = user or self.templates.startup(step).user or scripts.ROOT_USER
                start_shell(guest, vm.settings, user)
            preparing.set_up_step(guest, step, files, self.templates.cache)
