"""Resolving an image's name to an image in the store, which is pulled if it is not there yet.

names/<hash of the name>          the image that the name last resolved to
tags/<run>-<hash of the name>     the image that it resolves to during one run, on all its nodes
prefixes/<hash>                   who has built a Dockerfile that begins with these instructions
"""

import hashlib
import io
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ValidationError

from agentenv_gym.errors import HostError
from agentenv_gym.images import reference, skopeo
from agentenv_gym.images.image import IMAGES, Image, InvalidImage
from agentenv_gym.images.pull import pull
from agentenv_gym.images.reference import InRegistry, OnDisk
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.local.cache import Cache, fingerprint
from agentenv_gym.storage.manifests.built import Built
from agentenv_gym.storage.manifests.repository import EXCLUSIVE
from agentenv_gym.storage.stores import lease, store_of
from agentenv_gym.storage.stores.interface import Store
from agentenv_gym.storage.stores.patient import PatientStore

logger = logging.getLogger(__name__)

NAMES, TAGS, PREFIXES = "names/", "tags/", "prefixes/"

# How long a registry is given to say what a tag means now, if we have the image that it meant.
_BRIEF_SECONDS = 15.0

run_id = secrets.token_hex(8)
"""Identifies this run. A vector env's actors use the id of the process that made the env."""


class ImageSource(Protocol):
    """An image that may not exist yet."""

    key: str

    def record(self) -> Image: ...

    def lay_out(self, folder: Path) -> Image:
        """Put the image's layers in a folder."""


class Name(BaseModel, frozen=True):
    """The stored result of resolving a name: the image's id, and where to pull it from."""

    format: int = 1
    name: str
    id: str
    source: str = ""


@dataclass(frozen=True)
class _LookupKey:
    """What a resolved name is cached under. `version` is the run, or a file's time and size."""

    store: str
    name: str
    version: object


_answers: dict[_LookupKey, Name] = {}


def named(node: NodeSettings, text: object, base: Path = Path()) -> Built[Image]:
    """Return the image that a registry reference, `oci:` or `docker-archive:` names."""
    found = reference.mapped(reference.parse(text, base), node.image_map)
    store = store_of(node)
    if isinstance(found, OnDisk):
        lookup = _LookupKey(node.store, str(found), _version_on_disk(found))
        name = _resolve_once(lookup, store, lambda: _identify(found))
    else:
        lookup = _LookupKey(node.store, str(found), run_id)
        name = _resolve_once(lookup, store, lambda: _pinned_for_run(store, found))
    source, cache = reference.parse(name.source), Cache.of(node)
    return Built(
        node, IMAGES + name.id, Image, lambda to: pull(cache, name.name, source, name.id, to)
    )


def config_of(image: Built[Image]) -> dict[str, Any]:
    """Return an image's OCI `config`. One that the first release stored is converted anew."""
    config = image.record().config
    return (image.rebuild().config or {}) if config is None else config


def remember_name(store: Store, name: str, image_id: str) -> None:
    """Note which image a name stands for, so that `agentenv-gym images list` can show it."""
    _write(store, NAMES + fingerprint(name), Name(name=name, id=image_id))


def names(store: Store, prefix: str = NAMES) -> dict[str, Name]:
    found = {each.key: _read(store, each.key) for each in store.list(prefix)}
    return {key: name for key, name in found.items() if name}


def _resolve_once(lookup: _LookupKey, store: Store, find: Callable[[], Name]) -> Name:
    """Return the cached result of a lookup, or call `find` and record its result in the store."""
    if lookup not in _answers:
        name, key = find(), NAMES + fingerprint(lookup.name)
        if _read(store, key) != name:
            _write(store, key, name)
        _answers[lookup] = name
    return _answers[lookup]


def _identify(image: OnDisk) -> Name:
    image_id = hashlib.sha256(skopeo.config(image)).hexdigest()
    return Name(name=str(image), id=image_id, source=image.address)


def _version_on_disk(image: OnDisk) -> tuple[int, int]:
    path = image.path / "index.json" if image.transport == "oci" else image.path
    try:
        status = os.stat(path)
    except OSError as error:
        raise InvalidImage(f"cannot use the image {image}: {path}: {error.strerror}") from None
    return status.st_mtime_ns, status.st_size


def _pinned_for_run(store: PatientStore, image: InRegistry) -> Name:
    """Resolve a tag once for the run, so that all its nodes use the same image."""
    key = f"{TAGS}{run_id}-{fingerprint(str(image))}"
    if name := _read(store, key):
        return name
    with lease.exclusive(store, EXCLUSIVE, fingerprint(key), f"another process to look up {image}"):
        if not (name := _read(store, key)):
            _write(store, key, name := _resolve(store, image))
    return name


def _resolve(store: PatientStore, image: InRegistry) -> Name:
    last = _read(store, NAMES + fingerprint(str(image)))
    if last and image.version.startswith("@"):
        return last
    if last and store.stat(IMAGES + last.id):
        try:
            pinned, manifest = skopeo.pin(image, outage_seconds=0, timeout=_BRIEF_SECONDS)
        except HostError as error:
            logger.warning("Using what %s meant last time: %s", image, error)
            return last
    else:
        pinned, manifest = skopeo.pin(image, store.outage_seconds)
    image_id = manifest["config"]["digest"].removeprefix("sha256:")
    return Name(name=str(image), id=image_id, source=str(pinned))


def _read(store: Store, key: str) -> Name | None:
    """Return a stored name, or None if it is missing or invalid, so that it is resolved again."""
    with suppress(ValidationError):
        return Name.model_validate_json(store.get(key) or b"")
    return None


def _write(store: Store, key: str, name: Name) -> None:
    store.put(key, io.BytesIO(name.model_dump_json().encode()))
