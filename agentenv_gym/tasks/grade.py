"""A grader's verdict, and how it is read from what the grader leaves."""

import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

REWARD_JSON, REWARD_TEXT = "reward.json", "reward.txt"

_DEFAULT_KEY = "reward"


@dataclass(frozen=True)
class Grade:
    """A grader's verdict.

    Attributes:
        reward: The number that the episode earns. It is 0.0 when there is an error.
        rewards: Every named reward that the grader gave.
        output: What the grader printed.
        files: What it left in /logs/verifier, by relative path. Past a limit, they are cut.
        error: Why there is no reward, or which of our limits may have caused a 0. Else empty.
        undone: The paths at which guarded grading undid the policy's changes, 1,000 at most.
    """

    reward: float = 0.0
    rewards: Mapping[str, float] = field(default_factory=dict)
    output: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    error: str = ""
    undone: tuple[str, ...] = ()


def from_file(name: str, data: bytes, key: str | None) -> Grade:
    """Read reward.json or reward.txt."""
    unreadable = Grade(error=f"the grader's {name} holds no reward: {data[:100]!r}")
    try:
        value = json.loads(data) if name == REWARD_JSON else float(data)
        rewards = value if isinstance(value, dict) else {_DEFAULT_KEY: value}
        if rewards and all(isinstance(number, numbers.Real) for number in rewards.values()):
            return from_rewards({each: float(number) for each, number in rewards.items()}, key)
    except (ValueError, OverflowError, RecursionError):
        return unreadable
    return unreadable


def from_rewards(rewards: dict[str, float], key: str | None = None) -> Grade:
    """Pick the reward that counts. A grader that gives one plain reward needs no key."""
    if not all(map(math.isfinite, rewards.values())):
        return Grade(error=f"a reward is not finite: {rewards!r:.200}")
    if len(rewards) == 1 and (key is None or _DEFAULT_KEY in rewards):
        return Grade(next(iter(rewards.values())), rewards)
    key = key or _DEFAULT_KEY
    if key not in rewards:
        problem = f"none of {list(rewards)!r:.200} is named {key!r}"
        return Grade(rewards=rewards, error=f"{problem}: set reward_key to the one that counts")
    return Grade(rewards[key], rewards)
