"""Sending a folder of the driver's to a node that does not have it."""

import hashlib
import io
import tarfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from agentenv_gym.errors import LimitExceeded, on_the_host
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks import Task
from agentenv_gym.tasks.format.in_memory import MAX_BYTES, write_once
from agentenv_gym.tasks.task import spec_of


@dataclass(frozen=True)
class Parcel:
    """A folder as a tar archive. It is a task's `Location`, and can be a Dockerfile's too."""

    origin: Path
    digest: str
    archive: bytes = field(repr=False, compare=False)

    @classmethod
    def of(cls, folder: Path) -> Self:
        size = 0

        def counted(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            nonlocal size
            if (size := size + entry.size) > MAX_BYTES:
                raise LimitExceeded(
                    f'placement="cluster" sends {folder} to a node, and it has over {MAX_BYTES} '
                    "bytes. Put large data in an image."
                )
            # A plug-in writes these anew for each trial, which must not change the digest.
            is_fresh = entry.name in ("task.toml", "instruction.md")
            return entry.replace(mtime=0) if is_fresh else entry

        archive = io.BytesIO()
        try:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for child in sorted(folder.iterdir()):
                    # A task's `environment` may be a link to a folder that several tasks share.
                    is_followed = child.name == "environment" and child.is_dir()
                    tar.add(child.resolve() if is_followed else child, child.name, filter=counted)
        except OSError as error:
            raise on_the_host(error) from error
        return cls(folder, hashlib.sha256(archive.getbuffer()).hexdigest(), archive.getvalue())

    def __str__(self) -> str:
        return str(self.origin)

    def check_out(self, cache: Cache) -> Path:
        return write_once(cache, self.digest, self._unpack)

    def _unpack(self, folder: Path) -> None:
        with tarfile.open(fileobj=io.BytesIO(self.archive)) as tar:
            # The driver made the archive. Another filter would change modes, and so a build's key.
            tar.extractall(folder, filter="fully_trusted")


def portable(task: Task) -> Task:
    """Return a task that any node can play. One from git or from Python is that already."""
    spec = spec_of(task)
    if spec.location:
        return task
    parcel = Parcel.of(spec.folder)
    # No such folder exists, so the parcel is unpacked wherever the task is played.
    folder = Path(f"<sent, {parcel.digest[:12]}>", spec.folder.name)
    return replace(task, _spec=replace(spec, folder=folder, location=parcel))
