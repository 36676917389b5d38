"""The headline benchmark: whole graded episodes, with and without time to think."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from agentenv_gym.bench import player
from agentenv_gym.bench.player import Plan, Timings
from agentenv_gym.bench.podman_episodes import PodmanSlots, build_image
from agentenv_gym.bench.session import Session
from agentenv_gym.bench.subjects import OURS, PODMAN
from agentenv_gym.errors import HostError
from agentenv_gym.host import cpu, programs
from agentenv_gym.tasks import load_tasks
from agentenv_gym.tasks.task import spec_of

# Every third built-in task, but for two that podman or the first release cannot play. fix-stats
# stands in for dump-cache, which has a live process, and merge-logs for lock-down-keys.
TASKS = (
    *("audit-modes", "fix-stats", "find-deleted-key", "fix-backup", "fix-rotation"),
    *("merge-logs", "recover-branch", "rename-photos", "squash-branch", "verify-downloads"),
)

_TURNS = 3


def episodes(session: Session) -> None:
    """Play the same episodes in each subject, in turns.

    Without thinking the host is overfull, which shows its throughput. With thinking there is an
    env for each CPU, which shows how long a trainer waits while the host has room.
    """
    scale, names = session.scale, TASKS[: session.scale.tasks]
    tasks = {task.id: spec_of(task) for task in load_tasks("shell-basics") if task.id in names}
    solutions = {name: task.solution() for name, task in tasks.items()}
    keywords = session.keywords | {"tasks": [task.folder for task in tasks.values()]}
    plans = {
        "no thinking": Plan(solutions, scale.compared_envs, 2, 0, keywords),
        "thinking": Plan(solutions, cpu.count(), scale.tasks, scale.thinking_seconds, keywords),
    }
    if session.podman:
        for task in tasks.values():
            build_image(session.podman, task)
    for _ in range(min(_TURNS, scale.rounds // 2)):
        for mode, plan in plans.items():
            played = {name: _play_in(python, plan) for name, python in session.pythons.items()}
            if session.podman:
                # The first round is off the clock.
                rounds = [played[OURS].tasks[0], *played[OURS].tasks]
                with (
                    ThreadPoolExecutor(plan.envs) as threads,
                    closing(PodmanSlots(session.podman, tasks, rounds, threads)) as slots,
                ):
                    played[PODMAN] = player.play(slots, plan)
            for name, timings in played.items():
                _check(name, timings, played[OURS])
                _record(session, mode, name, timings)


def _play_in(python: Path, plan: Plan) -> Timings:
    # Ray's actors import from the working folder first, which in a clone would be the wrong code.
    command: list[str | Path] = ["env", "--chdir=/", python, "-P", player.__file__]
    printed = programs.run([*command, json.dumps(asdict(plan), default=str)], "play episodes")
    # Ray may print before it.
    return Timings(**json.loads(next(x for x in printed.splitlines() if x.startswith('{"tasks"'))))


def _check(name: str, timings: Timings, ours: Timings) -> None:
    """Refuse figures that are not for the same work, done right."""
    if timings.tasks != ours.tasks:
        raise HostError(f"{name} drew other tasks from the same seed, and cannot be compared")
    tasks = (task for each in timings.tasks for task in each)
    for task, reward in zip(tasks, timings.rewards, strict=True):
        if reward != 1:
            raise HostError(
                f"the solution of {task} earned {reward:g} in {name}. If that is podman, its "
                "files may lack git or python3: leave out --podman-files."
            )


def _record(session: Session, mode: str, name: str, timings: Timings) -> None:
    count, rounds = len(timings.rewards), len(timings.tasks)
    figures = {
        "rate (episodes/s)": count / timings.seconds,
        "CPU (s/episode)": timings.cpu_seconds / count,
        "wait in all (ms)": 1000 * sum(timings.waits.values()) / rounds,
    } | {f"wait for {call} (ms)": 1000 * took / rounds for call, took in timings.waits.items()}
    for measure, value in figures.items():
        session.figures.add(f"{mode}: {measure}", name, value)
