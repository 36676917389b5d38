"""One VM's life: its template, its snapshots and its forks."""

from agentenv_gym.sandbox.result import Result
from agentenv_gym.sandbox.sandbox import Sandbox
from agentenv_gym.sandbox.snapshot import Snapshot

__all__ = ["Result", "Sandbox", "Snapshot"]
