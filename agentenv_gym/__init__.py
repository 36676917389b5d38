"""Gymnasium environments for LLM agents, each a microVM that resets by snapshot and forks.

The names in `__all__` are the public API. Every submodule is private. A name is imported when it is
first used, so that a program does not wait for Ray or Gymnasium unless it needs them.
"""

import importlib
from typing import TYPE_CHECKING

from agentenv_gym import registration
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

if TYPE_CHECKING:
    from agentenv_gym.chat.rollouts import chat_rollouts
    from agentenv_gym.chat.transcript import Transcript
    from agentenv_gym.env import MenuEnv, RecordTrace, ShellEnv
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

_NAMES_BY_MODULE = {
    "chat.rollouts": ["chat_rollouts"],
    "chat.transcript": ["Transcript"],
    "env": ["MenuEnv", "RecordTrace", "ShellEnv"],
    "sandbox": ["AsyncProcess", "AsyncSandbox", "Process", "Result", "Sandbox", "Snapshot"],
    "tasks": ["Grade", "Task", "load_tasks", "split_tasks"],
    "vector": ["AgentVectorEnv", "Rollout", "rollouts"],
}

# Type checkers would take this function to mean that any name exists.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


registration.register_on_import()
