"""What is known of tasks under the user's settings before any VM starts: refusals and warnings."""

import functools
import logging
from collections.abc import Iterable
from pathlib import Path

from agentenv_gym.errors import InvalidTask
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import grading, networks, variables
from agentenv_gym.tasks.suites import some_of
from agentenv_gym.tasks.task import Task

logger = logging.getLogger(__name__)

_warned_of_network: set[Path] = set()


def check(task: Task, settings: Settings, *, uses_tests: bool = True) -> None:
    """Raise `InvalidTask` if the task cannot be played, or graded by its tests."""
    config, verifier = task._config, task._config.verifier
    variables.expand(task, "environment", config.environment.env, settings)
    if "task" in (settings.network, settings.grader_network):
        for phase in "setup", "grader setup":
            networks.settings_for(task, settings, phase)
    if not uses_tests:
        return
    variables.expand(task, "verifier", verifier.env, settings)
    if verifier.environment:
        variables.expand(task, "verifier.environment", verifier.environment.env, settings)
    if not (task._tests.find(grading.TEST) or task._has_grader_image()):
        raise InvalidTask(
            f"{task._folder} has no tests/{grading.TEST}. Add one, or pass reward_fn."
        )
    if not verifier.is_separate:
        grading.check_workdir(task, config.environment.workdir)


def warn(tasks: Iterable[Task], settings: Settings, *, uses_tests: bool = True) -> None:
    """Warn, once in a process, of tasks that can be tampered with or lack their network."""
    phases: list[networks.Phase] = ["policy", "grader"] if uses_tests else ["policy"]
    short = []
    for task in tasks:
        if uses_tests and not task._config.verifier.is_separate:
            _warn_of_shared_grading()
        is_new = task._folder not in _warned_of_network
        if is_new and any(networks.is_short(task, settings, phase) for phase in phases):
            _warned_of_network.add(task._folder)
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
        'there, so it can tamper. To stop that, set environment_mode = "separate" under '
        "[verifier] and list the artifacts."
    )
