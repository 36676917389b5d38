"""Background threads whose failures are logged, and doing many slow jobs on a few threads."""

import collections
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from agentenv_gym.host import waiting

logger = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")

_PARALLEL_REQUESTS = 8


def start(
    name: str, target: Callable[..., object], *args: object, daemon: bool = True
) -> threading.Thread:
    """Call a function in a new thread, and log what it raises."""
    run = logging_failures(name)(target)
    thread = threading.Thread(target=run, args=args, name=f"agentenv-{name}", daemon=daemon)
    thread.start()
    return thread


def repeat(name: str, work: Callable[[], bool], pause: Callable[[], object]) -> threading.Thread:
    """In a new thread, pause and call `work` until it returns False. An error does not end that."""

    def loop() -> None:
        while True:
            pause()
            with logging_failures(name):
                if not work():
                    return

    return start(name, loop)


@contextmanager
def logging_failures(name: str) -> Iterator[None]:
    """Log any error of some background work, which has no caller to raise it to."""
    try:
        yield
    except Exception as error:
        if waiting.is_time_to_warn(f"{name} {type(error)}"):
            logger.exception("The background work %r failed: %s", name, error)


def in_parallel(function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Make several requests at a time, and return their results in order."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        return list(threads.map(function, jobs))


def as_they_finish(
    work: Callable[[Job], Result], jobs: Sequence[Job], at_a_time: int
) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result. The threads are daemons, so Ctrl-C waits for none of them."""
    waiting = collections.deque(jobs)
    finished: queue.SimpleQueue[tuple[Job, Result] | Exception] = queue.SimpleQueue()

    def take_jobs() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put((job, work(job)))
            except Exception as error:
                finished.put(error)

    for _ in range(min(at_a_time, len(jobs))):
        start("job", take_jobs)
    try:
        for _ in jobs:
            if isinstance(outcome := finished.get(), Exception):
                raise outcome
            yield outcome
    finally:
        waiting.clear()
