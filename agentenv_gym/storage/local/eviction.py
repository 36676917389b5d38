"""Keeping the cache within its size limit, by evicting the least recently used files.

Only copies of what a store or a registry holds are evicted, and only those that have no other hard
link. A file's change time says when it was last used, since linking and unlinking both set it.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agentenv_gym.storage.local.cache import CHUNKS, HELPERS, LAYERS, SUITES, WHOLE, Cache
from agentenv_gym.storage.local.usage_file import locked_usage_file

logger = logging.getLogger(__name__)

# Fractions of the limit. Eviction starts above the high mark and stops at the low one. The rest is
# left for what running VMs write, which `make_room` is not told about.
_HIGH_MARK, _LOW_MARK = 0.9, 0.8
# Measuring the cache is slow, so at least this fraction of the limit is added between scans.
_MIN_ALLOWANCE = 0.03


def make_room(cache: Cache, size: int) -> None:
    """Account for `size` more bytes in the cache, first evicting files if they might not fit."""
    try:
        with locked_usage_file(cache.root / "allowance") as usage_file:
            # The limit that was last applied, and how many bytes may be added before the next scan.
            limit, allowance = usage_file.read()
            allowance -= size
            if limit != cache.limit_bytes or allowance < 0 or not size:
                limit, used = cache.limit_bytes, usage(cache.root) + size
                if used > _HIGH_MARK * limit:
                    used -= evict(cache, used - _LOW_MARK * limit)
                allowance = max(_HIGH_MARK * limit - used, _MIN_ALLOWANCE * limit)
            usage_file.write(limit, allowance)
    except OSError as error:
        logger.info("Cannot trim the cache %s: %s", cache.root, error)


def trim(cache: Cache) -> None:
    """Apply the limit now. Call this after work that used a lot of space for a while."""
    make_room(cache, 0)


def evict(cache: Cache, size: float) -> int:
    """Delete unused copies, oldest first, until `size` bytes are freed. Return the bytes freed."""
    found = [each for kind in (LAYERS, CHUNKS, WHOLE) for each in _files(str(cache.root / kind))]
    freed = 0
    for path, status in sorted(found, key=lambda each: each[1].st_ctime_ns):
        if freed < size and status.st_nlink == 1 and not path.endswith(".lock"):
            with suppress(FileNotFoundError):
                os.unlink(path)
                freed += status.st_blocks * 512
    return freed


def usage(folder: Path) -> int:
    """Return the bytes that the files in a folder take on the disk."""
    blocks = {status.st_ino: status.st_blocks for _, status in _files(str(folder))}
    return sum(blocks.values()) * 512


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    # A folder that is absent, unreadable or being removed by its owner is left out of the scan.
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat(follow_symlinks=False)
            elif entry.name not in (HELPERS, SUITES):
                yield from _files(entry.path)
