"""Records: small, versioned JSON documents that name layers, and the folders that hold those."""

import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AwareDatetime, BaseModel, Field

from agentenv_gym.errors import HostError, IncompatibleSnapshot
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.layers.remote import SUFFIX, Source
from agentenv_gym.storage.local import blobs

Digest = Annotated[str, Field(pattern=blobs.NAME_PATTERN)]
Layers = Annotated[list[Digest], Field(min_length=1)]


class Record(BaseModel, frozen=True):
    """A versioned JSON document that names layers: the base of images and snapshot manifests."""

    NEWEST_FORMAT: ClassVar[int] = 1

    format: int = 1
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    owner: str | None = None
    """The key of a lease in the store. The record expires with it. None makes it permanent."""
    foreign: dict[Digest, Source] = Field(default_factory=dict)
    """Layers that stay in the registry which published them, by the digest of their blob."""
    blocks_digests: dict[Digest, Digest] = Field(default_factory=dict)
    """For each layer that is read by range, what its blocks are verified against. See `zfile`."""

    @classmethod
    def parse(cls, text: bytes, where: object) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] <= cls.NEWEST_FORMAT:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise HostError(f"the manifest {where} is damaged: {error}") from error
        raise IncompatibleSnapshot(
            f"{where} has format {fields['format']}, and this release reads up to "
            f"{cls.NEWEST_FORMAT}. Upgrade agentenv-gym."
        )

    def text(self) -> bytes:
        return self.model_dump_json().encode()

    def digests(self) -> set[str]:
        """Return all the layers and files that the record names."""
        return set()

    def whole_files(self) -> set[str]:
        """Return the digests of the files that are not layers, and so cannot be read on demand."""
        return set()


def link_all(source: Path, target: Path, names: Iterable[str]) -> None:
    """Link into `target` those of these layers that it lacks, verifying each local one."""
    present = {name.removesuffix(SUFFIX) for name in os.listdir(target)}
    for name in set(names) - present:
        if (source / (name + SUFFIX)).exists():
            sparse.share(source / (name + SUFFIX), target / (name + SUFFIX))
        else:
            blobs.check(source / name)
            sparse.share(source / name, target / name)


def mirror(source: Path, target: Path, record: Record) -> None:
    """Link the record's layers from `source` into `target`, and remove all its other layers."""
    wanted = record.digests()
    link_all(source, target, wanted)
    for name in os.listdir(target):
        digest = name.removesuffix(SUFFIX)
        if blobs.is_name(digest) and digest not in wanted:
            (target / name).unlink()
