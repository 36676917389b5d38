"""The environments that TRL resets, calls tools on, and asks for rewards."""

import asyncio
import logging
import statistics
from typing import Any, Self

from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.integrations.trl.batch import Batch
from agentenv_gym.integrations.trl.player import Player
from agentenv_gym.sandbox import Sandbox

logger = logging.getLogger(__name__)


class Factory:
    """Makes TRL's environments, which share one set of tasks, and closes their VMs."""

    def __init__(self, task_set: TaskSet) -> None:
        self._task_set = task_set
        self._players: list[Player] = []
        self._is_closed = False

    def __call__(self) -> "AgentEnv":
        player = Player(self._task_set)
        self._players.append(player)
        if self._is_closed:
            player.close()
        return AgentEnv(player)

    def close(self) -> None:
        self._is_closed = True
        for player in self._players:
            player.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type["Factory"], tuple[TaskSet]]:
        """Leave the VMs out of the pickle that the asynchronous trainer sends to its worker."""
        return Factory, (self._task_set,)


class AgentEnv:
    """One of TRL's environments, which plays one rollout at a time.

    TRL makes a tool of each public method but `reset` and `get_reward`, so add no other.
    """

    def __init__(self, player: Player) -> None:
        self._player = player

    @property
    def sandbox(self) -> Sandbox:
        """The rollout's VM, for another reward function to look at."""
        return self._player.sandbox()

    @property
    def env_error(self) -> bool:
        """Whether a fault of ours has cost the rollout its reward. This waits for the grader."""
        return self._player.reward().result() is None

    def reset(self, /, **row: Any) -> str | None:
        """Start the row's task. Return its instruction, unless the prompt has it already."""
        prompt = [message["content"] for message in row.get("prompt") or ()]
        task = self._player.start(row.get("task"))
        if any(task.instruction in _text_of(content) for content in prompt):
            return None
        return f"\n\n{task.instruction}" if prompt and prompt[-1] else task.instruction

    async def bash(self, command: str) -> str:
        """Run a command in a persistent bash shell, and return its output.

        Args:
            command: The command, or a script of several lines.
        """
        return await asyncio.wrap_future(self._player.step(command))

    def get_reward(self) -> float | None:
        """Return the grader's reward, or what leaves a lost rollout without an advantage.

        That is the mean of its group's others if they are known to have ended, and else None. The
        mean is better, because TRL would add None to a second reward as a zero.
        """
        batch = Batch.being_scored(self)
        # TRL asks for a batch's rewards one after another. They are all graded side by side.
        for player in _players(batch.environments if batch else []):
            player.reward()
        if (reward := self._player.reward().result()) is not None:
            return reward
        logger.warning("A rollout was lost, and has no reward of its own: %s", self._player.fault)
        rewards = [player.reward().result() for player in _players(batch.group if batch else [])]
        known = [reward for reward in rewards if reward is not None]
        return statistics.fmean(known) if known else None


def player_of(environment: AgentEnv) -> Player:
    """Open an environment to this package. TRL would make a tool of a method."""
    return environment._player  # noqa: SLF001


def _players(environments: list[object]) -> list[Player]:
    return [player_of(each) for each in environments if isinstance(each, AgentEnv)]


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""
