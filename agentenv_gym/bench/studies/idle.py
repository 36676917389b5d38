"""What idle envs cost in CPU and memory."""

import hashlib
import heapq
import os
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from agentenv_gym import Sandbox
from agentenv_gym.bench.player import busy_seconds
from agentenv_gym.bench.studies.support import MIB, run, timed
from agentenv_gym.host import memory
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.sandbox import as_sandbox
from agentenv_gym.sandbox.templates.build import started_template
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache

ENVS, THINK_SECONDS, RUN_SECONDS, SETTLING_ROUNDS = 300, 30, 600, 2
# dd holds 16 MiB, made from a random line, until the last step reads them.
DATA = 'yes "$own" | dd bs=16M count=1 iflag=fullblock status=none'
HOLD = f"own=$(head -c 3K /dev/urandom | base64 -w0); steps=0; exec 7< <({DATA}); read -N1 -u7"
STEP = "kill -0 $! && echo $((++steps))"
CHECK = "echo $own; md5sum <&7"


def make(count: int, **settings: Any) -> Any:
    limits: dict[str, Any] = {"memory_mib": 1024, "max_steps": 1000, "step_timeout": 3000}
    return gym.make_vec("agentenv_gym:AgentEnv/Shell-v0", count, **limits, **settings)


def in_turns(envs: Any, actions: list[str] | None) -> list[str]:
    """Step or reset each slot, eight at a time, so that none waits long for a CPU."""
    seen: dict[int, str] = {}
    waiting = list(range(envs.num_envs))
    # Neighbours share an actor, so the order is scattered.
    waiting.sort(key=lambda slot: -(slot * 37 % envs.num_envs))
    while len(seen) < envs.num_envs:
        while waiting and envs.num_envs - len(waiting) - len(seen) < 8:
            slot = waiting.pop()
            if actions:
                envs.send([actions[slot]], [slot])
            else:
                envs.send_reset([slot], {"task": "count-errors"})
        observations, _, _, _, info = envs.recv()
        if any(info["error"]):
            raise SystemExit(f"a slot failed: {max(info['error'])}")
        seen |= dict(zip(info["env_id"].tolist(), observations, strict=True))
    return [seen[slot] for slot in range(envs.num_envs)]


def is_intact(answer: str) -> bool:
    """Tell whether the answer to CHECK has the digest of the data, less the byte that HOLD read."""
    line, _, digest = answer.partition("\n")
    data = f"{line}\n".encode() * (16 * MIB // len(f"{line}\n") + 1)
    return digest.startswith(hashlib.md5(data[1 : 16 * MIB]).hexdigest())


def host_bytes() -> int:
    """Return all the memory that is not free: processes, the kernel's own, and the page cache."""
    now = psutil.virtual_memory()
    return int(now.total - now.free)


def forget_cached_files() -> None:
    """Take our files out of the page cache, so that what is read of them counts."""
    Sandbox(memory_mib=1024).close()
    node = Settings.load().node
    folders = node.cache_dir / "layers", Path(node.store) / "layers"
    time.sleep(8)
    os.sync()
    for path in (path for folder in folders for path in folder.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_crowd(**settings: Any) -> None:
    forget_cached_files()
    empty = host_bytes()
    with make(ENVS, **settings) as envs:
        in_turns(envs, None)
        in_turns(envs, [HOLD] * ENVS)
        # Until each VM has been suspended once, it holds the code that was translated to fill it.
        for _ in range(SETTLING_ROUNDS if "memory_budget_mib" in settings else 0):
            in_turns(envs, ["true"] * ENVS)
        started, busy = time.monotonic(), busy_seconds()
        due = [(started + THINK_SECONDS * slot / ENVS, slot) for slot in range(ENVS)]
        sent: dict[int, float] = {}
        done, latencies, held = [0] * ENVS, [], []
        while (now := time.monotonic()) < started + RUN_SECONDS or sent:
            while due and due[0][0] <= now < started + RUN_SECONDS:
                slot = heapq.heappop(due)[1]
                sent[slot] = now
                envs.send([STEP], [slot])
            if not sent:
                time.sleep(0.01)
                continue
            observations, _, _, _, info = envs.recv(timeout=0.05)
            for slot, text in zip(info["env_id"].tolist(), observations, strict=True):
                done[slot] += 1
                if text != f"{done[slot]}\n":
                    raise SystemExit(f"slot {slot} answered {text!r}. {max(info['error'])}")
                latencies.append(time.monotonic() - sent.pop(slot))
                heapq.heappush(due, (time.monotonic() + THINK_SECONDS, slot))
                held.append(host_bytes())
        cpus = (busy_seconds() - busy) / (time.monotonic() - started)
        stats = envs.stats()
        print("Checking the data...", flush=True)
        intact = sum(map(is_intact, in_turns(envs, [CHECK] * ENVS)))
    used = (statistics.fmean(held) - min(empty, host_bytes())) / MIB
    print(
        f"{intact} of {ENVS} intact; {sum(done) / (ENVS * RUN_SECONDS / THINK_SECONDS):.1%} of the "
        f"steps done; p50 {np.median(latencies):.3f} s, p99 {np.percentile(latencies, 99):.3f} s\n"
        f"the host used {cpus:.2f} CPUs (ratio {ENVS / cpus:.0f}) and {used:.0f} MiB "
        f"(ratio {ENVS * 1024 / used:.1f})\n{stats['vms']} {stats['memory']}"
    )


def crowd() -> None:
    """Run 300 envs that mostly wait, for ten minutes, under a memory budget."""
    run_crowd(memory_budget_mib=11776)


def crowd_awake() -> None:
    """Run the same crowd with the idle timers off."""
    run_crowd(pause_after=None, suspend_after=None)


def suspended_mib() -> int:
    folders = Cache.of(Settings.load()).scratch_root.glob("*/suspended-*")
    sizes = {x.st_ino: x.st_blocks * 512 for each in folders for x in map(os.stat, each.iterdir())}
    return sum(sizes.values()) // MIB


def cpus_at_rest(envs: Any, seconds: float = 30) -> float:
    time.sleep(10)
    before = envs.stats()["cpu"]["used_seconds"]
    time.sleep(seconds)
    return float(envs.stats()["cpu"]["used_seconds"] - before) / seconds


def thousand() -> None:
    """Keep 100 envs, and then 1,000, within a budget of 8 GiB."""
    for count in 100, 1000:
        with make(count, memory_budget_mib=8192) as envs:
            in_turns(envs, None)
            in_turns(envs, [f"own={slot}" for slot in range(count)])
            answers, stats = in_turns(envs, ["echo $own"] * count), envs.stats()
            right = sum(answer == f"{slot}\n" for slot, answer in enumerate(answers))
            call = min(timed(partial(envs.get_attr, "render_mode"))[1] for _ in range(5))
            cpus, disk = cpus_at_rest(envs), suspended_mib()
        pool = stats["memory"]["used_mib"] - stats["memory"]["vmm_mib"]
        print(
            f"{right} of {count} answered with their own state: {stats['vms']} {stats['memory']}\n"
            f"actors and helper hold {pool:.0f} MiB, and use {cpus:.3f} CPUs at rest; a call to "
            f"all slots takes {call:.0f} ms; the suspended VMs take {disk} MiB of disk"
        )


def reclaim() -> None:
    """Measure how much of the memory that a guest frees goes back to the host."""
    settings = Settings.load(memory_mib=1024)
    node, shape = settings.node, settings.vm
    with ManagedVm(started_template(node, shape), node, shape) as vm:
        box = as_sandbox(vm)
        with vm.using() as machine:
            pid = machine.vmm.pid
        run(box, "head -c 1M /dev/zero | dd bs=1M of=/dev/null")
        before = memory.private_bytes(pid)
        run(box, "exec 7< <(dd if=/dev/zero bs=512M count=1); head -c 1 <&7 >/dev/null")
        full = memory.private_bytes(pid)
        run(box, "exec 7<&-; wait")
        time.sleep(10)
        share = (full - memory.private_bytes(pid)) / (full - before)
    print(f"of {(full - before) / MIB:.0f} MiB that were freed, {share:.0%} came back in 10 s")
