"""`Episode`: one attempt at one task. docs/episodes.md has its rules."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from agentenv_gym.episode.checkpoints import Checkpoints
from agentenv_gym.episode.progress import Info, Progress
from agentenv_gym.episode.standby import Standby
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import (
    GuestError,
    HostError,
    InvalidArgument,
    InvalidState,
    LimitExceeded,
    SandboxOSError,
)
from agentenv_gym.host import metrics
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.sandbox import as_sandbox
from agentenv_gym.tasks import Grade
from agentenv_gym.tasks.task import spec_of

MAX_REFUSAL_LENGTH = 256
"""The longest observation that says why an action was not run."""

_MIN_STEP_SECONDS = 0.1
_RESULT_IN_INFO = ("exit_code", "timed_out", "output_truncated", "shell_exited")


@dataclass(frozen=True)
class Step:
    """What one action led to. `truncated` means that a fault of ours has ended the episode."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    def as_tuple(self) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return self.observation, self.reward, self.terminated, self.truncated, self.info


class Episode:
    """One attempt at one task, in a VM of its own.

    It enforces the limits on steps and time, decides whose fault a failure is, has the work graded,
    and takes checkpoints.

    Attributes:
        is_running: Whether it can take another step.
        last_grade: The latest grade, from `grade` or from the episode's end.
        sandbox: The public face of its VM. It is None once the episode has been closed.
    """

    def __init__(
        self,
        task_set: TaskSet,
        progress: Progress,
        vm: ManagedVm | None,
        standby: Standby | None = None,
        *,
        checkpoints_itself: bool = True,
    ) -> None:
        """Carry on from `progress` in a VM that is at that point. Without a VM it has ended.

        With `standby`, its graders' VMs are restored ahead. A caller that has more state to save
        turns `checkpoints_itself` off, and calls `checkpoint_if_due` after each step.
        """
        self.task, self.progress = task_set.find(progress.info.task_id), progress
        self.is_running = vm is not None
        self.last_grade: Grade | None = None
        self.sandbox = as_sandbox(vm) if vm else None
        self._task_set, self._vm, self._checkpoints_itself = task_set, vm, checkpoints_itself
        every = task_set.rules.checkpoint_every
        self._checkpoints = Checkpoints(every, progress.info.step) if every and vm else None
        self._standby = standby
        self._expect_grading()

    @property
    def vm(self) -> ManagedVm:
        if self._vm is None:
            raise InvalidState("the episode has been closed, and has no VM")
        return self._vm

    def step(
        self,
        action: str,
        *,
        keep_transcript: bool = False,
        grade_with: Callable[[], Grade] | None = None,
    ) -> Step:
        """Run a script, or submit. If that ends a step of the task or the episode, it is graded.

        `grade_with` takes the place of `grade`, for an env whose subclass overrides its own.
        """
        self._check_running()
        if not isinstance(action, str):
            raise InvalidArgument(f"an action must be a str, not {type(action).__name__}")
        before, rules = self.progress, self._task_set.rules
        info = Info(self.task.id, before.info.step + 1, task_step=len(before.earned))
        after, grade = replace(before, observation="", info=info), None
        is_done = action.strip() == rules.submit_action
        try:
            if not is_done:
                after, is_done = self._run(action, after)
            if info.step >= rules.max_steps or (is_done and self._is_at_last_step()):
                grade = self._grade_for_good(grade_with or self.grade)
            elif is_done:
                after, grade = self._submit_step(after)
            terminated = grade is not None
            if grade:
                after = _with_info(after, error=grade.error or after.info.error)
        except GuestError as error:
            # The policy may have caused this. Were it masked, a crash would be a way out of a zero.
            metrics.count("guest_errors")
            self.last_grade = Grade(error=str(error))
            terminated, after = True, _with_info(after, error=str(error))
        except HostError as error:
            # Our own failure must never become the policy's reward.
            metrics.count("env_errors")
            terminated, after = False, _with_info(after, env_error=True, error=str(error))
        self._advance(after.with_exchange(action) if keep_transcript else after, terminated)
        told = self.progress.info.as_dict()
        if grade:
            told["rewards"] = dict(grade.rewards)
            if rules.grading == "guarded":
                told["undone"] = grade.undone
        reward = grade.reward if grade else 0.0
        return Step(after.observation, reward, terminated, after.info.env_error, told)

    def open_with(self, script: str) -> str:
        """Run a script that counts as no step, and make its output the first observation."""
        self._check_running()
        self.progress = replace(self.progress, observation=self.vm.shell(script).output)
        return self.progress.observation

    def grade(self) -> Grade:
        """Grade the work as it stands, and let the episode go on. Our fault raises `HostError`."""
        steps = self._task_set.steps_of(self.task, self._standby)
        self.last_grade = steps.grade(self.vm, self.progress.earned)
        self._expect_grading()
        return self.last_grade

    def snapshot(
        self, labels: dict[str, str], attachments: Mapping[str, bytes] | None = None
    ) -> Snapshot:
        """Save the VM with the episode's progress, and with any attachments of the caller's."""
        self._check_running()
        return self.vm.snapshot(labels, self.progress.as_attachment() | dict(attachments or {}))

    def checkpoint_if_due(self, attachments: Callable[[], Mapping[str, bytes]] = dict) -> None:
        if self._checkpoints:
            labels = {"kind": "checkpoint", "task": self.task.id}
            step = self.progress.info.step
            self._checkpoints.take_if_due(step, lambda: self.snapshot(labels, attachments()))

    def fork(self, count: int) -> list["Episode"]:
        """Return live copies of a running episode."""
        self._check_running()
        return [self._copy_in(vm) for vm in self.vm.fork(count)]

    def copy(self) -> "Episode":
        """Fork a running episode. The copy of one that has ended needs no VM, and gets none."""
        return self.fork(1)[0] if self.is_running else self._copy_in(None)

    def abandon(self) -> ManagedVm | None:
        """End the episode ungraded and delete its checkpoints. The caller must close the VM."""
        self._end(keep_checkpoint=False)
        vm, self._vm, self.sandbox = self._vm, None, None
        return vm

    def close(self) -> None:
        """End the VM. The checkpoint that was last reported is kept, to be resumed elsewhere."""
        vm, self._vm, self.sandbox, self.is_running = self._vm, None, None, False
        if vm:
            vm.close()
        self._end(keep_checkpoint=True, wait=True)

    def _grade_for_good(self, grade: Callable[[], Grade]) -> Grade:
        vm = self.vm
        vm.is_finished = True
        try:
            return grade()
        except BaseException:
            # After Ctrl-C or an error in the user's own code, the episode can go on.
            vm.is_finished = False
            raise

    def _expect_grading(self) -> None:
        """Have the VMs that will be needed next restored, while the model thinks."""
        if self._standby and self.is_running and not self.vm.is_finished:
            self._standby.prepare(spec_of(self.task).at_step(len(self.progress.earned)), self.vm)

    def _is_at_last_step(self) -> bool:
        return len(self.progress.earned) + 1 == spec_of(self.task).step_count

    def _submit_step(self, progress: Progress) -> tuple[Progress, Grade | None]:
        """Go on to the task's next step. If the episode ends instead, also return its grade."""
        steps = self._task_set.steps_of(self.task, self._standby)
        self.last_grade, goes_on = steps.submit(self.vm, progress.earned)
        if not goes_on:
            return progress, self.last_grade
        earned = (*progress.earned, dict(self.last_grade.rewards))
        instruction = spec_of(self.task).at_step(len(earned)).instruction
        progress = replace(progress, observation=instruction, seconds=0.0, earned=earned)
        return _with_info(progress, task_step=len(earned)), None

    def _run(self, script: str, progress: Progress) -> tuple[Progress, bool]:
        """Run a script. Return the new progress, and whether the task's time is used up."""
        agent, vm = spec_of(self.task).at_step(len(progress.earned)).config.agent, self.vm
        seconds_left = (agent.timeout_sec or math.inf) - progress.seconds
        timeout = min(vm.settings.step_timeout, max(seconds_left, _MIN_STEP_SECONDS))
        try:
            with metrics.timing("step"):
                result, spent = vm.timed_shell(script, timeout)
        except (LimitExceeded, SandboxOSError) as error:
            # The policy wrote this action, so the policy is told, and the trainer runs on.
            refusal = f"not run: {error}"[:MAX_REFUSAL_LENGTH]
            refused = _with_info(replace(progress, observation=refusal), error=refusal)
            return refused, seconds_left <= 0
        spent = timeout if result.timed_out else spent
        ending = {name: getattr(result, name) for name in _RESULT_IN_INFO}
        info, seconds = replace(progress.info, **ending), progress.seconds + spent
        after = replace(progress, observation=result.output, info=info, seconds=seconds)
        return after, spent >= seconds_left

    def _advance(self, progress: Progress, terminated: bool) -> None:
        """Record a step that has been taken, and see to the checkpoints."""
        if self._checkpoints and not terminated:
            progress = _with_info(progress, checkpoint=self._checkpoints.report())
        before, self.progress = self.progress, progress
        if terminated or progress.info.env_error:
            self._end(keep_checkpoint=progress.info.env_error)
            return
        if progress.earned != before.earned:
            self._expect_grading()
        if self._checkpoints_itself:
            self.checkpoint_if_due()

    def _end(self, *, keep_checkpoint: bool, wait: bool = False) -> None:
        self.is_running = False
        checkpoints, self._checkpoints = self._checkpoints, None
        if checkpoints:
            checkpoints.finish(keep_reported=keep_checkpoint, wait=wait)

    def _copy_in(self, vm: ManagedVm | None) -> "Episode":
        twin = Episode(
            self._task_set, self.progress, vm, checkpoints_itself=self._checkpoints_itself
        )
        twin.last_grade = self.last_grade
        return twin

    def _check_running(self) -> None:
        if not self.is_running:
            raise InvalidState("the episode has ended: start another")


def _with_info(progress: Progress, **changes: Any) -> Progress:
    return replace(progress, info=replace(progress.info, **changes))
