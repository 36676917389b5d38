"""Rewards, computed where the policy cannot reach."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from agentenv_gym.errors import (
    GuestError,
    InvalidArgument,
    InvalidTask,
    LimitExceeded,
    SandboxOSError,
)
from agentenv_gym.sandbox import Sandbox, files
from agentenv_gym.sandbox.files import Entry
from agentenv_gym.tasks.config import LOGS, TESTS
from agentenv_gym.tasks.task import Task
from agentenv_gym.tasks.templates import Templates

RewardFn = Callable[[Sandbox, Task], float]

_ARTIFACT_LIMITS = {"max_entries": 5000, "max_bytes": 64 << 20}
_LOG_LIMITS = {"max_entries": 200, "max_bytes": 16 << 20}
_PRIVATE_FOLDER = Entry("", 0o700, None)
# What a policy can bring about. It must cost the reward, and never pass for a fault of ours.
_POLICY_FAULTS = (GuestError, LimitExceeded, SandboxOSError)


@dataclass(frozen=True)
class Grade:
    """A grader's verdict.

    Attributes:
        reward: The number that the episode earns. It is 0.0 when there is an error.
        rewards: Every named reward that the grader gave.
        output: What the grader printed.
        files: What it left in /logs/verifier, by relative path.
        error: Why there is no reward, or empty.
    """

    reward: float = 0.0
    rewards: Mapping[str, float] = field(default_factory=dict)
    output: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    error: str = ""


def check_gradable(task: Task) -> None:
    if task._config.verifier.environment_mode != "separate":
        raise InvalidTask(
            f"{task._folder / 'task.toml'}: this release grades only in a separate VM. Set "
            'environment_mode = "separate" under [verifier] and list artifacts, or pass reward_fn.'
        )
    if not (task._folder / "tests" / "test.sh").is_file():
        raise InvalidTask(f"{task._folder} has no tests/test.sh. Add one, or pass reward_fn.")


def grade_separately(sandbox: Sandbox, task: Task, templates: Templates) -> Grade:
    """Run the task's tests in a fresh VM, which gets nothing from `sandbox` but the artifacts."""
    try:
        with sandbox._using() as machine:
            artifacts = {
                path: files.read_tree(machine, path, **_ARTIFACT_LIMITS)
                for path in task._config.artifacts
            }
    except _POLICY_FAULTS as error:
        return Grade(error=f"cannot collect the artifacts: {error}")
    with templates.start(task) as grader:
        try:
            return _run_tests(grader, task, artifacts)
        except _POLICY_FAULTS as error:
            return Grade(error=f"grading failed: {error}")


def grade_with(reward_fn: RewardFn, sandbox: Sandbox, task: Task) -> Grade:
    """Call the user's function on a throw-away fork."""
    try:
        with sandbox.fork(1)[0] as fork:
            reward: object = reward_fn(fork, task)
    except _POLICY_FAULTS as error:
        return Grade(error=f"grading failed: {error}")
    if not hasattr(reward, "__float__"):
        raise InvalidArgument(f"reward_fn must return a number, not {reward!r}")
    return _checked({"reward": float(reward)})


def _run_tests(grader: Sandbox, task: Task, artifacts: dict[str, list[Entry]]) -> Grade:
    verifier = task._config.verifier
    trees = artifacts | {TESTS: [_PRIVATE_FOLDER, *task._files("tests")], LOGS: [_PRIVATE_FOLDER]}
    with grader._using() as machine:
        for path, entries in trees.items():
            files.replace_tree(machine, path, entries)
        result = grader.run(f"bash {TESTS}/test.sh", env=verifier.env, timeout=verifier.timeout_sec)
        if result.timed_out:
            error = f"the grader took over {verifier.timeout_sec:g} s"
            return Grade(output=result.output, error=error)
        logs = files.read_tree(machine, LOGS, **_LOG_LIMITS)
    left = {entry.path: entry.data for entry in logs if entry.data is not None}
    return replace(_read_reward(left), output=result.output, files=left)


def _read_reward(logs: Mapping[str, bytes]) -> Grade:
    name = "reward.json" if "reward.json" in logs else "reward.txt"
    if name not in logs:
        return Grade(error=f"the grader left neither reward.json nor reward.txt in {LOGS}")
    try:
        value = json.loads(logs[name]) if name == "reward.json" else float(logs[name])
        rewards = value if isinstance(value, dict) else {"reward": value}
        if all(isinstance(number, numbers.Real) for number in rewards.values()):
            return _checked({key: float(number) for key, number in rewards.items()})
    except (ValueError, OverflowError, RecursionError):
        pass
    return Grade(error=f"the grader's {name} holds no reward: {logs[name][:100]!r}")


def _checked(rewards: dict[str, float]) -> Grade:
    if not all(map(math.isfinite, rewards.values())):
        return Grade(error=f"a reward is not finite: {rewards!r:.200}")
    if "reward" not in rewards and len(rewards) != 1:
        return Grade(rewards=rewards, error=f"none of {list(rewards)!r:.200} is named 'reward'")
    return Grade(rewards.get("reward", next(iter(rewards.values()))), rewards)
