"""One episode at a time, as a Gymnasium `Env`."""

from agentenv_gym.env.shell_env import ShellEnv
from agentenv_gym.env.trace import RecordTrace

__all__ = ["RecordTrace", "ShellEnv"]
