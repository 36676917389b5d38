"""Language models as policies: their conversations with an env, and what is kept of those."""

from agentenv_gym.chat.rollouts import chat_rollouts
from agentenv_gym.chat.transcript import Transcript

__all__ = ["Transcript", "chat_rollouts"]
