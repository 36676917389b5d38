"""Building templates. Each of these three kinds is made from a restore of the one before it.

booted      a kernel and the agent, for one shape of VM
mounted     that, with an image, or with the several images of a Compose file
started     that, with the image's services running, or a task's
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from agentenv_gym.guest.constants import WARM_UP
from agentenv_gym.host import progress
from agentenv_gym.images.catalog import ImageSource
from agentenv_gym.images.image import DRIVE_BYTES, Image, InvalidImage, Startup
from agentenv_gym.images.system.build import System, default_image
from agentenv_gym.images.system.disk import create_disk
from agentenv_gym.sandbox.templates import proxy
from agentenv_gym.sandbox.templates.containers import Containers
from agentenv_gym.sandbox.templates.startup import (
    InitExited,
    blaming_the_image,
    launch,
    start_shell,
)
from agentenv_gym.sandbox.vm.bundle import TEMPLATES, Bundle, Manifest, Origin
from agentenv_gym.sandbox.vm.client import ContainerOptions, GuestClient
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.settings import NodeSettings, VmSettings
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.layers.stack import write_layer
from agentenv_gym.storage.local.cache import Cache, fingerprint
from agentenv_gym.storage.manifests.built import Built
from agentenv_gym.storage.manifests.record import link_all
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import Shape

logger = logging.getLogger(__name__)

Template = Built[Manifest]
Prepare = Callable[[GuestClient, Startup], None]

IMAGE_LABEL = "image"
"""The label with the keys of a template's images, separated by spaces."""

RECIPE_VERSION = 5
"""Part of every template's key. Raise it when the host's code prepares any template differently,
here or in `tasks.recipe`. Otherwise stores go on serving what the old code prepared."""

# What this reads stays in the guest's page cache, which all of a template's VMs share.
_COMMON_PROGRAMS = b"""
    ls -l / | cat | grep x | sed s/x/y/; git --version; python3 -I -c 'import json, re'
    cat $(command -v awk chmod cp find head mkdir mv rm sort tail tr wc) >/dev/null
"""
_COMMAND_SECONDS = 120.0


def started_template(
    node: NodeSettings, settings: VmSettings, image: Built[Image] | None = None
) -> Template:
    """Return an image as `docker run` would leave it. None means the default image."""

    def prepare(guest: GuestClient, startup: Startup) -> None:
        launch(guest, startup)
        start_shell(guest, settings)

    return derived_template(node, settings, image, "started", prepare)


def derived_template(
    node: NodeSettings,
    settings: VmSettings,
    image: ImageSource | None,
    inputs: object,
    prepare: Prepare,
    containers: Containers | None = None,
) -> Template:
    """Return the mounted image as `prepare` leaves it. `inputs` is all that this depends on."""
    source, containers = image or default_image(Cache.of(node)), containers or Containers()
    if settings.privileged:
        containers = containers.with_privileged_main()
    parent = _mounted(node, settings, source, containers)
    variables, certificates = proxy.variables(settings), proxy.certificates(settings)

    def build_with(startup: Startup, folder: Path) -> Manifest:
        with closing(Machine.restore(parent, node, settings)) as machine:
            guest = machine.guest
            with blaming_the_image("take the settings guest_variables, ca_file and shm_mib"):
                if variables:
                    guest.configure(env=variables)
                proxy.trust(guest, certificates)
                if shm_mib := settings.shm_mib:
                    guest.limit(memory_bytes=0, shm_bytes=shm_mib << 20, is_shm_executable=True)
            prepare(guest, startup)
            with blaming_the_image("have its files recorded"):
                guest.inspector.save_baseline()
            return save(node, settings, machine, folder, _labels(source, containers))

    def build(folder: Path) -> Manifest:
        if isinstance(image, Built) and settings.entrypoint == "init":
            try:
                return build_with(_with_entrypoint(image), folder)
            except InitExited as error:
                logger.warning("%s. The ENTRYPOINT is run with its CMD, as a service.", error)
        startup = image.record().startup if image else Startup()
        return build_with(startup.model_copy(update={"entrypoint": []}), folder)

    network = [settings.network, settings.allowed_hosts]
    container = [settings.entrypoint, settings.bashrc, settings.shm_mib, variables, certificates]
    return _template(node, [parent.key, inputs, network, container], build)


def _with_entrypoint(image: Built[Image]) -> Startup:
    """Return how an image starts, with its ENTRYPOINT apart from its CMD.

    The first release did not record where one ends, so an image that it stored is converted anew.
    """
    startup = image.record().startup
    if startup.command and not startup.entrypoint:
        try:
            return image.rebuild().startup
        except InvalidImage as error:
            logger.warning("%s. The stored image runs its ENTRYPOINT as a service.", error)
    return startup


def _booted(node: NodeSettings, settings: VmSettings, more_images: int) -> Template:
    """Return the kernel and the agent in a VM of this shape. No other template boots a kernel."""
    backend, system = open_backend(node), System(Cache.of(node))
    shape = Shape(settings.vcpus, settings.memory_mib, settings.has_network_device, more_images)

    def build(folder: Path) -> Manifest:
        blank = _Blank(system, system.build(), shape, settings.disk_mib, backend.platform())
        with progress.working(f"Booting a {shape.memory_mib} MiB guest, once"):
            machine = Machine.boot(blank, node, settings, system.kernel, system.initramfs)
            with closing(machine):
                return machine.save(folder).manifest

    hardware = [backend.platform(), backend.kernel_arguments, astuple(shape), settings.disk_mib]
    return _template(node, [system.folder.name, hardware], build)


def _mounted(
    node: NodeSettings, settings: VmSettings, image: ImageSource, containers: Containers
) -> Template:
    """Return the booted template with its images mounted, and common programs in memory."""
    # Each count of drives is booted once, so counts are rounded up.
    drives = len(containers.images) + containers.spare_drives
    parent = _booted(node, settings, drives + -drives % 4)
    origin = WithImages(parent, dict(enumerate([image, *containers.images])))

    def build(folder: Path) -> Manifest:
        with closing(Machine.restore(origin, node, settings)) as machine:
            guest, startup = machine.guest, image.record().startup
            with blaming_the_image("start"):
                containers.mount(guest)
                guest.configure(workdir=startup.workdir, env=startup.env, user=startup.user)
                guest.run_in_shell(_COMMON_PROGRAMS, _COMMAND_SECONDS, 0)
                # This replaces the shell, so that those programs leave no trace in it.
                guest.configure()
                _add_warm_up_container(guest.service(WARM_UP), startup)
            return save(node, settings, machine, folder, _labels(image, containers))

    return _template(node, [parent.key, image.key, containers.inputs, _COMMON_PROGRAMS], build)


def _add_warm_up_container(container: GuestClient, startup: Startup) -> None:
    """Start the container that standbys are warmed up in. It has a shell, and no network."""
    container.mount_image(ContainerOptions(network_of=WARM_UP))
    container.configure(workdir="/warm-up", env=startup.env)


def _labels(image: ImageSource, containers: Containers) -> dict[str, str]:
    return {IMAGE_LABEL: " ".join(each.key for each in (image, *containers.images))}


def _template(node: NodeSettings, inputs: object, build: Callable[[Path], Manifest]) -> Template:
    key = TEMPLATES + fingerprint([Manifest.NEWEST_FORMAT, RECIPE_VERSION, inputs])
    return Built(node, key, Manifest, build)


def save(
    node: NodeSettings, settings: VmSettings, machine: Machine, folder: Path, labels: dict[str, str]
) -> Manifest:
    """Save a template. If other nodes will fetch it, start it once to note what a start reads."""
    saved = machine.save(folder, labels).manifest
    # Many VMs will start from it, so they should map, and thereby share, all of its memory.
    bundle = Bundle(folder, saved.model_copy(update={"patch_layers": 0}))
    if not node.has_shared_store:
        return bundle.manifest
    machine.close()
    with closing(Machine.restore(bundle, node, settings)) as trial:
        trial.guest.run_in_shell(b"ls", _COMMAND_SECONDS, 0)
        return bundle.manifest.model_copy(update={"hot": trial.touched()})


@dataclass(frozen=True)
class _Blank:
    """A VM that has never run: its memory and its image are zeros, and its disk is empty."""

    system: System
    tools: str
    shape: Shape
    disk_mib: int
    platform: dict[str, str]

    def lay_out(self, folder: Path) -> Manifest:
        link_all(self.system.folder, folder, [self.tools])
        create_disk(folder / "empty", self.disk_mib)
        no_image = [write_layer(folder, DRIVE_BYTES, []).name]
        return Manifest(
            format=2 if self.shape.more_images else 1,
            platform=self.platform,
            shape=self.shape,
            memory=[write_layer(folder, self.shape.memory_bytes, []).name],
            disk=[write_layer(folder, self.disk_mib << 20, sparse.read(folder / "empty")).name],
            tools=[self.tools],
            image=no_image,
            more_images=[no_image] * self.shape.more_images,
        )


@dataclass(frozen=True)
class WithImages:
    """A saved VM with images on some of its empty drives, by number. Its own image is number 0."""

    saved: Origin
    images: Mapping[int, ImageSource]

    def lay_out(self, folder: Path) -> Manifest:
        manifest = self.saved.lay_out(folder)
        stacks, foreign = [manifest.image, *manifest.more_images], dict(manifest.foreign)
        for number, source in self.images.items():
            # Images with a common base have layers in common, and a folder takes each only once.
            with TemporaryDirectory(dir=folder) as own:
                image = source.lay_out(Path(own))
                link_all(Path(own), folder, image.layers)
            # The empty layer beneath keeps the drive at the size that the guest booted with.
            stacks[number] = [*stacks[number], *image.layers]
            foreign |= image.foreign
        drives = {"image": stacks[0], "more_images": stacks[1:], "foreign": foreign}
        return manifest.model_copy(update=drives)
