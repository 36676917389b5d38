"""A task's template: its image, with its files in place and its services running."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from agentenv_gym.errors import GuestError, InvalidTask, LimitExceeded, SandboxOSError
from agentenv_gym.guest import protocol as wire
from agentenv_gym.images import catalog
from agentenv_gym.images.catalog import ImageSource
from agentenv_gym.images.dockerfile import DOCKERFILE
from agentenv_gym.images.image import InvalidImage, Startup
from agentenv_gym.sandbox import Sandbox, files
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.sandbox.template import Template, derived_template, launch_entrypoint
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import scripts, variables
from agentenv_gym.tasks.config import ARTIFACTS, Environment, HealthCheck
from agentenv_gym.tasks.task import Task

_DEFAULT_WORKDIR = "/app"
_SETUP = "setup.sh"
# On a tmpfs, so that no trace of the script, which may give answers away, reaches the disk.
_SETUP_FOLDER = "/dev/shm"


@dataclass(frozen=True)
class _Recipe:
    """How a VM is prepared. The folder is a build context, or else files for the working folder."""

    task: Task
    folder: Path
    wanted: Environment
    env: dict[str, str]
    user: str
    entries: list[files.Entry]

    def prepare(self, machine: Machine, startup: Startup) -> None:
        has_image = self.wanted.docker_image or (self.folder / DOCKERFILE).exists()
        workdir = self.wanted.workdir or ("" if has_image else _DEFAULT_WORKDIR)
        with _blaming(self.task):
            machine.call(wire.Configure(workdir, self.env), wire.Done)
            files.write_tree(machine, ".", [x for x in self.entries if x.path != _SETUP])
            machine.call(wire.MakeFolder(ARTIFACTS, 0o777), wire.Done)
            launch_entrypoint(machine, startup)
            self._run_setup(machine)
            if self.wanted.healthcheck:
                self._await_health(machine, self.wanted.healthcheck)
            # The script may have made the user, or replaced the folder that the shell is in.
            machine.call(wire.Configure(user=self.user), wire.Done)

    def inputs(self) -> list[object]:
        health = self.wanted.healthcheck and self.wanted.healthcheck.model_dump()
        return [self.wanted.workdir, self.env, self.user, health, *map(astuple, self.entries)]

    def _run_setup(self, machine: Machine) -> None:
        for script in (entry for entry in self.entries if entry.path == _SETUP):
            files.write_tree(machine, _SETUP_FOLDER, [script])
            command = scripts.command_for(_SETUP_FOLDER, _SETUP, [script])
            seconds = self.wanted.build_timeout_sec
            result = scripts.run(machine, command, seconds, scripts.ROOT_USER)
            if result.exit_code:
                raise InvalidTask(f"{self.folder / _SETUP} {scripts.ending(result, seconds)}")
            machine.call(wire.Remove(f"{_SETUP_FOLDER}/{_SETUP}"), wire.Done)

    def _await_health(self, machine: Machine, check: HealthCheck) -> None:
        """As in Docker, failures count only after the start period."""
        grace_ends, failures = time.monotonic() + check.start_period_sec, itertools.count(1)
        while (result := scripts.run(machine, check.command, check.timeout_sec, "")).exit_code:
            is_starting = time.monotonic() < grace_ends
            if not is_starting and next(failures) >= check.retries:
                ending = scripts.ending(result, check.timeout_sec)
                raise InvalidTask(f"{self.task._toml}: the healthcheck {check.command!r} {ending}")
            time.sleep(check.start_interval_sec if is_starting else check.interval_sec)


class Templates:
    """Starts tasks' VMs. It reads a task's files once, when the task is first used."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._known: dict[tuple[Task, bool], tuple[Template, ImageSource | None]] = {}

    def __reduce__(self) -> tuple[type["Templates"], tuple[Settings]]:
        return Templates, (self.settings,)

    def template(self, task: Task) -> Template:
        return self._find(task, False)[0]

    def start(self, task: Task) -> Sandbox:
        with _blaming(task):
            return Sandbox._from(self.template(task), self.settings)

    def start_standby(self, task: Task) -> Sandbox | None:
        """Restore a VM that may never be used. Nothing is built for it."""
        if not self.template(task).exists():
            return None
        return Sandbox._from(self.template(task), self.settings, is_standby=True)

    def start_grader(self, task: Task) -> Sandbox:
        with _blaming(task):
            return Sandbox._from(self._find(task, True)[0], self.settings.for_grader())

    def grader_user(self, task: Task) -> str:
        """The policy's user is not the grader's: that is the image's, unless the task names one."""
        image = self._find(task, True)[1]
        named = task._config.verifier.user or (image and image.record().startup.user)
        return named or scripts.ROOT_USER

    def _find(self, task: Task, is_grader: bool) -> tuple[Template, ImageSource | None]:
        is_own = is_grader and task._has_own_grader()
        if (task, is_own) not in self._known:
            recipe = self._recipe(task, is_own)
            image = self._image(recipe)
            settings = self.settings.for_grader() if is_own else self.settings
            settings = settings.with_defaults(**recipe.wanted.resources())
            template = derived_template(settings, image, recipe.inputs(), recipe.prepare)
            self._known[task, is_own] = template, image
        return self._known[task, is_own]

    def _recipe(self, task: Task, is_grader: bool) -> _Recipe:
        config, name, table = task._config, "environment", "environment"
        wanted, user = config.environment, config.agent.user
        if is_grader:
            own, user = config.verifier.environment, ""
            if (own and own.docker_image) or (task._folder / "tests" / DOCKERFILE).exists():
                name = "tests"
            image = (own.docker_image if own else "") if name == "tests" else wanted.docker_image
            wanted = (own or wanted).model_copy(update={"docker_image": image})
            table = "verifier.environment" if own else table
        is_context = name == "tests" or (task._folder / name / DOCKERFILE).exists()
        env = variables.expand(task, table, wanted.env, self.settings)
        entries = [] if is_context else task._files(name)
        return _Recipe(task, task._folder / name, wanted, env, user, entries)

    def _image(self, recipe: _Recipe) -> ImageSource | None:
        if recipe.wanted.docker_image:
            return catalog.named(self.settings, recipe.wanted.docker_image, recipe.task._folder)
        if (recipe.folder / DOCKERFILE).exists():
            return catalog.built(self.settings, recipe.folder, recipe.wanted.build_timeout_sec)
        return None


@contextmanager
def _blaming(task: Task) -> Iterator[None]:
    try:
        yield
    except (GuestError, InvalidImage, LimitExceeded, SandboxOSError) as error:
        raise InvalidTask(f"cannot set up task {task.id!r}: {error}") from error
