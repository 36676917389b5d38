"""One episode after another, behind an interface that is small enough to cross to another node."""

from typing import Protocol

from agentenv_gym.episode.episode import Episode, Step
from agentenv_gym.episode.runner import EpisodeRunner
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.tasks import Task


class AnySeries(Protocol):
    """A `Series`, or the cluster's stand-in for one. A fault of ours may raise `HostError`."""

    def begin(self, task: Task) -> None: ...

    def step(self, action: str) -> Step: ...

    def reward(self) -> float:
        """Grade the episode as it stands, unless it has ended and so has its grade."""

    def sandbox(self) -> Sandbox | None: ...

    def close(self) -> None: ...


class Series:
    """An `AnySeries` whose VMs run in this process."""

    def __init__(self, task_set: TaskSet) -> None:
        self.task_set = task_set
        self._runner = EpisodeRunner(task_set)

    @property
    def episode(self) -> Episode:
        assert self._runner.episode
        return self._runner.episode

    def begin(self, task: Task) -> None:
        self._runner.start(task, next_task=task)

    def step(self, action: str) -> Step:
        return self.episode.step(action)

    def reward(self) -> float:
        self._runner.check_open()
        grade = self.episode.grade() if self.episode.is_running else self.episode.last_grade
        assert grade
        return grade.reward

    def sandbox(self) -> Sandbox | None:
        return self._runner.sandbox

    def close(self) -> None:
        self._runner.close()
