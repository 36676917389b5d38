"""`AgentEnv/Shell-v0`: an action is a bash script, and the observation is its output."""

import copy
from collections.abc import Mapping
from typing import Any, Self, Unpack

import gymnasium as gym
import numpy as np

from agentenv_gym.cluster import driver_environment
from agentenv_gym.env.spaces import AnyText
from agentenv_gym.episode.episode import MAX_REFUSAL_LENGTH, Episode
from agentenv_gym.episode.runner import EpisodeRunner
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import InvalidArgument, InvalidState, suggest
from agentenv_gym.host.text import printable
from agentenv_gym.keywords import SettingKeywords
from agentenv_gym.sandbox import Sandbox, Snapshot, arguments
from agentenv_gym.sandbox.idling import usage
from agentenv_gym.sandbox.idling.stats import Stats
from agentenv_gym.sandbox.result import MAX_MARKER_LENGTH
from agentenv_gym.sandbox.snapshot import find
from agentenv_gym.sandbox.stored_snapshot import StoredSnapshot
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import Grade, Task
from agentenv_gym.tasks.grading.grader import RewardFn
from agentenv_gym.tasks.suites import Globs, Tasks
from agentenv_gym.tasks.task import spec_of

OWN_ATTRIBUTES = frozenset(
    {"_episode_runner", "_np_random", "_np_random_seed", "action_space", "observation_space"}
    | {"metadata", "render_mode", "spec"}
)
"""Any other attribute of an env was put there by a subclass or by `set_attr`."""


class ResetNeeded(InvalidState, gym.error.ResetNeeded):
    """There is no running episode."""


class UnknownRenderMode(InvalidArgument, TypeError):
    """The render mode is not ours. Stable-Baselines3 tries again without one on a `TypeError`."""


class EnvKeywords(SettingKeywords, total=False):
    """All the keywords of `ShellEnv`, for the classes and functions that pass them on to it."""

    skip_unsupported: bool
    include: Globs
    exclude: Globs
    reward_fn: RewardFn | None
    render_mode: str | None


class ShellEnv(gym.Env[str, str]):
    """A Gymnasium env whose episodes are tasks in a microVM.

    docs/episodes.md has the rules of steps, grading and failures.

    Example:
        >>> env = gym.make("agentenv_gym:AgentEnv/Shell-v0", tasks="shell-basics")
        >>> instruction, info = env.reset(options={"task": "count-errors"})
        >>> env.step("ls")[0]
        'service.log\\n'
        >>> env.step("submit")[1:3]
        (0.0, True)
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(
        self,
        tasks: Tasks = "shell-basics",
        *,
        skip_unsupported: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        reward_fn: RewardFn | None = None,
        render_mode: str | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        """Check the arguments. No VM starts before the first reset."""
        if render_mode not in (None, "ansi"):
            raise UnknownRenderMode(f"render_mode must be 'ansi' or None, not {render_mode!r}")
        self.render_mode = render_mode
        self.metadata = dict(self.metadata)
        task_set = TaskSet(
            tasks,
            Settings.load(**settings),
            skip_unsupported=skip_unsupported,
            include=include,
            exclude=exclude,
            reward_fn=reward_fn,
        )
        self._episode_runner = EpisodeRunner(task_set)
        self.observation_space = AnyText(_longest_observation(task_set))
        self.action_space = AnyText(arguments.MAX_SCRIPT_BYTES)

    @property
    def sandbox(self) -> Sandbox:
        """The episode's VM. It stays usable after the episode's end, until the next reset."""
        sandbox = self._episode_with_vm().sandbox
        assert sandbox
        return sandbox

    @property
    def last_grade(self) -> Grade | None:
        """The latest grade since the last reset, from `grade` or from the episode's end."""
        episode = self._episode_runner.episode
        return episode.last_grade if episode else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start the task that the seed picks, `options["task"]`, or `options["snapshot"]`.

        If this raises, the episode that was running goes on.
        """
        runner = self._episode_runner
        runner.check_open()
        is_for_the_cluster = runner.task_set.settings.placement == "cluster"
        if is_for_the_cluster and not driver_environment.is_in_an_actor:
            raise InvalidArgument(
                'a single env runs its VM in this process, which placement="cluster" rules out: '
                'use gym.make_vec, or set placement="local"'
            )
        start = chosen_start(self, options)
        super().reset(seed=None if seed is None else arguments.count(seed, "seed"))
        if isinstance(start, StoredSnapshot):
            with start.opened() as saved:
                episode = runner.resume(saved)
        elif start:
            episode = runner.start(start, next_task=start)
        else:
            task = _draw(runner.task_set, self.np_random)
            # A copy of the generator predicts the next draw, and leaves the real one where it is.
            episode = runner.start(task, _draw(runner.task_set, copy.deepcopy(self.np_random)))
        return episode.progress.observation, episode.progress.info.as_dict()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Run a script, or submit. The episode's last step returns its reward."""
        episode = self._running_episode()
        step = episode.step(action, keep_transcript=bool(self.render_mode), grade_with=self.grade)
        return step.as_tuple()

    def grade(self) -> Grade:
        """Grade the episode as it stands, and let it go on. A fault of ours raises `HostError`."""
        return self._episode_with_vm().grade()

    def snapshot(self, labels: Mapping[str, str] | None = None) -> Snapshot:
        """Save the running episode, for `reset(options={"snapshot": ...})`."""
        return self._running_episode().snapshot(arguments.labels(labels))

    def fork(self, count: int) -> list[Self]:
        """Return live copies of this env, without its wrappers. `copy.deepcopy` keeps those."""
        episodes = self._running_episode().fork(arguments.count(count))
        return [self._copy_with(episode, {}) for episode in episodes]

    def stats(self) -> Stats:
        """Return what this process's VMs were allocated and use, with latencies and errors."""
        return usage.summary(usage.of_this_process(self._episode_runner.task_set.templates.cache))

    def render(self) -> str | None:
        """Return the episode so far, as a terminal would show it."""
        if self.render_mode is None:
            return None
        if (episode := self._episode_runner.episode) is None:
            raise ResetNeeded("there is nothing to render before the first reset: call reset()")
        parts = episode.task.instruction, *episode.progress.transcript
        return printable("".join(part.removesuffix("\n") + "\n" for part in parts))

    def close(self) -> None:
        self._episode_runner.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Fork. The copy of an episode that has ended needs a reset, so it gets no VM."""
        episode = self._episode_runner.episode
        return self._copy_with(episode.copy() if episode else None, memo)

    def __getstate__(self) -> dict[str, Any]:
        if self._episode_runner.sandbox:
            raise InvalidState("a live env cannot be pickled: pickle its snapshot() instead")
        return vars(self)

    def _copy_with(self, episode: Episode | None, memo: dict[int, Any]) -> Self:
        """Return a deep copy of this env, a subclass's attributes too, for another episode."""
        runner = self._episode_runner
        twin = memo[id(self)] = object.__new__(type(self))
        twins_runner = memo[id(runner)] = runner.with_episode(episode)
        # A subclass may refer to these too. The copy shares the one, and has its own of the other.
        if reward_fn := runner.task_set.reward_fn:
            memo[id(reward_fn)] = reward_fn
        if runner.sandbox:
            memo[id(runner.sandbox)] = twins_runner.sandbox
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _running_episode(self) -> Episode:
        self._episode_runner.check_open()
        episode = self._episode_runner.episode
        if not (episode and episode.is_running):
            state = "the episode has ended" if episode else "no episode has begun"
            raise ResetNeeded(f"{state}: call reset()")
        return episode

    def _episode_with_vm(self) -> Episode:
        self._episode_runner.check_open()
        episode = self._episode_runner.episode
        if not (episode and episode.sandbox):
            raise ResetNeeded("this env has no VM yet: call reset()")
        return episode


def runner_of(env: ShellEnv) -> EpisodeRunner:
    """Open an env to our own layers. A method would add to the public API."""
    return env._episode_runner  # noqa: SLF001


def chosen_start(env: ShellEnv, options: Mapping[str, Any] | None) -> Task | StoredSnapshot | None:
    """Check the options of a reset, and return the task or the snapshot that they name, if any."""
    if not (options is None or isinstance(options, Mapping)):
        raise InvalidArgument(f"options must be a dict, not {options!r}")
    rest, task_set = dict(options or {}), runner_of(env).task_set
    task, snapshot = rest.pop("task", None), rest.pop("snapshot", None)
    # Wrappers have options of their own, so only a near miss is refused. A subclass may take any.
    for name in rest if type(env) is ShellEnv else ():
        if hint := suggest(name, ("task", "snapshot"), cutoff=0.7):
            raise InvalidArgument(f"unknown reset option {name!r}.{hint}")
    if snapshot is None:
        return None if task is None else task_set.find(task)
    if task is not None:
        raise InvalidArgument("give the option 'task' or 'snapshot', not both")
    return find(snapshot, task_set.settings.node)


def _draw(task_set: TaskSet, generator: np.random.Generator) -> Task:
    return task_set.tasks[generator.integers(len(task_set.tasks))]


def _longest_observation(task_set: TaskSet) -> int:
    output = task_set.settings.max_output_bytes + MAX_MARKER_LENGTH
    steps = (step for task in task_set.tasks for step in spec_of(task).each_step())
    return max(output, MAX_REFUSAL_LENGTH, *(len(step.instruction) for step in steps))
