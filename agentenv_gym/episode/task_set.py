"""`TaskSet`: the tasks that an env can play, with its settings and its means of grading."""

import math
import statistics
from functools import partial

from agentenv_gym.episode.standby import Standby
from agentenv_gym.errors import InvalidArgument, InvalidTask, suggest
from agentenv_gym.sandbox.templates import proxy
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import Task, screening
from agentenv_gym.tasks.environments import memory_mib_of
from agentenv_gym.tasks.format.in_memory import InMemoryFolder
from agentenv_gym.tasks.graders import Graders
from agentenv_gym.tasks.grading.grader import RewardFn, grade_with
from agentenv_gym.tasks.grading.steps import Steps
from agentenv_gym.tasks.suites import Globs, Suite, Tasks
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates

_NAMED_IN_AN_ERROR = 15
_SAMPLED_TASKS = 100


class TaskSet:
    """Tasks that have been checked against one set of settings, with their templates and graders.

    It holds no VM, so an env's forks and copies all share one.

    Attributes:
        tasks: The tasks, sorted by id.
        rules: The settings that episodes are played by.
    """

    def __init__(
        self,
        tasks: Tasks,
        settings: Settings,
        *,
        skip_unsupported: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        reward_fn: RewardFn | None = None,
    ) -> None:
        """Read the tasks, and refuse those that cannot be played. Nothing is built yet."""
        if not (reward_fn is None or callable(reward_fn)):
            raise InvalidArgument(f"reward_fn must be a function, not {reward_fn!r}")
        if reward_fn and settings.grading == "guarded":
            raise InvalidArgument(
                'grading="guarded" guards a task\'s own tests, which reward_fn replaces. Pass '
                'grading="plain" with it.'
            )
        # A ca_file that cannot be used is refused now, and not at the first reset.
        proxy.certificates(settings.vm)
        uses_tests = reward_fn is None
        check = partial(screening.check, settings=settings, uses_tests=uses_tests)
        suite = Suite.read(tasks, include, exclude, settings.node, check)
        self.tasks = suite.accepted(skip_unsupported)
        screening.warn(map(spec_of, self.tasks), settings, uses_tests=uses_tests)
        self.settings, self.rules, self.reward_fn = settings, settings.episode, reward_fn
        self.templates = Templates(settings)
        self._by_id = {task.id: task for task in self.tasks}
        self._graders = Graders(self.templates)

    def find(self, task: object) -> Task:
        """Return the task of this set that an id or a `Task` names."""
        name = task.id if isinstance(task, Task) else task
        if not isinstance(name, str) or name not in self._by_id:
            names = list(self._by_id)
            some = ", ".join(names[:_NAMED_IN_AN_ERROR])
            more = ", ..." if len(names) > _NAMED_IN_AN_ERROR else ""
            raise InvalidTask(
                f"unknown task {name!r}.{suggest(name, names)} This env has: {some}{more}"
            )
        found = self._by_id[name]
        if isinstance(task, Task) and task != found and any(map(_is_made_in_python, (task, found))):
            # Playing the env's own task in its place would give a wrong reward without an error.
            raise InvalidTask(
                f"this env's task {name!r} differs from the one that was given. Give each task an "
                "id of its own, and pass them all as `tasks` when you make the env."
            )
        return found

    def mean_memory_mib(self) -> int:
        """Return the memory of a policy's VM, on average over a sample of the tasks."""
        sample = self.tasks[:: math.ceil(len(self.tasks) / _SAMPLED_TASKS)]
        return round(statistics.mean(memory_mib_of(spec_of(x), self.settings) for x in sample))

    def prepare_grader(self, task: Task) -> None:
        """Build all that grading needs, so that a broken task fails before it is played."""
        if not self.reward_fn:
            for step in spec_of(task).each_step():
                self._graders.of(step)

    def steps_of(self, task: Task, standby: Standby | None) -> Steps:
        """Return what grades a task's steps: its own tests, or else the user's function."""
        if not (reward_fn := self.reward_fn):
            take_standby = standby.take_grader if standby else None
            run_tests = partial(self._graders.grade, take_standby=take_standby)
            return Steps(spec_of(task), self.templates, run_tests)
        return Steps(
            spec_of(task),
            self.templates,
            lambda _, vm: grade_with(reward_fn, vm, task, self.templates),
            grades_last_only=True,
        )


def _is_made_in_python(task: Task) -> bool:
    return isinstance(spec_of(task).location, InMemoryFolder)
