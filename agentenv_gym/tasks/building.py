"""Building all that tasks need, before any is played."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from agentenv_gym.builds import dockerfile
from agentenv_gym.errors import AgentEnvError, InvalidTask
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks.environments import TaskEnvironment
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.graders import Graders
from agentenv_gym.tasks.templates import Templates


def announce(tasks: Iterable[TaskSpec], settings: Settings) -> None:
    """Make all the Dockerfiles known, so that even the first one's work can be shared."""
    for task in tasks:
        # The build itself will report a task that cannot be read.
        with suppress(AgentEnvError):
            here = task.on_this_node(Cache.of(settings))
            environments = [TaskEnvironment(here, settings, is_grader=False)]
            environments += (TaskEnvironment(x, settings, is_grader=True) for x in _graded(here))
            for source in (each for environment in environments for each in environment.sources()):
                dockerfile.announce(settings, source)


@dataclass(frozen=True)
class Builder:
    """Builds tasks' images and templates on one node. It can fill a slot of a Ray pool."""

    settings: Settings

    @property
    def cache(self) -> Cache:
        return Cache.of(self.settings)

    def build(self, task: TaskSpec) -> str:
        """Build what the store lacks of a task. Return why that failed, or nothing."""
        templates = Templates(self.settings)
        try:
            if not task.on_this_node(self.cache).toml.exists():
                raise InvalidTask(f"{task.folder} must be at the same path on every node")
            templates.build(task)
            for step in _graded(task):
                templates.build(step, is_grader=True)
            for step in task.each_step() if self.settings.grading == "guarded" else ():
                Graders(templates).of(step)
        except AgentEnvError as error:
            return str(error)
        return ""

    def close(self) -> None:
        """Do nothing: no VM outlasts a build."""


def _graded(task: TaskSpec) -> list[TaskSpec]:
    """Return the steps whose graders have templates of their own."""
    return [step for step in task.each_step() if step.has_own_grader()]
