"""The type of what `stats()` returns. docs/idling.md says what each figure means."""

from typing import NotRequired, TypedDict


class VmCounts(TypedDict):
    running: int
    paused: int
    suspended: int


class StandbyCounts(TypedDict):
    ready: int
    hits: int
    misses: int


class CpuUse(TypedDict):
    allocated: int
    allocated_seconds: float
    used_seconds: float


class MemoryUse(TypedDict):
    allocated_mib: int
    used_mib: float
    vmm_mib: float
    wait_seconds: float


class Latency(TypedDict):
    """How often something was timed and, if it was, percentiles in milliseconds."""

    count: float
    p50: NotRequired[float]
    p90: NotRequired[float]
    p99: NotRequired[float]


class CacheUse(TypedDict):
    hits: int
    misses: int
    fetched_bytes: int


class OutageCounts(TypedDict):
    waits: int
    wait_seconds: float


class ErrorCounts(TypedDict):
    env: int
    guest: int


class Stats(TypedDict):
    """What some VMs were allocated and what they use, with latencies and counts of errors."""

    vms: VmCounts
    standbys: StandbyCounts
    cpu: CpuUse
    memory: MemoryUse
    latency_ms: dict[str, Latency]
    cache: CacheUse
    outages: OutageCounts
    errors: ErrorCounts
