"""A long run of resets, forks, steps and kills at random.

It fails if a step's output is not its own env's, or if what the run holds has grown.
"""

import os
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from agentenv_gym import AgentVectorEnv
from agentenv_gym.bench.holdings import SAMPLES, of_processes, trends
from agentenv_gym.cluster import ray_runtime
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.sandbox.idling import node_table
from agentenv_gym.settings import Settings
from agentenv_gym.storage.helper import client
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vector.slot import core_of
from agentenv_gym.vector.wrapper_state import AnyEnv

SLOTS, VMS_PER_ACTOR = range(8), 2
TASK = {"task": "count-errors"}
SETTINGS: dict[str, Any] = {
    "pause_after": 0.3,
    "suspend_after": 4,
    "max_steps": 10**6,
    "step_timeout": 600,
}


class WithPids(gym.Wrapper[str, str, str, str]):
    """A wrapper that tells which processes to kill."""

    def pids(self) -> tuple[int, int | None]:
        """Return the ids of the actor, and of the VMM if there is one."""
        episode = runner_of(core_of(self)).episode
        assert episode
        own = episode.vm.lifecycle.row
        found = (row.pid for row in node_table.rows(own.folder) if row.path.name == own.name)
        return os.getpid(), next(found, 0) or None


class Soak:
    """The random moves of one run, and what each slot should hold after them.

    Each step adds a word to a variable and to a file. `trails` has what both should then be.
    """

    def __init__(self, envs: AgentVectorEnv, cache: Cache) -> None:
        self.envs, self.cache, self.random = envs, cache, random.Random(0)
        self.trails = [""] * len(SLOTS)
        self.counts: Counter[str] = Counter()
        self.reset(list(SLOTS))

    def play(self, *, may_kill_helper: bool) -> None:
        weights: dict[Callable[[list[int]], None], int] = {
            self.step: 60,
            self.reset: 8,
            self.fork: 8,
            self.rewind: 4,
            self.submit: 4,
            self.think: 8,
            self.kill_vmm: 3,
            self.kill_actor: 1,
            self.kill_helper: 1 if may_kill_helper else 0,
        }
        (move,) = self.random.choices(list(weights), list(weights.values()))
        self.counts[move.__name__] += 1
        move(sorted(self.random.sample(SLOTS, self.random.randint(1, 4))))

    def step(self, slots: list[int], may_be_lost: tuple[int, ...] = ()) -> None:
        words = [f"{self.random.getrandbits(32):x}," for _ in slots]
        script = "trail+={0}; echo -n {0} >>/trail; echo $trail; cat /trail"
        self.envs.send(list(map(script.format, words)), slots)
        observations, _, _, _, info = self.envs.recv(len(slots))
        lost = []
        for row, slot in enumerate(slots):
            trail = self.trails[slot] = self.trails[slot] + words[row]
            if info["env_error"][row] and slot in may_be_lost:
                lost.append(slot)
            elif observations[row] != f"{trail}\n{trail}":
                raise SystemExit(f"slot {slot} said {observations[row]!r}. {info['error'][row]}")
        self.counts.update(outputs=len(slots) - len(lost), lost=len(lost))
        if lost:
            self.reset(lost)

    def reset(self, slots: list[int], options: dict[str, Any] = TASK, trail: str = "") -> None:
        self.envs.reset(options=options | {"reset_mask": np.isin(SLOTS, slots)})
        for slot in slots:
            self.trails[slot] = trail

    def fork(self, slots: list[int]) -> None:
        sources = [self.random.choice(SLOTS) if slot in slots else slot for slot in SLOTS]
        self.envs.fork(sources)
        self.trails = [self.trails[source] for source in sources]

    def rewind(self, slots: list[int]) -> None:
        (snapshot,), trail = self.envs.snapshot(slots[:1]), self.trails[slots[0]]
        self.step(slots)
        self.reset(slots, {"snapshot": snapshot}, trail)
        snapshot.delete()

    def submit(self, slots: list[int]) -> None:
        self.envs.send(["submit"], slots[:1])
        _, _, terminated, _, info = self.envs.recv()
        if not terminated[0] or info["error"][0]:
            raise SystemExit(f"slot {slots[0]} was not graded. {info['error'][0]}")
        self.reset(slots[:1])

    def think(self, slots: list[int]) -> None:
        time.sleep(self.random.uniform(0, 1.5))

    def kill_vmm(self, slots: list[int]) -> None:
        self.kill(self.envs.call("pids")[slots[0]][1], slots[:1])

    def kill_actor(self, slots: list[int]) -> None:
        """Kill any actor but the first, which is spared so that a leak in it would show."""
        actors = [actor for actor, _ in self.envs.call("pids")]
        victim = actors[self.random.choice(SLOTS[VMS_PER_ACTOR:])]
        self.kill(victim, [slot for slot in SLOTS if actors[slot] == victim])

    def kill_helper(self, slots: list[int]) -> None:
        self.step(slots)
        self.kill(self.helper_pid(), list(SLOTS))

    def kill(self, pid: int | None, doomed: list[int]) -> None:
        if pid:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
            self.step(list(SLOTS), tuple(doomed))

    def helper_pid(self) -> int:
        return int((client.home_of(self.cache) / "pid").read_text())

    def holdings(self) -> dict[str, float]:
        """Measure all of the run's processes at rest, when each slot is new and suspended."""
        self.reset(list(SLOTS))
        self.step(list(SLOTS))
        while self.envs.stats()["memory"]["vmm_mib"]:
            time.sleep(0.5)
        # This one keeps the helper, and is the only VM that runs.
        self.step([0])
        own = psutil.Process()
        helper = psutil.Process(self.helper_pid())
        found = of_processes({own, *own.children(recursive=True), helper})
        du = subprocess.run(["du", "-scxm", self.cache.root, ray_folder()], capture_output=True)
        return {**found, "disk_mib": int(du.stdout.split()[-2])}


def ray_folder() -> Path:
    return scratch.own_folder(ray_runtime.temp_root())


def main(minutes: float = 30) -> None:
    """Play and kill at random. Fail on a wrong output, or if what the run holds has grown."""

    def env_fn() -> AnyEnv:
        shell = "agentenv_gym:AgentEnv/Shell-v0"
        return WithPids(gym.make(shell, vms_per_actor=VMS_PER_ACTOR, **SETTINGS))

    samples = []
    with AgentVectorEnv(env_fn, len(SLOTS), autoreset_mode="Disabled") as envs:
        soak, started = Soak(envs, Cache.of(Settings.load())), time.monotonic()
        for number in range(1, SAMPLES + 1):
            while time.monotonic() < started + 60 * minutes * number / SAMPLES:
                # After the first quarter the helper is spared too.
                soak.play(may_kill_helper=number <= SAMPLES / 4)
            samples.append(soak.holdings())
            print(f"{(time.monotonic() - started) / 60:4.1f} min: {samples[-1]}", flush=True)
    print(dict(soak.counts))
    grown = []
    for name, trend in trends(samples).items():
        print(f"{name}: {trend[0]} in the second quarter, {trend[1]} in the last")
        grown += [name] * trend.has_grown
    if grown:
        raise SystemExit(f"these grew: {', '.join(grown)}")
