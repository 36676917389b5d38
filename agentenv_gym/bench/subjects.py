"""What the benchmark drives: our env, and the things that it is compared with."""

import time
from abc import ABC, abstractmethod

from agentenv_gym.env import ShellEnv
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.errors import HostError

OURS, FLOOR, PODMAN, SWE_REX = "agentenv-gym", "bare VMM", "podman", "SWE-ReX"
BASELINE = "baseline"
"""Another installation of ours, such as an earlier release."""
TASK = "count-errors"

_STANDBY_SECONDS = 600.0


class Subject(ABC):
    """Something that the benchmark times. It plays one episode at a time."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def step(self, command: str) -> str:
        """Run a command, and return its output. If it fails, raise `HostError`."""

    @abstractmethod
    def close(self) -> None: ...

    def snapshot(self) -> object:
        raise NotImplementedError

    def think(self) -> None:  # noqa: B027
        """Do, off the clock, what could be done while a model thinks before the next reset."""


class Ours(Subject):
    """One of our envs, without Ray."""

    def __init__(self, env: ShellEnv) -> None:
        self.env = env

    def reset(self) -> None:
        self.env.reset(options={"task": TASK})

    def step(self, command: str) -> str:
        output, _, _, _, info = self.env.step(command)
        if info["exit_code"]:
            raise HostError(f"{command!r} failed in the benchmark: {info['error'] or output}")
        return output

    def snapshot(self) -> object:
        return self.env.snapshot()

    def think(self) -> None:
        deadline = time.monotonic() + _STANDBY_SECONDS
        while runner_of(self.env).is_prefetching:
            if time.monotonic() > deadline:
                raise HostError("no standby was started: this host has no CPU or memory to spare")
            time.sleep(0.1)

    def close(self) -> None:
        self.env.close()
