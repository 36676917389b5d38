"""What this host's CPU is, how much of it we may use, and whether it can run KVM guests."""

import ctypes
import functools
import math
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path

from agentenv_gym.host import container

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")
# A quota is enforced in periods of 0.1 s, so a shorter measurement would say little.
_LOAD_SECONDS = 0.2


def model() -> str:
    info = _cpuinfo()
    return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"


@functools.cache
def count() -> int:
    """Return how many CPUs this process can keep busy, by its affinity and its cgroup's quota."""
    return math.ceil(min([len(os.sched_getaffinity(0)), *container.cpu_quotas()]))


def has_idle_cpu() -> bool:
    """Tell whether the host has a CPU to spare at this instant, and our cgroup may use it."""
    on_host = os.cpu_count() or 1
    runnable = int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
    return runnable <= on_host and (count() == on_host or _own_load.cpus() < count() - 0.5)


class _Load:
    """How many CPUs this process's cgroup has lately kept busy."""

    def __init__(self) -> None:
        self._measured_at = self._seconds = self._cpus = 0.0

    def cpus(self) -> float:
        if (elapsed := time.monotonic() - self._measured_at) > _LOAD_SECONDS:
            before, self._seconds = self._seconds, container.cpu_seconds()
            self._cpus = (self._seconds - before) / elapsed
            self._measured_at += elapsed
        return self._cpus


_own_load = _Load()


def queued_seconds(pid: int) -> float:
    """Return the longest that any thread of a process has waited for a CPU, in all its life."""
    longest = 0
    # The process or a thread may exit meanwhile, and some kernels have no schedstat.
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                times = Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split()
                longest = max(longest, int(times[1]))
    return longest / 1e9


def has_virtualization() -> bool:
    return bool({"vmx", "svm"} & set(_cpuinfo()["flags"].split()))


def kvm_problem() -> str | None:
    """Say why KVM cannot be used, or return None if it can."""
    # /dev/kvm alone proves nothing: PVM provides one under which a stock kernel hangs.
    if not has_virtualization():
        return "the CPU shows neither vmx nor svm"
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except OSError as error:
        return f"/dev/kvm cannot be opened ({error.strerror})"
    return None


@functools.cache
def tsc_khz() -> int:
    """Measure the rate of the time-stamp counter, which Linux does not publish."""
    with mmap.mmap(
        -1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    ) as page:
        page.write(_READ_TSC)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        read_tsc = ctypes.CFUNCTYPE(ctypes.c_uint64)(address)

        def sample() -> tuple[int, int]:
            # Of several tries, the quickest is the one that was not preempted.
            tries = [(time.monotonic_ns(), read_tsc(), time.monotonic_ns()) for _ in range(20)]
            before, ticks, after = min(tries, key=lambda times: times[2] - times[0])
            return ticks, (before + after) // 2

        first_ticks, first_ns = sample()
        time.sleep(0.1)
        last_ticks, last_ns = sample()
    return (last_ticks - first_ticks) * 1_000_000 // (last_ns - first_ns)


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
