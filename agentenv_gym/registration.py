"""The ids that `gym.make` and `gym.make_vec` know."""

import gymnasium as gym

SHELL_ID = "AgentEnv/Shell-v0"
MENU_ID = "AgentEnv/Menu-v0"


def register() -> None:
    for name, kind in (SHELL_ID, "Shell"), (MENU_ID, "Menu"):
        if name not in gym.registry:
            gym.register(
                name,
                entry_point=f"agentenv_gym.env:{kind}Env",
                vector_entry_point=f"agentenv_gym.vector:make_{kind.lower()}_envs",
                # A menu's first observation may be drawn in the guest, which no seed reaches.
                nondeterministic=name == MENU_ID,
                # The env makes these checks itself, and raises our own errors.
                order_enforce=False,
                disable_env_checker=True,
            )
