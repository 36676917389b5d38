"""Running a task's tests, or the user's reward function, in a VM other than the policy's."""

import itertools
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from agentenv_gym.errors import (
    GuestError,
    InvalidArgument,
    InvalidTask,
    LimitExceeded,
    SandboxFileNotFound,
    SandboxOSError,
)
from agentenv_gym.guest.constants import MAIN
from agentenv_gym.guest.parts import Part
from agentenv_gym.sandbox.idling.states import State
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.sandbox import Sandbox, as_sandbox
from agentenv_gym.sandbox.vm import trees
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.tasks import scripts, variables
from agentenv_gym.tasks.config import ARTIFACTS, LOGS, TESTS, Artifact, is_within
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade, from_rewards
from agentenv_gym.tasks.grading import diagnosis, logs, stalls
from agentenv_gym.tasks.grading.artifacts import Artifacts
from agentenv_gym.tasks.task import Task, spec_of
from agentenv_gym.tasks.templates import Templates

RewardFn = Callable[[Sandbox, Task], float]

# What a policy can bring about. It must cost the reward, and never pass for a fault of ours.
POLICY_FAULTS = (GuestError, LimitExceeded, SandboxOSError)

TEST = "test.sh"

_ALWAYS_COLLECTED = Artifact(source=ARTIFACTS)


class Grader:
    """The grader of one task. It runs the tests, and leaves the policy's VM as it was.

    Attributes:
        user: Whom the tests run as.
    """

    def __init__(self, task: TaskSpec, templates: Templates) -> None:
        """Build all that grading needs, so that a broken task fails before an episode is played."""
        self.task, self.templates = task.on_this_node(templates.cache), templates
        self._verifier, self._settings = task.config.verifier, templates.settings.episode
        for name, tests in self.task.test_folders.items():
            tests.keep_large_files(self.task.folder / name, templates.cache)
        if task.has_own_grader():
            templates.build(task, is_grader=True)
        startup = templates.startup(task, is_grader=True)
        if not self._verifier.is_separate:
            check_workdir(task, task.config.environment.workdir or startup.workdir)
        # The policy's user is not the grader's: that is the image's, unless the task names one.
        self.user = self._verifier.user or startup.user or scripts.ROOT_USER
        self._owner = "" if scripts.is_root(self.user) else self.user
        is_asked = self._settings.private_tests
        # Only root can run the policy's code as somebody else, so only root has anything to hide.
        self._is_private = not self._owner and (
            self._verifier.is_separate if is_asked is None else is_asked
        )

    @stalls.again_if_stalled
    def grade(
        self, vm: ManagedVm, take_standby: Callable[[], ManagedVm | None] = lambda: None
    ) -> Grade:
        """Run the tests. A separate grader uses the VM from `take_standby`, if there is one."""
        try:
            if not self._verifier.is_separate:
                return self._grade_in_a_fork(vm)
            with self.collected(vm) as artifacts:
                return self.judge(artifacts, take_standby())
        except POLICY_FAULTS as error:
            return failed(error)

    @contextmanager
    def collected(self, vm: ManagedVm) -> Iterator[Artifacts]:
        """Yield the task's artifacts, as the policy has left them."""
        with Artifacts(self.templates.cache, self._settings) as artifacts:
            with ExitStack() as stack:
                services = sorted(self.task.config.services())
                if self._verifier.collect or services:
                    vm = stack.enter_context(vm.fork_with(vm.settings))
                guest = stack.enter_context(vm.using()).guest
                wanted = self._artifacts(guest)
                for name in MAIN, *services:
                    self._run_collect_commands(guest, name)
                    artifacts.collect(guest.service(name), name, wanted)
                    if name == MAIN and services:
                        # The policy's processes must not change a service while it gives evidence.
                        guest.freeze()
            yield artifacts

    def judge(self, artifacts: Artifacts, standby: ManagedVm | None = None) -> Grade:
        """Run the tests in a fresh VM, which gets nothing from the policy but the artifacts."""
        with standby or self.templates.start_grader(self.task) as grader, grader.using() as machine:
            machine.guest.remove(LOGS)
            keeps_own = self.task.has_grader_image()
            artifacts.deliver(
                machine.guest, self._owner, is_open=not self._is_private, keeps_own=keeps_own
            )
            self._after_delivery(machine.guest)
            grade = self.run_tests(machine, [])
        if artifacts.has_dropped_links and grade.reward < 1:
            hint = "a link that leads out of the artifacts was dropped, and the tests may need it"
            diagnosis.warn_once(self.task, hint)
        return grade

    @contextmanager
    def fork_of(self, vm: ManagedVm) -> Iterator[Machine]:
        """Yield a throw-away copy of the policy's VM, with the grader's network."""
        settings = self.templates.grader_settings(self.task)
        with vm.fork_with(settings) as fork, fork.using() as machine:
            yield machine

    def collect_in_seclusion(self, guest: GuestClient) -> None:
        """Run the collect commands in a fork whose grader already has its own folders."""
        if self._verifier.collect:
            guest.make_folder(LOGS, 0o777)
            self._run_all_collect_commands(guest)

    def _grade_in_a_fork(self, vm: ManagedVm) -> Grade:
        with self.fork_of(vm) as machine:
            guest = machine.guest
            self._run_all_collect_commands(guest)
            left = [] if self._settings.private_tests else list(logs.left_by_policy(guest))
            guest.seclude([TESTS, LOGS])
            return self.run_tests(machine, left)

    def _run_all_collect_commands(self, guest: GuestClient) -> None:
        for name in MAIN, *sorted(self.task.config.services()):
            self._run_collect_commands(guest, name)

    def _run_collect_commands(self, guest: GuestClient, service: str) -> None:
        """Run `verifier.collect`. As in Harbor, grading goes on after a command that fails."""
        for each in self._verifier.collect:
            if each.service == service:
                user = each.user
                if service == MAIN and not user:
                    user = self.templates.startup(self.task).user or scripts.ROOT_USER
                scripts.run(guest.service(service), each.command, each.timeout_sec, user)

    def run_tests(
        self, machine: Machine, earlier_logs: list[Part], more_env: Mapping[str, str] | None = None
    ) -> Grade:
        """Put the tests in a VM, run them, and read the reward."""
        guest, started = machine.guest, time.monotonic()
        script = self._place_tests(guest)
        top = trees.folder(0o700 if self._is_private else 0o777)
        guest.write_tree(LOGS, [top, *earlier_logs], self._owner)
        env = variables.expand(self.task, "verifier", self._verifier.env, self.templates.settings)
        command = scripts.command_for(f"{TESTS}/{TEST}", script)
        watch = diagnosis.LimitWatch(machine, self.task, self.templates.settings.vm)
        seconds = self._verifier.timeout_sec
        logged = f"exec >>{LOGS}/{logs.STDOUT} 2>&1; {command}"
        result = scripts.run(guest, logged, seconds, self.user, {**env, **(more_env or {})})
        if result.timed_out:
            grade = Grade(error=f"the grader took over {seconds:g} s")
        else:
            grade = self._read_grade(guest)
        stalls.check(grade, machine, started, self.templates.settings.outage_timeout)
        grade = replace(grade, output=result.output + logs.read_output(guest))
        if self._is_private:
            diagnosis.warn_if_locked_out(self.task, grade)
        return watch.explain(grade)

    def _place_tests(self, guest: GuestClient) -> bytes:
        """Copy the tests over what the template has in their folder, and return their script."""
        top = trees.folder(0o700 if self._is_private else 0o777 if self._owner else 0o755)
        if self.task.has_grader_image():
            with suppress(SandboxFileNotFound):
                script = guest.read_file(f"{TESTS}/{TEST}")
                guest.write_tree(TESTS, [top])
                return script
        if not (entry := self.task.tests.find(TEST)):
            raise InvalidTask(f"neither {self.task.folder} nor its grader's image has {TEST}")
        parts = itertools.chain.from_iterable(
            tests.parts(self.task.folder / name, self.templates.cache)
            for name, tests in self.task.test_folders.items()
        )
        placed = map(_with_test_executable, filter(self._is_for_the_guest, parts))
        guest.write_tree(TESTS, itertools.chain([top], placed))
        is_link = stat.S_ISLNK(entry.mode)
        return guest.read_file(f"{TESTS}/{TEST}") if is_link else entry.data

    # A grader for another format of tasks overrides these four.

    def _artifacts(self, guest: GuestClient) -> list[Artifact]:
        """Return what to take from the policy's VM."""
        return [_ALWAYS_COLLECTED, *self.task.config.artifacts]

    def _after_delivery(self, guest: GuestClient) -> None:
        """Adjust the grader's VM, once it has the artifacts."""

    def _is_for_the_guest(self, part: Part) -> bool:
        """Tell whether a part of the tests is copied to the grader's VM."""
        return True

    def _read_grade(self, guest: GuestClient) -> Grade:
        return logs.read_grade(guest, self._settings.reward_key)


@stalls.again_if_stalled
def grade_with(reward_fn: RewardFn, vm: ManagedVm, task: Task, templates: Templates) -> Grade:
    """Call the user's function on a throw-away fork."""
    try:
        with vm.fork_with(templates.grader_settings(spec_of(task))) as fork:
            started = time.monotonic()
            grade = _as_grade(reward_fn(as_sandbox(fork), task))
            # The function may have closed or suspended its fork, whose waits are then unknown.
            if fork.state() in (State.RUNNING, State.PAUSED):
                with fork.using() as machine:
                    stalls.check(grade, machine, started, templates.settings.outage_timeout)
            return grade
    except POLICY_FAULTS as error:
        return failed(error)


def _as_grade(reward: object) -> Grade:
    if not hasattr(reward, "__float__"):
        raise InvalidArgument(f"reward_fn must return a number, not {reward!r}")
    return from_rewards({"reward": float(reward)})


def failed(error: Exception) -> Grade:
    return Grade(error=f"grading failed: {error}")


def check_workdir(task: TaskSpec, workdir: str) -> None:
    if is_within(workdir or "/", TESTS):
        raise InvalidTask(
            f"{task.folder} has its working folder in {TESTS}, where the grader would not see "
            "the policy's work. Give it another workdir."
        )


def _with_test_executable(part: Part) -> Part:
    return part._replace(mode=part.mode | 0o111) if part.path == TEST else part
