"""What `gym.make_vec` calls."""

import functools
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from agentenv_gym.env.registration import MENU_ID, SHELL_ID, register
from agentenv_gym.sandbox.arguments import count
from agentenv_gym.tasks import load_tasks
from agentenv_gym.vector.vector_env import AgentVectorEnv
from agentenv_gym.vector.wrapper_state import AnyEnv


def _make_envs(
    env_id: str,
    num_envs: int,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    **keywords: Any,
) -> AgentVectorEnv:
    if max_episode_steps not in (None, -1):
        keywords["max_episode_steps"] = count(max_episode_steps, "max_episode_steps", least=1)
    if keywords.get("tasks") is not None:
        # Read once, and not again in each slot.
        keywords["tasks"] = load_tasks(keywords["tasks"])

    def env_fn() -> AnyEnv:
        register()
        return gym.make(env_id, **keywords)

    return AgentVectorEnv(env_fn, num_envs, autoreset_mode=autoreset_mode)


make_shell_envs = functools.partial(_make_envs, SHELL_ID)
make_menu_envs = functools.partial(_make_envs, MENU_ID)
