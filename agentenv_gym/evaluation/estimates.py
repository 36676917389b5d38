"""pass@k, and its 95% interval. docs/eval.md explains the method."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

_Z = statistics.NormalDist().inv_cdf(0.975)


class Count(NamedTuple):
    """How often one task was passed."""

    passed: int
    episodes: int


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    tasks: int


def pass_at(k: int, counts: Sequence[Count]) -> Estimate | None:
    """Estimate the chance that one of k episodes passes, over the tasks that have k or more."""
    counts = [count for count in counts if count.episodes >= k]
    if not counts:
        return None
    values = [1 - math.comb(n - passed, k) / math.comb(n, k) for passed, n in counts]
    value = statistics.fmean(values)
    if len(counts) == 1:
        passed, n = counts[0]
        low, high = (1 - (1 - bound) ** k for bound in _wilson(passed / n, n))
    else:
        draws = sum(count.episodes / k for count in counts)
        low, high = _wilson(value, _effective_size(values, draws))
    return Estimate(value=value, low=min(low, value), high=max(high, value), tasks=len(counts))


def _effective_size(values: Sequence[float], draws: float) -> float:
    """Return how many independent trials the tasks' rates are worth.

    Episodes of one task tend to agree. If they always do, each task counts once.
    """
    mean, tasks = statistics.fmean(values), len(values)
    if mean in (0, 1):
        return tasks
    squared_error = statistics.variance(values) / tasks
    size = mean * (1 - mean) / squared_error if squared_error else draws
    return min(max(size, tasks), draws)


def _wilson(rate: float, size: float) -> tuple[float, float]:
    centre = rate + _Z**2 / (2 * size)
    spread = _Z * math.sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
