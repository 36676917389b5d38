"""The cache folder: the guest, copies of what stores hold, and running processes' scratch space."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentenv_gym.errors import host_errors
from agentenv_gym.host import waiting
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.local import scratch

LAYERS, CHUNKS, WHOLE = "layers", "chunks", "whole"
"""The folders of copies: whole layers, parts of layers, and stacks that were written out."""

HELPERS = "helpers"
SUITES = "suites"
"""Checkouts of git repositories of tasks. They are outside the cache's limit."""


@dataclass(frozen=True)
class Cache:
    """A node's cache folder and its size limit."""

    root: Path
    limit_bytes: int = 1 << 62
    is_frugal: bool = False
    """Whether to keep the page cache small, at some cost in speed. A memory budget sets this."""
    outage_seconds: float = 0.0
    """How long a read that misses the cache waits for a store or a registry that is down."""

    @classmethod
    def of(cls, node: NodeSettings) -> Self:
        is_frugal = bool(node.memory_budget_mib)
        return cls(node.cache_dir, node.cache_limit_mib << 20, is_frugal, node.outage_timeout)

    @property
    def scratch_root(self) -> Path:
        return self.root / "scratch"

    def entry(self, kind: str, inputs: object) -> Path:
        """Return the path of the cache entry that is built from `inputs`."""
        return self.root / kind / fingerprint(inputs)

    def build_once(self, entry: Path, build: Callable[[Path], None]) -> Path:
        """Return `entry`, after having `build` fill it if nobody has yet.

        Of several processes, one builds and the others wait. An entry appears whole or not at all.
        """
        with host_errors(f"write to the cache {self.root}"):
            if entry.exists():
                return entry
            entry.parent.mkdir(parents=True, exist_ok=True)
            with waiting.locked(entry.with_suffix(".lock"), f"another process to build {entry}"):
                if not entry.exists():
                    with self.temporary_folder() as folder:
                        build(folder)
                        publish(folder, entry)
        return entry

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """Yield an empty folder, which is removed afterwards unless it has been moved."""
        with host_errors(f"write to the cache {self.root}"):
            folder = scratch.new_folder(self.scratch_root, "tmp")
        try:
            yield folder
        finally:
            scratch.remove(folder)


def fingerprint(inputs: object) -> str:
    """Return a hash of JSON values and bytes."""
    text = json.dumps(inputs, sort_keys=True, default=lambda b: hashlib.sha256(b).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def publish(folder: Path, target: Path) -> None:
    """Sync a folder and rename it to `target`, so that a power cut cannot leave it partial."""
    for path in (*folder.iterdir(), folder):
        sync(path)
    folder.rename(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
