"""The benchmark's samples, and the targets that they are held against."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agentenv_gym.bench.subjects import BASELINE, FLOOR, OURS, PODMAN, SWE_REX

Key = tuple[str, str]
"""A measure, whose name ends with its unit, and a subject."""


class Figures:
    """The samples of one run, by measure and subject."""

    def __init__(self) -> None:
        self._samples: dict[Key, list[float]] = defaultdict(list)

    def add(self, measure: str, subject: str, value: float) -> None:
        self._samples[measure, subject].append(value)

    @contextmanager
    def timing(self, measure: str, subject: str, shares: int = 1) -> Iterator[None]:
        """Add the milliseconds that the block takes, divided by `shares`."""
        started = time.perf_counter()
        yield
        self.add(f"{measure} (ms)", subject, (time.perf_counter() - started) * 1000 / shares)

    def summary(self) -> dict[str, dict[str, dict[str, float]]]:
        found: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        for (measure, subject), values in self._samples.items():
            p50, p99 = np.percentile(values, [50, 99]).round(3).tolist()
            found[measure][subject] = {"p50": p50, "p99": p99, "count": len(values)}
        return dict(found)

    def verdicts(self) -> list[dict[str, object]]:
        """Judge, by their medians, those targets whose two sides were both measured."""
        found: list[dict[str, object]] = []
        for each in TARGETS:
            if each.above in self._samples and each.below in self._samples:
                above, below = (np.median(self._samples[x]) for x in (each.above, each.below))
                ratio = float(above / below)
                is_met = ratio >= each.bound if each.side == "at least" else ratio <= each.bound
                wanted = f"{each.side} {each.bound:g}"
                found.append(
                    {
                        "ratio": each.name,
                        "measured": round(ratio, 2),
                        "target": wanted,
                        "met": is_met,
                    }
                )
        return found


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of two medians."""

    name: str
    above: Key
    below: Key
    side: Literal["at least", "at most"]
    bound: float


def _over_floor(name: str, measure: str, bound: float) -> Target:
    return Target(f"{name}: ours ÷ {FLOOR}", (measure, OURS), (measure, FLOOR), "at most", bound)


def _speed_up(name: str, measure: str, peer: str, bound: float) -> Target:
    return Target(f"{name}: {peer} ÷ ours", (measure, peer), (measure, OURS), "at least", bound)


def _rate(peer: str, bound: float) -> Target:
    measure = "16 envs (steps/s)"
    name = f"steps a second, 16 envs: ours ÷ {peer}"
    return Target(name, (measure, OURS), (measure, peer), "at least", bound)


def _growth(name: str, unit: str) -> Target:
    many, few = ((f"{count} envs ({unit})", OURS) for count in (160, 16))
    return Target(f"{name}: 160 envs ÷ 16", many, few, "at most", 1.3)


_COLD, _ECHO, _SNAPSHOT = "cold reset and ls (ms)", "step echo (ms)", "snapshot (ms)"

TARGETS = (
    _speed_up("wait for submit, after thinking", "thinking: wait for submit (ms)", BASELINE, 3),
    _speed_up("wait in an episode, with thinking", "thinking: wait in all (ms)", BASELINE, 3),
    Target(
        f"episodes a second, no thinking: ours ÷ {BASELINE}",
        ("no thinking: rate (episodes/s)", OURS),
        ("no thinking: rate (episodes/s)", BASELINE),
        "at least",
        1.5,
    ),
    _speed_up("CPU time of --help", "CPU time of --help (ms)", BASELINE, 4),
    Target(
        f"reset with a standby and ls: {PODMAN} ÷ ours",
        (_COLD, PODMAN),
        ("reset with a standby and ls (ms)", OURS),
        "at least",
        8,
    ),
    Target(
        f"reset with a standby: {PODMAN} ÷ ours",
        ("cold reset (ms)", PODMAN),
        ("reset with a standby (ms)", OURS),
        "at least",
        50,
    ),
    _over_floor("cold reset and ls", _COLD, 1.25),
    _speed_up("cold reset and ls", _COLD, PODMAN, 1),
    _speed_up("step echo", _ECHO, PODMAN, 50),
    _speed_up("step echo", _ECHO, SWE_REX, 25),
    _over_floor("step echo", _ECHO, 3),
    _over_floor("snapshot", _SNAPSHOT, 3),
    _over_floor("fork of 1 and ls", "fork of 1 and ls, per child (ms)", 1.25),
    _speed_up("snapshot", _SNAPSHOT, PODMAN, 3),
    Target(
        "fork of 16 and ls, per child ÷ cold reset and ls",
        ("fork of 16 and ls, per child (ms)", OURS),
        (_COLD, OURS),
        "at most",
        0.7,
    ),
    Target(
        "wake from a suspend and ls ÷ cold reset and ls",
        ("wake from a suspend and ls (ms)", OURS),
        (_COLD, OURS),
        "at most",
        1.3,
    ),
    _rate(FLOOR, 0.8),
    _rate(PODMAN, 5),
    _over_floor("memory per idle clone", "idle clone (MiB)", 1.25),
    _growth("CPU per step", "CPU ms/step"),
    _growth("memory per env", "MiB/env"),
)
