"""Rewards, computed where the policy cannot reach."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from agentenv_gym.errors import (
    GuestError,
    InvalidArgument,
    InvalidTask,
    LimitExceeded,
    SandboxOSError,
)
from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox import Sandbox, files
from agentenv_gym.sandbox.files import Entry
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import scripts, variables
from agentenv_gym.tasks.config import ARTIFACTS, LOGS, TESTS, Artifact
from agentenv_gym.tasks.grade import Grade, from_rewards, read_reward
from agentenv_gym.tasks.task import Task
from agentenv_gym.tasks.templates import Templates

logger = logging.getLogger(__name__)

RewardFn = Callable[[Sandbox, Task], float]
Artifacts = dict[str, list[Entry]]

# What a policy can bring about. It must cost the reward, and never pass for a fault of ours.
POLICY_FAULTS = (GuestError, LimitExceeded, SandboxOSError)

_TEST = "test.sh"
_ALWAYS_COLLECTED = Artifact(source=ARTIFACTS)
_MAX_ARTIFACT_ENTRIES, _MAX_ARTIFACT_BYTES = 5000, 64 << 20
_MAX_LOG_ENTRIES, _MAX_LOG_BYTES = 200, 16 << 20


def check_gradable(task: Task, settings: Settings) -> None:
    verifier = task._config.verifier
    variables.expand(task, "verifier", verifier.env, settings)
    if not ((task._folder / "tests" / _TEST).is_file() or task._has_own_grader()):
        raise InvalidTask(f"{task._folder} has no tests/{_TEST}. Add one, or pass reward_fn.")
    if not verifier.is_separate:
        _warn_of_shared_grading()


def grade(sandbox: Sandbox, task: Task, templates: Templates) -> Grade:
    """Run the task's tests. `sandbox` is left as it was."""
    try:
        if not task._config.verifier.is_separate:
            return _grade_in_a_fork(sandbox, task, templates)
        artifacts = collect(sandbox, task)
    except POLICY_FAULTS as error:
        return Grade(error=f"grading failed: {error}")
    return judge(artifacts, task, templates)


def collect(sandbox: Sandbox, task: Task) -> Artifacts:
    limits = _MAX_ARTIFACT_ENTRIES, _MAX_ARTIFACT_BYTES
    with sandbox._using() as machine:
        return {
            each.source: files.read_tree(machine, each.source, *limits, each.exclude)
            for each in (_ALWAYS_COLLECTED, *task._config.artifacts)
        }


def judge(artifacts: Artifacts, task: Task, templates: Templates) -> Grade:
    """Run the tests in a fresh VM, which gets nothing from the policy but the artifacts."""
    with templates.start_grader(task) as grader, grader._using() as machine:
        try:
            machine.call(wire.Remove(LOGS), wire.Done)
            for path, entries in artifacts.items():
                files.replace_tree(machine, path, entries)
            return _run_tests(machine, task, templates)
        except POLICY_FAULTS as error:
            return Grade(error=f"grading failed: {error}")


def grade_with(reward_fn: RewardFn, sandbox: Sandbox, task: Task) -> Grade:
    """Call the user's function on a throw-away fork."""
    try:
        with sandbox._fork_with(sandbox._settings.for_grader()) as fork:
            reward: object = reward_fn(fork, task)
    except POLICY_FAULTS as error:
        return Grade(error=f"grading failed: {error}")
    if not hasattr(reward, "__float__"):
        raise InvalidArgument(f"reward_fn must return a number, not {reward!r}")
    return from_rewards({"reward": float(reward)})


def _grade_in_a_fork(sandbox: Sandbox, task: Task, templates: Templates) -> Grade:
    with sandbox._fork_with(templates.settings.for_grader()) as fork, fork._using() as machine:
        machine.call(wire.Seclude(f"{TESTS}:{LOGS}"), wire.Done)
        return _run_tests(machine, task, templates)


def _run_tests(machine: Machine, task: Task, templates: Templates) -> Grade:
    verifier, user, tests = task._config.verifier, templates.grader_user(task), task._files("tests")
    # Only root can run the policy's code as somebody else, so only root has anything to hide.
    mode = 0o700 if user.partition(":")[0] in ("root", scripts.ROOT_USER) else 0o777
    files.write_tree(machine, TESTS, [Entry("", mode, None), *tests])
    files.write_tree(machine, LOGS, [Entry("", mode, None)])
    env = variables.expand(task, "verifier", verifier.env, templates.settings)
    command = scripts.command_for(TESTS, _TEST, tests)
    result = scripts.run(machine, command, verifier.timeout_sec, user, env)
    if result.timed_out:
        return Grade(output=result.output, error=f"the grader took over {verifier.timeout_sec:g} s")
    logs = files.read_tree(machine, LOGS, _MAX_LOG_ENTRIES, _MAX_LOG_BYTES)
    left = {entry.path: entry.data for entry in logs if entry.data is not None}
    return replace(read_reward(left), output=result.output, files=left)


@functools.cache
def _warn_of_shared_grading() -> None:
    logger.warning(
        "Some tasks are graded in a fork of the policy's VM, with the programs that it left "
        'there, so it can tamper. To stop that, set environment_mode = "separate" under '
        "[verifier] and list the artifacts."
    )
