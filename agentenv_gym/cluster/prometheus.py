"""An actor's figures as Ray metrics, which Ray serves to Prometheus."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ray.util.metrics import Gauge

from agentenv_gym.host import threads
from agentenv_gym.sandbox.idling import usage
from agentenv_gym.storage.local.cache import Cache

_EVERY_SECONDS = 15.0


def export(cache: Cache) -> None:
    """Keep Ray's gauges up to date with this process's statistics, for as long as it runs."""
    pauses = itertools.chain([0.0], itertools.repeat(_EVERY_SECONDS))
    threads.repeat("metrics", partial(_update, cache, {}), lambda: time.sleep(next(pauses)))


def _update(cache: Cache, gauges: dict[str, Gauge]) -> bool:
    # All of a node's actors report its file helper, under the same `process` label.
    for process, tally in usage.of_this_process(cache).items():
        for group, figures in usage.summary({process: tally}).items():
            if group not in gauges:
                gauges[group] = Gauge(f"agentenv_{group}", group, ("figure", "process"))
            for figure, value in _flattened(figures):
                gauges[group].set(value, {"figure": figure, "process": process})
    return True


def _flattened(figures: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}_")
        else:
            yield prefix + name, value
