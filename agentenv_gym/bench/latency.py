"""How long one call takes. Subjects take turns, so that a host's slow spells hit them alike."""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from agentenv_gym.bench.floor import Floor
from agentenv_gym.bench.session import Session
from agentenv_gym.bench.subjects import FLOOR, OURS, PODMAN, SWE_REX, Ours, Subject
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.host import programs

_STEPS_IN_A_TURN = 10
_REST_SECONDS = 0.2


def restores(session: Session) -> None:
    """Resets, wakes and forks. Each is timed to its return, and to the end of the first `ls`."""
    with ExitStack() as stack:
        cold = session.started(stack)
        ready = stack.enter_context(closing(session.ours(standby=True)))
        ready.reset()
        for number in range(session.scale.rounds):
            ready.think()
            _time_start(session, "reset with a standby", OURS, ready, ready.reset)
            ready.think()
            for name, subject in cold.items():
                subject.think()
                _time_start(session, "cold reset", name, subject, subject.reset)
            parent = cold[OURS]
            assert isinstance(parent, Ours)
            for count in session.scale.forks:
                # A large fork is itself many samples.
                if number % (count // 8 + 1) == 0:
                    _time_fork(session, parent, count)
            _time_wakes(session, parent)
            _time_bare_fork(session, cold[FLOOR])


def back_to_back(session: Session) -> None:
    """Resets with no time to think, where a standby cannot help."""
    with closing(session.ours(standby=True)) as subject:
        for _ in range(session.scale.back_to_back):
            _time_start(session, "reset back to back", OURS, subject, subject.reset)


def steps(session: Session) -> None:
    with ExitStack() as stack:
        subjects = session.started(stack)
        for command in "echo x", "ls":
            for _ in range(session.scale.rounds):
                for name, subject in subjects.items():
                    subject.step(command)
                    for _ in range(2 if name in (PODMAN, SWE_REX) else _STEPS_IN_A_TURN):
                        with session.figures.timing(f"step {command.split()[0]}", name):
                            subject.step(command)


def snapshots(session: Session) -> None:
    with ExitStack() as stack:
        subjects = session.started(stack, OURS, FLOOR, PODMAN)
        for number in range(session.scale.rounds):
            for name, subject in subjects.items():
                subject.step(f"echo {number} >note")
                with session.figures.timing("snapshot", name):
                    subject.snapshot()


def heavy_work(session: Session) -> None:
    """Steps that keep a CPU busy, which is where emulation loses."""
    with ExitStack() as stack:
        subjects = session.started(stack, OURS, FLOOR, PODMAN)
        for _ in range(min(session.scale.rounds, 5)):
            for name, subject in subjects.items():
                with session.figures.timing("step of 20,000 bash sums", name):
                    subject.step("for ((n = 0; n < 20000; n++)); do ((sum += n)); done; true")


def start_up(session: Session) -> None:
    """The CPU time that the command line takes to print its help."""
    program = "from agentenv_gym.cli import main; main()"
    for _ in range(session.scale.rounds):
        for name, python in session.pythons.items():
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            programs.run([python, "-P", "-c", program, "--help"], f"run {name}")
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            session.figures.add("CPU time of --help (ms)", name, 1000 * used)


def _time_start(
    session: Session, measure: str, name: str, subject: Subject, start: Callable[[], object]
) -> None:
    with session.figures.timing(f"{measure} and ls", name):
        with session.figures.timing(measure, name):
            start()
        subject.step("ls")


def _time_wakes(session: Session, subject: Ours) -> None:
    box, episode = subject.env.sandbox, runner_of(subject.env).episode
    assert episode
    for name, rest in ("pause", box.pause), ("suspend", box.suspend):
        rest()
        time.sleep(_REST_SECONDS)
        _time_start(session, f"wake from a {name}", OURS, subject, episode.vm.wake)


def _time_fork(session: Session, parent: Ours, count: int) -> None:
    timing = partial(session.figures.timing, subject=OURS, shares=count)
    measure = f"fork of {count}"
    with ExitStack() as stack, ThreadPoolExecutor() as pool, timing(f"{measure} and ls, per child"):
        with timing(f"{measure}, per child"):
            children = [Ours(stack.enter_context(env)) for env in parent.env.fork(count)]
        list(pool.map(lambda child: child.step("ls"), children))


def _time_bare_fork(session: Session, parent: Subject) -> None:
    assert isinstance(parent, Floor)
    timing = partial(session.figures.timing, subject=FLOOR)
    with ExitStack() as stack, timing("fork of 1 and ls, per child"):
        with timing("fork of 1, per child"):
            child = stack.enter_context(closing(parent.fork()))
        child.step("ls")
