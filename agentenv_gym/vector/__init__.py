"""The `VectorEnv`, and the pool of Ray actors that runs it. Ray is imported when a pool starts."""

from agentenv_gym.vector.vector_env import AgentVectorEnv, make_shell_envs

__all__ = ["AgentVectorEnv", "make_shell_envs"]
