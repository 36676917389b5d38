"""Episodes whose VMs and graders run in a Ray actor, for `placement="cluster"`."""

from contextlib import suppress
from functools import partial

from agentenv_gym.cluster.parcels import portable
from agentenv_gym.cluster.placement import Remote, placement_for
from agentenv_gym.cluster.remote_vm import RemoteVm, ServedVm
from agentenv_gym.episode.episode import Step
from agentenv_gym.episode.series import Series
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import HostError, InvalidState
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.sandbox.sandbox import as_sandbox
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import Task
from agentenv_gym.tasks.environments import memory_mib_of
from agentenv_gym.tasks.grading.grader import RewardFn
from agentenv_gym.tasks.task import spec_of


class RemoteSeries:
    """An `AnySeries` on the cluster. Each new task is placed anew, and only that task travels."""

    def __init__(self, task_set: TaskSet) -> None:
        self._settings, self._reward_fn = task_set.settings, task_set.reward_fn
        self._placement = placement_for(self._settings)
        self._task: Task | None = None
        self._series: Remote[Series] | None = None

    def begin(self, task: Task) -> None:
        if task != self._task:
            self.close()
            make = partial(_series_of, portable(task), self._reward_fn)
            size = memory_mib_of(spec_of(task), self._settings)
            self._series = self._placement.create(make, self._settings, size)
        # Until this has worked, the actor may be a lost one, which the next try must not use.
        self._task = None
        self._remote().call(lambda series: series.begin(series.task_set.tasks[0]))
        self._task = task

    def step(self, action: str) -> Step:
        return self._remote().call(partial(Series.step, action=action))

    def reward(self) -> float:
        return self._remote().call(Series.reward)

    def sandbox(self) -> Sandbox | None:
        if not (self._series and self._task):
            return None
        (served,) = self._series.derive(lambda series: [ServedVm(series.episode.vm)], 1)
        return as_sandbox(RemoteVm(served, self._settings.node))

    def close(self) -> None:
        series, self._series, self._task = self._series, None, None
        if series:
            # The VMs of an actor that is lost have ended with it.
            with suppress(HostError):
                series.call(Series.close)
            series.release()

    def _remote(self) -> Remote[Series]:
        if self._series is None:
            raise InvalidState("the env is closed")
        return self._series


def _series_of(task: Task, reward_fn: RewardFn | None, settings: Settings) -> Series:
    return Series(TaskSet(task, settings, reward_fn=reward_fn))
