"""Parsing image references, and rewriting them with the `image_map` setting."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from agentenv_gym.images.image import InvalidImage
from agentenv_gym.storage.stores.logins import HUB
from agentenv_gym.storage.stores.registry import SCHEME

_TRANSPORTS = ("oci:", "docker-archive:")
_REFERENCE = re.compile(
    r"(?P<name>[a-z0-9]+(?:[._/-]+[a-z0-9]+)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)


@dataclass(frozen=True)
class InRegistry:
    """A reference to an image in a registry."""

    host: str
    name: str
    version: str
    """`:tag` or `@digest`."""

    @property
    def repository(self) -> str:
        return f"{SCHEME}{self.host}/{self.name}"

    @property
    def address(self) -> str:
        return self.repository + self.version

    def __str__(self) -> str:
        return self.address.removeprefix(SCHEME)


@dataclass(frozen=True)
class OnDisk:
    """A reference to an image in an OCI layout or a Docker archive."""

    transport: str
    path: Path
    tag: str

    @property
    def address(self) -> str:
        return f"{self.transport}:{self.path}{self.tag and ':'}{self.tag}"

    def __str__(self) -> str:
        return self.address


Reference = InRegistry | OnDisk


def parse(text: object, base: Path = Path()) -> Reference:
    """Read a name as Docker does. A relative path starts from `base`."""
    if not isinstance(text, str):
        raise InvalidImage(f"an image's name must be a str, not {text!r}")
    if text.startswith(_TRANSPORTS):
        transport, path, tag = (*text.split(":", 2), "")[:3]
        return OnDisk(transport, Path(os.path.abspath(base / os.path.expanduser(path))), tag)
    host, rest = _split_host(text.removeprefix(SCHEME))
    found = _REFERENCE.fullmatch(rest)
    if not found or not re.fullmatch(r"[\w.\[\]:-]+", host):
        raise InvalidImage(
            f"{text!r} is not an image's name. Give [HOST/]NAME[:TAG][@DIGEST] with NAME in lower "
            "case, oci:PATH[:TAG] or docker-archive:PATH."
        )
    name = f"library/{found['name']}" if host == HUB and "/" not in rest else found["name"]
    version = f"@{found['digest']}" if found["digest"] else f":{found['tag'] or 'latest'}"
    return InRegistry(host, name, version)


def mapped(reference: Reference, image_map: Mapping[str, str]) -> Reference:
    """Rewrite a reference by its exact entry in `image_map`, or else by the longest prefix."""
    if replacement := replacements(image_map).get(reference):
        return replacement
    for prefix, mirror in sorted(mirrors(image_map).items(), reverse=True):
        if isinstance(reference, InRegistry) and str(reference).startswith(prefix):
            return parse(mirror + str(reference).removeprefix(prefix))
    return reference


def replacements(image_map: Mapping[str, str]) -> dict[Reference, Reference]:
    """Return the entries of `image_map` that replace a single image."""
    return {parse(old): parse(new) for old, new in image_map.items() if not old.endswith("/")}


def mirrors(image_map: Mapping[str, str]) -> dict[str, str]:
    """Return the entries for prefixes, with the host spelt out and a slash ending both sides."""
    return {
        "/".join(_split_host(old)): new.removesuffix("/") + "/"
        for old, new in image_map.items()
        if old.endswith("/")
    }


def _split_host(text: str) -> tuple[str, str]:
    first, slash, rest = text.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        return HUB if first == f"index.{HUB}" else first, rest
    return HUB, text
