"""`agentenv-gym setup`."""

from typing import Annotated

import typer

from agentenv_gym.builds.builder_image import builder_image
from agentenv_gym.cli.options import Config
from agentenv_gym.host import cpu
from agentenv_gym.images.system.build import build_guest
from agentenv_gym.sandbox.templates.build import started_template
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm import backend_name
from agentenv_gym.vmm import firecracker_release as release


def setup(
    firecracker_version: Annotated[
        str | None,
        typer.Option(help="Install this release.", show_default=release.DEFAULT_VERSION),
    ] = None,
    firecracker_sha256: Annotated[
        str | None, typer.Option(help="The archive's checksum, in place of the pinned one.")
    ] = None,
    firecracker_url: Annotated[
        str, typer.Option(help="Where the releases are, for a mirror.")
    ] = release.RELEASES,
    config: Config = None,
) -> None:
    """Do now what the first use would: get the guest, the builder and, with KVM, Firecracker."""
    settings = Settings.load(config)
    if firecracker_version or firecracker_sha256 or lacks_firecracker(settings):
        version = firecracker_version or release.DEFAULT_VERSION
        installed = release.install(settings, version, firecracker_sha256, firecracker_url)
        print(f"Installed Firecracker {release.version(installed)} as {installed}.")
        if (winner := release.locate(settings)) != installed:
            print(f"{winner} takes precedence over it.")
    build_guest(Cache.of(settings))
    if settings.builder == "vm":
        builder_image(Cache.of(settings)).record()
    started_template(settings.node, settings.vm).record()
    print(f"Ready: the back end is {backend_name(settings)}, and the cache {settings.cache_dir}.")


def lacks_firecracker(settings: Settings) -> bool:
    is_wanted = backend_name(settings) == "firecracker" and not cpu.kvm_problem()
    return is_wanted and release.locate(settings) is None
