"""What a long run holds of the host, and whether that grows."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from agentenv_gym.host import memory

SAMPLES = 20
"""How often a run measures what it holds."""

_TOLERANCE = 1.1


class Trend(NamedTuple):
    """The medians of one figure in two parts of a run. The first quarter is left for warming up."""

    second_quarter: float
    last_quarter: float

    @property
    def has_grown(self) -> bool:
        return self.last_quarter > _TOLERANCE * self.second_quarter


def of_processes(processes: Iterable[psutil.Process]) -> dict[str, float]:
    """Return the memory and descriptors of these processes, and the mounts that we can see."""
    found: Counter[str] = Counter()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found["descriptors"] += process.num_fds()
            found["memory_mib"] += memory.proportional_bytes(process.pid) >> 20
            found["processes"] += 1
    return {**found, "mounts": Path("/proc/self/mounts").read_text().count("\n")}


def trends(samples: Sequence[Mapping[str, float]]) -> dict[str, Trend]:
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: Trend(*(statistics.median(each[name] for each in part) for part in parts))
        for name in samples[0]
    }
