"""Setting up one run of the benchmark: its size, and the subjects that this host can offer."""

import os
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from agentenv_gym.bench.figures import Figures
from agentenv_gym.bench.floor import Floor, PlainTemplate
from agentenv_gym.bench.peers import Podman, PodmanStore, SweRex
from agentenv_gym.bench.subjects import FLOOR, OURS, PODMAN, SWE_REX, TASK, Ours, Subject
from agentenv_gym.env import ShellEnv
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.errors import SetupError
from agentenv_gym.host import cpu, memory, programs
from agentenv_gym.images.system.build import default_image_files
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.vmm import open_backend


@dataclass(frozen=True)
class Scale:
    """How many samples and VMs one run of the benchmark takes."""

    rounds: int
    back_to_back: int
    forks: tuple[int, ...]
    envs: tuple[int, ...]
    compared_envs: int
    """How many envs and clones are set beside as many of the baselines."""
    seconds: float
    tasks: int
    """How many tasks the benchmark of episodes plays."""
    thinking_seconds: float


FULL = Scale(
    20,
    200,
    forks=(1, 16, 100),
    envs=(1, 2, 4, 16, 160),
    compared_envs=16,
    seconds=3,
    tasks=10,
    thinking_seconds=2,
)
QUICK = Scale(
    2, 3, forks=(1, 4), envs=(1, 2), compared_envs=2, seconds=0.2, tasks=2, thinking_seconds=0.2
)


class Session:
    """One run of the benchmark: its subjects, and the figures that have been measured so far.

    A peer that cannot run here is left out, and `absent` has the reason.

    Attributes:
        pythons: The interpreter of each installation of ours that is measured, by its subject.
    """

    def __init__(self, scale: Scale, config: Path | None, resources: ExitStack) -> None:
        self.scale, self.figures = scale, Figures()
        self.absent: dict[str, str] = {}
        self.keywords: dict[str, Any] = {
            "config": config and config.absolute(),
            "network": "none",
            "max_steps": 1 << 30,
            "step_timeout": 600,
        }
        self.pythons = {OURS: Path(sys.executable)}
        self.podman: PodmanStore | None = None
        self._resources = resources
        with closing(self.ours(standby=False)) as first:
            task_set = runner_of(first.env).task_set
        self._settings = task_set.settings
        template = task_set.templates.template(spec_of(task_set.find(TASK)))
        folder = resources.enter_context(Cache.of(self._settings).temporary_folder())
        # The floor's guest is booted only if a part needs it.
        plain = cache(partial(PlainTemplate, self._settings, template, folder))
        self._makers: dict[str, Callable[[], Subject]] = {
            OURS: partial(self.ours, standby=False),
            FLOOR: lambda: Floor(plain()),
        }
        self._versions = {name: metadata.version(name) for name in (OURS, "gymnasium", "ray")}

    def add_peers(self, root_files: Path | None) -> None:
        """Add podman and SWE-ReX. podman gets our default image's files, or those of an archive."""
        try:
            version = programs.run([programs.require("podman", "compare with it"), "-v"], "run it")
            files = root_files or default_image_files(Cache.of(self._settings))
            store = self.podman = self._resources.enter_context(PodmanStore.holding(files))
            self._makers[PODMAN], self._versions[PODMAN] = (
                partial(Podman, store),
                version.split()[-1],
            )
        except SetupError as error:
            self.absent[PODMAN] = str(error)
        try:
            SweRex().close()
            self._makers[SWE_REX], self._versions[SWE_REX] = SweRex, metadata.version("swe-rex")
        except SetupError as error:
            self.absent[SWE_REX] = str(error)

    def ours(self, **settings: Any) -> Ours:
        return Ours(ShellEnv(**self.keywords | settings))

    def started(self, stack: ExitStack, *names: str) -> dict[str, Subject]:
        """Return one each of these subjects, or of all, in an episode that has run a command."""
        present = [name for name in names or self._makers if name in self._makers]
        subjects = {name: stack.enter_context(closing(self._makers[name]())) for name in present}
        for subject in subjects.values():
            subject.reset()
            subject.step("ls")
        return subjects

    def host(self) -> dict[str, object]:
        backend = open_backend(self._settings).platform()
        return {
            "cpu": cpu.model(),
            "cpus": cpu.count(),
            "memory_gib": round(memory.total_bytes() / (1 << 30), 1),
            "kernel": os.uname().release,
            "backend": f"{backend['backend']} {backend['vmm']}",
            "guest": f"{self._settings.vcpus} vCPU, {self._settings.memory_mib} MiB",
            "versions": {"python": platform.python_version(), **self._versions},
        }
