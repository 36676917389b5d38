"""The ids that `gym.make` and `gym.make_vec` know."""

import gymnasium as gym

SHELL_ID = "AgentEnv/Shell-v0"


def register() -> None:
    if SHELL_ID not in gym.registry:
        gym.register(
            SHELL_ID,
            entry_point="agentenv_gym.env:ShellEnv",
            vector_entry_point="agentenv_gym.vector:make_shell_envs",
            # The env makes these checks itself, and raises our own errors.
            order_enforce=False,
            disable_env_checker=True,
        )
