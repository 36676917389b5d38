"""Building a trusted Dockerfile with this host's buildah, in a storage that is thrown away."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from agentenv_gym.builds.source import Source
from agentenv_gym.errors import SetupError
from agentenv_gym.host import programs, waiting
from agentenv_gym.images import reference, skopeo
from agentenv_gym.images.image import Image, InvalidImage
from agentenv_gym.images.pull import convert
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.stores import outages
from agentenv_gym.storage.stores.logins import HUB
from agentenv_gym.storage.stores.outages import Unavailable
from agentenv_gym.storage.stores.registry import is_local

_PULLING = re.compile(r"creating build container|initializing source|copying system image")


def build(
    node: NodeSettings, source: Source, seconds: float, folder: Path, show: Callable[[str], None]
) -> Image:
    """Build an image, and put its layers in an empty folder."""
    purpose, cache = f"build {source}", Cache.of(node)
    program = programs.require("buildah", purpose)
    run = partial(_run_patiently, purpose, node.outage_timeout)
    with cache.temporary_folder() as work:
        (work / "registries").write_text(_registries_conf(node.image_map))
        (work / "inline").write_text(source.inline)
        # Of the storage drivers, only vfs works everywhere: in containers, and without root.
        buildah = [program, "--storage-driver=vfs", f"--registries-conf={work}/registries"]
        buildah += [f"--root={work}/storage", f"--runroot={work}/run"]
        options = ["--isolation=chroot", "--format=docker", f"--platform={skopeo.PLATFORM}"]
        options += ["--pull=false", f"--tag=dir:{work}/image", f"--target={source.target}"]
        options.append(f"--file={work / 'inline' if source.inline else source}")
        options += (f"--build-arg={name}={value}" for name, value in source.args.items())
        try:
            for name, replacement in _replacements_in(source, node.image_map):
                output = run([*buildah, "pull", "--quiet", replacement])
                programs.run([*buildah, "tag", output.split()[-1], name], purpose)
            command = [*buildah, "build", *options, str(source.context)]
            run(command, on_line=show, timeout=seconds)
        except SetupError as error:
            raise InvalidImage(f"{error}{source.line_ending_hint()}") from error
        finally:
            # Without root, these files belong to users that only buildah can act as.
            for verb in "rm", "rmi":
                subprocess.run([*buildah, verb, "--all"], capture_output=True, check=False)
        return convert(cache, str(source.context), work / "image", folder, show)


def _run_patiently(purpose: str, outage_seconds: float, argv: list[str], **options: Any) -> str:
    """Run buildah, again and again while it cannot reach the registry of a base image."""

    def try_once() -> str:
        try:
            return programs.run(argv, purpose, **options)
        except SetupError as error:
            # Its last line is buildah's own. Those before it may come from the Dockerfile.
            reason = str(error).strip().rpartition("\n")[2]
            if _PULLING.search(reason) and skopeo.is_outage(reason):
                raise Unavailable(f"cannot {purpose}: {reason}") from error
            raise

    with waiting.reported(f"buildah to {purpose}", after=600):
        return outages.wait_out(try_once, "a base image's registry", outage_seconds)


def _replacements_in(source: Source, image_map: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each image in `image_map` that the build mentions, with its replacement."""
    text = " ".join([source.text, *source.args.values()])
    for old, new in reference.replacements(image_map).items():
        if isinstance(old, reference.InRegistry) and old.name.rpartition("/")[2] in text:
            yield str(old), new.address


def _registries_conf(image_map: Mapping[str, str]) -> str:
    """Return a registries.conf that makes buildah resolve names as Docker does, with mirrors."""
    places = {host: host for host in ("localhost", "127.0.0.1")}
    places |= {old[:-1]: new[:-1] for old, new in reference.mirrors(image_map).items()}
    lines = [f'unqualified-search-registries = ["{HUB}"]']
    for old, new in places.items():
        is_plain = is_local(new.partition("/")[0])
        fields = {"prefix": old, "location": new, "insecure": is_plain}
        lines += ["[[registry]]", *(f"{key} = {json.dumps(x)}" for key, x in fields.items())]
    return "\n".join(lines) + "\n"
