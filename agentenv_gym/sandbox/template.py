"""Templates: VMs that are prepared once, saved, and restored ever after."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

from agentenv_gym.errors import host_errors
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import progress
from agentenv_gym.images.build import GuestFiles, build_guest, guest_inputs
from agentenv_gym.images.disk import create_disk
from agentenv_gym.sandbox.bundle import FORMAT, Bundle, Manifest
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.sandbox.repository import TEMPLATES, Repository
from agentenv_gym.settings import Settings
from agentenv_gym.storage import blobs, lease, sparse
from agentenv_gym.storage.cache import Cache
from agentenv_gym.storage.stack import write_layer
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import Shape

# What this reads stays in the guest's page cache, which all of a template's VMs share.
_WARM_UP = b"ls -l / | cat | grep x | sed s/x/y/; git --version; python3 -c 'import json, re'"


def booted_template(settings: Settings) -> Bundle:
    """Return the default image, booted. This is the only place where a kernel boots."""
    backend, cache = open_backend(settings), Cache(settings.cache_dir)
    shape = Shape(settings.vcpus, settings.memory_mib, settings.has_network_device)

    def build(folder: Path) -> None:
        guest = build_guest(cache)
        with progress.working(f"Booting a {shape.memory_mib} MiB guest, once"):
            with cache.temporary_folder() as empty:
                blank = _blank(empty, guest, shape, settings.disk_mib, backend.platform())
                machine = Machine.boot(settings, blank, guest.kernel, guest.initramfs)
            with closing(machine):
                _warm_up(machine, guest)
                machine.save(folder)

    hardware = [backend.platform(), backend.kernel_arguments, astuple(shape), settings.disk_mib]
    return _template(settings, [FORMAT, guest_inputs(), _WARM_UP, hardware], build)


def derived_template(
    settings: Settings, inputs: object, prepare: Callable[[Machine], None]
) -> Bundle:
    """Return the booted template as `prepare` leaves it. `inputs` is all that this depends on."""
    parent = booted_template(settings)

    def build(folder: Path) -> None:
        with closing(Machine.restore(settings, parent)) as machine:
            prepare(machine)
            machine.save(folder)

    return _template(settings, [parent.folder.name, inputs], build)


def _template(settings: Settings, inputs: object, build: Callable[[Path], None]) -> Bundle:
    """Build once for this node or, with a store in S3, once for all nodes."""
    cache = Cache(settings.cache_dir)
    entry = cache.entry("templates", [inputs, settings.store if settings.has_shared_store else ""])

    def fetch_or_build(folder: Path) -> None:
        repository, key = Repository(settings), TEMPLATES + entry.name
        if not (manifest := repository.manifest(key)):
            with lease.exclusive(repository.store, f"build-{entry.name}"):
                if not (manifest := repository.manifest(key)):
                    build(folder)
                    repository.upload(key, Bundle.read(folder).manifest, folder, owner=None)
                    return
        repository.download(manifest, folder)

    folder = cache.build_once(entry, fetch_or_build if settings.has_shared_store else build)
    with host_errors("read a template"):
        return Bundle.read(folder)


def _blank(
    folder: Path, guest: GuestFiles, shape: Shape, disk_mib: int, platform: dict[str, str]
) -> Bundle:
    """Return a VM that has never run: its memory is zeros, and its disk an empty file system."""
    files = {}
    for name, path in ("tools", guest.tools), ("image", guest.image):
        sparse.share(path, folder / name)
        files[name] = blobs.name_by_digest(folder / name)
    create_disk(folder / "disk", disk_mib)
    disk = write_layer(folder, disk_mib << 20, sparse.read(folder / "disk"))
    memory = write_layer(folder, shape.memory_bytes, [])
    layers = {"memory": [memory.name], "disk": [disk.name]}
    return Bundle(folder, Manifest(platform=platform, shape=shape, files=files, **layers))


def _warm_up(machine: Machine, guest: GuestFiles) -> None:
    machine.call(wire.Configure("/", guest.env), wire.Done)
    machine.call(wire.RunInShell(_WARM_UP, 120.0, 0), wire.Output, 120)
    machine.call(wire.Configure("/", {}), wire.Done)
