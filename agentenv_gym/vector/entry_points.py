"""What `gym.make_vec` calls."""

import functools
from contextlib import closing
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.registration import MENU_ID, SHELL_ID, register
from agentenv_gym.sandbox.arguments import count
from agentenv_gym.vector.slot import core_of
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

    def env_fn() -> AnyEnv:
        register(gym)
        return gym.make(env_id, **keywords)

    if keywords.get("tasks") is not None:
        # The tasks are read and chosen here, once, so that every slot has the same tests.
        with closing(env_fn()) as env:
            keywords |= {"tasks": runner_of(core_of(env)).task_set.tasks}
        keywords |= {"include": None, "exclude": None}
    return AgentVectorEnv(env_fn, num_envs, autoreset_mode=autoreset_mode)


make_shell_envs = functools.partial(_make_envs, SHELL_ID)
make_menu_envs = functools.partial(_make_envs, MENU_ID)
