"""Playing one environment's rollouts in the background, in this process or on the cluster."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from agentenv_gym.episode.notes import OVER, with_notes
from agentenv_gym.episode.series import AnySeries, Series
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import HostError, InvalidArgument, InvalidState
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.tasks import Task

T = TypeVar("T")


class Player:
    """Plays one episode after another. Its methods return at once, and their jobs keep their order.

    So a batch's VMs work side by side, although TRL turns to its environments one at a time.

    Attributes:
        fault: The fault of ours that has cost the current rollout its reward, if any.
    """

    def __init__(self, task_set: TaskSet) -> None:
        self.fault = ""
        self._task_set = task_set
        self._series = _series_of(task_set)
        self._is_over = self._is_closed = False
        self._start: Future[None] | None = None
        self._last_job: Future[Any] | None = None
        self._reward: Future[float | None] | None = None

    def start(self, task_id: object) -> Task:
        """Begin an episode, and return its task before its VM is up."""
        self._check_open()
        task = self._task_named(task_id)
        self._start, self._reward = self._submit(self._begin, task), None
        return task

    def step(self, command: str) -> Future[str]:
        self._started()
        self._reward = None
        return self._submit(self._step, command)

    def reward(self) -> Future[float | None]:
        """Grade the episode, unless that was done since its last step. A lost one gives None."""
        self._started()
        if self._reward is None:
            self._reward = self._submit(self._grade)
        return self._reward

    def sandbox(self) -> Sandbox:
        self._started().result()
        self._check_open()
        if not (sandbox := self._series.sandbox()):
            raise InvalidState(f"the rollout has no VM: {self.fault}")
        return sandbox

    def close(self) -> None:
        self._is_closed = True
        self._series.close()
        if self._last_job:
            wait([self._last_job])
        # A reset that was under way has left a VM.
        self._series.close()

    def _task_named(self, task_id: object) -> Task:
        if task_id is not None:
            return self._task_set.find(task_id)
        only, *others = self._task_set.tasks
        if others:
            # A draw would give the rollouts of one group different tasks.
            raise InvalidArgument("the dataset needs a column 'task' of ids: see task_dataset()")
        return only

    def _begin(self, task: Task) -> None:
        """Start the episode. As in a vector env, a fault of ours gets one more try."""
        for _ in range(2):
            self.fault, self._is_over = "", False
            with self._noting_faults():
                self._series.begin(task)
                return

    def _step(self, command: str) -> str:
        if self._is_lost() or self._is_over:
            return OVER
        with self._noting_faults():
            step = self._series.step(command)
            self._is_over = step.terminated
            if step.truncated:
                raise HostError(step.info["error"])
            return with_notes(step.observation, step.info, is_over=step.terminated)
        return OVER

    def _grade(self) -> float | None:
        if not self._is_lost():
            with self._noting_faults():
                return self._series.reward()
        return None

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except HostError as error:
            self.fault = str(error)

    def _is_lost(self) -> bool:
        """Tell whether the episode was lost. If its start raised, raise that again.

        TRL shows the model whatever a tool raises, so a broken task stops the training only when
        the reward is asked for.
        """
        self._started().result()
        return bool(self.fault)

    def _started(self) -> Future[None]:
        if self._start is None:
            raise InvalidState("no rollout has begun: call reset()")
        return self._start

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidState("the env is closed")

    def _submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Call a function after those before it. An executor's thread would hold up the exit."""
        earlier, future = [self._last_job] if self._last_job else [], Future[T]()

        def run() -> None:
            wait(earlier)
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        self._last_job = future
        threading.Thread(target=run, name="agentenv-trl", daemon=True).start()
        return future


def _series_of(task_set: TaskSet) -> AnySeries:
    if task_set.settings.placement == "local":
        return Series(task_set)
    # Importing Ray is slow, and VMs in this process do not need it.
    from agentenv_gym.cluster.remote_series import RemoteSeries

    return RemoteSeries(task_set)
