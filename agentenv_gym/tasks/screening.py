"""What is known of tasks under the user's settings before any VM starts: refusals and warnings."""

import functools
import logging
from collections.abc import Iterable
from pathlib import Path

from agentenv_gym.errors import InvalidTask
from agentenv_gym.guest.constants import DOCKER_CAPABILITIES
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import networks, variables
from agentenv_gym.tasks.environments import TaskEnvironment
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grading import grader
from agentenv_gym.tasks.suites import some_of

logger = logging.getLogger(__name__)

_HARMLESS_CAPABILITIES = {*DOCKER_CAPABILITIES.split(), "NET_ADMIN", "IPC_LOCK", "SYS_NICE"}

_warned_of_network: set[Path] = set()


def check(task: TaskSpec, settings: Settings, *, uses_tests: bool = True) -> None:
    """Raise `InvalidTask` if the task cannot be played, or graded by its tests."""
    services = _checked_services(task, settings, is_grader=False)
    if "task" in (settings.network, settings.grader_network):
        for phase in "setup", "grader setup":
            networks.settings_for(task, settings.vm, phase)
        networks.check_steps(task, settings.vm)
    if task.step_count > 1 and settings.submit_action is None:
        raise InvalidTask(f"{task.folder} has several steps, which takes the setting submit_action")
    for step in task.each_step() if uses_tests else ():
        if unknown := step.config.services() - services:
            raise InvalidTask(f"{task.toml}: the Compose file has no service {min(unknown)!r}")
        _check_grader(step, settings)


def _check_grader(task: TaskSpec, settings: Settings) -> None:
    config = task.config
    variables.expand(task, "verifier", config.verifier.env, settings)
    if task.has_own_grader():
        _checked_services(task, settings, is_grader=True)
    if not (task.tests.find(grader.TEST) or task.has_grader_image()):
        missing = f"{[*task.test_folders][-1]}/{grader.TEST}"
        raise InvalidTask(f"{task.folder} has no {missing}. Add one, or pass reward_fn.")
    if not config.verifier.is_separate:
        grader.check_workdir(task, config.environment.workdir)
        if settings.grading == "guarded" and not can_be_guarded(task, settings):
            raise InvalidTask(
                f'grading="guarded" cannot guard task {task.id!r}, whose policy is privileged and '
                "so can change the guard itself. Give the task a separate grader."
            )


def can_be_guarded(task: TaskSpec, settings: Settings) -> bool:
    """Tell whether the policy lacks the privileges with which it could reach the guest agent."""
    main = TaskEnvironment(task, settings, is_grader=False).main
    added = {name.upper().removeprefix("CAP_") for name in main.cap_add}
    return not (settings.privileged or main.privileged or added - _HARMLESS_CAPABILITIES)


def _checked_services(task: TaskSpec, settings: Settings, *, is_grader: bool) -> set[str]:
    """Check an environment's variables and Compose file, and return the names of its services."""
    project = TaskEnvironment(task, settings, is_grader=is_grader).project
    return set(project.services if project else ())


def warn(tasks: Iterable[TaskSpec], settings: Settings, *, uses_tests: bool = True) -> None:
    """Warn, once in a process, of tasks that can be tampered with or lack their network."""
    phases: list[networks.Phase] = ["policy", "grader"] if uses_tests else ["policy"]
    short, vm = [], settings.vm
    for task in tasks:
        steps = task.each_step()
        is_shared = not all(step.config.verifier.is_separate for step in steps)
        if uses_tests and is_shared and settings.grading == "plain":
            _warn_of_shared_grading()
        is_new = task.folder not in _warned_of_network
        if is_new and any(networks.has_less_than_asked(x, vm, y) for x in steps for y in phases):
            _warned_of_network.add(task.folder)
            short.append(task.id)
    if short:
        logger.warning(
            "These tasks ask for more network than the settings give them: %s. If they download "
            'anything, right work will score 0. Set network="task" to give them what they ask. '
            'In Harbor\'s format a task asks for "public" unless it sets network_mode.',
            some_of(short),
        )


@functools.cache
def _warn_of_shared_grading() -> None:
    logger.warning(
        "Some tasks are graded in a fork of the policy's VM, with the programs that it left "
        'there, so it can tamper. To stop that, pass grading="guarded", or set '
        'environment_mode = "separate" under [verifier] and list the artifacts.'
    )
