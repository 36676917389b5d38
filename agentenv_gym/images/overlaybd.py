"""Images that were published in OverlayBD's format. Their layers need no converting."""

import io
import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentenv_gym.images.image import InvalidImage
from agentenv_gym.storage.formats import zfile
from agentenv_gym.storage.layers.remote import Source
from agentenv_gym.storage.local import blobs

MARK = "containerd.io/snapshot/overlaybd/blob-digest"
"""The annotation by which a layer in this format is known."""

_OTHER_FORMATS = ("turbo-oci", "fastoci")
_PROBE_BYTES = 8192
# This is short, since an image that cannot be probed is downloaded whole.
_PROBE_OUTAGE_SECONDS = 10.0
_COPY_BYTES = 8 << 20


def is_overlaybd(name: str, manifest: dict[str, Any]) -> bool:
    keys = [key for layer in manifest["layers"] for key in layer.get("annotations") or {}]
    if any(other in key for key in keys for other in _OTHER_FORMATS):
        raise InvalidImage(f"cannot use the image {name}: TurboOCI is not supported")
    return MARK in keys


def locate(repository: str, layer: dict[str, Any]) -> Source | None:
    """Return where a layer lies in its registry, if its blocks can be checked as they are read."""
    blob = Source(location=repository, key=layer["digest"], size=layer["size"])
    start, size = _contents(blob.fetcher(_PROBE_OUTAGE_SECONDS), blob.size)
    source = blob.model_copy(update={"start": start, "size": size})
    fetch = source.fetcher(_PROBE_OUTAGE_SECONDS)
    is_checked = (
        zfile.is_zfile(fetch(0, min(size, _PROBE_BYTES)))
        and zfile.Reader(fetch, size, str(source)).has_checksums
    )
    return source if is_checked else None


def unpack(blob: Path, folder: Path) -> str:
    """Turn a downloaded blob into a layer in `folder`, and return its name."""
    with blob.open("rb") as file, (folder / "new-layer").open("xb") as target:

        def read(offset: int, count: int) -> bytes:
            file.seek(start + offset)
            return file.read(count)

        start = 0
        start, size = _contents(read, blob.stat().st_size)
        if zfile.is_zfile(read(0, _PROBE_BYTES)):
            target.writelines(zfile.Reader(read, size, blob.name))
        else:
            spans = range(0, size, _COPY_BYTES)
            target.writelines(read(at, min(_COPY_BYTES, size - at)) for at in spans)
    return blobs.name_by_digest(folder / "new-layer")


def _contents(fetch: Callable[[int, int], bytes], size: int) -> tuple[int, int]:
    """Return the offset and the size of the layer in a blob, which may wrap it in a tar file."""
    head = io.BytesIO(fetch(0, min(size, _PROBE_BYTES)))
    # A blob that does not parse as a tar file is the layer itself.
    with suppress(tarfile.TarError), tarfile.open(fileobj=head, mode="r:") as tar:
        if member := tar.next():
            return member.offset_data, member.size
    return 0, size
