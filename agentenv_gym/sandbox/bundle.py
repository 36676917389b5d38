"""A saved VM: a manifest, and a folder with a hard link to each layer that it names.

So each bundle is whole in itself, costs only its own new layers, and can be removed at any time.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import AwareDatetime, BaseModel, Field

from agentenv_gym.errors import HostError, IncompatibleSnapshot, host_errors
from agentenv_gym.guest import protocol
from agentenv_gym.storage import blobs, sparse
from agentenv_gym.vmm.interface import Shape

FORMAT = 1

_MANIFEST = "manifest.json"

Digest = Annotated[str, Field(pattern=blobs.NAME_PATTERN)]
Layers = Annotated[list[Digest], Field(min_length=1)]


class Manifest(BaseModel, frozen=True):
    """All that a restore needs. The guest's kernel and agent are in its memory and on its tools."""

    format: int = FORMAT
    guest_protocol: int = protocol.VERSION
    platform: dict[str, str]
    shape: Shape
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    labels: dict[str, str] = Field(default_factory=dict)
    owner: str | None = None
    """The key of a lease, in a store, with which the snapshot ends. None makes it permanent."""
    memory: Layers
    disk: Layers
    files: dict[str, Digest]
    """The read-only drives, the state of the devices, and what higher layers have attached."""

    @classmethod
    def parse(cls, text: bytes, where: object) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] <= FORMAT:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise HostError(f"the manifest {where} is damaged: {error}") from error
        raise IncompatibleSnapshot(
            f"{where} has format {fields['format']}, and this release reads up to {FORMAT}. "
            "Upgrade agentenv-gym."
        )

    def text(self) -> bytes:
        return self.model_dump_json(indent=2).encode()

    def digests(self) -> set[str]:
        return {*self.memory, *self.disk, *self.files.values()}

    def check_compatible(self, platform: dict[str, str]) -> None:
        """Raise `IncompatibleSnapshot`, with the first difference, unless a host can restore."""
        for name, here in platform.items():
            if (there := self.platform.get(name)) != here:
                raise IncompatibleSnapshot(
                    f"the snapshot was taken with {name} {there!r}, and this host has {here!r}"
                )
        if self.guest_protocol > protocol.VERSION:
            raise IncompatibleSnapshot(
                f"the snapshot's guest agent speaks protocol {self.guest_protocol}, and this "
                f"release speaks up to {protocol.VERSION}. Upgrade agentenv-gym."
            )


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, Manifest.parse((folder / _MANIFEST).read_bytes(), folder / _MANIFEST))

    @classmethod
    def create(cls, folder: Path, manifest: Manifest, source: Path) -> Self:
        """Leave in `folder` just what the manifest names, taking from `source` what it lacks."""
        mirror(source, folder, manifest)
        (folder / _MANIFEST).write_bytes(manifest.text())
        return cls(folder, manifest)

    def attachment(self, name: str) -> bytes | None:
        if name not in self.manifest.files:
            return None
        path = self.folder / self.manifest.files[name]
        with host_errors("read a snapshot"):
            blobs.check(path)
            return path.read_bytes()


def mirror(source: Path, target: Path, manifest: Manifest) -> None:
    """Make the layers in `target` those of the manifest, checking each that is taken over."""
    wanted, present = manifest.digests(), {path.name for path in target.glob("?" * 64)}
    for name in wanted - present:
        blobs.check(source / name)
        sparse.share(source / name, target / name)
    for name in present - wanted:
        (target / name).unlink()
