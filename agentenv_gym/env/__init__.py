"""One episode at a time, as a Gymnasium `Env`."""

from agentenv_gym.env.shell_env import ShellEnv

__all__ = ["ShellEnv"]
