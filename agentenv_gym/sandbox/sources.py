"""What a sandbox can be started from: an image, a task or a snapshot."""

import logging
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Unpack, cast

from agentenv_gym.errors import InvalidArgument
from agentenv_gym.images import catalog
from agentenv_gym.images.image import Image
from agentenv_gym.keywords import PathLike, SettingKeywords
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.snapshot import Snapshot, find, source_of
from agentenv_gym.sandbox.templates.build import started_template
from agentenv_gym.settings import Settings
from agentenv_gym.storage.manifests.built import Built

logger = logging.getLogger(__name__)


class AnyTask(ABC):
    """What this layer knows of a `Task`, which belongs to a layer above it."""

    @abstractmethod
    def _start_vm(self, settings: Settings) -> ManagedVm:
        """Start a VM as the task's policy would find it."""


Source = AnyTask | str | Path | None
"""A task, an image's name, a folder with a Dockerfile, or None for the default image."""


def start(
    image: PathLike | None, task: AnyTask | None, **settings: Unpack[SettingKeywords]
) -> AnyVm:
    loaded = Settings.load(**settings)
    if not (task is None or isinstance(task, AnyTask)):
        raise InvalidArgument(f"task must be a Task, such as load_tasks returns, not {task!r:.100}")
    if task is not None and image is not None:
        raise InvalidArgument("a task names its own image: give image or task, and not both")
    source = task or (None if image is None else _name_or_folder(image))
    if loaded.placement == "cluster":
        # The cluster's actors run VMs of this package, so it cannot be imported before it.
        from agentenv_gym.cluster import remote_vm

        return remote_vm.start(source, loaded)
    return start_here(source, loaded)


def restore(snapshot: Snapshot | str, **settings: Unpack[SettingKeywords]) -> AnyVm:
    loaded = Settings.load(**settings)
    if isinstance(snapshot, Snapshot):
        loaded = loaded.with_defaults(**source_of(snapshot).keywords)
    if loaded.placement == "cluster":
        from agentenv_gym.cluster import remote_vm

        return remote_vm.restore(snapshot, loaded)
    return restore_here(snapshot, loaded)


def start_here(source: Source, settings: Settings) -> ManagedVm:
    if isinstance(source, AnyTask):
        # A public method would add to the API of `Task`.
        return source._start_vm(settings)  # noqa: SLF001
    node, vm = settings.node, settings.vm
    image = None if source is None else _find_image(source, settings)
    return ManagedVm(started_template(node, vm, image), node, vm)


def restore_here(snapshot: Snapshot | str, settings: Settings) -> ManagedVm:
    stored = source_of(snapshot).stored if isinstance(snapshot, Snapshot) else None
    if not (stored and stored.is_cached()):
        stored = find(snapshot, settings.node)
    with stored.opened() as bundle:
        return ManagedVm(bundle, settings.node, settings.vm)


def _name_or_folder(image: PathLike) -> str | Path:
    """Tell an image's name from the path of a folder with a Dockerfile."""
    is_path = isinstance(image, os.PathLike)
    if isinstance(image, str):
        has_dockerfile = os.path.isfile(os.path.join(image, "Dockerfile"))
        is_path = image.startswith(("/", ".", "~")) or (has_dockerfile and "/" in image)
        if has_dockerfile and not is_path:
            logger.warning("%r names an image. To build the folder, write ./%s", image, image)
    return Path(image).expanduser().resolve() if is_path else cast(str, image)


def _find_image(image: str | Path, settings: Settings) -> Built[Image]:
    # Builds run in VMs of this package, so they cannot be imported before it.
    from agentenv_gym.builds import dockerfile

    if isinstance(image, Path):
        return dockerfile.image_of(settings, image)
    return catalog.named(settings.node, image)
