"""Templates: VMs that are prepared once, saved, and restored ever after."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import progress
from agentenv_gym.images.build import GuestFiles, build_guest
from agentenv_gym.sandbox.bundle import FORMAT, Bundle
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.settings import Settings
from agentenv_gym.storage import layer
from agentenv_gym.storage.cache import Cache
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import BASE_MEMORY, Shape

# What this reads stays in the guest's page cache, which all of a template's VMs share.
_WARM_UP = b"ls -l / | cat | grep x | sed s/x/y/; git --version; python3 -c 'import json, re'"


def booted_template(settings: Settings) -> Bundle:
    """Return the default image, booted. This is the only place where a kernel boots."""
    backend, cache = open_backend(settings), Cache(settings.cache_dir)
    guest = build_guest(cache)
    shape = Shape(settings.vcpus, settings.memory_mib)

    def build(folder: Path) -> None:
        with (
            progress.working(f"Booting a {shape.memory_mib} MiB guest, once"),
            closing(Machine.boot(backend, cache, shape, settings.disk_mib, guest)) as machine,
        ):
            _warm_up(machine, guest)
            _flatten(machine.save(folder), shape)

    software = [guest.tools.parent.name, guest.image.parent.name, guest.env, _WARM_UP]
    hardware = [backend.platform(), backend.kernel_arguments, astuple(shape), settings.disk_mib]
    return Bundle(cache.build_once(cache.entry("templates", [FORMAT, software, hardware]), build))


def derived_template(
    settings: Settings, inputs: object, prepare: Callable[[Machine], None]
) -> Bundle:
    """Return the booted template as `prepare` leaves it. `inputs` is all that this depends on."""
    cache = Cache(settings.cache_dir)
    parent = booted_template(settings)

    def build(folder: Path) -> None:
        with closing(Machine.restore(open_backend(settings), cache, parent)) as machine:
            prepare(machine)
            machine.save(folder)

    return Bundle(cache.build_once(cache.entry("templates", [parent.folder.name, inputs]), build))


def _warm_up(machine: Machine, guest: GuestFiles) -> None:
    machine.call(wire.Configure("/", guest.env), wire.Done)
    machine.call(wire.RunInShell(_WARM_UP, 120.0, 0), wire.Output, 120)
    machine.call(wire.Configure("/", {}), wire.Done)


def _flatten(bundle: Bundle, shape: Shape) -> None:
    """Make a booted VM's memory the base, which its descendants share instead of copying."""
    base, changes = bundle.folder / BASE_MEMORY, bundle.state.memory_changes
    base.unlink()
    layer.unpack(changes, base)
    changes.unlink()
    layer.write(changes, shape.memory_bytes, [])
