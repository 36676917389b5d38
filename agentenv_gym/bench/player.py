"""Playing graded episodes in lockstep, with a clock on every call.

As a script it plays them in a vector env, and prints its timings as JSON. It uses only the public
API of the first release, so another installation's Python can run it too.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import psutil

SUBMIT = "submit"


class Slots(Protocol):
    """Several episodes that are played side by side."""

    def reset(self) -> list[str]:
        """Begin new episodes, and return their tasks."""

    def step(self, actions: list[str]) -> list[float]:
        """Take one action in each, and return the rewards."""


@dataclass(frozen=True)
class Plan:
    """What to play. An episode is a reset, an `ls`, the task's solution and a submission.

    Attributes:
        solutions: The script that solves each task, by its id.
        thinking_seconds: How long the model thinks before each action.
        keywords: Those of `gym.make_vec`, with the tasks' folders.
    """

    solutions: dict[str, str]
    envs: int
    rounds: int
    thinking_seconds: float
    keywords: dict[str, Any]


@dataclass
class Timings:
    """What was played, and how long it took.

    Attributes:
        tasks: The slots' tasks in each round.
        cpu_seconds: The whole host's.
        waits: The seconds that each kind of call has taken in all.
    """

    tasks: list[list[str]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    waits: dict[str, float] = field(default_factory=dict)


def play(slots: Slots, plan: Plan) -> Timings:
    """Play one round off the clock, so that the plan's rounds begin in a steady state."""
    _play_round(slots, plan, Timings())
    timings, started, busy = Timings(), time.perf_counter(), busy_seconds()
    for _ in range(plan.rounds):
        _play_round(slots, plan, timings)
    timings.seconds, timings.cpu_seconds = time.perf_counter() - started, busy_seconds() - busy
    return timings


def busy_seconds() -> float:
    """Return the CPU time that the whole host has used."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


def _play_round(slots: Slots, plan: Plan, timings: Timings) -> None:
    def note(call: str, started: float) -> None:
        timings.waits[call] = timings.waits.get(call, 0) + time.perf_counter() - started

    started = time.perf_counter()
    tasks = slots.reset()
    note("reset", started)
    for call, actions in [
        ("ls", ["ls"] * plan.envs),
        ("solution", [plan.solutions[task] for task in tasks]),
        (SUBMIT, [SUBMIT] * plan.envs),
    ]:
        time.sleep(plan.thinking_seconds)
        started = time.perf_counter()
        rewards = slots.step(actions)
        note(call, started)
    timings.tasks.append(tasks)
    timings.rewards += rewards


class _VectorSlots:
    """A vector env, whose seed draws the tasks."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs

    def reset(self) -> list[str]:
        return list(self._envs.reset()[1]["task_id"])

    def step(self, actions: list[str]) -> list[float]:
        return [float(reward) for reward in self._envs.step(actions)[1]]


def _main(plan: Plan) -> None:
    import gymnasium as gym

    name, mode = "agentenv_gym:AgentEnv/Shell-v0", gym.vector.AutoresetMode.DISABLED
    one = gym.make(name, **plan.keywords)
    # Each task's first reset builds its template.
    for task in plan.solutions:
        one.reset(options={"task": task})
    one.close()
    envs = gym.make_vec(name, plan.envs, autoreset_mode=mode, **plan.keywords)
    try:
        envs.reset(seed=0)
        timings = play(_VectorSlots(envs), plan)
    finally:
        envs.close()
    print(json.dumps(asdict(timings)))


if __name__ == "__main__":
    _main(Plan(**json.loads(sys.argv[1])))
