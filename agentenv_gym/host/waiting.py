"""Logging the waits that take long, so that no hang is silent."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 30.0
_CHECK_SECONDS = 1.0

_last_warned: dict[str, float] = {}


@dataclass(eq=False)
class _Wait:
    what: str
    started: float
    next_report: float
    """For how many seconds it must have lasted to be logged again."""


_waits: set[_Wait] = set()
_watchers_by_pid: dict[int, threading.Thread] = {}


@contextmanager
def reported(what: str, after: float = 60.0) -> Iterator[None]:
    """Log what the block waits for, after `after` seconds and each time that they double."""
    _start_watcher()
    wait = _Wait(what, time.monotonic(), after)
    try:
        _waits.add(wait)
        yield
    finally:
        _waits.discard(wait)


@contextmanager
def locked(path: Path, what: str, poll_interval: float = 0.05) -> Iterator[None]:
    """Hold a lock file. `what` names the work of another holder, for the log."""
    with ExitStack() as held:
        with reported(what):
            held.enter_context(FileLock(path, poll_interval=poll_interval))
        yield


def is_time_to_warn(subject: str) -> bool:
    """Return True at most twice a minute for a subject, so that a lasting fault floods no log."""
    now = time.monotonic()
    for each, moment in _last_warned.copy().items():
        if now - moment > _QUIET_SECONDS:
            _last_warned.pop(each, None)
    is_due = subject not in _last_warned
    _last_warned.setdefault(subject, now)
    return is_due


def _start_watcher() -> None:
    if os.getpid() not in _watchers_by_pid:
        new = threading.Thread(target=_watch, name="agentenv-waits", daemon=True)
        if _watchers_by_pid.setdefault(os.getpid(), new) is new:
            # The interpreter may be shutting down. The wait then goes on without its log lines.
            with suppress(RuntimeError):
                new.start()


def _watch() -> NoReturn:
    while True:
        time.sleep(_CHECK_SECONDS)
        for wait in _waits.copy():
            if (seconds := time.monotonic() - wait.started) > wait.next_report:
                wait.next_report *= 2
                if is_time_to_warn(wait.what):
                    logger.warning("Still waiting for %s, after %.0f s.", wait.what, seconds)


# A forked process has none of its parent's threads, and so none of their waits.
os.register_at_fork(after_in_child=_waits.clear)
