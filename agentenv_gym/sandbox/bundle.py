"""A saved VM: a folder of files that never change, and the manifest that describes them.

Files that a VM only reads are hard links shared with its template, so each bundle is whole in
itself, and removing one harms no other.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import AwareDatetime, BaseModel, Field

from agentenv_gym.errors import HostError, IncompatibleSnapshot
from agentenv_gym.guest import protocol
from agentenv_gym.vmm.interface import BASE_MEMORY, SavedState, Shape

FORMAT = 1
MANIFEST = "manifest.json"
SHARED_FILES = ("tools", "image", BASE_MEMORY)


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    guest_protocol: int = protocol.VERSION
    platform: dict[str, str]
    shape: Shape
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    labels: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    folder: Path

    @property
    def state(self) -> SavedState:
        return SavedState(self.folder / "devices", self.folder / "memory.layer")

    @property
    def disk(self) -> Path:
        return self.folder / "disk.layer"

    def seal(self, manifest: Manifest) -> Self:
        (self.folder / MANIFEST).write_text(manifest.model_dump_json(indent=2))
        return self

    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] <= FORMAT:
                return Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise HostError(f"the manifest {path} is damaged: {error}") from error
        raise IncompatibleSnapshot(
            f"{path} has format {fields['format']}, and this release reads up to {FORMAT}. "
            "Upgrade agentenv-gym."
        )

    def attach(self, name: str, data: bytes) -> None:
        """Keep something of a higher layer's with the VM, such as the state of an episode."""
        (self.folder / f"{name}.attachment").write_bytes(data)

    def attachment(self, name: str) -> bytes | None:
        path = self.folder / f"{name}.attachment"
        return path.read_bytes() if path.exists() else None


def check_compatible(manifest: Manifest, platform: dict[str, str]) -> None:
    """Raise `IncompatibleSnapshot`, naming the first difference, unless this host can restore."""
    for name, here in platform.items():
        if (there := manifest.platform.get(name)) != here:
            raise IncompatibleSnapshot(
                f"the snapshot was taken with {name} {there!r}, and this host has {here!r}"
            )
    if manifest.guest_protocol > protocol.VERSION:
        raise IncompatibleSnapshot(
            f"the snapshot's guest agent speaks protocol {manifest.guest_protocol}, and this "
            f"release speaks up to {protocol.VERSION}. Upgrade agentenv-gym."
        )
