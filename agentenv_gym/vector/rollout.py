"""Playing whole episodes with any policy, each slot at its own pace."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gymnasium.vector.utils import iterate

from agentenv_gym.errors import GuestError, HostError
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.arguments import count
from agentenv_gym.vector import batches
from agentenv_gym.vector.slot import Transition
from agentenv_gym.vector.vector_env import AgentVectorEnv, check_ready_for_rollouts, dispatcher_of

Policy = Callable[[Any], Any]


@dataclass(frozen=True)
class Rollout:
    """The record of one played episode.

    Attributes:
        observations: One more than there are actions, starting with that of the reset.
        actions: What the policy chose.
        rewards: One for each action.
        info: The last one. Leave the episode out of training if it has `env_error`.
    """

    observations: tuple[Any, ...] = ()
    actions: tuple[Any, ...] = ()
    rewards: tuple[float, ...] = ()
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Group:
    """Episodes with a common beginning. It has one until that one is snapshotted as `fork`."""

    size: int = 1
    fork: Snapshot | None = None
    finished: list[Rollout] = field(default_factory=list)


def rollouts(
    envs: AgentVectorEnv,
    policy: Policy,
    groups: int,
    *,
    group_size: int = 1,
    prefix_steps: int = 0,
    options: Mapping[str, Any] | None = None,
) -> Iterator[list[Rollout]]:
    """Play groups of episodes, and yield each group as soon as it is whole.

    Args:
        envs: An idle vector env with `AutoresetMode.DISABLED`.
        policy: Maps a batch of observations, from whichever slots are ready, to their actions.
        groups: How many to play.
        group_size: Episodes in a group. They are forks of one that has taken `prefix_steps`
            steps. If that one has ended by then, it is the whole group.
        prefix_steps: Steps that a group's episodes have in common.
        options: For the reset that each group begins with.
    """
    check_ready_for_rollouts(envs, "rollouts")
    size, prefix = count(group_size, "group_size", least=1), count(prefix_steps, "prefix_steps")
    return _Player(envs, policy, size, prefix).play(count(groups, "groups"), dict(options or {}))


class _Player:
    """The state of one call of `rollouts`: what each slot plays, and which branches wait."""

    def __init__(self, envs: AgentVectorEnv, policy: Policy, size: int, prefix_steps: int) -> None:
        self._envs, self._dispatcher, self._policy = envs, dispatcher_of(envs), policy
        self._size, self._prefix_steps = size, prefix_steps
        self._playing: dict[int, tuple[_Group, Rollout]] = {}
        self._branches: deque[tuple[_Group, Rollout]] = deque()
        self._resetting: set[int] = set()
        self._forks: set[Snapshot] = set()

    def play(self, groups: int, options: dict[str, Any]) -> Iterator[list[Rollout]]:
        try:
            while groups or self._branches or self._playing:
                for slot in set(range(self._envs.num_envs)) - self._playing.keys():
                    if self._branches:
                        group, prefix = self._branches.popleft()
                        self._begin(slot, group, prefix, {"snapshot": group.fork})
                    elif groups:
                        groups -= 1
                        self._begin(slot, _Group(), Rollout(), options)
                yield from self._advance()
        finally:
            if not self._envs.closed:
                self._dispatcher.drain(self._dispatcher.busy_slots())
            for snapshot in self._forks:
                snapshot.delete()

    def _begin(self, slot: int, group: _Group, prefix: Rollout, options: dict[str, Any]) -> None:
        self._envs.send_reset([slot], options)
        self._playing[slot] = group, prefix
        self._resetting.add(slot)

    def _advance(self) -> list[list[Rollout]]:
        """Take what is ready, set its slots going again, and return the groups that are whole."""
        whole, waiting = [], {}
        for slot in self._envs.recv()[4]["env_id"].tolist():
            transition = self._dispatcher.last(slot)
            group, rollout = self._record(slot, transition)
            if transition.is_last:
                del self._playing[slot]
                group.finished.append(rollout)
                if len(group.finished) == group.size:
                    whole.append(self._close(group))
            else:
                if group.size < self._size and len(rollout.actions) == self._prefix_steps:
                    self._branch(slot, group, rollout)
                waiting[slot] = transition
        if waiting:
            self._act(waiting)
        return whole

    def _record(self, slot: int, seen: Transition) -> tuple[_Group, Rollout]:
        group, rollout = self._playing[slot]
        is_step = slot not in self._resetting
        self._resetting.discard(slot)
        # A branch begins by seeing the end of its prefix again.
        if is_step or not rollout.observations:
            rewards = (*rollout.rewards, seen.reward) if is_step else ()
            observations = *rollout.observations, seen.observation
            rollout = replace(rollout, observations=observations, rewards=rewards)
        self._playing[slot] = group, replace(rollout, info=seen.info)
        return self._playing[slot]

    def _branch(self, slot: int, group: _Group, prefix: Rollout) -> None:
        # If the VM has been lost, its next step says so, and is the whole group.
        with suppress(GuestError, HostError):
            (group.fork,) = self._envs.snapshot([slot])
            self._forks.add(group.fork)
            group.size = self._size
            self._branches += [(group, prefix)] * (self._size - 1)

    def _act(self, waiting: dict[int, Transition]) -> None:
        space = self._envs.single_observation_space
        actions = self._policy(batches.observations(space, list(waiting.values())))
        self._envs.send(actions, waiting)
        for slot, action in zip(waiting, iterate(self._envs.action_space, actions), strict=True):
            group, rollout = self._playing[slot]
            self._playing[slot] = group, replace(rollout, actions=(*rollout.actions, action))

    def _close(self, group: _Group) -> list[Rollout]:
        if group.fork:
            self._forks.remove(group.fork)
            group.fork.delete()
        return group.finished
