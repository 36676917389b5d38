"""The one Ray that a run's vector envs share. Each would otherwise start and stop its own."""

from contextlib import ExitStack

import pytest


class SharedRay:
    def __init__(self):
        self._running = None

    def start(self):
        """Start Ray, unless it is running."""
        from ray._private.node import Node
        from ray._raylet import persist_port

        from agentenv_gym.cluster import ray_runtime

        # The raylet gives its agents 15 s to name their ports, too little in an emulated KVM host.
        def start_raylet(node, *arguments, original=Node.start_raylet):
            node._ray_params.runtime_env_agent_port = 9001
            for unused in (
                "dashboard_agent_listen_port",
                "metrics_agent_port",
                "metrics_export_port",
            ):
                persist_port(node.get_session_dir_path(), node.node_id, unused, -1)
            original(node, *arguments)

        if self._running is None:
            with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
                patch.setattr(Node, "start_raylet", start_raylet)
                stack.enter_context(ray_runtime.running())
                self._running = stack.pop_all()

    def stop(self):
        running, self._running = self._running, None
        if running:
            release_placements()
            running.close()


def release_placements():
    """A process that has used `placement="cluster"` would keep its Ray until it exits."""
    from agentenv_gym.cluster import placement

    while placement._placements:
        placement._placements.popitem()[1].close()
