"""Templates: VMs that are prepared once, saved in the store, and restored ever after.

booted      a kernel and the agent, for one shape of VM
mounted     that, with an image
started     that, with the image's services running, or a task's
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from agentenv_gym.errors import GuestError, SandboxOSError
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import progress
from agentenv_gym.images.build import DefaultImage, System
from agentenv_gym.images.catalog import ImageSource
from agentenv_gym.images.disk import create_disk
from agentenv_gym.images.image import DRIVE_BYTES, InvalidImage, Startup
from agentenv_gym.sandbox.bundle import TEMPLATES, Bundle, Manifest, Origin
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.sandbox.result import Result
from agentenv_gym.settings import Settings
from agentenv_gym.storage import sparse
from agentenv_gym.storage.built import Built
from agentenv_gym.storage.cache import Cache, fingerprint
from agentenv_gym.storage.record import link_all
from agentenv_gym.storage.stack import write_layer
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import Shape

logger = logging.getLogger(__name__)

Template = Built[Manifest]
Prepare = Callable[[Machine, Startup], None]

IMAGE_LABEL = "image"

# What this reads stays in the guest's page cache, which all of a template's VMs share.
_WARM_UP = b"ls -l / | cat | grep x | sed s/x/y/; git --version; python3 -I -c 'import json, re'"
_WARM_UP_SECONDS = 120.0
_LAUNCH_SECONDS = 120.0
_LAUNCH_OUTPUT_BYTES = 2000


def started_template(settings: Settings, image: ImageSource | None = None) -> Template:
    """Return an image as `docker run` would leave it. None means the default image."""
    if image is None:
        return _mounted(settings, DefaultImage(Cache.of(settings)))
    if not image.record().startup.command:
        return _mounted(settings, image)
    return derived_template(settings, image, "entrypoint", launch_entrypoint)


def derived_template(
    settings: Settings, image: ImageSource | None, inputs: object, prepare: Prepare
) -> Template:
    """Return the mounted image as `prepare` leaves it. `inputs` is all that this depends on."""
    source = image or DefaultImage(Cache.of(settings))
    parent = _mounted(settings, source)

    def build(folder: Path) -> Manifest:
        with closing(Machine.restore(settings, parent)) as machine:
            prepare(machine, image.record().startup if image else Startup())
            return _save(settings, machine, folder, source)

    return _template(
        settings, [parent.key, inputs, settings.network, settings.allowed_hosts], build
    )


def launch_entrypoint(machine: Machine, startup: Startup) -> None:
    """Start the image's ENTRYPOINT, if it has one, and wait until it has settled."""
    if not startup.command:
        return
    command = "".join(f"{word}\0" for word in startup.command).encode()
    hint = ". A script with Windows line ends is not found either."
    with _blaming_the_image(f"run its ENTRYPOINT {startup.command}", hint):
        request = wire.Launch(command, _LAUNCH_SECONDS, _LAUNCH_OUTPUT_BYTES)
        reply = machine.call(request, wire.Output, _LAUNCH_SECONDS)
    result = Result._from_guest(reply, _LAUNCH_OUTPUT_BYTES)
    if result.exit_code > 0:
        logger.warning("%s exited with %d: %r", startup.command, result.exit_code, result.output)


def _booted(settings: Settings) -> Template:
    """This is the only place where a kernel boots."""
    backend, system = open_backend(settings), System(Cache.of(settings))
    shape = Shape(settings.vcpus, settings.memory_mib, settings.has_network_device)

    def build(folder: Path) -> Manifest:
        blank = _Blank(system, system.build(), shape, settings.disk_mib, backend.platform())
        with (
            progress.working(f"Booting a {shape.memory_mib} MiB guest, once"),
            closing(Machine.boot(settings, blank, system.kernel, system.initramfs)) as machine,
        ):
            return machine.save(folder).manifest

    hardware = [backend.platform(), backend.kernel_arguments, astuple(shape), settings.disk_mib]
    return _template(settings, [system.folder.name, hardware], build)


def _mounted(settings: Settings, image: ImageSource) -> Template:
    parent = _booted(settings)

    def build(folder: Path) -> Manifest:
        with closing(Machine.restore(settings, _WithImage(parent, image))) as machine:
            startup = image.record().startup
            with _blaming_the_image("start"):
                machine.call(wire.Mount(), wire.Done)
                machine.call(wire.Configure(startup.workdir, startup.env, startup.user), wire.Done)
                request = wire.RunInShell(_WARM_UP, _WARM_UP_SECONDS, 0)
                machine.call(request, wire.Output, _WARM_UP_SECONDS)
                machine.call(wire.Configure(), wire.Done)
            return _save(settings, machine, folder, image)

    return _template(settings, [parent.key, image.key, _WARM_UP], build)


def _template(settings: Settings, inputs: object, build: Callable[[Path], Manifest]) -> Template:
    key = TEMPLATES + fingerprint([Manifest.NEWEST_FORMAT, inputs])
    return Built(settings, key, Manifest, build)


def _save(settings: Settings, machine: Machine, folder: Path, image: ImageSource) -> Manifest:
    """Save a template. If other nodes will fetch it, try it, and note what its start reads."""
    saved = machine.save(folder, {IMAGE_LABEL: image.key}).manifest
    # Many VMs will share all of it.
    bundle = Bundle(folder, saved.model_copy(update={"patch_layers": 0}))
    if not settings.has_shared_store:
        return bundle.manifest
    machine.close()
    with closing(Machine.restore(settings, bundle)) as trial:
        trial.call(wire.RunInShell(b"ls", _WARM_UP_SECONDS, 0), wire.Output, _WARM_UP_SECONDS)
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
        return Manifest(
            platform=self.platform,
            shape=self.shape,
            memory=[write_layer(folder, self.shape.memory_bytes, []).name],
            disk=[write_layer(folder, self.disk_mib << 20, sparse.read(folder / "empty")).name],
            tools=[self.tools],
            image=[write_layer(folder, DRIVE_BYTES, []).name],
        )


@dataclass(frozen=True)
class _WithImage:
    booted: Origin
    image: ImageSource

    def lay_out(self, folder: Path) -> Manifest:
        manifest, image = self.booted.lay_out(folder), self.image.lay_out(folder)
        # The empty layer beneath keeps the drive at the size that the guest booted with.
        layers = [*manifest.image, *image.layers]
        return manifest.model_copy(update={"image": layers, "foreign": image.foreign})


@contextmanager
def _blaming_the_image(doing: str, if_not_found: str = "") -> Iterator[None]:
    try:
        yield
    except (GuestError, SandboxOSError) as error:
        hint = if_not_found if isinstance(error, FileNotFoundError) else ""
        raise InvalidImage(f"the image cannot {doing}: {error}{hint}") from error
