"""A grader's verdict, and how it is read from what the grader leaves."""

import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

from agentenv_gym.tasks.config import LOGS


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


def read_reward(logs: Mapping[str, bytes]) -> Grade:
    name = "reward.json" if "reward.json" in logs else "reward.txt"
    if name not in logs:
        return Grade(error=f"the grader left neither reward.json nor reward.txt in {LOGS}")
    try:
        value = json.loads(logs[name]) if name == "reward.json" else float(logs[name])
        rewards = value if isinstance(value, dict) else {"reward": value}
        if all(isinstance(number, numbers.Real) for number in rewards.values()):
            return from_rewards({key: float(number) for key, number in rewards.items()})
    except (ValueError, OverflowError, RecursionError):
        pass
    return Grade(error=f"the grader's {name} holds no reward: {logs[name][:100]!r}")


def from_rewards(rewards: dict[str, float]) -> Grade:
    if not all(map(math.isfinite, rewards.values())):
        return Grade(error=f"a reward is not finite: {rewards!r:.200}")
    if "reward" not in rewards and len(rewards) != 1:
        return Grade(rewards=rewards, error=f"none of {list(rewards)!r:.200} is named 'reward'")
    return Grade(rewards.get("reward", next(iter(rewards.values()))), rewards)
