"""Environments and datasets for TRL's GRPO trainers. See docs/libraries/trl.md."""

from typing import TYPE_CHECKING, Any, Unpack

from agentenv_gym.env.shell_env import EnvKeywords, ShellEnv, runner_of
from agentenv_gym.integrations.extras import require
from agentenv_gym.integrations.trl.environment import AgentEnv as AgentEnv
from agentenv_gym.integrations.trl.environment import Factory
from agentenv_gym.tasks import load_tasks
from agentenv_gym.tasks.suites import Tasks

if TYPE_CHECKING:
    from datasets import Dataset

    from agentenv_gym.integrations.trl.rollout_loop import RolloutLoop

require("trl", "trl", "datasets")

__all__ = ["RolloutLoop", "environment_factory", "task_dataset"]


def environment_factory(tasks: Tasks = "shell-basics", **keywords: Unpack[EnvKeywords]) -> Factory:
    """Return what TRL's trainers take as `environment_factory`. Keywords are `gym.make`'s.

    Its VMs end when it is closed, or else with the process.
    """
    return Factory(runner_of(ShellEnv(tasks, **keywords)).task_set)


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


def __getattr__(name: str) -> object:
    # It derives from a class of TRL's, which takes seconds to import.
    if name == "RolloutLoop":
        from agentenv_gym.integrations.trl.rollout_loop import RolloutLoop

        return RolloutLoop
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
