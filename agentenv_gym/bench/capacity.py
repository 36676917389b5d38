"""What a host gives when it is full: steps and episodes a second, and memory for each VM."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from agentenv_gym.bench.floor import Floor
from agentenv_gym.bench.player import busy_seconds
from agentenv_gym.bench.session import Session
from agentenv_gym.bench.subjects import FLOOR, OURS, PODMAN, TASK, Subject
from agentenv_gym.env import ShellEnv
from agentenv_gym.errors import HostError
from agentenv_gym.host import memory
from agentenv_gym.vector import AgentVectorEnv

Round = Callable[[], object]

_TURNS = 3
_MAX_RESTS, _QUIET_CPUS = 5, 0.5
_MIB = 1 << 20


def throughput(session: Session) -> None:
    """Count steps of `ls` a second, and episodes of a reset, an `ls` and a graded submission."""
    # Ray takes a while to import, and only this part needs it in this process.
    from agentenv_gym.cluster import ray_runtime

    compared = session.scale.compared_envs
    with ray_runtime.running(), ExitStack() as lasting:
        envs = lasting.enter_context(_vector(session, compared))
        rounds = {(compared, OURS): partial(_step, envs, "ls")}
        threads = lasting.enter_context(ThreadPoolExecutor(compared))
        groups = [session.started(lasting, FLOOR, PODMAN) for _ in range(compared)]
        for name in groups[0]:
            rounds[compared, name] = partial(_step_each, threads, [group[name] for group in groups])
        for count in session.scale.envs:
            with ExitStack() as stack:
                own = envs if count == compared else stack.enter_context(_vector(session, count))
                # The largest takes turns with the one that it is compared with.
                baselines = rounds if count == session.scale.envs[-1] else {}
                plays = {(count, OURS): partial(_step, own, "ls"), **baselines}
                for _ in range(_TURNS):
                    for key, play in plays.items():
                        _time_steps(session, *key, play)
                used = own.stats()["memory"]["used_mib"]
                session.figures.add(f"{count} envs (MiB/env)", OURS, used / count)
                if count <= compared:
                    rate, _ = _rate(session, partial(_play_episodes, own))
                    session.figures.add(f"{count} envs (episodes/s)", OURS, rate * count)
                    _begin(own)


def clones(session: Session) -> None:
    """What each further VM that has run `ls` adds to the PSS of its VMMs, owner and helper."""
    count = session.scale.compared_envs
    with ExitStack() as stack:
        parent = stack.enter_context(closing(session.ours(standby=False)))
        parent.reset()
        parent.step("ls")
        before = parent.env.stats()["memory"]["used_mib"]
        for child in [stack.enter_context(child) for child in parent.env.fork(count)]:
            child.step("ls")
        added = parent.env.stats()["memory"]["used_mib"] - before
        session.figures.add("idle clone (MiB)", OURS, added / count)
    with ExitStack() as stack:
        floors = [session.started(stack, FLOOR)[FLOOR]]
        before = _held_by(floors)
        floors += [session.started(stack, FLOOR)[FLOOR] for _ in range(count)]
        session.figures.add("idle clone (MiB)", FLOOR, (_held_by(floors) - before) / count)


def _vector(session: Session, count: int) -> AgentVectorEnv:
    with ExitStack() as undo:
        envs = undo.enter_context(AgentVectorEnv(partial(ShellEnv, **session.keywords), count))
        _begin(envs)
        undo.pop_all()
    return envs


def _begin(envs: AgentVectorEnv) -> None:
    envs.reset(options={"task": TASK})
    _step(envs, "ls")


def _play_episodes(envs: AgentVectorEnv) -> None:
    _begin(envs)
    _step(envs, "submit")


def _step(envs: AgentVectorEnv, action: str) -> None:
    errors = envs.step([action] * envs.num_envs)[-1]["error"]
    if any(errors):
        raise HostError(f"{action!r} failed in the benchmark: {max(errors)}")


def _step_each(threads: ThreadPoolExecutor, subjects: list[Subject]) -> None:
    list(threads.map(lambda subject: subject.step("ls"), subjects))


def _time_steps(session: Session, count: int, name: str, play: Round) -> None:
    _let_the_host_settle(session.scale.seconds)
    play()
    rate, cpu_seconds = _rate(session, play)
    session.figures.add(f"{count} envs (steps/s)", name, rate * count)
    session.figures.add(f"{count} envs (CPU ms/step)", name, 1000 * cpu_seconds / count)


def _let_the_host_settle(seconds: float) -> None:
    """Wait until VMs have paused and standbys are ready, so the next subject does not pay."""
    for _ in range(_MAX_RESTS):
        busy = busy_seconds()
        time.sleep(seconds)
        if busy_seconds() - busy < _QUIET_CPUS * seconds:
            return


def _rate(session: Session, play: Round) -> tuple[float, float]:
    """Return how many rounds are played in a second, and the host's CPU seconds for each."""
    started, busy, rounds = time.perf_counter(), busy_seconds(), 0
    while time.perf_counter() - started < session.scale.seconds:
        play()
        rounds += 1
    return rounds / (time.perf_counter() - started), (busy_seconds() - busy) / rounds


def _held_by(floors: list[Subject]) -> float:
    return sum(memory.proportional_bytes(x.vmm.pid) for x in floors if isinstance(x, Floor)) / _MIB
