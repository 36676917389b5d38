"""Gymnasium environments for LLM agents, each a microVM that resets by snapshot and forks.

The names in `__all__` are the public API. Every submodule is private.
"""

from agentenv_gym.chat import Transcript, chat_rollouts
from agentenv_gym.env import MenuEnv, RecordTrace, ShellEnv, registration
from agentenv_gym.errors import (
    AgentEnvError,
    GuestError,
    HostError,
    IncompatibleSnapshot,
    InvalidArgument,
    InvalidState,
    InvalidTask,
    LimitExceeded,
    SetupError,
    SnapshotNotFound,
)
from agentenv_gym.sandbox import AsyncProcess, AsyncSandbox, Process, Result, Sandbox, Snapshot
from agentenv_gym.tasks import Grade, Task, load_tasks, split_tasks
from agentenv_gym.vector import AgentVectorEnv, Rollout, rollouts

__all__ = [
    "AgentEnvError",
    "AgentVectorEnv",
    "AsyncProcess",
    "AsyncSandbox",
    "Grade",
    "GuestError",
    "HostError",
    "IncompatibleSnapshot",
    "InvalidArgument",
    "InvalidState",
    "InvalidTask",
    "LimitExceeded",
    "MenuEnv",
    "Process",
    "RecordTrace",
    "Result",
    "Rollout",
    "Sandbox",
    "SetupError",
    "ShellEnv",
    "Snapshot",
    "SnapshotNotFound",
    "Task",
    "Transcript",
    "chat_rollouts",
    "load_tasks",
    "rollouts",
    "split_tasks",
]

registration.register()
