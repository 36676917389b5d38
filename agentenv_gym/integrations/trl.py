"""Environments and datasets for TRL's `GRPOTrainer`.

TRL resets and scores a batch's environments one after another. So that their VMs work side by side,
a reset returns before its VM is up, and the first request for a reward has the whole batch graded.
"""

import asyncio
import copy
import logging
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from agentenv_gym.env import ShellEnv
from agentenv_gym.errors import HostError, InvalidArgument, InvalidState
from agentenv_gym.integrations.extras import require
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.tasks import Task, load_tasks
from agentenv_gym.tasks.suites import Tasks

if TYPE_CHECKING:
    from datasets import Dataset

require("trl", "trl", "datasets")

__all__ = ["environment_factory", "task_dataset"]

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OVER = "The episode is over."


def environment_factory(tasks: Tasks = "shell-basics", **keywords: Any) -> "Factory":
    """Return what `GRPOTrainer` takes as `environment_factory`. Keywords are `gym.make`'s.

    Its VMs end when it is closed, or else with the process.
    """
    return Factory(ShellEnv(tasks, **keywords))


def task_dataset(
    tasks: Tasks = "shell-basics", system: str | None = None, **keywords: Any
) -> "Dataset":
    """Return a row for each task: `task` is its id, and `prompt` a chat with its instruction.

    Keywords are those of `load_tasks`.
    """
    from datasets import Dataset

    opening = [{"role": "system", "content": system}] if system else []
    return Dataset.from_list(
        [
            {"task": task.id, "prompt": [*opening, {"role": "user", "content": task.instruction}]}
            for task in load_tasks(tasks, **keywords)
        ]
    )


class Factory:
    """Makes environments, and knows which of them are playing the same batch."""

    def __init__(self, model: ShellEnv) -> None:
        self._model = model
        self._made: list[AgentEnv] = []
        self._batch: list[AgentEnv] = []
        self._is_scoring = False

    def __call__(self) -> "AgentEnv":
        self._made.append(AgentEnv(copy.deepcopy(self._model), self))
        return self._made[-1]

    def close(self) -> None:
        self._model.close()
        for environment in self._made:
            environment._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _join(self, environment: "AgentEnv") -> None:
        others = [] if self._is_scoring else [x for x in self._batch if x is not environment]
        self._batch, self._is_scoring = [*others, environment], False

    def _grade_batch(self) -> list["AgentEnv"]:
        self._is_scoring = True
        for environment in self._batch:
            environment._graded()
        return self._batch


class AgentEnv:
    """One rollout at a time. TRL makes a tool of each public method but its own two."""

    def __init__(self, env: ShellEnv, factory: Factory) -> None:
        self._env, self._factory = env, factory
        self._group: tuple[str, str] | None = None
        self._start: Future[None] | None = None
        self._latest: Future[Any] | None = None
        self._reward: Future[float | None] | None = None
        self._fault = ""

    @property
    def sandbox(self) -> Sandbox:
        """The rollout's VM, for another reward function to look at."""
        self._started().result()
        return self._env.sandbox

    @property
    def env_error(self) -> bool:
        """Whether a fault of ours has cost the rollout its reward. This waits for the grader."""
        return self._graded().result() is None

    def reset(self, /, **row: Any) -> str | None:
        """Start the row's task. Return its instruction, unless the prompt has it already."""
        self._env._check_open()
        task = self._task_of(row)
        prompt = [message["content"] for message in row.get("prompt") or ()]
        self._group = task.id, repr(prompt)
        self._start, self._reward = self._in_turn(self._begin, task), None
        self._factory._join(self)
        if any(task.instruction in _text_of(content) for content in prompt):
            return None
        return f"\n\n{task.instruction}" if prompt and prompt[-1] else task.instruction

    async def bash(self, command: str) -> str:
        """Run a command in a persistent bash shell, and return its output.

        Args:
            command: The command, or a script of several lines.
        """
        self._started()
        self._reward = None
        return await asyncio.wrap_future(self._in_turn(self._step, command))

    def get_reward(self) -> float | None:
        """Return the grader's reward. After an `env_error`, it is the mean of the group's others.

        That leaves the rollout no advantage. TRL would add None to a second reward as a zero.
        """
        batch = self._factory._grade_batch()
        if (reward := self._graded().result()) is not None:
            return reward
        logger.warning("A rollout was lost, and gets its group's mean reward: %s", self._fault)
        rewards = [other._graded().result() for other in batch if other._group == self._group]
        known = [reward for reward in rewards if reward is not None]
        return statistics.fmean(known) if known else None

    def _task_of(self, row: dict[str, Any]) -> Task:
        if row.get("task") is not None:
            return self._env._task(row["task"])
        only, *others = self._env._tasks.values()
        if others:
            # A draw would give the rollouts of one group different tasks.
            raise InvalidArgument("the dataset needs a column 'task' of ids: see task_dataset()")
        return only

    def _begin(self, task: Task) -> None:
        self._fault = ""
        with suppress(HostError):
            self._env.reset(options={"task": task})
            return
        try:
            self._env.reset(options={"task": task})
        except HostError as error:
            self._fault = str(error)

    def _step(self, command: str) -> str:
        self._started().result()
        if self._fault or not self._env._is_running:
            return _OVER
        output, _, terminated, _, info = self._env.step(command)
        if info["env_error"]:
            self._fault = info["error"]
        notes = [
            "The command timed out." * info["timed_out"],
            f"Exit code {info['exit_code']}." * (info["exit_code"] > 0),
            _OVER * (terminated or info["env_error"]),
        ]
        if not any(notes):
            return output
        return "\n".join(filter(None, [output.removesuffix("\n"), *notes]))

    def _grade(self) -> float | None:
        # TRL shows the model whatever a tool raises. From here, a broken task stops the training.
        self._started().result()
        if self._fault:
            return None
        try:
            grade = self._env.grade() if self._env._is_running else self._env.last_grade
        except HostError as error:
            self._fault = str(error)
            return None
        assert grade
        return grade.reward

    def _graded(self) -> Future[float | None]:
        self._started()
        if self._reward is None:
            self._reward = self._in_turn(self._grade)
        return self._reward

    def _started(self) -> Future[None]:
        if self._start is None:
            raise InvalidState("no rollout has begun: call reset()")
        return self._start

    def _close(self) -> None:
        self._env.close()
        if self._latest:
            wait([self._latest])
        # A reset that was under way has left a VM.
        self._env.close()

    def _in_turn(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Call a function after those before it. An executor's thread would hold up the exit."""
        earlier, future = [self._latest] if self._latest else [], Future[T]()

        def run() -> None:
            wait(earlier)
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        self._latest = future
        threading.Thread(target=run, name="agentenv-trl", daemon=True).start()
        return future


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""
