"""How long VMs have lately waited for their files, so that no policy is charged for that time."""

import collections
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Span = tuple[float, float]

# Anything quicker was served from this node's own disk.
_SLOW_SECONDS = 0.01
_STALL_SECONDS = 4.0
_REMEMBERED_SPANS = 16384


class Fetches(NamedTuple):
    """The seconds for which a VM has waited for stores and registries, in one read and in all."""

    longest: float = 0.0
    total: float = 0.0


class Waits:
    """The start and end times of one file's recent slow reads and writes."""

    def __init__(self) -> None:
        self._busy_since: dict[int, float] = {}
        self._finished: collections.deque[Span] = collections.deque(maxlen=_REMEMBERED_SPANS)

    @contextmanager
    def timing(self) -> Iterator[None]:
        thread = threading.get_ident()
        start = self._busy_since[thread] = time.monotonic()
        try:
            yield
        finally:
            if (end := time.monotonic()) - start > _SLOW_SECONDS:
                self._finished.append((start, end))
            del self._busy_since[thread]

    def since(self, moment: float) -> list[Span]:
        """Return the waits that have ended since a moment, and those that are under way."""
        now = time.monotonic()
        under_way = [(start, now) for start in self._busy_since.copy().values()]
        return under_way + [span for span in self._finished.copy() if span[1] > moment]

    def longest_since(self, moment: float) -> float:
        return max((end - max(start, moment) for start, end in self.since(moment)), default=0.0)

    def has_stalled(self, seconds: float) -> bool:
        now = time.monotonic()
        oldest = min(self._busy_since.copy().values(), default=now)
        is_stuck = now - oldest > min(_STALL_SECONDS, max(1.0, seconds / 2))
        return is_stuck or any(b - a > _STALL_SECONDS for a, b in self.since(now - seconds))


def seconds_waited(files: Iterable[Waits], moment: float) -> float:
    """Return for how long, since a moment, at least one of the files was being waited for."""
    total = 0.0
    for start, end in sorted(span for waits in files for span in waits.since(moment)):
        total += max(0.0, end - max(start, moment))
        moment = max(moment, end)
    return total
