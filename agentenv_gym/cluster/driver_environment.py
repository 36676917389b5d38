"""Giving an actor the working folder, import path and variables of the driver's process."""

import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from agentenv_gym import vmm
from agentenv_gym.images import catalog
from agentenv_gym.settings import PREFIX, EpisodeSettings, Settings
from agentenv_gym.storage.stores.logins import LOGIN_VARIABLES
from agentenv_gym.tasks import screening, sources, suites

_OWN_PATHS = {"cache_dir", "firecracker"}

is_in_an_actor = False
"""Whether this process is one of our actors, and so has been placed on the cluster already."""


@dataclass(frozen=True)
class DriverEnvironment:
    """The parts of the driver's process environment that its actors need.

    With them, `env_fn` behaves in an actor as it does in the driver, even on a Ray that was started
    from another shell.
    """

    folder: str
    import_path: list[str]
    variables: dict[str, str]
    variables_for_tasks: dict[str, str]
    run_id: str
    is_on_drivers_node: bool = True

    @classmethod
    def capture(cls, settings: EpisodeSettings) -> Self:
        variables = {name: value for name, value in os.environ.items() if _affects_us(name)}
        for_tasks = {k: v for k, v in os.environ.items() if k in settings.host_variables}
        return cls(os.getcwd(), sys.path.copy(), variables, for_tasks, catalog.run_id)

    def for_another_node(self) -> Self:
        """Leave out the paths and credentials, which each node has of its own."""
        shared = {k: v for k, v in self.variables.items() if _is_the_same_on_all_nodes(k)}
        return replace(self, variables=shared, is_on_drivers_node=False)

    def apply(self) -> None:
        """Make this process's environment the driver's."""
        global is_in_an_actor
        is_in_an_actor = True
        # Another node need not have the driver's working folder.
        with suppress(FileNotFoundError):
            os.chdir(self.folder)
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        is_replaced = _affects_us if self.is_on_drivers_node else _is_the_same_on_all_nodes
        for name in filter(is_replaced, list(os.environ)):
            del os.environ[name]
        os.environ.update(self.variables | self.variables_for_tasks)
        catalog.run_id = self.run_id
        # The driver gives any warning about the back end or the tasks, once for all actors.
        for logger in vmm.logger, screening.logger, sources.logger, suites.logger:
            logger.setLevel(logging.ERROR)


def with_own_paths(drivers: Settings) -> Settings:
    """Return the driver's settings for use in an actor, with the paths that its node has set."""
    own = Settings.load()
    paths = {name: getattr(own, name) for name in own.model_fields_set & _OWN_PATHS}
    return drivers.model_copy(update=paths)


def _affects_us(variable: str) -> bool:
    prefixes = PREFIX, "AWS_", "XDG_", *LOGIN_VARIABLES
    return variable.startswith(prefixes) or variable in ("HOME", "PATH")


def _is_the_same_on_all_nodes(variable: str) -> bool:
    return variable.startswith(PREFIX) and variable.removeprefix(PREFIX).lower() not in _OWN_PATHS
