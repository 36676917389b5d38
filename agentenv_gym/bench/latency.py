"""How long one call takes. Subjects take turns, so that a host's slow spells hit them alike."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from agentenv_gym.bench.field import Field
from agentenv_gym.bench.subjects import FLOOR, OURS, PODMAN, SWE_REX, Ours, Subject

_STEPS_IN_A_TURN = 10
_REST_SECONDS = 0.2


def restores(field: Field) -> None:
    """Resets, wakes and forks. Each is timed to its return, and to the end of the first `ls`."""
    with ExitStack() as stack:
        cold = field.started(stack)
        ready = stack.enter_context(closing(field.ours(standby=True)))
        ready.reset()
        for number in range(field.scale.rounds):
            ready.think()
            _time_start(field, "reset with a standby", OURS, ready, ready.reset)
            ready.think()
            for name, subject in cold.items():
                subject.think()
                _time_start(field, "cold reset", name, subject, subject.reset)
            parent = cold[OURS]
            assert isinstance(parent, Ours)
            for count in field.scale.forks:
                # A large fork is itself many samples.
                if number % (count // 8 + 1) == 0:
                    _time_fork(field, parent, count)
            _time_wakes(field, parent)


def back_to_back(field: Field) -> None:
    """Resets with no time to think, where a standby cannot help."""
    with closing(field.ours(standby=True)) as subject:
        for _ in range(field.scale.back_to_back):
            _time_start(field, "reset back to back", OURS, subject, subject.reset)


def steps(field: Field) -> None:
    with ExitStack() as stack:
        subjects = field.started(stack)
        for command in "echo x", "ls":
            for _ in range(field.scale.rounds):
                for name, subject in subjects.items():
                    subject.step(command)
                    for _ in range(2 if name in (PODMAN, SWE_REX) else _STEPS_IN_A_TURN):
                        with field.figures.timing(f"step {command.split()[0]}", name):
                            subject.step(command)


def snapshots(field: Field) -> None:
    with ExitStack() as stack:
        subjects = field.started(stack, OURS, FLOOR, PODMAN)
        for number in range(field.scale.rounds):
            for name, subject in subjects.items():
                subject.step(f"echo {number} >note")
                with field.figures.timing("snapshot", name):
                    subject.snapshot()


def heavy_work(field: Field) -> None:
    """Steps that keep a CPU busy, which is where emulation loses."""
    with ExitStack() as stack:
        subjects = field.started(stack, OURS, FLOOR, PODMAN)
        for _ in range(min(field.scale.rounds, 5)):
            for name, subject in subjects.items():
                with field.figures.timing("step of 20,000 bash sums", name):
                    subject.step("for ((n = 0; n < 20000; n++)); do ((sum += n)); done; true")


def _time_start(
    field: Field, measure: str, name: str, subject: Subject, start: Callable[[], object]
) -> None:
    with field.figures.timing(f"{measure} and ls", name):
        with field.figures.timing(measure, name):
            start()
        subject.step("ls")


def _time_wakes(field: Field, subject: Ours) -> None:
    box = subject.env.sandbox
    for tier, rest in ("pause", box.pause), ("suspend", box.suspend):
        rest()
        time.sleep(_REST_SECONDS)
        _time_start(field, f"wake from a {tier}", OURS, subject, box._residence.rouse)


def _time_fork(field: Field, parent: Ours, count: int) -> None:
    timing = partial(field.figures.timing, subject=OURS, shares=count)
    measure = f"fork of {count}"
    with ExitStack() as stack, ThreadPoolExecutor() as pool, timing(f"{measure} and ls, per child"):
        with timing(f"{measure}, per child"):
            children = [Ours(stack.enter_context(env)) for env in parent.env.fork(count)]
        list(pool.map(lambda child: child.step("ls"), children))
