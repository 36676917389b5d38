"""The image of a Dockerfile, which is built once for each store."""

import functools
import logging
import re
from dataclasses import replace
from pathlib import Path

from agentenv_gym import network
from agentenv_gym.builds import in_vm, on_host, prefixes
from agentenv_gym.builds.source import Source
from agentenv_gym.host import progress
from agentenv_gym.images import catalog
from agentenv_gym.images.image import IMAGES, Image
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import fingerprint
from agentenv_gym.storage.manifests.built import Built
from agentenv_gym.storage.stores import store_of

logger = logging.getLogger(__name__)

_DEFAULT_SECONDS = 3600.0


def image_of(
    settings: Settings, source: Source | Path, seconds: float = _DEFAULT_SECONDS
) -> Built[Image]:
    """Return the image of a Dockerfile, or of a folder's. It is built when it is first needed."""
    source = _with_user_args(Source(source) if isinstance(source, Path) else source, settings)
    node, seconds = settings.node, settings.build_timeout or seconds
    image_id = source.digest(node.image_map)

    def build_into(folder: Path) -> Image:
        with progress.working(f"Building {source}") as show:
            if settings.builder == "host":
                image = on_host.build(node, source, seconds, folder, show)
            else:
                image = in_vm.Build(_with_network(settings), source, seconds, show).into(folder)
        catalog.remember_name(store_of(node), str(source.context), image_id)
        return image

    usual = Built(node, IMAGES + image_id, Image, build_into)
    access = settings.build_network or ("none" if network.problem() else "public")
    if settings.builder == "host" or access == "public" or usual.exists():
        return usual
    # A Dockerfile may go on after a failed download, and its image must not pass for the usual one.
    image_id = fingerprint([image_id, access, access == "allowlist" and settings.allowed_hosts])
    return Built(node, IMAGES + image_id, Image, build_into)


def announce(settings: Settings, source: Source) -> None:
    """Tell other builds of the instructions that one which is still to come begins with."""
    if settings.builder != "host" and not image_of(settings, source).exists():
        prefixes.shared(store_of(settings.node), _with_user_args(source, settings))


def _with_user_args(source: Source, settings: Settings) -> Source:
    """Add those of the setting `build_args` that the Dockerfile mentions."""
    words = set(re.findall(r"\w+", source.text)) if settings.build_args else set()
    given = {name: value for name, value in settings.build_args.items() if name in words}
    return replace(source, args={**source.args, **given})


def _with_network(settings: Settings) -> Settings:
    if settings.build_network:
        return settings
    if problem := network.problem():
        _warn_of_no_network(problem)
    return settings.model_copy(update={"build_network": "none" if problem else "public"})


@functools.cache
def _warn_of_no_network(problem: str) -> None:
    logger.warning(
        'Dockerfiles get no network, which cannot be made: %s. Set builder="host" to build trusted '
        'ones with this host\'s network, or build_network="none" to accept this silently.',
        problem,
    )
