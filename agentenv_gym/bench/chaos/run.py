"""One run of `bench chaos`. `run_isolated` starts it, with the plan and a folder to work in."""

import faulthandler
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from agentenv_gym import AgentVectorEnv, HostError, ShellEnv
from agentenv_gym.bench import holdings
from agentenv_gym.bench.chaos import OUTER_NAMESPACE, REPORT, Plan
from agentenv_gym.bench.chaos.faults import Faults
from agentenv_gym.bench.chaos.player import Player
from agentenv_gym.bench.chaos.tasks import TASKS
from agentenv_gym.bench.chaos.testbed import Testbed
from agentenv_gym.host import cpu, threads
from agentenv_gym.settings import Settings

# This module runs as `__main__`, so it uses the logger of its package.
logger = logging.getLogger(__package__)

# A round that takes this much longer than the longest outage has hung.
_HANG_SECONDS = 300.0
_ROUNDS_PER_COLLECTION = 5
_MAX_PROBLEMS = 20
# In a shorter run, what is held has not settled yet.
_LEAST_MINUTES_FOR_TRENDS = 20
# Standbys are restored, and ended VMs are removed, before a measurement.
_SETTLE_SECONDS = 4.0
# Ray keeps the logs of every process that has died, so these grow with the faults.
_EXPECTED_TO_GROW = {"ray_logs_mib"}


class Run:
    """Plays rounds on a testbed while another thread inflicts faults on it."""

    def __init__(self, plan: Plan, testbed: Testbed, envs: AgentVectorEnv) -> None:
        self._plan, self._testbed, self._envs = plan, testbed, envs
        self._faults = Faults(testbed, plan.seed)
        self._player = Player(envs, plan.seed, self._faults.may_have_harmed)
        self._round_seconds: list[float] = []
        self._samples: list[dict[str, float]] = []

    def play(self) -> None:
        self._timed(self._player.play_round)
        self._started, seconds = time.monotonic(), 60 * self._plan.minutes
        inflicting = self._start_faults(seconds)
        samples = holdings.SAMPLES if self._plan.minutes >= _LEAST_MINUTES_FOR_TRENDS else 0
        due = [self._started + seconds * (number + 0.5) / samples for number in range(samples)]
        while not inflicting.done() or time.monotonic() < self._started + seconds:
            if len(self._player.problems) >= _MAX_PROBLEMS:
                raise SystemExit(f"The run was given up after {_MAX_PROBLEMS} problems.")
            self._timed(self._player.play_round)
            if len(self._round_seconds) % _ROUNDS_PER_COLLECTION == 0:
                self._collect_garbage()
            if due and time.monotonic() > due[0]:
                due.pop(0)
                self._measure()
        inflicting.result()
        # The first of these rounds may still lose an episode to the last fault.
        for _ in range(len(self._player.saved) + 2):
            self._timed(partial(self._player.play_round, is_winding_up=True))
            if not self._player.saved:
                break

    def report(self) -> dict[str, Any]:
        """Close the envs, and say what has happened."""
        minutes, waited = (time.monotonic() - self._started) / 60, self._envs.stats()["outages"]
        self._envs.close()
        trends = holdings.trends(self._samples) if self._samples else {}
        grown = {name for name, trend in trends.items() if trend.has_grown} - _EXPECTED_TO_GROW
        problems = [
            *self._player.problems,
            *(f"{each.snapshot.id} could not be restored" for each in self._player.saved),
            *(f"{name} has grown: {trends[name]}" for name in sorted(grown)),
            *(f"left behind: {each}" for each in self._testbed.leftovers()),
        ]
        return {
            "host": {"cpu": cpu.model(), "cpus": cpu.count(), "backend": Settings.load().backend},
            "seed": self._plan.seed,
            "minutes": round(minutes, 1),
            "faults": dict(sorted(self._faults.counts.items())),
            "counts": dict(sorted(self._player.counts.items())),
            "outages_of_live_processes": waited,
            "longest_round_seconds": round(max(self._round_seconds), 1),
            "trends": {name: trend._asdict() for name, trend in trends.items()},
            "problems": problems,
        }

    def _start_faults(self, seconds: float) -> Future[None]:
        ended = Future[None]()

        def inflict() -> None:
            try:
                if outage := self._plan.outage_seconds:
                    self._faults.inflict_one_outage(self._started + (seconds - outage) / 2, outage)
                else:
                    self._faults.inflict_until(self._started + seconds)
                ended.set_result(None)
            except Exception as error:
                ended.set_exception(error)

        threads.start("faults", inflict)
        return ended

    def _timed(self, play_round: Callable[[], None]) -> None:
        """Play a round. If it hangs, this process prints its stacks and exits."""
        started, known = time.monotonic(), len(self._player.problems)
        limit = _HANG_SECONDS + (self._plan.outage_seconds or 0)
        faulthandler.dump_traceback_later(limit, exit=True)
        play_round()
        self._round_seconds.append(time.monotonic() - started)
        for problem in self._player.problems[known:]:
            logger.error("PROBLEM: %r", problem)

    def _collect_garbage(self) -> None:
        try:
            self._testbed.collect_garbage()
        except HostError as error:
            logger.warning("A garbage collection gave up: %s", error)

    def _measure(self) -> None:
        with self._faults.calm:
            # The first of these may lose episodes to the last fault.
            for _ in range(2):
                self._timed(self._player.settle)
            time.sleep(_SETTLE_SECONDS)
            self._samples.append(self._testbed.holdings())
        logger.info("%s, holding %s", dict(self._player.counts), self._samples[-1])


def main(plan: Plan, work: Path) -> None:
    if os.environ.get(OUTER_NAMESPACE) in (None, os.readlink("/proc/self/ns/pid")):
        raise SystemExit("This kills processes, so it must be started by: agentenv-gym bench chaos")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logger.setLevel(logging.INFO)
    with ExitStack() as resources:
        testbed = Testbed(work, resources)
        env_fn = partial(ShellEnv, tasks=testbed.tasks, vms_per_actor=1)
        envs = AgentVectorEnv(env_fn, len(TASKS), autoreset_mode="Disabled")
        run = Run(plan, testbed, resources.enter_context(envs))
        run.play()
        (work / REPORT).write_text(json.dumps(run.report()))


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])), Path(sys.argv[2]))
