"""What TRL's asynchronous trainer needs in order to grade side by side, and to mask losses."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from agentenv_gym.integrations.trl.environment import AgentEnv, player_of


class RolloutLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """A `loop_cls` for `AsyncGRPOTrainer`."""

    async def generate_one(
        self, prompt: Any, tools: list[Callable[..., Any]], *arguments: Any, **keywords: Any
    ) -> Any:
        """Grade as a part of the rollout. TRL starts no other while it waits for `get_reward`."""
        rollout = await super().generate_one(prompt, tools, *arguments, **keywords)
        for tool in tools:
            if isinstance(environment := getattr(tool, "__self__", None), AgentEnv):
                await asyncio.wrap_future(player_of(environment).reward())
        return rollout

    def compute_advantages(self, group: Any) -> Any:
        """Leave lost rollouts out. TRL would add their None to a second reward as a zero."""
        for place, scored in enumerate(group.env_rewards):
            if scored == (AgentEnv, None):
                group.rewards[place] = math.nan
        return super().compute_advantages(group)
