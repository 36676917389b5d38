"""Fetching an image, and turning it into layers."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentenv_gym.errors import HostError
from agentenv_gym.host import progress
from agentenv_gym.host.threads import in_parallel
from agentenv_gym.images import overlaybd, skopeo
from agentenv_gym.images.convert import Converter
from agentenv_gym.images.image import Image, InvalidImage
from agentenv_gym.images.reference import InRegistry, Reference
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.local.cache import Cache

logger = logging.getLogger(__name__)


def pull(cache: Cache, name: str, source: Reference, image_id: str, folder: Path) -> Image:
    """Put the layers of the image with this id, which lies at `source`, in an empty folder."""
    with progress.working(f"Pulling {name}") as show, cache.temporary_folder() as blobs:
        patience = cache.outage_seconds
        config = skopeo.config(source, patience)
        if isinstance(source, InRegistry):
            manifest = skopeo.pin(source, patience)[1]
            if image := _remote_image(name, source, manifest, json.loads(config)):
                return image
            eviction.make_room(cache, sum(layer["size"] for layer in manifest["layers"]))
        show("downloading")
        skopeo.copy(source, blobs, patience)
        if hashlib.sha256(skopeo.config(source, patience)).hexdigest() != image_id:
            raise HostError(f"the image {name} changed while it was read: try again")
        return convert(cache, name, blobs, folder, show)


def convert(
    cache: Cache, name: str, blobs: Path, folder: Path, show: Callable[[str], None]
) -> Image:
    """Turn an image in skopeo's `dir:` format into layers. The blobs may be deleted."""
    manifest = json.loads((blobs / "manifest.json").read_bytes())
    config = json.loads((blobs / _hex(manifest["config"])).read_bytes())
    settings = config.get("config") or {}
    manifest["layers"] = manifest.get("layers") or []
    paths = [blobs / _hex(layer) for layer in manifest["layers"]]
    if overlaybd.is_overlaybd(name, manifest):
        names = [overlaybd.unpack(path, folder) for path in paths]
        size = sum((folder / each).stat().st_size for each in names)
        return Image.of(names, size, settings)
    diff_ids = config.get("rootfs", {}).get("diff_ids") or []
    if len(diff_ids) != len(paths):
        raise InvalidImage(
            f"cannot use the image {name}: its configuration lists other layers "
            f"({len(diff_ids)}, where its manifest has {len(paths)})"
        )
    converter = Converter(name, folder)
    for number, (path, diff_id) in enumerate(zip(paths, diff_ids, strict=True), start=1):
        show(f"converting layer {number} of {len(paths)}")
        eviction.make_room(cache, path.stat().st_size)
        converter.add(path, diff_id)
        if path not in paths[number:]:
            path.unlink()
    return converter.finish(settings)


def _remote_image(
    name: str, source: InRegistry, manifest: dict[str, Any], config: dict[str, Any]
) -> Image | None:
    """Return an image whose layers stay in the registry, if they can be read there."""
    if not overlaybd.is_overlaybd(name, manifest):
        return None
    layers = manifest["layers"]
    try:
        found = in_parallel(lambda layer: overlaybd.locate(source.repository, layer), layers)
    except HostError as error:
        # skopeo knows more ways to a registry than we do, such as mirrors and private CAs.
        logger.warning("%s cannot be read on demand, so it is downloaded whole: %s", name, error)
        return None
    if not all(found):
        return None
    return Image.of(
        [_hex(layer) for layer in layers],
        sum(layer["size"] for layer in layers),
        config.get("config") or {},
        foreign={_hex(layer): each for layer, each in zip(layers, found, strict=True) if each},
    )


def _hex(descriptor: dict[str, Any]) -> str:
    return str(descriptor["digest"]).removeprefix("sha256:")
