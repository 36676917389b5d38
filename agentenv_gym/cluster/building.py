"""Building tasks on all the nodes of a Ray cluster."""

import collections
from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import methodcaller

from agentenv_gym.cluster import ray_runtime
from agentenv_gym.cluster.driver_environment import with_own_paths
from agentenv_gym.cluster.nodes import Cluster
from agentenv_gym.cluster.pool import ActorLost, PendingCalls, Pool
from agentenv_gym.settings import Settings
from agentenv_gym.tasks.building import Builder
from agentenv_gym.tasks.format.spec import TaskSpec


def build_all(
    tasks: Sequence[TaskSpec], settings: Settings, at_a_time: int | None
) -> Iterator[tuple[TaskSpec, str]]:
    """Yield each task as it is done, with why it failed. One whose node dies gets a second try."""
    with ray_runtime.running():
        size = min(at_a_time or int(Cluster(settings).cpus()), len(tasks))
        one_each = settings.model_copy(update={"vms_per_actor": 1})
        with closing(Pool(_builder, [settings] * size, one_each)) as pool:
            yield from _share_out(tasks, pool, size)


def _builder(drivers: Settings) -> Builder:
    return Builder(with_own_paths(drivers))


def _share_out(
    tasks: Sequence[TaskSpec], pool: Pool[Builder, Settings], size: int
) -> Iterator[tuple[TaskSpec, str]]:
    waiting, free = collections.deque(tasks), list(range(size))
    running: dict[PendingCalls, TaskSpec] = {}
    tried_again: set[TaskSpec] = set()
    while waiting or running:
        while waiting and free:
            task = waiting.popleft()
            (sent,) = pool.submit({free.pop(): methodcaller("build", task)}, batched=False)
            running[sent] = task
        for sent in pool.answered(running, timeout=None):
            task, ((slot, outcome),) = running.pop(sent), pool.outcomes_of(sent).items()
            free.append(slot)
            if not isinstance(outcome.error, ActorLost):
                yield task, outcome.get()
            elif task in tried_again:
                yield task, str(outcome.error)
            else:
                tried_again.add(task)
                waiting.append(task)
