"""What one of a task's VMs is made of: its images, its Compose file and its size."""

import functools
import math
from dataclasses import replace
from pathlib import Path

from agentenv_gym import settings as limits
from agentenv_gym.builds import dockerfile
from agentenv_gym.builds.compose import layout
from agentenv_gym.builds.compose.schema import Service
from agentenv_gym.builds.source import DOCKERFILE, Source
from agentenv_gym.errors import InvalidTask
from agentenv_gym.guest.constants import MAIN
from agentenv_gym.images import catalog
from agentenv_gym.images.image import Image
from agentenv_gym.sandbox.templates.containers import Containers
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.manifests.built import Built
from agentenv_gym.tasks import compose, variables
from agentenv_gym.tasks.config import Environment
from agentenv_gym.tasks.format.folders import Folder
from agentenv_gym.tasks.format.spec import TaskSpec

# The guest's kernel and agent take this much, and a 16th of the rest for their tables.
_GUEST_MEMORY_MIB = 192
_SERVICE_MEMORY_MIB = 512
# This much of the disk is kept for the grader, and the file system's tables take a 32nd.
_GUEST_DISK_MIB = 64


class TaskEnvironment:
    """The environment of a task's policy, or of a grader that has one of its own.

    Making it reads the Compose file, if there is one, and builds nothing.

    Attributes:
        wanted: Its table in task.toml.
        folder: The path, in the task, of the folder that defines it.
        main: What the Compose file says of the main container. Without one, it says nothing.
        env: The variables of the main container.
    """

    def __init__(self, task: TaskSpec, settings: Settings, *, is_grader: bool) -> None:
        self._task, self._settings = task, settings
        self.wanted, self.folder, table = task.config.environment, "environment", "environment"
        if is_grader:
            self.wanted, self.folder = _graders(task)
            table = "verifier.environment" if task.config.verifier.environment else table
        env = variables.expand(task, table, self.wanted.env, settings)
        self.project = compose.read(self.path, self.wanted, env, settings.host_variables)
        self.main = self.project.main if self.project else Service()
        self.env = self.main.variables | env
        self._others = self.project.others if self.project else {}
        for name, service in {MAIN: self.main, **self._others}.items():
            if settings.privileged is False and service.has_added_privileges:
                raise InvalidTask(
                    f"in task {task.id!r}, the service {name} has privileged or cap_add, which "
                    "the setting privileged=False forbids"
                )

    @property
    def path(self) -> Path:
        return self._task.folder / self.folder

    @property
    def memory_mib(self) -> int:
        """What the main container is limited to, or 0."""
        return self.main.memory_mib or self.wanted.memory_mib

    def sources(self) -> list[Source]:
        """Return the Dockerfiles that must be built."""
        if project := self.project:
            return list(filter(None, map(project.source_of, project.services.values())))
        is_built = not self.wanted.docker_image and (self.path / DOCKERFILE).exists()
        return [Source(self.path.resolve())] if is_built else []

    @functools.cached_property
    def image(self) -> Built[Image] | None:
        """The main container's image. None means the default one."""
        seconds, node = self.wanted.build_timeout_sec, self._settings.node
        if self.main.image not in ("", self.wanted.docker_image):
            return self._image_of(self.main)
        if self.wanted.docker_image:
            return catalog.named(node, self.wanted.docker_image, self._task.folder)
        if (self.path / DOCKERFILE).exists():
            return dockerfile.image_of(self._settings, self.path.resolve(), seconds)
        return None

    @functools.cached_property
    def service_images(self) -> dict[str, Built[Image]]:
        return {name: self._image_of(service) for name, service in self._others.items()}

    def containers(self) -> Containers:
        if not self.project:
            return Containers()
        containers = layout.containers_of(self.project, self.service_images)
        if not (bound := layout.bound_paths(self.project)):
            return containers

        def is_needed(path: Path) -> bool:
            return any(path.is_relative_to(x) or x.is_relative_to(path) for x in bound)

        entries = self._task.files(self.folder).entries
        files = Folder(tuple(entry for entry in entries if is_needed(Path(entry.path))))
        parts = functools.partial(files.parts, self.path, Cache.of(self._settings))
        return replace(containers, files=parts, files_digest=files.digest)

    def resources(self) -> dict[str, int]:
        """Return the settings of a VM whose containers have all that the task asks for."""
        asked = {}
        if (cpus := self.main.cpu_limit or self.wanted.cpus or 0) > 0:
            asked["vcpus"] = min(math.ceil(cpus), limits.MAX_VCPUS)
        services = sum(each.memory_mib or _SERVICE_MEMORY_MIB for each in self._others.values())
        if self.memory_mib or services:
            memory = (self.memory_mib or _SERVICE_MEMORY_MIB) + services
            memory += memory // 16 + _GUEST_MEMORY_MIB
            asked["memory_mib"] = min(memory, limits.MAX_MEMORY_MIB)
        if disk := self.wanted.disk_mib:
            asked["disk_mib"] = min(disk + disk // 32 + _GUEST_DISK_MIB, limits.MAX_DISK_MIB)
        return asked

    def _image_of(self, service: Service) -> Built[Image]:
        assert self.project
        return layout.image_of(self.project, service, self._settings, self.wanted.build_timeout_sec)


def memory_mib_of(task: TaskSpec, settings: Settings) -> int:
    """Return the memory of the policy's VM: the user's setting, or else what the task asks for."""
    here = task.on_this_node(Cache.of(settings))
    asked = TaskEnvironment(here, settings, is_grader=False).resources()
    return settings.vm.with_defaults(**asked).memory_mib


def _graders(task: TaskSpec) -> tuple[Environment, str]:
    """Return a grader's environment with the image that Harbor would pick, and its folder."""
    own = task.config.verifier.environment
    wanted = own or task.config.environment
    image, folder = task.grader_image() or (task.config.environment.docker_image, "environment")
    # The policy's health check is about services that another image does not have.
    changes = {"docker_image": image, "healthcheck": own and own.healthcheck}
    return wanted.model_copy(update=changes), folder
