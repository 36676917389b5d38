"""Child processes that cannot outlive this one, even if it is killed with SIGKILL."""

import fcntl
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from agentenv_gym.host import programs

T = TypeVar("T")

SIGNALS_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)

_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

# Descriptors, unlike ids, never come to mean another process.
_WATCHER = """
import contextlib, select, signal, sys
leader, *followers = map(int, sys.argv[1:])
watch = select.poll()
watch.register(leader, select.POLLIN)
watch.poll()
for follower in followers:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(follower, signal.SIGKILL)
"""


def spawn(
    argv: Sequence[str | Path],
    *,
    cwd: Path,
    log: IO[bytes],
    pass_fds: Sequence[int] = (),
    confine: Callable[[], None] | None = None,
) -> subprocess.Popen[bytes]:
    """Start a process that dies with us, sees none of our variables, and is deaf to Ctrl-C.

    It is started from a thread that `confine` has been called on, and inherits what that did.
    """
    setpriv = programs.require("setpriv", "start a VM")
    # We may have died before the child asked to die with us, so it checks afterwards.
    check_parent = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'

    def start() -> subprocess.Popen[bytes]:
        reader, writer = os.pipe()
        with ExitStack() as undo, open(reader, "rb", buffering=0) as lifeline:
            held = undo.enter_context(open(writer, "wb", buffering=0))
            process = subprocess.Popen(
                [setpriv, "--pdeathsig", "KILL", "/bin/sh", "-c", check_parent, "sh", *argv],
                cwd=cwd,
                env={},
                stdin=lifeline,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=True,
            )
            _kill_at_end_of(lifeline, process.pid)
            process.stdin = held
            _lifelines.add(held)
            undo.pop_all()
        return process

    started = on_lasting_thread(start, confine)
    try:
        return started.result()
    except KeyboardInterrupt:
        end(started.result())
        raise


def end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()


@contextmanager
def dying_with_us(pids: Iterable[int]) -> Iterator[None]:
    """Have processes that others started for us killed, should we die during the block."""
    with ExitStack() as stack:
        handles = []
        for pid in os.getpid(), *pids:
            with suppress(ProcessLookupError):
                handles.append(os.pidfd_open(pid))
                stack.callback(os.close, handles[-1])
        argv = [sys.executable, "-IS", "-c", _WATCHER, *map(str, handles)]
        watcher = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, pass_fds=handles, start_new_session=True
        )
    try:
        yield
    finally:
        end(watcher)


def on_lasting_thread(
    function: Callable[[], T], confine: Callable[[], None] | None = None
) -> Future[T]:
    """Call `function` on a thread that never ends.

    The parent-death signal fires when the thread that started a child ends, not its process.
    """
    return _submit(_jobs(os.getpid(), confine), function)


def _submit(jobs: queue.SimpleQueue[Callable[[], None]], function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def job() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    jobs.put(job)
    return future


@functools.cache
def _jobs(pid: int, confine: Callable[[], None] | None) -> queue.SimpleQueue[Callable[[], None]]:
    """Return the queue of a lasting thread. It is keyed by `pid` since a fork has no threads."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name="agentenv-spawner", daemon=True).start()
    if confine:
        _submit(jobs, confine).result()
    return jobs


def _kill_at_end_of(pipe: IO[bytes], pid: int) -> None:
    """Have the kernel kill a process when nobody holds the other end of a pipe that it has.

    A process that changes its user forgets its parent-death signal, but not this.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)
