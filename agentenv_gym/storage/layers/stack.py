"""Stacks of layers, each read as one device."""

import bisect
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from agentenv_gym.storage.formats import lsmt, sparse
from agentenv_gym.storage.formats.lsmt import Layer, LocalFile
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.storage.layers import remote
from agentenv_gym.storage.local import blobs
from agentenv_gym.storage.local.cache import Cache

MAX_DEPTH = 16
PAGE = 4096

_NO_LAYER = -1
_PARALLEL_OPENS = 16
_open_layers: weakref.WeakValueDictionary[object, Layer] = weakref.WeakValueDictionary()


class Stack:
    """A read-only disk or memory image that is made of layers, lowest first.

    A higher layer hides a lower one, and a range that no layer holds reads as zeros. The layers'
    indexes are merged into one, so a read costs the same at any depth.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = tuple(layers)
        self.size = max(layer.size for layer in layers)
        edges = [edge for layer in layers for edge in (layer.starts, layer.ends)]
        # The cuts divide the device into spans that each come from one place. A span has an owner,
        # which is the number of its layer, and a position in that layer's file.
        self._cuts = np.unique(np.concatenate([np.array([0, self.size]), *edges]))
        self._owners = np.full(len(self._cuts) - 1, _NO_LAYER)
        self._positions = np.full(len(self._cuts) - 1, -1)
        for number, layer in enumerate(layers):
            first, last = np.searchsorted(self._cuts, [layer.starts, layer.ends])
            counts = last - first
            entry = np.repeat(np.arange(len(counts)), counts)
            covered = np.arange(len(entry)) + (first - np.cumsum(counts) + counts)[entry]
            position = layer.positions[entry]
            inside = self._cuts[covered] - layer.starts[entry]
            self._owners[covered] = number
            self._positions[covered] = np.where(position < 0, -1, position + inside)

    @classmethod
    def open(cls, cache: Cache, folder: Path, names: Sequence[str]) -> Self:
        """Open layers, lowest first. Stacks that share a layer share its descriptor and index."""
        pointers = [folder / (name + remote.SUFFIX) for name in names]
        with ThreadPoolExecutor(_PARALLEL_OPENS) as threads:
            opening = {
                x.stem: threads.submit(_open_remote, x, cache) for x in pointers if x.exists()
            }
        return cls(
            [opening[x].result() if x in opening else _open_layer(folder / x) for x in names]
        )

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def read(self, offset: int, count: int) -> bytes:
        data = memoryview(bytearray(count))
        return bytes(data[: self.read_into(data, offset)])

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill a buffer, and return the number of bytes, which is less at the device's end."""
        end = max(offset, min(offset + len(buffer), self.size))
        # A memoryview gives plain integers, which are far quicker than NumPy's for a few at a time.
        cuts, owners, positions = self._cuts.data, self._owners.data, self._positions.data
        at, span = offset, bisect.bisect_right(cuts, offset) - 1
        while at < end:
            stop = min(cuts[span + 1], end)
            part = buffer[at - offset : stop - offset]
            if (position := positions[span]) >= 0:
                self.layers[owners[span]].read_into(part, position + at - cuts[span])
            else:
                part[:] = bytes(len(part))
            at, span = stop, span + 1
        return end - offset

    @property
    def held_bytes(self) -> int:
        return int(np.diff(self._cuts)[self._owners != _NO_LAYER].sum())

    def pieces(self) -> Iterator[Piece]:
        """Yield the data of every range that some layer holds."""
        for first, last in sparse.runs(self._owners != _NO_LAYER, 1):
            start, end = int(self._cuts[first]), int(self._cuts[last])
            for offset in range(start, end, sparse.PIECE_BYTES):
                yield offset, self.read(offset, min(sparse.PIECE_BYTES, end - offset))

    def extended(self, folder: Path, candidates: Iterable[Piece]) -> "Stack":
        """Return this stack plus those pages that differ from it. New layers go into `folder`."""
        top = write_layer(folder, self.size, self._differences(candidates))
        if not len(top.starts):
            return self
        layers = [layer for layer in (*self.layers, top) if len(layer.starts)]
        if len(layers) > MAX_DEPTH:
            kept = _layers_to_keep([layer.stored_bytes for layer in layers])
            layers[kept:] = [write_layer(folder, self.size, Stack(layers[kept:]).pieces())]
        return Stack(layers)

    def _differences(self, candidates: Iterable[Piece]) -> Iterator[Piece]:
        for offset, new in candidates:
            old = bytearray(len(new))
            self.read_into(memoryview(old), offset)
            if new == old:
                continue
            # Pieces are mostly a few pages long, and NumPy would take longer to start.
            start = 0
            for at in range(0, len(new), PAGE):
                if new[at : at + PAGE] == old[at : at + PAGE]:
                    if start < at:
                        yield offset + start, new[start:at]
                    start = at + PAGE
            if start < len(new):
                yield offset + start, new[start:]


def write_layer(folder: Path, size: int, pieces: Iterable[Piece]) -> Layer:
    """Make a layer, named by its digest."""
    lsmt.write(folder / "new-layer", size, pieces)
    return _open_layer(folder / blobs.name_by_digest(folder / "new-layer"))


def _layers_to_keep(sizes: Sequence[int]) -> int:
    """Return how many of the lowest layers to leave alone when the others are merged.

    Merging goes down from the top and stops at the first much larger layer, so big layers are
    seldom rewritten. The lowest is never merged: all of a template's snapshots share it.
    """
    kept = len(sizes) - 2
    while kept > 1 and sizes[kept - 1] <= 2 * sum(sizes[kept:]):
        kept -= 1
    return kept


def _open_layer(path: Path) -> Layer:
    key = path.name, path.stat().st_ino
    return _open_layers.get(key) or _open_layers.setdefault(key, Layer(LocalFile(path)))


def _open_remote(pointer: Path, cache: Cache) -> Layer:
    key = pointer.read_bytes(), cache
    layer = _open_layers.get(key)
    return layer or _open_layers.setdefault(key, Layer(remote.RemoteFile(pointer, cache)))
